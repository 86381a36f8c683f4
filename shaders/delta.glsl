// The gated delta rule: all that does not depend on the state, for every row at once, and then the recurrence.
//
//   state    = [value / 16][key][value % 16] floats, then [earlier token][the head's channel], as on the CPU
//   prepared = [row][head]: the query and the key as [key % 4][key / 4], the value, the decay and the strength
#include "states.glsl"

ARGUMENTS {
    Address channels, strengths, steps;  // Rows.
    Address weights, decay_rates, step_biases;
    Address prepared, outputs;
    States states;
    uint heads, key_heads, key_size, value_size, taps, is_tiled;
} args;

uint head_channels() { return 2 * args.key_size + args.value_size; }
Address prepared_row(uint row, uint head) {
    return row_at(args.prepared, row * args.heads + head, head_channels() + 4);
}
