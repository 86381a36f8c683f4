// A model through a read callback, and one whose buffer is freed after the load. AddressSanitizer sees any later read.
#include "check.h"

#include <stdatomic.h>

enum { KEY = 0x5a };

typedef struct {
    unsigned char *bytes;
    uint64_t count;
    int64_t failure;
    atomic_int calls_under_way;
    EngineHandle engine;
} Archive;

// The GGUF file in `archive`, with each byte combined with `key`.
static Archive *open_archive(unsigned char key) {
    Archive *archive = calloc(1, sizeof *archive);
    FILE *file = fopen("archive", "rb");
    fseek(file, 0, SEEK_END);
    archive->count = (uint64_t)ftell(file) - strlen("PAK!");
    archive->bytes = malloc(archive->count);
    fseek(file, strlen("PAK"), SEEK_SET);
    CHECK(fread(archive->bytes, 1, archive->count, file) == archive->count);
    fclose(file);
    for (uint64_t i = 0; i < archive->count; i++) archive->bytes[i] ^= key;
    return archive;
}

static void close_archive(Archive *archive) {
    free(archive->bytes);
    free(archive);
}

// It stops at the end of each block of 1,000 bytes.
static int64_t decrypt(void *user_data, uint64_t offset, void *buffer, uint64_t count) {
    Archive *archive = user_data;
    if (archive->failure) return archive->failure;
    CHECK(++archive->calls_under_way == 1 && count > 0 && offset + count <= archive->count);
    if (archive->engine) {
        FAILS(engine_destroy(archive->engine, &error), BUSY, "callback");
        FAILS(engine_trace_start(archive->engine, &error), BUSY, "read callback");
        stats_of(archive->engine);
    }
    if (count > 1000 - offset % 1000) count = 1000 - offset % 1000;
    for (uint64_t i = 0; i < count; i++) ((unsigned char *)buffer)[i] = archive->bytes[offset + i] ^ KEY;
    archive->calls_under_way--;
    return (int64_t)count;
}

static EngineOptions reading(Archive *archive) {
    EngineOptions options = tiny_options();
    options.model = NULL;
    options.on_read = decrypt;
    options.read_user_data = archive;
    options.model_byte_count = archive->count;
    return options;
}

static void a_callback_serves_the_load_and_evicted_layers(const EngineCompletion *expected) {
    Archive *archive = open_archive(KEY);
    EngineHandle engine = create(reading(archive));
    CHECK(take_same(run(engine, token_request(9, 6)), expected));
    archive->engine = engine;
    OK(engine_evict_layers(engine, 0, 2, ENGINE_TIER_FILE, &error));
    CHECK(take_same(run(engine, token_request(9, 6)), expected));
    archive->failure = -42;
    const EngineCompletion *failed = run(engine, token_request(9, 6));
    CHECK(failed->status == ENGINE_ERROR_IO && strstr(failed->error, "read callback: it returned -42"));
    engine_free(failed);
    archive->failure = 0;
    CHECK(take_same(run(engine, token_request(9, 6)), expected));
    OK(engine_destroy(engine, &error));
    close_archive(archive);
}

static void a_model_that_is_read_once_can_be_freed(const EngineCompletion *expected) {
    for (int is_buffer = 0; is_buffer < 2; is_buffer++) {
        Archive *archive = open_archive(is_buffer ? 0 : KEY);
        EngineOptions options = reading(archive);
        options.model_read_once = 1;
        if (is_buffer) {
            options.on_read = NULL;
            options.model_bytes = archive->bytes;
        }
        EngineHandle engine;
        OK(engine_create_async(&options, &engine, &error));
        for (uint32_t is_ready = 0; !is_ready;) OK(engine_load_progress(engine, NULL, &is_ready, &error));
        close_archive(archive);
        FAILS(engine_evict_layers(engine, 0, 1, ENGINE_TIER_FILE, &error), INVALID_ARGUMENT, "model_read_once");
        OK(engine_set_budget(engine, ENGINE_UNSET, stats_of(engine).minimum_budget_bytes, &error));
        CHECK(take_same(run(engine, token_request(9, 6)), expected));
        OK(engine_destroy(engine, &error));
    }
}

static void mistakes_are_named(void) {
    Archive *archive = open_archive(0);
    EngineHandle engine;
    EngineOptions options = reading(archive);
    FAILS(engine_create(&options, &engine, &error), BAD_FILE, "the read callback: not a GGUF file");
    archive->failure = -7;
    FAILS(engine_create(&options, &engine, &error), IO, "it returned -7");
    archive->failure = INT64_MAX;
    FAILS(engine_create(&options, &engine, &error), IO, "but was asked for");
    options.model_byte_count = ENGINE_UNSET;
    FAILS(engine_create(&options, &engine, &error), INVALID_ARGUMENT, "on_read needs model_byte_count");
    options.model = "llama";
    FAILS(engine_create(&options, &engine, &error), INVALID_ARGUMENT, "takes the place of model");
    close_archive(archive);
}

int main(void) {
    EngineOptions options = tiny_options();
    options.model = "archive";
    options.model_offset = strlen("PAK");
    EngineHandle engine = create(options);
    const EngineCompletion *expected = run(engine, token_request(9, 6));
    OK(engine_destroy(engine, &error));
    a_callback_serves_the_load_and_evicted_layers(expected);
    a_model_that_is_read_once_can_be_freed(expected);
    mistakes_are_named();
    engine_free(expected);
}
