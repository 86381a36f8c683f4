// The short convolution. A row needs only the products of the rows before it, so all rows run side by side.
//
//   state = [earlier token][channel] floats, each the entry gate times the input
#include "input.cuh"
#include "states.cuh"

constexpr u32 CONVOLVE_THREADS = 128;

struct ConvolveArgs {
    const float *entries, *exits, *inputs;  // [row][channel], as is `out`.
    const float *filter;                    // [tap][channel]
    float *out;
    PackedInput next;  // If it has data, the result is also packed into it.
    States states;
    u32 channels, taps;
};

// Taps add from the oldest. The grid is (rows, quads / 128).
KERNEL(convolve, ConvolveArgs, CONVOLVE_THREADS, 1) {
    u32 row = blockIdx.x, quad = blockIdx.y * CONVOLVE_THREADS + threadIdx.x, remembered = args.taps - 1;
    bool live = quad * 4 < args.channels;
    auto at = [&](u32 token) { return u64(token) * args.channels + quad * 4; };
    float4 sum = {};
    if (live) {
        SpanRows span = args.states.spans[args.states.row_spans[row]];
        StatePage state = args.states.head(args.states.row_spans[row], 0);
        for (u32 tap = 0; tap < args.taps; tap++) {
            // Tokens count from the first that the state remembers.
            u32 token = row - span.first + tap;
            float4 x = {}, weight = load<float4>(args.filter + at(tap));
            if (token >= remembered) {
                u64 own = at(span.first + token - remembered);
                x = multiply(load<float4>(args.entries + own), load<float4>(args.inputs + own));
            } else if (state.before) {
                x = load<float4>(state.before + at(token) * sizeof(float));
            }
            sum = {fmaf(weight.x, x.x, sum.x), fmaf(weight.y, x.y, sum.y), fmaf(weight.z, x.z, sum.z),
                   fmaf(weight.w, x.w, sum.w)};
            if (row + 1 == span.end && tap > 0) store(state.after + at(tap - 1) * sizeof(float), x);
        }
        sum = multiply(sum, load<float4>(args.exits + at(row)));
        store(args.out + at(row), sum);
    }
    if (args.next.data) pack_quad(args.next, row, quad, sum, live);
    pack_own_groups(args.next, args.out, row, quad, live);
}
