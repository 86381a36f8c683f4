// The decoders that kernels are compiled for. The host finds the kernels by these names.
#pragma once
#include "floats.cuh"
#include "quantized.cuh"

#define FOR_EACH_FORM(apply) apply(AnyQuantized, quantized) apply(Bf16, BF16) apply(F16, F16) apply(F32, F32)
// The most common types also get kernels of their own, which give the same bits with fewer instructions.
#define FOR_EACH_DECODER(apply)                                                                                        \
    FOR_EACH_FORM(apply) apply(Q8_0, Q8_0) apply(Q4_0, Q4_0) apply(Q4_K, Q4_K) apply(Q6_K, Q6_K)
