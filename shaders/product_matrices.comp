#version 460
// A product of quantized weights for many tokens, by cooperative matrices of 8-bit integers. Two blocks share a wide
// tile, and take two of its strips each. Each of a block's four subgroups takes 32 tokens and 32 rows.
//
// Which elements of a matrix a thread holds is the device's secret. So scales are loaded as matrices of the same type
// too, with a stride of 0, and floats travel in them as bits.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "product.glsl"

// Four subgroups.
layout(local_size_x_id = 11) in;
// The device multiplies M tokens by N rows, K columns at a time. Each divides 32.
layout(constant_id = 12) const uint M = 16;
layout(constant_id = 13) const uint N = 16;
layout(constant_id = 14) const uint K = 16;

#define Inputs coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define FOR_EACH_TOKEN(matrix, array, at) coopMatLoad(matrix, array, at, 0, gl_CooperativeMatrixLayoutColumnMajor)
#define FOR_EACH_ROW(matrix, array, at) coopMatLoad(matrix, array, at, 0, gl_CooperativeMatrixLayoutRowMajor)

const uint SIDE = 64, OWN_SIDE = 32, TOKEN_TILES = OWN_SIDE / M, ROW_TILES = OWN_SIDE / N;
const uint BLOCK_WORDS = BLOCK / 4, SPAN_STEPS = K > BLOCK / SPANS ? 1 : BLOCK / SPANS / K;

// One block of columns. Each span has a copy of the weights, in which the other span's are zero.
shared uint staged_inputs[SIDE * BLOCK_WORDS], staged_weights[SPANS * SIDE * BLOCK_WORDS];
// [span][row]
shared int scales[SPANS * SIDE], minimums[SPANS * SIDE];
// By token, and by row.
shared int input_scales[SIDE], input_sums[SIDE];
shared int scale_factors[SIDE], minimum_factors[SIDE];
// [token][row]
shared int finished[SIDE * SIDE];

Sums parts[TOKEN_TILES][ROW_TILES], minimum_parts[TOKEN_TILES][ROW_TILES], totals[TOKEN_TILES][ROW_TILES];

uint own_token(uint tile) { return gl_SubgroupID / 2 * OWN_SIDE + tile * M; }
uint own_row(uint tile) { return gl_SubgroupID % 2 * OWN_SIDE + tile * N; }

void stage_row(RowGroup from, uint block, uint row) {
    uint quads[8];
    load_block(from, block, quads);
    [[unroll]] for (uint span = 0; span < SPANS; span++) {
        [[unroll]] for (uint quad = 0; quad < 8; quad++)
            staged_weights[(span * SIDE + row) * BLOCK_WORDS + quad] = quad * SPANS / 8 == span ? quads[quad] : 0;
        ivec2 own = load_scales(from, block, span);
        scales[span * SIDE + row] = own.x;
        if (HAS_MINIMUM) minimums[span * SIDE + row] = own.y;
    }
    if (HAS_INTEGER_SCALES && block == 0) {
        ivec2 factors = floatBitsToInt(load_factors(from));
        scale_factors[row] = factors.x;
        minimum_factors[row] = factors.y;
    }
}

void stage_token(uint first_token, uint block, uint token) {
    PackedInput from = product_input();
    [[unroll]] for (uint part = 0; part < 2; part++) {
        uvec4 codes = WordQuads(values_at(from, first_token + token, block)).at[part];
        [[unroll]] for (uint i = 0; i < 4; i++)
            staged_inputs[token * BLOCK_WORDS + 4 * part + i] = codes[i];
    }
    input_scales[token] = int(Words(scale_at(from, first_token + token, block)).at[0]);
    if (HAS_MINIMUM) input_sums[token] = int(Words(sums_at(from, first_token + token, block)).at[0]);
}

void multiply_span(uint span, uint token_tile, uint row_tile) {
    uint token = own_token(token_tile), row = own_row(row_tile);
    Sums dots = Sums(0), row_scales, row_minimums = Sums(0), token_scales, token_sums = Sums(0);
    [[unroll]] for (uint step = 0; step < SPAN_STEPS; step++) {
        uint word = (span * SPAN_STEPS + step) * K % BLOCK / 4;
        Inputs inputs;
        Weights weights;
        coopMatLoad(inputs, staged_inputs, token * BLOCK_WORDS + word, BLOCK_WORDS, gl_CooperativeMatrixLayoutRowMajor);
        coopMatLoad(weights, staged_weights, (span * SIDE + row) * BLOCK_WORDS + word, BLOCK_WORDS,
                    gl_CooperativeMatrixLayoutColumnMajor);
        dots = coopMatMulAdd(inputs, weights, dots);
    }
    FOR_EACH_ROW(row_scales, scales, span * SIDE + row);
    FOR_EACH_TOKEN(token_scales, input_scales, token);
    if (HAS_MINIMUM) {
        FOR_EACH_ROW(row_minimums, minimums, span * SIDE + row);
        FOR_EACH_TOKEN(token_sums, input_sums, token);
    }
    [[unroll]] for (uint i = 0; i < dots.length(); i++) {
        GroupSum sum = GroupSum(parts[token_tile][row_tile][i], minimum_parts[token_tile][row_tile][i]);
        sum = add_span(sum, span, dots[i], ivec2(row_scales[i], row_minimums[i]), intBitsToFloat(token_scales[i]),
                       uint(token_sums[i]));
        parts[token_tile][row_tile][i] = sum.part;
        minimum_parts[token_tile][row_tile][i] = sum.minimums;
    }
}

void add_group(uint token_tile, uint row_tile) {
    Sums factors = Sums(0), other_factors = Sums(0), token_scales = Sums(0);
    if (HAS_INTEGER_SCALES) {
        FOR_EACH_ROW(factors, scale_factors, own_row(row_tile));
        FOR_EACH_ROW(other_factors, minimum_factors, own_row(row_tile));
        FOR_EACH_TOKEN(token_scales, input_scales, own_token(token_tile));
    }
    [[unroll]] for (uint i = 0; i < factors.length(); i++) {
        GroupSum sum = GroupSum(parts[token_tile][row_tile][i], minimum_parts[token_tile][row_tile][i]);
        float part =
            end_group(sum, intBitsToFloat(ivec2(factors[i], other_factors[i])), intBitsToFloat(token_scales[i]));
        totals[token_tile][row_tile][i] = floatBitsToInt(intBitsToFloat(totals[token_tile][row_tile][i]) + part);
    }
}

#define FOR_EACH_TILE(tokens, rows)                                                                                    \
    [[unroll]] for (uint tokens = 0; tokens < TOKEN_TILES; tokens++) [[unroll]]                                        \
        for (uint rows = 0; rows < ROW_TILES; rows++)

void multiply(Job job, uint part) {
    uint matrix_rows = args.parts[part].strips * STRIP, first_row = job.first_strip * STRIP;
    FOR_EACH_TILE(tokens, rows) totals[tokens][rows] = Sums(0);
    for (uint group = 0; group * GROUP_BLOCKS < args.inputs.blocks; group++) {
        FOR_EACH_TILE(tokens, rows) parts[tokens][rows] = minimum_parts[tokens][rows] = Sums(0);
        for (uint block = 0; block < blocks_in_group(args.inputs.blocks, group); block++) {
            barrier();  // The last block has been used.
            for (uint i = THREAD; i < 2 * SIDE; i += THREADS) {
                if (i < SIDE) {
                    uint row = min(first_row + i, matrix_rows - 1);
                    stage_row(row_group(weights_of(job, part), args.inputs.blocks, row, group), block, i);
                } else {
                    stage_token(job.first_token, group * GROUP_BLOCKS + block, i - SIDE);
                }
            }
            barrier();  // The block is staged.
            [[dont_unroll]] for (uint span = 0; span < SPANS; span++)
                FOR_EACH_TILE(tokens, rows) multiply_span(span, tokens, rows);
        }
        FOR_EACH_TILE(tokens, rows) add_group(tokens, rows);
    }

    FOR_EACH_TILE(tokens, rows) {
        coopMatStore(totals[tokens][rows], finished, own_token(tokens) * SIDE + own_row(rows), SIDE,
                     gl_CooperativeMatrixLayoutRowMajor);
    }
    barrier();  // The totals are written.
    for (uint i = THREAD; i < job.tokens * SIDE; i += THREADS) {
        uint row = first_row + i % SIDE;
        if (row < matrix_rows) finish_total(part, job.first_token + i / SIDE, row, intBitsToFloat(finished[i]));
    }
}

void main() {
    Job job = job_of(BLOCK_INDEX.x / 2, WIDE_TOKENS, WIDE_STRIPS);
    job.first_strip += BLOCK_INDEX.x % 2 * SIDE / STRIP;
    if (job.tokens == 0 || job.first_strip >= args.parts[job.first_part].strips) return;
    for (uint part = job.first_part; part <= job.first_part + args.paired; part++) multiply(job, part);
}
