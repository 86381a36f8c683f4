// Where an op finds each span's recurrent state, and where it leaves the new one.
#include "arithmetic.glsl"

struct States {
    Address row_spans;
    Address spans;  // Each has its first row and its end.
    Address pages;  // [span][span_pages][before, after]
    uint first_head, span_pages, page_heads, head_bytes;
};

// One head of one span.
struct State {
    Address before;  // Null for zeros.
    Address after;
    uint first_row, end_row;
};

// Heads count from the op's first.
State state_of(States states, uint span, uint head) {
    uint index = states.first_head + head, page = span * states.span_pages + index / states.page_heads;
    uint offset = index % states.page_heads * states.head_bytes;
    Address before = Addresses(states.pages).at[2 * page], after = Addresses(states.pages).at[2 * page + 1];
    uvec2 rows = WordPairs(states.spans).at[span];
    return State(before == 0 ? before : before + offset, after + offset, rows.x, rows.y);
}

float earlier_value(State state, uint index) { return state.before == 0 ? 0.0 : Floats(state.before).at[index]; }
