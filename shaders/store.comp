#version 460
// Normalizes, rotates and rounds queries in place, and does the same to keys and values on their way into a page.
// The grid is (tokens, heads / 4). Each 32 threads, a *team*, take one query head, or one head's key and then its
// value.
#include "cache.glsl"

layout(local_size_x = 128) in;
const uint TEAM = 32, TEAMS = 4, LARGEST_HEAD = 512;
const uint QUERY = 0, KEY = 1, VALUE = 2;
const float LARGEST_ELEMENT = 65504.0;

// Each team has its head as it was given, and then as it will be rounded.
const uint HEAD_FLOATS = TEAMS * 2 * LARGEST_HEAD;
#include "head_sum.glsl"

ARGUMENTS {
    LayerCache cache;
    Address parts[3];  // [token][padded(heads * head_size)] floats
    Address norms[3];  // For each of those, or null.
    Address angles;    // [token][cosines, sines, a factor for query_scale]
    Address slots;     // [token] page and place in it
    float epsilons[3], query_scale;
    uint pairs, stored_heads;  // None are stored by a layer that reads another's.
} args;

uint given_start() { return THREAD / TEAM * 2 * LARGEST_HEAD; }
uint ready_start() { return given_start() + LARGEST_HEAD; }

float normalized(uint part, float factor, uint dimension) {
    float x = heads[given_start() + dimension];
    return args.norms[part] == 0 ? x : x * factor * Floats(args.norms[part]).at[dimension];
}

float prepared(uint part, float factor, uint dimension) {
    if (dimension >= args.cache.head_size) return 0.0;
    uint pairs = args.pairs;
    Floats angles = Floats(row_at(args.angles, BLOCK_INDEX.x, 2 * pairs + 1));
    float x = normalized(part, factor, dimension);
    if (part != VALUE && dimension < 2 * pairs) {
        bool is_first = dimension < pairs;
        uint pair = is_first ? dimension : dimension - pairs;
        float turned = normalized(part, factor, is_first ? dimension + pairs : pair) * angles.at[pairs + pair];
        x = x * angles.at[pair] + (is_first ? -turned : turned);
    }
    if (part == QUERY) return x * (args.query_scale * angles.at[2 * pairs]);
    return ELEMENT_BYTES == 2 ? limit_magnitude(x, LARGEST_ELEMENT) : x;
}

Rounding rounding_of(uint part, uint stored_size) {
    if (part == QUERY || ELEMENT_BYTES == 2) return rounding_to_16_bits(sum_of_squares(ready_start(), stored_size));
    uint largest = 0;
    for (uint i = 0; i < stored_size; i++) largest = max(largest, magnitude_bits(heads[ready_start() + i]));
    return rounding_to_8_bits(largest);
}

int code_at(uint dimension, Rounding rounding) {
    return round_to_int(heads[ready_start() + dimension] * rounding.inverse);
}

void store_query(Address query, Rounding rounding) {
    uint pairs = args.cache.head_size / 2;
    for (uint pair = THREAD % TEAM; pair < pairs; pair += TEAM)
        OutWords(query).at[pair] = pair_of(code_at(2 * pair, rounding), code_at(2 * pair + 1, rounding));
    if (THREAD % TEAM == 0) OutFloats(query).at[pairs] = rounding.scale;
}

void store_in_page(uint part, uint head, Rounding rounding) {
    uvec2 slot = WordPairs(args.slots).at[BLOCK_INDEX.x];
    Address to = keys_in(args.cache, slot.x, head) + (part == VALUE ? args.cache.part_bytes : 0);
    for (uint i = THREAD % TEAM; i < padded(args.cache.head_size); i += TEAM) {
        uint element = part == VALUE ? value_element(slot.y, i) : key_element(slot.y, i);
        if (ELEMENT_BYTES == 2) OutHalves(to).at[element] = uint16_t(code_at(i, rounding));
        if (ELEMENT_BYTES == 1) OutBytes(to).at[element] = uint8_t(code_at(i, rounding));
    }
    if (THREAD % TEAM == 0) OutFloats(scales_in(args.cache, to)).at[slot.y] = rounding.scale;
}

void main() {
    uint size = args.cache.head_size, stored_size = padded(size), query_heads = args.cache.query_heads;
    uint index = BLOCK_INDEX.y * TEAMS + THREAD / TEAM;
    bool is_query = index < query_heads;
    uint head = is_query ? index : index - query_heads, part_heads = is_query ? query_heads : args.cache.kv_heads;
    uint turns = (BLOCK_INDEX.y + 1) * TEAMS > query_heads ? 2 : 1;

    for (uint turn = 0; turn < turns; turn++) {
        uint part = is_query ? QUERY : KEY + turn;
        bool is_live = is_query ? turn == 0 : head < args.stored_heads;
        Address given = row_at(args.parts[part], BLOCK_INDEX.x, padded(part_heads * size)) + head * size * 4;
        for (uint i = THREAD % TEAM; is_live && i < stored_size; i += TEAM)
            heads[given_start() + i] = i < size ? OutFloats(given).at[i] : 0.0;
        barrier();  // The heads are loaded.
        if (is_live) {
            float factor = 1.0;
            if (args.norms[part] != 0)
                factor = inverse_rms(sum_of_squares(given_start(), stored_size), size, args.epsilons[part]);
            for (uint i = THREAD % TEAM; i < stored_size; i += TEAM)
                heads[ready_start() + i] = prepared(part, factor, i);
        }
        barrier();  // The heads are ready.
        if (is_live) {
            Rounding rounding = rounding_of(part, stored_size);
            if (is_query) {
                store_query(given, rounding);
            } else {
                store_in_page(part, head, rounding);
            }
        }
    }
}
