#version 460
// An encoder's layer norm, in place. The grid is the rows.
#include "arithmetic.glsl"

layout(local_size_x = 128) in;

ARGUMENTS {
    Address residual, weights, bias;
    uint columns;
    float epsilon;
} args;

float mean = 0.0;

OutFloats own_row() { return OutFloats(row_at(args.residual, BLOCK_INDEX.x, padded(args.columns))); }
float term(uint column) { return own_row().at[column] - mean; }

#include "row_sum.glsl"

void main() {
    mean = divide(sum_across(args.columns, false), float(args.columns));
    float factor = inverse_rms(sum_across(args.columns, true), args.columns, args.epsilon);
    for (uint column = THREAD; column < args.columns; column += THREADS)
        own_row().at[column] = term(column) * factor * Floats(args.weights).at[column] + Floats(args.bias).at[column];
}
