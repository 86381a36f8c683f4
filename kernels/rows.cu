// Work on whole rows between the products. Each block takes one token.
#include "decoders.cuh"

constexpr u32 ROW_THREADS = 256;

struct EmbedArgs {
    const u8 *table;
    const u32 *tokens;
    float *residual;
    u32 columns;
    float scale;
};

template <class Decoder> DEVICE void embed(const EmbedArgs &args) {
    u32 token = args.tokens[blockIdx.x], stride = padded(args.columns);
    Strip<Decoder> strip(args.table, token / STRIP, stride / BLOCK);
    for (u32 column = threadIdx.x; column < stride; column += ROW_THREADS) {
        float value = Decoder::value(strip.block(column / BLOCK), token % STRIP, column % BLOCK);
        args.residual[u64(blockIdx.x) * stride + column] = value * args.scale;
    }
}

#define EMBED_KERNEL(Decoder, name)                                                                                    \
    KERNEL(embed_##name, EmbedArgs, ROW_THREADS, 1) { embed<Decoder>(args); }
FOR_EACH_DECODER(EMBED_KERNEL)

struct PackArgs {
    Rows from;
    PackedInput to;
};

KERNEL(pack_rows, PackArgs, ROW_THREADS, 1) { pack_row(args.from, args.to, blockIdx.x); }

struct AddNormalizedArgs {
    Rows from;
    float *residual;
};

KERNEL(add_normalized, AddNormalizedArgs, ROW_THREADS, 1) {
    u64 start = u64(blockIdx.x) * padded(args.from.columns);
    const float *row = args.from.data + start;
    float factor = inverse_rms(row, args.from.columns, args.from.epsilon);
    for (u32 column = threadIdx.x; column < args.from.columns; column += ROW_THREADS) {
        args.residual[start + column] += row[column] * factor * args.from.norm[column];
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
