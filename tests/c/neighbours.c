// The engine beside another tensor library and another Rust library, all in the global scope, loaded in every order.
#include "check.h"

#include "loaded.h"

#include <sys/wait.h>
#include <unistd.h>

int speech_works(void), rust_works(void);

static void use_all_three(void) {
    void *library = RTLD_DEFAULT;
    EngineOptions options;
    EngineRequest request;
    EngineHandle engine;
    prepare_greeting(library, &options, &request);
    request.max_tokens = 3;
    request.ignore_eos = 1;
    CHECK(CALL(engine_create)(&options, &engine, NULL) == ENGINE_OK);
    CHECK(CALL(engine_submit)(engine, &request, NULL, NULL) == ENGINE_OK);
    const EngineCompletion *done = NULL;
    while (!done) {
        CHECK(CALL(speech_works)() && CALL(rust_works)());
        CALL(engine_step)(engine, ENGINE_WHOLE_PASS, NULL, NULL);
        CALL(engine_poll_completed)(engine, &done, NULL);
    }
    CHECK(done->token_count == 3 && CALL(engine_destroy)(engine, NULL) == ENGINE_OK);
}

int main(void) {
    const char *libraries[] = {"libengine.so", "./libspeech.so", "./librust.so"};
    for (int order = 0; order < 6; order++) {
        if (!fork()) {
            for (int i = 0; i < 3; i++)
                CHECK(dlopen(libraries[(order + i * (1 + order / 3)) % 3], RTLD_NOW | RTLD_GLOBAL) != NULL);
            use_all_three();
            _Exit(0);
        }
        int status;
        CHECK(wait(&status) > 0 && status == 0);
    }
}
