// CUDA's state does not survive a fork. The driver here is the stand-in.
#include "process.h"

static EngineOptions options_for(uint32_t device) {
    EngineOptions options = tiny_options();
    options.device = device;
    return options;
}

static void auto_takes(uint32_t device, const char *reason) {
    EngineHandle engine = create(options_for(ENGINE_DEVICE_AUTO));
    const EngineInfo *info;
    OK(engine_info(engine, &info, &error));
    CHECK(info->device == device && strstr(info->device_reason, reason));
    engine_free(info);
    CHECK(take_finish(run(engine, token_request(4, 2))) == ENGINE_FINISH_MAX_TOKENS);
    OK(engine_destroy(engine, &error));
}

int main(void) {
    // A parent that has kept to the CPU leaves CUDA to its children.
    OK(engine_destroy(create(tiny_options()), &error));
    if (!fork()) {
        const EngineGpu *gpu;
        OK(engine_gpu(0, &gpu, &error));
        CHECK(gpu && gpu->size == sizeof *gpu && gpu->device == ENGINE_DEVICE_CUDA && !*gpu->unusable_reason);
        engine_free(gpu);
        OK(engine_gpu(UINT64_MAX, &gpu, &error));
        CHECK(!gpu);
        auto_takes(ENGINE_DEVICE_CUDA, "");
        if (!fork()) {
            auto_takes(ENGINE_DEVICE_CPU, "fork");
            EngineOptions options = options_for(ENGINE_DEVICE_CUDA);
            EngineHandle engine;
            FAILS(engine_create(&options, &engine, &error), DEVICE, "fork");
            options.device = ENGINE_DEVICE_VULKAN;
            FAILS(engine_create(&options, &engine, &error), DEVICE, "fork");
            _Exit(0);
        }
        _Exit(wait_for_child() != 0);
    }
    CHECK(wait_for_child() == 0);
}
