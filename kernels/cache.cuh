// A layer's keys and values in a page, arranged so that a lane's eight elements of an mma operand are one load.
//
//   layer  = [kv head] keys, then values
//   keys   = [32 dimensions][token][dimension]
//   values = [dimension][token]
//
// Heads are padded with zeros to a multiple of 32 dimensions. 8-bit elements are stored plus 128, and each half is
// followed by [token] f32 scales.
#pragma once
#include "arithmetic.cuh"

constexpr u32 PAGE_TOKENS = 32;

struct LayerCache {
    const u64 *pages;  // Addresses.
    u64 offset;
    u32 query_heads, kv_heads, head_size;
    u32 half_bytes;  // Of one head's keys, or of its values.

    DEVICE u8 *keys(u32 page, u32 head) const {
        return reinterpret_cast<u8 *>(pages[page] + offset) + head * 2 * half_bytes;
    }
    DEVICE u32 scales_offset() const { return PAGE_TOKENS * padded(head_size); }
};

DEVICE u32 key_element(u32 token, u32 dimension) {
    return (dimension / BLOCK * PAGE_TOKENS + token) * BLOCK + dimension % BLOCK;
}
DEVICE u32 value_element(u32 token, u32 dimension) { return dimension * PAGE_TOKENS + token; }

struct CacheF16 {
    static constexpr bool SCALED = false;
    using Eight = uint4;

    static DEVICE Eight fetch(const u8 *half, u32 element) { return load_constant<uint4>(half + element * 2); }
    static DEVICE uint4 to_halves(Eight stored) { return stored; }
};

struct CacheQ8 {
    static constexpr bool SCALED = true;
    using Eight = uint2;

    static DEVICE Eight fetch(const u8 *half, u32 element) { return load_constant<uint2>(half + element); }

    static DEVICE uint4 to_halves(Eight stored) {
        // The f16 with the bits 0x6400 + byte is 1024 + byte, and 0x6480 is 1024 + 128.
        auto pair = [](u32 word, u32 selector) {
            return subtract_f16_pairs(__byte_perm(word, 0x64, selector), 0x64806480);
        };
        return {pair(stored.x, 0x4140), pair(stored.x, 0x4342), pair(stored.y, 0x4140), pair(stored.y, 0x4342)};
    }
};
