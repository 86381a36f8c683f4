// Nothing but int8 mma, to measure what the tensor cores can do.
#include "warp.cuh"

constexpr u32 PEAK_WARPS = 8, PEAK_CHAINS = 8;

struct PeakArgs {
    int *out;
    u32 rounds, seed;
};

KERNEL(tensor_peak, PeakArgs, PEAK_WARPS *WARP, 2) {
    int sums[PEAK_CHAINS][4] = {};
    u32 word = args.seed & (threadIdx.x * 0x01010101);
#pragma unroll 1
    for (u32 round = 0; round < args.rounds; round++) {
#pragma unroll
        for (u32 chain = 0; chain < PEAK_CHAINS; chain++)
            mma_s8(sums[chain], {word, word, word, word}, {word, word + chain});
    }
    u32 total = 0;
#pragma unroll
    for (u32 i = 0; i < PEAK_CHAINS * 4; i++) total += sums[i / 4][i % 4];
    // The compiler cannot know that there is nowhere to write, so it keeps the work.
    if (args.out) *args.out = total;
}
