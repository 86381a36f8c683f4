#version 460
// Chooses a row's experts and their weights. The grid is the rows.
#include "arithmetic.glsl"
#include "experts.glsl"

layout(local_size_x = 128) in;
WRITABLE(OutRoutes, Route, 4);

ARGUMENTS {
    Address scores;          // [row][padded(experts)]
    Address routes;          // [row][chosen], in ascending order of expert
    Address biases, scales;  // [expert], or null.
    uint experts, chosen, renormalizes;
    uint is_sigmoid;  // Otherwise the weights are a softmax.
} args;

// What the experts rank by, as `order_key` gives it.
shared uint keys[MOST_EXPERTS], largest_key;
shared bool is_chosen[MOST_EXPERTS];

float score_of(uint expert) {
    float score = Floats(row_at(args.scores, BLOCK_INDEX.x, padded(args.experts))).at[expert];
    return args.is_sigmoid != 0 ? sigmoid(score) : score;
}

float mass_of(uint expert) {
    return args.is_sigmoid != 0 ? score_of(expert)
                                : exponential(from_order_key(keys[expert]) - from_order_key(largest_key));
}

float term(uint expert) { return args.renormalizes != 0 && !is_chosen[expert] ? 0.0 : mass_of(expert); }

#include "row_sum.glsl"

void main() {
    for (uint expert = THREAD; expert < args.experts; expert += THREADS)
        keys[expert] =
            order_key(args.biases == 0 ? score_of(expert) : score_of(expert) + Floats(args.biases).at[expert]);
    barrier();  // The keys are written.
    for (uint expert = THREAD; expert < args.experts; expert += THREADS) {
        uint key = keys[expert], rank = 0;
        for (uint other = 0; other < args.experts; other++)
            rank += uint(keys[other] > key || (keys[other] == key && other < expert));
        is_chosen[expert] = rank < args.chosen;
        if (rank == 0) largest_key = key;
    }

    // Its first barrier publishes the choice.
    float sum = sum_across(args.experts, false);
    if (args.is_sigmoid != 0) sum = args.renormalizes != 0 ? sum + 1e-6 : 1.0;
    for (uint expert = THREAD; expert < args.experts; expert += THREADS) {
        if (!is_chosen[expert]) continue;
        uint before = 0;
        for (uint other = 0; other < expert; other++) before += uint(is_chosen[other]);
        float weight = divide(mass_of(expert), sum) * (args.scales == 0 ? 1.0 : Floats(args.scales).at[expert]);
        OutRoutes(args.routes).at[BLOCK_INDEX.x * args.chosen + before] = Route(expert, weight);
    }
}
