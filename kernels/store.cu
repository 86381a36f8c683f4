// Normalizes and rotates queries and keys in place, and stores keys and values.
// The grid is (tokens, heads / 4). A warp takes one query head, or one head's key and value.
#include "cache.cuh"

constexpr u32 STORE_WARPS = 4;

struct Slot {
    u32 page, token;
};

struct StoreArgs {
    LayerCache cache;
    float *queries, *keys, *values;  // [token][padded(heads * head_size)]
    const float *norms[3];           // For each of those, or null.
    const float *angles;             // [token][cosines, sines, a factor for query_scale]
    const Slot *slots;               // [token]
    float epsilons[3], query_scale;
    u32 pairs, stored_heads;  // None are stored by a layer that reads another's.
};

DEVICE void normalize_head(const StoreArgs &args, float *head, u32 part) {
    const float *norm = args.norms[part];
    if (!norm) return;
    float factor = inverse_rms<HEAD_BATCH>(head, args.cache.head_size, args.epsilons[part]);
    __syncwarp();
    for (u32 i = lane_index(); i < args.cache.head_size; i += WARP) head[i] = head[i] * factor * norm[i];
    __syncwarp();
}

DEVICE const float *token_angles(const StoreArgs &args) { return args.angles + u64(blockIdx.x) * (2 * args.pairs + 1); }

DEVICE void rotate_head(const StoreArgs &args, float *head, float scale) {
    u32 size = args.cache.head_size, pairs = args.pairs;
    const float *angles = token_angles(args);
    for (u32 i = lane_index(); i < pairs; i += WARP) {
        float a = head[i], b = head[i + pairs], cosine = angles[i], sine = angles[i + pairs];
        head[i] = (a * cosine - b * sine) * scale;
        head[i + pairs] = (b * cosine + a * sine) * scale;
    }
    for (u32 i = 2 * pairs + lane_index(); i < size; i += WARP) head[i] *= scale;
    __syncwarp();
}

DEVICE u32 largest_magnitude(const float *head, u32 size) {
    u32 largest = 0;
    for (u32 i = lane_index(); i < size; i += WARP) largest = max(largest, magnitude_bits(head[i]));
    return reduce_lanes<WARP>(largest, Larger());
}

template <class Cache> DEVICE void rotate_and_store(const StoreArgs &args) {
    const LayerCache &cache = args.cache;
    u32 head = blockIdx.y * STORE_WARPS + warp_index(), size = cache.head_size;
    if (head < cache.query_heads) {
        float *query = args.queries + u64(blockIdx.x) * padded(cache.query_heads * size) + head * size;
        normalize_head(args, query, 0);
        return rotate_head(args, query, args.query_scale * token_angles(args)[2 * args.pairs]);
    }
    head -= cache.query_heads;
    if (head >= args.stored_heads) return;

    u64 start = u64(blockIdx.x) * padded(cache.kv_heads * size) + head * size;
    float *key = args.keys + start, *value = args.values + start;
    normalize_head(args, key, 1);
    normalize_head(args, value, 2);
    rotate_head(args, key, 1.0f);
    Slot slot = args.slots[blockIdx.x];
    u8 *keys = cache.keys(slot.page, head), *values = keys + cache.half_bytes;
    u32 largest_value = largest_magnitude(value, size);
    if constexpr (Cache::SCALED) {
        Quantizer key_quantizer(largest_magnitude(key, size)), value_quantizer(largest_value);
        for (u32 i = lane_index(); i < padded(size); i += WARP) {
            keys[key_element(slot.token, i)] = (i < size ? key_quantizer.code(key[i]) : 0) ^ 0x80;
            values[value_element(slot.token, i)] = (i < size ? value_quantizer.code(value[i]) : 0) ^ 0x80;
        }
        if (lane_index() == 0) {
            store(keys + cache.scales_offset() + slot.token * 4, key_quantizer.scale);
            store(values + cache.scales_offset() + slot.token * 4, value_quantizer.scale);
        }
    } else {
        // The room for scales is unused, and is cleared so that a save holds nothing that the page held before.
        if (lane_index() < 2) store((lane_index() ? values : keys) + 2 * cache.scales_offset() + slot.token * 4, 0.0f);
        // A NaN value would reach even the rows that mask it, as 0 * NaN. In the key it reaches only those that see it.
        bool spoiled = largest_value > INFINITY_BITS;
        for (u32 i = lane_index(); i < padded(size); i += WARP) {
            u16 key_bits = i < size ? to_f16(clamp_to_f16(key[i])) : 0;
            u16 value_bits = i < size ? to_f16(clamp_to_f16(value[i])) : 0;
            store<u16>(keys + key_element(slot.token, i) * 2, spoiled ? 0x7fff : key_bits);
            store<u16>(values + value_element(slot.token, i) * 2, spoiled ? 0 : value_bits);
        }
    }
}

KERNEL(store_f16, StoreArgs, STORE_WARPS *WARP, 1) { rotate_and_store<CacheF16>(args); }
KERNEL(store_q8, StoreArgs, STORE_WARPS *WARP, 1) { rotate_and_store<CacheQ8>(args); }
