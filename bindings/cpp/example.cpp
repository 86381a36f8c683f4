#include <iostream>
#include <libengine.hpp>

int main(int argc, char **argv) try {
    libengine::Engine engine(libengine::Options(argc > 1 ? argv[1] : "model.gguf"));
    libengine::Request request("What is the capital of France?");
    request.max_tokens = 64;
    request.temperature = 0;
    request.stream = 1;
    engine.submit(request);
    while (true) {
        engine.step(std::chrono::milliseconds(4));  // A game would draw its frame next.
        while (auto event = engine.poll_event()) {
            std::cout << event->text << std::flush;
            if (const EngineCompletion *done = event->completion) {
                std::cout << (done->error ? done->error : "") << '\n';
                return done->status;
            }
        }
    }
} catch (const libengine::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
