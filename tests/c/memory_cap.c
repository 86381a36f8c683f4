// A process that may not grow. Under each cap, every call works or says that memory has run out; none aborts.
#include "process.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LARGE = 1 << 20, QUEUED = 3000 };
// What a child tells by its exit status.
enum { REFUSED_TO_LOAD = 10, REFUSED_SOME_WORK, DID_ALL };

static char word[LARGE + 1], numbers[LARGE + 1];
static uint32_t ids[LARGE];
static int refusals;

static int had_room(EngineStatus status) {
    check(status == ENGINE_OK || status == ENGINE_ERROR_OUT_OF_MEMORY, "a call fails", error, __FILE__, __LINE__);
    engine_free(error);
    error = NULL;
    refusals += status != ENGINE_OK;
    return status == ENGINE_OK;
}

// The large prompts are too long for the context, which shows only once they have been read.
static void try_request(EngineHandle engine, EngineRequest request) {
    if (!had_room(engine_submit(engine, &request, NULL, &error))) return;
    const EngineCompletion *done = next_completion(engine);
    if (done->status != ENGINE_ERROR_INVALID_ARGUMENT) had_room(done->status);
    engine_free(done);
}

static void use_large_inputs(EngineHandle engine) {
    EngineRequest message = blank_request(1), json = message, tokens = message;
    message.user_message = word;
    json.messages_json = numbers;
    tokens.tokens = ids;
    tokens.token_count = LARGE;
    try_request(engine, message);
    try_request(engine, json);
    try_request(engine, tokens);
    const char *text;
    if (had_room(engine_detokenize(engine, ids, LARGE, 1, &text, NULL, &error))) engine_free(text);
}

// Each has room set aside for a long reply. All that were accepted end exactly once.
static void fill_the_queue(EngineHandle engine) {
    static EngineRequestId accepted[QUEUED];
    static char has_ended[QUEUED + 100];
    EngineRequest request = token_request(8, 4000);
    request.logprobs = 1;
    int count = 0;
    for (int i = 0; i < QUEUED; i++) count += had_room(engine_submit(engine, &request, &accepted[count], &error));
    OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    for (int i = 0; i < count; i++) OK(engine_cancel(engine, accepted[i], &error));
    for (int i = 0; i < count; i++) {
        const EngineCompletion *done = next_completion(engine);
        CHECK(!has_ended[done->id]++);
        had_room(done->status);
        engine_free(done);
    }
    CHECK(stats_of(engine).queue_length == 0 && stats_of(engine).pages_in_use == 0);
}

static int live_under(int limit, const char *field, long spare_kilobytes) {
    struct rlimit before, cap;
    getrlimit(limit, &before);
    cap = (struct rlimit){(rlim_t)(status_of_process(field) + spare_kilobytes) << 10, before.rlim_max};
    CHECK(!setrlimit(limit, &cap));
    EngineOptions options = tiny_options();
    EngineHandle engine;
    if (!had_room(engine_create(&options, &engine, &error))) return REFUSED_TO_LOAD;
    use_large_inputs(engine);
    fill_the_queue(engine);
    CHECK(!setrlimit(limit, &before));
    // A shortage is remembered for a second.
    for (int tries = 0; take_finish(run(engine, token_request(8, 4))) != ENGINE_FINISH_MAX_TOKENS; sleep_ms(100))
        CHECK(++tries < 100);
    OK(engine_destroy(engine, &error));
    return refusals ? REFUSED_SOME_WORK : DID_ALL;
}

// From a cap that stops the load, up to one that stops nothing.
static void sweep(int limit, const char *field) {
    int outcome = 0, refused_some_work = 0;
    for (long spare_kilobytes = 1000; outcome != DID_ALL; spare_kilobytes += spare_kilobytes / 4) {
        if (!fork()) _Exit(live_under(limit, field, spare_kilobytes));
        int status;
        wait(&status);
        outcome = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
        if (outcome < REFUSED_TO_LOAD) fprintf(stderr, "status %d with %s %ld kB spare\n", status, field, spare_kilobytes);
        CHECK(outcome >= REFUSED_TO_LOAD && spare_kilobytes < 8 << 20);
        refused_some_work |= outcome == REFUSED_SOME_WORK;
    }
    CHECK(refused_some_work);
}

int main(void) {
    memset(word, 'a', LARGE);
    for (int i = 0; i < LARGE; i += 2) memcpy(numbers + i, i ? ",0" : "[0", 2);
    strcpy(numbers + LARGE - 2, "]");
    sweep(RLIMIT_DATA, "VmData:");
    sweep(RLIMIT_AS, "VmSize:");
}
