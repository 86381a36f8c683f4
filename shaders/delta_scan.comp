#version 460
// The delta rule's recurrence. The grid is (spans, heads, values / 32). Four neighbouring threads of a subgroup keep a
// column of the state in registers, each every fourth key.
#include "delta.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 0) const uint KEY_SIZE = 128;
const uint OWN_KEYS = KEY_SIZE / 4;

float state[OWN_KEYS];

float dot_with_column(FloatQuads vector) {
    float sum = 0.0;
    [[unroll]] for (uint quad = 0; quad < OWN_KEYS / 4; quad++) {
        vec4 x = vector.at[quad];
        [[unroll]] for (uint i = 0; i < 4; i++)
            sum = fma(x[i], state[4 * quad + i], sum);
    }
    sum += subgroupShuffleXor(sum, 2);
    return sum + subgroupShuffleXor(sum, 1);
}

void main() {
    uint thread = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID, head = BLOCK_INDEX.y;
    uint quarter = thread % 4, column = (BLOCK_INDEX.z * THREADS + thread) / 4, count = head_channels();
    State pages = state_of(args.states, BLOCK_INDEX.x, head);
    uint first = (column / 16 * KEY_SIZE + quarter) * 16 + column % 16, stride = 4 * 16;
    [[unroll]] for (uint i = 0; i < OWN_KEYS; i++)
        state[i] = 0.0;
    if (pages.before != 0) {
        [[unroll]] for (uint i = 0; i < OWN_KEYS; i++)
            state[i] = Floats(pages.before + 4 * first).at[i * stride];
    }

    for (uint row = pages.first_row; row < pages.end_row; row++) {
        Address prepared = prepared_row(row, head), query = prepared + quarter * OWN_KEYS * 4;
        FloatQuads key = FloatQuads(query + KEY_SIZE * 4);
        float value = Floats(prepared).at[2 * KEY_SIZE + column];
        float decay = Floats(prepared).at[count], strength = Floats(prepared).at[count + 1];
        float delta = (value - decay * dot_with_column(key)) * strength;
        [[unroll]] for (uint quad = 0; quad < OWN_KEYS / 4; quad++) {
            vec4 x = key.at[quad];
            [[unroll]] for (uint i = 0; i < 4; i++)
                state[4 * quad + i] = fma(x[i], delta, state[4 * quad + i] * decay);
        }
        float result = dot_with_column(FloatQuads(query));
        if (quarter == 0) OutFloats(row_at(args.outputs, row * args.heads + head, args.value_size)).at[column] = result;
    }
    [[unroll]] for (uint i = 0; i < OWN_KEYS; i++)
        OutFloats(pages.after + 4 * first).at[i * stride] = state[i];
}
