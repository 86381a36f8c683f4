// One thread's products of a group, for `ROWS` rows and `TOKENS` tokens, which the shader defines before it includes
// this. The first token starts a tile.

float group_parts[ROWS][TOKENS];
// For F16 and BF16, whose parts are dot products of codes: the scale of each row's codes.
float row_scales[ROWS];

// These count a token from the first, so that its place in a tile is known when the pipeline is built.
Address input_values(uint first_token, uint token, uint block) {
    return values_at(product_input(), first_token + token / TILE * TILE, block) + token % TILE * value_bytes(FORM);
}
Address input_scale_at(uint first_token, uint token, uint block) {
    return record_at(product_input(), first_token + token / TILE * TILE, block) +
           (TILE * value_bytes(FORM) + token % TILE * 4);
}

void multiply_quantized(RowGroup rows[ROWS], uint first_token, uint first_block, uint blocks) {
    GroupSum sums[ROWS][TOKENS];
    [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++)
        sums[i / TOKENS][i % TOKENS] = GroupSum(0, 0);
    for (uint block = 0; block < blocks; block++) {
        uint quads[ROWS][8];
        ivec2 scales[ROWS][SPANS];
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            load_block(rows[row], block, quads[row]);
            [[unroll]] for (uint span = 0; span < SPANS; span++)
                scales[row][span] = load_scales(rows[row], block, span);
        }
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            WordQuads values = WordQuads(input_values(first_token, token, first_block + block));
            uvec4 codes[2] = {values.at[0], values.at[1]};
            Words scale_and_sums = Words(input_scale_at(first_token, token, first_block + block));
            float input_scale = uintBitsToFloat(scale_and_sums.at[0]);
            uint input_sums = scale_and_sums.at[TILE];
            [[unroll]] for (uint i = 0; i < ROWS * SPANS; i++) {
                uint row = i / SPANS, span = i % SPANS;
                int dot = 0;
                [[unroll]] for (uint within = 0; within < 8 / SPANS; within++) {
                    uint quad = span * 4 + within;
                    dot = dot_bytes(quads[row][quad], codes[quad / 4][quad % 4], dot);
                }
                sums[row][token] = add_span(sums[row][token], span, dot, scales[row][span], input_scale, input_sums);
            }
        }
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        vec2 factors = load_factors(rows[row]);
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            float input_scale = Floats(input_scale_at(first_token, token, first_block)).at[0];
            group_parts[row][token] = end_group(sums[row][token], factors, input_scale);
        }
    }
}

// The weights are read twice: for their length, and then to be rounded.
void multiply_halves(RowGroup rows[ROWS], uint first_token, uint first_block, uint blocks) {
    float inverses[ROWS];
    int dots[ROWS][TOKENS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        vec2 squares = vec2(0.0);
        for (uint first = 0; first < blocks * BLOCK / 2; first += 8) {
            [[unroll]] for (uint i = 0; i < 8; i++) {
                vec2 weights = load_float_pair(rows[row], first + i);
                squares = fma(weights, weights, squares);
            }
        }
        Rounding rounding = rounding_to_16_bits(squares.x + squares.y);
        inverses[row] = rounding.inverse;
        row_scales[row] = rounding.scale;
        [[unroll]] for (uint token = 0; token < TOKENS; token++)
            dots[row][token] = 0;
    }
    // A step takes four pairs of columns.
    for (uint step = 0; step < blocks * 4; step++) {
        uvec4 pairs[ROWS];
        [[unroll]] for (uint i = 0; i < ROWS * 4; i++) {
            vec2 weights = load_float_pair(rows[i / 4], step * 4 + i % 4);
            ivec2 codes = floatBitsToInt(fma(weights, vec2(inverses[i / 4]), vec2(ROUNDER)));
            pairs[i / 4][i % 4] = pair_of(codes.x, codes.y);
        }
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            uvec4 codes = WordQuads(input_values(first_token, token, first_block + step / 4)).at[step % 4];
            [[unroll]] for (uint i = 0; i < ROWS * 4; i++)
                dots[i / 4][token] = dot_pairs(pairs[i / 4][i % 4], codes[i % 4], dots[i / 4][token]);
        }
    }
    [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++)
        group_parts[i / TOKENS][i % TOKENS] = float(dots[i / TOKENS][i % TOKENS]);
}

void multiply_floats(RowGroup rows[ROWS], uint first_token, uint first_block, uint blocks) {
    [[unroll]] for (uint i = 0; i < ROWS * TOKENS; i++)
        group_parts[i / TOKENS][i % TOKENS] = 0.0;
    for (uint quad = 0; quad < blocks * 8; quad++) {
        vec4 weights[ROWS];
        [[unroll]] for (uint row = 0; row < ROWS; row++)
            weights[row] = vec4(load_float_pair(rows[row], 2 * quad), load_float_pair(rows[row], 2 * quad + 1));
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            vec4 x = FloatQuads(input_values(first_token, token, first_block + quad / 8)).at[quad % 8];
            [[unroll]] for (uint i = 0; i < ROWS * 4; i++)
                group_parts[i / 4][token] = fma(weights[i / 4][i % 4], x[i % 4], group_parts[i / 4][token]);
        }
    }
}

// Sets `group_parts` and `row_scales`.
void multiply_group(RowGroup rows[ROWS], uint first_token, uint group) {
    uint first_block = group * GROUP_BLOCKS, blocks = blocks_in_group(args.inputs.blocks, group);
    if (IS_QUANTIZED) {
        multiply_quantized(rows, first_token, first_block, blocks);
    } else if (FORM == FORM_INT16_GROUP) {
        multiply_halves(rows, first_token, first_block, blocks);
    } else {
        multiply_floats(rows, first_token, first_block, blocks);
    }
}

float add_group(float total, float part, float row_scale, uint first_token, uint token, uint group) {
    if (FORM != FORM_INT16_GROUP) return total + part;
    return fma(part, row_scale * Floats(input_scale_at(first_token, token, group * GROUP_BLOCKS)).at[0], total);
}
