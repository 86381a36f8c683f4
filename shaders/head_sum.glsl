// Heads in shared memory, which are short enough for each thread to sum one on its own. The shader defines
// `HEAD_FLOATS` before it includes this.
#include "arithmetic.glsl"

shared float heads[HEAD_FLOATS];

// The count is a multiple of 16.
float sum_of_squares(uint start, uint count) {
    vec4 lanes[4] = {vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0)};
    for (uint at = start; at < start + count; at += SUM_LANES) {
        [[unroll]] for (uint quad = 0; quad < 4; quad++) {
            vec4 x = QUAD_IN(heads, at + 4 * quad);
            lanes[quad] = fma(x, x, lanes[quad]);
        }
    }
    return add_lanes(lanes[0], lanes[1], lanes[2], lanes[3]);
}
