// Paged attention over the tasks of src/backend/attention_plan.rs.
//
// The grid is (tasks, kv heads, tiles of queries), where a query is one head of one of the task's rows. A block walks
// its task's segments, and each segment takes the same steps whatever shares the block:
//   1. Warp w scores page w, with queries rounded to f16, over ascending dimensions.
//   2. The warps agree on each query's largest score, and leave f16 weights in shared memory.
//   3. Each warp takes slices of 8 dimensions, and sums weights times values over ascending pages.
//   4. The segment is folded into the running result.
// The last block to finish a row's segments for a kv head can then fold them, in place of `fold_partials`.
#include "cache.cuh"
#include "input.cuh"

constexpr u32 SEGMENT_PAGES = 8, SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS;
constexpr u32 LARGEST_HEAD = 512;

struct Member {
    u32 row, first_key, position, partial;
};

struct Task {
    u32 first_member, members, first_key, end_key, first_page;
};

struct Partials {
    float2 *weights;  // [partial][query head] (max, sum)
    float *outputs;   // [partial][query head][head_size]
};

struct FoldArgs {
    Partials partials;
    const u32 *row_partials;  // Row r owns the partials from entry r up to entry r + 1.
    const float *gate;        // Null, or rows like `attended`, whose sigmoid multiplies it.
    float *attended;          // [row][padded(heads * head_size)]
    PackedInput next;         // If it has data, the result is also packed into it.
    u32 heads, head_size;
};

struct AttendArgs {
    LayerCache cache;
    const float *queries;  // [row][padded(query heads * head_size)]
    const Task *tasks;
    const Member *members;
    FoldArgs fold;
    // [row][kv head]. Null unless each task's queries fit one block, and a kv head's queries are whole blocks of
    // columns.
    u32 *counters;
};

// The factors that fold a newer (max, sum, output) into an older one.
struct Fold {
    float older = 1.0f, newer = 0.0f;

    DEVICE void include(float2 &running, float2 segment) {
        float largest = fmaxf(running.x, segment.x);
        older = exponential(running.x - largest);
        newer = exponential(segment.x - largest);
        running = {largest, apply(running.y, segment.y)};
    }

    DEVICE float apply(float running, float segment) const { return fmaf(segment, newer, running * older); }
};

// Folds a row's partials, oldest first. The whole warp must call it, as for `pack_quad`.
DEVICE void fold_quad(const FoldArgs &args, u32 row, u32 quad, bool live) {
    u32 columns = args.heads * args.head_size;
    // Head sizes are even, so a pair of columns never straddles two heads.
    auto fold_pair = [&](u32 column) {
        float2 running = {minus_infinity(), 0.0f}, output = {};
        if (!live || column >= columns) return output;
#pragma unroll 4
        for (u32 partial = args.row_partials[row]; partial < args.row_partials[row + 1]; partial++) {
            float2 newer = load<float2>(args.partials.outputs + u64(partial) * columns + column);
            Fold fold;
            fold.include(running, args.partials.weights[u64(partial) * args.heads + column / args.head_size]);
            output = {fold.apply(output.x, newer.x), fold.apply(output.y, newer.y)};
        }
        return float2{output.x / running.y, output.y / running.y};
    };
    float2 low = fold_pair(quad * 4), high = fold_pair(quad * 4 + 2);
    float4 result = {low.x, low.y, high.x, high.y};
    u64 at = u64(row) * padded(columns) + quad * 4;
    if (live && args.gate) {
        float4 gate = load<float4>(args.gate + at);
        result = multiply(result, float4{sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)});
    }
    if (live) store(args.attended + at, result);
    if (args.next.data) pack_quad(args.next, row, quad, result, live);
}

// c += a * b over 32 elements, of which lane t holds 8t..8t+7 in both operands. `a` is [query][t].
template <u32 TILES> DEVICE void multiply_32(float (&c)[TILES][4], const uint4 (*a)[4], uint4 b) {
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) {
        uint4 upper = a[tile * 16 + lane_g()][lane_t()], lower = a[tile * 16 + 8 + lane_g()][lane_t()];
        mma_f16(c[tile], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
        mma_f16(c[tile], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
    }
}

// Zeroes those of eight values, from position `first`, that the task may not read: they can be NaN.
DEVICE uint4 keep_stored(uint4 values, u32 first, const Task &task) {
    auto stored = [&](u32 i) { return first + i >= task.first_key && first + i < task.end_key; };
    auto mask = [&](u32 i) { return (stored(i) ? 0xffffu : 0) | (stored(i + 1) ? 0xffff0000u : 0); };
    return {values.x & mask(0), values.y & mask(2), values.z & mask(4), values.w & mask(6)};
}

// TILES tiles of 16 queries, for heads of up to LARGEST_HEAD / TILES dimensions.
template <class Cache, u32 TILES> struct Attention {
    static constexpr u32 QUERIES = 16 * TILES, DIMENSIONS = LARGEST_HEAD / TILES,
                         SLICES = DIMENSIONS / 8 / SEGMENT_PAGES;
    // A lane works on the queries g, g + 8, ...
    static constexpr u32 OWN = 2 * TILES;

    struct Shared {
        uint4 queries[DIMENSIONS / BLOCK][QUERIES][4];
        uint4 weights[SEGMENT_PAGES][QUERIES][4];
        float largest_scores[SEGMENT_PAGES][QUERIES], largest_scales[SEGMENT_PAGES][QUERIES],
            sums[SEGMENT_PAGES][QUERIES];
        uint2 visible[QUERIES];           // The first key, and the one after the last.
        const u8 *values[SEGMENT_PAGES];  // Null for a page outside the task.
        bool is_last[QUERIES];            // By member.
    };

    const AttendArgs &args;
    Shared &shared;
    Task task;
    float2 running[OWN];
    float outputs[SLICES][TILES][4];

    DEVICE u32 per_kv() const { return args.cache.query_heads / args.cache.kv_heads; }
    DEVICE u32 in_task(u32 query) const { return blockIdx.z * QUERIES + query; }
    DEVICE bool exists(u32 query) const { return in_task(query) < task.members * per_kv(); }
    DEVICE const Member &member(u32 query) const { return args.members[task.first_member + in_task(query) / per_kv()]; }
    DEVICE u32 head(u32 query) const { return blockIdx.y * per_kv() + in_task(query) % per_kv(); }
    static DEVICE u32 own_query(u32 own) { return own * 8 + lane_g(); }
    static DEVICE u32 slice_start(u32 slice) { return (slice * SEGMENT_PAGES + warp_index()) * 8; }

    DEVICE bool sees(u32 own, u32 first_key, u32 keys) const {
        uint2 visible = shared.visible[own_query(own)];
        return first_key + keys > visible.x && first_key < visible.y;
    }

    template <class Combine>
    static DEVICE float across_pages(const float (*values)[QUERIES], u32 own, Combine combine) {
        float result = values[0][own_query(own)];
#pragma unroll
        for (u32 page = 1; page < SEGMENT_PAGES; page++) result = combine(result, values[page][own_query(own)]);
        return result;
    }

    DEVICE void load_queries() {
        u32 size = args.cache.head_size;
        for (u32 query = warp_index(); query < QUERIES; query += SEGMENT_PAGES) {
            Member row = exists(query) ? member(query) : Member{};
            const float *from =
                args.queries + u64(row.row) * padded(args.cache.query_heads * size) + head(query) * size;
            for (u32 i = lane_index() * 2; i < padded(size); i += WARP * 2) {
                float2 pair = exists(query) && i < size ? load<float2>(from + i) : float2{};
                u8 *to = reinterpret_cast<u8 *>(shared.queries[i / BLOCK][query]);
                store(to + i % BLOCK * 2, f16_pair(clamp_to_f16(pair.x), clamp_to_f16(pair.y)));
            }
            if (lane_index() == 0) shared.visible[query] = {row.first_key, exists(query) ? row.position + 1 : 0};
        }
    }

    // Gives lane t the scores of keys 8t..8t+7, as [key / 2][tile][half of the tile * 2 + key % 2].
    DEVICE void score_page(const u8 *keys, float (&scores)[4][TILES][4]) const {
#pragma unroll(2 / TILES)
        for (u32 chunk = 0; chunk < divide_up(args.cache.head_size, BLOCK); chunk++) {
            typename Cache::Eight stored[4];
#pragma unroll
            for (u32 pair = 0; pair < 4; pair++) {
                u32 key = lane_g() / 2 * 8 + pair * 2 + lane_g() % 2;
                stored[pair] = Cache::fetch(keys, key_element(key, chunk * BLOCK + lane_t() * 8));
            }
#pragma unroll
            for (u32 pair = 0; pair < 4; pair++)
                multiply_32(scores[pair], shared.queries[chunk], Cache::to_halves(stored[pair]));
        }
    }

    // Steps 1 and 2. The weights of 8-bit values carry their scales over the largest, `unit`, to stay in f16's range.
    DEVICE void weigh_segment(u32 segment, float (&largest)[OWN], float (&unit)[OWN]) {
        u32 page = segment * SEGMENT_PAGES + warp_index(), first_key = page * PAGE_TOKENS + lane_t() * 8;
        const u8 *values = nullptr;
        float scores[4][TILES][4] = {}, value_scales[8] = {};
        auto score = [&](u32 own, u32 key) -> float & { return scores[key / 2][own / 2][own % 2 * 2 + key % 2]; };
        if (page >= task.first_key / PAGE_TOKENS && page * PAGE_TOKENS < task.end_key) {
            const u8 *keys = args.cache.keys(task.first_page + page - task.first_key / PAGE_TOKENS, blockIdx.y);
            values = keys + args.cache.half_bytes;
            prefetch_range(values, args.cache.half_bytes);
            score_page(keys, scores);
            if constexpr (Cache::SCALED) {
#pragma unroll
                for (u32 key = 0; key < 8; key++) {
                    u32 offset = args.cache.scales_offset() + (lane_t() * 8 + key) * 4;
                    float key_scale = load_constant<float>(keys + offset);
                    value_scales[key] = load_constant<float>(values + offset);
#pragma unroll
                    for (u32 own = 0; own < OWN; own++) score(own, key) *= key_scale;
                }
            }
        }

#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            float top_score = minus_infinity(), top_scale = 1e-30f;
#pragma unroll
            for (u32 key = 0; key < 8; key++) {
                if (!sees(own, first_key + key, 1)) continue;
                top_score = fmaxf(top_score, score(own, key));
                top_scale = fmaxf(top_scale, value_scales[key]);
            }
            top_score = reduce_lanes<4>(top_score, Larger());
            if (Cache::SCALED) top_scale = reduce_lanes<4>(top_scale, Larger());
            if (lane_t() == 0) {
                shared.largest_scores[warp_index()][own_query(own)] = top_score;
                if (Cache::SCALED) shared.largest_scales[warp_index()][own_query(own)] = top_scale;
            }
        }
        __syncthreads();  // The maxima are written, and the last segment's weights are used up.

        if (lane_index() == 0) shared.values[warp_index()] = values;
#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            largest[own] = across_pages(shared.largest_scores, own, Larger());
            unit[own] = Cache::SCALED ? across_pages(shared.largest_scales, own, Larger()) : 1.0f;
            float weights[8], sum = 0.0f, inverse_unit = 1.0f / unit[own];
#pragma unroll
            for (u32 key = 0; key < 8; key++) {
                bool seen = sees(own, first_key + key, 1);
                weights[key] = seen ? exponential(score(own, key) - largest[own]) : 0.0f;
                sum += weights[key];
                if (Cache::SCALED && seen) weights[key] *= value_scales[key] * inverse_unit;
            }
            shared.weights[warp_index()][own_query(own)][lane_t()] = {
                f16_pair(weights[0], weights[1]), f16_pair(weights[2], weights[3]), f16_pair(weights[4], weights[5]),
                f16_pair(weights[6], weights[7])};
            sum = reduce_lanes<4>(sum, Add());
            if (lane_t() == 0) shared.sums[warp_index()][own_query(own)] = sum;
        }
        __syncthreads();  // The weights are written.
    }

    // Step 3, for the 8 dimensions from `first`.
    DEVICE void sum_values(u32 segment, u32 first, float (&sums)[TILES][4]) const {
        typename Cache::Eight stored[SEGMENT_PAGES] = {};
#pragma unroll
        for (u32 page = 0; page < SEGMENT_PAGES; page++) {
            if (shared.values[page])
                stored[page] = Cache::fetch(shared.values[page], value_element(lane_t() * 8, first + lane_g()));
        }
#pragma unroll
        for (u32 page = 0; page < SEGMENT_PAGES; page++) {
            if (!shared.values[page]) continue;
            uint4 values = Cache::to_halves(stored[page]);
            u32 start = segment * SEGMENT_TOKENS + page * PAGE_TOKENS;
            bool partly_stored = start < task.first_key || start + PAGE_TOKENS > task.end_key;
            if (!Cache::SCALED && partly_stored) values = keep_stored(values, start + lane_t() * 8, task);
            multiply_32(sums, shared.weights[page], values);
        }
    }

    DEVICE void fold_segment(u32 segment) {
        float largest[OWN], unit[OWN];
        weigh_segment(segment, largest, unit);
        Fold folds[OWN];
#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            if (!sees(own, segment * SEGMENT_TOKENS, SEGMENT_TOKENS)) continue;
            folds[own].include(running[own], {largest[own], across_pages(shared.sums, own, Add())});
        }
#pragma unroll
        for (u32 slice = 0; slice < SLICES; slice++) {
            if (slice_start(slice) >= args.cache.head_size) continue;
            float sums[TILES][4] = {};
            sum_values(segment, slice_start(slice), sums);
#pragma unroll
            for (u32 i = 0; i < TILES * 4; i++) {
                float &output = outputs[slice][i / 4][i % 4];
                output = folds[i / 2].apply(output, sums[i / 4][i % 4] * unit[i / 2]);
            }
        }
    }

    DEVICE void store_partials() const {
#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            if (!exists(own_query(own))) continue;
            u64 index = u64(member(own_query(own)).partial) * args.cache.query_heads + head(own_query(own));
            if (warp_index() == 0 && lane_t() == 0) args.fold.partials.weights[index] = running[own];
#pragma unroll
            for (u32 slice = 0; slice < SLICES; slice++) {
                u32 dimension = slice_start(slice) + lane_t() * 2;
                float2 pair = {outputs[slice][own / 2][own % 2 * 2], outputs[slice][own / 2][own % 2 * 2 + 1]};
                if (dimension < args.cache.head_size)
                    store(args.fold.partials.outputs + index * args.cache.head_size + dimension, pair);
            }
        }
    }

    DEVICE void fold_finished_rows() const {
        auto row_of = [&](u32 index) { return args.members[task.first_member + index].row; };
        publish_writes();
        if (threadIdx.x < task.members) {
            u32 row = row_of(threadIdx.x), partials = args.fold.row_partials[row + 1] - args.fold.row_partials[row];
            shared.is_last[threadIdx.x] =
                arrives_last(args.counters + row * args.cache.kv_heads + blockIdx.y, partials);
        }
        __syncthreads();  // It is known which rows are finished.
        u32 quads = per_kv() * args.cache.head_size / 4;
#pragma unroll 1
        for (u32 first = warp_index() * WARP; first < task.members * quads; first += blockDim.x) {
            u32 own = first + lane_index(), index = min(own / quads, task.members - 1);
            fold_quad(args.fold, row_of(index), blockIdx.y * quads + own % quads,
                      own / quads == index && shared.is_last[index]);
        }
    }

    static DEVICE void run(const AttendArgs &args) {
        Attention block = {args, block_shared<Shared>(), args.tasks[blockIdx.x], {}, {}};
        if (!block.exists(0)) return;
        block.load_queries();
#pragma unroll
        for (u32 own = 0; own < OWN; own++) block.running[own] = {minus_infinity(), 0.0f};
        __syncthreads();  // The queries are loaded.
#pragma unroll 1
        for (u32 segment = block.task.first_key / SEGMENT_TOKENS; segment * SEGMENT_TOKENS < block.task.end_key;
             segment++) {
            block.fold_segment(segment);
        }
        block.store_partials();
        if (args.counters) block.fold_finished_rows();
    }
};

KERNEL(attend_16_f16, AttendArgs, SEGMENT_PAGES *WARP, 2) { Attention<CacheF16, 1>::run(args); }
KERNEL(attend_32_f16, AttendArgs, SEGMENT_PAGES *WARP, 1) { Attention<CacheF16, 2>::run(args); }
KERNEL(attend_16_q8, AttendArgs, SEGMENT_PAGES *WARP, 2) { Attention<CacheQ8, 1>::run(args); }
KERNEL(attend_32_q8, AttendArgs, SEGMENT_PAGES *WARP, 1) { Attention<CacheQ8, 2>::run(args); }

constexpr u32 FOLD_THREADS = 128;

// The grid is (rows, quads / 128).
KERNEL(fold_partials, FoldArgs, FOLD_THREADS, 1) {
    u32 quad = blockIdx.y * FOLD_THREADS + threadIdx.x;
    fold_quad(args, blockIdx.x, quad, quad * 4 < padded(args.heads * args.head_size));
}
