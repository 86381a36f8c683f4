#version 460
// Normalizes each run of a row on its own. The grid is (rows, runs).
#include "input.glsl"

layout(local_size_x = 128) in;

ARGUMENTS {
    Rows from;  // Its columns are those of one run.
    // Rows like `from`'s, or null. The result is multiplied by the gate's SiLU, or added to the addend.
    Address gate, addend;
    Address outputs;  // Not `from`, but it may be `addend`.
    uint64_t stride;
} args;

Address own_run(Address rows) {
    return row_at(rows, BLOCK_INDEX.x, uint(args.stride)) + BLOCK_INDEX.y * args.from.columns * 4;
}

float term(uint column) { return Floats(own_run(args.from.data)).at[column]; }

#include "row_sum.glsl"

void main() {
    float factor = inverse_rms(sum_across(args.from.columns, true), args.from.columns, args.from.epsilon);
    for (uint column = THREAD; column < args.from.columns; column += THREADS) {
        float x = term(column) * factor * Floats(args.from.norm).at[column];
        if (args.gate != 0) x = activate(Floats(own_run(args.gate)).at[column], true) * x;
        if (args.addend != 0) x = OutFloats(own_run(args.addend)).at[column] + x;
        OutFloats(own_run(args.outputs)).at[column] = x;
    }
}
