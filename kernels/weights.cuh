// Finds a block of weights in the layout of src/weights/packed.rs.
//
// Lane (g, t) computes rows 4g..4g+3 of a strip for tokens 2t and 2t+1 of a tile. Its rows lie side by side in a
// cell, so one 16-byte load gives it a word of each: the first two feed one mma, and the other two a second.
#pragma once
#include "input.cuh"

constexpr u32 STRIP = 32;
constexpr u32 CELL_BYTES = 4 * STRIP;

// [pair of rows][row in the pair * 2 + token], which is `c` of the two mma. Until its group ends, a type with
// integer scales keeps the bits of integers here.
using Sums = float[2][4];

// A block of a strip, where the matrix is or in a copy in shared memory.
template <bool IS_COPY> struct BlockIn {
    const u8 *header;  // Of its group.
    const u8 *codes;
    u32 within;  // Its index in the group.

    template <class T> static DEVICE T read(const u8 *from) { return IS_COPY ? load<T>(from) : load_constant<T>(from); }

    // The index is in two parts so that a constant `further` becomes an offset in the instruction.
    DEVICE uint4 cell(u32 index, u32 further = 0) const {
        return read<uint4>(codes + (index * CELL_BYTES + lane_g() * 16) + further * CELL_BYTES);
    }

    DEVICE const u8 *word(u32 cell, u32 row) const { return codes + cell * CELL_BYTES + row * 4; }
};

using WeightBlock = BlockIn<false>;
using CopiedBlock = BlockIn<true>;

// A decoder knows one weight type, or a family of them. It is made from a packed `Format`, and has:
//
//   FORM                     what its input is rounded to; both 8-bit forms are read as FORM_INT8
//   DEPTH                    blocks to load before using the first, about 4 KB for a warp
//   STAGE                    the same beside the sums of 64 tokens
//   header_bytes(blocks)     of one row in a group
//   code_bytes()             of one row in a block
//   fetch(block)             starts the loads of this lane's `Weights`
//   accumulate(...)          adds one block's products to `Sums`, for each tile of tokens
//   fetch_ending(block)      starts the loads of what `end_group` needs, from any block of the group
//   end_group(...)           makes `Sums` the group's part, given the input's first records of the group
//   value(block, row, col)   one weight, for embeddings
template <class Decoder> struct Strip {
    Decoder decoder;
    u32 blocks;
    const u8 *start;

    DEVICE Strip(const u8 *matrix, u32 format, u32 strip, u32 blocks) : decoder(format), blocks(blocks) {
        u32 rest = blocks % GROUP_BLOCKS;
        start =
            matrix + u64(strip) * (blocks / GROUP_BLOCKS * group_bytes(GROUP_BLOCKS) + (rest ? group_bytes(rest) : 0));
    }

    DEVICE u32 group_bytes(u32 count) const {
        return (decoder.header_bytes(count) + count * decoder.code_bytes()) * STRIP;
    }
    DEVICE const u8 *group_start(u32 group) const { return start + group * group_bytes(GROUP_BLOCKS); }
    DEVICE u32 group_blocks(u32 group) const { return min(blocks - group * GROUP_BLOCKS, GROUP_BLOCKS); }

    // It has no bytes past the last group.
    DEVICE Ahead ahead(u32 group) const {
        return {group_start(group), group * GROUP_BLOCKS < blocks ? group_bytes(group_blocks(group)) : 0};
    }

    DEVICE WeightBlock block(u32 group, u32 within) const {
        const u8 *header = group_start(group), *codes = header + decoder.header_bytes(group_blocks(group)) * STRIP;
        return {header, codes + within * decoder.code_bytes() * STRIP, within};
    }

    DEVICE WeightBlock block(u32 index) const { return block(index / GROUP_BLOCKS, index % GROUP_BLOCKS); }
};

// For a decoder whose `Sums` are floats throughout.
struct WithoutEnding {
    struct Ending {};
    static DEVICE Ending fetch_ending(WeightBlock) { return {}; }
    template <class Input, u32 TILES> static DEVICE void end_group(Ending, Input, Sums (&)[TILES]) {}
};

// Chooses among a quad of rows without indexing an array, which would put it in local memory.
template <class T> DEVICE T of_row(u32 row, T first, T second, T third, T fourth) {
    return row % 4 < 2 ? (row % 2 ? second : first) : (row % 2 ? fourth : third);
}

// `a` for one pair of rows, from two cells.
DEVICE uint4 row_pair(u32 pair, uint4 low, uint4 high) {
    return pair == 0 ? uint4{low.x, low.y, high.x, high.y} : uint4{low.z, low.w, high.z, high.w};
}

template <class Change> DEVICE uint4 each_word(uint4 words, Change change) {
    return {change(words.x), change(words.y), change(words.z), change(words.w)};
}
