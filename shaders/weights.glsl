// Reads matrices in the layout of src/weights/packed.rs and src/weights/codebook.rs. A thread reads one row of a strip.
//
// The host gives the weight type as constants, from its `Format`, so one body serves every type.
#ifndef WEIGHTS
#define WEIGHTS
#include "input.glsl"

const uint SCALES_HALVES = 0, SCALES_BYTES = 1, SCALES_NIBBLES = 2, SCALES_POWERS = 3;
const uint VALUES_LINEAR = 0, VALUES_TABLE = 1, VALUES_INDEXED = 2, VALUES_F16 = 3, VALUES_BF16 = 4, VALUES_F32 = 5;

layout(constant_id = 0) const uint FORM = FORM_INT8;
layout(constant_id = 1) const uint VALUES = VALUES_LINEAR;
// Of a code, or of a float.
layout(constant_id = 2) const uint BITS = 8;
layout(constant_id = 3) const uint SPANS = 1;
layout(constant_id = 4) const uint SCALES = SCALES_HALVES;
layout(constant_id = 5) const bool HAS_MINIMUM = false;
// The type's first entry in `tables`.
layout(constant_id = 6) const uint FIRST_ENTRY = 0;
// These describe a codebook.
layout(constant_id = 7) const uint INDEX_HIGH_BITS = 0;
layout(constant_id = 8) const uint OCTET_PARTS = 1;
layout(constant_id = 9) const bool HAS_COLUMN_SIGNS = true;
layout(constant_id = 10) const float UNIT = 1.0;

// See src/backend/vulkan/tables.rs.
layout(std430, binding = 1) restrict readonly buffer Tables { uvec4 tables[]; };

const uint STRIP = 32;
const bool IS_QUANTIZED = VALUES <= VALUES_INDEXED, HAS_INTEGER_SCALES = FORM == FORM_INT8_GROUP;
const uint FIELDS = HAS_MINIMUM ? 2 : 1;
const uint LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
// Codes that count from the middle go to the top of their byte, where flipping one bit makes them signed.
const bool IS_CENTRED = VALUES == VALUES_LINEAR && !HAS_MINIMUM;
const uint RAISED_BITS = IS_CENTRED ? 8 - BITS : 0;
// In a type with a codebook, the cells of scales and of the indices' high bits.
const uint PLANES_END = SPANS + OCTET_PARTS * INDEX_HIGH_BITS;

// Of one row.
uint header_bytes(uint blocks) {
    if (!IS_QUANTIZED) return 0;
    if (VALUES == VALUES_INDEXED) return 2 + 4 * (PLANES_END + uint(!HAS_COLUMN_SIGNS));
    if (SCALES == SCALES_HALVES) return blocks * FIELDS * 2;
    if (SCALES == SCALES_POWERS) return blocks + blocks % 2;
    return FIELDS * 2 + blocks * SPANS * (SCALES == SCALES_BYTES ? FIELDS : 1);
}
uint block_cells() { return VALUES == VALUES_INDEXED ? OCTET_PARTS + uint(HAS_COLUMN_SIGNS) : BITS; }
uint group_bytes(uint blocks) { return blocks == 0 ? 0 : STRIP * (header_bytes(blocks) + 4 * blocks * block_cells()); }
// With integer scales, every group is whole.
uint blocks_in_group(uint row_blocks, uint group) {
    return HAS_INTEGER_SCALES ? GROUP_BLOCKS : min(row_blocks - group * GROUP_BLOCKS, GROUP_BLOCKS);
}

// One row's part of a group.
struct RowGroup {
    Address header, codes;
    uint row;
};

// For a matrix whose rows have this many blocks.
RowGroup row_group(Address matrix, uint blocks, uint row, uint group) {
    uint strip_bytes = blocks / GROUP_BLOCKS * group_bytes(GROUP_BLOCKS) + group_bytes(blocks % GROUP_BLOCKS);
    Address header = matrix + uint64_t(row / STRIP) * strip_bytes + group * group_bytes(GROUP_BLOCKS);
    return RowGroup(header, header + STRIP * header_bytes(blocks_in_group(blocks, group)), row % STRIP);
}

uint cell_of(RowGroup from, uint block, uint cell) {
    return Words(from.codes + (block * block_cells() * STRIP + from.row) * 4).at[cell * STRIP];
}
uint header_cell(RowGroup from, uint cell) { return Words(from.header + 2 * STRIP).at[cell * STRIP + from.row]; }
float half_at(Address halves, uint index, uint row) {
    return unpackHalf2x16(uint(Halves(halves).at[index * STRIP + row])).x;
}
int header_byte(RowGroup from, uint index) {
    uint halves = SCALES == SCALES_POWERS ? 0 : FIELDS;
    return int(int8_t(Bytes(from.header).at[(2 * halves + index) * STRIP + from.row]));
}

void load_indexed(RowGroup from, uint block, out uint quads[8]) {
    uint signs = HAS_COLUMN_SIGNS ? cell_of(from, block, OCTET_PARTS)
                                  : (header_cell(from, PLANES_END) >> 4 * block & 15) * 0x11111111u;
    [[unroll]] for (uint part = 0; part < OCTET_PARTS; part++) {
        uint low_bytes = cell_of(from, block, part), high_bytes = 0;
        [[unroll]] for (uint bit = 0; bit < INDEX_HIGH_BITS; bit++)
            high_bytes |= (header_cell(from, SPANS + part * INDEX_HIGH_BITS + bit) >> block & EACH_BYTE) << bit;
        [[unroll]] for (uint octet = 0; octet < 4; octet++) {
            uvec4 entry = tables[FIRST_ENTRY + (low_bytes >> 8 * octet & 255 | (high_bytes >> 8 * octet & 255) << 8)];
            [[unroll]] for (uint quad = 0; quad < 2 / OCTET_PARTS; quad++) {
                uint has_sign = (signs >> (4 * (part + quad) + octet) & EACH_BYTE) * 255;
                quads[2 * octet + part + quad] = entry[quad] & ~has_sign | entry[2 + quad] & has_sign;
            }
        }
    }
}

// A byte of a cell holds a code of one of the first four quads, and one of the last four.
void load_from_table(RowGroup from, uint block, out uint quads[8]) {
    [[unroll]] for (uint cell = 0; cell < 4; cell++) {
        uint codes = cell_of(from, block, cell);
        uvec2 values = uvec2(0);
        [[unroll]] for (uint i = 0; i < 4; i++)
            values |= tables[FIRST_ENTRY + (codes >> 8 * i & 255)].xy << 8 * i;
        quads[cell] = values.x;
        quads[cell + 4] = values.y;
    }
}

uint plane_field(RowGroup from, uint block, uint first_cell, uint bits, uint quad) {
    return cell_of(from, block, first_cell + quad % bits) >> quad / bits * bits & ((1u << bits) - 1) * EACH_BYTE;
}

// The values of a quantized block as signed bytes, raised by `RAISED_BITS`.
void load_block(RowGroup from, uint block, out uint quads[8]) {
    if (VALUES == VALUES_INDEXED) {
        load_indexed(from, block, quads);
    } else if (VALUES == VALUES_TABLE) {
        load_from_table(from, block, quads);
    } else {
        [[unroll]] for (uint quad = 0; quad < 8; quad++) {
            uint codes = plane_field(from, block, 0, LOW_BITS, quad);
            if (HIGH_BITS > 0) codes |= plane_field(from, block, LOW_BITS, HIGH_BITS, quad) << LOW_BITS;
            quads[quad] = IS_CENTRED ? codes << RAISED_BITS ^ 0x80 * EACH_BYTE : codes;
        }
    }
}

// A span's scale and minimum: integers in a type with integer scales, and otherwise the bits of floats.
ivec2 load_scales(RowGroup from, uint block, uint span) {
    if (VALUES == VALUES_INDEXED) return ivec2(2 * (header_cell(from, span) >> 4 * block & 15) + 1, 0);
    uint index = block * SPANS + span;
    if (SCALES == SCALES_NIBBLES) return ivec2(header_byte(from, index)) >> ivec2(0, 4) & 15;
    if (SCALES == SCALES_BYTES)
        return ivec2(header_byte(from, index * FIELDS), HAS_MINIMUM ? header_byte(from, index * FIELDS + 1) : 0);
    if (SCALES == SCALES_POWERS) {
        // The two smallest are subnormal.
        int power = header_byte(from, index);
        return ivec2(power < -126 ? 1 << (power + 149) : (power + 127) << 23, 0);
    }
    float minimum = HAS_MINIMUM ? half_at(from.header, index * FIELDS + 1, from.row) : 0.0;
    return floatBitsToInt(vec2(half_at(from.header, index * FIELDS, from.row), minimum));
}

// What integer scales and minimums are multiplied by.
vec2 load_factors(RowGroup from) {
    if (!HAS_INTEGER_SCALES) return vec2(0.0);
    return vec2(half_at(from.header, 0, from.row) * UNIT, HAS_MINIMUM ? half_at(from.header, 1, from.row) : 0.0);
}

// Columns `2 * pair` and the next of a group of float weights.
vec2 load_float_pair(RowGroup from, uint pair) {
    if (VALUES == VALUES_F16)
        return vec2(half_at(from.codes, 2 * pair, from.row), half_at(from.codes, 2 * pair + 1, from.row));
    if (VALUES == VALUES_F32) return uintBitsToFloat(uvec2(cell_of(from, 0, 2 * pair), cell_of(from, 0, 2 * pair + 1)));
    uint both = cell_of(from, 0, pair);
    return uintBitsToFloat(uvec2(both << 16, both & 0xffff0000u));
}

// A quantized row's sum with one token, within a group. With float scales, `part` has the bits of a float.
struct GroupSum {
    int part, minimums;
};

// `input_sums` is the input's word of sums for the block.
GroupSum add_span(GroupSum sum, uint span, int dot, ivec2 scales, float input_scale, uint input_sums) {
    if (HAS_INTEGER_SCALES) {
        uint minimums = pair_of(span == 0 ? scales.y : 0, span == SPANS - 1 ? scales.y : 0);
        return GroupSum(sum.part + dot * scales.x, HAS_MINIMUM ? dot_pairs(minimums, input_sums, sum.minimums) : 0);
    }
    float part = fma(float(dot >> RAISED_BITS), intBitsToFloat(scales.x) * input_scale, intBitsToFloat(sum.part));
    if (HAS_MINIMUM) part = fma(intBitsToFloat(scales.y), uintBitsToFloat(input_sums), part);
    return GroupSum(floatBitsToInt(part), 0);
}

// What the group adds to the total.
float end_group(GroupSum sum, vec2 factors, float input_scale) {
    if (!HAS_INTEGER_SCALES) return intBitsToFloat(sum.part);
    float part = float(sum.part >> RAISED_BITS) * factors.x;
    if (HAS_MINIMUM) part = fma(float(sum.minimums), factors.y, part);
    return part * input_scale;
}
#endif
