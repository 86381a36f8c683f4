#version 460
// Paged attention for a tile of queries that share a key and value head, one segment of 256 keys at a time. Both
// products are exact sums of integers. The grid is (tasks, kv heads, queries / QUERIES).
//
// A thread has three roles in turn: a key for the scores, a dimension of one page for the values, and a place in one
// query's *team* for what lies between and after.
#include "cache.glsl"
#include "partials.glsl"

layout(local_size_x = 256) in;
layout(constant_id = 1) const uint QUERIES = 8;
layout(constant_id = 2) const uint LARGEST_HEAD = 128;
const uint SEGMENT = 256, TEAM = SEGMENT / QUERIES;

struct Task {
    uint first_member, members, first_key, end_key, first_page;
};

struct Member {
    uint row, first_key, position, partial;
};

READABLE(Tasks, Task, 4);
READABLE(Members, Member, 4);

ARGUMENTS {
    LayerCache cache;
    Address queries, tasks, members;
    Fold fold;
} args;

// By query. Scores are as `order_key` gives them.
shared uint largest_scores[QUERIES];
// [query][its shares, then its weights][key], and the same for the lanes of their sums.
shared float terms[QUERIES * 2 * SEGMENT], lanes[QUERIES * 2 * SUM_LANES];
shared uint weight_pairs[QUERIES][SEGMENT / 2];
shared int value_dots[QUERIES][LARGEST_HEAD];

Task task;

uint heads_per_kv() { return args.cache.query_heads / args.cache.kv_heads; }
uint task_queries() { return task.members * heads_per_kv(); }
// Spare queries repeat the task's last.
uint index_in_task(uint query) { return min(BLOCK_INDEX.z * QUERIES + query, task_queries() - 1); }
Member member_of(uint query) {
    return Members(args.members).at[task.first_member + index_in_task(query) / heads_per_kv()];
}
uint head_of(uint query) { return BLOCK_INDEX.y * heads_per_kv() + index_in_task(query) % heads_per_kv(); }

// Whether the query sees any key from `first` up to `end`.
bool sees(uint query, uint first, uint end) {
    Member member = member_of(query);
    return max(first, max(member.first_key, task.first_key)) < min(end, min(member.position + 1, task.end_key));
}

Address keys_with(uint key) {
    return keys_in(args.cache, task.first_page + key / PAGE_TOKENS - task.first_key / PAGE_TOKENS, BLOCK_INDEX.y);
}

// Sets `largest_scores` and `terms`.
void weigh_keys(uint segment_start) {
    uint key = segment_start + THREAD, token = key % PAGE_TOKENS, pairs = args.cache.head_size / 2;
    Address queries[QUERIES];
    int dots[QUERIES];
    [[unroll]] for (uint query = 0; query < QUERIES; query++) {
        queries[query] = query_at(args.cache, args.queries, member_of(query).row, head_of(query));
        dots[query] = 0;
    }
    float key_scale = 0.0, value_scale = 0.0;
    if (key >= task.first_key && key < task.end_key) {
        Address keys = keys_with(key);
        key_scale = Floats(scales_in(args.cache, keys)).at[token];
        value_scale = Floats(scales_in(args.cache, keys + args.cache.part_bytes)).at[token];
        uint step = pairs % 8 == 0 ? 8 : 1, pair = 0;
        for (; step == 8 && pair < pairs; pair += 8) {
            [[unroll]] for (uint i = 0; i < 8; i++) {
                uint codes = load_pair(keys, key_element(token, 2 * (pair + i)));
                [[unroll]] for (uint query = 0; query < QUERIES; query++)
                    dots[query] = dot_pairs(codes, Words(queries[query] + 4 * pair).at[i], dots[query]);
            }
        }
        for (; pair < pairs; pair++) {
            uint codes = load_pair(keys, key_element(token, 2 * pair));
            [[unroll]] for (uint query = 0; query < QUERIES; query++)
                dots[query] = dot_pairs(codes, Words(queries[query]).at[pair], dots[query]);
        }
    }

    float scores[QUERIES];
    [[unroll]] for (uint query = 0; query < QUERIES; query++) {
        float score = float(dots[query]) * (key_scale * Floats(queries[query]).at[pairs]);
        scores[query] = sees(query, key, key + 1) ? score : minus_infinity();
        uint largest = subgroupMax(order_key(scores[query]));
        if (subgroupElect()) atomicMax(largest_scores[query], largest);
    }
    barrier();  // The largest scores are known.
    [[unroll]] for (uint query = 0; query < QUERIES; query++) {
        float exponent = scores[query] - from_order_key(largest_scores[query]), share = exponential(exponent);
        terms[query * 2 * SEGMENT + THREAD] = share;
        // The scale of a value that is not seen may be anything.
        terms[(query * 2 + 1) * SEGMENT + THREAD] = exponent < LEAST_EXPONENT ? 0.0 : share * value_scale;
    }
}

// Sets `weight_pairs` for this thread's query, and returns their scale.
float round_weights(uint query, out vec2 softmax) {
    if (THREAD < QUERIES * 2 * SUM_LANES) {
        float sum = 0.0;
        for (uint key = THREAD % SUM_LANES; key < SEGMENT; key += SUM_LANES)
            sum += terms[THREAD / SUM_LANES * SEGMENT + key];
        lanes[THREAD] = sum;
    }
    barrier();  // The lanes are written.
    softmax = vec2(from_order_key(largest_scores[query]), ADD_LANES_IN(lanes, query * 2 * SUM_LANES));
    Rounding rounding = rounding_to(CODES_LENGTH, ADD_LANES_IN(lanes, (query * 2 + 1) * SUM_LANES), 1e-30);
    for (uint pair = THREAD % TEAM; pair < SEGMENT / 2; pair += TEAM) {
        uint at = (query * 2 + 1) * SEGMENT + 2 * pair;
        weight_pairs[query][pair] =
            pair_of(round_to_int(terms[at] * rounding.inverse), round_to_int(terms[at + 1] * rounding.inverse));
    }
    for (uint i = THREAD % TEAM; i < padded(args.cache.head_size); i += TEAM) value_dots[query][i] = 0;
    return rounding.scale;
}

// Adds to `value_dots`. What an unused place in a page holds has a weight of 0.
void add_values(uint segment_start) {
    uint page = THREAD / PAGE_TOKENS, first_key = segment_start + page * PAGE_TOKENS;
    if (first_key >= task.end_key || first_key + PAGE_TOKENS <= task.first_key) return;
    Address values = keys_with(first_key) + args.cache.part_bytes;
    for (uint dimension = THREAD % BLOCK; dimension < args.cache.head_size; dimension += BLOCK) {
        int dots[QUERIES];
        [[unroll]] for (uint query = 0; query < QUERIES; query++)
            dots[query] = 0;
        for (uint first = 0; first < PAGE_TOKENS / 2; first += 8) {
            [[unroll]] for (uint i = 0; i < 8; i++) {
                uint codes = load_pair(values, value_element(2 * (first + i), dimension));
                [[unroll]] for (uint query = 0; query < QUERIES; query++)
                    dots[query] =
                        dot_pairs(codes, weight_pairs[query][page * PAGE_TOKENS / 2 + first + i], dots[query]);
            }
        }
        [[unroll]] for (uint query = 0; query < QUERIES; query++)
            atomicAdd(value_dots[query][dimension], dots[query]);
    }
}

void main() {
    task = Tasks(args.tasks).at[BLOCK_INDEX.x];
    if (BLOCK_INDEX.z * QUERIES >= task_queries()) return;
    uint query = THREAD / TEAM, size = args.cache.head_size;
    bool is_live = BLOCK_INDEX.z * QUERIES + query < task_queries(), has_result = false;
    uint result = (member_of(query).partial - args.fold.first_partial) * args.cache.query_heads + head_of(query);
    OutFloats outputs = OutFloats(row_at(args.fold.outputs, result, size));
    vec2 folded = vec2(0.0);

    if (THREAD < QUERIES) largest_scores[THREAD] = 0;
    barrier();  // The largest scores are cleared.
    for (uint start = task.first_key / SEGMENT * SEGMENT; start < task.end_key; start += SEGMENT) {
        weigh_keys(start);
        barrier();  // The terms are written.
        vec2 softmax;
        float scale = round_weights(query, softmax);
        barrier();  // The weights are rounded.
        if (THREAD < QUERIES) largest_scores[THREAD] = 0;
        add_values(start);
        barrier();  // The values are added.

        if (is_live && sees(query, start, start + SEGMENT)) {
            vec2 factors = vec2(0.0);
            if (has_result) factors = fold_softmax(folded, softmax);
            if (!has_result) folded = softmax;
            for (uint i = THREAD % TEAM; i < size; i += TEAM) {
                float own = float(value_dots[query][i]) * scale;
                outputs.at[i] = has_result ? fold_output(outputs.at[i], own, factors) : own;
            }
            has_result = true;
        }
    }
    if (is_live && THREAD % TEAM < 2)
        OutFloats(row_at(args.fold.softmaxes, result, 2)).at[THREAD % TEAM] = folded[THREAD % TEAM];
}
