// The gated delta rule: all that does not depend on the state, for every row at once, and then the recurrence.
//
//   state    = [key / 4][value][key % 4] floats, then [earlier token][the head's channel]
//   prepared = [row][head]: the query and the key as [key / 16][key % 4][key / 4 % 4], the value, the decay and the
//              strength
#include "states.cuh"

constexpr u32 LARGEST_DELTA_SIZE = 256, PREPARE_THREADS = 128, SCAN_COLUMNS = 32;

struct DeltaArgs {
    const float *channels, *strengths, *steps;  // Rows.
    const float *filter, *decay_rates, *step_biases;
    float *prepared, *out;
    States states;
    u32 heads, key_heads, key_size, value_size, taps, is_tiled;

    DEVICE u32 head_channels() const { return 2 * key_size + value_size; }
    DEVICE float *prepared_row(u32 row, u32 head) const {
        return prepared + (u64(row) * heads + head) * (head_channels() + 4);
    }
};

DEVICE float softplus(float x) {
    float e = exponential(-fabsf(x)), z = e / (2.0f + e), series = 2.0f / 15;
#pragma unroll
    for (int n = 13; n > 0; n -= 2) series = fmaf(series, z * z, 2.0f / float(n));
    return fmaf(series, z, fmaxf(x, 0.0f));
}

// The grid is (rows, heads).
KERNEL(delta_prepare, DeltaArgs, PREPARE_THREADS, 1) {
    auto &filtered = block_shared<float[3 * LARGEST_DELTA_SIZE]>();
    u32 row = blockIdx.x, head = blockIdx.y, key_size = args.key_size, count = args.head_channels();
    u32 key_head = args.is_tiled ? head % args.key_heads : head / (args.heads / args.key_heads);
    u32 keys = args.key_heads * key_size, channels = 2 * keys + args.heads * args.value_size;
    SpanRows span = args.states.spans[args.states.row_spans[row]];
    StatePage state = args.states.head(args.states.row_spans[row], head);

    for (u32 own = threadIdx.x; own < count; own += PREPARE_THREADS) {
        u32 channel = own < 2 * key_size ? own / key_size * keys + key_head * key_size + own % key_size
                                         : 2 * keys + head * args.value_size + own - 2 * key_size;
        auto history = [&](u32 token) { return (key_size * args.value_size + token * count + own) * sizeof(float); };
        float sum = 0.0f;
        for (u32 tap = 0; tap < args.taps; tap++) {
            // Tokens count from the first that the state remembers.
            u32 token = row - span.first + tap, remembered = args.taps - 1;
            float x = token >= remembered ? args.channels[u64(span.first + token - remembered) * channels + channel]
                      : state.before      ? load<float>(state.before + history(token))
                                          : 0.0f;
            sum = fmaf(args.filter[tap * channels + channel], x, sum);
            if (row + 1 == span.end && tap > 0) store(state.after + history(tap - 1), x);
        }
        filtered[own] = activate(sum, SILU);
    }
    __syncthreads();  // The channels are filtered.

    float *out = args.prepared_row(row, head);
    for (u32 part = 0; part < 2; part++) {
        const float *from = filtered + part * key_size;
        float inverse = 1.0f / sqrtf(sum_of_squares<HEAD_BATCH>(from, key_size) + 1e-6f);
        float scale = part == 0 ? 1.0f / sqrtf(float(key_size)) : 1.0f;
        for (u32 i = threadIdx.x; i < key_size; i += PREPARE_THREADS)
            out[part * key_size + i / 16 * 16 + i % 4 * 4 + i / 4 % 4] = from[i] * inverse * scale;
    }
    for (u32 own = 2 * key_size + threadIdx.x; own < count; own += PREPARE_THREADS) out[own] = filtered[own];
    if (threadIdx.x == 0) {
        u32 at = row * padded(args.heads) + head;
        out[count] = exponential(args.decay_rates[head] * softplus(args.steps[at] + args.step_biases[head]));
        out[count + 1] = sigmoid(args.strengths[at]);
    }
}

// The grid is (spans, heads, values / 32). Four lanes keep a column of the state in registers, each every fourth key.
// The rows come to shared memory a stage ahead, so that the chain from token to token never waits for VRAM. A
// KNOWN_SIZE other than 0 is the key size.
template <u32 KNOWN_SIZE> DEVICE void scan(const DeltaArgs &args) {
    constexpr u32 MOST_QUADS = (KNOWN_SIZE ? KNOWN_SIZE : LARGEST_DELTA_SIZE) / 16;
    constexpr u32 STAGE_ROWS = 4, MOST_WORDS = (2 * MOST_QUADS * 16 + LARGEST_DELTA_SIZE) / 4 + 1;
    auto &stages = block_shared<uint4[2][STAGE_ROWS][MOST_WORDS]>();
    u32 head = blockIdx.y, thread = blockIdx.z * SCAN_COLUMNS * 4 + threadIdx.x, column = thread / 4;
    u32 key_size = KNOWN_SIZE ? KNOWN_SIZE : args.key_size, quads = key_size / 16, count = args.head_channels();
    SpanRows span = args.states.spans[blockIdx.x];

    // Each warp copies one row.
    static_assert(STAGE_ROWS * WARP == SCAN_COLUMNS * 4);
    auto start_stage = [&](u32 first, u32 stage) {
        if (first + warp_index() >= span.end) return;
        const uint4 *from = reinterpret_cast<const uint4 *>(args.prepared_row(first + warp_index(), head));
#pragma unroll 1
        for (u32 word = lane_index(); word <= count / 4; word += WARP)
            start_copy(&stages[stage][warp_index()][word], from + word);
    };
    start_stage(span.first, 0);

    StatePage page = args.states.head(blockIdx.x, head);
    auto offset = [&](u32 i) { return (i * args.value_size * 4 + thread) * sizeof(float); };
    float state[MOST_QUADS * 4];
#pragma unroll
    for (u32 i = 0; i < MOST_QUADS * 4; i++)
        state[i] = page.before && i < quads * 4 ? load<float>(page.before + offset(i)) : 0.0f;

    auto each_key = [&](const float *vector, auto visit) {
#pragma unroll
        for (u32 quad = 0; quad < MOST_QUADS; quad++) {
            if (quad >= quads) continue;
            float4 x = load<float4>(vector + quad * 16 + lane_t() * 4);
            visit(x.x, state[quad * 4]), visit(x.y, state[quad * 4 + 1]);
            visit(x.z, state[quad * 4 + 2]), visit(x.w, state[quad * 4 + 3]);
        }
    };
    auto dot = [&](const float *vector) {
        float sum = 0.0f;
        each_key(vector, [&](float x, float &element) { sum = fmaf(x, element, sum); });
        return reduce_lanes<4>(sum, Add());
    };
#pragma unroll 1
    for (u32 first = span.first, stage = 0; first < span.end; first += STAGE_ROWS, stage ^= 1) {
        finish_copies();
        __syncthreads();  // This stage has arrived, and the one before it is used up.
        start_stage(first + STAGE_ROWS, stage ^ 1);
#pragma unroll 1
        for (u32 row = first; row < min(first + STAGE_ROWS, span.end); row++) {
            const float *query = reinterpret_cast<const float *>(stages[stage][row - first]), *key = query + key_size;
            float value = query[2 * key_size + column], decay = query[count], strength = query[count + 1];
            float delta = (value - decay * dot(key)) * strength;
            each_key(key, [&](float x, float &element) { element = fmaf(x, delta, element * decay); });
            float out = dot(query);
            if (lane_t() == 0) args.out[(u64(row) * args.heads + head) * args.value_size + column] = out;
        }
    }
#pragma unroll
    for (u32 i = 0; i < MOST_QUADS * 4; i++) {
        if (i < quads * 4) store(page.after + offset(i), state[i]);
    }
}

KERNEL(delta_scan, DeltaArgs, SCAN_COLUMNS * 4, 2) { scan<0>(args); }
KERNEL(delta_scan_128, DeltaArgs, SCAN_COLUMNS * 4, 4) { scan<128>(args); }
