// The decoders that kernels are compiled for. The host finds the kernels by these names.
#pragma once
#include "codebook.cuh"
#include "floats.cuh"
#include "quantized.cuh"

// Every weight type has one of these.
#define FOR_EACH_DECODER(apply)                                                                                        \
    apply(AnyQuantized, quantized) apply(Mxfp4, MXFP4) apply(Indexed, indexed) apply(Bf16, BF16) apply(F16, F16)       \
        apply(F32, F32)
// The most common types also get decoders of their own, which give the same bits with fewer instructions.
#define FOR_EACH_OWN_DECODER(apply) apply(Q8_0, Q8_0) apply(Q4_0, Q4_0) apply(Q4_K, Q4_K) apply(Q6_K, Q6_K)

template <class Decoder> constexpr bool COVERS_OWN_DECODERS = false;
template <> constexpr bool COVERS_OWN_DECODERS<AnyQuantized> = true;

// Calls `use(decoder)` if a quantized format has its own decoder, and returns whether it has.
template <class Use> DEVICE bool with_own_decoder(u32 format, Use use) {
#define USE_IF_IT_FITS(Decoder, name)                                                                                  \
    if (format == Decoder::FORMAT) {                                                                                   \
        use(Decoder(format));                                                                                          \
        return true;                                                                                                   \
    }
    FOR_EACH_OWN_DECODER(USE_IF_IT_FITS)
    return false;
}
