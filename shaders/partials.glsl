// A *partial* is a query's result over some segments of keys. See src/backend/attention_plan.rs.
#include "input.glsl"

struct Fold {
    Address softmaxes;  // [partial][head]: the largest score, and the sum of the shares relative to it
    Address outputs;    // [partial][head][head_size]
    Address row_partials;
    Address gate, sinks;  // Null, or rows like `attended`; null, or one score for each head.
    Address attended;
    PackedInput next;  // If it has data, the result is also packed into it.
    uint heads, head_size;
    uint first_row, first_partial;  // Of this wave.
};

// Folds a newer softmax into an older one, and returns what each one's output is multiplied by.
vec2 fold_softmax(inout vec2 older, vec2 newer) {
    float largest = older.x > newer.x ? older.x : newer.x;
    vec2 factors = vec2(exponential(older.x - largest), exponential(newer.x - largest));
    older = vec2(largest, fma(newer.y, factors.y, older.y * factors.x));
    return factors;
}

float fold_output(float older, float newer, vec2 factors) { return fma(newer, factors.y, older * factors.x); }
