//! Pages: their reference counts, their moves between the two tiers, and the order in which idle ones are evicted.
//!
//! A page that exists is in exactly one frame. It is either held, or published and in its tier's idle list; one that is
//! neither is destroyed at once. Between calls on the cache, every held page is on the device.

use super::chunked::Chunked;
use super::frames::{Frames, Need, PageMemory, PerTier, Place, Tier};
use super::tree::{NodeId, PrefixTree};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    pub held: usize,
    /// The held pages that a pin keeps.
    pub pinned: usize,
    /// Idle pages on the device.
    pub idle: usize,
    pub on_host: usize,
    /// Device frames, used or not.
    pub frames: usize,
    /// Idle pages dropped for their room.
    pub evictions: u64,
    pub swapped_out: u64,
    pub swapped_in: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageId(u32);

/// Where the prefix tree names a page.
#[derive(Clone, Copy)]
struct Published {
    node: NodeId,
    tokens: usize,
}

struct Page {
    place: Place,
    group: usize,
    holders: u32,
    /// The holders that are pins.
    pins: u32,
    published: Option<Published>,
    /// The serial of the sequence that may append to it.
    writer: Option<u64>,
    older: Option<PageId>,
    newer: Option<PageId>,
}

/// A tier's idle pages, linked through [`Page::older`] and [`Page::newer`].
#[derive(Default)]
struct IdleList {
    oldest: Option<PageId>,
    newest: Option<PageId>,
    len: usize,
}

pub struct Pages {
    pages: Chunked<Page>,
    unused: Chunked<PageId>,
    frames: PerTier<Frames>,
    idle: PerTier<IdleList>,
    pub idle_allowance: usize,
    /// The counts that cannot be read from the lists.
    totals: PageCounts,
    /// Changes made to pages so far.
    pub work_done: u64,
}

impl Pages {
    pub fn new(idle_allowance: usize) -> Self {
        Self {
            pages: Chunked::default(),
            unused: Chunked::default(),
            frames: PerTier::default(),
            idle: PerTier::default(),
            idle_allowance,
            totals: PageCounts::default(),
            work_done: 0,
        }
    }

    pub fn counts(&self) -> PageCounts {
        PageCounts {
            held: self.frames.device.used() - self.idle.device.len,
            idle: self.idle.device.len,
            on_host: self.idle.host.len,
            frames: self.frames.device.len(),
            ..self.totals
        }
    }

    pub fn used_frames(&self, tier: Tier) -> usize {
        self.frames[tier].used()
    }

    pub fn place(&self, id: PageId) -> Place {
        self.pages[id.0 as usize].place
    }

    pub fn is_pinned(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].pins > 0
    }

    fn page(&mut self, id: PageId) -> &mut Page {
        self.work_done += 1;
        &mut self.pages[id.0 as usize]
    }

    /// A device page held and writable by one sequence.
    pub fn create(
        &mut self,
        group: usize,
        writer: u64,
        tree: &mut PrefixTree,
        memory: &mut dyn PageMemory,
    ) -> Option<PageId> {
        let place = self.find_frame(Tier::Device, tree, memory)?;
        let page =
            Page { place, group, holders: 1, pins: 0, published: None, writer: Some(writer), older: None, newer: None };
        let id = match self.unused.pop() {
            Some(id) => {
                *self.page(id) = page;
                id
            }
            None => {
                self.pages.push(page);
                PageId(self.pages.len() as u32 - 1)
            }
        };
        self.frames.device.occupy(place.frame, id);
        Some(id)
    }

    pub fn hold(&mut self, id: PageId) {
        let page = self.page(id);
        page.holders += 1;
        if page.holders == 1 {
            self.unlink(id);
        }
    }

    pub fn release(&mut self, id: PageId, serial: u64) {
        let page = self.page(id);
        page.writer.take_if(|writer| *writer == serial);
        page.holders -= 1;
        match (page.holders, page.published) {
            (0, Some(_)) => self.link(id),
            (0, None) => self.destroy(id),
            (1.., _) => {}
        }
    }

    /// Marks one of its holders as a pin.
    pub fn pin(&mut self, id: PageId) {
        self.totals.pinned += usize::from(!self.is_pinned(id));
        self.page(id).pins += 1;
    }

    pub fn unpin(&mut self, id: PageId) {
        self.page(id).pins -= 1;
        self.totals.pinned -= usize::from(!self.is_pinned(id));
    }

    /// Whether a sequence may append at `offset`: it is the writer, or nobody is and nothing published lies there.
    pub fn claim(&mut self, id: PageId, serial: u64, offset: usize) -> bool {
        let page = self.page(id);
        if page.published.is_none_or(|published| published.tokens <= offset) {
            return *page.writer.get_or_insert(serial) == serial;
        }
        false
    }

    /// Moves a held page to a node for more of its tokens.
    pub fn publish(&mut self, id: PageId, node: NodeId, tokens: usize, tree: &mut PrefixTree) {
        let page = self.page(id);
        if page.published.is_some_and(|before| before.tokens >= tokens) {
            return;
        }
        tree.set_page(node, page.group, Some(id));
        if let Some(shorter) = page.published.replace(Published { node, tokens }) {
            tree.set_page(shorter.node, page.group, None);
            tree.prune(shorter.node);
        }
    }

    /// The page must be held.
    pub fn bring_to_device(&mut self, id: PageId, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> bool {
        let Some(place) = self.find_frame(Tier::Device, tree, memory) else { return false };
        self.relocate(id, place, memory);
        self.totals.swapped_in += 1;
        true
    }

    /// Returns whether there was one.
    pub fn drop_one_idle(&mut self, tree: &mut PrefixTree) -> bool {
        let Some(id) = self.idle.device.oldest.or(self.idle.host.oldest) else { return false };
        self.unlink(id);
        self.forget(id, tree);
        true
    }

    /// Removes a tier's last frame. A page in it moves to a lower one, which must be free.
    pub fn remove_last_frame(&mut self, tier: Tier, memory: &mut dyn PageMemory) {
        self.work_done += 1;
        if let Some(id) = self.frames[tier].page(self.frames[tier].len() - 1) {
            let frame = self.frames[tier].find_free().expect("the pages fit in the frames that remain");
            self.relocate(id, Place { tier, frame }, memory);
        }
        self.frames[tier].remove_last();
    }

    /// A free frame, for which the tier grows or an idle page is evicted if need be.
    fn find_frame(&mut self, tier: Tier, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> Option<Place> {
        if self.frames[tier].find_free().is_none() {
            let keeps_idle = tier == Tier::Host || self.idle[tier].len < self.idle_allowance.max(1);
            if !(keeps_idle && self.grow(tier, Need::Spare, memory)) {
                self.evict(tier, tree, memory);
            }
        }
        self.frames[tier].find_free().map(|frame| Place { tier, frame })
    }

    pub fn grow(&mut self, tier: Tier, need: Need, memory: &mut dyn PageMemory) -> bool {
        let added = memory.grow(tier, need);
        for _ in 0..added {
            self.frames[tier].add_free();
        }
        self.work_done += added as u64;
        added > 0
    }

    /// Frees the frame of a tier's least recently used idle page. Returns whether there was one.
    pub fn evict(&mut self, tier: Tier, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> bool {
        let Some(id) = self.idle[tier].oldest else { return false };
        self.unlink(id);
        let lower = if tier == Tier::Device { self.find_frame(Tier::Host, tree, memory) } else { None };
        if let Some(place) = lower {
            self.relocate(id, place, memory);
            self.link(id);
            self.totals.swapped_out += 1;
        } else {
            self.forget(id, tree);
            self.totals.evictions += 1;
        }
        true
    }

    fn relocate(&mut self, id: PageId, to: Place, memory: &mut dyn PageMemory) {
        let from = std::mem::replace(&mut self.page(id).place, to);
        memory.copy(from, to);
        self.frames[from.tier].vacate(from.frame);
        self.frames[to.tier].occupy(to.frame, id);
    }

    fn forget(&mut self, id: PageId, tree: &mut PrefixTree) {
        let page = self.page(id);
        if let Some(Published { node, .. }) = page.published.take() {
            tree.set_page(node, page.group, None);
            tree.prune(node);
        }
        self.destroy(id);
    }

    fn destroy(&mut self, id: PageId) {
        let place = self.place(id);
        self.frames[place.tier].vacate(place.frame);
        self.unused.push(id);
    }

    /// Makes the page its tier's most recently used idle page.
    fn link(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        let list = &mut self.idle[page.place.tier];
        page.older = list.newest.replace(id);
        page.newer = None;
        list.len += 1;
        match page.older {
            Some(older) => self.pages[older.0 as usize].newer = Some(id),
            None => list.oldest = Some(id),
        }
    }

    fn unlink(&mut self, id: PageId) {
        let Page { older, newer, place, .. } = self.pages[id.0 as usize];
        let list = &mut self.idle[place.tier];
        list.len -= 1;
        match older {
            Some(older) => self.pages[older.0 as usize].newer = newer,
            None => list.oldest = newer,
        }
        match newer {
            Some(newer) => self.pages[newer.0 as usize].older = older,
            None => list.newest = older,
        }
    }

    #[cfg(feature = "internals")]
    pub fn audit(&self, held: impl Iterator<Item = PageId>, tree: &PrefixTree) {
        let mut holders = vec![0; self.pages.len()];
        for id in held {
            holders[id.0 as usize] += 1;
        }
        let mut published = 0;
        let mut pinned = 0;
        for tier in Tier::ALL {
            let frames = &self.frames[tier];
            frames.audit();
            let mut idle = 0;
            for frame in 0..frames.len() {
                let Some(id) = frames.page(frame) else { continue };
                let page = &self.pages[id.0 as usize];
                assert_eq!(page.place, Place { tier, frame });
                assert_eq!(page.holders, std::mem::take(&mut holders[id.0 as usize]), "a reference count is wrong");
                assert!(page.holders > 0 || (page.published.is_some() && page.writer.is_none()), "a page leaked");
                assert!(page.holders == 0 || tier == Tier::Device, "a held page is off the device");
                assert!(page.pins <= page.holders, "a pinned page is not held");
                assert!(page.published.is_none_or(|published| tree.page(published.node, page.group) == Some(id)));
                idle += usize::from(page.holders == 0);
                published += usize::from(page.published.is_some());
                pinned += usize::from(page.pins > 0);
            }
            let listed = std::iter::successors(self.idle[tier].oldest, |id| self.pages[id.0 as usize].newer).count();
            assert_eq!((self.idle[tier].len, listed), (idle, idle), "the idle list is wrong");
        }
        assert!(holders.iter().all(|&count| count == 0), "a sequence holds a freed page");
        assert_eq!(self.frames.device.used() + self.frames.host.used() + self.unused.len(), self.pages.len());
        assert_eq!(self.totals.pinned, pinned);
        assert_eq!(tree.audit(), published, "the tree names a freed page");
    }
}
