#version 460
// Copies the rows that a pass keeps. The grid is those rows.
#include "common.glsl"

layout(local_size_x = 256) in;

ARGUMENTS {
    Address from, to, rows;
    uint64_t stride;
} args;

void main() {
    uint stride = uint(args.stride);
    Words from = Words(row_at(args.from, Words(args.rows).at[BLOCK_INDEX.x], stride));
    OutWords to = OutWords(row_at(args.to, BLOCK_INDEX.x, stride));
    for (uint column = THREAD; column < stride; column += THREADS) to.at[column] = from.at[column];
}
