// A layer's keys and values in a page. The layout is the CPU's, so that either can use what the other has saved.
//
//   layer  = [kv head] keys, then values
//   keys   = [pair of dimensions][token][2]
//   values = [32 dimensions at a time][pair of tokens][dimension][2]
//
// Elements are signed integers of 16 or 8 bits. Heads are padded with zeros to a multiple of 32 dimensions, and each
// part ends with [token] f32 scales.
#include "arithmetic.glsl"

layout(constant_id = 0) const uint ELEMENT_BYTES = 2;
const uint PAGE_TOKENS = 32;

struct LayerCache {
    Address pages;
    uint64_t offset;
    uint query_heads, kv_heads, head_size;
    uint part_bytes;  // Of one head's keys, or of its values.
};

Address keys_in(LayerCache cache, uint page, uint head) {
    return Addresses(cache.pages).at[page] + cache.offset + head * 2 * cache.part_bytes;
}
Address scales_in(LayerCache cache, Address part) {
    return part + PAGE_TOKENS * padded(cache.head_size) * ELEMENT_BYTES;
}

uint key_element(uint token, uint dimension) { return (dimension / 2 * PAGE_TOKENS + token) * 2 + dimension % 2; }
uint value_element(uint token, uint dimension) {
    return (dimension / BLOCK * PAGE_TOKENS + token - token % 2) * BLOCK + dimension % BLOCK * 2 + token % 2;
}

// An even element and the next, as a pair of 16-bit integers.
uint load_pair(Address part, uint element) {
    if (ELEMENT_BYTES == 2) return Words(part).at[element / 2];
    int bytes = int(Halves(part).at[element / 2]);
    return pair_of(bitfieldExtract(bytes, 0, 8), bitfieldExtract(bytes, 8, 8));
}

// A rounded query takes the place of its floats: the pairs of its codes, and then its scale.
Address query_at(LayerCache cache, Address queries, uint row, uint head) {
    return row_at(queries, row, padded(cache.query_heads * cache.head_size)) + head * cache.head_size * 4;
}
