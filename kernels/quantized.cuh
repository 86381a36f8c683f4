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

// Adds a block's products to `sums`. `halves` has this lane's two quads of four rows, as signed bytes that `lowering`
// turns into their values. `expand(span, field, out)` gives those rows' scales (field 0) or minimums (field 1).
template <u32 SPANS, bool HAS_MINIMUM, bool IS_UNROLLED, u32 TILES, class Expand>
DEVICE void accumulate_block(const uint4 (&halves)[2], float lowering, Expand expand, Records<FORM_INT8> input,
                             Sums (&sums)[TILES]) {
#pragma unroll(IS_UNROLLED ? SPANS : 1)
    for (u32 span = 0; span < SPANS; span++) {
        float row_scales[4], minimums[4];
        expand(span, 0, row_scales);
        if (HAS_MINIMUM) expand(span, 1, minimums);
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
            uint2 codes = input.fragment<uint2>(tile);
            float2 token_scales = input.scales(tile),
                   token_sums = HAS_MINIMUM ? input.sums(tile, SPANS, span) : float2{};
#pragma unroll
            for (u32 pair = 0; pair < 2; pair++) {
                // A dot product is below 2^22, so on top of these bits it reads as a float.
                int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
                uint4 rows = row_pair(pair, span ? halves[1] : halves[0], halves[1]);
                if (SPANS == 1) mma_s8(dots, rows, codes);
                if (SPANS == 2) mma_s8_half(dots, rows.x, rows.y, span ? codes.y : codes.x);
#pragma unroll
                for (u32 i = 0; i < 4; i++) {
                    u32 row = pair * 2 + i / 2;
                    float &sum = sums[tile][pair][i];
                    float dot = fmaf(__int_as_float(dots[i]), lowering, -ROUNDER * lowering);
                    sum = fmaf(dot, row_scales[row] * (i % 2 ? token_scales.y : token_scales.x), sum);
                    if (HAS_MINIMUM) sum = fmaf(minimums[row], i % 2 ? token_sums.y : token_sums.x, sum);
                }
            }
        }
    }
}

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

    // The header's entries for one block of four rows.
    struct Header {
        uint2 halves[2];
        u32 bytes[2];
    };

    struct Weights {
        uint4 first, second;
        Header header;
    };

    template <class Block> DEVICE Header fetch_header(Block block, u32 row_quad) const {
        const u8 *halves = block.header + (scales() == SCALES_HALVES ? block.within * fields() * 2 * STRIP : 0);
        const u8 *bytes = block.header + ((HAS_POWERS ? 0 : fields() * 2) + block.within * block_bytes()) * STRIP;
        Header header = {};
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            if (!HAS_POWERS && i < fields())
                header.halves[i] = Block::template read<uint2>(halves + i * 2 * STRIP + row_quad * 8);
            if (i < block_bytes()) header.bytes[i] = Block::template read<u32>(bytes + i * STRIP + row_quad * 4);
        }
        return header;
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

    // A span's scale (field 0) or minimum (field 1), for each of the four rows.
    DEVICE void expand(const Header &header, u32 span, u32 field, float (&out)[4]) const {
        uint2 halves = header.halves[field];
        u32 bytes = span || (field && scales() == SCALES_BYTES) ? header.bytes[1] : header.bytes[0];
        if (scales() == SCALES_NIBBLES) bytes = bytes >> 4 * field & 15 * EACH_BYTE;
#pragma unroll
        for (u32 row = 0; row < 4; row++) {
            out[row] = from_f16((row < 2 ? halves.x : halves.y) >> row % 2 * 16);
            // Below these bits a byte reads as a float, with no slow conversion.
            u32 biased = __byte_perm(bytes ^ 0x80 * EACH_BYTE, ROUNDER_BITS, 0x7650 + row);
            if (scales() != SCALES_HALVES) out[row] *= __uint_as_float(biased) - (ROUNDER + 128.0f);
            if (HAS_POWERS) out[row] = power_of_two(biased & 255);
        }
    }

    template <u32 SPANS, bool HAS_MINIMUM, u32 TILES>
    DEVICE void accumulate_spans(const uint4 (&halves)[2], const Header &header, Records<FORM> input,
                                 Sums (&sums)[TILES]) const {
        auto expand_header = [&](u32 span, u32 field, float(&out)[4]) { expand(header, span, field, out); };
        // Unrolled beside the branches on the format, two spans would spill registers.
        accumulate_block<SPANS, HAS_MINIMUM, KNOWN != 0>(halves, lowering(), expand_header, input, sums);
    }

    template <u32 TILES>
    DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) const {
        uint4 a = weights.first, b = weights.second, halves[2];
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            auto row = [&](u32 first, u32 second) { return values(first, second, lane_t(), half); };
            halves[half] = {row(a.x, b.x), row(a.y, b.y), row(a.z, b.z), row(a.w, b.w)};
        }
        if (spans() == 1 && has_minimum()) return accumulate_spans<1, true>(halves, weights.header, input, sums);
        if (spans() == 1) return accumulate_spans<1, false>(halves, weights.header, input, sums);
        if (has_minimum()) return accumulate_spans<2, true>(halves, weights.header, input, sums);
        accumulate_spans<2, false>(halves, weights.header, input, sums);
    }

    DEVICE float value(WeightBlock block, u32 row, u32 column) const {
        u32 t = column / 4 % 4, second = has_second() ? load<u32>(block.word(second_cell(t), row)) : 0;
        u32 four = values(load<u32>(block.word(first_cell(t), row)), second, t, column / 16);
        Header header = fetch_header(block, row / 4);
        auto field = [&](u32 index) {
            float rows[4];
            expand(header, column * spans() / BLOCK, index, rows);
            return of_row(row, rows[0], rows[1], rows[2], rows[3]);
        };
        float scaled = field(0) * (float(signed_byte(four, column % 4)) * lowering());
        return has_minimum() ? scaled + field(1) : scaled;
    }
};

using AnyQuantized = Quantized<0>;
using Q8_0 = Quantized<pack_format(8, 1, SCALES_HALVES, false)>;
using Q4_0 = Quantized<pack_format(4, 1, SCALES_HALVES, false)>;
using Q4_K = Quantized<pack_format(4, 1, SCALES_BYTES, true)>;
using Q6_K = Quantized<pack_format(6, 2, SCALES_BYTES, false)>;
using Mxfp4 = Quantized<pack_format(4, 1, SCALES_POWERS, false, VALUES_FP4)>;
