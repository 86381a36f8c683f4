#version 460
// A product for many tokens. Four blocks share a wide tile, and take 16 of its tokens each. All of a block's threads
// read the same input, which a device can keep in scalar registers.
#include "product.glsl"

layout(local_size_x = 64) in;
const uint ROWS = 2, TOKENS = 16, TILE_BLOCKS = WIDE_TOKENS / TOKENS;

#include "dots.glsl"

// Finishing is too much code to repeat for each total, so it walks them here.
shared float finished[ROWS * TOKENS][THREADS];

void multiply(Job job, uint part) {
    uint matrix_rows = args.parts[part].strips * STRIP, first_row = job.first_strip * STRIP + THREAD;
    float totals[ROWS][TOKENS];
    [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++)
        totals[i / TOKENS][i % TOKENS] = 0.0;

    for (uint group = 0; group * GROUP_BLOCKS < args.inputs.blocks; group++) {
        RowGroup rows[ROWS];
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            uint own = min(first_row + row * THREADS, matrix_rows - 1);
            rows[row] = row_group(weights_of(job, part), args.inputs.blocks, own, group);
        }
        multiply_group(rows, job.first_token, group);
        [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++) {
            uint row = i / TOKENS, token = i % TOKENS;
            totals[row][token] =
                add_group(totals[row][token], group_parts[row][token], row_scales[row], job.first_token, token, group);
        }
    }

    [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++)
        finished[i][THREAD] = totals[i / TOKENS][i % TOKENS];
    [[dont_unroll]] for (uint i = 0; i < ROWS * TOKENS; i++) {
        uint row = first_row + i / TOKENS * THREADS, token = i % TOKENS;
        if (row < matrix_rows && token < job.tokens)
            finish_total(part, job.first_token + token, row, finished[i][THREAD]);
    }
}

void main() {
    Job job = job_of(BLOCK_INDEX.x / TILE_BLOCKS, WIDE_TOKENS, WIDE_STRIPS);
    uint skipped = BLOCK_INDEX.x % TILE_BLOCKS * TOKENS;
    if (job.tokens <= skipped) return;
    job.first_token += skipped;
    job.tokens -= skipped;
    for (uint part = job.first_part; part <= job.first_part + args.paired; part++) multiply(job, part);
}
