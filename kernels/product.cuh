// What the kernels of matrix products share. Each group of 256 columns is summed from zero by one warp, and the groups
// add in ascending order, so all tiles give the same bits:
//
//   narrow  8 tokens x 1 strip     warps take a group each; bound by the speed of reading weights
//   small   16 tokens x 1 strip    the same
//   medium  32 tokens x 1 strip    the same
//   wide    64 tokens x 4 strips   warps take a strip each, and share the input through shared memory
//
// The grid is (tokens, strips, slices), so that blocks that read the same weights run together.
#pragma once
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

// Each tile of tokens takes the weights of an expert.
struct Experts {
    const ExpertTile *tiles;   // Or null.
    const u8 *const *weights;  // [expert][gate, up, down]
};

// For one narrow tile: what the last block to finish does with the whole rows.
struct Tail {
    u32 *counter;  // Or null.
    // If it has data, it is normalized and added to the residual.
    Rows branch;
    float *residual;
    // The residual again. If it has data, it is packed for the next product.
    Rows next;
    PackedInput to;
};

// For one narrow tile and no pair: blocks take slices of a strip's columns, and the last to finish adds their parts.
struct Slices {
    float4 *parts;  // [strip][group][token][quad]. Null if a block takes all the columns.
    u32 *counters;  // [strip]
};

constexpr u32 PARTS = 4;

struct ProductArgs {
    // Matrices with one input, and in the wide tile one decoder. Spare ones have no strips.
    Part parts[PARTS];
    PackedInput input;
    // If it has data, activations are also packed into it for the next product.
    PackedInput next;
    // [grid's first index][group]. Null unless this launch makes activations for a `next` in the form INT8_GROUP.
    u32 *group_counters;
    u32 tokens;
    // Each block runs the first two parts in turn on the same strips: the gate, then the up projection.
    u32 paired;
    u32 slice_groups;
    // Whether a warp of the narrow tile asks for its next group before it sums this one, or after.
    u32 prefetches_early;
    Adapters adapters;
    Experts experts;
    Slices slices;
    Tail tail;
};

// A block's tokens. This and an expert's weights are looked up at each use, as the sums leave no register for them.
struct Tokens {
    u32 first, live;

    DEVICE Tokens(const ProductArgs &args, u32 tiles) {
        first = args.experts.tiles ? args.experts.tiles[blockIdx.x].first_place : blockIdx.x * tiles * TILE;
        live = args.experts.tiles ? args.experts.tiles[blockIdx.x].tokens : args.tokens - first;
    }
};

DEVICE const u8 *weights_of(const ProductArgs &args, const Part &part) {
    if (!args.experts.tiles) return part.weights;
    return args.experts.weights[args.experts.tiles[blockIdx.x].expert * 3 + part.matrix];
}

// A spare tile has no tokens. An expert that is nowhere must not fault the context, which the host may share.
DEVICE bool is_idle(const ProductArgs &args) {
    return args.experts.tiles && (args.experts.tiles[blockIdx.x].tokens == 0 || !weights_of(args, args.parts[0]));
}

// The parts that this block runs, and its first strip in them.
struct Assignment {
    u32 first_part, end_part, strip;

    DEVICE Assignment(const ProductArgs &args, u32 block_strips) {
        u32 index = blockIdx.y;
        first_part = 0;
        // Without a branch, the results stay in the registers that a warp shares.
#pragma unroll
        for (u32 part = 0; part < PARTS - 1; part++) {
            u32 blocks = divide_up(args.parts[part].strips, block_strips);
            bool is_past = first_part == part && index >= blocks;
            index -= is_past ? blocks : 0;
            first_part += is_past;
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

// Of the blocks whose strips make a group of the next product's input, the last to finish packs it. The whole block
// must call it. `is_last` is in shared memory.
DEVICE void pack_finished_group(const ProductArgs &args, Assignment assignment, u32 tiles, u32 block_strips,
                                bool &is_last) {
    if (!args.group_counters) return;
    u32 group = assignment.strip / GROUP_BLOCKS;
    u32 *counter = args.group_counters + blockIdx.x * (args.next.blocks / GROUP_BLOCKS) + group;
    if (!block_arrives_last(counter, GROUP_BLOCKS / block_strips, is_last)) return;
    Tokens tokens(args, tiles);
#pragma unroll 1
    for (u32 token = warp_index(); token < min(tokens.live, tiles * TILE); token += blockDim.x / WARP)
        pack_group(args.next, args.parts[0].out, tokens.first + token, group);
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
