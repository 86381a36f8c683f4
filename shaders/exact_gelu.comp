#version 460
// GELU in its exact form, in place. The grid is (rows, stride / 256).
#include "arithmetic.glsl"

layout(local_size_x = 256) in;

ARGUMENTS {
    Address rows;
    uint64_t stride;
} args;

void main() {
    const float COEFFICIENTS[6] = {4.88906e-5, 3.80036e-5, 3.2776263e-3, 2.1141006e-2, 4.9867347e-2, 1.0};
    uint column = BLOCK_INDEX.y * THREADS + THREAD;
    if (column >= uint(args.stride)) return;
    OutFloats row = OutFloats(row_at(args.rows, BLOCK_INDEX.x, uint(args.stride)));
    float x = row.at[column], size = abs(limit_magnitude(x, 10.0)), power = 5.383e-6;
    [[unroll]] for (uint i = 0; i < 6; i++)
        power = fma(power, size, COEFFICIENTS[i]);
    [[unroll]] for (uint i = 0; i < 4; i++)
        power *= power;
    row.at[column] = fma(divide(size, power), -0.5, x < 0.0 ? 0.0 : x);
}
