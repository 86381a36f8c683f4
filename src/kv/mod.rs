//! The paged KV cache, as a state machine: it decides which page holds what, and [`PageMemory`] moves the bytes.
//!
//! - A [`Sequence`] *holds* the pages that it reads. Held pages are on the device and are never evicted.
//! - Publishing a sequence enters its pages in the prefix tree. A published page that nobody holds is *idle*: it
//!   stays until its frame is needed, then moves to the host tier or is dropped, least recently used first.
//! - Pages only grow at their end, and one sequence at a time may write one. Any other copies it first.
//! - A window's pages are published only in *snapshots*, so what a sequence leaves behind does not grow with it.
//!   So is recurrent state; see [`state`].

mod chunked;
mod frames;
mod import;
mod pages;
mod state;
mod tree;

use std::ops::Range;

pub use frames::{Need, PageMemory, PerTier, Place, Tier};
pub use import::ImportedPage;
use pages::Pages;
pub use pages::{PageCounts, PageId};
pub use state::StateFrames;
use tree::{NodeId, PrefixTree};
pub use tree::{Scope, common_len};

use crate::model::{CacheKind, PAGE_TOKENS};

/// Windows keep this many tokens more than they need, so that a prompt which differs near its end still hits.
const REWIND_TOKENS: usize = PAGE_TOKENS;

#[derive(Debug, Default)]
struct Table {
    /// The index of the first page, in pages from the start of the sequence.
    first: usize,
    pages: Vec<PageId>,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

/// The pages of one run of tokens. Give it back with [`Kv::release`].
#[derive(Debug)]
pub struct Sequence {
    serial: u64,
    scope: Scope,
    len: usize,
    tables: Vec<Table>,
    /// Its pages are being filled from a save.
    is_being_imported: bool,
}

impl Sequence {
    /// Tokens whose keys and values are stored.
    pub fn computed(&self) -> usize {
        self.len
    }

    pub fn pages(&self) -> impl Iterator<Item = PageId> {
        self.tables.iter().flat_map(|table| &table.pages).copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hit {
    /// Tokens that need not be computed.
    pub tokens: usize,
    /// Tokens that an earlier sequence shared; more than `tokens` where pages are gone.
    pub shared: usize,
}

/// The result of [`Kv::locate`].
pub struct CachedPrefix {
    /// In tokens.
    pub len: usize,
    /// One for each cache group, and then one for any recurrent state.
    pub tables: Vec<LocatedTable>,
}

pub struct LocatedTable {
    /// The index of the first page, in pages from the start of the sequence.
    pub first: usize,
    pub places: Vec<Place>,
}

pub struct Kv {
    groups: Vec<CacheKind>,
    /// Pages in a recurrent state; 0 for most models.
    state_pages: usize,
    pages: Pages,
    tree: PrefixTree,
    serials: u64,
    /// The last lookup's root, then the tree's nodes for its whole pages.
    path: Vec<NodeId>,
    /// Per group, the first index from which the last lookup found every page.
    unbroken_from: Vec<usize>,
}

impl Kv {
    /// Memory grows for the sake of idle pages only while there are fewer than `idle_allowance` of them.
    pub fn new(groups: Vec<CacheKind>, state_pages: usize, idle_allowance: usize) -> Self {
        assert!(
            state_pages == 0 || groups.iter().all(|&kind| kind == CacheKind::Full),
            "no family has both windows and state"
        );
        Self {
            state_pages,
            pages: Pages::new(idle_allowance),
            tree: PrefixTree::new(groups.len() + state_pages),
            serials: 0,
            path: Vec::new(),
            unbroken_from: vec![0; groups.len()],
            groups,
        }
    }

    pub fn idle_allowance(&self) -> usize {
        self.pages.idle_allowance
    }

    pub fn counts(&self) -> PageCounts {
        self.pages.counts()
    }

    /// Searches of the tree and changes to pages so far: a measure of time that needs no clock.
    pub fn work_done(&self) -> u64 {
        self.tree.comparisons() + self.pages.work_done
    }

    /// Whether a prefix can be reused only where a snapshot was taken.
    pub fn needs_snapshots(&self) -> bool {
        self.full_groups() < self.groups.len() || self.state_pages > 0
    }

    pub fn full_groups(&self) -> usize {
        self.groups.iter().filter(|&&kind| kind == CacheKind::Full).count()
    }

    /// The most pages that a sequence of `tokens` holds at once, growing by up to `chunk` tokens a pass.
    pub fn peak_pages(groups: &[CacheKind], state_pages: usize, tokens: usize, chunk: usize) -> usize {
        let whole = tokens.div_ceil(PAGE_TOKENS);
        let held = groups.iter().map(|kind| match *kind {
            CacheKind::Window { tokens } => whole.min((tokens + REWIND_TOKENS + chunk).div_ceil(PAGE_TOKENS) + 1),
            _ => whole,
        });
        // While a shared page is copied, both exist.
        held.sum::<usize>() + 1 + 2 * state_pages
    }

    pub fn groups(&self) -> &[CacheKind] {
        &self.groups
    }

    /// An empty sequence, with room in its tables for `tokens` tokens.
    pub fn sequence(&mut self, scope: Scope, tokens: usize) -> Sequence {
        self.serials += 1;
        let table = |kind| Table { first: 0, pages: Vec::with_capacity(Self::peak_pages(&[kind], 0, tokens, 1)) };
        let mut tables: Vec<Table> = self.groups.iter().copied().map(table).collect();
        if self.state_pages > 0 {
            tables.extend([(); 2].map(|()| Table { first: 0, pages: Vec::with_capacity(self.state_pages) }));
        }
        Sequence { serial: self.serials, scope, len: 0, tables, is_being_imported: false }
    }

    /// How much of `tokens` is cached.
    pub fn lookup(&mut self, scope: Scope, tokens: &[u32]) -> Hit {
        self.path.clear();
        self.unbroken_from.fill(0);
        let mut hit = Hit::default();
        let Some(mut parent) = self.tree.root(scope) else { return hit };
        self.path.push(parent);
        for (index, chunk) in tokens.chunks(PAGE_TOKENS).enumerate() {
            let start = index * PAGE_TOKENS;
            let exact = self.tree.child(parent, chunk);
            let matched = |group: Option<usize>| match exact {
                Some(node) if group.is_none_or(|group| self.tree.page(node, group).is_some()) => chunk.len(),
                _ => self.tree.longest_match(parent, chunk, group).map_or(0, |(_, len)| len),
            };
            hit.shared = start + matched(None);
            let len = start + (0..self.groups.len()).map(|group| matched(Some(group))).min().unwrap_or(0);
            let reaches = |(kind, &from): (&CacheKind, &usize)| from <= kind.first_visible(len) / PAGE_TOKENS;
            if len > start && self.groups.iter().zip(&self.unbroken_from).all(reaches) {
                hit.tokens = len;
            }
            let Some(node) = exact.filter(|_| chunk.len() == PAGE_TOKENS) else { break };
            for (group, from) in self.unbroken_from.iter_mut().enumerate() {
                if self.tree.page(node, group).is_none() {
                    *from = index + 1;
                }
            }
            self.path.push(node);
            parent = node;
        }
        if self.state_pages > 0 {
            hit.tokens = self.last_state(&tokens[..hit.tokens]).map_or(0, |(len, _)| len);
        }
        hit
    }

    /// The longest cached start of `tokens` that ends where a page does. It is the last lookup.
    pub fn whole_pages(&mut self, scope: Scope, tokens: &[u32]) -> usize {
        let mut len = tokens.len();
        loop {
            len = self.lookup(scope, &tokens[..len / PAGE_TOKENS * PAGE_TOKENS]).tokens;
            if len.is_multiple_of(PAGE_TOKENS) {
                return len;
            }
        }
    }

    /// A table for each group and any state, for the `len` tokens that the last lookup of `tokens` found.
    fn found_tables(&self, tokens: &[u32], len: usize) -> Vec<Table> {
        let state = (self.state_pages > 0).then(|| self.found_state(&tokens[..len]));
        (0..self.groups.len()).map(|group| self.found_table(tokens, len, group)).chain(state).collect()
    }

    /// Per group, the first index and the pages for the `len` tokens that the last lookup of `tokens` found.
    fn found_table(&self, tokens: &[u32], len: usize, group: usize) -> Table {
        let end = len.div_ceil(PAGE_TOKENS);
        let page = |index: usize| {
            if let Some(page) = self.path.get(index + 1).and_then(|&node| self.tree.page(node, group)) {
                return Some(page);
            }
            // The search looks at near siblings only, so it must be the lookup's own to be sure of its result.
            let start = index * PAGE_TOKENS;
            let chunk = &tokens[start..tokens.len().min(start + PAGE_TOKENS)];
            let (node, shared) = self.tree.longest_match(self.path[index], chunk, Some(group))?;
            self.tree.page(node, group).filter(|_| shared >= PAGE_TOKENS.min(len - start))
        };
        let mut pages: Vec<PageId> = (self.first_kept(group, len)..end).rev().map_while(page).collect();
        pages.reverse();
        Table { first: end - pages.len(), pages }
    }

    fn first_kept(&self, group: usize, len: usize) -> usize {
        self.groups[group].first_visible(len.saturating_sub(REWIND_TOKENS)) / PAGE_TOKENS
    }

    /// Where the pages of the longest cached start of `tokens` are.
    pub fn locate(&mut self, scope: Scope, tokens: &[u32]) -> CachedPrefix {
        let len = self.lookup(scope, tokens).tokens;
        let locate_table = |table: Table| LocatedTable {
            first: table.first,
            places: table.pages.iter().map(|&page| self.pages.place(page)).collect(),
        };
        CachedPrefix { len, tables: self.found_tables(tokens, len).into_iter().map(locate_table).collect() }
    }

    /// Moves the sequence on to the longest cached start of `tokens`, if that is further and its pages can be
    /// brought to the device. Without `memory`, they must be there already.
    pub fn catch_up(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        mut memory: Option<&mut dyn PageMemory>,
    ) -> Hit {
        let hit = self.lookup(sequence.scope, tokens);
        if hit.tokens <= sequence.len {
            return hit;
        }
        let mut tables = self.found_tables(tokens, hit.tokens);
        let pages = || tables.iter().flat_map(|table| &table.pages).copied();
        for page in pages() {
            self.pages.hold(page);
        }
        let arrived = pages().all(|page| {
            self.pages.place(page).tier == Tier::Device
                || memory.as_deref_mut().is_some_and(|memory| self.pages.bring_to_device(page, &mut self.tree, memory))
        });
        if arrived {
            for (found, own) in tables.iter_mut().zip(&mut sequence.tables) {
                found.pages.reserve(own.pages.capacity().saturating_sub(found.pages.len()));
                std::mem::swap(found, own);
            }
            sequence.len = hit.tokens;
        }
        self.release_tables(sequence.serial, &mut tables);
        hit
    }

    /// Takes a sequence of `tokens` back to at most `len` of them. Others may read its pages, so it goes by way of the
    /// cache; with recurrent state, that leads back to the last snapshot.
    pub fn rewind(&mut self, sequence: &mut Sequence, tokens: &[u32], len: usize) {
        if sequence.len > len {
            self.publish(sequence, tokens, self.state_pages == 0);
            self.release(sequence);
            self.catch_up(sequence, &tokens[..len], None);
        }
    }

    /// A sequence that only keeps the cached start of `tokens` on the device.
    pub fn hold(&mut self, scope: Scope, tokens: &[u32]) -> Sequence {
        let mut sequence = self.sequence(scope, 0);
        self.catch_up(&mut sequence, tokens, None);
        sequence
    }

    /// [`Kv::hold`], for pages that no budget may take. The cache's copy of some may have to come back from RAM.
    pub fn pin(&mut self, scope: Scope, tokens: &[u32], memory: &mut dyn PageMemory) -> Sequence {
        let mut sequence = self.sequence(scope, 0);
        self.catch_up(&mut sequence, tokens, Some(memory));
        for page in sequence.pages() {
            self.pages.pin(page);
        }
        sequence
    }

    pub fn unpin(&mut self, mut sequence: Sequence) {
        for page in sequence.pages() {
            self.pages.unpin(page);
        }
        self.release(&mut sequence);
    }

    /// The longest start of `tokens`, in whole pages, that pins hold.
    pub fn pinned_tokens(&self, scope: Scope, tokens: &[u32]) -> usize {
        let Some(mut node) = self.tree.root(scope) else { return 0 };
        let Some(group) = self.groups.iter().position(|&kind| kind == CacheKind::Full) else { return 0 };
        let mut pinned = 0;
        for chunk in tokens.chunks_exact(PAGE_TOKENS) {
            let Some(child) = self.tree.child(node, chunk) else { break };
            if !self.tree.page(child, group).is_some_and(|page| self.pages.is_pinned(page)) {
                break;
            }
            node = child;
            pinned += PAGE_TOKENS;
        }
        pinned
    }

    /// Gets the pages for storing tokens up to `end`. On failure, the pages that it did get stay for a second try.
    pub fn reserve(&mut self, sequence: &mut Sequence, end: usize, memory: &mut dyn PageMemory) -> bool {
        let index = sequence.len / PAGE_TOKENS;
        let offset = sequence.len % PAGE_TOKENS;
        for (group, table) in sequence.tables[..self.groups.len()].iter_mut().enumerate() {
            if offset > 0 && !self.pages.claim(table.pages[index - table.first], sequence.serial, offset) {
                let shared = &mut table.pages[index - table.first];
                let Some(own) = self.pages.create(group, sequence.serial, &mut self.tree, memory) else { return false };
                memory.copy(self.pages.place(*shared), self.pages.place(own));
                self.pages.release(std::mem::replace(shared, own), sequence.serial);
            }
            while table.end() < end.div_ceil(PAGE_TOKENS) {
                let Some(page) = self.pages.create(group, sequence.serial, &mut self.tree, memory) else {
                    return false;
                };
                table.pages.push(page);
            }
        }
        self.reserve_state(sequence, memory)
    }

    /// The index of the first page that tokens at `positions` use in a group, and the frames of those pages.
    pub fn frames(
        &self,
        sequence: &Sequence,
        group: usize,
        positions: Range<usize>,
    ) -> (usize, impl Iterator<Item = usize>) {
        let table = &sequence.tables[group];
        let first = self.groups[group].first_visible(positions.start) / PAGE_TOKENS;
        let pages = &table.pages[first - table.first..positions.end.div_ceil(PAGE_TOKENS) - table.first];
        (first, pages.iter().map(|&page| self.pages.place(page).frame))
    }

    /// Records that tokens up to `end` are stored, and lets go of pages that have left their window.
    pub fn commit(&mut self, sequence: &mut Sequence, end: usize) {
        sequence.len = end;
        self.commit_state(sequence);
        for (group, table) in sequence.tables[..self.groups.len()].iter_mut().enumerate() {
            let passed = self.first_kept(group, end).saturating_sub(table.first);
            for page in table.pages.drain(..passed) {
                self.pages.release(page, sequence.serial);
            }
            table.first += passed;
        }
    }

    /// Enters the stored start of `tokens` in the prefix tree; window pages and state only if `snapshot`.
    pub fn publish(&mut self, sequence: &mut Sequence, tokens: &[u32], snapshot: bool) {
        // An encoder's sequences have no pages.
        if sequence.tables.is_empty() {
            return;
        }
        let mut node = self.tree.insert_root(sequence.scope);
        for (index, chunk) in tokens[..sequence.len].chunks(PAGE_TOKENS).enumerate() {
            let parent = node;
            node = self.tree.insert(parent, chunk);
            for (group, table) in sequence.tables[..self.groups.len()].iter_mut().enumerate() {
                if index < table.first || !(snapshot || self.groups[group] == CacheKind::Full) {
                    continue;
                }
                let own = &mut table.pages[index - table.first];
                if self.tree.page(node, group) == Some(*own) {
                    continue;
                }
                let known = self.tree.longest_match(parent, chunk, Some(group)).filter(|&(_, len)| len == chunk.len());
                match known.and_then(|(node, _)| self.tree.page(node, group)) {
                    None => self.pages.publish(*own, node, chunk.len(), &mut self.tree),
                    // The contents are identical, so keeping one page saves memory and lets attention share it.
                    Some(page)
                        if page != *own
                            && chunk.len() == PAGE_TOKENS
                            && self.pages.place(page).tier == Tier::Device =>
                    {
                        self.pages.hold(page);
                        self.pages.release(std::mem::replace(own, page), sequence.serial);
                    }
                    Some(_) => {}
                }
            }
        }
        if snapshot {
            self.publish_state(sequence, node);
        }
        self.tree.prune(node);
    }

    /// Lets go of every page, leaving the sequence empty.
    pub fn release(&mut self, sequence: &mut Sequence) {
        self.release_tables(sequence.serial, &mut sequence.tables);
        sequence.len = 0;
        sequence.is_being_imported = false;
    }

    /// Last pages first: they become the first to be evicted, and are of no use without the ones before them.
    fn release_tables(&mut self, serial: u64, tables: &mut [Table]) {
        while let Some(table) =
            tables.iter_mut().filter(|table| !table.pages.is_empty()).max_by_key(|table| table.end())
        {
            let page = table.pages.pop().expect("the table is not empty");
            self.pages.release(page, serial);
        }
        for table in tables.iter_mut() {
            table.first = 0;
        }
    }

    /// Adds device frames at the cost of weights.
    pub fn grow_pressing(&mut self, memory: &mut dyn PageMemory) -> bool {
        self.pages.grow(Tier::Device, Need::Pressing, memory)
    }

    /// Drops one idle page; returns whether there was one.
    pub fn drop_one_idle(&mut self) -> bool {
        self.pages.drop_one_idle(&mut self.tree)
    }

    /// Evicts one idle page if a tier uses more than `frames` frames; returns whether it did. Held pages must fit.
    pub fn evict_beyond(&mut self, tier: Tier, frames: usize, memory: &mut dyn PageMemory) -> bool {
        let is_over = self.pages.used_frames(tier) > frames;
        if is_over {
            assert!(self.pages.evict(tier, &mut self.tree, memory), "held pages fit in the frames that remain");
        }
        is_over
    }

    /// Removes a tier's last frames. Pages in them move to lower ones, of which enough must be free.
    pub fn remove_last_frames(&mut self, tier: Tier, frames: usize, memory: &mut dyn PageMemory) {
        for _ in 0..frames {
            self.pages.remove_last_frame(tier, memory);
        }
    }

    /// Panics unless every page is accounted for by the tree and by `sequences`, which must be all that exist.
    #[cfg(feature = "internals")]
    pub fn audit<'a>(&self, sequences: impl Iterator<Item = &'a Sequence>) {
        self.pages.audit(sequences.flat_map(Sequence::pages), &self.tree);
    }
}
