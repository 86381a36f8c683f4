//! Which of one layer's experts are where, by recency of use.
//!
//! A layer has a *slot* for each expert, but only those in a bank that is in some tier exist, and any expert may be
//! in any of them. A pass that is routed to more experts than have device slots puts the rest in the *overflow*, which
//! has room for them all and is the next layer's after it.

use std::ops::Range;

use super::Home;

/// Slots that are allocated, moved and freed together.
pub const BANK_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertPlace {
    Slot(usize),
    /// The expert's own place there.
    Overflow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub expert: usize,
    /// `None` is the model's file.
    pub from: Option<ExpertPlace>,
    pub to: ExpertPlace,
}

#[derive(Clone, Copy, Default)]
struct Expert {
    slot: Option<usize>,
    last_visit: u64,
    is_in_overflow: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    home: Home,
    expert: Option<usize>,
}

pub struct ExpertCache {
    experts: Vec<Expert>,
    slots: Vec<Slot>,
    visits: u64,
    /// Experts before this one are where the present visit needs them.
    served: usize,
}

impl ExpertCache {
    pub fn new(count: usize) -> Self {
        let slots = vec![Slot { home: Home::File, expert: None }; count];
        Self { experts: vec![Expert::default(); count], slots, visits: 0, served: 0 }
    }

    /// The slots of a bank, which are also the experts that it is filled with when it comes from the file.
    pub fn bank(count: usize, bank: usize) -> Range<usize> {
        bank * BANK_SLOTS..count.min((bank + 1) * BANK_SLOTS)
    }

    pub fn bank_moved(&mut self, bank: usize, to: Home) {
        for slot in Self::bank(self.slots.len(), bank) {
            let from = std::mem::replace(&mut self.slots[slot].home, to);
            if to == Home::File {
                self.empty(slot);
            } else if from == Home::File && self.experts[slot].slot.is_none() {
                self.fill(slot, slot);
            }
        }
    }

    /// Where a pass reads an expert, once it has been fetched.
    pub fn place(&self, expert: usize) -> ExpertPlace {
        self.experts[expert]
            .slot
            .filter(|&slot| self.slots[slot].home == Home::Device)
            .map_or(ExpertPlace::Overflow, ExpertPlace::Slot)
    }

    /// Whether a pass needs nothing fetched, wherever it is routed.
    pub fn is_whole(&self) -> bool {
        self.slots.iter().all(|slot| slot.home == Home::Device && slot.expert.is_some())
    }

    /// Starts a pass's use of the layer. Returns how many of its experts are on the device, and how many are not.
    pub fn visit(&mut self, is_routed: &[bool]) -> [u64; 2] {
        self.visits += 1;
        self.served = 0;
        let mut counts = [0; 2];
        for (expert, &is_routed) in is_routed.iter().enumerate() {
            self.experts[expert].is_in_overflow = false;
            if is_routed {
                self.experts[expert].last_visit = self.visits;
                counts[usize::from(self.place(expert) == ExpertPlace::Overflow)] += 1;
            }
        }
        counts
    }

    /// The next move that the visit needs. Its target counts as empty from now on, so it may be left unfinished.
    pub fn start_transfer(&mut self) -> Option<Transfer> {
        while self.served < self.experts.len() {
            if let Some(transfer) = self.transfer_for(self.served) {
                if let ExpertPlace::Slot(slot) = transfer.to {
                    self.empty(slot);
                }
                return Some(transfer);
            }
            self.served += 1;
        }
        None
    }

    pub fn finish_transfer(&mut self, Transfer { expert, to, .. }: Transfer) {
        match to {
            ExpertPlace::Overflow => self.experts[expert].is_in_overflow = true,
            ExpertPlace::Slot(slot) => self.fill(slot, expert),
        }
    }

    /// A missing expert takes the place of the least recently used, which goes down to the host if it can.
    fn transfer_for(&self, expert: usize) -> Option<Transfer> {
        let Expert { slot: host_slot, last_visit, is_in_overflow } = self.experts[expert];
        if last_visit != self.visits || self.place(expert) != ExpertPlace::Overflow {
            return None;
        }
        // One from the host goes by way of the overflow, which frees its slot for the expert that it displaces.
        let Some(target) = self.stalest(Home::Device, self.visits).filter(|_| is_in_overflow || host_slot.is_none())
        else {
            return (!is_in_overflow).then_some(Transfer {
                expert,
                from: host_slot.map(ExpertPlace::Slot),
                to: ExpertPlace::Overflow,
            });
        };
        let demotion = self.slots[target].expert.and_then(|displaced| {
            let below = host_slot.or_else(|| self.stalest(Home::Host, self.experts[displaced].last_visit))?;
            Some(Transfer { expert: displaced, from: Some(ExpertPlace::Slot(target)), to: ExpertPlace::Slot(below) })
        });
        demotion.or(Some(Transfer {
            expert,
            from: is_in_overflow.then_some(ExpertPlace::Overflow),
            to: ExpertPlace::Slot(target),
        }))
    }

    /// An empty slot in a tier, or else the one that was least recently used, if that was before `visit`.
    fn stalest(&self, home: Home, visit: u64) -> Option<usize> {
        let last_visit = |slot: &usize| self.slots[*slot].expert.map(|expert| self.experts[expert].last_visit);
        let stalest = (0..self.slots.len()).filter(|&slot| self.slots[slot].home == home).min_by_key(last_visit);
        stalest.filter(|slot| last_visit(slot) < Some(visit))
    }

    fn empty(&mut self, slot: usize) {
        if let Some(expert) = self.slots[slot].expert.take() {
            self.experts[expert].slot = None;
        }
    }

    fn fill(&mut self, slot: usize, expert: usize) {
        if let Some(old) = self.experts[expert].slot.replace(slot) {
            self.slots[old].expert = None;
        }
        self.slots[slot].expert = Some(expert);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: usize = 30;

    /// What each slot and each place in the overflow really holds.
    struct Bytes {
        cache: ExpertCache,
        held: [[Option<usize>; COUNT]; 2],
        file_reads: usize,
    }

    impl Bytes {
        fn new(homes: [Home; 4]) -> Self {
            let mut bytes = Self { cache: ExpertCache::new(COUNT), held: [[None; COUNT]; 2], file_reads: 0 };
            for (bank, home) in homes.into_iter().enumerate() {
                bytes.move_bank(bank, home);
            }
            bytes
        }

        fn move_bank(&mut self, bank: usize, to: Home) {
            for slot in ExpertCache::bank(COUNT, bank) {
                if to == Home::File || self.cache.slots[slot].home == Home::File {
                    self.held[0][slot] = (to != Home::File).then_some(slot);
                }
            }
            self.cache.bank_moved(bank, to);
        }

        fn at(&mut self, place: ExpertPlace, expert: usize) -> &mut Option<usize> {
            match place {
                ExpertPlace::Slot(slot) => &mut self.held[0][slot],
                ExpertPlace::Overflow => &mut self.held[1][expert],
            }
        }

        /// Gives up in the middle of the transfer after `patience` whole ones.
        fn pass(&mut self, routed: &[usize], patience: usize) -> [u64; 2] {
            self.held[1] = [None; COUNT];
            let counts = self.cache.visit(&std::array::from_fn::<_, COUNT, _>(|expert| routed.contains(&expert)));
            for done in 0.. {
                let Some(transfer @ Transfer { expert, from, to }) = self.cache.start_transfer() else { break };
                *self.at(to, expert) = None;
                if done == patience {
                    return counts;
                }
                self.file_reads += usize::from(from.is_none());
                *self.at(to, expert) = from.map_or(Some(expert), |from| *self.at(from, expert));
                self.cache.finish_transfer(transfer);
            }
            for &expert in routed.iter() {
                assert_eq!(*self.at(self.cache.place(expert), expert), Some(expert));
            }
            counts
        }
    }

    #[test]
    fn routed_experts_arrive_whatever_moves_or_is_abandoned() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = Bytes::new([Home::File; 4]);
        for _ in 0..20_000 {
            if rng.u8(..10) == 0 {
                bytes.move_bank(rng.usize(..4), [Home::Device, Home::Host, Home::File][rng.usize(..3)]);
            }
            let routed: Vec<usize> = (0..[2, 5, 40][rng.usize(..3)]).map(|_| rng.usize(..COUNT)).collect();
            bytes.pass(&routed, rng.usize(..100));
        }
    }

    #[test]
    fn the_least_recently_used_expert_goes_down_a_tier() {
        let mut bytes = Bytes::new([Home::Device, Home::Host, Home::File, Home::File]);
        assert_eq!(bytes.pass(&[0, 1, 2, 3, 4, 5, 6, 7], usize::MAX), [8, 0]);
        assert_eq!(bytes.pass(&[0, 2, 3, 4, 5, 6, 7], usize::MAX), [7, 0]);
        assert_eq!((bytes.pass(&[20], usize::MAX), bytes.file_reads), ([0, 1], 1));
        assert_eq!(bytes.pass(&[0, 2, 3, 4, 5, 6, 7, 20], usize::MAX), [8, 0]);
        assert_eq!((bytes.pass(&[1], usize::MAX), bytes.file_reads), ([0, 1], 1));
    }
}
