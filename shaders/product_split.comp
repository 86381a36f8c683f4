#version 460
// A product for a few tokens. Each 32 threads, a *team*, sum one group of the strip at a time.
#include "product.glsl"

layout(local_size_x = 256) in;
layout(constant_id = 11) const uint TOKENS = 8;
const uint ROWS = 1, TEAMS = 8;
// Each team adds up the groups for every eighth token.
const uint OWN_TOKENS = (TOKENS + TEAMS - 1) / TEAMS;

#include "dots.glsl"

shared float team_parts[TEAMS][TOKENS][STRIP], team_scales[TEAMS][STRIP];

void multiply(Job job, uint part) {
    uint team = THREAD / STRIP, lane = THREAD % STRIP, row = job.first_strip * STRIP + lane;
    uint groups = divide_up(args.inputs.blocks, GROUP_BLOCKS);
    float totals[OWN_TOKENS];
    [[unroll]] for (uint i = 0; i < OWN_TOKENS; i++)
        totals[i] = 0.0;

    for (uint first = 0; first < groups; first += TEAMS) {
        bool has_group = first + team < groups;
        if (has_group) {
            RowGroup rows[ROWS] = {row_group(weights_of(job, part), args.inputs.blocks, row, first + team)};
            multiply_group(rows, job.first_token, first + team);
        }
        barrier();  // The last parts have been added.
        if (has_group) {
            [[unroll]] for (uint token = 0; token < TOKENS; token++)
                team_parts[team][token][lane] = group_parts[0][token];
            if (FORM == FORM_INT16_GROUP) team_scales[team][lane] = row_scales[0];
        }
        barrier();  // The parts are written.
        [[unroll]] for (uint i = 0; i < OWN_TOKENS; i++) {
            uint token = i * TEAMS + team;
            for (uint other = 0; token < job.tokens && other < min(groups - first, TEAMS); other++) {
                totals[i] = add_group(totals[i], team_parts[other][token][lane], team_scales[other][lane],
                                      job.first_token, token, first + other);
            }
        }
    }
    for (uint token = team; token < job.tokens; token += TEAMS)
        finish_total(part, job.first_token + token, row, token < TEAMS ? totals[0] : totals[OWN_TOKENS - 1]);
}

void main() {
    Job job = job_of(BLOCK_INDEX.x, TOKENS, 1);
    if (job.tokens == 0) return;
    for (uint part = job.first_part; part <= job.first_part + args.paired; part++) multiply(job, part);
}
