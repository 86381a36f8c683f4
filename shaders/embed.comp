#version 460
// Looks up each row's token in the embedding table. The grid is the rows, and a thread takes a block of columns.
#include "weights.glsl"

layout(local_size_x = 64) in;

ARGUMENTS {
    Address table, tokens, residual;
    uint columns;
    float scale;
} args;

void embed_quantized(RowGroup from, uint block, OutFloats outputs) {
    uint quads[8];
    load_block(from, block, quads);
    [[unroll]] for (uint quad = 0; quad < 8; quad++) {
        ivec2 fields = load_scales(from, block, quad * SPANS / 8);
        vec2 scales = HAS_INTEGER_SCALES ? load_factors(from) * vec2(fields) : intBitsToFloat(fields);
        [[unroll]] for (int i = 0; i < 4; i++) {
            float weight = scales.x * float(bitfieldExtract(int(quads[quad]), 8 * i, 8) >> RAISED_BITS);
            outputs.at[4 * quad + i] = (HAS_MINIMUM ? weight + scales.y : weight) * args.scale;
        }
    }
}

void main() {
    uint token = Words(args.tokens).at[BLOCK_INDEX.x], blocks = divide_up(args.columns, BLOCK);
    for (uint block = THREAD; block < blocks; block += THREADS) {
        RowGroup from = row_group(args.table, blocks, token, block / GROUP_BLOCKS);
        OutFloats outputs = OutFloats(row_at(args.residual, BLOCK_INDEX.x * blocks + block, BLOCK));
        if (IS_QUANTIZED) {
            embed_quantized(from, block % GROUP_BLOCKS, outputs);
            continue;
        }
        for (uint pair = 0; pair < BLOCK / 2; pair++) {
            vec2 values = load_float_pair(from, block % GROUP_BLOCKS * BLOCK / 2 + pair) * args.scale;
            outputs.at[2 * pair] = values.x;
            outputs.at[2 * pair + 1] = values.y;
        }
    }
}
