#version 460
// An encoder's attention. A thread keeps one query's head in registers, padded with zeros to SIZE. The block walks the
// keys twice, a few at a time through shared memory: first for the largest score, and then to add up the values.
// The grid is (tiles, heads).
#include "arithmetic.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint SIZE = 64;
const uint STAGED_KEYS = 32;

ARGUMENTS {
    Address queries, keys, values, attended;  // Each [row][padded(columns)].
    Address tiles;                            // The rows of each one's queries, and those of its keys.
    uint columns, head_size;
} args;

shared float staged_keys[STAGED_KEYS][SIZE], staged_values[STAGED_KEYS][SIZE];

Address head_at(Address rows, uint row) {
    return row_at(rows, row, padded(args.columns)) + BLOCK_INDEX.y * args.head_size * 4;
}

float element(Address rows, uint row, uint dimension) {
    float x = Floats(head_at(rows, row)).at[min(dimension, args.head_size - 1)];
    return dimension < args.head_size ? x : 0.0;
}

void main() {
    uvec4 tile = WordQuads(args.tiles).at[BLOCK_INDEX.x];
    uint row = tile.x + THREAD, end_row = tile.y, first_key = tile.z, end_key = tile.w;
    float query[SIZE], sums[SIZE];
    [[unroll]] for (uint i = 0; i < SIZE; i++) {
        query[i] = element(args.queries, min(row, end_row - 1), i);
        sums[i] = 0.0;
    }

    float largest = minus_infinity(), sum = 0.0, scale = divide(1.0, square_root(float(args.head_size)));
    [[dont_unroll]] for (uint walk = 0; walk < 2; walk++) {
        for (uint first = first_key; first < end_key; first += STAGED_KEYS) {
            uint count = min(end_key - first, STAGED_KEYS);
            barrier();  // The last keys have been read.
            for (uint i = THREAD; i < count * SIZE; i += THREADS) {
                staged_keys[i / SIZE][i % SIZE] = element(args.keys, first + i / SIZE, i % SIZE);
                if (walk == 1) staged_values[i / SIZE][i % SIZE] = element(args.values, first + i / SIZE, i % SIZE);
            }
            barrier();  // These keys are staged.
            for (uint key = 0; row < end_row && key < count; key++) {
                float score = 0.0;
                [[unroll]] for (uint i = 0; i < SIZE; i++)
                    score = fma(query[i], staged_keys[key][i], score);
                if (walk == 0) {
                    largest = score > largest ? score : largest;
                    continue;
                }
                float weight = exponential((score - largest) * scale);
                sum += weight;
                [[unroll]] for (uint i = 0; i < SIZE; i++)
                    sums[i] = fma(weight, staged_values[key][i], sums[i]);
            }
        }
    }
    if (row >= end_row) return;

    OutFloats head = OutFloats(head_at(args.attended, row));
    float inverse = divide(1.0, sum);
    [[unroll]] for (uint i = 0; i < SIZE; i++) {
        if (i < args.head_size) head.at[i] = sums[i] * inverse;
    }
    // The last head also writes the row's padding.
    if (BLOCK_INDEX.y + 1 == gl_NumWorkGroups.y) {
        for (uint i = 0; i < padded(args.columns) - args.columns; i++) head.at[args.head_size + i] = 0.0;
    }
}
