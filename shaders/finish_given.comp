#version 460
// Finishes products that the CPU has computed. In place of its weights, a part has [strip][token][32] totals.
#include "product.glsl"

layout(local_size_x = 256) in;
const uint TOKENS = 32;

void main() {
    Job job = job_of(BLOCK_INDEX.x, TOKENS, 1);
    for (uint part = job.first_part; part <= job.first_part + args.paired; part++) {
        Floats totals =
            Floats(row_at(args.parts[part].weights, job.first_strip * args.tokens + job.first_token, STRIP));
        for (uint i = THREAD; i < job.tokens * STRIP; i += THREADS)
            finish_total(part, job.first_token + i / STRIP, job.first_strip * STRIP + i % STRIP, totals.at[i]);
    }
}
