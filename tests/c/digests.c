// Prints digests.txt again, with the digests that this library gives. See testkit/src/same_bits.rs.
#include "check.h"

#include <inttypes.h>

static uint64_t add_words(uint64_t digest, const void *words, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, (const char *)words + i * sizeof word, sizeof word);
        digest = digest * 1000003 + word;
    }
    return digest;
}

int main(void) {
    FILE *cases = fopen("digests.txt", "r");
    CHECK(cases != NULL);
    char model[64];
    unsigned kv_type, prompt_tokens;
    while (fscanf(cases, "%63s %u %u %*s", model, &kv_type, &prompt_tokens) == 3) {
        EngineOptions options = tiny_options();
        options.model = model;
        options.kv_type = kv_type;
        EngineHandle engine = create(options);
        EngineRequest request = token_request(prompt_tokens, 6);
        request.temperature = 0.9f;
        request.top_k = 60;
        request.top_p = 0.95f;
        request.seed = 7;
        request.logprobs = request.prompt_logprobs = 1;
        const EngineCompletion *done = run(engine, request);
        CHECK(!done->error);
        uint64_t digest = add_words(0, done->tokens, done->token_count);
        digest = add_words(digest, done->logprobs, done->token_count);
        digest = add_words(digest, done->prompt_logprobs, prompt_tokens - 1);
        printf("%s %u %u %016" PRIx64 "\n", model, kv_type, prompt_tokens, digest);
        engine_free(done);
        OK(engine_destroy(engine, &error));
    }
    return fclose(cases);
}
