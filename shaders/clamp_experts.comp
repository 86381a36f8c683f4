#version 460
// The clamped gating, packed for the down projection. The grid is (routes, columns / 1024).
#include "experts.glsl"
#include "input.glsl"

layout(local_size_x = 256) in;
const uint MADE_COLUMNS = 1024;
#include "hand_off.glsl"

ARGUMENTS {
    Address routes, places;
    Address gates, ups;              // [place][padded(columns)]
    Address gate_biases, up_biases;  // [expert][padded(columns)]
    PackedInput to;
    float limit, slope;
} args;

void main() {
    uint place = Words(args.places).at[BLOCK_INDEX.x], expert = Routes(args.routes).at[BLOCK_INDEX.x].expert;
    uint stride = args.to.blocks * BLOCK;
    for (uint i = THREAD; i < min(MADE_COLUMNS, stride - first_made_column()); i += THREADS) {
        uint column = first_made_column() + i;
        float gate = Floats(row_at(args.gates, place, stride)).at[column] +
                     Floats(row_at(args.gate_biases, expert, stride)).at[column];
        float up = Floats(row_at(args.ups, place, stride)).at[column] +
                   Floats(row_at(args.up_biases, expert, stride)).at[column];
        // The comparison keeps a NaN.
        gate = gate > args.limit ? args.limit : gate;
        made[i] = divide(gate, 1.0 + exponential(gate * -args.slope)) * (limit_magnitude(up, args.limit) + 1.0);
    }
    hand_off(args.to, place);
}
