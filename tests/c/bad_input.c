// Every mistake gets an error that names it, and the engine goes on.
#include "check.h"

#include <math.h>
#include <stddef.h>

static EngineHandle engine;

#define BAD_OPTION(field, value, kind, words)                           \
    do {                                                                \
        EngineOptions options = tiny_options();                         \
        EngineHandle untouched = 5;                                     \
        options.field = value;                                          \
        FAILS(engine_create(&options, &untouched, &error), kind, words); \
        CHECK(untouched == 5);                                          \
    } while (0)

#define BAD_FIELD(field, value, words)                                                 \
    do {                                                                               \
        EngineRequest request = text_request("hello", 1);                              \
        request.field = value;                                                         \
        FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, words); \
    } while (0)

static void bad_options(void) {
    BAD_OPTION(model, NULL, INVALID_ARGUMENT, "model is NULL");
    BAD_OPTION(model, "\xff", INVALID_ARGUMENT, "UTF-8");
    BAD_OPTION(model, "absent", IO, "absent");
    BAD_OPTION(model, "truncated", BAD_FILE, "truncated");
    BAD_OPTION(model, "unsupported", UNSUPPORTED, "made-up");
    BAD_OPTION(model, "made-up.gguf", UNSUPPORTED, "made-up");
    BAD_OPTION(model, "unknown-type.gguf", UNSUPPORTED, "type number 999");
    BAD_OPTION(device, 9, INVALID_ARGUMENT, "device is 9");
    BAD_OPTION(quantize, 9, INVALID_ARGUMENT, "quantize is 9");
    BAD_OPTION(kv_type, 9, INVALID_ARGUMENT, "kv_type is 9");
    BAD_OPTION(host_layers, 1ull << 32, INVALID_ARGUMENT, "host_layers is 4294967296");
    BAD_OPTION(policy, 9, INVALID_ARGUMENT, "policy is 9");
    BAD_OPTION(batch_preset, 9, INVALID_ARGUMENT, "batch_preset is 9");
    BAD_OPTION(background_duty_percent, 101, INVALID_ARGUMENT, "duty is 101");
    BAD_OPTION(threads, 0, INVALID_ARGUMENT, "threads is 0");
    BAD_OPTION(context_tokens, 0, INVALID_ARGUMENT, "context_tokens is 0");
    BAD_OPTION(context_tokens, 1, INVALID_ARGUMENT, "context_tokens is 1");
    BAD_OPTION(context_tokens, INT64_MAX, INVALID_ARGUMENT, "8192");
    BAD_OPTION(slots, 0, INVALID_ARGUMENT, "slots is 0");
    BAD_OPTION(max_queue, INT64_MAX, INVALID_ARGUMENT, "max_queue");
    BAD_OPTION(chunk_tokens, 0, INVALID_ARGUMENT, "chunk_tokens is 0");
    BAD_OPTION(ageing_us, 0, INVALID_ARGUMENT, "ageing_us is 0");
    BAD_OPTION(min_batch, 0, INVALID_ARGUMENT, "minimum batch is 0");
    BAD_OPTION(max_batch, 0, INVALID_ARGUMENT, "maximum batch is 0");
    BAD_OPTION(ram_budget_bytes, 1, OUT_OF_MEMORY, "minimum");
    BAD_OPTION(instruction_set, "mmx", INVALID_ARGUMENT, "mmx");
}

static void fails_later(EngineRequest request, const char *words) {
    const EngineCompletion *done = run(engine, request);
    CHECK(done->finish == ENGINE_FINISH_FAILED && done->status == ENGINE_ERROR_INVALID_ARGUMENT);
    CHECK(strstr(done->error, words) && strlen(done->error) == done->error_len && !*done->text);
    engine_free(done);
}

static void bad_requests(void) {
    BAD_FIELD(prompt, NULL, "exactly one");
    BAD_FIELD(user_message, "too", "exactly one");
    BAD_FIELD(system_message, "alone", "needs a chat");
    BAD_FIELD(prompt, "", "empty");
    BAD_FIELD(prompt, "caf\xe9", "prompt is not UTF-8");
    BAD_FIELD(prompt_len, 1u << 30, "too long");
    BAD_FIELD(token_count, 3, "tokens is NULL");
    BAD_FIELD(temperature, NAN, "temperature is NaN");
    BAD_FIELD(temperature, -1, "temperature is -1");
    BAD_FIELD(top_p, NAN, "top_p is NaN");
    BAD_FIELD(min_p, 2, "min_p is 2");
    BAD_FIELD(stop_count, 1, "stop is NULL");
    BAD_FIELD(stop_count, 65, "limit is 64");

    EngineRequest request = blank_request(1);
    request.tokens = (uint32_t[]){5, 336};
    request.token_count = 2;
    const char *text;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "token 336");
    FAILS(engine_detokenize(engine, request.tokens, 2, 0, &text, NULL, &error), INVALID_ARGUMENT, "token 336");
    request = token_request(1, 1);
    request.session = 9;
    FAILS(engine_submit(engine, &request, NULL, &error), NOT_FOUND, "session");
    FAILS(engine_cancel(engine, 999, &error), NOT_FOUND, "999");

    request = blank_request(1);
    request.messages_json = "[{";
    fails_later(request, "JSON");
    fails_later(token_request(65, 1), "too long");
    CHECK(take_finish(run(engine, token_request(63, 5))) == ENGINE_FINISH_CONTEXT_FULL);
}

static void null_pointers(void) {
    EngineOptions options = tiny_options();
    const uint32_t *tokens;
    FAILS(engine_options_init(NULL, sizeof options, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_create(NULL, &engine, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_create(&options, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_plan(&options, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_gpu(0, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_submit(engine, NULL, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_stats(engine, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_info(engine, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_session_create(engine, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_tokenize(engine, NULL, 3, 0, 0, &tokens, NULL, &error), INVALID_ARGUMENT, "NULL");
    FAILS(engine_poll_text(engine, NULL, NULL, NULL, NULL, &error), INVALID_ARGUMENT, "NULL");
    CHECK(engine_submit(engine, NULL, NULL, NULL) == ENGINE_ERROR_INVALID_ARGUMENT && stats_of(engine).sessions == 0);

    submit(engine, token_request(2, 0));
    OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    FAILS(engine_poll_completed(engine, NULL, &error), INVALID_ARGUMENT, "NULL");
    const EngineCompletion *kept = next_completion(engine);
    engine_free(kept);
    engine_free(kept);
    engine_free(NULL);
    engine_free(engine_version());
}

// The structs are on the heap at their exact sizes, so that the sanitizer's own memcpy sees any overrun.
static void older_and_newer_structs(void) {
    size_t old_size = offsetof(EngineRequest, temperature);
    EngineRequest *old = malloc(old_size);
    OK(engine_request_init(old, old_size, &error));
    EngineRequest full = token_request(4, 3);
    full.size = old_size;
    memcpy(old, &full, old_size);
    OK(engine_submit(engine, old, NULL, &error));
    full.top_p = NAN;  // Past its size, so not read.
    OK(engine_submit(engine, &full, NULL, &error));
    for (int i = 0; i < 2; i++) CHECK(take_finish(next_completion(engine)) != ENGINE_FINISH_FAILED);
    free(old);

    EngineStats stats = {.size = offsetof(EngineStats, slots), .slots = 77};
    OK(engine_stats(engine, &stats, &error));
    CHECK(stats.queue_capacity == 16384 && stats.slots == 77);
    stats.size = 0;
    FAILS(engine_stats(engine, &stats, &error), INVALID_ARGUMENT, "sizeof(EngineStats)");

    struct { EngineStats known; uint64_t added; } newer_stats = {{.size = sizeof newer_stats}, 77};
    OK(engine_stats(engine, &newer_stats.known, &error));
    CHECK(newer_stats.known.size == sizeof(EngineStats) && newer_stats.added == 0);

    struct { EngineOptions known; uint64_t added; } newer = {.added = 77};
    OK(engine_options_init(&newer.known, sizeof newer, &error));
    newer.known.model = "llama";
    EngineHandle second;
    OK(engine_create(&newer.known, &second, &error));
    OK(engine_destroy(second, &error));
    newer.added = 1;
    FAILS(engine_create(&newer.known, &second, &error), VERSION, "newer library");
}

static void stale_handles(void) {
    OK(engine_destroy(engine, &error));
    EngineHandle successor = create(tiny_options()), stale[] = {0, 1, engine};
    for (int i = 0; i < 3; i++) {
        FAILS(engine_step(stale[i], 0, NULL, &error), INVALID_ARGUMENT, "not an engine");
        FAILS(engine_destroy(stale[i], &error), INVALID_ARGUMENT, "not an engine");
    }
    OK(engine_destroy(successor, &error));
}

int main(void) {
    bad_options();
    EngineOptions options = tiny_options();
    options.context_tokens = 64;
    engine = create(options);
    bad_requests();
    null_pointers();
    older_and_newer_structs();
    stale_handles();
}
