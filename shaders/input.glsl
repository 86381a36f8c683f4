// The input of a matrix product, rounded to the form that the weights ask for.
//
//   input  = [tile of 8 tokens][block] record
//   record = [token] values, then [token] f32 scales; in the 8-bit forms, then a word of sums for each token
//
// A scale for a group is repeated in each of its records. In INT8 the word is the sum of the block's codes times the
// scale, as a float. In INT8_GROUP it is a pair of the sums of the block's halves. The last tile's spare tokens are
// arbitrary.
#ifndef INPUT
#define INPUT
#include "arithmetic.glsl"

const uint FORM_INT8 = 0, FORM_INT8_GROUP = 1, FORM_F32 = 4, FORM_INT16_GROUP = 5;
const uint TILE = 8;

struct PackedInput {
    Address data;
    uint form, blocks;
};

// [token][padded(columns)] floats, to be normalized if `norm` is not null.
struct Rows {
    Address data, norm;
    uint columns;
    float epsilon;
};

bool is_8_bit(uint form) { return form <= FORM_INT8_GROUP; }
uint value_bytes(uint form) { return BLOCK * (is_8_bit(form) ? 1 : form == FORM_F32 ? 4 : 2); }
uint record_bytes(uint form) { return TILE * (value_bytes(form) + (is_8_bit(form) ? 8 : 4)); }

Address record_at(PackedInput packed, uint token, uint block) {
    return packed.data + uint64_t(token / TILE * packed.blocks + block) * record_bytes(packed.form);
}
Address values_at(PackedInput packed, uint token, uint block) {
    return record_at(packed, token, block) + token % TILE * value_bytes(packed.form);
}
Address scale_at(PackedInput packed, uint token, uint block) {
    return record_at(packed, token, block) + (TILE * value_bytes(packed.form) + token % TILE * 4);
}
Address sums_at(PackedInput packed, uint token, uint block) { return scale_at(packed, token, block) + TILE * 4; }

// One element, as it was rounded.
float unpack_input(PackedInput packed, uint token, uint column) {
    Address values = values_at(packed, token, column / BLOCK);
    uint within = column % BLOCK;
    if (packed.form == FORM_F32) return Floats(values).at[within];
    int code = is_8_bit(packed.form) ? int(int8_t(Bytes(values).at[within])) : int(int16_t(Halves(values).at[within]));
    return float(code) * Floats(scale_at(packed, token, column / BLOCK)).at[0];
}
#endif
