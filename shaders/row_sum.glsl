// A sum across a row, by a whole block. The shader defines `float term(uint column)` before it includes this.
//
// A sum has only 16 lanes, so all threads first bring its terms to shared memory.
#include "arithmetic.glsl"

const uint STAGED_TERMS = 1024;
shared float staged_terms[STAGED_TERMS], lane_sums[SUM_LANES];

float sum_across(uint columns, bool squares) {
    float sum = 0.0;
    for (uint first = 0; first < columns; first += STAGED_TERMS) {
        barrier();  // The last terms have been added.
        // Zeros change no sum, and with them every load can be under way at once.
        [[unroll]] for (uint turn = 0; turn < STAGED_TERMS / THREADS; turn++) {
            uint i = turn * THREADS + THREAD;
            staged_terms[i] = first + i < columns ? term(first + i) : 0.0;
        }
        barrier();  // The terms are staged.
        if (THREAD < SUM_LANES) {
            [[unroll]] for (uint turn = 0; turn < STAGED_TERMS / SUM_LANES; turn++) {
                float x = staged_terms[turn * SUM_LANES + THREAD];
                sum = squares ? fma(x, x, sum) : sum + x;
            }
        }
    }
    if (THREAD < SUM_LANES) lane_sums[THREAD] = sum;
    barrier();  // The lanes are written.
    return ADD_LANES_IN(lane_sums, 0);
}
