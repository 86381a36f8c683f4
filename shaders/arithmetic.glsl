// The functions of docs/contributing/arithmetic.md.
//
// Vulkan lets a division or a square root be off by a few units in the last place. These are correctly rounded: they
// take only a first guess from the device, and settle the result with integers.
#ifndef ARITHMETIC
#define ARITHMETIC
#include "common.glsl"

const uint SIGN_BIT = 0x80000000u, INFINITY_BITS = 0x7f800000u, NAN_BITS = 0x7fc00000u;
// Adding this to a float rounds it to an integer, which then lies in the low bits.
const float ROUNDER = 12582912.0;
const int ROUNDER_BITS = 0x4b400000;
// The lanes of a sum across a row.
const uint SUM_LANES = 16;
const float LEAST_EXPONENT = -60.0;
// Of a vector of 16-bit codes.
const float CODES_LENGTH = 32767.0;

// Orders like the magnitude, with NaN above everything.
uint magnitude_bits(float value) { return floatBitsToUint(value) & ~SIGN_BIT; }
float minus_infinity() { return uintBitsToFloat(SIGN_BIT | INFINITY_BITS); }
int round_to_int(float value) { return floatBitsToInt(value + ROUNDER) - ROUNDER_BITS; }
// Keeps a NaN, which `clamp` need not.
float limit_magnitude(float value, float limit) { return abs(value) > limit ? (value < 0.0 ? -limit : limit) : value; }

// Orders as IEEE's total order does.
uint order_key(float value) {
    uint bits = floatBitsToUint(value);
    return bits >= SIGN_BIT ? ~bits : bits | SIGN_BIT;
}
float from_order_key(uint key) { return uintBitsToFloat(key >= SIGN_BIT ? key & ~SIGN_BIT : ~key); }

// A positive number, `mantissa * 2^(exponent - 150)`, whose mantissa has 24 bits.
struct Unpacked {
    uint mantissa;
    int exponent;
};

Unpacked unpack_float(uint bits) {
    int shift = max(23 - findMSB(bits), 0);
    return Unpacked((bits << shift) & 0x7fffffu | 0x800000u, max(int(bits >> 23), 1) - shift);
}

// Rounds a mantissa of 25 bits. `has_more` says whether the exact value lies above it.
uint round_to_float(uint mantissa, int exponent, bool has_more) {
    int shift = clamp(2 - exponent, 1, 27);
    uint kept = mantissa >> shift, dropped = mantissa - (kept << shift), halfway = 1u << (shift - 1);
    bool rounds_up = dropped > halfway || (dropped == halfway && (has_more || (kept & 1) != 0));
    return exponent >= 255 ? INFINITY_BITS : (uint(max(exponent, 1) - 1) << 23) + kept + uint(rounds_up);
}

float divide(float a, float b) {
    uint a_bits = magnitude_bits(a), b_bits = magnitude_bits(b);
    Unpacked x = unpack_float(a_bits), y = unpack_float(b_bits);
    if (x.mantissa < y.mantissa) x = Unpacked(x.mantissa << 1, x.exponent - 1);

    // The quotient is x * 2^24 / y. The guess is within 100 of it, so the remainder fits 32 bits.
    float root = inversesqrt(float(y.mantissa)), inverse = root * root;
    uint quotient = uint(float(x.mantissa) * inverse * 16777216.0);
    quotient += uint(int(floor(float(int((x.mantissa << 24) - quotient * y.mantissa)) * inverse)));
    int remainder = int((x.mantissa << 24) - quotient * y.mantissa);
    quotient += uint(remainder >= int(y.mantissa)) - uint(remainder < 0);
    uint bits = round_to_float(quotient, x.exponent - y.exponent + 127, x.mantissa << 24 != quotient * y.mantissa);

    if (a_bits == 0 || b_bits == INFINITY_BITS) bits = 0;
    if (b_bits == 0 || a_bits == INFINITY_BITS) bits = a_bits == b_bits ? NAN_BITS : INFINITY_BITS;
    if (max(a_bits, b_bits) > INFINITY_BITS) bits = NAN_BITS;
    return uintBitsToFloat(bits | (floatBitsToUint(a) ^ floatBitsToUint(b)) & SIGN_BIT);
}

// For a value that is not negative.
float square_root(float value) {
    uint bits = magnitude_bits(value);
    Unpacked x = unpack_float(bits);
    if ((x.exponent & 1) == 0) x = Unpacked(x.mantissa << 1, x.exponent - 1);

    // The root is that of x * 2^25. The guess is within 30 of it, so the remainder fits 32 bits.
    float square = float(x.mantissa) * 33554432.0, inverse = inversesqrt(square);
    uint root = uint(square * inverse);
    root += uint(int(floor(float(int((x.mantissa << 25) - root * root)) * inverse * 0.5)));
    int remainder = int((x.mantissa << 25) - root * root);
    root += uint(remainder > int(2 * root)) - uint(remainder < 0);
    uint rounded = round_to_float(root, (x.exponent + 127) >> 1, x.mantissa << 25 != root * root);
    return bits == 0 || bits >= INFINITY_BITS ? value : uintBitsToFloat(rounded);
}

float exponential(float x) {
    x = x > 60.0 ? 60.0 : x;
    int power = floatBitsToInt(fma(x, 1.44269504088896341, ROUNDER)) - ROUNDER_BITS;
    float n = float(power), r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x));
    float series = fma(1.0 / 720.0, r, 1.0 / 120.0);
    series = fma(series, r, 1.0 / 24.0);
    series = fma(series, r, 1.0 / 6.0);
    series = fma(series, r, 0.5);
    series = fma(series, r, 1.0);
    series = fma(series, r, 1.0);
    return x < LEAST_EXPONENT ? 0.0 : series * intBitsToFloat((power + 127) << 23);
}

float sigmoid(float x) { return divide(1.0, 1.0 + exponential(-x)); }

// SiLU, or else GELU in its tanh form.
float activate(float x, bool is_silu) {
    return divide(x, 1.0 + exponential(is_silu ? -x : x * fma(x * x, -0.07135482, -1.5957691)));
}

// Adds the 16 lanes of a sum across a row.
float add_lanes(vec4 first, vec4 second, vec4 third, vec4 fourth) {
    vec4 sums = (first + third) + (second + fourth);
    return (sums.x + sums.z) + (sums.y + sums.w);
}

// The same for 16 neighbouring floats of an array.
#define QUAD_IN(floats, at) vec4(floats[at], floats[(at) + 1], floats[(at) + 2], floats[(at) + 3])
#define ADD_LANES_IN(floats, at)                                                                                       \
    add_lanes(QUAD_IN(floats, at), QUAD_IN(floats, (at) + 4), QUAD_IN(floats, (at) + 8), QUAD_IN(floats, (at) + 12))

// What RMS normalization multiplies a row by.
float inverse_rms(float sum_of_squares, uint columns, float epsilon) {
    return divide(1.0, square_root(divide(sum_of_squares, float(columns)) + epsilon));
}

// A value's code is the value times `inverse`, rounded.
struct Rounding {
    float scale, inverse;
};

Rounding rounding_to(float largest_code, float size, float least_size) {
    return Rounding(divide(size, largest_code), size < least_size ? 0.0 : divide(largest_code, size));
}
Rounding rounding_to_8_bits(uint largest_bits) { return rounding_to(127.0, uintBitsToFloat(largest_bits), 1e-30); }
Rounding rounding_to_16_bits(float sum_of_squares) {
    return rounding_to(CODES_LENGTH, square_root(sum_of_squares), 1e-15);
}
#endif
