// Routing, and what surrounds the experts' products. A result does not depend on the place that its route gets.
#include "experts.cuh"

constexpr u32 ROUTE_THREADS = 256, MOST_EXPERTS = 1024;

struct RouteArgs {
    const float *scores;           // [row][padded(experts)]
    Route *routes;                 // [row][chosen], in ascending order of expert
    const float *biases, *scales;  // [expert], or null.
    u32 experts, chosen, renormalizes;
    u32 is_sigmoid;  // Otherwise the weights are a softmax.
};

// Orders as IEEE's total order does.
DEVICE u32 order_key(float score) {
    u32 bits = __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// A block takes a row.
KERNEL(route, RouteArgs, ROUTE_THREADS, 1) {
    struct Shared {
        float scores[MOST_EXPERTS], largest;
        bool is_chosen[MOST_EXPERTS];
    };
    Shared &shared = block_shared<Shared>();
    const float *scores = args.scores + blockIdx.x * padded(args.experts);
    for (u32 expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) {
        float score = args.is_sigmoid ? sigmoid(scores[expert]) : scores[expert];
        shared.scores[expert] = args.biases ? score + args.biases[expert] : score;
    }
    __syncthreads();  // The scores are loaded.
    for (u32 expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) {
        u32 key = order_key(shared.scores[expert]), rank = 0;
        for (u32 other = 0; other < args.experts; other++) {
            u32 other_key = order_key(shared.scores[other]);
            rank += other_key > key || (other_key == key && other < expert);
        }
        shared.is_chosen[expert] = rank < args.chosen;
        if (rank == 0) shared.largest = shared.scores[expert];
    }
    __syncthreads();  // The experts are chosen.

    auto mass = [&](u32 expert) {
        return args.is_sigmoid ? sigmoid(scores[expert]) : exponential(shared.scores[expert] - shared.largest);
    };
    float sum = 0.0f;
    for (u32 expert = lane_index() % SUM_LANES; expert < args.experts; expert += SUM_LANES)
        sum += args.renormalizes && !shared.is_chosen[expert] ? 0.0f : mass(expert);
    sum = reduce_lanes<SUM_LANES>(sum, Add());
    if (args.is_sigmoid) sum = args.renormalizes ? sum + 1e-6f : 1.0f;
    for (u32 expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) {
        if (!shared.is_chosen[expert]) continue;
        u32 before = 0;
        for (u32 other = 0; other < expert; other++) before += shared.is_chosen[other];
        float scale = args.scales ? args.scales[expert] : 1.0f;
        args.routes[blockIdx.x * args.chosen + before] = {expert, mass(expert) / sum * scale};
    }
}

struct PlaceArgs {
    const Route *routes;
    u32 *places;        // [route]
    ExpertTile *tiles;  // Spare ones get no tokens.
    u32 route_count, tile_count;
    u32 experts, tile_tokens;
};

// One block.
KERNEL(place_routes, PlaceArgs, ROUTE_THREADS, 1) {
    struct Shared {
        u32 counts[MOST_EXPERTS], first_places[MOST_EXPERTS];
    };
    Shared &shared = block_shared<Shared>();
    for (u32 expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) shared.counts[expert] = 0;
    for (u32 tile = threadIdx.x; tile < args.tile_count; tile += ROUTE_THREADS) args.tiles[tile] = {};
    __syncthreads();  // All is cleared.
    for (u32 route = threadIdx.x; route < args.route_count; route += ROUTE_THREADS)
        args.places[route] = atomicAdd(&shared.counts[args.routes[route].expert], 1u);
    __syncthreads();  // The routes are counted.
    for (u32 expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) {
        u32 place = 0, places_in_tiles = 0, count = shared.counts[expert], size = args.tile_tokens;
        for (u32 other = 0; other < expert; other++) {
            place += divide_up(shared.counts[other], TILE) * TILE;
            // The size is a power of two.
            places_in_tiles += (shared.counts[other] + size - 1) & -size;
        }
        shared.first_places[expert] = place;
        ExpertTile *tile = args.tiles + places_in_tiles / size;
        for (u32 done = 0; done < count; done += size) *tile++ = {expert, place + done, min(count - done, size)};
    }
    __syncthreads();  // The tiles are laid out.
    for (u32 route = threadIdx.x; route < args.route_count; route += ROUTE_THREADS)
        args.places[route] += shared.first_places[args.routes[route].expert];
}

struct ClampArgs {
    const Route *routes;
    const u32 *places;
    float *gates;  // [place][padded(columns)], as are `ups`. The results replace them.
    const float *ups;
    const float *gate_biases, *up_biases;  // [expert][padded(columns)]
    PackedInput to;
    float limit, slope;
};

// The clamped gating, packed for the down projection. The grid is (routes, quads / 256).
KERNEL(clamp_experts, ClampArgs, ROUTE_THREADS, 1) {
    u32 quad = blockIdx.y * ROUTE_THREADS + threadIdx.x, stride = args.to.blocks * BLOCK;
    u32 place = args.places[blockIdx.x];
    bool live = quad * 4 < stride;
    float4 hidden = {};
    if (live) {
        u64 at = u64(place) * stride + quad * 4, bias_at = u64(args.routes[blockIdx.x].expert) * stride + quad * 4;
        float4 gate = add(load<float4>(args.gates + at), load<float4>(args.gate_biases + bias_at));
        float4 up = add(load<float4>(args.ups + at), load<float4>(args.up_biases + bias_at));
        // Comparisons keep a NaN, which fminf would drop.
        auto gated = [&](float x, float factor) {
            x = x > args.limit ? args.limit : x;
            factor = fabsf(factor) > args.limit ? copysignf(args.limit, factor) : factor;
            return x / (1.0f + exponential(x * -args.slope)) * (factor + 1.0f);
        };
        hidden = {gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
        store(args.gates + at, hidden);
    }
    pack_quad(args.to, place, quad, hidden, live);
    pack_own_groups(args.to, args.gates, place, quad, live);
}

struct CombineArgs {
    const Route *routes;
    const u32 *places;
    const float *outputs;  // [place][padded(columns)]
    const float *biases;   // [expert][padded(columns)], or null.
    // Null, or rows of a shared expert's output; null, or rows of one value whose sigmoid is its weight.
    const float *shared, *shared_gates;
    const float *addend;  // Null, or rows that the sum is added to.
    float *out;
    u32 chosen, columns;
};

// The grid is (rows, columns / 256).
KERNEL(combine_experts, CombineArgs, ROUTE_THREADS, 1) {
    u32 column = blockIdx.y * ROUTE_THREADS + threadIdx.x;
    if (column >= args.columns) return;
    u64 stride = padded(args.columns), at = blockIdx.x * stride + column;
    float branch = 0.0f;
#pragma unroll 4
    for (u32 route = blockIdx.x * args.chosen; route < (blockIdx.x + 1) * args.chosen; route++) {
        float output = args.outputs[args.places[route] * stride + column];
        if (args.biases) output += args.biases[args.routes[route].expert * stride + column];
        branch = fmaf(args.routes[route].weight, output, branch);
    }
    float shared_weight = args.shared_gates ? sigmoid(args.shared_gates[blockIdx.x * padded(1)]) : 1.0f;
    if (args.shared) branch = fmaf(shared_weight, args.shared[at], branch);
    args.out[at] = args.addend ? args.addend[at] + branch : branch;
}
