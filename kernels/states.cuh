// Where an op finds each span's recurrent state, and where it leaves the new one.
#pragma once
#include "arithmetic.cuh"

struct StatePage {
    const u8 *before;  // Null for zeros.
    u8 *after;
};

struct SpanRows {
    u32 first, end;
};

struct States {
    const u32 *row_spans;
    const SpanRows *spans;
    const StatePage *pages;  // [span][span_pages]
    u32 first_head, span_pages, page_heads, head_bytes;

    // Heads count from the op's first.
    DEVICE StatePage head(u32 span, u32 index) const {
        StatePage page = pages[span * span_pages + (first_head + index) / page_heads];
        u32 offset = (first_head + index) % page_heads * head_bytes;
        return {page.before ? page.before + offset : nullptr, page.after + offset};
    }
};
