// For a shader that packs what it makes. Its block makes `MADE_COLUMNS` columns of one row, which the shader defines
// before it includes this, and the grid's second index says which.
#include "common.glsl"

shared float made[MADE_COLUMNS];

vec4 quad_to_pack(uint column) { return QUAD_IN(made, column % MADE_COLUMNS); }

#include "pack.glsl"

uint first_made_column() { return BLOCK_INDEX.y * MADE_COLUMNS; }

// The whole block must call it, once it has written `made`.
void hand_off(PackedInput to, uint token) {
    if (to.data == 0) return;
    uint first = first_made_column() / BLOCK;
    pack_blocks(to, token, first, min(first + MADE_COLUMNS / BLOCK, to.blocks));
}
