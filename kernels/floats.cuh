// The decoders of F32, F16 and BF16.
#pragma once
#include "weights.cuh"

template <u32 BYTES> struct Floats : WithoutEnding {
    static constexpr u32 STAGE = 1;

    DEVICE explicit Floats(u32) {}

    static DEVICE u32 header_bytes(u32) { return 0; }
    static DEVICE u32 code_bytes() { return BYTES * BLOCK; }
};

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

// In the 16-bit types lane t takes columns 8t..8t+7 of both operands: which k a column plays does not matter.
struct Bf16 : Floats<2> {
    using Floats::Floats;
    static constexpr u32 FORM = FORM_BF16, DEPTH = 2;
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
            float4 odd = as_floats(each_word(pairs, [](u32 pair) { return pair & 0xffff0000; }));
            float4 even = as_floats(each_word(pairs, [](u32 pair) { return pair << 16; }));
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

struct F16 : Floats<2> {
    using Floats::Floats;
    static constexpr u32 FORM = FORM_F16, DEPTH = 2;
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

struct F32 : Floats<4> {
    using Floats::Floats;
    static constexpr u32 FORM = FORM_F32, DEPTH = 1;
    using Weights = WeightBlock;

    static DEVICE Weights fetch(WeightBlock block) { return block; }

    template <u32 TILES> static DEVICE void accumulate(const Weights &block, Records<FORM> input, Sums (&sums)[TILES]) {
#pragma unroll(TILES == 1 ? 16 : 8 / TILES)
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
