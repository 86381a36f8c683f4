#version 460
// Changes each element in place. The grid is (rows, columns / 256).
#include "arithmetic.glsl"

layout(local_size_x = 256) in;
const uint MAP_SCALE = 0, MAP_CAP = 1, MAP_SILU = 2, MAP_GELU = 3;

ARGUMENTS {
    Address rows;
    Address factors;  // What an activation is multiplied by.
    uint columns, factor_stride, mapping;
    float constant;
} args;

float map(float x, uint column) {
    if (args.mapping == MAP_SCALE) return x * args.constant;
    if (args.mapping == MAP_CAP) {
        float e = exponential(x * divide(2.0, args.constant));
        return args.constant * divide(e - 1.0, e + 1.0);
    }
    float factor = Floats(row_at(args.factors, BLOCK_INDEX.x, args.factor_stride)).at[column];
    return activate(x, args.mapping == MAP_SILU) * factor;
}

void main() {
    uint column = BLOCK_INDEX.y * THREADS + THREAD;
    OutFloats row = OutFloats(row_at(args.rows, BLOCK_INDEX.x, padded(args.columns)));
    if (column < args.columns) row.at[column] = map(row.at[column], column);
}
