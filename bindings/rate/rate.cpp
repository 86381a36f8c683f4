#include <iostream>
#include <libengine.hpp>

int main(int argc, char **argv) {
    libengine::Options options(argv[argc - 1]);
    options.quantize = ENGINE_QUANTIZE_Q8_0;
    options.speculation = ENGINE_SPECULATE_OFF;
    libengine::Engine engine(options);
    libengine::Request request;
    request.temperature = 0;
    request.ignore_eos = request.stream = 1;
    for (uint64_t count; std::cin >> count >> request.token_count >> request.max_tokens;) {
        std::vector<uint32_t> tokens(request.token_count);
        request.tokens = tokens.data();
        for (uint64_t i = 0; i < count; i++) {
            for (uint32_t &token : tokens) std::cin >> token;
            engine.submit(request);
        }
        while (count > 0)
            for (count = engine.step(); engine.poll_text();) {}
        while (auto done = engine.poll_completed()) count += done->token_count;
        std::cout << count << std::endl;
    }
}
