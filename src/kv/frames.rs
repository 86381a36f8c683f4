//! Frames: the places, on the device and in RAM, that each hold one page.
//!
//! A frame is marked free exactly when it holds no page. Frames are added and removed only at the end of a tier.

use std::ops::{Index, IndexMut};

use super::chunked::Chunked;
use super::pages::PageId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Where passes run.
    Device,
    /// RAM beside a GPU, for idle pages.
    Host,
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::Device, Self::Host];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerTier<T> {
    pub device: T,
    pub host: T,
}

impl<T> Index<Tier> for PerTier<T> {
    type Output = T;

    fn index(&self, tier: Tier) -> &T {
        match tier {
            Tier::Device => &self.device,
            Tier::Host => &self.host,
        }
    }
}

impl<T> IndexMut<Tier> for PerTier<T> {
    fn index_mut(&mut self, tier: Tier) -> &mut T {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
        }
    }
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

/// One tier's frames, and the page in each.
#[derive(Default)]
pub struct Frames {
    pages: Chunked<Option<PageId>>,
    /// A bit for each frame, set if it is free.
    free_bits: Vec<u64>,
    /// No word before this one has a bit set.
    first_free_word: usize,
    free: usize,
}

impl Frames {
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn used(&self) -> usize {
        self.len() - self.free
    }

    pub fn page(&self, frame: usize) -> Option<PageId> {
        self.pages[frame]
    }

    /// The lowest one, so that the end of the tier empties.
    pub fn find_free(&mut self) -> Option<usize> {
        if self.free == 0 {
            return None;
        }
        while self.free_bits[self.first_free_word] == 0 {
            self.first_free_word += 1;
        }
        Some(self.first_free_word * 64 + self.free_bits[self.first_free_word].trailing_zeros() as usize)
    }

    pub fn occupy(&mut self, frame: usize, page: PageId) {
        self.pages[frame] = Some(page);
        self.mark_taken(frame);
    }

    pub fn vacate(&mut self, frame: usize) {
        self.pages[frame] = None;
        self.free_bits[frame / 64] |= 1 << (frame % 64);
        self.first_free_word = self.first_free_word.min(frame / 64);
        self.free += 1;
    }

    pub fn add_free(&mut self) {
        self.pages.push(None);
        self.free_bits.resize(self.len().div_ceil(64), 0);
        self.vacate(self.len() - 1);
    }

    /// The last frame must be free.
    pub fn remove_last(&mut self) {
        assert_eq!(self.pages.pop(), Some(None), "only a free frame is removed");
        self.mark_taken(self.len());
    }

    fn mark_taken(&mut self, frame: usize) {
        self.free_bits[frame / 64] &= !(1 << (frame % 64));
        self.free -= 1;
    }

    /// Panics unless exactly the empty frames are listed as free.
    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        for (frame, page) in self.pages.iter().enumerate() {
            let is_listed = self.free_bits[frame / 64] >> (frame % 64) & 1 == 1;
            assert_eq!(is_listed, page.is_none(), "frame {frame} is listed wrongly");
            assert!(!is_listed || frame / 64 >= self.first_free_word, "a free frame cannot be found");
        }
        assert_eq!(self.free, self.pages.iter().filter(|page| page.is_none()).count(), "a frame leaked");
    }
}
