// Matrix products in the wide tile of product.cuh.
#include "product.cuh"

constexpr u32 WIDE_WARPS = 4, WIDE_TILES = 8;

template <class Decoder> DEVICE void wide_product(const ProductArgs &args) {
    // Weights come to the L2 cache a group ahead, and to registers a stage ahead, as the input does to shared memory.
    // Two stages of weights must fit the registers beside two sets of sums.
    constexpr u32 FORM = Decoder::FORM, STAGE_BLOCKS = Decoder::STAGE;
    constexpr u32 RECORD_WORDS = record_bytes(FORM) / 16, STAGE_WORDS = STAGE_BLOCKS * RECORD_WORDS;
    constexpr u32 QUADS = WIDE_TILES * TILE * BLOCK_QUADS;
    union Shared {
        uint4 stages[2][WIDE_TILES * STAGE_WORDS];
        float4 totals[WIDE_WARPS][QUADS];
        bool is_last;
    };
    Shared &shared = block_shared<Shared>();
    if (is_idle(args)) return;
    Assignment assignment(args, WIDE_WARPS);
    u32 blocks = args.input.blocks, own_strip = assignment.strip + warp_index();
    u32 first_tile = Tokens(args, WIDE_TILES).first / TILE;
    const uint4 *tiles = reinterpret_cast<const uint4 *>(args.input.data);

#pragma unroll 1
    for (u32 turn = 0; turn <= args.paired; turn++) {
        const Part &part = args.parts[assignment.first_part + turn];
        // A warp past the last strip repeats it, to keep in step with the others, and stores nothing.
        Strip<Decoder> strip(weights_of(args, part), part.format, min(own_strip, part.strips - 1), blocks);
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
                               tiles + ((first_tile + tile) * blocks + first) * RECORD_WORDS + word);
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
            strip.ahead(group / GROUP_BLOCKS + 1).prefetch_start();
            auto ending = strip.decoder.fetch_ending(strip.block(group));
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
            // The group's first records have left shared memory.
            Records<FORM> first_records = {args.input.data + u64(first_tile * blocks + group) * record_bytes(FORM),
                                           blocks * record_bytes(FORM)};
            strip.decoder.end_group(ending, first_records, sums);
#pragma unroll
            for (u32 i = 0; i < WIDE_TILES * 8; i++) totals[i / 8][i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4];
        }

        __syncthreads();  // The stages are used up.
        spread_sums(totals, shared.totals[warp_index()]);
        __syncwarp();
        if (own_strip < part.strips) {
            Tokens tokens(args, WIDE_TILES);
#pragma unroll 1
            for (u32 i = lane_index(); i < QUADS; i += WARP) {
                u32 within = i / BLOCK_QUADS;
                float4 total = shared.totals[warp_index()][i];
                finish_quad(args, part, tokens.first + within, within < tokens.live, own_strip, total);
            }
        }
        __syncthreads();  // The totals are read.
    }
    pack_finished_group(args, assignment, WIDE_TILES, WIDE_WARPS, shared.is_last);
}

#define WIDE_KERNEL(Decoder, name)                                                                                     \
    KERNEL(product_wide_##name, ProductArgs, WIDE_WARPS *WARP, 2) { wide_product<Decoder>(args); }
FOR_EACH_DECODER(WIDE_KERNEL)
FOR_EACH_OWN_DECODER(WIDE_KERNEL)
