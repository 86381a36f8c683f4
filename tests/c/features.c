// Models from memory and from archives, a host's template, reasoning, adapters and embeddings.
#include "check.h"

static char *read_file(const char *path, uint64_t *count) {
    FILE *file = fopen(path, "rb");
    CHECK(file && !fseek(file, 0, SEEK_END));
    *count = (uint64_t)ftell(file);
    char *bytes = malloc(*count);
    rewind(file);
    CHECK(fread(bytes, 1, *count, file) == *count && !fclose(file));
    return bytes;
}

// `archive` is three bytes, then a GGUF file, then one byte more.
static void a_buffer_and_a_range_give_the_same_model(void) {
    uint64_t count;
    char *archive = read_file("archive", &count);
    EngineOptions range = tiny_options(), buffer = tiny_options();
    range.model = "archive";
    range.model_offset = 3;
    range.model_byte_count = buffer.model_byte_count = count - 4;
    buffer.model_bytes = archive + 3;
    EngineHandle engines[2];
    FAILS(engine_create(&buffer, &engines[0], &error), INVALID_ARGUMENT, "not both");
    buffer.model = NULL;
    engines[0] = create(range);
    engines[1] = create(buffer);
    const EngineCompletion *expected = run(engines[0], token_request(9, 9));
    CHECK(take_same(run(engines[1], token_request(9, 9)), expected));
    engine_free(expected);
    for (int i = 0; i < 2; i++) OK(engine_destroy(engines[i], &error));
    buffer.model_byte_count = ENGINE_UNSET;
    FAILS(engine_create(&buffer, &engines[0], &error), INVALID_ARGUMENT, "model_byte_count");
    free(archive);
}

static void reasoning_streams_apart(void) {
    EngineOptions options = tiny_options();
    options.model = "thinker";
    options.chat_template = "{{ messages[0].content }}<think>";
    EngineHandle engine = create(options);
    EngineRequest request = blank_request(8);
    request.user_message = "Hello";
    request.stream_reasoning = 1;
    const EngineCompletion *done = run(engine, request);
    const char *piece;
    uint64_t len;
    uint32_t is_reasoning;
    OK(engine_poll_text(engine, NULL, &piece, &len, &is_reasoning, &error));
    CHECK(piece && is_reasoning && len <= done->reasoning_len && !memcmp(piece, done->reasoning, len) && !done->text_len);
    engine_free(piece);
    engine_free(done);
    OK(engine_destroy(engine, &error));
}

// The cosine between a prompt's embeddings under two adapters.
static float likeness(EngineHandle engine, EngineAdapterId first, EngineAdapterId second, float second_scale) {
    EngineRequest request = token_request(20, 0);
    request.pooling = ENGINE_POOLING_MEAN;
    request.adapter = first;
    const EngineCompletion *a = run(engine, request);
    request.adapter = second;
    request.adapter_scale = second_scale;
    const EngineCompletion *b = run(engine, request);
    CHECK(a->embedding_count == 64 && b->embedding_count == 64 && !a->token_count);
    float sum = 0;
    for (int i = 0; i < 64; i++) sum += a->embedding[i] * b->embedding[i];
    engine_free(a);
    engine_free(b);
    return sum;
}

static void adapters_change_embeddings(void) {
    EngineOptions options = tiny_options();
    options.model = "llama-biased";
    EngineHandle engine = create(options);
    EngineAdapterId folder, buffer;
    uint64_t count;
    char *bytes = read_file("adapter.gguf", &count);
    OK(engine_adapter_load(engine, "adapter", ENGINE_NUL_TERMINATED, &folder, &error));
    OK(engine_adapter_load_bytes(engine, bytes, count, &buffer, &error));
    FAILS(engine_adapter_load_bytes(engine, bytes, count - 1, &buffer, &error), BAD_FILE, "truncated");
    free(bytes);
    float same = likeness(engine, folder, buffer, 1);
    CHECK(same > 0.9999f && same < 1.0001f && likeness(engine, 0, buffer, 0) > 0.9999f);
    CHECK(likeness(engine, 0, buffer, 1) < 0.99f && stats_of(engine).adapter_bytes > 0);
    OK(engine_adapter_unload(engine, folder, &error));
    FAILS(engine_adapter_unload(engine, folder, &error), NOT_FOUND, "no adapter");
    OK(engine_destroy(engine, &error));
}

int main(void) {
    a_buffer_and_a_range_give_the_same_model();
    reasoning_streams_apart();
    adapters_change_embeddings();
}
