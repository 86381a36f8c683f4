// Picks a token from each row of logits by the rule of src/sample/mod.rs, without sorting. A block takes one row.
#include "arithmetic.cuh"

constexpr u32 SAMPLE_THREADS = 1024;
constexpr u32 NO_TOKEN = 0xffffffff, NO_MASK = 0xffffffff;
constexpr u32 ID_BITS = 24, ID_MASK = (1 << ID_BITS) - 1;
constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, RANK_DIGITS = 5;
static_assert(BINS == 2 * SAMPLE_THREADS && RANK_DIGITS * DIGIT_BITS == 31 + ID_BITS);

enum Rule : u32 { RULE_GREEDY, RULE_DRAW, RULE_GIVEN };

struct Choice {
    u64 top_p, random;
    u32 rule;
    u32 given;
    u32 own_row;  // In `masses`, for a draw or for changed logits.
    u32 top_k, min_mass;
    float inverse_temperature;
    u32 wants_logprob, top_tokens;
    u32 first_adjustment, adjustments;
    u32 mask;  // Its first word.
    u32 unused;
};

struct Adjustment {
    u32 token;
    float positive_factor, negative_factor, bias;
};

// The host finishes the log probability, as `below_max - ln(sum)`.
struct Picked {
    u32 token;
    float below_max, sum;
};

struct Top {
    u32 token;
    float below_max;
};

struct SampleArgs {
    const float *logits;  // [output][padded(vocabulary)]
    float *masses;        // [own row][padded(vocabulary)]: changed logits, then whole numbers
    const Choice *choices;
    const Adjustment *adjustments;
    const u32 *masks;
    Picked *picks;
    Top *tops;  // [output][most_top_tokens]
    u64 vocabulary, most_top_tokens;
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

// The largest of a row's values, and the lowest id that has it.
DEVICE u32 find_best(const float *row, u32 tokens, float &largest, bool &is_finite) {
    float own_largest = minus_infinity();
    u32 own_best = NO_TOKEN, magnitude = 0;
    visit_row(row, tokens, [&](u32 id, float value) {
        magnitude = max(magnitude, magnitude_bits(value));
        if (value > own_largest) own_largest = value, own_best = id;
    });
    is_finite = reduce_block(magnitude, Larger()) < INFINITY_BITS;
    largest = reduce_block(own_largest, Larger());
    return ~reduce_block(own_largest == largest ? ~own_best : 0, Larger());
}

DEVICE void change_logits(const SampleArgs &args, const Choice &choice, const float *logits, float *changed) {
    constexpr float LARGEST_FLOAT = 3.402823466e38f;
    const u32 *mask = choice.mask == NO_MASK ? nullptr : args.masks + choice.mask;
    auto is_allowed = [&](u32 id) { return !mask || (mask[id / 32] >> id % 32 & 1); };
    visit_row(logits, u32(args.vocabulary),
              [&](u32 id, float logit) { changed[id] = is_allowed(id) ? logit : minus_infinity(); });
    __syncthreads();  // The row is copied.
    for (u32 index = threadIdx.x; index < choice.adjustments; index += SAMPLE_THREADS) {
        const Adjustment &adjustment = args.adjustments[choice.first_adjustment + index];
        float logit = logits[adjustment.token];
        logit = fmaf(logit, logit > 0.0f ? adjustment.positive_factor : adjustment.negative_factor, adjustment.bias);
        logit = logit > LARGEST_FLOAT ? LARGEST_FLOAT : logit < -LARGEST_FLOAT ? -LARGEST_FLOAT : logit;
        if (is_allowed(adjustment.token)) changed[adjustment.token] = logit;
    }
    __syncthreads();  // The row is adjusted.
}

// Each round finds the best token that ranks after the last round's.
DEVICE void find_top_tokens(const float *logits, u32 tokens, float largest, u32 count, Top *tops) {
    u64 last = ~0ull;
#pragma unroll 1
    for (u32 rank = 0; rank < count; rank++) {
        u64 best = 0;
        visit_row(logits, tokens, [&](u32 id, float logit) {
            u32 bits = __float_as_uint(logit + 0.0f);
            u64 key = u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
            if (key < last && key > best) best = key;
        });
        last = reduce_block(best, Larger());
        if (threadIdx.x == 0) tops[rank] = {~u32(last), logits[~u32(last)] - largest};
    }
}

KERNEL(sample, SampleArgs, SAMPLE_THREADS, 1) {
    u32 tokens = u32(args.vocabulary);
    const float *logits = args.logits + u64(blockIdx.x) * padded(tokens);
    const Choice &choice = args.choices[blockIdx.x];

    float largest, below_max = 0.0f, sum = 1.0f;
    bool is_finite;
    u32 token = find_best(logits, tokens, largest, is_finite);
    if (is_finite) {
        float *own_row = args.masses + u64(choice.own_row) * padded(tokens);
        const float *scores = logits;
        float best = largest;
        if (choice.adjustments > 0 || choice.mask != NO_MASK) {
            change_logits(args, choice, logits, own_row);
            bool is_unmasked;
            token = find_best(scores = own_row, tokens, best, is_unmasked);
        }
        if (choice.rule == RULE_DRAW) token = draw_token(scores, own_row, tokens, best, choice);
        if (choice.rule == RULE_GIVEN) token = choice.given;
        if (choice.wants_logprob && token < tokens) {
            float own_sum = 0.0f;
            visit_row(logits, tokens, [&](u32, float logit) { own_sum += exponential(logit - largest); });
            sum = reduce_block(own_sum, Add());
            below_max = logits[token] - largest;
            find_top_tokens(logits, tokens, largest, choice.top_tokens, args.tops + blockIdx.x * args.most_top_tokens);
        }
    }
    if (threadIdx.x == 0) args.picks[blockIdx.x] = {is_finite ? token : NO_TOKEN, below_max, sum};
}
