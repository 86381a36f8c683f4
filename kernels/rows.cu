// Work on whole rows between the products. The grid's first index is the row.
#include "decoders.cuh"

constexpr u32 ROW_THREADS = 256;

struct EmbedArgs {
    const u8 *table;
    const u32 *tokens;
    float *residual;
    u32 columns;
    float scale;
    u64 format;
};

template <class Decoder> DEVICE void embed(const EmbedArgs &args) {
    u32 token = args.tokens[blockIdx.x], stride = padded(args.columns);
    Strip<Decoder> strip(args.table, u32(args.format), token / STRIP, stride / BLOCK);
    for (u32 column = threadIdx.x; column < stride; column += ROW_THREADS) {
        float value = strip.decoder.value(strip.block(column / BLOCK), token % STRIP, column % BLOCK);
        args.residual[u64(blockIdx.x) * stride + column] = value * args.scale;
    }
}

#define EMBED_KERNEL(Decoder, name)                                                                                    \
    KERNEL(embed_##name, EmbedArgs, ROW_THREADS, 1) { embed<Decoder>(args); }
FOR_EACH_DECODER(EMBED_KERNEL)

struct PackArgs {
    Rows from;
    PackedInput to;
    const u32 *places;  // If not null, [row][copy]: the token that each copy becomes.
    u64 copies;
};

// The grid is (rows, copies).
KERNEL(pack_rows, PackArgs, ROW_THREADS, 1) {
    u32 token = args.places ? args.places[blockIdx.x * args.copies + blockIdx.y] : blockIdx.x;
    let_next_kernel_start();
    auto pack = [&](u32, u32 quad, const float4(&x)[2], bool live) { pack_quads(args.to, token, quad, x, live); };
    visit_normalized(args.from.after(blockIdx.x), 1, block_shared<float[1]>(), pack);
}

struct NormalizeArgs {
    Rows from;  // Its columns are those of one run.
    // Rows like `from`'s, or null. The result is multiplied by the gate's SiLU, or added to the addend.
    const float *gate, *addend;
    float *out;  // Not `from`.
    u64 stride;
};

// The grid is (rows, runs).
KERNEL(normalize_runs, NormalizeArgs, ROW_THREADS, 1) {
    u64 start = blockIdx.x * args.stride + blockIdx.y * args.from.columns;
    const Rows &from = args.from;
    float factor = from.columns <= 4 * WARP * HEAD_BATCH
                       ? inverse_rms<HEAD_BATCH>(from.data + start, from.columns, from.epsilon)
                       : inverse_rms<ROW_BATCH>(from.data + start, from.columns, from.epsilon);
    for (u32 column = threadIdx.x; column < args.from.columns; column += ROW_THREADS) {
        float x = args.from.data[start + column] * factor * args.from.norm[column];
        if (args.gate) x = activate(args.gate[start + column], SILU) * x;
        args.out[start + column] = args.addend ? args.addend[start + column] + x : x;
    }
}

enum Mapping : u32 { MAP_SCALE, MAP_CAP, MAP_SILU, MAP_GELU };

struct MapArgs {
    float *rows;
    const float *factors;  // What an activation is multiplied by.
    u32 columns, factor_stride, mapping;
    float constant;
};

// Changes each element in place. The grid is (rows, columns / 256).
KERNEL(map_rows, MapArgs, ROW_THREADS, 1) {
    u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= args.columns) return;
    float &x = args.rows[u64(blockIdx.x) * padded(args.columns) + column];
    if (args.mapping == MAP_SCALE) {
        x *= args.constant;
    } else if (args.mapping == MAP_CAP) {
        float e = exponential(x * (2.0f / args.constant));
        x = args.constant * ((e - 1.0f) / (e + 1.0f));
    } else {
        x = activate(x, args.mapping == MAP_SILU ? SILU : GELU) *
            args.factors[u64(blockIdx.x) * args.factor_stride + column];
    }
}

struct GatherArgs {
    const float *from;
    float *to;
    const u32 *rows;
    u64 stride;
};

KERNEL(gather_rows, GatherArgs, ROW_THREADS, 1) {
    const float *row = args.from + args.rows[blockIdx.x] * args.stride;
    for (u32 column = threadIdx.x; column < args.stride; column += ROW_THREADS)
        args.to[blockIdx.x * args.stride + column] = row[column];
}

struct PoolArgs {
    const float *rows;
    const u32 *starts;    // Pool p has the rows from entry p up to entry p + 1.
    const float *before;  // [pool][columns], as is `sums`.
    float *sums;
    u64 columns;
};

// The grid is (pools, columns / 256).
KERNEL(sum_pools, PoolArgs, ROW_THREADS, 1) {
    u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= args.columns) return;
    float sum = args.before[blockIdx.x * args.columns + column];
    for (u32 row = args.starts[blockIdx.x]; row < args.starts[blockIdx.x + 1]; row++)
        sum += args.rows[u64(row) * padded(u32(args.columns)) + column];
    args.sums[blockIdx.x * args.columns + column] = sum;
}
