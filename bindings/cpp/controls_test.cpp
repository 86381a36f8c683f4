// Pausing, threads, shared workers and readers, on the model of bindings/tiny_gguf.py.
#undef NDEBUG
#include <cassert>
#include <fstream>
#include <iterator>
#include <libengine.hpp>

using namespace libengine;

static void submit(Engine &engine) {
    static const uint32_t tokens[] = {1, 50, 60};
    Request request;
    request.tokens = tokens;
    request.token_count = std::size(tokens);
    request.max_tokens = 8;
    request.ignore_eos = request.logprobs = 1;
    request.seed = 1;
    engine.submit(request);
}

static std::vector<float> take_answer(Engine &engine) {
    Owned<EngineCompletion> done = engine.poll_completed();
    assert(done && done->token_count == 8);
    return {done->logprobs, done->logprobs + done->token_count};
}

static std::vector<float> answer(Engine &engine) {
    submit(engine);
    while (engine.step() > 0) {}
    return take_answer(engine);
}

static ModelReader reader_of(const char *path) {
    auto file = std::make_shared<std::ifstream>(path, std::ios::binary | std::ios::ate);
    file->exceptions(std::ios::failbit);
    return {uint64_t(file->tellg()), [file](uint64_t offset, void *buffer, uint64_t count) {
                file->seekg(std::streamoff(offset)).read(static_cast<char *>(buffer), std::streamsize(count));
                return count;
            }};
}

static void a_readers_exception_is_nested_in_the_error(bool is_async) {
    ModelReader unplugged{100, [](uint64_t, void *, uint64_t) -> uint64_t { throw std::range_error("the disc is out"); }};
    try {
        Engine engine = is_async ? Engine::load_async(Options(), unplugged) : Engine(Options(), unplugged);
        while (!engine.load_progress().is_ready) {}
    } catch (const Error &error) {
        assert(error.status == ENGINE_ERROR_IO);
        try {
            std::rethrow_if_nested(error);
        } catch (const std::range_error &) {
            return;
        }
    }
    assert(false);
}

// scripts/test-hosts gives the machine a card that is too old.
static void gpus_are_listed_and_chosen(Options options) {
    std::vector<Owned<EngineGpu>> listed = gpus();
    assert(!listed.empty() && listed[0]->device == ENGINE_DEVICE_CUDA && listed[0]->index == 0);
    assert(std::string(listed[0]->unusable_reason).find("6.1") != std::string::npos);
    options.device = listed[0]->device;
    options.device_index = 3;
    try {
        Engine engine(options);
        assert(false);
    } catch (const Error &error) {
        assert(std::string(error.what()).find("no CUDA device 3") != std::string::npos);
    }
}

int main(int argc, char **argv) {
    const char *path = argv[argc - 1];
    Options options(path);
    options.threads = 1;
    Engine engine(options);
    std::vector<float> expected = answer(engine);

    engine.pause();
    submit(engine);
    assert(engine.step() == 1 && engine.stats().is_paused && engine.stats().generated_tokens == 8);
    engine.set_threads(3);
    engine.set_background_duty(100);
    engine.resume();
    assert(engine.wait() && take_answer(engine) == expected && engine.stats().threads == 3);

    std::vector<Engine> sharing;
    {
        Workers workers(2, {}, ENGINE_WORKER_PRIORITY_LOW);
        Options on_workers;
        on_workers.workers = workers.handle();
        // The second moves the first, whose reader must stay where it is.
        sharing.emplace_back(on_workers, reader_of(path));
        sharing.emplace_back(on_workers, reader_of(path));
    }
    for (Engine &each : sharing) {
        each.evict_layers(0, 2, ENGINE_TIER_FILE);
        assert(answer(each) == expected && each.stats().threads == 2 && each.stats().layers_in_file == 2);
    }
    assert(plan(Options(), reader_of(path)).layers == 4);
    gpus_are_listed_and_chosen(Options(path));
    a_readers_exception_is_nested_in_the_error(false);
    a_readers_exception_is_nested_in_the_error(true);
}
