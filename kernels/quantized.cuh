// The quantized types without a codebook, from the description in src/weights/format.rs.
#pragma once
#include "weights.cuh"

enum Scales : u32 { SCALES_HALVES, SCALES_BYTES, SCALES_NIBBLES, SCALES_POWERS };
enum Values : u32 { VALUES_LINEAR, VALUES_IQ4, VALUES_FP4 };

constexpr u32 pack_format(u32 bits, u32 spans, Scales scales, bool has_minimum, Values values = VALUES_LINEAR) {
    return bits | spans << 4 | scales << 6 | has_minimum << 8 | values << 9;
}

constexpr u32 EACH_BYTE = 0x01010101;

// Four codes, one to a byte, become their values. The constants are those of the tables, four values to a word.
DEVICE u32 look_up(u32 codes, bool is_fp4) {
    u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), within = nibbles & 0x7777;
    u32 low = __byte_perm(is_fp4 ? 0x03020100 : 0xbfad9881, is_fp4 ? 0x0c080604 : 0xf6eaddcf, within);
    u32 high = __byte_perm(is_fp4 ? 0xfdfeff00 : 0x26190d01, is_fp4 ? 0xf4f8fafc : 0x71594535, within);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

// 2 to the power of `biased - 128`. The two smallest are subnormal.
DEVICE float power_of_two(u32 biased) { return __uint_as_float(biased < 2 ? 1u << 21 << biased : (biased - 1) << 23); }

// `halves` has this lane's two quads of four rows, as signed bytes. The functions below add their products with a block
// of the input to `sums`.

// For a type with a float scale for each block. `lowering` turns the bytes into their values.
template <bool HAS_MINIMUM, u32 TILES>
DEVICE void accumulate_floats(const uint4 (&halves)[2], float lowering, const float (&scales)[4],
                              const float (&minimums)[4], Records<FORM_INT8> input, Sums (&sums)[TILES]) {
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) {
        uint2 codes = input.fragment<uint2>(tile);
        float2 token_scales = input.scales(tile), token_sums = HAS_MINIMUM ? input.sums(tile) : float2{};
#pragma unroll
        for (u32 pair = 0; pair < 2; pair++) {
            // A dot product is below 2^22, so on top of these bits it reads as a float.
            int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
            mma_s8(dots, row_pair(pair, halves[0], halves[1]), codes);
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                u32 row = pair * 2 + i / 2;
                float &sum = sums[tile][pair][i];
                float dot = fmaf(__int_as_float(dots[i]), lowering, -ROUNDER * lowering);
                sum = fmaf(dot, scales[row] * (i % 2 ? token_scales.y : token_scales.x), sum);
                if (HAS_MINIMUM) sum = fmaf(minimums[row], i % 2 ? token_sums.y : token_sums.x, sum);
            }
        }
    }
}

// For a type with integer scales. `multiplier(span, row)` gives one.
template <u32 SPANS, bool IS_UNROLLED, u32 TILES, class Multiplier>
DEVICE void accumulate_integers(const uint4 (&halves)[2], Multiplier multiplier, Records<FORM_INT8> input,
                                Sums (&sums)[TILES]) {
#pragma unroll(IS_UNROLLED ? SPANS : 1)
    for (u32 span = 0; span < SPANS; span++) {
        int multipliers[4] = {multiplier(span, 0), multiplier(span, 1), multiplier(span, 2), multiplier(span, 3)};
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            uint2 codes = input.fragment<uint2>(tile);
#pragma unroll
            for (u32 pair = 0; pair < 2; pair++) {
                int dots[4] = {};
                uint4 rows = row_pair(pair, span ? halves[1] : halves[0], halves[1]);
                if (SPANS == 1) mma_s8(dots, rows, codes);
                if (SPANS == 2) mma_s8_half(dots, rows.x, rows.y, span ? codes.y : codes.x);
#pragma unroll
                for (u32 i = 0; i < 4; i++) {
                    float &sum = sums[tile][pair][i];
                    sum = __int_as_float(__float_as_int(sum) + dots[i] * multipliers[pair * 2 + i / 2]);
                }
            }
        }
    }
}

// One of four rows' f16s.
DEVICE float half_of_row(uint2 halves, u32 row) {
    return from_f16((row % 4 < 2 ? halves.x : halves.y) >> row % 2 * 16);
}

// What ends a group of four rows with integer scales.
struct GroupEnding {
    // The f16 factors of the scales and of the minimums.
    uint2 factors[2];
    // For each 16 of the columns from 64t, the rows' integer minimums.
    u32 minimums[4];

    // Turns the integer `sums` into floats. `unit` is a power of two that the scales' factor lacks.
    template <u32 TILES>
    DEVICE void apply(float unit, bool has_minimum, Records<FORM_INT8> input, Sums (&sums)[TILES]) const {
        auto each_sum = [&](u32 tile, auto change) {
#pragma unroll
            for (u32 i = 0; i < 8; i++) change(sums[tile][i / 4][i % 4], i / 2, i % 2);
        };
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            each_sum(tile, [&](float &sum, u32 row, u32) {
                sum = float(__float_as_int(sum)) * (half_of_row(factors[0], row) * unit);
            });
        }
        if (has_minimum) {
            u32 rows[4];
#pragma unroll
            for (u32 row = 0; row < 4; row++) {
                u32 selector = 0x40 + row * 0x11;
                rows[row] = __byte_perm(__byte_perm(minimums[0], minimums[1], selector),
                                        __byte_perm(minimums[2], minimums[3], selector), 0x5410);
            }
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                uint2 parts = input.group_sums(tile);
                int dots[2][4] = {};
#pragma unroll
                for (u32 pair = 0; pair < 2; pair++) {
                    mma_s8_half(dots[pair], rows[2 * pair], rows[2 * pair + 1], parts.x);
#pragma unroll
                    for (int &dot : dots[pair]) dot *= 16;
                    mma_s8_half(dots[pair], rows[2 * pair], rows[2 * pair + 1], parts.y);
                }
                each_sum(tile, [&](float &sum, u32 row, u32 token) {
                    sum = fmaf(float(dots[row / 2][row % 2 * 2 + token]), half_of_row(factors[1], row), sum);
                });
            }
        }
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            float2 scales = input.scales(tile);
            each_sum(tile, [&](float &sum, u32, u32 token) { sum *= token ? scales.y : scales.x; });
        }
    }
};

// With a KNOWN format the compiler drops every branch on it. With 0 they remain, and whole warps take them alike.
template <u32 KNOWN> struct Quantized {
    u32 given;
    DEVICE explicit Quantized(u32 given) : given(given) {}

    static constexpr u32 FORM = FORM_INT8, FORMAT = KNOWN;
    static constexpr u32 DEPTH = (KNOWN & 15) == 4 ? 8 : KNOWN ? 4 : 2;
    static constexpr u32 STAGE = (KNOWN >> 4 & 3) == 1 ? 2 : 1;
    // Only a known format has these, as one more branch would spill registers.
    static constexpr bool HAS_POWERS = (KNOWN >> 6 & 3) == SCALES_POWERS, IS_FP4 = KNOWN >> 9 == VALUES_FP4;

    DEVICE u32 format() const { return KNOWN ? KNOWN : given; }
    DEVICE u32 bits() const { return format() & 15; }
    DEVICE u32 spans() const { return format() >> 4 & 3; }
    DEVICE u32 scales() const { return format() >> 6 & 3; }
    DEVICE bool has_minimum() const { return format() >> 8 & 1; }
    DEVICE bool is_non_linear() const { return (format() >> 9 & 3) != VALUES_LINEAR; }

    DEVICE bool has_integer_scales() const { return scales() == SCALES_BYTES || scales() == SCALES_NIBBLES; }

    DEVICE u32 fields() const { return 1 + has_minimum(); }
    DEVICE u32 low_bits() const { return bits() == 8 ? 8 : bits() >= 4 ? 4 : 2; }
    DEVICE u32 high_bits() const { return bits() - low_bits(); }
    // The header's bytes for each block: at most two.
    DEVICE u32 block_bytes() const {
        return scales() == SCALES_HALVES ? 0 : scales() == SCALES_BYTES ? spans() * fields() : spans();
    }
    DEVICE u32 header_bytes(u32 blocks) const {
        if (HAS_POWERS) return blocks + blocks % 2;
        return (scales() == SCALES_HALVES ? blocks : 1) * fields() * 2 + blocks * block_bytes();
    }
    DEVICE u32 code_bytes() const { return bits() * 4; }

    // Codes that count from the middle go to the top of their byte, where flipping one bit makes them signed.
    DEVICE u32 raised_bits() const { return has_minimum() || is_non_linear() ? 0 : 8 - bits(); }
    DEVICE float lowering() const { return __uint_as_float((127 - raised_bits()) << 23); }

    // A block's scales for four rows: f16 scales and minimums, or a word of bytes for each span.
    struct Header {
        uint2 scales, minimums;
    };

    struct Weights {
        uint4 first, second;
        Header header;
    };

    using Ending = GroupEnding;

    // Four rows' entries in the header's f16s, and in its bytes.
    template <class Block> static DEVICE uint2 read_halves(Block block, u32 index, u32 row_quad) {
        return Block::template read<uint2>(block.header + index * 2 * STRIP + row_quad * 8);
    }
    template <class Block> DEVICE u32 read_bytes(Block block, u32 index, u32 row_quad) const {
        return Block::template read<u32>(block.header + ((HAS_POWERS ? 0 : fields() * 2) + index) * STRIP +
                                         row_quad * 4);
    }

    template <class Block> DEVICE Header fetch_header(Block block, u32 row_quad) const {
        Header header = {};
        if (scales() == SCALES_HALVES) {
            header.scales = read_halves(block, block.within * fields(), row_quad);
            if (has_minimum()) header.minimums = read_halves(block, block.within * 2 + 1, row_quad);
        } else {
            header.scales.x = read_bytes(block, block.within * block_bytes(), row_quad);
            if (spans() == 2) header.scales.y = read_bytes(block, block.within * 2 + 1, row_quad);
        }
        return header;
    }

    // Four rows' integer minimums for the 16 columns from `16 * index`.
    DEVICE u32 fetch_minimums(WeightBlock block, u32 index, u32 row_quad) const {
        if (scales() == SCALES_BYTES) return read_bytes(block, index | 1, row_quad);
        return read_bytes(block, index, row_quad) >> 4 & 15 * EACH_BYTE;
    }

    DEVICE Ending fetch_ending(WeightBlock block) const {
        Ending ending = {};
        if (!has_integer_scales()) return ending;
        ending.factors[0] = read_halves(block, 0, lane_g());
        if (!has_minimum()) return ending;
        ending.factors[1] = read_halves(block, 1, lane_g());
#pragma unroll
        for (u32 i = 0; i < 4; i++) ending.minimums[i] = fetch_minimums(block, 4 * lane_t() + i, lane_g());
        return ending;
    }

    // The cells that hold quads t and t + 4.
    DEVICE u32 first_cell(u32 t) const { return t & (low_bits() - 1); }
    DEVICE u32 second_cell(u32 t) const { return bits() == 8 ? t + 4 : low_bits() + (t & (high_bits() - 1)); }
    DEVICE bool has_second() const { return bits() == 8 || high_bits(); }

    template <class Block> DEVICE Weights fetch(Block block) const {
        uint4 second = has_second() ? block.cell(second_cell(lane_t())) : uint4{};
        return {block.cell(first_cell(lane_t())), second, fetch_header(block, lane_g())};
    }

    // The values of quad `t + 4 * half` of a row as signed bytes, raised by `raised_bits`.
    DEVICE u32 values(u32 first, u32 second, u32 t, u32 half) const {
        auto plane = [&](u32 word, u32 count) {
            return word >> ((count == 4 ? 0 : t & -count) + 4 * half) & ((1 << count) - 1) * EACH_BYTE;
        };
        u32 codes = bits() == 8 ? (half ? second : first) : plane(first, low_bits());
        if (high_bits()) codes |= plane(second, high_bits()) << low_bits();
        if (is_non_linear()) return look_up(codes, IS_FP4);
        return codes << raised_bits() ^ (has_minimum() ? 0 : 0x80 * EACH_BYTE);
    }

    // A span's integer scale for one of the four rows.
    DEVICE int multiplier(const Header &header, u32 span, u32 row) const {
        u32 bytes = span ? header.scales.y : header.scales.x;
        return signed_byte(scales() == SCALES_NIBBLES ? bytes & 15 * EACH_BYTE : bytes, row % 4);
    }

    // In a type without integer scales.
    DEVICE float scale(const Header &header, u32 row) const {
        return HAS_POWERS ? power_of_two(multiplier(header, 0, row) + 128) : half_of_row(header.scales, row);
    }

    template <u32 TILES>
    DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) const {
        uint4 a = weights.first, b = weights.second, halves[2];
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            auto row = [&](u32 first, u32 second) { return values(first, second, lane_t(), half); };
            halves[half] = {row(a.x, b.x), row(a.y, b.y), row(a.z, b.z), row(a.w, b.w)};
        }
        const Header &header = weights.header;
        if (has_integer_scales()) {
            auto of_span = [&](u32 span, u32 row) { return multiplier(header, span, row); };
            if (spans() == 1) return accumulate_integers<1, true>(halves, of_span, input, sums);
            // Unrolled beside the branches on the format, two spans would spill registers.
            return accumulate_integers<2, KNOWN != 0>(halves, of_span, input, sums);
        }
        float row_scales[4], minimums[4];
#pragma unroll
        for (u32 row = 0; row < 4; row++) {
            row_scales[row] = scale(header, row);
            minimums[row] = half_of_row(header.minimums, row);
        }
        if (has_minimum()) return accumulate_floats<true>(halves, lowering(), row_scales, minimums, input, sums);
        accumulate_floats<false>(halves, lowering(), row_scales, minimums, input, sums);
    }

    template <u32 TILES> DEVICE void end_group(const Ending &ending, Records<FORM> input, Sums (&sums)[TILES]) const {
        if (has_integer_scales()) ending.apply(lowering(), has_minimum(), input, sums);
    }

    DEVICE float value(WeightBlock block, u32 row, u32 column) const {
        u32 t = column / 4 % 4, second = has_second() ? load<u32>(block.word(second_cell(t), row)) : 0;
        u32 four = values(load<u32>(block.word(first_cell(t), row)), second, t, column / 16);
        Header header = fetch_header(block, row / 4);
        float row_scale = scale(header, row), minimum = half_of_row(header.minimums, row);
        if (has_integer_scales()) {
            auto factor = [&](u32 field) { return half_of_row(read_halves(block, field, row / 4), row); };
            row_scale = factor(0) * float(multiplier(header, column * spans() / BLOCK, row));
            if (has_minimum()) {
                u32 minimums = fetch_minimums(block, block.within * 2 + column / 16, row / 4);
                minimum = factor(1) * float(signed_byte(minimums, row % 4));
            }
        }
        float scaled = row_scale * (float(signed_byte(four, column % 4)) * lowering());
        return has_minimum() ? scaled + minimum : scaled;
    }
};

using AnyQuantized = Quantized<0>;
using Q8_0 = Quantized<pack_format(8, 1, SCALES_HALVES, false)>;
using Q4_0 = Quantized<pack_format(4, 1, SCALES_HALVES, false)>;
using Q4_K = Quantized<pack_format(4, 1, SCALES_BYTES, true)>;
using Q6_K = Quantized<pack_format(6, 2, SCALES_BYTES, false)>;
using Mxfp4 = Quantized<pack_format(4, 1, SCALES_POWERS, false, VALUES_FP4)>;
