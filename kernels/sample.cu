// Picks a token from each row of logits by the rule of src/sample/mod.rs, without sorting. A block takes one row.
#include "arithmetic.cuh"

constexpr u32 SAMPLE_THREADS = 1024;
constexpr u32 NO_TOKEN = 0xffffffff;
constexpr u32 ID_BITS = 24, ID_MASK = (1 << ID_BITS) - 1;
constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, RANK_DIGITS = 5;
static_assert(BINS == 2 * SAMPLE_THREADS && RANK_DIGITS * DIGIT_BITS == 31 + ID_BITS);

enum Rule : u32 { RULE_GREEDY, RULE_DRAW, RULE_GIVEN };

struct Choice {
    u64 top_p, random;
    u32 rule;
    u32 argument;  // The given token, or a draw's row in `masses`.
    u32 top_k, min_mass;
    float inverse_temperature;
    u32 wants_logprob;
};

// The host finishes the log probability, as `below_max - ln(sum)`.
struct Picked {
    u32 token;
    float below_max, sum;
};

struct SampleArgs {
    const float *logits;  // [output][padded(vocabulary)]
    float *masses;        // [draw][padded(vocabulary)]; whole numbers
    const Choice *choices;
    Picked *picks;
    u64 vocabulary;
};

struct SampleShared {
    u64 warp_results[WARP];
    u32 bins_low[BINS], bins_high[BINS];
    u64 found_bin, found_before, found_weight;
    u32 token;
};

template <class T, class Combine> DEVICE T reduce_block(T value, Combine combine) {
    T *results = reinterpret_cast<T *>(block_shared<SampleShared>().warp_results);
    value = reduce_lanes<WARP>(value, combine);
    if (lane_index() == 0) results[warp_index()] = value;
    __syncthreads();
    value = reduce_lanes<WARP>(results[lane_index()], combine);
    __syncthreads();
    return value;
}

// Returns the sum over the threads before this one, and gives the sum over all.
DEVICE u64 sum_before(u64 value, u64 &total) {
    u64 *results = block_shared<SampleShared>().warp_results;
    u64 before = 0;
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 other = __shfl_xor_sync(ALL_LANES, value, distance);
        if (lane_index() & distance) before += other;
        value += other;
    }
    if (lane_index() == 0) results[warp_index()] = value;
    __syncthreads();
    total = 0;
#pragma unroll 4
    for (u32 warp = 0; warp < WARP; warp++) {
        if (warp == warp_index()) before += total;
        total += results[warp];
    }
    __syncthreads();
    return before;
}

// Calls `visit(id, value)` for the tokens of the quads `first`, `first + step`, ... below `end`.
template <class Visit>
DEVICE void visit_quads(const float *row, u32 tokens, u32 first, u32 end, u32 step, Visit visit) {
#pragma unroll 2
    for (u32 quad = first; quad < min(end, divide_up(tokens, 4)); quad += step) {
        float4 four = load<float4>(row + quad * 4);
        float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            if (quad * 4 + i < tokens) visit(quad * 4 + i, values[i]);
        }
    }
}

template <class Visit> DEVICE void visit_row(const float *row, u32 tokens, Visit visit) {
    visit_quads(row, tokens, threadIdx.x, tokens, SAMPLE_THREADS, visit);
}

// Larger for tokens that rank earlier. A float's bits order like its value, and spread small masses over many bins.
DEVICE u64 rank_key(u32 id, float mass) { return u64(__float_as_uint(mass)) << ID_BITS | (ID_MASK - id); }

// The lowest key in the shortest run of first-ranked tokens that weighs `needed`, or 0 if all of them weigh less.
// A token weighs its mass, or 1. Each round finds one digit of the key from a histogram.
DEVICE u64 find_cutoff(const float *masses, u32 tokens, u64 needed, bool by_mass) {
    SampleShared &shared = block_shared<SampleShared>();
    u64 prefix = 0;
#pragma unroll 1
    for (u32 shift = (RANK_DIGITS - 1) * DIGIT_BITS;; shift -= DIGIT_BITS) {
        u32 upper = BINS - 1 - 2 * threadIdx.x, lower = upper - 1;
        shared.bins_low[upper] = shared.bins_high[upper] = shared.bins_low[lower] = shared.bins_high[lower] = 0;
        __syncthreads();  // The bins are empty.
        visit_row(masses, tokens, [&](u32 id, float mass) {
            u64 digits = rank_key(id, mass) >> shift;
            if (mass == 0.0f || digits >> DIGIT_BITS != prefix) return;
            u32 weight = by_mass ? u32(mass) : 1, bin = digits % BINS;
            if (atomicAdd(&shared.bins_low[bin], weight) + weight < weight) atomicAdd(&shared.bins_high[bin], 1u);
        });
        __syncthreads();  // The bins are full.

        auto weight = [&](u32 bin) { return u64(shared.bins_high[bin]) << 32 | shared.bins_low[bin]; };
        u64 total, before = sum_before(weight(upper) + weight(lower), total);
        if (total < needed) return 0;
        if (before < needed && needed <= before + weight(upper) + weight(lower)) {
            bool in_upper = needed <= before + weight(upper);
            shared.found_bin = in_upper ? upper : lower;
            shared.found_before = in_upper ? before : before + weight(upper);
            shared.found_weight = weight(in_upper ? upper : lower);
        }
        __syncthreads();  // The bin is found.

        prefix = prefix << DIGIT_BITS | shared.found_bin;
        needed -= shared.found_before;
        u64 cutoff = prefix << shift, lightest = by_mass ? u32(__uint_as_float(u32(cutoff >> ID_BITS))) : 1;
        // Stop once even the bin's lightest possible token cannot be spared.
        if (shift == 0 || shared.found_weight - lightest < needed) return cutoff;
    }
}

DEVICE u32 draw_token(const float *logits, float *masses, u32 tokens, float largest, const Choice &choice) {
    visit_row(logits, tokens, [&](u32 id, float logit) {
        masses[id] = rintf(exponential((logit - largest) * choice.inverse_temperature) * float(1 << 30));
    });
    __syncthreads();  // The masses are written.

    u64 cutoff = choice.top_k < tokens ? find_cutoff(masses, tokens, choice.top_k, false) : 0;
    if (choice.top_p >> 32 == 0) {
        u64 kept = 0;
        visit_row(masses, tokens, [&](u32 id, float mass) { kept += rank_key(id, mass) >= cutoff ? u32(mass) : 0; });
        u64 nucleus = __umul64hi(reduce_block(kept, Add()), choice.top_p << 32);
        cutoff = Larger()(cutoff, find_cutoff(masses, tokens, Larger()(nucleus, 1ull), true));
    }

    // Threads take neighbouring ids here, as the draw runs in order of id.
    u32 quads = divide_up(divide_up(tokens, 4), SAMPLE_THREADS);
    auto visit_survivors = [&](auto visit) {
        visit_quads(masses, tokens, threadIdx.x * quads, (threadIdx.x + 1) * quads, 1, [&](u32 id, float mass) {
            if (rank_key(id, mass) >= cutoff && u32(mass) >= choice.min_mass) visit(id, u32(mass));
        });
    };
    u64 own = 0, total;
    visit_survivors([&](u32, u32 mass) { own += mass; });
    u32 &token = block_shared<SampleShared>().token;
    if (threadIdx.x == 0) token = NO_TOKEN;
    u64 running = sum_before(own, total), target = __umul64hi(total, choice.random);
    if (running <= target && target < running + own) {
        visit_survivors([&](u32 id, u32 mass) {
            if (running <= target && target < running + mass) token = id;
            running += mass;
        });
    }
    __syncthreads();  // The token is found.
    return token;
}

KERNEL(sample, SampleArgs, SAMPLE_THREADS, 1) {
    u32 tokens = u32(args.vocabulary);
    const float *logits = args.logits + u64(blockIdx.x) * padded(tokens);
    const Choice &choice = args.choices[blockIdx.x];

    float own_largest = minus_infinity();
    u32 own_best = NO_TOKEN, magnitude = 0;
    visit_row(logits, tokens, [&](u32 id, float logit) {
        magnitude = max(magnitude, magnitude_bits(logit));
        if (logit > own_largest) own_largest = logit, own_best = id;
    });
    Picked picked = {NO_TOKEN, 0.0f, 1.0f};
    if (reduce_block(magnitude, Larger()) < INFINITY_BITS) {
        float largest = reduce_block(own_largest, Larger());
        if (choice.rule == RULE_GREEDY) {
            picked.token = ~reduce_block(own_largest == largest ? ~own_best : 0, Larger());
        } else if (choice.rule == RULE_DRAW) {
            picked.token =
                draw_token(logits, args.masses + u64(choice.argument) * padded(tokens), tokens, largest, choice);
        } else {
            picked.token = choice.argument;
        }
        if (choice.wants_logprob && picked.token < tokens) {
            float sum = 0.0f;
            visit_row(logits, tokens, [&](u32, float logit) { sum += exponential(logit - largest); });
            picked.sum = reduce_block(sum, Add());
            picked.below_max = logits[picked.token] - largest;
        }
    }
    if (threadIdx.x == 0) args.picks[blockIdx.x] = picked;
}
