// An encoder's ops between its products. Each has the CPU's order of summation, and so its bits.
#include "arithmetic.cuh"

constexpr u32 ENCODER_THREADS = 256;

struct PositionArgs {
    float *residual;
    const float *positions, *segments;  // Both [row][columns].
    const uint2 *places;                // Each row's position and segment.
    u32 columns, last_segment;
};

// The grid is the rows.
KERNEL(add_positions, PositionArgs, ENCODER_THREADS, 1) {
    uint2 place = args.places[blockIdx.x];
    const float *position = args.positions + u64(place.x) * args.columns;
    const float *segment = args.segments + min(place.y, args.last_segment) * args.columns;
    float *row = args.residual + u64(blockIdx.x) * padded(args.columns);
    for (u32 column = threadIdx.x; column < args.columns; column += ENCODER_THREADS)
        row[column] = (row[column] + segment[column]) + position[column];
}

struct LayerNormArgs {
    float *residual;
    const float *weights, *bias;
    u32 columns;
    float epsilon;
};

// The grid is the rows, and a block is one warp. Both halves of the warp compute the whole mean.
KERNEL(layer_norm, LayerNormArgs, WARP, 1) {
    float *row = args.residual + u64(blockIdx.x) * padded(args.columns);
    float sum = 0.0f;
    for (u32 column = lane_index() % SUM_LANES; column < args.columns; column += SUM_LANES) sum += row[column];
    float mean = reduce_lanes<SUM_LANES>(sum, Add()) / float(args.columns);
    __syncthreads();  // The row has been read.
    for (u32 column = lane_index(); column < args.columns; column += WARP) row[column] -= mean;
    __syncthreads();  // The row is centred.
    float factor = inverse_rms<HEAD_BATCH>(row, args.columns, args.epsilon);
    __syncthreads();  // The row has been read again.
    for (u32 column = lane_index(); column < args.columns; column += WARP)
        row[column] = row[column] * factor * args.weights[column] + args.bias[column];
}

struct GeluArgs {
    float *rows;
    u64 stride;
};

// Changes each element in place. The grid is (rows, stride / 256).
KERNEL(exact_gelu, GeluArgs, ENCODER_THREADS, 1) {
    u32 column = blockIdx.y * ENCODER_THREADS + threadIdx.x;
    if (column >= args.stride) return;
    float &x = args.rows[blockIdx.x * args.stride + column];
    float size = fabsf(x) > 10.0f ? 10.0f : fabsf(x);
    float power = fmaf(5.383e-6f, size, 4.88906e-5f);
    power = fmaf(power, size, 3.80036e-5f);
    power = fmaf(power, size, 3.2776263e-3f);
    power = fmaf(power, size, 2.1141006e-2f);
    power = fmaf(power, size, 4.9867347e-2f);
    power = fmaf(power, size, 1.0f);
    for (u32 i = 0; i < 4; i++) power *= power;
    x = fmaf(size / power, -0.5f, x < 0.0f ? 0.0f : x);
}

constexpr u32 TILE_QUERIES = 64, STAGED_KEYS = 32;

struct QueryTile {
    u32 first_query, end_query, first_key, end_key;  // Rows of the batch.
};

struct BothWaysArgs {
    const float *queries, *keys, *values;  // Each [row][padded(columns)], as is `attended`.
    float *attended;
    const QueryTile *tiles;
    u32 columns, head_size;
};

template <u32 SIZE> struct StagedKeys {
    float4 keys[STAGED_KEYS][SIZE / 4], values[STAGED_KEYS][SIZE / 4];
};

// A thread keeps one query's head in registers, padded with zeros to SIZE. The block walks the keys twice, a few at a
// time through shared memory: first for the largest score, and then to add up the values. The grid is (tiles, heads).
template <u32 SIZE> DEVICE void attend_both_ways(const BothWaysArgs &args) {
    auto &staged = block_shared<StagedKeys<SIZE>>();
    QueryTile tile = args.tiles[blockIdx.x];
    u32 stride = padded(args.columns), first_column = blockIdx.y * args.head_size;
    u32 row = tile.first_query + threadIdx.x;
    bool live = row < tile.end_query;
    auto quad_of = [&](const float *rows, u32 from_row, u32 quad) {
        const float *head = rows + u64(from_row) * stride + first_column;
        auto at = [&](u32 column) { return column < args.head_size ? head[column] : 0.0f; };
        return float4{at(4 * quad), at(4 * quad + 1), at(4 * quad + 2), at(4 * quad + 3)};
    };
    float4 query[SIZE / 4], out[SIZE / 4] = {};
#pragma unroll
    for (u32 quad = 0; quad < SIZE / 4; quad++) query[quad] = quad_of(args.queries, min(row, tile.end_query - 1), quad);

    float largest = minus_infinity(), sum = 0.0f, scale = 1.0f / sqrtf(float(args.head_size));
#pragma unroll 1
    for (u32 walk = 0; walk < 2; walk++) {
#pragma unroll 1
        for (u32 first = tile.first_key; first < tile.end_key; first += STAGED_KEYS) {
            u32 count = min(tile.end_key - first, STAGED_KEYS);
            __syncthreads();  // The last keys have been read.
            for (u32 index = threadIdx.x; index < count * (SIZE / 4); index += TILE_QUERIES) {
                u32 key = index / (SIZE / 4), quad = index % (SIZE / 4);
                staged.keys[key][quad] = quad_of(args.keys, first + key, quad);
                if (walk == 1) staged.values[key][quad] = quad_of(args.values, first + key, quad);
            }
            __syncthreads();  // These keys are written.
#pragma unroll 1
            for (u32 key = 0; live && key < count; key++) {
                float score = 0.0f;
#pragma unroll
                for (u32 quad = 0; quad < SIZE / 4; quad++) {
                    float4 q = query[quad], k = staged.keys[key][quad];
                    score = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, score))));
                }
                if (walk == 0) {
                    largest = fmaxf(largest, score);
                    continue;
                }
                float weight = exponential((score - largest) * scale);
                sum += weight;
#pragma unroll
                for (u32 quad = 0; quad < SIZE / 4; quad++)
                    out[quad] = multiply_add(staged.values[key][quad], weight, out[quad]);
            }
        }
    }
    if (!live) return;

    float *head = args.attended + u64(row) * stride + first_column, inverse = 1.0f / sum;
    auto put = [&](u32 column, float value) {
        if (column < args.head_size) head[column] = value * inverse;
    };
#pragma unroll
    for (u32 quad = 0; quad < SIZE / 4; quad++) {
        put(4 * quad, out[quad].x);
        put(4 * quad + 1, out[quad].y);
        put(4 * quad + 2, out[quad].z);
        put(4 * quad + 3, out[quad].w);
    }
    // The last head also writes the row's padding.
    if (first_column + args.head_size == args.columns)
        for (u32 column = args.head_size; first_column + column < stride; column++) head[column] = 0.0f;
}

KERNEL(attend_both_ways_32, BothWaysArgs, TILE_QUERIES, 1) { attend_both_ways<32>(args); }
KERNEL(attend_both_ways_64, BothWaysArgs, TILE_QUERIES, 1) { attend_both_ways<64>(args); }
