// Matrix products in the narrow, small and medium tiles of product.cuh. A block takes one strip, and in each round its
// warps take a group each. A block picks its own decoder, so matrices of most quantized types share a launch.
#include "product.cuh"

constexpr u32 SPLIT_WARPS = 8;

// For a block that may be the last of several.
struct AfterSums {
    float factors[TILE];
    bool is_last;
};

template <u32 TILE_COUNT> struct SplitShared {
    static constexpr u32 TILES = TILE_COUNT, QUADS = TILES * TILE * BLOCK_QUADS;
    static constexpr bool IS_STAGED = false;
    union {
        float4 parts[SPLIT_WARPS][QUADS];
        AfterSums after;
    };
    float4 totals[2][QUADS];  // The second is for the up projection.
};

// The staged variant of the narrow tile copies each warp's next run of blocks here while it sums the present one.
struct StagedShared : SplitShared<1> {
    static constexpr bool IS_STAGED = true;
    // A group's header and a run's codes. Q4_K's are the largest.
    static constexpr u32 STAGE_BYTES = 20 * STRIP + 4096;
    uint4 stages[SPLIT_WARPS][STAGE_BYTES / 16];
};
// The driver adds 1 KB of its own, which a graphics context may count.
static_assert(sizeof(StagedShared) + 1024 <= SHARED_LIMIT);

DEVICE u32 all_groups(const ProductArgs &args) { return divide_up(args.input.blocks, GROUP_BLOCKS); }
DEVICE u32 slice_start(const ProductArgs &args) { return blockIdx.z * args.slice_groups; }
DEVICE u32 slice_end(const ProductArgs &args) { return min(slice_start(args) + args.slice_groups, all_groups(args)); }

// Sums a group's blocks from `within` in runs of DEPTH, and returns the first that it left.
template <class Decoder, u32 DEPTH, u32 TILES>
DEVICE u32 sum_runs(Strip<Decoder> strip, u32 group, u32 within, Records<Decoder::FORM> input, Sums (&sums)[TILES]) {
#pragma unroll 1
    for (; within + DEPTH <= strip.group_blocks(group); within += DEPTH) {
        typename Decoder::Weights weights[DEPTH];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++) weights[i] = strip.decoder.fetch(strip.block(group, within + i));
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            strip.decoder.accumulate(weights[i], input.after(group * GROUP_BLOCKS + within + i), sums);
    }
    return within;
}

// Sums a group with loads straight into registers, and asks the L2 cache for the `next`.
template <class Decoder, u32 TILES>
DEVICE void sum_group(Strip<Decoder> strip, u32 group, Ahead next, bool prefetches_early, Records<Decoder::FORM> input,
                      Sums (&sums)[TILES]) {
    constexpr u32 DEPTH = TILES == 4 ? Decoder::STAGE * 2 : (Decoder::DEPTH + TILES - 1) / TILES;
    if (prefetches_early) next.prefetch_start();
    u32 rest = sum_runs<Decoder, DEPTH>(strip, group, 0, input, sums);
    if (DEPTH > 1) sum_runs<Decoder, 1>(strip, group, rest, input, sums);
    if (!prefetches_early) next.prefetch_start();
}

// Starts to copy a whole group's header, and the codes of its run from block `within`.
template <class Decoder> DEVICE void start_run(Decoder decoder, const u8 *group, u32 within, uint4 *stage) {
    u32 header_words = decoder.header_bytes(GROUP_BLOCKS) * STRIP / 16, block_words = decoder.code_bytes() * STRIP / 16;
    const uint4 *from = reinterpret_cast<const uint4 *>(group) + lane_index();
    uint4 *to = stage + lane_index();
#pragma unroll
    for (u32 word = 0; word < header_words; word += WARP) {
        if (word + lane_index() < header_words) start_copy(to + word, from + word);
    }
#pragma unroll
    for (u32 word = 0; word < Decoder::DEPTH * block_words; word += WARP)
        start_copy(to + header_words + word, from + header_words + within * block_words + word);
}

// Sums a whole group whose first run is on its way to `stage`, and starts the first run of the `next()`.
template <class Decoder, class Next>
DEVICE void sum_staged_group(Strip<Decoder> strip, u32 group, Next next, uint4 *stage, Records<Decoder::FORM> input,
                             Sums (&sums)[1]) {
    constexpr u32 DEPTH = Decoder::DEPTH;
    const Decoder &decoder = strip.decoder;
    const u8 *header = reinterpret_cast<const u8 *>(stage);
    const u8 *codes = header + decoder.header_bytes(GROUP_BLOCKS) * STRIP;
#pragma unroll
    for (u32 within = 0; within < GROUP_BLOCKS; within += DEPTH) {
        finish_copies();
        __syncwarp();  // The run has arrived.
        typename Decoder::Weights weights[DEPTH];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            weights[i] = decoder.fetch(CopiedBlock{header, codes + i * decoder.code_bytes() * STRIP, within + i});
        __syncwarp();  // The run is in registers.
        bool ends_group = within + DEPTH == GROUP_BLOCKS;
        Ahead coming = ends_group ? next() : strip.ahead(group);
        if (coming.bytes) start_run(decoder, coming.start, ends_group ? 0 : within + DEPTH, stage);
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            decoder.accumulate(weights[i], input.after(group * GROUP_BLOCKS + within + i), sums);
    }
}

// Where this thread's quad of a group's part waits for the strip's last block.
DEVICE float4 *sliced_part(const ProductArgs &args, u32 group) {
    return args.slices.parts + (blockIdx.y * all_groups(args) + group) * args.tokens * BLOCK_QUADS + threadIdx.x;
}

// Adds the parts of the round that began with group `first` to the totals, or leaves them for the strip's last block.
template <class Shared> DEVICE void collect_round(const ProductArgs &args, u32 turn, u32 first, Shared &shared) {
    u32 warps = min(slice_end(args) - first, SPLIT_WARPS);
    __syncthreads();  // The parts are written.
    if (Shared::TILES == 1 && args.slices.parts) {
        if (threadIdx.x < args.tokens * BLOCK_QUADS) {
#pragma unroll 1
            for (u32 warp = 0; warp < warps; warp++) *sliced_part(args, first + warp) = shared.parts[warp][threadIdx.x];
        }
    } else if (threadIdx.x < Shared::QUADS) {
        float4 total = first ? shared.totals[turn][threadIdx.x] : float4{};
#pragma unroll 4
        for (u32 warp = 0; warp < warps; warp++) total = add(total, shared.parts[warp][threadIdx.x]);
        shared.totals[turn][threadIdx.x] = total;
    }
    __syncthreads();  // The parts are read.
}

DEVICE float4 add_sliced_parts(const ProductArgs &args) {
    constexpr u32 BATCH = 16;
    float4 total = {};
    u32 groups = threadIdx.x < args.tokens * BLOCK_QUADS ? all_groups(args) : 0;
#pragma unroll 1
    for (u32 first = 0; first < groups; first += BATCH) {
        float4 parts[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) parts[i] = *sliced_part(args, min(first + i, groups - 1));
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i < groups) total = add(total, parts[i]);
        }
    }
    return total;
}

// Sums this block's slice of one matrix's strip. The second of a pair has turn 1.
template <class Decoder, class Shared>
DEVICE void sum_slice(const ProductArgs &args, Assignment assignment, u32 turn, Shared &shared) {
    constexpr u32 TILES = Shared::TILES, FORM = Decoder::FORM;
    u32 index = assignment.first_part + turn, blocks = args.input.blocks, format = args.parts[index].format;
    auto strip_of = [&](u32 part) {
        return Strip<Decoder>(weights_of(args, args.parts[part]), format, assignment.strip, blocks);
    };
    // A warp's last group of the gate leads on to its first of the up projection, if their types are the same.
    bool leads = turn < args.paired && args.parts[1].format == format;
    Strip<Decoder> strip = strip_of(index);
    Records<FORM> input = {args.input.record(Tokens(args, TILES).first, 0), blocks * record_bytes(FORM)};
    if constexpr (Shared::IS_STAGED) {
        u32 group = slice_start(args) + warp_index();
        if (turn == 0 && group < slice_end(args))
            start_run(strip.decoder, strip.group_start(group), 0, shared.stages[warp_index()]);
    }

#pragma unroll 1
    for (u32 first = slice_start(args); first < slice_end(args); first += SPLIT_WARPS) {
        u32 group = first + warp_index();
        if (group < slice_end(args)) {
            auto next = [&] {
                bool is_last = group + SPLIT_WARPS >= slice_end(args);
                if (is_last && !leads) return Ahead{};
                return (is_last ? strip_of(1) : strip).ahead(is_last ? warp_index() : group + SPLIT_WARPS);
            };
            Sums sums[TILES] = {};
            if constexpr (Shared::IS_STAGED) {
                sum_staged_group(strip, group, next, shared.stages[warp_index()], input, sums);
            } else {
                sum_group(strip, group, next(), TILES > 1 || args.prefetches_early, input, sums);
            }
            auto ending = strip.decoder.fetch_ending(strip.block(group, 0));
            strip.decoder.end_group(ending, input.after(group * GROUP_BLOCKS), sums);
            spread_sums(sums, shared.parts[warp_index()]);
        }
        collect_round(args, turn, first, shared);
    }
}

// The compiler puts half of a run's loads after its first mma, which without this would wait for VRAM twice.
template <class Decoder> DEVICE void prefetch_first_round(const ProductArgs &args, Assignment assignment) {
    const Part &part = args.parts[assignment.first_part];
    Strip<Decoder> strip(weights_of(args, part), part.format, assignment.strip, args.input.blocks);
    if (args.slice_groups == 1) {
        // The other warps have nothing to sum, and a group of floats is as long as all their pieces.
        strip.ahead(blockIdx.z).prefetch_piece(warp_index());
    } else if (slice_start(args) + warp_index() < slice_end(args)) {
        strip.ahead(slice_start(args) + warp_index()).prefetch_start();
    }
}

DEVICE void run_tail(const Tail &tail, u32 tokens, float *factors) {
    if (tail.branch.data) {
        visit_normalized(tail.branch, tokens, factors, [&](u32 token, u32 quad, const float4(&x)[2], bool live) {
            if (!live) return;
            float *low = tail.residual + token * padded(tail.branch.columns) + quad * 4, *high = low + BLOCK / 2;
            float4 sums[2] = {add(load<float4>(low), x[0]), add(load<float4>(high), x[1])};
            store(low, sums[0]);
            store(high, sums[1]);
        });
        __syncthreads();  // The residual is whole.
    }
    if (!tail.next.data) return;
    visit_normalized(tail.next, tokens, factors, [&](u32 token, u32 quad, const float4(&x)[2], bool live) {
        pack_quads(tail.to, token, quad, x, live);
    });
}

// `Decoder` is one of FOR_EACH_DECODER. The staged variant takes only whole groups of types that also have their own,
// and pairs of one type.
template <class Decoder, class Shared> DEVICE void split_product(const ProductArgs &args) {
    constexpr u32 TILES = Shared::TILES;
    Shared &shared = block_shared<Shared>();
    Assignment assignment(args, 1);
    // Where an expert's weights are is known only once the earlier kernels have ended.
    if (!args.experts.tiles) prefetch_first_round<Decoder>(args, assignment);
    wait_for_earlier_kernel();
    let_next_kernel_start();
    if (is_idle(args)) return;
    if (args.experts.tiles) prefetch_first_round<Decoder>(args, assignment);

    auto sum = [&](auto decoder) {
#pragma unroll 1
        for (u32 turn = 0; turn <= args.paired; turn++) sum_slice<decltype(decoder)>(args, assignment, turn, shared);
    };
    u32 format = args.parts[assignment.first_part].format;
    if constexpr (Shared::IS_STAGED) {
        with_own_decoder(format, sum);
    } else if constexpr (COVERS_OWN_DECODERS<Decoder>) {
        bool is_of_one_type = !args.paired || args.parts[1].format == format;
        if (!is_of_one_type || !with_own_decoder(format, sum)) sum(Decoder(format));
    } else {
        sum(Decoder(format));
    }

    bool is_sliced = TILES == 1 && args.slices.parts;
    if (is_sliced) {
        u32 slices = divide_up(all_groups(args), args.slice_groups);
        if (!block_arrives_last(args.slices.counters + blockIdx.y, slices, shared.after.is_last)) return;
    }
    if (threadIdx.x < Shared::QUADS) {
        Tokens tokens(args, TILES);
        u32 within = threadIdx.x / BLOCK_QUADS;
#pragma unroll 1
        for (u32 turn = 0; turn <= args.paired; turn++) {
            const Part &part = args.parts[assignment.first_part + turn];
            float4 total = is_sliced ? add_sliced_parts(args) : shared.totals[turn][threadIdx.x];
            finish_quad(args, part, tokens.first + within, within < tokens.live, assignment.strip, total);
        }
    }

    pack_finished_group(args, assignment, TILES, 1, shared.after.is_last);
    if (TILES > 1 || !args.tail.counter) return;
    if (block_arrives_last(args.tail.counter, args.parts[0].strips, shared.after.is_last))
        run_tail(args.tail, args.tokens, shared.after.factors);
}

// Finishes totals that the CPU has computed, which stand in for the weights as [strip][token][32]. It has the medium
// grid.
KERNEL(finish_given, ProductArgs, SPLIT_WARPS *WARP, 1) {
    Assignment assignment(args, 1);
    u32 token = blockIdx.x * 4 * TILE + threadIdx.x / BLOCK_QUADS;
    for (u32 index = assignment.first_part; index < assignment.end_part; index++) {
        const Part &part = args.parts[index];
        u32 quad = (assignment.strip * args.tokens + token) * BLOCK_QUADS + threadIdx.x % BLOCK_QUADS;
        float4 total = token < args.tokens ? load<float4>(part.weights + quad * sizeof(float4)) : float4{};
        finish_quad(args, part, token, token < args.tokens, assignment.strip, total);
    }
    pack_finished_group(args, assignment, 4, 1, block_shared<bool>());
}

#define SPLIT_KERNEL(name, Decoder, Shared, resident)                                                                  \
    KERNEL(name, ProductArgs, SPLIT_WARPS *WARP, resident) { split_product<Decoder, Shared>(args); }
#define SPLIT_KERNELS(Decoder, name)                                                                                   \
    SPLIT_KERNEL(product_narrow_##name, Decoder, SplitShared<1>, 2)                                                    \
    SPLIT_KERNEL(product_small_##name, Decoder, SplitShared<2>, 2)                                                     \
    SPLIT_KERNEL(product_medium_##name, Decoder, SplitShared<4>, 1)
FOR_EACH_DECODER(SPLIT_KERNELS)
SPLIT_KERNEL(product_staged, AnyQuantized, StagedShared, 2)
