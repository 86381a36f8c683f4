// The input of a matrix product, rounded to the form that the weights ask for and arranged for mma.
//
//   input  = [tile of 8 tokens][block] record
//   record = [token] values, then [token] f32 scales; in the 8-bit forms, then 32 bytes of sums
//
// The 8-bit forms keep a token's words in the order 0 4 1 5 2 6 3 7, so that a lane finds its two side by side.
// - INT8 has a scale for each block. Its sums are [token] f32: the sum of the codes, times the scale.
// - INT8_GROUP has one scale for a group, which each of its records repeats. Record n of a group holds token n's
//   sums: for each 16 columns the sum of the codes, as `16 * high + low`, in [4 sums][high, low] words of signed bytes.
// F16 values are divided by a power of two, their scale, and so cannot overflow.
// The last tile's spare tokens are arbitrary.
#pragma once
#include "arithmetic.cuh"

enum Form : u32 { FORM_INT8, FORM_INT8_GROUP, FORM_BF16, FORM_F16, FORM_F32 };

constexpr u32 TILE = 8;
// A thread handles four neighbouring columns, a quad.
constexpr u32 BLOCK_QUADS = BLOCK / 4;
constexpr u32 GROUP_BLOCKS = 8, GROUP_QUADS = GROUP_BLOCKS * BLOCK_QUADS;
static_assert(TILE == GROUP_BLOCKS, "each token of a tile has one record of a group for its sums");

DEVICE constexpr bool is_8_bit(u32 form) { return form <= FORM_INT8_GROUP; }
DEVICE constexpr u32 value_bytes(u32 form) { return BLOCK * (is_8_bit(form) ? 1 : form == FORM_F32 ? 4 : 2); }
DEVICE constexpr u32 sums_offset(u32 form) { return TILE * (value_bytes(form) + 4); }
DEVICE constexpr u32 record_bytes(u32 form) { return sums_offset(form) + (is_8_bit(form) ? 32 : 0); }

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

// From a quad in the first half of a block to the same one in the second.
constexpr u32 HALF_QUADS = BLOCK_QUADS / 2;

// Stores the sums of a block's halves, or their high or low parts, in the form INT8_GROUP.
DEVICE void store_group_sums(PackedInput to, u32 token, u32 block, bool is_low, int first, int second) {
    u32 within = block % GROUP_BLOCKS;
    u8 *sums = to.record(token, block - within + token % TILE) + sums_offset(FORM_INT8_GROUP);
    u32 both = __byte_perm(first, second, 0x40), high_parts = __byte_perm(first >> 4, second >> 4, 0x40);
    store(sums + within / 2 * 8 + is_low * 4 + within % 2 * 2, u16(is_low ? both & 0x0f0f : high_parts));
}

// Stores a token's quad if `live`, or with a COUNT of 2 that quad of both halves of its block. The whole warp must
// call it, neighbouring lanes with the quads of one block. INT8_GROUP needs a COUNT of 2, and a warp with one group.
template <u32 COUNT> DEVICE void pack_quads(PackedInput to, u32 token, u32 quad, const float4 (&x)[COUNT], bool live) {
    constexpr u32 LANES = BLOCK_QUADS / COUNT;
    u32 largest = 0, within = quad % BLOCK_QUADS;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
        largest = max(largest, max(magnitude_bits(x[i].x), magnitude_bits(x[i].y)));
        largest = max(largest, max(magnitude_bits(x[i].z), magnitude_bits(x[i].w)));
    }
    bool is_grouped = COUNT == 2 && to.form == FORM_INT8_GROUP;
    largest = is_grouped ? reduce_lanes<WARP>(largest, Larger()) : reduce_lanes<LANES>(largest, Larger());
    u8 *values = to.values(token, quad / BLOCK_QUADS), *scales = to.scale(token, quad / BLOCK_QUADS);

    if (is_8_bit(to.form)) {
        Quantizer quantizer(largest);
        // The sums of the block's halves share a word, so that one reduction finds both.
        int both = 0;
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            u32 own = within + i * HALF_QUADS, word = quantizer.codes(x[i]);
            both += __dp4a(int(word), 0x01010101, 0) * (own < HALF_QUADS ? 1 : 1 << 16);
            if (live) store(values + int8_offset(own), word);
        }
        both = reduce_lanes<LANES>(both, Add());
        int first = short(both), second = (both - first) >> 16;
        // The block's first lanes store the scale and the sums.
        if (live && within < (is_grouped ? 1 : 2))
            store(scales + within * TILE * 4, quantizer.scale * float(within == 0 ? 1 : first + second));
        if (live && is_grouped && within >= 2)
            store_group_sums(to, token, quad / BLOCK_QUADS, within == 3, first, second);
        return;
    }

    if (!live) return;
    u32 exponent = to.form == FORM_F16 ? min(max(largest >> 23, 1u), 253u) : 127;
    if (within == 0) store(scales, __uint_as_float(exponent << 23));
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
        u32 own = within + i * HALF_QUADS;
        float4 y = x[i];
        if (to.form == FORM_BF16) {
            store(values + own * 8, uint2{to_bf16(y.x) | to_bf16(y.y) << 16, to_bf16(y.z) | to_bf16(y.w) << 16});
        } else if (to.form == FORM_F16) {
            y = multiply(y, __uint_as_float((254 - exponent) << 23));
            store(values + own * 8, uint2{f16_pair(y.x, y.y), f16_pair(y.z, y.w)});
        } else {
            store(values + own * 16, y);
        }
    }
}

// For a kernel that packs what it makes. A group's scale is not known yet, so that form is left to `pack_group`.
DEVICE void pack_quad(PackedInput to, u32 token, u32 quad, float4 x, bool live) {
    const float4 one[1] = {x};
    if (to.form != FORM_INT8_GROUP) pack_quads(to, token, quad, one, live);
}

// Packs a group of a token in the form INT8_GROUP, from `rows` of floats. The whole warp must call it.
DEVICE void pack_group(PackedInput to, const float *rows, u32 token, u32 group) {
    u32 quad = group * GROUP_QUADS + lane_g() * BLOCK_QUADS + lane_t();
    const float *own = rows + u64(token) * to.blocks * BLOCK + quad * 4;
    const float4 x[2] = {load<float4>(own), load<float4>(own + BLOCK / 2)};
    pack_quads({to.data, FORM_INT8_GROUP, to.blocks}, token, quad, x, true);
}

// Finishes what `pack_quad` left, for a block whose threads have stored neighbouring quads of one token in `rows`. The
// whole block must call it.
DEVICE void pack_own_groups(PackedInput to, const float *rows, u32 token, u32 quad, bool live) {
    if (to.form != FORM_INT8_GROUP) return;
    __syncthreads();  // The groups are whole.
    if (live && quad % GROUP_QUADS < WARP) pack_group(to, rows, token, quad / GROUP_QUADS);
}

// One element, as it was rounded.
DEVICE float unpack(PackedInput from, u32 token, u32 column) {
    const u8 *values = from.values(token, column / BLOCK);
    float scale = load<float>(from.scale(token, column / BLOCK));
    u32 within = column % BLOCK;
    if (is_8_bit(from.form)) return float(signed_byte(load<u32>(values + int8_offset(within / 4)), within % 4)) * scale;
    if (from.form == FORM_F32) return load<float>(values + within * 4);
    u16 bits = load<u16>(values + within * 2);
    return from.form == FORM_F16 ? from_f16(bits) * scale : __uint_as_float(u32(bits) << 16);
}

// Calls `visit(token, quad, x, live)` as `pack_quads` needs with two quads, for rows that number no more than the
// block's warps. The whole block must call it. `factors` is shared memory for each row.
template <class Visit> DEVICE void visit_normalized(Rows from, u32 tokens, float *factors, Visit visit) {
    u32 stride = padded(from.columns), blocks = stride / BLOCK;
    if (from.norm) {
        // The norm's weights come from VRAM while the sums run.
        for (u32 block = threadIdx.x; block < blocks; block += blockDim.x) prefetch(from.norm + block * BLOCK);
        if (warp_index() < tokens) {
            float factor = inverse_rms<ROW_BATCH>(from.after(warp_index()).data, from.columns, from.epsilon);
            if (lane_index() == 0) factors[warp_index()] = factor;
        }
    }
    __syncthreads();  // The factors are written.

    // A thread keeps its columns, and so its weights, from one token to the next.
#pragma unroll 1
    for (u32 first = warp_index() * WARP / HALF_QUADS; first < blocks; first += blockDim.x / HALF_QUADS) {
        u32 block = first + lane_g(), quad = min(block, blocks - 1) * BLOCK_QUADS + lane_t();
        float4 weights[2] = {}, coming[2];
        auto load_quads = [&](const float *row, float4(&quads)[2]) {
            quads[0] = load<float4>(row + quad * 4);
            quads[1] = load<float4>(row + quad * 4 + BLOCK / 2);
        };
        if (from.norm) load_quads(from.norm, weights);
        load_quads(from.data, coming);
#pragma unroll 1
        for (u32 token = 0; token < tokens; token++) {
            float4 x[2] = {coming[0], coming[1]};
            if (token + 1 < tokens) load_quads(from.data + (token + 1) * stride, coming);
            if (from.norm) {
                x[0] = multiply(multiply(x[0], factors[token]), weights[0]);
                x[1] = multiply(multiply(x[1], factors[token]), weights[1]);
            }
            visit(token, quad, x, block < blocks);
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
    DEVICE float2 sums(u32 tile) const { return load<float2>(values(tile, 0) + sums_offset(FORM) + lane_t() * 8); }

    // From the first record of a group: this lane's share of `b` for the high and for the low parts of the sums.
    DEVICE uint2 group_sums(u32 tile) const {
        return load<uint2>(after(lane_g()).values(tile, 0) + sums_offset(FORM) + lane_t() * 8);
    }
};
