// Low-rank adapters, as src/backend/adapter.rs lays them out.
#include "common.glsl"

const uint LARGEST_RANK = 512, ADAPTABLE = 3;

// A matrix that the adapter leaves alone has rank 0.
struct Term {
    Address down, up;
    uint64_t rank;
};

struct RowAdapter {
    uint first_term;
    float scale;
};

READABLE(Terms, Term, 8);
READABLE(RowAdapters, RowAdapter, 4);

struct Adapters {
    Address rows;   // Null if no row has one.
    Address terms;  // This op's, for each matrix, from a row's `first_term`.
    Address lows;   // [token][matrix][LARGEST_RANK] floats
};

Term term_of(Adapters adapters, uint token, uint matrix) {
    return Terms(adapters.terms).at[RowAdapters(adapters.rows).at[token].first_term + matrix];
}
Address lows_of(Adapters adapters, uint token, uint matrix) {
    return row_at(adapters.lows, token * ADAPTABLE + matrix, LARGEST_RANK);
}
