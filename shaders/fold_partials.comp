#version 460
// Folds each row's partials into its attention, and packs that for the projection. The grid is (rows, columns / 512).
#include "partials.glsl"

layout(local_size_x = 256) in;
const uint MADE_COLUMNS = 512;
#include "hand_off.glsl"

ARGUMENTS { Fold fold; };

float attention_at(uint row, uint column) {
    uint head = column / fold.head_size, columns = fold.heads * fold.head_size;
    uint first = Words(fold.row_partials).at[row] - fold.first_partial;
    uint end = Words(fold.row_partials).at[row + 1] - fold.first_partial;
    vec2 softmax = uintBitsToFloat(WordPairs(fold.softmaxes).at[first * fold.heads + head]);
    float sum = Floats(row_at(fold.outputs, first, columns)).at[column];
    for (uint next = first + 1; next < end; next++) {
        vec2 factors = fold_softmax(softmax, uintBitsToFloat(WordPairs(fold.softmaxes).at[next * fold.heads + head]));
        sum = fold_output(sum, Floats(row_at(fold.outputs, next, columns)).at[column], factors);
    }
    if (fold.sinks != 0) softmax.y += exponential(Floats(fold.sinks).at[head] - softmax.x);
    float attended = divide(sum, softmax.y);
    return fold.gate == 0 ? attended : attended * sigmoid(Floats(row_at(fold.gate, row, padded(columns))).at[column]);
}

void main() {
    uint row = fold.first_row + BLOCK_INDEX.x, columns = fold.heads * fold.head_size;
    for (uint i = THREAD; i < min(MADE_COLUMNS, padded(columns) - first_made_column()); i += THREADS) {
        uint column = first_made_column() + i;
        made[i] = column < columns ? attention_at(row, column) : 0.0;
        OutFloats(row_at(fold.attended, row, padded(columns))).at[column] = made[i];
    }
    hand_off(fold.next, row);
}
