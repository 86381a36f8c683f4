#version 460
// Adds up a row's experts. The grid is (rows, columns / 256).
#include "arithmetic.glsl"
#include "experts.glsl"

layout(local_size_x = 256) in;

ARGUMENTS {
    Address routes, places;
    Address results;  // [place][padded(columns)]
    Address biases;   // [expert][padded(columns)], or null.
    // Null, or rows of a shared expert's output; null, or rows of one value whose sigmoid is its weight.
    Address shared_results, shared_gates;
    Address addend;  // Null, or rows that the sum is added to.
    Address outputs;
    uint chosen, columns;
} args;

void main() {
    uint row = BLOCK_INDEX.x, column = BLOCK_INDEX.y * THREADS + THREAD, stride = padded(args.columns);
    if (column >= args.columns) return;
    float branch = 0.0;
    for (uint index = row * args.chosen; index < (row + 1) * args.chosen; index++) {
        Route route = Routes(args.routes).at[index];
        float result = Floats(row_at(args.results, Words(args.places).at[index], stride)).at[column];
        if (args.biases != 0) result += Floats(row_at(args.biases, route.expert, stride)).at[column];
        branch = fma(route.weight, result, branch);
    }
    if (args.shared_results != 0) {
        float weight = args.shared_gates == 0 ? 1.0 : sigmoid(Floats(args.shared_gates).at[row * padded(1)]);
        branch = fma(weight, Floats(row_at(args.shared_results, row, stride)).at[column], branch);
    }
    if (args.addend != 0) branch = OutFloats(row_at(args.addend, row, stride)).at[column] + branch;
    OutFloats(row_at(args.outputs, row, stride)).at[column] = branch;
}
