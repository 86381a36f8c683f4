#include <libengine.h>
#include <stdio.h>

int main(int argc, char **argv) {
    const char *error;
    EngineOptions options;
    engine_options_init(&options, sizeof options, NULL);
    options.model = argc > 1 ? argv[1] : "model.gguf";
    EngineHandle engine;
    if (engine_create(&options, &engine, &error)) return puts(error), 1;

    EngineRequest request;
    engine_request_init(&request, sizeof request, NULL);
    request.user_message = "What is the capital of France?";
    request.max_tokens = 64;
    request.temperature = 0;
    if (engine_submit(engine, &request, NULL, &error)) return puts(error), 1;

    const EngineCompletion *done;
    while (engine_poll_completed(engine, &done, NULL), !done) engine_step(engine, 4000, NULL, NULL);  // 4 ms each
    puts(done->error ? done->error : done->text);
    engine_free(done);
    return engine_destroy(engine, NULL);
}
