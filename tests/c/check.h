// What the C tests share. Each runs in a folder that holds the tiny models `llama` and `mistral`.
#define _GNU_SOURCE
#include <libengine.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, "", __FILE__, __LINE__)
// The call, whose last argument is `&error`, must succeed.
#define OK(call) expect(call, ENGINE_OK, NULL, #call, __FILE__, __LINE__)
// It must give ENGINE_ERROR_<kind>, with a message that holds `words`.
#define FAILS(call, kind, words) expect(call, ENGINE_ERROR_##kind, words, #call, __FILE__, __LINE__)

static _Thread_local const char *error;

static inline void check(int holds, const char *what, const char *detail, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s %s\n", file, line, what, detail);
    _Exit(1);
}

static inline void expect(EngineStatus got, EngineStatus wanted, const char *words, const char *call, const char *file,
                          int line) {
    int holds = got == wanted && (words ? error && strstr(error, words) : !error);
    if (!holds) fprintf(stderr, "status %d, not %d\n", got, wanted);
    check(holds, call, error ? error : "", file, line);
    if (error) engine_free(error);
    error = NULL;
}

static inline EngineOptions tiny_options(void) {
    EngineOptions options;
    OK(engine_options_init(&options, sizeof options, &error));
    options.model = "llama";
    options.device = ENGINE_DEVICE_CPU;
    options.threads = 2;
    return options;
}

static inline EngineHandle create(EngineOptions options) {
    EngineHandle engine = 0;
    OK(engine_create(&options, &engine, &error));
    return engine;
}

// Greedy, and of exactly this length. It has no prompt yet.
static inline EngineRequest blank_request(uint64_t max_tokens) {
    EngineRequest request;
    OK(engine_request_init(&request, sizeof request, &error));
    request.max_tokens = max_tokens;
    request.temperature = 0;
    request.ignore_eos = 1;
    return request;
}

static inline EngineRequest text_request(const char *prompt, uint64_t max_tokens) {
    EngineRequest request = blank_request(max_tokens);
    request.prompt = prompt;
    return request;
}

// Up to 1,024 tokens; each is a prefix of the longer ones.
static inline EngineRequest token_request(uint64_t count, uint64_t max_tokens) {
    static _Thread_local uint32_t tokens[1024];
    for (uint32_t i = 0; i < count; i++) tokens[i] = 10 + i * 7 % 300;
    EngineRequest request = blank_request(max_tokens);
    request.tokens = tokens;
    request.token_count = count;
    return request;
}

static inline EngineRequestId submit(EngineHandle engine, EngineRequest request) {
    EngineRequestId id = 0;
    OK(engine_submit(engine, &request, &id, &error));
    return id;
}

static inline const EngineCompletion *next_completion(EngineHandle engine) {
    const EngineCompletion *done;
    for (;;) {
        OK(engine_poll_completed(engine, &done, &error));
        if (done) return done;
        OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    }
}

static inline const EngineCompletion *run(EngineHandle engine, EngineRequest request) {
    EngineRequestId id = submit(engine, request);
    const EngineCompletion *done = next_completion(engine);
    CHECK(done->id == id);
    return done;
}

// Frees the completion, and tells whether it had the same reply as `expected`.
static inline int take_same(const EngineCompletion *done, const EngineCompletion *expected) {
    int same = !done->error && done->token_count == expected->token_count &&
               !memcmp(done->tokens, expected->tokens, done->token_count * sizeof *done->tokens);
    engine_free(done);
    return same;
}

// Frees the completion, and gives its ENGINE_FINISH_ value.
static inline uint32_t take_finish(const EngineCompletion *done) {
    uint32_t finish = done->finish;
    engine_free(done);
    return finish;
}

static inline EngineStats stats_of(EngineHandle engine) {
    EngineStats stats = {.size = sizeof stats};
    OK(engine_stats(engine, &stats, &error));
    return stats;
}
