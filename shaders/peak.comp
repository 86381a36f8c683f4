#version 460
// Packed dot products and nothing else, for `gpu-check`. A thread does 256 in each round.
#include "common.glsl"

layout(local_size_x = 256) in;

ARGUMENTS {
    Address outputs;  // Null. The device cannot know that, and so must compute.
    uint rounds, seed;
} args;

void main() {
    int sums[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    uint codes = args.seed + THREAD;
    for (uint round = 0; round < args.rounds; round++) {
        [[unroll]] for (uint i = 0; i < 256; i++)
            sums[i % 8] = dot_bytes(codes, uint(sums[(i + 4) % 8]), sums[i % 8]);
    }
    int total = 0;
    [[unroll]] for (uint i = 0; i < 8; i++)
        total ^= sums[i];
    if (uint64_t(uint(total)) < args.outputs) OutWords(args.outputs).at[THREAD] = uint(total);
}
