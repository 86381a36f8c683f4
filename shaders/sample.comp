#version 460
// Picks a token from each row of logits by the rule of src/sample/mod.rs, without sorting. The grid is the rows.
//
// A draw first finds a *floor*, below which no mass can survive its filters. The tokens above it are the *candidates*.
// They are gathered in shared memory if they fit, and otherwise the whole row stands for them.
#include "arithmetic.glsl"

layout(local_size_x = 256) in;
const uint NO_TOKEN = ~0u, NO_MASK = ~0u;
const uint RULE_GREEDY = 0, RULE_DRAW = 1, RULE_GIVEN = 2;
const uint ID_BITS = 24, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, OWN_BINS = BINS / THREADS, RANK_DIGITS = 5;
const uint MOST_GATHERED = 768;
const float UNIT_MASS = 1073741824.0, LARGEST_FLOAT = 3.402823466e38;

struct Choice {
    uint64_t top_p, random;
    uint rule, given;
    uint own_row;  // In `masses`, for a draw or for changed logits.
    uint top_k, min_mass;
    float inverse_temperature;
    uint wants_logprob, top_tokens;
    uint first_adjustment, adjustments;
    uint mask;  // Its first word.
    uint unused;
};

struct Adjustment {
    uint token;
    float positive_factor, negative_factor, bias;
};

// The host finishes a log probability, as `below_max - ln(sum)`.
struct Picked {
    uint token;
    float below_max, sum;
};

struct Top {
    uint token;
    float below_max;
};

READABLE(Choices, Choice, 8);
READABLE(Adjustments, Adjustment, 4);
WRITABLE(OutPicks, Picked, 4);
WRITABLE(OutTops, Top, 4);
// Threads read what others of the block have written here.
layout(buffer_reference, scalar, buffer_reference_align = 16) coherent buffer SharedQuads { vec4 at[]; };
layout(buffer_reference, scalar, buffer_reference_align = 4) coherent buffer SharedFloats { float at[]; };

ARGUMENTS {
    Address logits;  // [output][padded(vocabulary)]
    Address masses;  // [own row][padded(vocabulary)]: changed logits, and then whole numbers
    Address choices, adjustments, masks, picks;
    Address tops;  // [output][most_top_tokens]
    Address unused[3];
    uint vocabulary, most_top_tokens;
} args;

shared uint64_t by_thread[THREADS];
shared uint low_bins[BINS], high_bins[BINS];
shared uint found_bin, found_floor, candidate_count;
shared uint64_t found_before, found_weight;
shared uint gathered_tokens[MOST_GATHERED];
shared float gathered_masses[MOST_GATHERED];

Choice choice;
Address logits, own_row;
float largest_logit;

float term(uint token) { return exponential(Floats(logits).at[token] - largest_logit); }

#include "row_sum.glsl"

#define FOR_EACH_QUAD(quad) for (uint quad = THREAD; 4 * quad < args.vocabulary; quad += THREADS)
#define FOR_EACH_TOKEN_OF(quad, i)                                                                                     \
    [[unroll]] for (uint i = 0; i < 4; i++)                                                                            \
        if (4 * quad + i < args.vocabulary)

void publish_own_row() {
    memoryBarrierBuffer();
    barrier();
}

// The largest of the threads' values, or their sum.
uint64_t reduce(uint64_t value, bool adds) {
    value = adds ? subgroupAdd(value) : subgroupMax(value);
    barrier();  // The last results have been read.
    if (subgroupElect()) by_thread[gl_SubgroupID] = value;
    barrier();  // The subgroups' results are written.
    value = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++) value = adds ? value + by_thread[i] : max(value, by_thread[i]);
    return value;
}
uint64_t largest_of_all(uint64_t value) { return reduce(value, false); }
uint64_t sum_of_all(uint64_t value) { return reduce(value, true); }

// Larger for a larger value, and then for a lower id. Both zeros rank alike.
uint64_t ranked(uint token, float value) {
    return uint64_t(order_key(magnitude_bits(value) == 0 ? 0.0 : value)) << 32 | ~token;
}
uint token_of(uint64_t key) { return ~uint(key); }
float value_of(uint64_t key) { return from_order_key(uint(key >> 32)); }

// The best of a row that ranks after `last`.
uint64_t best_after(Address row, uint64_t last, out bool is_finite) {
    uint64_t best = 0;
    uint magnitude = 0;
    FOR_EACH_QUAD(quad) {
        vec4 values = SharedQuads(row).at[quad];
        FOR_EACH_TOKEN_OF(quad, i) {
            uint64_t key = ranked(4 * quad + i, values[i]);
            best = key < last ? max(best, key) : best;
            magnitude = max(magnitude, magnitude_bits(values[i]));
        }
    }
    is_finite = largest_of_all(magnitude) < INFINITY_BITS;
    return largest_of_all(best);
}

bool is_allowed(uint token) {
    return choice.mask == NO_MASK || (Words(args.masks).at[choice.mask + token / 32] >> token % 32 & 1) != 0;
}

void change_logits() {
    FOR_EACH_QUAD(quad) {
        vec4 values = FloatQuads(logits).at[quad];
        [[unroll]] for (uint i = 0; i < 4; i++)
            values[i] = is_allowed(4 * quad + i) ? values[i] : minus_infinity();
        SharedQuads(own_row).at[quad] = values;
    }
    publish_own_row();
    for (uint index = THREAD; index < choice.adjustments; index += THREADS) {
        Adjustment change = Adjustments(args.adjustments).at[choice.first_adjustment + index];
        float logit = Floats(logits).at[change.token];
        logit = fma(logit, logit > 0.0 ? change.positive_factor : change.negative_factor, change.bias);
        if (is_allowed(change.token)) SharedFloats(own_row).at[change.token] = limit_magnitude(logit, LARGEST_FLOAT);
    }
    publish_own_row();
}

bool has_top_k() { return choice.top_k < args.vocabulary; }
bool has_top_p() { return choice.top_p >> 32 == 0; }

// The mass that top-p keeps of this much.
uint64_t nucleus_of(uint64_t mass) {
    return has_top_p() ? max((mass >> 32) * choice.top_p + ((mass & 0xffffffffu) * choice.top_p >> 32), 1) : mass;
}

// With top-k it is the k-th largest of the threads' largest masses. Without, all the tokens below it together weigh
// less than what top-p drops.
uint find_floor(uint own_largest, uint64_t whole) {
    if (!has_top_k()) return max(choice.min_mass, uint((whole - nucleus_of(whole)) >> findMSB(args.vocabulary) + 1));
    if (choice.top_k > THREADS) return 0;
    barrier();  // The last results have been read.
    by_thread[THREAD] = uint64_t(own_largest) << 32 | THREAD;
    barrier();  // The largest masses are written.
    uint larger = 0;
    for (uint other = 0; other < THREADS; other++) larger += uint(by_thread[other] > by_thread[THREAD]);
    if (larger + 1 == choice.top_k) found_floor = own_largest;
    barrier();  // The floor is found.
    return found_floor;
}

// Writes the masses to the own row and gathers the candidates. Returns the sum of all masses.
uint64_t find_candidates(Address scores, float best) {
    uint64_t own_sum = 0;
    uint own_largest = 0;
    if (THREAD == 0) candidate_count = 0;
    FOR_EACH_QUAD(quad) {
        vec4 values = SharedQuads(scores).at[quad], masses = vec4(0.0);
        FOR_EACH_TOKEN_OF(quad, i) {
            masses[i] = roundEven(exponential((values[i] - best) * choice.inverse_temperature) * UNIT_MASS);
            own_sum += uint(masses[i]);
            own_largest = max(own_largest, uint(masses[i]));
        }
        SharedQuads(own_row).at[quad] = masses;
    }
    uint64_t whole = sum_of_all(own_sum);
    uint floor = max(find_floor(own_largest, whole), 1);
    FOR_EACH_QUAD(quad) {
        vec4 masses = SharedQuads(own_row).at[quad];
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (uint(masses[i]) < floor) continue;
            uint place = atomicAdd(candidate_count, 1);
            if (place >= MOST_GATHERED) continue;
            gathered_tokens[place] = 4 * quad + i;
            gathered_masses[place] = masses[i];
        }
    }
    publish_own_row();
    return whole;
}

struct Candidate {
    uint token;
    float mass;
    // Larger for tokens that rank earlier. A float's bits order like its value, and spread small masses over many bins.
    uint64_t key;
};

bool are_gathered() { return candidate_count <= MOST_GATHERED; }
uint candidates() { return are_gathered() ? candidate_count : args.vocabulary; }

Candidate candidate_at(uint index) {
    uint token = are_gathered() ? gathered_tokens[index] : index;
    float mass = are_gathered() ? gathered_masses[index] : SharedFloats(own_row).at[index];
    return Candidate(token, mass, uint64_t(floatBitsToUint(mass)) << ID_BITS | ((1u << ID_BITS) - 1 - token));
}

uint64_t bin_weight(uint bin) { return uint64_t(high_bins[bin]) << 32 | low_bins[bin]; }

// Weighs the candidates whose keys start with `prefix`, by the digit at `shift`.
void fill_bins(uint64_t prefix, uint shift, bool by_mass) {
    for (uint bin = THREAD; bin < BINS; bin += THREADS) low_bins[bin] = high_bins[bin] = 0;
    barrier();  // The bins are empty.
    for (uint index = THREAD; index < candidates(); index += THREADS) {
        Candidate candidate = candidate_at(index);
        uint64_t digits = candidate.key >> shift;
        if (candidate.mass == 0.0 || digits >> DIGIT_BITS != prefix) continue;
        uint weight = by_mass ? uint(candidate.mass) : 1, bin = uint(digits) % BINS;
        if (atomicAdd(low_bins[bin], weight) + weight < weight) atomicAdd(high_bins[bin], 1);
    }
    barrier();  // The bins are full.
}

// Finds the bin at which the weights, from the highest bin down, come to `needed`. Returns false if they never do.
bool find_bin(uint64_t needed) {
    uint highest = BINS - 1 - THREAD * OWN_BINS;
    uint64_t own = 0, before = 0, total = 0;
    for (uint i = 0; i < OWN_BINS; i++) own += bin_weight(highest - i);
    by_thread[THREAD] = own;
    barrier();  // The threads' weights are written.
    for (uint other = 0; other < THREADS; other++) {
        before = other == THREAD ? total : before;
        total += by_thread[other];
    }
    for (uint i = 0; i < OWN_BINS; i++) {
        uint64_t weight = bin_weight(highest - i);
        if (before < needed && needed <= before + weight) {
            found_bin = highest - i;
            found_before = before;
            found_weight = weight;
        }
        before += weight;
    }
    barrier();  // The bin is found.
    return total >= needed;
}

// The lowest key in the shortest run of first-ranked candidates that weighs `needed`, or 0 if all of them weigh less.
// A candidate weighs its mass, or 1. Each round finds one digit of the key.
uint64_t find_cutoff(uint64_t needed, bool by_mass) {
    uint64_t prefix = 0;
    for (uint shift = (RANK_DIGITS - 1) * DIGIT_BITS;; shift -= DIGIT_BITS) {
        fill_bins(prefix, shift, by_mass);
        if (!find_bin(needed)) return 0;
        prefix = prefix << DIGIT_BITS | found_bin;
        needed -= found_before;
        uint64_t cutoff = prefix << shift;
        uint lightest = by_mass ? uint(uintBitsToFloat(uint(cutoff >> ID_BITS))) : 1;
        // It stops once even the bin's lightest possible token cannot be spared.
        if (shift == 0 || found_weight - lightest < needed) return cutoff;
    }
}

// `Draw::ticket` and `race_score` of src/sample/mod.rs.
float race_score(Candidate candidate) {
    const float COEFFICIENTS[6] = {2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0};
    uint64_t ticket = choice.random + (uint64_t(candidate.token) + 1) * 0x9e3779b97f4a7c15ul;
    ticket = (ticket ^ ticket >> 30) * 0xbf58476d1ce4e5b9ul;
    ticket = (ticket ^ ticket >> 27) * 0x94d049bb133111ebul;
    ticket ^= ticket >> 31;
    int halvings = 31 - findMSB(~uint(ticket >> 32));
    float rest = float(uint(ticket << halvings >> 32) | 1) * (1.0 / 4294967296.0);
    float z = divide(rest, 2.0 - rest), series = 2.0 / 13.0;
    [[unroll]] for (uint i = 0; i < 6; i++)
        series = series * (z * z) + COEFFICIENTS[i];
    return divide(candidate.mass, float(halvings) * 0.6931471805599453 + series * z);
}

uint draw(Address scores, float best) {
    uint64_t kept = find_candidates(scores, best), cutoff = 0;
    // Top-k, and then top-p.
    for (uint turn = has_top_k() ? 0 : 1; turn < (has_top_p() ? 2 : 1); turn++) {
        if (turn == 1 && has_top_k()) {
            uint64_t own = 0;
            for (uint index = THREAD; index < candidates(); index += THREADS) {
                Candidate candidate = candidate_at(index);
                own += candidate.key >= cutoff ? uint(candidate.mass) : 0;
            }
            kept = sum_of_all(own);
        }
        cutoff = max(cutoff, find_cutoff(turn == 0 ? choice.top_k : nucleus_of(kept), turn == 1));
    }
    uint64_t winner = 0;
    for (uint index = THREAD; index < candidates(); index += THREADS) {
        Candidate candidate = candidate_at(index);
        if (candidate.key >= cutoff && uint(candidate.mass) >= max(choice.min_mass, 1))
            winner = max(winner, ranked(candidate.token, race_score(candidate)));
    }
    return token_of(largest_of_all(winner));
}

uint choose(uint64_t best) {
    if (choice.rule == RULE_GIVEN) return choice.given;
    Address scores = logits;
    if (choice.adjustments > 0 || choice.mask != NO_MASK) {
        change_logits();
        scores = own_row;
        bool is_finite;
        best = best_after(scores, ~0ul, is_finite);
    }
    return choice.rule == RULE_DRAW ? draw(scores, value_of(best)) : token_of(best);
}

void list_top_tokens(uint64_t best) {
    for (uint rank = 0; rank < choice.top_tokens; rank++) {
        bool is_finite;
        if (rank > 0) best = best_after(logits, best, is_finite);
        Top top = Top(token_of(best), value_of(best) - largest_logit);
        if (THREAD == 0) OutTops(args.tops).at[BLOCK_INDEX.x * args.most_top_tokens + rank] = top;
    }
}

void main() {
    choice = Choices(args.choices).at[BLOCK_INDEX.x];
    logits = row_at(args.logits, BLOCK_INDEX.x, padded(args.vocabulary));
    own_row = row_at(args.masses, choice.own_row, padded(args.vocabulary));
    bool is_finite;
    uint64_t best = best_after(logits, ~0ul, is_finite);
    largest_logit = value_of(best);

    Picked picked = Picked(NO_TOKEN, 0.0, 1.0);
    if (is_finite) picked.token = choose(best);
    if (choice.wants_logprob != 0 && picked.token < args.vocabulary) {
        picked.sum = sum_across(args.vocabulary, false);
        picked.below_max = Floats(logits).at[picked.token] - largest_logit;
        list_top_tokens(best);
    }
    if (THREAD == 0) OutPicks(args.picks).at[BLOCK_INDEX.x] = picked;
}
