// For programs that load the library themselves. `library` is what they pass to dlsym.
#include <dlfcn.h>
#include <libengine.h>

#define CALL(function) (__extension__(__typeof__(function) *) dlsym(library, #function))

static inline void prepare_greeting(void *library, EngineOptions *options, EngineRequest *request) {
    CALL(engine_options_init)(options, sizeof *options, NULL);
    CALL(engine_request_init)(request, sizeof *request, NULL);
    options->model = "llama";
    options->device = ENGINE_DEVICE_CPU;
    request->user_message = "hello";
}
