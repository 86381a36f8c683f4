// One decoder for each weight type, over the layout of src/weights/packed.rs. A decoder has:
//
//   FORM                     what its input is rounded to
//   SCALE_BYTES, CODE_BYTES  of one row in one block
//   DEPTH                    blocks to load before using the first, about 4 KB for a warp
//   fetch(block)             starts the loads of this lane's `Weights`
//   accumulate(...)          adds one block's products to `Sums`, for each tile of tokens
//   value(block, row, col)   one weight, for embeddings
//
// Lane (g, t) computes rows 4g..4g+3 of a strip for tokens 2t and 2t+1 of a tile. Its rows lie side by side in a
// cell, so one 16-byte load gives it a word of each: the first two feed one mma, and the other two a second.
#pragma once
#include "input.cuh"

constexpr u32 STRIP = 32;
constexpr u32 GROUP_BLOCKS = 8;
constexpr u32 CELL_BYTES = 4 * STRIP;

// [pair of rows][row in the pair * 2 + token], which is `c` of the two mma.
using Sums = float[2][4];

struct WeightBlock {
    const u8 *scales;
    const u8 *codes;

    // The index is in two parts so that a constant `further` becomes an offset in the instruction.
    DEVICE uint4 cell(u32 index, u32 further = 0) const {
        return load_constant<uint4>(codes + (index * CELL_BYTES + lane_g() * 16) + further * CELL_BYTES);
    }

    DEVICE uint2 lane_scales() const { return load_constant<uint2>(scales + lane_g() * 8); }
    DEVICE float scale(u32 row) const { return from_f16(load<u16>(scales + row * 2)); }
    DEVICE const u8 *word(u32 cell, u32 row) const { return codes + cell * CELL_BYTES + row * 4; }
};

template <class Decoder> struct Strip {
    static constexpr u32 BLOCK_BYTES = (Decoder::SCALE_BYTES + Decoder::CODE_BYTES) * STRIP;
    const u8 *start;
    u32 blocks;

    DEVICE Strip(const u8 *matrix, u32 strip, u32 blocks)
        : start(matrix + u64(strip) * blocks * BLOCK_BYTES), blocks(blocks) {}

    DEVICE const u8 *group_start(u32 group) const { return start + group * GROUP_BLOCKS * BLOCK_BYTES; }
    DEVICE u32 group_blocks(u32 group) const { return min(blocks - group * GROUP_BLOCKS, GROUP_BLOCKS); }

    DEVICE void prefetch_group(u32 group) const {
        if (group * GROUP_BLOCKS < blocks) prefetch_range(group_start(group), group_blocks(group) * BLOCK_BYTES);
    }

    DEVICE WeightBlock block(u32 group, u32 within) const {
        const u8 *scales = group_start(group);
        const u8 *codes = scales + group_blocks(group) * Decoder::SCALE_BYTES * STRIP;
        return {scales + within * Decoder::SCALE_BYTES * STRIP, codes + within * Decoder::CODE_BYTES * STRIP};
    }

    DEVICE WeightBlock block(u32 index) const { return block(index / GROUP_BLOCKS, index % GROUP_BLOCKS); }
};

// `a` for one pair of rows, from two cells.
DEVICE uint4 row_pair(u32 pair, uint4 low, uint4 high) {
    return pair == 0 ? uint4{low.x, low.y, high.x, high.y} : uint4{low.z, low.w, high.z, high.w};
}

// `(words & keep) ^ flip`, which is one instruction a word.
DEVICE uint4 mask_and_flip(uint4 words, u32 keep, u32 flip) {
    return {(words.x & keep) ^ flip, (words.y & keep) ^ flip, (words.z & keep) ^ flip, (words.w & keep) ^ flip};
}

// For types with one f16 scale a block. `low` and `high` are signed bytes, UNIT times the codes.
template <int UNIT, u32 TILES>
DEVICE void accumulate_int8(uint4 low, uint4 high, uint2 scales, Records<FORM_INT8> input, Sums (&sums)[TILES]) {
    float row_scales[4] = {from_f16(scales.x), from_f16(scales.x >> 16), from_f16(scales.y), from_f16(scales.y >> 16)};
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) {
        uint2 codes = input.fragment<uint2>(tile);
        float2 token_scales = input.scales(tile);
#pragma unroll
        for (u32 pair = 0; pair < 2; pair++) {
            // A dot product is below 2^22, so on top of these bits it reads as a float with no slow conversion.
            int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
            mma_s8(dots, row_pair(pair, low, high), codes);
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                float dot = fmaf(__int_as_float(dots[i]), 1.0f / UNIT, -ROUNDER / UNIT);
                float scale = row_scales[pair * 2 + i / 2] * (i % 2 ? token_scales.y : token_scales.x);
                sums[tile][pair][i] = fmaf(dot, scale, sums[tile][pair][i]);
            }
        }
    }
}

// One column without tensor cores.
DEVICE void accumulate_column(float4 rows, float first_token, float second_token, Sums &sums) {
    float weights[4] = {rows.x, rows.y, rows.z, rows.w};
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        sums[i / 4][i % 4] = fmaf(weights[i / 2], i % 2 ? second_token : first_token, sums[i / 4][i % 4]);
}

DEVICE float4 as_floats(uint4 bits) {
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
}

DEVICE uint4 shift_left(uint4 words, u32 bits) {
    return {words.x << bits, words.y << bits, words.z << bits, words.w << bits};
}

struct Q8_0 {
    static constexpr u32 FORM = FORM_INT8, SCALE_BYTES = 2, CODE_BYTES = 32, DEPTH = 4;
    struct Weights {
        uint4 low, high;
        uint2 scales;
    };

    static DEVICE Weights fetch(WeightBlock block) {
        return {block.cell(lane_t()), block.cell(lane_t(), 4), block.lane_scales()};
    }

    template <u32 TILES>
    static DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) {
        uint4 low = mask_and_flip(weights.low, ~0u, 0x80808080), high = mask_and_flip(weights.high, ~0u, 0x80808080);
        accumulate_int8<1>(low, high, weights.scales, input, sums);
    }

    static DEVICE float value(WeightBlock block, u32 row, u32 column) {
        return float(block.word(column / 4, row)[column % 4] - 128) * block.scale(row);
    }
};

struct Q4_0 {
    static constexpr u32 FORM = FORM_INT8, SCALE_BYTES = 2, CODE_BYTES = 16, DEPTH = 8;
    struct Weights {
        uint4 nibbles;
        uint2 scales;
    };

    static DEVICE Weights fetch(WeightBlock block) { return {block.cell(lane_t()), block.lane_scales()}; }

    template <u32 TILES>
    static DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) {
        // A nibble in the top of a byte, with its top bit flipped, is 16 * (nibble - 8).
        uint4 low = mask_and_flip(shift_left(weights.nibbles, 4), 0xf0f0f0f0, 0x80808080);
        uint4 high = mask_and_flip(weights.nibbles, 0xf0f0f0f0, 0x80808080);
        accumulate_int8<16>(low, high, weights.scales, input, sums);
    }

    static DEVICE float value(WeightBlock block, u32 row, u32 column) {
        return float((block.word(column % 16 / 4, row)[column % 4] >> (column / 16 * 4) & 15) - 8) * block.scale(row);
    }
};

// In the 16-bit types lane t takes columns 8t..8t+7 of both operands: which k a column plays does not matter.
struct Bf16 {
    static constexpr u32 FORM = FORM_BF16, SCALE_BYTES = 0, CODE_BYTES = 64, DEPTH = 2;
    struct Weights {
        uint4 cells[4];
        WeightBlock block;
    };

    static DEVICE Weights fetch(WeightBlock block) {
        if (is_turing()) return {{}, block};
        u32 first = lane_t() * 4;
        return {{block.cell(first), block.cell(first, 1), block.cell(first, 2), block.cell(first, 3)}, block};
    }

    template <u32 TILES>
    static DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) {
        if (is_turing()) return accumulate_plainly(weights.block, input, sums);
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            uint4 x = input.fragment<uint4>(tile);
#pragma unroll
            for (u32 pair = 0; pair < 2; pair++) {
                mma_m16n8k16_bf16(sums[tile][pair], row_pair(pair, weights.cells[0], weights.cells[1]), {x.x, x.y});
                mma_m16n8k16_bf16(sums[tile][pair], row_pair(pair, weights.cells[2], weights.cells[3]), {x.z, x.w});
            }
        }
    }

    template <u32 TILES>
    static DEVICE void accumulate_plainly(WeightBlock block, Records<FORM> input, Sums (&sums)[TILES]) {
#pragma unroll(8 / TILES)
        for (u32 cell = 0; cell < BLOCK / 2; cell++) {
            uint4 pairs = block.cell(cell);
            float4 odd = as_floats(mask_and_flip(pairs, 0xffff0000, 0)), even = as_floats(shift_left(pairs, 16));
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                u32 first = load<u32>(input.values(tile, lane_t() * 2) + cell * 4);
                u32 second = load<u32>(input.values(tile, lane_t() * 2 + 1) + cell * 4);
                accumulate_column(odd, __uint_as_float(first & 0xffff0000), __uint_as_float(second & 0xffff0000),
                                  sums[tile]);
                accumulate_column(even, __uint_as_float(first << 16), __uint_as_float(second << 16), sums[tile]);
            }
        }
    }

    static DEVICE float value(WeightBlock block, u32 row, u32 column) {
        return __uint_as_float(u32(load<u16>(block.word(column / 2, row) + column % 2 * 2)) << 16);
    }
};

struct F16 {
    static constexpr u32 FORM = FORM_F16, SCALE_BYTES = 0, CODE_BYTES = 64, DEPTH = 2;
    struct Weights {
        uint2 columns[8];
    };

    static DEVICE Weights fetch(WeightBlock block) {
        const u8 *first = block.codes + (lane_t() * 8 * STRIP + lane_g() * 4) * 2;
        Weights weights;
#pragma unroll
        for (u32 i = 0; i < 8; i++) weights.columns[i] = load_constant<uint2>(first + i * STRIP * 2);
        return weights;
    }

    template <u32 TILES>
    static DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) {
        uint4 cells[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            uint2 even = weights.columns[2 * i], odd = weights.columns[2 * i + 1];
            cells[i] = {__byte_perm(even.x, odd.x, 0x5410), __byte_perm(even.x, odd.x, 0x7632),
                        __byte_perm(even.y, odd.y, 0x5410), __byte_perm(even.y, odd.y, 0x7632)};
        }
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            uint4 x = input.fragment<uint4>(tile);
            float2 scales = input.scales(tile);
#pragma unroll
            for (u32 pair = 0; pair < 2; pair++) {
                float dots[4] = {};
                mma_f16(dots, row_pair(pair, cells[0], cells[1]), {x.x, x.y});
                mma_f16(dots, row_pair(pair, cells[2], cells[3]), {x.z, x.w});
#pragma unroll
                for (u32 i = 0; i < 4; i++)
                    sums[tile][pair][i] = fmaf(dots[i], i % 2 ? scales.y : scales.x, sums[tile][pair][i]);
            }
        }
    }

    static DEVICE float value(WeightBlock block, u32 row, u32 column) {
        return from_f16(load<u16>(block.codes + (column * STRIP + row) * 2));
    }
};

struct F32 {
    static constexpr u32 FORM = FORM_F32, SCALE_BYTES = 0, CODE_BYTES = 128, DEPTH = 1;
    using Weights = WeightBlock;

    static DEVICE Weights fetch(WeightBlock block) { return block; }

    template <u32 TILES> static DEVICE void accumulate(const Weights &block, Records<FORM> input, Sums (&sums)[TILES]) {
#pragma unroll(8 / TILES)
        for (u32 column = 0; column < BLOCK; column++) {
            float4 rows = as_floats(block.cell(column));
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                float first = load<float>(input.values(tile, lane_t() * 2) + column * 4);
                float second = load<float>(input.values(tile, lane_t() * 2 + 1) + column * 4);
                accumulate_column(rows, first, second, sums[tile]);
            }
        }
    }

    static DEVICE float value(WeightBlock block, u32 row, u32 column) { return load<float>(block.word(column, row)); }
};

// The host finds each type's kernels by these names.
#define FOR_EACH_DECODER(apply) apply(F32, F32) apply(F16, F16) apply(Bf16, BF16) apply(Q8_0, Q8_0) apply(Q4_0, Q4_0)
