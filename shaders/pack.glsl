// Rounds a row into a product's input. A thread takes a block. The shader defines `vec4 quad_to_pack(uint column)`
// before it includes this.
#include "input.glsl"

// By block, or by four lanes of a group's sum of squares.
shared uint largest_in_blocks[THREADS];
shared vec4 squares_in_lanes[THREADS];

uint largest_in_block(uint block) {
    uvec4 largest = uvec4(0);
    [[unroll]] for (uint quad = 0; quad < BLOCK / 4; quad++)
        largest = max(largest, floatBitsToUint(quad_to_pack(block * BLOCK + quad * 4)) & ~SIGN_BIT);
    return max(max(largest.x, largest.y), max(largest.z, largest.w));
}

// The first four blocks' threads each take four lanes of their group.
vec4 squares_in_group(uint block, uint blocks) {
    vec4 sums = vec4(0.0);
    uint start = block / GROUP_BLOCKS * GROUP, end = min(start + GROUP, blocks * BLOCK);
    for (uint column = start + block % GROUP_BLOCKS * 4; column < end; column += SUM_LANES) {
        vec4 x = quad_to_pack(column);
        sums = fma(x, x, sums);
    }
    return sums;
}

ivec4 codes_at(uint column, Rounding rounding) {
    return floatBitsToInt(quad_to_pack(column) * rounding.inverse + ROUNDER) - ROUNDER_BITS;
}

void store_block(PackedInput to, uint token, uint block, Rounding rounding) {
    OutWords values = OutWords(values_at(to, token, block));
    ivec2 sums = ivec2(0);
    for (uint quad = 0; quad < BLOCK / 4; quad++) {
        uint column = block * BLOCK + quad * 4;
        if (to.form == FORM_F32) {
            OutWordQuads(values).at[quad] = floatBitsToUint(quad_to_pack(column));
            continue;
        }
        ivec4 codes = codes_at(column, rounding);
        if (to.form == FORM_INT16_GROUP) {
            values.at[2 * quad] = pair_of(codes.x, codes.y);
            values.at[2 * quad + 1] = pair_of(codes.z, codes.w);
        } else {
            uvec4 bytes = uvec4(codes) & 0xffu;
            values.at[quad] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
            int sum = codes.x + codes.y + codes.z + codes.w;
            sums += quad < 4 ? ivec2(sum, 0) : ivec2(0, sum);
        }
    }
    OutFloats(scale_at(to, token, block)).at[0] = rounding.scale;
    if (to.form == FORM_INT8) OutFloats(sums_at(to, token, block)).at[0] = rounding.scale * float(sums.x + sums.y);
    if (to.form == FORM_INT8_GROUP) OutWords(sums_at(to, token, block)).at[0] = pair_of(sums.x, sums.y);
}

// Of this thread's block, once the sizes are written.
Rounding own_rounding(uint form) {
    uint group_start = THREAD - THREAD % GROUP_BLOCKS;
    if (form == FORM_INT16_GROUP) {
        return rounding_to_16_bits(add_lanes(squares_in_lanes[group_start], squares_in_lanes[group_start + 1],
                                             squares_in_lanes[group_start + 2], squares_in_lanes[group_start + 3]));
    }
    if (!is_8_bit(form)) return Rounding(1.0, 1.0);
    uint largest = largest_in_blocks[THREAD];
    if (form == FORM_INT8_GROUP) {
        for (uint i = 0; i < GROUP_BLOCKS; i++) largest = max(largest, largest_in_blocks[group_start + i]);
    }
    return rounding_to_8_bits(largest);
}

// Packs the blocks from `first`, which starts a group, up to `end`. The whole block of threads must call it.
void pack_blocks(PackedInput to, uint token, uint first, uint end) {
    for (uint start = first; start < end; start += THREADS) {
        uint block = start + THREAD;
        barrier();  // The values are written, and the last round's sizes have been read.
        if (is_8_bit(to.form) && block < end) largest_in_blocks[THREAD] = largest_in_block(block);
        if (to.form == FORM_INT16_GROUP && block % GROUP_BLOCKS < 4)
            squares_in_lanes[THREAD] = squares_in_group(block, end);
        barrier();  // The sizes are written.
        if (block < end) store_block(to, token, block, own_rounding(to.form));
    }
}
