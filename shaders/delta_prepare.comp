#version 460
// Filters and scales a head's channels. The grid is (rows, heads).
#include "delta.glsl"

layout(local_size_x = 128) in;
const uint HEAD_FLOATS = 3 * 256;
#include "head_sum.glsl"

uint all_channels() { return 2 * args.key_heads * args.key_size + args.heads * args.value_size; }
float unfiltered(uint row, uint channel) { return Floats(row_at(args.channels, row, all_channels())).at[channel]; }

#include "filter.glsl"

uint channel_of(uint head, uint own) {
    uint key_head = args.is_tiled != 0 ? head % args.key_heads : head / (args.heads / args.key_heads);
    uint size = args.key_size, keys = args.key_heads * size;
    if (own >= 2 * size) return 2 * keys + head * args.value_size + own - 2 * size;
    return own / size * keys + key_head * size + own % size;
}

float softplus(float x) {
    const float COEFFICIENTS[7] = {2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0};
    float e = exponential(-abs(x)), z = divide(e, 2.0 + e), series = 2.0 / 15.0;
    [[unroll]] for (uint i = 0; i < 7; i++)
        series = fma(series, z * z, COEFFICIENTS[i]);
    return fma(series, z, max(x, 0.0));
}

void main() {
    uint row = BLOCK_INDEX.x, head = BLOCK_INDEX.y, size = args.key_size, count = head_channels();
    State state = state_of(args.states, Words(args.states.row_spans).at[row], head);
    for (uint own = THREAD; own < count; own += THREADS) {
        History history = History(size * args.value_size + own, count);
        float sum = filter_channel(state, history, args.weights, args.taps, all_channels(), row, channel_of(head, own));
        heads[own] = activate(sum, true);
    }
    barrier();  // The channels are filtered.

    OutFloats prepared = OutFloats(prepared_row(row, head));
    for (uint part = 0; part < 2; part++) {
        float inverse = divide(1.0, square_root(sum_of_squares(part * size, size) + 1e-6));
        float scale = part == 0 ? divide(1.0, square_root(float(size))) : 1.0;
        for (uint i = THREAD; i < size; i += THREADS)
            prepared.at[part * size + i % 4 * (size / 4) + i / 4] = heads[part * size + i] * inverse * scale;
    }
    for (uint own = 2 * size + THREAD; own < count; own += THREADS) prepared.at[own] = heads[own];
    if (THREAD == 0) {
        uint at = row * padded(args.heads) + head;
        float step = softplus(Floats(args.steps).at[at] + Floats(args.step_biases).at[head]);
        prepared.at[count] = exponential(Floats(args.decay_rates).at[head] * step);
        prepared.at[count + 1] = sigmoid(Floats(args.strengths).at[at]);
    }
}
