#version 460
// The short convolution. The grid is (rows, channels / 512).
//
//   state = [earlier token][channel] floats, each the entry gate times the input
#include "input.glsl"
#include "states.glsl"

layout(local_size_x = 256) in;
const uint MADE_COLUMNS = 512;
#include "hand_off.glsl"

ARGUMENTS {
    Address entries, exits, inputs;  // [row][channel], as is `outputs`.
    Address weights, outputs;
    PackedInput next;  // If it has data, the result is also packed into it.
    States states;
    uint channels, taps;
} args;

float element(Address rows, uint row, uint channel) { return Floats(row_at(rows, row, args.channels)).at[channel]; }
float unfiltered(uint row, uint channel) {
    return element(args.entries, row, channel) * element(args.inputs, row, channel);
}

#include "filter.glsl"

void main() {
    uint row = BLOCK_INDEX.x;
    State state = state_of(args.states, Words(args.states.row_spans).at[row], 0);
    for (uint i = THREAD; i < min(MADE_COLUMNS, args.channels - first_made_column()); i += THREADS) {
        uint channel = first_made_column() + i;
        float sum = filter_channel(state, History(channel, args.channels), args.weights, args.taps, args.channels, row,
                                   channel);
        made[i] = sum * element(args.exits, row, channel);
        OutFloats(row_at(args.outputs, row, args.channels)).at[channel] = made[i];
    }
    hand_off(args.next, row);
}
