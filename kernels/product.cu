// Matrix products. Each group of 256 columns is summed from zero by one warp, and the groups add in ascending order,
// so all three shapes give the same bits:
//
//   narrow  8 tokens x 1 strip     warps take a group each; bound by the speed of reading weights
//   medium  32 tokens x 1 strip    the same
//   wide    64 tokens x 4 strips   warps take a strip each, and share the input through shared memory
//
// The grid is (tokens, strips), so that blocks that read the same weights run together.
#include "adapters.cuh"
#include "decoders.cuh"
#include "experts.cuh"

enum Finish : u32 {
    FINISH_STORE,
    FINISH_ADD,
    // `out` holds the gate's product, and becomes its activation times this product.
    FINISH_SILU,
    FINISH_GELU,
};

struct Part {
    const u8 *weights;
    const float *bias;
    float *out;  // [token][strips * 32]
    u32 strips;
    u32 finish;
    u32 format;
    u32 matrix;  // Its index among its op's or its expert's.
};

// For the narrow shape: each tile of tokens takes the weights of an expert.
struct Experts {
    const ExpertTile *tiles;   // Or null.
    const u8 *const *weights;  // [expert][gate, up, down]
};

// For one tile in the narrow shape: what the last block to finish does with the whole rows.
struct Tail {
    u32 *counter;  // Or null.
    // If it has data, it is normalized and added to the residual.
    Rows branch;
    float *residual;
    // The residual again. If it has data, it is packed for the next product.
    Rows next;
    PackedInput to;
};

constexpr u32 PARTS = 4;

struct ProductArgs {
    // Matrices with one decoder and one input. Spare ones have no strips.
    Part parts[PARTS];
    PackedInput input;
    // If it has data, activations are also packed into it for the next product.
    PackedInput next;
    u32 tokens;
    // Each block runs the first two parts in turn on the same strips: the gate, then the up projection.
    u32 paired;
    Adapters adapters;
    Experts experts;
    Tail tail;
};

constexpr u32 SPLIT_WARPS = 8;
constexpr u32 WIDE_WARPS = 4, WIDE_TILES = 8;

// The parts that this block runs, and its first strip in them.
struct Assignment {
    u32 first_part, end_part, strip;

    DEVICE Assignment(const ProductArgs &args, u32 block_strips) {
        u32 index = blockIdx.y;
        for (first_part = 0; first_part < PARTS - 1; first_part++) {
            u32 blocks = divide_up(args.parts[first_part].strips, block_strips);
            if (index < blocks) break;
            index -= blocks;
        }
        end_part = first_part + 1 + args.paired;
        strip = index * block_strips;
    }
};

// Takes the totals of four rows. The whole warp must call it, each eight lanes with one token's strip.
DEVICE void finish_quad(const ProductArgs &args, const Part &part, u32 token, bool live, u32 strip, float4 total) {
    u32 quad = strip * BLOCK_QUADS + lane_index() % BLOCK_QUADS;
    bool activates = part.finish >= FINISH_SILU;
    if (live) {
        float *out = part.out + u64(token) * part.strips * STRIP + quad * 4;
        if (args.adapters.rows) total = add(total, args.adapters.raise(token, part.matrix, quad));
        if (part.bias) total = add(total, load<float4>(part.bias + quad * 4));
        if (part.finish == FINISH_ADD) total = add(load<float4>(out), total);
        if (activates) {
            float4 gate = load<float4>(out);
            Activation kind = part.finish == FINISH_SILU ? SILU : GELU;
            gate = {activate(gate.x, kind), activate(gate.y, kind), activate(gate.z, kind), activate(gate.w, kind)};
            total = multiply(gate, total);
        }
        store(out, total);
    }
    if (activates && args.next.data) pack_quad(args.next, token, quad, total, live);
}

// Writes a warp's sums as [token][quad of rows].
template <u32 TILES> DEVICE void spread_sums(const Sums (&sums)[TILES], float4 *to) {
#pragma unroll
    for (u32 i = 0; i < TILES * 2; i++) {
        const Sums &tile = sums[i / 2];
        u32 odd = i % 2, token = i / 2 * TILE + lane_t() * 2 + odd;
        to[token * BLOCK_QUADS + lane_g()] = {tile[0][odd], tile[0][2 + odd], tile[1][odd], tile[1][2 + odd]};
    }
}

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

DEVICE void run_tail(const Tail &tail, u32 tokens, float *factors) {
    if (tail.branch.data) {
        visit_normalized(tail.branch, tokens, factors, [&](u32 token, u32 quad, float4 x, bool live) {
            float *residual = tail.residual + token * padded(tail.branch.columns) + quad * 4;
            if (live) store(residual, add(load<float4>(residual), x));
        });
        __syncthreads();  // The residual is whole.
    }
    if (!tail.next.data) return;
    visit_normalized(tail.next, tokens, factors,
                     [&](u32 token, u32 quad, float4 x, bool live) { pack_quad(tail.to, token, quad, x, live); });
}

template <class Decoder, u32 TILES> DEVICE void split_product(const ProductArgs &args) {
    constexpr u32 QUADS = TILES * TILE * BLOCK_QUADS, FORM = Decoder::FORM;
    constexpr u32 DEPTH = TILES == 1 ? Decoder::DEPTH : Decoder::STAGE * 2;
    struct Shared {
        float4 parts[SPLIT_WARPS][QUADS], totals[QUADS];
        float factors[TILE];
        bool is_last;
    };
    Shared &shared = block_shared<Shared>();
    Assignment assignment(args, 1);
    u32 blocks = args.input.blocks, groups = divide_up(blocks, GROUP_BLOCKS);
    u32 tile_stride = blocks * record_bytes(FORM);
    Records<FORM> input = {args.input.data + u64(blockIdx.x) * TILES * tile_stride, tile_stride};

    // An expert's tile is read again at each use, as the sums leave no register to keep it in.
    bool has_experts = TILES == 1 && args.experts.tiles;
    auto expert_tile = [&] { return args.experts.tiles[blockIdx.x]; };
    auto expert_matrix = [&](u32 matrix) { return args.experts.weights[expert_tile().expert * 3 + matrix]; };
    // An expert that is nowhere must not fault the context, which the host may share.
    if (has_experts && (expert_tile().tokens == 0 || !expert_matrix(0))) return;

#pragma unroll 1
    for (u32 index = assignment.first_part; index < assignment.end_part; index++) {
        const Part &part = args.parts[index];
        const u8 *weights = has_experts ? expert_matrix(part.matrix) : part.weights;
        Strip<Decoder> strip(weights, part.format, assignment.strip, blocks);
        // The compiler puts half of a run's loads after its first mma, which would wait for memory twice.
        strip.prefetch_group(warp_index());
        for (u32 first = 0; first < groups; first += SPLIT_WARPS) {
            u32 group = first + warp_index();
            if (group < groups) {
                Sums sums[TILES] = {};
                u32 rest = sum_runs<Decoder, DEPTH>(strip, group, 0, input, sums);
                if (DEPTH > 1) sum_runs<Decoder, 1>(strip, group, rest, input, sums);
                strip.prefetch_group(group + SPLIT_WARPS);
                spread_sums(sums, shared.parts[warp_index()]);
            }
            __syncthreads();  // The parts are written.
            if (threadIdx.x < QUADS) {
                float4 total = first ? shared.totals[threadIdx.x] : float4{};
#pragma unroll 4
                for (u32 warp = 0; warp < min(groups - first, SPLIT_WARPS); warp++)
                    total = add(total, shared.parts[warp][threadIdx.x]);
                shared.totals[threadIdx.x] = total;
            }
            __syncthreads();  // The parts are read.
        }
        u32 within = threadIdx.x / BLOCK_QUADS, token = blockIdx.x * TILES * TILE + within;
        bool live = has_experts ? within < expert_tile().tokens : token < args.tokens;
        if (threadIdx.x < QUADS) finish_quad(args, part, token, live, assignment.strip, shared.totals[threadIdx.x]);
    }

    if (TILES == 1 && args.tail.counter) {
        publish_writes();
        if (threadIdx.x == 0) shared.is_last = arrives_last(args.tail.counter, args.parts[0].strips);
        __syncthreads();  // It is known whether this block is the last.
        if (shared.is_last) run_tail(args.tail, args.tokens, shared.factors);
    }
}

template <class Decoder> DEVICE void wide_product(const ProductArgs &args) {
    // Weights come to the L2 cache a group ahead, and to registers a stage ahead, as the input does to shared memory.
    // Two stages of weights must fit the registers beside two sets of sums.
    constexpr u32 FORM = Decoder::FORM, STAGE_BLOCKS = Decoder::STAGE;
    constexpr u32 RECORD_WORDS = record_bytes(FORM) / 16, STAGE_WORDS = STAGE_BLOCKS * RECORD_WORDS;
    constexpr u32 QUADS = WIDE_TILES * TILE * BLOCK_QUADS;
    union Shared {
        uint4 stages[2][WIDE_TILES * STAGE_WORDS];
        float4 totals[WIDE_WARPS][QUADS];
    };
    Shared &shared = block_shared<Shared>();
    Assignment assignment(args, WIDE_WARPS);
    u32 blocks = args.input.blocks, own_strip = assignment.strip + warp_index();
    const uint4 *tiles =
        reinterpret_cast<const uint4 *>(args.input.data) + u64(blockIdx.x) * WIDE_TILES * blocks * RECORD_WORDS;

#pragma unroll 1
    for (u32 index = assignment.first_part; index < assignment.end_part; index++) {
        const Part &part = args.parts[index];
        // A warp past the last strip repeats it, to keep in step with the others, and stores nothing.
        Strip<Decoder> strip(part.weights, part.format, min(own_strip, part.strips - 1), blocks);
        typename Decoder::Weights coming[STAGE_BLOCKS];
        auto start_stage = [&](u32 first) {
            u32 words = min(blocks - first, STAGE_BLOCKS) * RECORD_WORDS;
            uint4 *stage = shared.stages[first / STAGE_BLOCKS % 2];
#pragma unroll 1
            for (u32 word = lane_index(); word < words; word += WARP) {
#pragma unroll
                for (u32 i = 0; i < WIDE_TILES / WIDE_WARPS; i++) {
                    u32 tile = i * WIDE_WARPS + warp_index();
                    start_copy(stage + tile * STAGE_WORDS + word,
                               tiles + (tile * blocks + first) * RECORD_WORDS + word);
                }
            }
#pragma unroll
            for (u32 i = 0; i < STAGE_BLOCKS; i++)
                coming[i] = strip.decoder.fetch(strip.block(min(first + i, blocks - 1)));
        };

        Sums totals[WIDE_TILES] = {};
        start_stage(0);
#pragma unroll 1
        for (u32 group = 0; group < blocks; group += GROUP_BLOCKS) {
            strip.prefetch_group(group / GROUP_BLOCKS + 1);
            Sums sums[WIDE_TILES] = {};
#pragma unroll 1
            for (u32 first = group; first < min(group + GROUP_BLOCKS, blocks); first += STAGE_BLOCKS) {
                typename Decoder::Weights weights[STAGE_BLOCKS];
#pragma unroll
                for (u32 i = 0; i < STAGE_BLOCKS; i++) weights[i] = coming[i];
                finish_copies();
                __syncthreads();  // This stage has arrived, and the one before it is used up.
                if (first + STAGE_BLOCKS < blocks) start_stage(first + STAGE_BLOCKS);
                Records<FORM> input = {reinterpret_cast<u8 *>(shared.stages[first / STAGE_BLOCKS % 2]),
                                       STAGE_WORDS * 16};
#pragma unroll
                for (u32 i = 0; i < STAGE_BLOCKS; i++) {
                    if (i == 0 || first + i < blocks) strip.decoder.accumulate(weights[i], input.after(i), sums);
                }
            }
#pragma unroll
            for (u32 i = 0; i < WIDE_TILES * 8; i++) totals[i / 8][i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4];
        }

        __syncthreads();  // The stages are used up.
        spread_sums(totals, shared.totals[warp_index()]);
        __syncwarp();
        if (own_strip < part.strips) {
#pragma unroll 1
            for (u32 i = lane_index(); i < QUADS; i += WARP) {
                u32 token = blockIdx.x * WIDE_TILES * TILE + i / BLOCK_QUADS;
                finish_quad(args, part, token, token < args.tokens, own_strip, shared.totals[warp_index()][i]);
            }
        }
        __syncthreads();  // The totals are read.
    }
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
}

#define PRODUCT_KERNELS(Decoder, name)                                                                                 \
    KERNEL(product_narrow_##name, ProductArgs, SPLIT_WARPS *WARP, 2) { split_product<Decoder, 1>(args); }              \
    KERNEL(product_medium_##name, ProductArgs, SPLIT_WARPS *WARP, 1) { split_product<Decoder, 4>(args); }              \
    KERNEL(product_wide_##name, ProductArgs, WIDE_WARPS *WARP, 2) { wide_product<Decoder>(args); }
FOR_EACH_DECODER(PRODUCT_KERNELS)
