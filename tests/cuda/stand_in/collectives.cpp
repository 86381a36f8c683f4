// Operations of a whole warp. The mma layouts are the strides of CuTe's MMA_Traits for the same instructions
// (cute/atom/mma_traits_sm75.hpp and mma_traits_sm80.hpp), which the kernels' own indexing does not use.
#include <immintrin.h>

#include <cstring>

#include "executor.h"

namespace stand_in {
namespace {

// Maps (lane, value) to an index into a column-major matrix: A is M x K, B is N x K, and C is M x N.
// Lanes have the shape (4, 8), and values the shape (`run`, 2, 2).
struct Layout {
    unsigned lane_strides[2], run, value_strides[3];

    constexpr unsigned operator()(unsigned lane, unsigned value) const {
        return lane % 4 * lane_strides[0] + lane / 4 * lane_strides[1] + value % run * value_strides[0] +
               value / run % 2 * value_strides[1] + value / run / 2 * value_strides[2];
    }
};

constexpr Layout ROW_8X8 = {{16, 1}, 2, {8, 0, 0}};
constexpr Layout ROW_8X16 = {{32, 1}, 4, {8, 0, 0}};
constexpr Layout ROW_16X8 = {{32, 1}, 2, {16, 8, 0}};
constexpr Layout ROW_16X16 = {{64, 1}, 4, {16, 8, 0}};
constexpr Layout A_16X16 = {{32, 1}, 2, {16, 8, 128}};
constexpr Layout B_8X16 = {{16, 1}, 2, {8, 64, 0}};
constexpr Layout A_16X32 = {{64, 1}, 4, {16, 8, 256}};
constexpr Layout B_8X32 = {{32, 1}, 4, {8, 128, 0}};

struct S8 {
    using Stored = int8_t;
    using Sum = int32_t;
    // A float holds these sums exactly.
    static float widen(Stored value) { return value; }
};

struct F16 {
    using Stored = uint16_t;
    using Sum = float;
    static float widen(Stored bits) { return _cvtsh_ss(bits); }
};

struct Bf16 {
    using Stored = uint16_t;
    using Sum = float;
    static float widen(Stored bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

template <class Type, unsigned ELEMENTS, const Layout &LAYOUT, class Registers>
void gather(const Registers &registers, float (&matrix)[ELEMENTS]) {
    for (unsigned lane = 0; lane < 32; lane++) {
        auto *values = reinterpret_cast<const typename Type::Stored *>(registers[lane]);
#pragma GCC unroll 16
        for (unsigned value = 0; value < ELEMENTS / 32; value++)
            matrix[LAYOUT(lane, value)] = Type::widen(values[value]);
    }
}

// The products are summed before `c` is added, so that, as on hardware, the result is not that of a chain of fma.
template <class Type, unsigned M, unsigned K, const Layout &A, const Layout &B, const Layout &C>
void mma(Exchange &exchange) {
    constexpr unsigned N = 8;
    float a[M * K], b[N * K], products[M * N];
    gather<Type, M * K, A>(exchange.a, a);
    gather<Type, N * K, B>(exchange.b, b);
    for (unsigned m = 0; m < M; m += 8) {
        __m256 columns[N] = {};
        for (unsigned k = 0; k < K; k++) {
#pragma GCC unroll 8
            for (unsigned n = 0; n < N; n++) {
                columns[n] = _mm256_fmadd_ps(_mm256_loadu_ps(&a[m + M * k]), _mm256_set1_ps(b[n + N * k]), columns[n]);
            }
        }
#pragma GCC unroll 8
        for (unsigned n = 0; n < N; n++) _mm256_storeu_ps(&products[m + M * n], columns[n]);
    }
    for (unsigned lane = 0; lane < 32; lane++) {
        auto *sums = reinterpret_cast<typename Type::Sum *>(exchange.c[lane]);
#pragma GCC unroll 4
        for (unsigned value = 0; value < M * N / 32; value++)
            sums[value] += typename Type::Sum(products[C(lane, value)]);
    }
}

}  // namespace

void shuffle(Exchange &exchange) {
    for (unsigned lane = 0; lane < 32; lane++) exchange.results[lane] = exchange.values[exchange.sources[lane]];
}

void mma_m8n8k16_s8(Exchange &exchange) { mma<S8, 8, 16, ROW_8X16, ROW_8X16, ROW_8X8>(exchange); }
void mma_m16n8k16_s8(Exchange &exchange) { mma<S8, 16, 16, ROW_16X16, ROW_8X16, ROW_16X8>(exchange); }
void mma_m16n8k32_s8(Exchange &exchange) { mma<S8, 16, 32, A_16X32, B_8X32, ROW_16X8>(exchange); }
void mma_m16n8k8_f16(Exchange &exchange) { mma<F16, 16, 8, ROW_16X8, ROW_8X8, ROW_16X8>(exchange); }
void mma_m16n8k16_f16(Exchange &exchange) { mma<F16, 16, 16, A_16X16, B_8X16, ROW_16X8>(exchange); }
void mma_m16n8k16_bf16(Exchange &exchange) { mma<Bf16, 16, 16, A_16X16, B_8X16, ROW_16X8>(exchange); }

}  // namespace stand_in
