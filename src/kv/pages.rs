//! Pages and the frames that they occupy: reference counts, the two tiers, and eviction order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::tree::{NodeId, PrefixTree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Where passes run.
    Device,
    /// RAM beside a GPU, for idle pages.
    Host,
}

/// Room for one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub tier: Tier,
    pub frame: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Only from memory that nothing else uses.
    Spare,
    /// Also at the cost of moving weights to a slower tier.
    Pressing,
}

/// The bytes behind the frames.
pub trait PageMemory {
    /// Adds frames at the end of a tier and returns how many; 0 if there is no room.
    fn grow(&mut self, tier: Tier, need: Need) -> usize;

    /// The most device frames that the budget allows.
    fn frame_limit(&self) -> usize;

    /// Copies may be put off, but happen in order and before the next pass.
    fn copy(&mut self, from: Place, to: Place);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    pub held: usize,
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

struct Page {
    place: Place,
    group: usize,
    holders: u32,
    /// The node that publishes it, and for how many tokens.
    published: Option<(NodeId, usize)>,
    /// The serial of the sequence that may append to it.
    writer: Option<u64>,
    older: Option<PageId>,
    newer: Option<PageId>,
}

#[derive(Default)]
struct Frames {
    pages: Vec<Option<PageId>>,
    /// Lowest first, so that the end of the tier empties.
    free: BinaryHeap<Reverse<usize>>,
    oldest_idle: Option<PageId>,
    newest_idle: Option<PageId>,
    idle: usize,
}

pub struct Pages {
    pages: Vec<Page>,
    unused: Vec<PageId>,
    tiers: [Frames; 2],
    pub idle_allowance: usize,
    totals: PageCounts,
}

impl Pages {
    pub fn new(idle_allowance: usize) -> Self {
        Self {
            pages: Vec::new(),
            unused: Vec::new(),
            tiers: Default::default(),
            idle_allowance,
            totals: PageCounts::default(),
        }
    }

    pub fn counts(&self) -> PageCounts {
        let [device, host] = &self.tiers;
        let held = device.pages.len() - device.free.len() - device.idle;
        PageCounts { held, idle: device.idle, on_host: host.idle, frames: device.pages.len(), ..self.totals }
    }

    pub fn place(&self, page: PageId) -> Place {
        self.pages[page.0 as usize].place
    }

    fn page(&mut self, page: PageId) -> &mut Page {
        &mut self.pages[page.0 as usize]
    }

    /// A device page held and writable by one sequence.
    pub fn create(
        &mut self,
        group: usize,
        writer: u64,
        tree: &mut PrefixTree,
        memory: &mut dyn PageMemory,
    ) -> Option<PageId> {
        let place = self.take_frame(Tier::Device, tree, memory)?;
        let page = Page { place, group, holders: 1, published: None, writer: Some(writer), older: None, newer: None };
        let id = self.unused.pop().unwrap_or(PageId(self.pages.len() as u32));
        match self.pages.get_mut(id.0 as usize) {
            Some(slot) => *slot = page,
            None => self.pages.push(page),
        }
        self.tiers[Tier::Device as usize].pages[place.frame] = Some(id);
        Some(id)
    }

    pub fn hold(&mut self, id: PageId) {
        if self.page(id).holders == 0 {
            self.unlink(id);
        }
        self.page(id).holders += 1;
    }

    pub fn release(&mut self, id: PageId, serial: u64) {
        let page = self.page(id);
        page.writer.take_if(|writer| *writer == serial);
        page.holders -= 1;
        match (page.holders, page.published) {
            (0, Some(_)) => self.link(id),
            (0, None) => self.destroy(id),
            _ => {}
        }
    }

    /// Whether a sequence may append at `offset`: it is the writer, or nobody is and nothing published lies there.
    pub fn claim(&mut self, id: PageId, serial: u64, offset: usize) -> bool {
        let page = self.page(id);
        if page.published.is_none_or(|(_, tokens)| tokens <= offset) {
            return *page.writer.get_or_insert(serial) == serial;
        }
        false
    }

    /// Moves a held page to a node for more of its tokens.
    pub fn publish(&mut self, id: PageId, node: NodeId, tokens: usize, tree: &mut PrefixTree) {
        let page = self.page(id);
        if page.published.is_some_and(|(_, before)| before >= tokens) {
            return;
        }
        tree.set_page(node, page.group, Some(id));
        if let Some((shorter, _)) = page.published.replace((node, tokens)) {
            tree.set_page(shorter, page.group, None);
            tree.prune(shorter);
        }
    }

    /// The page must be held.
    pub fn bring_to_device(&mut self, id: PageId, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> bool {
        let Some(place) = self.take_frame(Tier::Device, tree, memory) else { return false };
        self.relocate(id, place, memory);
        self.totals.swapped_in += 1;
        true
    }

    pub fn drop_idle(&mut self, tree: &mut PrefixTree) {
        while let Some(id) = self.tiers.iter().find_map(|tier| tier.oldest_idle) {
            self.unlink(id);
            self.forget(id, tree);
        }
    }

    pub fn shrink(&mut self, tier: Tier, frames: usize, tree: &mut PrefixTree, memory: &mut dyn PageMemory) {
        let used = |pages: &Self| pages.tiers[tier as usize].pages.len() - pages.tiers[tier as usize].free.len();
        while used(self) > frames {
            assert!(self.evict(tier, tree, memory), "held pages fit in the frames that remain");
        }
        for frame in frames..self.tiers[tier as usize].pages.len() {
            if let Some(id) = self.tiers[tier as usize].pages[frame] {
                let Reverse(frame) = self.tiers[tier as usize].free.pop().expect("a lower frame is free");
                self.relocate(id, Place { tier, frame }, memory);
            }
        }
        self.tiers[tier as usize].pages.truncate(frames);
        self.tiers[tier as usize].free.retain(|free| free.0 < frames);
    }

    fn take_frame(&mut self, tier: Tier, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> Option<Place> {
        if self.tiers[tier as usize].free.is_empty() {
            let keeps_idle = tier == Tier::Host || self.tiers[tier as usize].idle < self.idle_allowance.max(1);
            let _ = (keeps_idle && self.grow(tier, Need::Spare, memory)) || self.evict(tier, tree, memory);
        }
        self.tiers[tier as usize].free.pop().map(|Reverse(frame)| Place { tier, frame })
    }

    pub fn grow(&mut self, tier: Tier, need: Need, memory: &mut dyn PageMemory) -> bool {
        let (frames, added) = (&mut self.tiers[tier as usize], memory.grow(tier, need));
        frames.free.extend((frames.pages.len()..frames.pages.len() + added).map(Reverse));
        frames.pages.resize(frames.pages.len() + added, None);
        added > 0
    }

    /// Frees the frame of a tier's least recently used idle page.
    fn evict(&mut self, tier: Tier, tree: &mut PrefixTree, memory: &mut dyn PageMemory) -> bool {
        let Some(id) = self.tiers[tier as usize].oldest_idle else { return false };
        self.unlink(id);
        if let Some(place) = (tier == Tier::Device).then(|| self.take_frame(Tier::Host, tree, memory)).flatten() {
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
        self.vacate(from);
        self.tiers[to.tier as usize].pages[to.frame] = Some(id);
    }

    fn forget(&mut self, id: PageId, tree: &mut PrefixTree) {
        let page = self.page(id);
        if let Some((node, _)) = page.published.take() {
            tree.set_page(node, page.group, None);
            tree.prune(node);
        }
        self.destroy(id);
    }

    fn destroy(&mut self, id: PageId) {
        self.vacate(self.place(id));
        self.unused.push(id);
    }

    fn vacate(&mut self, place: Place) {
        let frames = &mut self.tiers[place.tier as usize];
        frames.pages[place.frame] = None;
        frames.free.push(Reverse(place.frame));
    }

    /// Makes the page its tier's most recently used idle page.
    fn link(&mut self, id: PageId) {
        let frames = &mut self.tiers[self.pages[id.0 as usize].place.tier as usize];
        let older = frames.newest_idle.replace(id);
        frames.idle += 1;
        *older.map_or(&mut frames.oldest_idle, |older| &mut self.pages[older.0 as usize].newer) = Some(id);
        (self.page(id).older, self.page(id).newer) = (older, None);
    }

    fn unlink(&mut self, id: PageId) {
        let Page { older, newer, place, .. } = *self.page(id);
        let frames = &mut self.tiers[place.tier as usize];
        frames.idle -= 1;
        *older.map_or(&mut frames.oldest_idle, |older| &mut self.pages[older.0 as usize].newer) = newer;
        *newer.map_or(&mut frames.newest_idle, |newer| &mut self.pages[newer.0 as usize].older) = older;
    }

    pub fn audit(&self, held: impl Iterator<Item = PageId>, tree: &PrefixTree) {
        let mut holders = vec![0; self.pages.len()];
        held.for_each(|id| holders[id.0 as usize] += 1);
        let (mut live, mut published) = (0, 0);
        for (tier, frames) in [Tier::Device, Tier::Host].into_iter().zip(&self.tiers) {
            assert!(frames.free.iter().all(|free| frames.pages[free.0].is_none()), "a used frame is listed as free");
            assert_eq!(frames.free.len(), frames.pages.iter().filter(|page| page.is_none()).count(), "a frame leaked");
            let mut idle = 0;
            for (frame, id) in frames.pages.iter().enumerate().filter_map(|(frame, id)| Some((frame, (*id)?))) {
                let page = &self.pages[id.0 as usize];
                assert_eq!(page.place, Place { tier, frame });
                assert_eq!(page.holders, std::mem::take(&mut holders[id.0 as usize]), "a reference count is wrong");
                assert!(page.holders > 0 || (page.published.is_some() && page.writer.is_none()), "a page leaked");
                assert!(page.holders == 0 || tier == Tier::Device, "a held page is off the device");
                assert!(page.published.is_none_or(|(node, _)| tree.page(node, page.group) == Some(id)));
                idle += usize::from(page.holders == 0);
                published += usize::from(page.published.is_some());
                live += 1;
            }
            let listed = std::iter::successors(frames.oldest_idle, |id| self.pages[id.0 as usize].newer).count();
            assert_eq!((frames.idle, listed), (idle, idle), "the idle list is wrong");
        }
        assert!(holders.iter().all(|&count| count == 0), "a sequence holds a freed page");
        assert_eq!(live + self.unused.len(), self.pages.len());
        assert_eq!(tree.audit(), published, "the tree names a freed page");
    }
}
