#version 460
// Normalizes rows and rounds them into a product's input. The grid is (rows, copies).
#include "input.glsl"

layout(local_size_x = 128) in;

ARGUMENTS {
    Rows from;
    PackedInput to;
    Address places;  // If not null, [row][copy]: the token that each copy becomes.
    uint64_t copies;
} args;

Address row;
float factor;

float term(uint column) { return Floats(row).at[column]; }

vec4 quad_to_pack(uint column) {
    vec4 x = FloatQuads(row).at[column / 4];
    return args.from.norm == 0 ? x : x * factor * FloatQuads(args.from.norm).at[column / 4];
}

#include "pack.glsl"
#include "row_sum.glsl"

void main() {
    uint token =
        args.places == 0 ? BLOCK_INDEX.x : Words(args.places).at[BLOCK_INDEX.x * uint(args.copies) + BLOCK_INDEX.y];
    row = row_at(args.from.data, BLOCK_INDEX.x, padded(args.from.columns));
    if (args.from.norm != 0)
        factor = inverse_rms(sum_across(args.from.columns, true), args.from.columns, args.from.epsilon);
    pack_blocks(args.to, token, 0, args.to.blocks);
}
