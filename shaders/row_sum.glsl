// A sum across a row, by a whole block. The shader defines `float term(uint column)` before it includes this.
//
// A sum has only 16 lanes, so all threads first bring its terms to shared memory.
#include "arithmetic.glsl"

const uint STAGED_TERMS = 1024;
shared float staged_terms[STAGED_TERMS], lane_sums[SUM_LANES];

float sum_across(uint columns, bool squares) {
    float sum = 0.0;
    for (uint first = 0; first < columns; first += STAGED_TERMS) {
        uint count = min(columns - first, STAGED_TERMS);
        barrier();  // The last terms have been added.
        for (uint i = THREAD; i < count; i += THREADS) staged_terms[i] = term(first + i);
        barrier();  // The terms are staged.
        if (THREAD < SUM_LANES) {
            for (uint i = THREAD; i < count; i += SUM_LANES) {
                float x = staged_terms[i];
                sum = squares ? fma(x, x, sum) : sum + x;
            }
        }
    }
    if (THREAD < SUM_LANES) lane_sums[THREAD] = sum;
    barrier();  // The lanes are written.
    return ADD_LANES_IN(lane_sums, 0);
}
