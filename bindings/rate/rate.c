// The baseline for race.py: whole passes on the program's own thread.
#include <inttypes.h>
#include <libengine.h>
#include <stdio.h>

int main(int argc, char **argv) {
    const char *error;
    EngineOptions options;
    engine_options_init(&options, sizeof options, NULL);
    options.model = argv[argc - 1];
    options.quantize = ENGINE_QUANTIZE_Q8_0;
    options.speculation = ENGINE_SPECULATE_OFF;
    EngineHandle engine;
    if (engine_create(&options, &engine, &error)) return puts(error), 1;

    uint32_t tokens[64];
    EngineRequest request;
    engine_request_init(&request, sizeof request, NULL);
    request.tokens = tokens;
    request.temperature = 0;
    request.ignore_eos = request.stream = 1;
    for (uint64_t count; scanf("%" SCNu64 "%" SCNu64 "%" SCNu64, &count, &request.token_count, &request.max_tokens) == 3;) {
        for (uint64_t i = 0; i < count; i++) {
            for (uint64_t j = 0; j < request.token_count; j++)
                if (j == 64 || scanf("%" SCNu32, &tokens[j]) != 1) return 1;
            if (engine_submit(engine, &request, NULL, &error)) return puts(error), 1;
        }
        while (count > 0) {
            if (engine_step(engine, ENGINE_WHOLE_PASS, &count, &error)) return puts(error), 1;
            for (const char *text; engine_poll_text(engine, NULL, &text, NULL, NULL, NULL), text;) engine_free(text);
        }
        for (const EngineCompletion *done; engine_poll_completed(engine, &done, NULL), done; engine_free(done))
            count += done->token_count;
        printf("%" PRIu64 "\n", count);
        fflush(stdout);
    }
    return engine_destroy(engine, NULL);
}
