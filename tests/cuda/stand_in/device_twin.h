// The host's twin of kernels/device.cuh, and of the CUDA built-ins that the kernels use.
#pragma once
#include <math.h>
#include <string.h>

#include "executor.h"

#define DEVICE inline

#define KERNEL(name, Args, threads, resident)                                                                          \
    static void name(const Args &args);                                                                                \
    static const bool name##_registered = stand_in::register_kernel(                                                   \
        {#name, __FILE__, sizeof(Args), threads, [](const void *args) { name(*static_cast<const Args *>(args)); }});   \
    static void name(const Args &args)

#define threadIdx (stand_in::running.fiber->index)
#define blockIdx (stand_in::running.block_index)
#define blockDim (stand_in::running.block_size)

// The build traps on a misaligned access, as a GPU does.
struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <class T> T &block_shared() {
    static_assert(sizeof(T) <= SHARED_LIMIT);
    char *start = stand_in::running.shared_end - sizeof(T);
    if (stand_in::running.shared_bytes == 0) memset(start, 0xff, stand_in::running.shared_bytes = sizeof(T));
    return *reinterpret_cast<T *>(start);
}

inline bool is_turing() { return stand_in::running.turing; }

inline void require_ampere(const char *instruction) {
    if (is_turing()) stand_in::violation("Turing has no %s", instruction);
}

inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
template <class T> T __ldg(const T *from) { return *from; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (u32 i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
}

inline int __dp4a(int a, int b, int sum) {
    for (u32 i = 0; i < 4; i++) sum += int8_t(a >> 8 * i) * int8_t(b >> 8 * i);
    return sum;
}

inline u32 atomicAdd(u32 *to, u32 value) { return __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

inline float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 to_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

inline u32 subtract_f16_pairs(u32 a, u32 b) {
    return to_f16(from_f16(a) - from_f16(b)) | u32(to_f16(from_f16(a >> 16) - from_f16(b >> 16))) << 16;
}

// Stricter than a GPU, which ignores a bad address here.
inline void prefetch(const void *global) {
    if (!stand_in::running.is_early) (void)*static_cast<const volatile u8 *>(global);
}

inline void wait_for_earlier_kernel() {
    if (stand_in::running.is_early) stand_in::meet(nullptr, nullptr);
}

inline void let_next_kernel_start() {}

#define STAND_IN_TEXT(line) #line
#define STAND_IN_SITE(line) __FILE__ ":" STAND_IN_TEXT(line)
#define __syncthreads() stand_in::meet(STAND_IN_SITE(__LINE__), nullptr)
#define __syncwarp() stand_in::meet(STAND_IN_SITE(__LINE__), [](stand_in::Exchange &) {})

template <class T> T __shfl_xor_sync(u32 lanes, T value, u32 distance) {
    if (lanes != ALL_LANES || distance >= WARP) stand_in::violation("only shuffles of a whole warp are modelled");
    stand_in::Exchange &exchange = *stand_in::running.exchange;
    u32 lane = threadIdx.x % WARP;
    memcpy(&exchange.values[lane], &value, sizeof value);
    exchange.sources[lane] = lane ^ distance;
    stand_in::meet("shuffle", stand_in::shuffle);
    memcpy(&value, &exchange.results[lane], sizeof value);
    return value;
}

template <class T, u32 N> void exchange_fragments(stand_in::Collective mma, T (&c)[N], uint4 a, uint2 b) {
    stand_in::Exchange &exchange = *stand_in::running.exchange;
    u32 lane = threadIdx.x % WARP;
    memcpy(exchange.a[lane], &a, sizeof a);
    memcpy(exchange.b[lane], &b, sizeof b);
    memcpy(exchange.c[lane], c, sizeof c);
    stand_in::meet(reinterpret_cast<const void *>(mma), mma);
    memcpy(c, exchange.c[lane], sizeof c);
}

inline void mma_m8n8k16_s8(int &c0, int &c1, u32 a, u32 b) {
    int c[2] = {c0, c1};
    exchange_fragments(stand_in::mma_m8n8k16_s8, c, {a, 0, 0, 0}, {b, 0});
    c0 = c[0], c1 = c[1];
}

inline void mma_m16n8k8_f16(float (&c)[4], u32 a0, u32 a1, u32 b) {
    exchange_fragments(stand_in::mma_m16n8k8_f16, c, {a0, a1, 0, 0}, {b, 0});
}

inline void mma_m16n8k16_s8(int (&c)[4], u32 a0, u32 a1, u32 b) {
    require_ampere("mma_m16n8k16_s8");
    exchange_fragments(stand_in::mma_m16n8k16_s8, c, {a0, a1, 0, 0}, {b, 0});
}

#define LARGE_MMA(name, Sum)                                                                                           \
    inline void name(Sum(&c)[4], uint4 a, uint2 b) {                                                                   \
        require_ampere(#name);                                                                                         \
        exchange_fragments(stand_in::name, c, a, b);                                                                   \
    }
LARGE_MMA(mma_m16n8k32_s8, int)
LARGE_MMA(mma_m16n8k16_f16, float)
LARGE_MMA(mma_m16n8k16_bf16, float)

// The destination is poison from the start of the copy until the wait.
inline void cp_async(uint4 *shared, const uint4 *global) {
    require_ampere("cp.async");
    stand_in::Fiber &fiber = *stand_in::running.fiber;
    if (fiber.copy_count == sizeof fiber.copies / sizeof *fiber.copies)
        stand_in::violation("too many copies in flight");
    *shared = {~0u, ~0u, ~0u, ~0u};
    fiber.copies[fiber.copy_count++] = {shared, global};
}

inline void cp_async_wait_all() {
    require_ampere("cp.async");
    stand_in::Fiber &fiber = *stand_in::running.fiber;
    while (fiber.copy_count) {
        stand_in::PendingCopy copy = fiber.copies[--fiber.copy_count];
        *static_cast<uint4 *>(copy.to) = *static_cast<const uint4 *>(copy.from);
    }
}
