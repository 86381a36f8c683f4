// Paged attention over the tasks of src/backend/attention_plan.rs.
//
// The grid is (tasks, kv heads, tiles of queries), where a query is one head of one of the task's rows. A block walks
// its task's segments, and each segment takes the same steps whatever shares the block:
//   1. Warp w scores page w, with queries rounded to f16, over ascending dimensions.
//   2. The warps agree on each query's largest score, and leave f16 weights in shared memory.
//   3. Each warp takes slices of 8 dimensions, and sums weights times values over ascending pages.
//   4. The segment is folded into the running result.
// Loads run ahead of the steps: a segment's first keys are fetched during step 3 of the one before, its first values
// during step 2, and each later piece as soon as its registers are free.
// The last block to finish a row's segments for a kv head can then fold them, in place of `fold_partials`.
#include "cache.cuh"
#include "input.cuh"

constexpr u32 SEGMENT_PAGES = 8, SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS;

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
    const float *sinks;       // Null, or one more score for each head.
    float *attended;          // [row][padded(heads * head_size)]
    PackedInput next;         // If it has data, the result is also packed into it.
    u32 heads, head_size;
    // Of the wave that this launch runs. `partials` starts with the first partial.
    u32 first_row, first_partial;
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

    // The factor of the side with the larger maximum is exp(0), which is exactly 1.
    DEVICE void include(float2 &running, float2 segment) {
        float factor = exponential(-fabsf(running.x - segment.x));
        bool is_raised = segment.x > running.x;
        older = is_raised ? factor : 1.0f;
        newer = is_raised ? 1.0f : factor;
        running = {fmaxf(running.x, segment.x), apply(running.y, segment.y)};
    }

    DEVICE float apply(float running, float segment) const { return fmaf(segment, newer, running * older); }
};

template <u32 COUNT> struct alignas(4 * COUNT) Columns {
    float values[COUNT];
};

// Folds neighbouring columns of one head over a row's partials, oldest first, in one walk.
template <u32 COUNT> DEVICE Columns<COUNT> fold_columns(const FoldArgs &args, u32 row, u32 column) {
    // Loads go out in batches, to pay for their latency once.
    constexpr u32 BATCH = 2 * COUNT;
    u32 columns = args.heads * args.head_size, end = args.row_partials[row + 1] - args.first_partial;
    const float2 *weights = args.partials.weights + column / args.head_size;
    float2 running = {minus_infinity(), 0.0f};
    Columns<COUNT> output = {};
#pragma unroll 1
    for (u32 first = args.row_partials[row] - args.first_partial; first < end; first += BATCH) {
        float2 segments[BATCH];
        Columns<COUNT> outputs[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            u64 partial = min(first + i, end - 1);
            segments[i] = weights[partial * args.heads];
            outputs[i] = load<Columns<COUNT>>(args.partials.outputs + column + partial * columns);
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i >= end) continue;
            Fold fold;
            fold.include(running, segments[i]);
#pragma unroll
            for (u32 j = 0; j < COUNT; j++) output.values[j] = fold.apply(output.values[j], outputs[i].values[j]);
        }
    }
    if (args.sinks) running.y += exponential(args.sinks[column / args.head_size] - running.x);
#pragma unroll
    for (u32 j = 0; j < COUNT; j++) output.values[j] /= running.y;
    return output;
}

// Folds, gates and stores a quad of a row. The whole warp must call it, as for `pack_quad`.
DEVICE void fold_quad(const FoldArgs &args, u32 row, u32 quad, bool live) {
    u32 columns = args.heads * args.head_size;
    float4 result = {};
    if (live && quad * 4 < columns && args.head_size % 4 == 0) {
        Columns<4> four = fold_columns<4>(args, row, quad * 4);
        result = {four.values[0], four.values[1], four.values[2], four.values[3]};
    } else if (live) {
        // Head sizes are even, so a pair of columns never straddles two heads.
#pragma unroll 1
        for (u32 column = quad * 4; column < min(quad * 4 + 4, columns); column += 2) {
            Columns<2> two = fold_columns<2>(args, row, column);
            result = column % 4 ? float4{result.x, result.y, two.values[0], two.values[1]}
                                : float4{two.values[0], two.values[1], 0.0f, 0.0f};
        }
    }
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

// A mask for eight f16 values from position `first`. It clears those that the task may not read, which can be NaN.
DEVICE uint4 stored_mask(u32 first, const Task &task) {
    auto stored = [&](u32 i) { return first + i >= task.first_key && first + i < task.end_key; };
    auto mask = [&](u32 i) { return (stored(i) ? 0xffffu : 0) | (stored(i + 1) ? 0xffff0000u : 0); };
    return {mask(0), mask(2), mask(4), mask(6)};
}

// TILES tiles of 16 queries, for heads of up to DIMENSIONS dimensions.
template <class Cache, u32 TILES, u32 DIMENSIONS> struct Attention {
    using Eight = typename Cache::Eight;
    static constexpr u32 QUERIES = 16 * TILES, SLICES = DIMENSIONS / 8 / SEGMENT_PAGES;
    // A lane works on the queries g, g + 8, ...
    static constexpr u32 OWN = 2 * TILES;

    struct Shared {
        uint4 queries[DIMENSIONS / BLOCK][QUERIES][4];
        uint4 weights[SEGMENT_PAGES][QUERIES][4];
        float largest_scores[SEGMENT_PAGES][QUERIES], largest_scales[SEGMENT_PAGES][QUERIES],
            sums[SEGMENT_PAGES][QUERIES];
        uint4 stored_masks[SEGMENT_PAGES][4];
        uint2 visible[QUERIES];              // The first key, and the one after the last.
        const u8 *values[2][SEGMENT_PAGES];  // For even and odd segments. Null for a page outside the task.
        bool is_last[QUERIES];               // By member.
    };

    const AttendArgs &args;
    Shared &shared;
    const Task &task;
    float2 running[OWN];
    float outputs[SLICES][TILES][4];
    // This warp's page of the segment that is scored next, or null, and its first 32 dimensions.
    const u8 *keys;
    Eight first_keys[4];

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

    DEVICE void fetch_keys(u32 chunk, Eight (&stored)[4]) const {
        const u8 *start = keys + chunk * BLOCK * PAGE_TOKENS * sizeof(Eight) / 8;
#pragma unroll
        for (u32 pair = 0; pair < 4; pair++) {
            u32 key = lane_g() / 2 * 8 + pair * 2 + lane_g() % 2;
            stored[pair] = Cache::fetch(start, key_element(key, lane_t() * 8));
        }
    }

    DEVICE void start_keys(u32 segment) {
        u32 page = segment * SEGMENT_PAGES + warp_index(), first = task.first_key / PAGE_TOKENS;
        bool is_read = page >= first && page * PAGE_TOKENS < task.end_key;
        keys = is_read ? args.cache.keys(task.first_page + page - first, blockIdx.y) : nullptr;
#pragma unroll
        for (u32 pair = 0; pair < 4; pair++) first_keys[pair] = {};
        if (!is_read) return;
        fetch_keys(0, first_keys);
        Ahead{keys, args.cache.half_bytes}.prefetch_start();
    }

    // Leaves `stored` alone if there is no such page or slice.
    DEVICE void fetch_values(u32 segment, u32 page, u32 slice, Eight &stored) const {
        const u8 *values = shared.values[segment % 2][page];
        if (values && slice < SLICES && slice_start(slice) < args.cache.head_size)
            stored = Cache::fetch(values, value_element(lane_t() * 8, slice_start(slice) + lane_g()));
    }

    // Gives lane t the scores of keys 8t..8t+7, as [key / 2][tile][half of the tile * 2 + key % 2].
    DEVICE void score_page(float (&scores)[4][TILES][4]) {
        u32 chunks = divide_up(args.cache.head_size, BLOCK);
        auto score_chunk = [&](u32 chunk, Eight(&stored)[4]) {
#pragma unroll
            for (u32 pair = 0; pair < 4; pair++)
                multiply_32(scores[pair], shared.queries[chunk], Cache::to_halves(stored[pair]));
            if (chunk + 2 < chunks) fetch_keys(chunk + 2, stored);
        };
        Eight second_keys[4] = {};
        if (chunks > 1) fetch_keys(1, second_keys);
#pragma unroll 1
        for (u32 chunk = 0; chunk < chunks; chunk += 2) {
            score_chunk(chunk, first_keys);
            if (chunk + 1 < chunks) score_chunk(chunk + 1, second_keys);
        }
    }

    // Steps 1 and 2. The weights of 8-bit values carry their scales over the largest, `unit`, to stay in f16's range.
    DEVICE void weigh_segment(u32 segment, float (&largest)[OWN], float (&unit)[OWN], Eight (&stored)[SEGMENT_PAGES]) {
        u32 first_key = (segment * SEGMENT_PAGES + warp_index()) * PAGE_TOKENS + lane_t() * 8;
        const u8 *values = keys ? keys + args.cache.half_bytes : nullptr;
        if (lane_index() == 0) shared.values[segment % 2][warp_index()] = values;
        float scores[4][TILES][4] = {}, value_scales[8] = {};
        auto score = [&](u32 own, u32 key) -> float & { return scores[key / 2][own / 2][own % 2 * 2 + key % 2]; };
        if (keys) {
            Ahead{values, args.cache.half_bytes}.prefetch_piece(0);
            score_page(scores);
            Ahead{values, args.cache.half_bytes}.prefetch_piece(1);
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

#pragma unroll
        for (u32 page = 0; page < SEGMENT_PAGES; page++) fetch_values(segment, page, 0, stored[page]);
        if (!Cache::SCALED && lane_g() == 0) shared.stored_masks[warp_index()][lane_t()] = stored_mask(first_key, task);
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

    // Step 3 for one slice, whose values are in `stored`. The next slice's take their place.
    DEVICE void sum_values(u32 segment, u32 slice, Eight (&stored)[SEGMENT_PAGES], float (&sums)[TILES][4]) const {
#pragma unroll
        for (u32 page = 0; page < SEGMENT_PAGES; page++) {
            if (!shared.values[segment % 2][page]) continue;
            uint4 values = Cache::to_halves(stored[page]);
            if (!Cache::SCALED) {
                uint4 mask = shared.stored_masks[page][lane_t()];
                values = {values.x & mask.x, values.y & mask.y, values.z & mask.z, values.w & mask.w};
            }
            fetch_values(segment, page, slice + 1, stored[page]);
            multiply_32(sums, shared.weights[page], values);
        }
    }

    DEVICE void fold_segment(u32 segment) {
        float largest[OWN], unit[OWN];
        Eight stored[SEGMENT_PAGES] = {};
        weigh_segment(segment, largest, unit, stored);
        Fold folds[OWN];
#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            if (!sees(own, segment * SEGMENT_TOKENS, SEGMENT_TOKENS)) continue;
            folds[own].include(running[own], {largest[own], across_pages(shared.sums, own, Add())});
        }
        // Turing's smaller mma leave no registers for the keys beside the values.
        if (!is_turing()) start_keys(segment + 1);
#pragma unroll
        for (u32 slice = 0; slice < SLICES; slice++) {
            if (slice_start(slice) >= args.cache.head_size) continue;
            float sums[TILES][4] = {};
            sum_values(segment, slice, stored, sums);
#pragma unroll
            for (u32 i = 0; i < TILES * 4; i++) {
                float &output = outputs[slice][i / 4][i % 4];
                output = folds[i / 2].apply(output, sums[i / 4][i % 4] * unit[i / 2]);
            }
        }
        if (is_turing()) start_keys(segment + 1);
    }

    DEVICE void store_partials() const {
#pragma unroll
        for (u32 own = 0; own < OWN; own++) {
            if (!exists(own_query(own))) continue;
            u64 partial = member(own_query(own)).partial - args.fold.first_partial;
            u64 index = partial * args.cache.query_heads + head(own_query(own));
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
        if (args.fold.next.form != FORM_INT8_GROUP) return;
        __syncthreads();  // The folded rows are stored.
        u32 groups = quads / GROUP_QUADS;
#pragma unroll 1
        for (u32 own = warp_index(); own < task.members * groups; own += blockDim.x / WARP) {
            if (shared.is_last[own / groups])
                pack_group(args.fold.next, args.fold.attended, row_of(own / groups),
                           blockIdx.y * groups + own % groups);
        }
    }

    static DEVICE void run(const AttendArgs &args) {
        Attention block = {args, block_shared<Shared>(), args.tasks[blockIdx.x], {}, {}, nullptr, {}};
        let_next_kernel_start();
        if (!block.exists(0)) return;
        block.start_keys(block.task.first_key / SEGMENT_TOKENS);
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

// Each is named for its queries and its largest head.
#define ATTEND_KERNEL(Cache, name, queries, dimensions, resident)                                                      \
    KERNEL(attend_##queries##x##dimensions##_##name, AttendArgs, SEGMENT_PAGES *WARP, resident) {                      \
        Attention<Cache, queries / 16, dimensions>::run(args);                                                         \
    }
#define ATTEND_KERNELS(Cache, name)                                                                                    \
    ATTEND_KERNEL(Cache, name, 16, 256, 2)                                                                             \
    ATTEND_KERNEL(Cache, name, 16, 512, 2)                                                                             \
    ATTEND_KERNEL(Cache, name, 32, 128, 2)                                                                             \
    ATTEND_KERNEL(Cache, name, 32, 256, 1)
ATTEND_KERNELS(CacheF16, f16)
ATTEND_KERNELS(CacheQ8, q8)

constexpr u32 FOLD_THREADS = 128;

// The grid is (rows, quads / 128).
KERNEL(fold_partials, FoldArgs, FOLD_THREADS, 1) {
    u32 row = args.first_row + blockIdx.x, quad = blockIdx.y * FOLD_THREADS + threadIdx.x;
    bool live = quad * 4 < padded(args.heads * args.head_size);
    fold_quad(args, row, quad, live);
    pack_own_groups(args.next, args.attended, row, quad, live);
}
