// Picks a token from each row of logits by the rule of src/sample/mod.rs, without sorting.
//
// The grid is (rows, shares). Each block takes a share of a row: it changes its logits, finds its best, and for a draw
// notes the largest logit of each *run* of 32 tokens. The last block to finish picks. It first draws among the
// *candidates*, the tokens of the likeliest runs, and walks the whole row only if another token could have mattered.
#include "arithmetic.cuh"

constexpr u32 SAMPLE_THREADS = 1024;
constexpr u32 NO_TOKEN = 0xffffffff, NO_MASK = 0xffffffff;
constexpr u32 ID_BITS = 24, ID_MASK = (1 << ID_BITS) - 1;
constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, RANK_DIGITS = 5;
static_assert(BINS == 2 * SAMPLE_THREADS && RANK_DIGITS * DIGIT_BITS == 31 + ID_BITS);
constexpr u32 RUN = 32, RUN_QUADS = RUN / 4, CANDIDATES = 4 * SAMPLE_THREADS, CANDIDATE_RUNS = CANDIDATES / RUN;
constexpr u32 MOST_SHARES = WARP;
constexpr float UNIT_MASS = 1 << 30;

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

// A logit and its token, as a number that is larger for a larger logit, and then for a lower id.
struct Ranked {
    u64 key;

    static DEVICE Ranked of(u32 id, float logit) {
        u32 bits = __float_as_uint(logit + 0.0f);
        return {u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id};
    }

    DEVICE u32 token() const { return ~u32(key); }
    DEVICE float logit() const { return __uint_as_float(key >> 63 ? u32(key >> 32) << 1 >> 1 : ~u32(key >> 32)); }
};

// Stands for the best of logits that are not all finite.
constexpr u64 NOT_FINITE = ~0ull;

// The best of a share, as the model gave the logits and after their changes.
struct ShareBest {
    Ranked given, changed;
};

struct SampleArgs {
    const float *logits;  // [output][padded(vocabulary)]
    float *masses;        // [own row][padded(vocabulary)]: changed logits, then whole numbers
    const Choice *choices;
    const Adjustment *adjustments;
    const u32 *masks;
    Picked *picks;
    Top *tops;  // [output][most_top_tokens]
    ShareBest *bests;  // [output][MOST_SHARES]
    float *runs;       // [own row][padded(runs)]: each run's largest logit, then a ceiling on its tokens' masses
    u32 *counters;     // [output]
    u32 vocabulary, most_top_tokens;
    u32 shares, share_quads;  // The quads are a multiple of the block's threads.
};

struct SampleShared {
    u64 warp_results[WARP];
    u32 bins_low[BINS], bins_high[BINS];
    u64 found_bin, found_before, found_weight;
    alignas(16) float candidate_masses[CANDIDATES];
    u32 candidate_runs[CANDIDATE_RUNS];
    bool is_last;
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

DEVICE u32 share_start(const SampleArgs &args) { return blockIdx.y * args.share_quads; }

template <class Visit> DEVICE void visit_share(const SampleArgs &args, const float *row, Visit visit) {
    u32 first = share_start(args);
    visit_quads(row, args.vocabulary, first + threadIdx.x, first + args.share_quads, SAMPLE_THREADS, visit);
}

// Threads take neighbouring ids, for work that runs in order of id.
template <class Visit> DEVICE void visit_in_order(const float *row, u32 tokens, Visit visit) {
    u32 quads = divide_up(divide_up(tokens, 4), SAMPLE_THREADS);
    visit_quads(row, tokens, threadIdx.x * quads, (threadIdx.x + 1) * quads, 1, visit);
}

// Larger for tokens that rank earlier. A float's bits order like its value, and spread small masses over many bins.
DEVICE u64 rank_key(u32 id, float mass) { return u64(__float_as_uint(mass)) << ID_BITS | (ID_MASK - id); }
DEVICE float mass_of_key(u64 key) { return __uint_as_float(u32(key >> ID_BITS)); }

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
        u64 cutoff = prefix << shift, lightest = by_mass ? u32(mass_of_key(cutoff)) : 1;
        // Stop once even the bin's lightest possible token cannot be spared.
        if (shift == 0 || shared.found_weight - lightest < needed) return cutoff;
    }
}

// The masses of a row's logits.
struct Scale {
    float largest, inverse_temperature;

    DEVICE float unrounded(float logit) const {
        return exponential((logit - largest) * inverse_temperature) * UNIT_MASS;
    }
    DEVICE float mass(float logit) const { return rintf(unrounded(logit)); }
    // No logit up to this one has a larger mass. The margin is far above `exponential`'s error, which is all that could
    // give a smaller logit the larger mass.
    DEVICE float ceiling(float logit) const { return rintf(unrounded(logit) * 1.001f); }
};

DEVICE bool has_top_p(const Choice &choice) { return choice.top_p >> 32 == 0; }

DEVICE u64 mass_from(u64 cutoff, const float *masses, u32 tokens) {
    u64 own = 0;
    visit_row(masses, tokens, [&](u32 id, float mass) { own += rank_key(id, mass) >= cutoff ? u32(mass) : 0; });
    return reduce_block(own, Add());
}

// Raises top-k's `cutoff`, which kept this much mass, to top-p's.
DEVICE u64 apply_top_p(u64 cutoff, u64 kept, const float *masses, u32 tokens, const Choice &choice) {
    u64 nucleus = __umul64hi(kept, choice.top_p << 32);
    return Larger()(cutoff, find_cutoff(masses, tokens, Larger()(nucleus, 1ull), true));
}

// `Draw::ticket` and `race_score` of src/sample/mod.rs.
DEVICE float race_score(float mass, u32 token, u64 random) {
    u64 ticket = random + (token + 1ull) * 0x9e3779b97f4a7c15ull;
    ticket = (ticket ^ ticket >> 30) * 0xbf58476d1ce4e5b9ull;
    ticket = (ticket ^ ticket >> 27) * 0x94d049bb133111ebull;
    ticket ^= ticket >> 31;
    u32 halvings = __clz(int(~u32(ticket >> 32)));
    float rest = float(u32(ticket << halvings >> 32) | 1) * (1.0f / 4294967296.0f);
    float z = rest / (2.0f - rest), series = 2.0f / 13.0f;
#pragma unroll
    for (int n = 11; n > 0; n -= 2) series = series * (z * z) + 2.0f / float(n);
    return mass / (float(halvings) * 0.6931471805599453f + series * z);
}

// `token_at` gives the token whose mass is at an index. The result is NO_TOKEN if none survives.
template <class TokenAt>
DEVICE u32 draw_survivor(u64 cutoff, const float *masses, u32 count, const Choice &choice, TokenAt token_at) {
    u64 best = 0;
    visit_row(masses, count, [&](u32 index, float mass) {
        if (mass == 0.0f || rank_key(index, mass) < cutoff || u32(mass) < choice.min_mass) return;
        u32 token = token_at(index);
        best = Larger()(best, Ranked::of(token, race_score(mass, token, choice.random)).key);
    });
    return Ranked{reduce_block(best, Larger())}.token();
}

DEVICE u32 draw_from_row(const float *logits, float *masses, u32 tokens, Scale scale, const Choice &choice) {
    visit_row(logits, tokens, [&](u32 id, float logit) { masses[id] = scale.mass(logit); });
    __syncthreads();  // The masses are written.
    u64 cutoff = choice.top_k < tokens ? find_cutoff(masses, tokens, choice.top_k, false) : 0;
    if (has_top_p(choice)) cutoff = apply_top_p(cutoff, mass_from(cutoff, masses, tokens), masses, tokens, choice);
    return draw_survivor(cutoff, masses, tokens, choice, [](u32 index) { return index; });
}

// Whether a draw tries candidates first. One that keeps every token cannot.
DEVICE bool has_candidates(const Choice &choice, u32 tokens) {
    bool drops_tokens = choice.top_k < tokens || has_top_p(choice) || choice.min_mass > 0;
    return choice.rule == RULE_DRAW && tokens > CANDIDATES && drops_tokens;
}

DEVICE void note_runs(const SampleArgs &args, const float *logits, float *runs) {
    u32 first = share_start(args), end = min(first + args.share_quads, padded(args.vocabulary) / 4);
#pragma unroll 1
    for (u32 start = first + warp_index() * WARP; start < end; start += SAMPLE_THREADS) {
        u32 quad = start + lane_index();
        float largest = minus_infinity();
        visit_quads(logits, args.vocabulary, quad, quad + 1, 1,
                    [&](u32, float logit) { largest = fmaxf(largest, logit); });
        largest = reduce_lanes<RUN_QUADS>(largest, Larger());
        if (quad % RUN_QUADS == 0 && quad < end) runs[quad / RUN_QUADS] = largest;
    }
}

// Puts the candidates' masses in shared memory, in order of id, and returns a ceiling on all other tokens' masses.
DEVICE float gather_candidates(const float *logits, float *runs, u32 tokens, Scale scale) {
    SampleShared &shared = block_shared<SampleShared>();
    u32 run_count = divide_up(tokens, RUN);
    visit_row(runs, run_count, [&](u32 run, float largest) { runs[run] = scale.ceiling(largest); });
    __syncthreads();  // The ceilings are written.

    u64 cutoff = find_cutoff(runs, run_count, CANDIDATE_RUNS, false), own = 0, chosen;
    auto is_chosen = [&](u32 run, float ceiling) { return ceiling > 0.0f && rank_key(run, ceiling) >= cutoff; };
    float left_out = 0.0f;
    visit_in_order(runs, run_count, [&](u32 run, float ceiling) {
        own += is_chosen(run, ceiling);
        if (!is_chosen(run, ceiling)) left_out = fmaxf(left_out, ceiling);
    });
    u32 place = u32(sum_before(own, chosen));
    visit_in_order(runs, run_count, [&](u32 run, float ceiling) {
        if (is_chosen(run, ceiling)) shared.candidate_runs[place++] = run;
    });
    __syncthreads();  // The runs are chosen.

#pragma unroll
    for (u32 index = threadIdx.x; index < CANDIDATES; index += SAMPLE_THREADS) {
        u32 id = index / RUN < chosen ? shared.candidate_runs[index / RUN] * RUN + index % RUN : tokens;
        shared.candidate_masses[index] = id < tokens ? scale.mass(logits[id]) : 0.0f;
    }
    // Its barriers also publish the masses.
    return reduce_block(left_out, Larger());
}

// The token that `draw_from_row` would give, or NO_TOKEN if the candidates do not settle it. Those that are heavier
// than every token left out rank as they do in the row, so a cutoff among them is the row's.
DEVICE u32 draw_from_candidates(const float *logits, float *runs, u32 tokens, Scale scale, const Choice &choice) {
    SampleShared &shared = block_shared<SampleShared>();
    const float *masses = shared.candidate_masses;
    float left_out = gather_candidates(logits, runs, tokens, scale);
    auto is_settled = [&](u64 cutoff) { return left_out == 0.0f || mass_of_key(cutoff) > left_out; };

    u64 cutoff = choice.top_k < tokens ? find_cutoff(masses, CANDIDATES, choice.top_k, false) : 0;
    if (has_top_p(choice)) {
        u64 kept = 0;
        if (is_settled(cutoff)) {
            kept = mass_from(cutoff, masses, CANDIDATES);
        } else if (choice.top_k < tokens) {
            return NO_TOKEN;
        } else {
            visit_row(logits, tokens, [&](u32, float logit) { kept += u32(scale.mass(logit)); });
            kept = reduce_block(kept, Add());
        }
        cutoff = apply_top_p(cutoff, kept, masses, CANDIDATES, choice);
    }
    if (!is_settled(cutoff) && choice.min_mass <= u32(left_out)) return NO_TOKEN;
    auto token_at = [&](u32 index) { return shared.candidate_runs[index / RUN] * RUN + index % RUN; };
    return draw_survivor(cutoff, masses, CANDIDATES, choice, token_at);
}

// The largest of a share's values, with the lowest id that has it. That is NO_TOKEN if all are minus infinity.
DEVICE Ranked find_best(const SampleArgs &args, const float *row, bool must_be_finite) {
    float largest = minus_infinity();
    u32 best = NO_TOKEN, magnitude = 0;
    visit_share(args, row, [&](u32 id, float value) {
        magnitude = max(magnitude, magnitude_bits(value));
        if (value > largest) largest = value, best = id;
    });
    bool is_spoiled = must_be_finite && magnitude >= INFINITY_BITS;
    return {reduce_block(is_spoiled ? NOT_FINITE : Ranked::of(best, largest).key, Larger())};
}

DEVICE void change_logits(const SampleArgs &args, const Choice &choice, const float *logits, float *changed) {
    constexpr float LARGEST_FLOAT = 3.402823466e38f;
    const u32 *mask = choice.mask == NO_MASK ? nullptr : args.masks + choice.mask;
    auto is_allowed = [&](u32 id) { return !mask || (mask[id / 32] >> id % 32 & 1); };
    visit_share(args, logits, [&](u32 id, float logit) { changed[id] = is_allowed(id) ? logit : minus_infinity(); });
    __syncthreads();  // The share is copied.
    for (u32 index = threadIdx.x; index < choice.adjustments; index += SAMPLE_THREADS) {
        const Adjustment &adjustment = args.adjustments[choice.first_adjustment + index];
        if (adjustment.token / 4 - share_start(args) >= args.share_quads) continue;
        float logit = logits[adjustment.token];
        logit = fmaf(logit, logit > 0.0f ? adjustment.positive_factor : adjustment.negative_factor, adjustment.bias);
        logit = logit > LARGEST_FLOAT ? LARGEST_FLOAT : logit < -LARGEST_FLOAT ? -LARGEST_FLOAT : logit;
        if (is_allowed(adjustment.token)) changed[adjustment.token] = logit;
    }
    __syncthreads();  // The share is adjusted.
}

// Each round finds the best token that ranks after the last round's.
DEVICE void find_top_tokens(const float *logits, u32 tokens, float largest, u32 count, Top *tops) {
    u64 last = ~0ull;
#pragma unroll 1
    for (u32 rank = 0; rank < count; rank++) {
        u64 best = 0;
        visit_row(logits, tokens, [&](u32 id, float logit) {
            u64 key = Ranked::of(id, logit).key;
            if (key < last && key > best) best = key;
        });
        last = reduce_block(best, Larger());
        u32 token = Ranked{last}.token();
        if (threadIdx.x == 0) tops[rank] = {token, logits[token] - largest};
    }
}

// Gives the last of a row's blocks the row's best, and returns whether this is that block.
DEVICE bool combine_shares(const SampleArgs &args, ShareBest &best) {
    ShareBest *bests = args.bests + blockIdx.x * MOST_SHARES;
    if (threadIdx.x == 0) bests[blockIdx.y] = best;
    SampleShared &shared = block_shared<SampleShared>();
    if (!block_arrives_last(args.counters + blockIdx.x, args.shares, shared.is_last)) return false;
    ShareBest other = bests[min(lane_index(), args.shares - 1)];
    best.given.key = reduce_lanes<WARP>(other.given.key, Larger());
    best.changed.key = reduce_lanes<WARP>(other.changed.key, Larger());
    return true;
}

KERNEL(sample, SampleArgs, SAMPLE_THREADS, 1) {
    u32 tokens = args.vocabulary;
    const float *logits = args.logits + u64(blockIdx.x) * padded(tokens);
    const Choice &choice = args.choices[blockIdx.x];
    // These are worked out at each use, as a block of this size has few registers.
    auto own_row = [&] { return args.masses + u64(choice.own_row) * padded(tokens); };
    auto runs = [&] { return args.runs + choice.own_row * padded(divide_up(tokens, RUN)); };
    bool is_changed = choice.adjustments > 0 || choice.mask != NO_MASK;
    const float *scores = is_changed ? own_row() : logits;

    ShareBest best;
    best.given = best.changed = find_best(args, logits, true);
    if (is_changed) {
        change_logits(args, choice, logits, own_row());
        best.changed = find_best(args, own_row(), false);
    }
    if (has_candidates(choice, tokens)) note_runs(args, scores, runs());
    if (args.shares == 1) {
        __syncthreads();  // The runs are noted.
    } else if (!combine_shares(args, best)) {
        return;
    }

    Picked picked = {NO_TOKEN, 0.0f, 1.0f};
    if (best.given.key != NOT_FINITE) {
        picked.token = choice.rule == RULE_GIVEN ? choice.given : best.changed.token();
        if (choice.rule == RULE_DRAW && picked.token != NO_TOKEN) {
            Scale scale = {best.changed.logit(), choice.inverse_temperature};
            bool is_tried = has_candidates(choice, tokens);
            picked.token = is_tried ? draw_from_candidates(scores, runs(), tokens, scale, choice) : NO_TOKEN;
            if (picked.token == NO_TOKEN) picked.token = draw_from_row(scores, own_row(), tokens, scale, choice);
        }
        if (choice.wants_logprob && picked.token < tokens) {
            float largest = best.given.logit(), own_sum = 0.0f;
            visit_row(logits, tokens, [&](u32, float logit) { own_sum += exponential(logit - largest); });
            picked.sum = reduce_block(own_sum, Add());
            picked.below_max = logits[picked.token] - largest;
            find_top_tokens(logits, tokens, largest, choice.top_tokens, args.tops + blockIdx.x * args.most_top_tokens);
        }
    }
    if (threadIdx.x == 0) args.picks[blockIdx.x] = picked;
}
