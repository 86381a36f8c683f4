// The IQ1, IQ2 and IQ3 types, from the description and the layout in src/weights/codebook.rs.
#pragma once
#include "quantized.cuh"

enum Codebook : u32 { IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS };

// For each entry, the levels of its two quads as selectors of __byte_perm. IQ3's entries have only the first.
struct Selectors {
    static constexpr u32 ENTRIES = 4608, IQ3_ENTRIES = 768;
    u16 quads[ENTRIES][2];

    DEVICE constexpr Selectors() : quads{} {
        constexpr u16 entries[] = {
#include "codebooks.inc"
        };
        static_assert(sizeof entries == ENTRIES * sizeof(u16));
        for (u32 at = 0; at < ENTRIES - IQ3_ENTRIES; at++) {
            for (u32 column = 0; column < 8; column++)
                quads[at][column / 4] |= (entries[at] >> 2 * column & 3) << column % 4 * 4;
        }
        for (u32 at = ENTRIES - IQ3_ENTRIES; at < ENTRIES; at++) quads[at][0] = entries[at];
    }
};

// A type uses 1 to 8 KB of the table, which stay in the first-level cache.
DEVICE u32 load_selector(u32 entry, u32 quad) {
    static constexpr Selectors SELECTORS;
    return load_constant<u16>(&SELECTORS.quads[entry][quad]);
}

struct Indexed {
    u32 format;
    DEVICE explicit Indexed(u32 format) : format(format) {}

    static constexpr u32 FORM = FORM_INT8, DEPTH = 2, STAGE = 1;

    DEVICE u32 spans() const { return format >> 4 & 3; }
    DEVICE u32 codebook() const { return format >> 11 & 7; }
    DEVICE u32 high_bits() const { return format >> 14 & 3; }
    DEVICE u32 first_entry() const { return format >> 16; }

    DEVICE u32 parts() const { return codebook() >= IQ3_S ? 2 : 1; }
    DEVICE bool has_column_signs() const { return codebook() != IQ1; }
    DEVICE u32 planes_end() const { return spans() + parts() * high_bits(); }
    DEVICE u32 header_bytes(u32) const { return 2 + 4 * (planes_end() + !has_column_signs()); }
    DEVICE u32 code_bytes() const { return 4 * (parts() + has_column_signs()); }
    DEVICE float unit() const { return codebook() == IQ3_S ? 1.0f : codebook() == IQ3_XXS ? 0.25f : 0.125f; }

    // The values of the eight levels under a sign, four to a word.
    DEVICE uint2 level_values(bool sign) const {
        if (codebook() == IQ1) return {sign ? 0x0007fff7u : 0x000901f9u, 0};
        if (codebook() == IQ3_S) return sign ? uint2{0xf9fbfdff, 0xf1f3f5f7} : uint2{0x07050301, 0x0f0d0b09};
        if (codebook() == IQ3_XXS) return sign ? uint2{0xe4ecf4fc, 0xc2ccd4dc} : uint2{0x1c140c04, 0x3e342c24};
        return {sign ? 0x00d5e7f8u : 0x002b1908u, 0};
    }

    // What quads t and t + 4 of a block need, for four rows. Byte i of a row's word is for octet i.
    struct Weights {
        uint4 low_bytes, signs;
        // An index's high bits in the low nibble of its byte, and each span's scale in the high nibble of its own.
        uint4 nibbles;
    };

    using Ending = GroupEnding;

    DEVICE Weights fetch_rows(WeightBlock block, u32 row_quad, u32 t) const {
        u32 part = t % 2 & (parts() - 1), within = block.within;
        auto cell = [&](const u8 *cells, u32 index) {
            return load_constant<uint4>(cells + index * CELL_BYTES + row_quad * 16);
        };
        const u8 *shared_cells = block.header + 2 * STRIP;
        Weights weights = {cell(block.codes, part), {}, {}};
        auto add_field = [&](u32 index, u32 from, u32 mask, u32 to) {
            uint4 field = each_word(cell(shared_cells, index), [&](u32 word) { return (word >> from & mask) << to; });
            uint4 &all = weights.nibbles;
            all = {all.x | field.x, all.y | field.y, all.z | field.z, all.w | field.w};
        };
#pragma unroll
        for (u32 bit = 0; bit < 3; bit++) {
            if (bit < high_bits()) add_field(spans() + part * high_bits() + bit, within, EACH_BYTE, bit);
        }
        add_field(0, 4 * within, 15, 4);
        if (spans() == 2) add_field(1, 4 * within, 15, 12);
        if (has_column_signs()) {
            weights.signs = cell(block.codes, parts());
        } else {
            auto to_each_column = [&](u32 word) { return (word >> 4 * within & 15) * 0x11111111; };
            weights.signs = each_word(cell(shared_cells, planes_end()), to_each_column);
        }
        return weights;
    }

    DEVICE Weights fetch(WeightBlock block) const { return fetch_rows(block, lane_g(), lane_t()); }

    static DEVICE uint2 fetch_factors(WeightBlock block, u32 row_quad) {
        return load_constant<uint2>(block.header + row_quad * 8);
    }
    static DEVICE Ending fetch_ending(WeightBlock block) { return {{fetch_factors(block, lane_g())}, {}}; }

    // The values of a quad of each of the four rows, as signed bytes.
    DEVICE uint4 values(const Weights &weights, u32 quad) const {
        u32 octet = quad / 2;
        uint2 plain = level_values(false), with_sign = level_values(true);
        auto row = [&](u32 low_bytes, u32 nibbles, u32 signs) {
            u32 index = __byte_perm(low_bytes, nibbles, 0x40 + octet * 0x11) & 0x7ff;
            u32 levels = load_selector(first_entry() + index, parts() == 1 ? quad % 2 : 0);
            u32 has_sign = (signs >> (quad % 2 * 4 + octet) & EACH_BYTE) * 255;
            return (__byte_perm(plain.x, plain.y, levels) & ~has_sign) |
                   (__byte_perm(with_sign.x, with_sign.y, levels) & has_sign);
        };
        uint4 a = weights.low_bytes, b = weights.nibbles, c = weights.signs;
        return {row(a.x, b.x, c.x), row(a.y, b.y, c.y), row(a.z, b.z, c.z), row(a.w, b.w, c.w)};
    }

    // A span's integer scale, which is odd, for one of the four rows.
    static DEVICE int multiplier(const Weights &weights, u32 span, u32 row) {
        uint4 all = weights.nibbles;
        return (of_row(row, all.x, all.y, all.z, all.w) >> (8 * span + 3) & 30) | 1;
    }

    template <u32 TILES>
    DEVICE void accumulate(const Weights &weights, Records<FORM> input, Sums (&sums)[TILES]) const {
        uint4 halves[2] = {values(weights, lane_t()), values(weights, lane_t() + 4)};
        auto of_span = [&](u32 span, u32 row) { return multiplier(weights, span, row); };
        if (spans() == 1) return accumulate_integers<1, false>(halves, of_span, input, sums);
        accumulate_integers<2, false>(halves, of_span, input, sums);
    }

    template <u32 TILES> DEVICE void end_group(const Ending &ending, Records<FORM> input, Sums (&sums)[TILES]) const {
        ending.apply(unit(), false, input, sums);
    }

    DEVICE float value(WeightBlock block, u32 row, u32 column) const {
        Weights weights = fetch_rows(block, row / 4, column / 4 % 4);
        uint4 quads = values(weights, column / 4);
        float factor = half_of_row(fetch_factors(block, row / 4), row) * unit();
        float scale = factor * float(multiplier(weights, column * spans() / BLOCK, row));
        return scale * float(signed_byte(of_row(row, quads.x, quads.y, quads.z, quads.w), column % 4));
    }
};
