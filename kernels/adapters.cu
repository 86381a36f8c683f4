// An adapter's first product. The second is part of finishing the matrix's own.
#include "adapters.cuh"

constexpr u32 LOWER_RANKS = 8;

struct LowerArgs {
    Adapters adapters;
    PackedInput input;
    u64 first_matrix;
};

// The grid is (tokens, matrices, ranks / 8), and 16 lanes take a rank.
KERNEL(lower_input, LowerArgs, LOWER_RANKS *SUM_LANES, 1) {
    u32 token = blockIdx.x, matrix = u32(args.first_matrix) + blockIdx.y, columns = args.input.blocks * BLOCK;
    u32 rank = blockIdx.z * LOWER_RANKS + threadIdx.x / SUM_LANES;
    const Term &term = args.adapters.term(token, matrix);
    // Ranks come in fours, so a whole warp takes this branch or not.
    if (rank >= term.rank) return;
    float sum = 0.0f;
#pragma unroll 4
    for (u32 column = threadIdx.x % SUM_LANES; column < columns; column += SUM_LANES)
        sum = fmaf(term.down[u64(rank) * columns + column], unpack(args.input, token, column), sum);
    sum = reduce_lanes<SUM_LANES>(sum, Add());
    if (threadIdx.x % SUM_LANES == 0) args.adapters.low(token, matrix)[rank] = sum * args.adapters.rows[token].scale;
}
