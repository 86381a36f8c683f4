#include <iostream>
#include <libengine.hpp>

int main(int argc, char **argv) try {
    libengine::Engine engine(libengine::Options(argc > 1 ? argv[1] : "model.gguf"));
    libengine::Request request("What is the capital of France?");
    request.max_tokens = 64;
    request.temperature = 0;
    request.stream = 1;
    engine.submit(request);
    for (bool is_working = true; is_working;) {
        is_working = engine.step(std::chrono::milliseconds(4)) > 0;  // A game would draw its frame next.
        while (auto piece = engine.poll_text()) std::cout << piece->text << std::flush;
    }
    auto done = engine.poll_completed();
    std::cout << (done->error ? done->error : "") << '\n';
    return done->status;
} catch (const libengine::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
