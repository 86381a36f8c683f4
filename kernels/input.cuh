// The input of a matrix product, rounded to the form that the weights ask for and arranged for mma.
//
//   input  = [tile of 8 tokens][block] record
//   record = [token] values, then [token] f32 scales; for INT8, then [block, first half, second half][token] f32 sums
//
// INT8 keeps a token's words in the order 0 4 1 5 2 6 3 7, so that a lane finds its two side by side. Its sums
// are of the codes, times the scale. F16 values are divided by a power of two, their scale, and so cannot overflow.
// The last tile's spare tokens are arbitrary.
#pragma once
#include "arithmetic.cuh"

enum Form : u32 { FORM_INT8, FORM_BF16, FORM_F16, FORM_F32 };

constexpr u32 TILE = 8;
// A thread handles four neighbouring columns, a quad.
constexpr u32 BLOCK_QUADS = BLOCK / 4;

DEVICE constexpr u32 value_bytes(u32 form) { return BLOCK * (form == FORM_INT8 ? 1 : form == FORM_F32 ? 4 : 2); }
DEVICE constexpr u32 record_bytes(u32 form) { return TILE * (value_bytes(form) + (form == FORM_INT8 ? 16 : 4)); }

struct PackedInput {
    u8 *data;
    u32 form;
    u32 blocks;

    DEVICE u8 *record(u32 token, u32 block) const {
        return data + (u64(token / TILE) * blocks + block) * record_bytes(form);
    }
    DEVICE u8 *values(u32 token, u32 block) const { return record(token, block) + token % TILE * value_bytes(form); }
    DEVICE u8 *scale(u32 token, u32 block) const {
        return record(token, block) + TILE * value_bytes(form) + token % TILE * 4;
    }
};

DEVICE u32 int8_offset(u32 quad) { return quad % 4 * 8 + quad / 4 * 4; }

// [token][padded(columns)] floats, to be normalized if `norm` is not null.
struct Rows {
    const float *data;
    const float *norm;
    u32 columns;
    float epsilon;

    DEVICE Rows after(u32 rows) const { return {data + u64(rows) * padded(columns), norm, columns, epsilon}; }
};

// Stores a token's quad if `live`. The whole warp must call it, each eight lanes with the quads of one block.
DEVICE void pack_quad(PackedInput to, u32 token, u32 quad, float4 x, bool live) {
    u32 largest = max(max(magnitude_bits(x.x), magnitude_bits(x.y)), max(magnitude_bits(x.z), magnitude_bits(x.w)));
    largest = reduce_lanes<BLOCK_QUADS>(largest, Larger());
    u32 within = quad % BLOCK_QUADS;
    u8 *values = to.values(token, quad / BLOCK_QUADS), *scales = to.scale(token, quad / BLOCK_QUADS);
    float scale = 1.0f;
    if (to.form == FORM_INT8) {
        Quantizer quantizer(largest);
        scale = quantizer.scale;
        u32 word =
            quantizer.code(x.x) | quantizer.code(x.y) << 8 | quantizer.code(x.z) << 16 | quantizer.code(x.w) << 24;
        int half = signed_byte(word, 0) + signed_byte(word, 1) + signed_byte(word, 2) + signed_byte(word, 3);
        half = reduce_lanes<4>(half, Add());
        int whole = half + __shfl_xor_sync(ALL_LANES, half, 4);
        if (!live) return;
        store(values + int8_offset(within), word);
        if (within == 0) store(scales + TILE * 4, scale * float(whole));
        if (within % 4 == 0) store(scales + (2 + within / 4) * TILE * 4, scale * float(half));
    } else if (!live) {
        return;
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
    if (within == 0) store(scales, scale);
}

// One element, as it was rounded.
DEVICE float unpack(PackedInput from, u32 token, u32 column) {
    const u8 *values = from.values(token, column / BLOCK);
    float scale = load<float>(from.scale(token, column / BLOCK));
    u32 within = column % BLOCK;
    if (from.form == FORM_INT8)
        return float(signed_byte(load<u32>(values + int8_offset(within / 4)), within % 4)) * scale;
    if (from.form == FORM_F32) return load<float>(values + within * 4);
    u16 bits = load<u16>(values + within * 2);
    return from.form == FORM_F16 ? from_f16(bits) * scale : __uint_as_float(u32(bits) << 16);
}

// Calls `visit(token, quad, x, live)` as `pack_quad` needs, for rows that number no more than the block's warps. The
// whole block must call it. `factors` is shared memory for each row.
template <class Visit> DEVICE void visit_normalized(Rows from, u32 tokens, float *factors, Visit visit) {
    if (from.norm && warp_index() < tokens) {
        float factor = inverse_rms(from.after(warp_index()).data, from.columns, from.epsilon);
        if (lane_index() == 0) factors[warp_index()] = factor;
    }
    __syncthreads();  // The factors are written.
    constexpr u32 BATCH = 4;
    u32 quads = padded(from.columns) / 4, all = tokens * quads;
#pragma unroll 1
    for (u32 first = warp_index() * WARP; first < all; first += BATCH * blockDim.x) {
        float4 x[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            u32 index = min(first + i * blockDim.x + lane_index(), all - 1);
            x[i] = load<float4>(from.data + index * 4);
            if (from.norm)
                x[i] = multiply(multiply(x[i], factors[index / quads]), load<float4>(from.norm + index % quads * 4));
        }
#pragma unroll 1
        for (u32 index = first; index < min(first + BATCH * blockDim.x, all); index += blockDim.x) {
            u32 own = index + lane_index();
            visit(own / quads, own % quads, x[0], own < all);
#pragma unroll
            for (u32 i = 1; i < BATCH; i++) x[i - 1] = x[i];
        }
    }
}

// One block's records in neighbouring tiles.
template <u32 FORM> struct Records {
    const u8 *first;
    u32 tile_stride;

    DEVICE Records after(u32 blocks) const { return {first + blocks * record_bytes(FORM), tile_stride}; }
    DEVICE const u8 *values(u32 tile, u32 token) const {
        return first + tile * tile_stride + token * value_bytes(FORM);
    }

    // This lane's share of `b`.
    template <class T> DEVICE T fragment(u32 tile) const {
        return load<T>(values(tile, lane_g()) + lane_t() * sizeof(T));
    }

    // These two are for this lane's columns of `c`.
    DEVICE float2 scales(u32 tile) const { return load<float2>(values(tile, TILE) + lane_t() * 8); }
    DEVICE float2 sums(u32 tile, u32 spans, u32 span) const {
        return load<float2>(values(tile, TILE) + (spans + span) * TILE * 4 + lane_t() * 8);
    }
};
