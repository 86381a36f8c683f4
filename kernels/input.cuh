// The input of a matrix product, rounded to the form that the weights ask for and arranged for mma.
//
//   input  = [tile of 8 tokens][block] record
//   record = [token] values, then [8] f32 scales
//
// INT8 keeps a token's words in the order 0 4 1 5 2 6 3 7, so that a lane finds its two side by side. F16 values are
// divided by a power of two, their scale, and so cannot overflow. The last tile's spare tokens are arbitrary.
#pragma once
#include "arithmetic.cuh"

enum Form : u32 { FORM_INT8, FORM_BF16, FORM_F16, FORM_F32 };

constexpr u32 TILE = 8;
// A thread handles four neighbouring columns, a quad.
constexpr u32 BLOCK_QUADS = BLOCK / 4;

DEVICE constexpr u32 value_bytes(u32 form) { return BLOCK * (form == FORM_INT8 ? 1 : form == FORM_F32 ? 4 : 2); }
DEVICE constexpr u32 record_bytes(u32 form, u32 tokens = TILE) { return tokens * value_bytes(form) + TILE * 4; }

struct PackedInput {
    u8 *data;
    u32 form;
    u32 blocks;
};

// [token][padded(columns)] floats, to be normalized if `norm` is not null.
struct Rows {
    const float *data;
    const float *norm;
    u32 columns;
    float epsilon;
};

// Stores a token's quad if `live`. The whole warp must call it, each eight lanes with the quads of one block.
DEVICE void pack_quad(PackedInput to, u32 token, u32 quad, float4 x, bool live, u32 tile_tokens = TILE) {
    u32 largest = max(max(magnitude_bits(x.x), magnitude_bits(x.y)), max(magnitude_bits(x.z), magnitude_bits(x.w)));
    largest = reduce_lanes<BLOCK_QUADS>(largest, Larger());
    if (!live) return;

    u32 within = quad % BLOCK_QUADS;
    u8 *record = to.data + (u64(token / TILE) * to.blocks + quad / BLOCK_QUADS) * record_bytes(to.form, tile_tokens);
    u8 *values = record + token % TILE * value_bytes(to.form);
    float scale = 1.0f;
    if (to.form == FORM_INT8) {
        Quantizer quantizer(largest);
        scale = quantizer.scale;
        u32 word =
            quantizer.code(x.x) | quantizer.code(x.y) << 8 | quantizer.code(x.z) << 16 | quantizer.code(x.w) << 24;
        store(values + within % 4 * 8 + within / 4 * 4, word);
    } else if (to.form == FORM_BF16) {
        store(values + within * 8, uint2{to_bf16(x.x) | to_bf16(x.y) << 16, to_bf16(x.z) | to_bf16(x.w) << 16});
    } else if (to.form == FORM_F16) {
        u32 exponent = min(max(largest >> 23, 1u), 253u);
        scale = __uint_as_float(exponent << 23);
        x = multiply(x, __uint_as_float((254 - exponent) << 23));
        store(values + within * 8, uint2{f16_pair(x.x, x.y), f16_pair(x.z, x.w)});
    } else {
        store(values + within * 16, x);
    }
    if (within == 0) store(record + tile_tokens * value_bytes(to.form) + token % TILE * 4, scale);
}

// Packs one token's row with all threads of the block.
DEVICE void pack_row(Rows from, PackedInput to, u32 token, u32 tile_tokens = TILE) {
    const float *row = from.data + u64(token) * padded(from.columns);
    float factor = from.norm ? inverse_rms(row, from.columns, from.epsilon) : 1.0f;
    u32 quads = to.blocks * BLOCK_QUADS;
    for (u32 first = warp_index() * WARP; first < quads; first += blockDim.x) {
        u32 quad = first + lane_index();
        float4 x = {};
        if (quad < quads) {
            x = load<float4>(row + quad * 4);
            if (from.norm) x = multiply(multiply(x, factor), load<float4>(from.norm + quad * 4));
        }
        pack_quad(to, token, quad, x, quad < quads, tile_tokens);
    }
}

// One block's records in neighbouring tiles.
template <u32 FORM> struct Records {
    const u8 *first;
    u32 tile_stride;
    u32 tile_tokens;

    DEVICE Records after(u32 blocks) const {
        return {first + blocks * record_bytes(FORM, tile_tokens), tile_stride, tile_tokens};
    }

    DEVICE const u8 *values(u32 tile, u32 token) const {
        return first + tile * tile_stride + min(token, tile_tokens - 1) * value_bytes(FORM);
    }

    // This lane's share of `b`.
    template <class T> DEVICE T fragment(u32 tile) const {
        return load<T>(values(tile, lane_g()) + lane_t() * sizeof(T));
    }

    // The scales of this lane's columns of `c`.
    DEVICE float2 scales(u32 tile) const {
        return load<float2>(first + tile * tile_stride + tile_tokens * value_bytes(FORM) + lane_t() * 8);
    }
};
