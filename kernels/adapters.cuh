// Low-rank adapters, as src/backend/adapter.rs lays them out.
#pragma once
#include "weights.cuh"

constexpr u32 LARGEST_RANK = 512, ADAPTABLE = 3;

// A matrix that the adapter leaves alone has rank 0.
struct Term {
    const float *down, *up;
    u64 rank;
};

struct RowAdapter {
    u32 first_term;
    float scale;
};

struct Adapters {
    const RowAdapter *rows;  // Null if no row has one.
    const Term *terms;       // This op's, for each matrix, from a row's `first_term`.
    float *lows;             // [token][matrix][LARGEST_RANK]

    DEVICE const Term &term(u32 token, u32 matrix) const { return terms[rows[token].first_term + matrix]; }
    DEVICE float *low(u32 token, u32 matrix) const { return lows + (token * ADAPTABLE + matrix) * LARGEST_RANK; }

    // What a token's adapter adds to a quad of a matrix's outputs.
    DEVICE float4 raise(u32 token, u32 matrix, u32 quad) const {
        u32 rank = u32(term(token, matrix).rank);
        const float *up = term(token, matrix).up + (quad / BLOCK_QUADS * rank * BLOCK_QUADS + quad % BLOCK_QUADS) * 4;
        float4 sum = {};
#pragma unroll 2
        for (u32 i = 0; i < rank; i++) sum = multiply_add(load<float4>(up + i * STRIP), low(token, matrix)[i], sum);
        return sum;
    }
};
