//! What each layer remembers of earlier tokens, and where that lies in a page.
//!
//! All pages have one size, so that one pool and one eviction order serve every kind of layer. Layers of one kind
//! are packed into *groups* that each fill a page; a sequence has one page table per group.
//! Recurrent layers remember a *state* of fixed size instead, whose heads are packed into pages of that same size.

use super::Program;

/// Tokens in a page.
pub const PAGE_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Key and value heads; it divides `query`.
    pub kv: usize,
    /// Even, and at most [`Heads::MAX_SIZE`].
    pub size: usize,
}

impl Heads {
    pub const MAX_SIZE: usize = 512;

    /// Query heads that read one key and value head.
    pub fn per_kv(self) -> usize {
        self.query / self.kv
    }

    /// Elements that a head takes in the cache.
    pub fn stored_size(self) -> usize {
        self.size.next_multiple_of(32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Keys and values of every earlier token.
    Full,
    /// Keys and values of the last `tokens` tokens, the query's own included.
    Window { tokens: usize },
    /// Reads what an earlier layer stored, and stores nothing.
    SharedWith { layer: usize },
}

impl CacheKind {
    /// The earliest key that a query at `position` sees.
    pub fn first_visible(self, position: usize) -> usize {
        match self {
            Self::Window { tokens } => (position + 1).saturating_sub(tokens),
            Self::Full | Self::SharedWith { .. } => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerCache {
    pub kind: CacheKind,
    pub heads: Heads,
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvType {
    #[default]
    F16,
    /// Signed bytes with one f32 scale per token and head.
    Q8,
}

impl KvType {
    /// Bytes of one head's keys, or of its values, in a page. Their arrangement is each back end's own.
    pub fn head_bytes(self, heads: Heads) -> usize {
        let element_bytes = match self {
            Self::F16 => 2,
            Self::Q8 => 1,
        };
        PAGE_TOKENS * (element_bytes * heads.stored_size() + size_of::<f32>())
    }
}

/// Where a layer's keys and values lie: `2 * heads.kv * head_bytes` bytes from `offset` in each page of `group`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot {
    pub group: usize,
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    pub kv_type: KvType,
    /// A multiple of 256.
    pub page_bytes: usize,
    /// The kind of each group: `Full` or `Window`.
    pub groups: Vec<CacheKind>,
    /// One per layer.
    pub slots: Vec<CacheSlot>,
    /// Pages in one sequence's recurrent state; 0 for most models.
    pub state_pages: usize,
    /// Bytes from one head's state to the next; a multiple of 128.
    pub head_state_bytes: usize,
    state_heads: usize,
}

impl CacheLayout {
    /// The page of a state that holds a head, and the offset in it.
    pub fn state_slot(&self, head: usize) -> (usize, usize) {
        let per_page = self.page_bytes / self.head_state_bytes;
        (head / per_page, head % per_page * self.head_state_bytes)
    }

    /// The bytes at the start of a state's page that hold heads. The rest is whatever the frame held before.
    pub fn state_bytes_in(&self, page: usize) -> usize {
        let per_page = self.page_bytes / self.head_state_bytes;
        per_page.min(self.state_heads - page * per_page) * self.head_state_bytes
    }

    pub fn new(program: &Program, kv_type: KvType) -> Self {
        let layers = &program.layers;
        let state_len = program.states().map(|state| state.head_len).fold(32, usize::max);
        let head_state_bytes = state_len * size_of::<f32>();
        let bytes = |layer: &LayerCache| 2 * layer.heads.kv * kv_type.head_bytes(layer.heads);
        let storing = || layers.iter().filter(|layer| !matches!(layer.kind, CacheKind::SharedWith { .. }));
        let kind_bytes = |kind| storing().filter(|layer| layer.kind == kind).map(bytes).sum::<usize>();
        // The rarest kind fills one page exactly; each other kind wastes less than a page.
        let rarest = storing().map(|layer| kind_bytes(layer.kind)).min().unwrap_or(256);
        let page_bytes = storing().map(bytes).fold(rarest.max(head_state_bytes.next_multiple_of(256)), usize::max);
        let state_heads = program.states().map(|state| state.heads.end).fold(0, usize::max);
        let state_pages = state_heads.div_ceil(page_bytes / head_state_bytes);

        let mut groups: Vec<(CacheKind, usize)> = Vec::new();
        let mut slots: Vec<CacheSlot> = Vec::new();
        for layer in layers {
            if let CacheKind::SharedWith { layer } = layer.kind {
                slots.push(slots[layer]);
                continue;
            }
            let open = groups.iter().position(|&(kind, used)| kind == layer.kind && used + bytes(layer) <= page_bytes);
            let group = open.unwrap_or_else(|| {
                groups.push((layer.kind, 0));
                groups.len() - 1
            });
            slots.push(CacheSlot { group, offset: groups[group].1 });
            groups[group].1 += bytes(layer);
        }
        let groups = groups.into_iter().map(|(kind, _)| kind).collect();
        Self { kv_type, page_bytes, groups, slots, state_pages, head_state_bytes, state_heads }
    }
}
