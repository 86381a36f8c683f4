// The functions of docs/contributing/arithmetic.md. The build turns contraction off, so only `fmaf` fuses.
#pragma once
#include "warp.cuh"

// Columns that share a scale.
constexpr u32 BLOCK = 32;
// Adding this to a float rounds it to an integer, which then lies in the low bits.
constexpr float ROUNDER = 12582912.0f;
constexpr int ROUNDER_BITS = 0x4b400000;
constexpr u32 INFINITY_BITS = 0x7f800000;
// The lanes of a sum across a row.
constexpr u32 SUM_LANES = 16;

DEVICE u32 divide_up(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
// Rows of floats are followed by zeros up to this length.
DEVICE u32 padded(u32 columns) { return divide_up(columns, BLOCK) * BLOCK; }
DEVICE float minus_infinity() { return -__uint_as_float(INFINITY_BITS); }
// Orders like the magnitude, with NaN above everything.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }
DEVICE int signed_byte(u32 word, u32 index) { return int(word << (24 - 8 * index)) >> 24; }

template <class T> DEVICE T load(const void *from) { return *static_cast<const T *>(from); }
template <class T> DEVICE void store(void *to, T value) { *static_cast<T *>(to) = value; }
// For memory that nothing writes while the kernel runs.
template <class T> DEVICE T load_constant(const void *from) { return __ldg(static_cast<const T *>(from)); }

DEVICE float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 multiply(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 multiply(float4 a, float b) { return multiply(a, float4{b, b, b, b}); }
DEVICE float4 multiply_add(float4 a, float b, float4 c) {
    return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}

DEVICE u32 f16_pair(float low, float high) { return to_f16(low) | u32(to_f16(high)) << 16; }
// Keeps a NaN.
DEVICE float clamp_to_f16(float value) { return fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value; }

DEVICE u32 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float exponential(float x) {
    x = x > 60.0f ? 60.0f : x;
    float shifted = fmaf(x, 1.44269504088896341f, ROUNDER);
    float n = shifted - ROUNDER;
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
    float series = fmaf(1.0f / 720, r, 1.0f / 120);
    series = fmaf(series, r, 1.0f / 24);
    series = fmaf(series, r, 1.0f / 6);
    series = fmaf(series, r, 0.5f);
    series = fmaf(series, r, 1.0f);
    series = fmaf(series, r, 1.0f);
    float result = series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
    return x < -60.0f ? 0.0f : result;
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

enum Activation { SILU, GELU };

DEVICE float activate(float x, Activation activation) {
    float power = activation == SILU ? -x : x * fmaf(x * x, -0.07135482f, -1.5957691f);
    return x / (1.0f + exponential(power));
}

// How many values a lane loads at once for a sum across a row, to pay for their latency once: 128 columns a round for
// a head, and 2,048 for a whole row.
constexpr u32 HEAD_BATCH = 4, ROW_BATCH = 64;

// A sum has 16 lanes, so the warp's halves take turns. Both load a batch, the upper half the later one. The lower half
// then continues the sums and hands them to the upper, which hands them back. The whole warp must call it.
template <u32 BATCH> DEVICE float sum_of_squares(const float *row, u32 columns) {
    constexpr u32 ROUND = WARP * BATCH;
    bool is_upper = lane_index() >= SUM_LANES;
    u32 own_start = is_upper * SUM_LANES * BATCH + lane_index() % SUM_LANES;
    const float *own = row + own_start;
    float sum = 0.0f;
    auto add_round = [&](auto value) {
        float values[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) values[i] = value(int(i * SUM_LANES));
#pragma unroll
        for (u32 turn = 0; turn < 2; turn++) {
#pragma unroll
            for (u32 i = 0; i < BATCH; i++) sum = fmaf(values[i], values[i], sum);
            sum = __shfl_xor_sync(ALL_LANES, sum, SUM_LANES);
        }
    };
#pragma unroll 1
    for (u32 round = 0; round < columns / ROUND; round++, own += ROUND) add_round([&](int at) { return own[at]; });
    int rest = int(columns % ROUND) - int(own_start);
    if (columns % ROUND) add_round([&](int at) { return at < rest ? own[at] : 0.0f; });
    float other = __shfl_xor_sync(ALL_LANES, sum, SUM_LANES);
    return reduce_lanes<SUM_LANES>(is_upper ? other : sum, Add());
}

// What RMS normalization multiplies a row by. The whole warp must call it.
template <u32 BATCH> DEVICE float inverse_rms(const float *row, u32 columns, float epsilon) {
    return 1.0f / sqrtf(sum_of_squares<BATCH>(row, columns) / float(columns) + epsilon);
}

// Rounds to int8 the values of a block whose largest `magnitude_bits` is known.
struct Quantizer {
    float scale, inverse;

    DEVICE explicit Quantizer(u32 largest_bits) {
        float largest = __uint_as_float(largest_bits);
        scale = largest / 127.0f;
        inverse = largest < 1e-30f ? 0.0f : 127.0f / largest;
    }

    // The code is in the lowest byte.
    DEVICE u32 rounded(float value) const { return __float_as_uint(value * inverse + ROUNDER); }
    DEVICE u32 code(float value) const { return rounded(value) & 0xff; }
    DEVICE u32 codes(float4 x) const {
        u32 low = __byte_perm(rounded(x.x), rounded(x.y), 0x40), high = __byte_perm(rounded(x.z), rounded(x.w), 0x40);
        return __byte_perm(low, high, 0x5410);
    }
};
