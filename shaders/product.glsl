// What the shaders of matrix products share: their arguments, each block's work, and what is fused into their end.
//
// Each group of 256 columns is summed from zero, and the groups add in ascending order, so all give the same bits:
//
//   product_split     1, 8 or 16 tokens x 1 strip   each 32 threads take a group; bound by the speed of reading weights
//   product_wide      16 tokens x 4 strips          a thread takes two rows through all the groups
//   product_matrices  64 tokens x 2 strips          cooperative matrices, for quantized types
//
// The grid is (tokens, strips), so that blocks that read the same weights run together.
#include "adapters.glsl"
#include "experts.glsl"
#include "weights.glsl"

// With SILU and GELU, `out` holds the gate's product, and becomes its activation times this product.
const uint FINISH_STORE = 0, FINISH_ADD = 1, FINISH_SILU = 2, FINISH_GELU = 3;
const uint PARTS = 4, WIDE_TOKENS = 64, WIDE_STRIPS = 4;

struct Part {
    Address weights, bias;
    Address outputs;  // [token][strips * 32] floats
    uint strips, finish, unused_format;
    uint matrix;  // Its index among its op's or its expert's.
};

// The arguments that follow `expert_weights` are for CUDA alone, as are those named unused.
ARGUMENTS {
    // Matrices of one type with one input. Spare ones have no strips.
    Part parts[PARTS];
    PackedInput inputs, unused_next;
    Address unused_counters;
    uint tokens;
    // If 1, each block runs the first two parts in turn on the same strips: the gate, then the up projection.
    uint paired;
    uint unused_slices, unused_prefetch;
    Adapters adapters;
    // Unless they are null, each tile of tokens takes the weights of an expert, from [expert][gate, up, down].
    Address expert_tiles, expert_weights;
} args;

// The form is known when the pipeline is built.
PackedInput product_input() { return PackedInput(args.inputs.data, FORM, args.inputs.blocks); }

// A block's work.
struct Job {
    uint first_part, first_strip;
    uint first_token, tokens;
    uint expert;
};

Address weights_of(Job job, uint part) {
    if (args.expert_tiles == 0) return args.parts[part].weights;
    return Addresses(args.expert_weights).at[job.expert * 3 + args.parts[part].matrix];
}

// It has no tokens if its tile is spare, or if its expert is nowhere.
Job job_of(uint tile, uint tile_tokens, uint tile_strips) {
    Job job = Job(0, BLOCK_INDEX.y, tile * tile_tokens, min(args.tokens - tile * tile_tokens, tile_tokens), 0);
    while (job.first_part < PARTS - 1 && job.first_strip >= divide_up(args.parts[job.first_part].strips, tile_strips)) {
        job.first_strip -= divide_up(args.parts[job.first_part].strips, tile_strips);
        job.first_part++;
    }
    job.first_strip *= tile_strips;
    if (args.expert_tiles != 0) {
        ExpertTile own = ExpertTiles(args.expert_tiles).at[tile];
        job.first_token = own.first_place;
        job.expert = own.expert;
        job.tokens = weights_of(job, 0) == 0 ? 0 : own.tokens;
    }
    return job;
}

// What a token's adapter adds to a row's total.
float raise_adapter(uint token, uint matrix, uint row) {
    Term term = term_of(args.adapters, token, matrix);
    Floats lows = Floats(lows_of(args.adapters, token, matrix));
    uint rank = uint(term.rank), first = row / STRIP * rank * STRIP + row % STRIP;
    float sum = 0.0;
    for (uint i = 0; i < rank; i++) sum = fma(Floats(term.up).at[first + i * STRIP], lows.at[i], sum);
    return sum;
}

// In a pair of parts, the same thread must finish both for a token and row.
void finish_total(uint part, uint token, uint row, float total) {
    Part own = args.parts[part];
    OutFloats outputs = OutFloats(row_at(own.outputs, token, own.strips * STRIP));
    if (args.adapters.rows != 0) total += raise_adapter(token, own.matrix, row);
    if (own.bias != 0) total += Floats(own.bias).at[row];
    if (own.finish == FINISH_ADD) total = outputs.at[row] + total;
    if (own.finish >= FINISH_SILU) total = activate(outputs.at[row], own.finish == FINISH_SILU) * total;
    outputs.at[row] = total;
}
