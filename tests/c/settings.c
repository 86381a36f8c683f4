// The host's process-wide settings neither change a result nor are changed. The locale `comma` is in this folder.
#include "check.h"

#include <fenv.h>
#include <locale.h>
#include <signal.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// A whole life of an engine, with numbers read from files, written into a prompt, a message and a trace, and sampled.
static const EngineCompletion *live(void) {
    EngineOptions options = tiny_options();
    options.chat_template = "{{ messages[0].content }} {{ weight * 3 }} {{ weight | tojson }}";
    EngineHandle engine = create(options);
    EngineRequest request = blank_request(20);
    request.messages_json = "{\"messages\": [{\"role\": \"user\", \"content\": \"Weigh\"}], \"weight\": 0.5}";
    request.temperature = 0.5f;
    request.seed = 1;
    request.logprobs = 1;
    OK(engine_trace_start(engine, &error));
    const EngineCompletion *done = run(engine, request);
    const char *text;
    OK(engine_detokenize(engine, done->prompt_tokens, done->prompt_token_count, 0, &text, NULL, &error));
    CHECK(!strcmp(text, "Weigh 1.5 0.5"));
    engine_free(text);
    OK(engine_trace_stop(engine, &text, NULL, &error));
    const char *duration = strstr(text, "\"dur\":") + 6;
    CHECK(duration[strspn(duration, "0123456789")] == '.');
    engine_free(text);
    CHECK(stats_of(engine).generated_tokens == 20);
    request.temperature = -0.5f;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "-0.5");
    OK(engine_destroy(engine, &error));
    return done;
}

static void lives_alike(const EngineCompletion *expected) {
    const EngineCompletion *done = live();
    CHECK(!memcmp(done->logprobs, expected->logprobs, 20 * sizeof(float)) && take_same(done, expected));
}

static void a_decimal_comma(const EngineCompletion *expected) {
    CHECK(setlocale(LC_ALL, "comma") && !strcmp(localeconv()->decimal_point, ","));
    lives_alike(expected);
    CHECK(!strcmp(localeconv()->decimal_point, ",") && setlocale(LC_ALL, "C"));
}

static void rounding_upward_with_traps(const EngineCompletion *expected) {
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_ALL_EXCEPT);
    int traps = fegetexcept();
    lives_alike(expected);
    CHECK(fegetround() == FE_UPWARD && fegetexcept() == traps && !fetestexcept(FE_ALL_EXCEPT));
    fesetenv(FE_DFL_ENV);
}

static void flushing_to_zero(const EngineCompletion *expected) {
#ifdef __x86_64__
    unsigned mode = _mm_getcsr() | 0x8040;
    _mm_setcsr(mode);
    lives_alike(expected);
    // Under the host's mode this number would count as 0, which is allowed.
    EngineHandle engine = create(tiny_options());
    EngineRequest request = token_request(1, 1);
    request.temperature = -1e-40f;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "temperature");
    OK(engine_destroy(engine, &error));
    CHECK(_mm_getcsr() == mode);
    fesetenv(FE_DFL_ENV);
#else
    (void)expected;
    puts("flush-to-zero is NOT tested on this processor");
#endif
}

typedef struct {
    void (*handlers[NSIG])(int);
    char *variables[1024];
    sigset_t blocked;
} Settings;

static void read_settings(Settings *settings) {
    struct sigaction action;
    for (int signal = 1; signal < NSIG; signal++)
        if (!sigaction(signal, NULL, &action)) settings->handlers[signal] = action.sa_handler;
    for (int i = 0; i < 1024 && environ[i]; i++) settings->variables[i] = environ[i];
    sigprocmask(SIG_BLOCK, NULL, &settings->blocked);
}

int main(void) {
    static Settings before, after;
    read_settings(&before);
    const EngineCompletion *expected = live();
    read_settings(&after);
    CHECK(!memcmp(&before, &after, sizeof before));
    a_decimal_comma(expected);
    rounding_upward_with_traps(expected);
    flushing_to_zero(expected);
    engine_free(expected);
}
