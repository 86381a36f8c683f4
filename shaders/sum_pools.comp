#version 460
// Adds each pool's rows to its sum so far. The grid is (pools, columns / 256).
#include "common.glsl"

layout(local_size_x = 256) in;

ARGUMENTS {
    Address rows;
    Address starts;        // Pool p has the rows from entry p up to entry p + 1.
    Address before, sums;  // [pool][columns]
    uint64_t columns;
} args;

void main() {
    uint pool = BLOCK_INDEX.x, column = BLOCK_INDEX.y * THREADS + THREAD, columns = uint(args.columns);
    if (column >= columns) return;
    float sum = Floats(row_at(args.before, pool, columns)).at[column];
    for (uint row = Words(args.starts).at[pool]; row < Words(args.starts).at[pool + 1]; row++)
        sum += Floats(row_at(args.rows, row, padded(columns))).at[column];
    OutFloats(row_at(args.sums, pool, columns)).at[column] = sum;
}
