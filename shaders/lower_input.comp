#version 460
// An adapter's first product. The grid is (tokens, matrices, ranks / 8), and 16 threads take a rank.
#include "adapters.glsl"
#include "input.glsl"

layout(local_size_x = 128) in;

ARGUMENTS {
    Adapters adapters;
    PackedInput inputs;
    uint64_t first_matrix;
} args;

shared float lanes[THREADS];

void main() {
    uint token = BLOCK_INDEX.x, matrix = uint(args.first_matrix) + BLOCK_INDEX.y, columns = args.inputs.blocks * BLOCK;
    uint rank = (BLOCK_INDEX.z * THREADS + THREAD) / SUM_LANES;
    Term term = term_of(args.adapters, token, matrix);
    bool is_live = rank < uint(term.rank);
    float sum = 0.0;
    for (uint column = THREAD % SUM_LANES; is_live && column < columns; column += SUM_LANES)
        sum = fma(Floats(row_at(term.down, rank, columns)).at[column], unpack_input(args.inputs, token, column), sum);
    lanes[THREAD] = sum;
    barrier();  // The lanes are written.
    if (is_live && THREAD % SUM_LANES == 0) {
        float scale = RowAdapters(args.adapters.rows).at[token].scale;
        OutFloats(lows_of(args.adapters, token, matrix)).at[rank] = ADD_LANES_IN(lanes, THREAD) * scale;
    }
}
