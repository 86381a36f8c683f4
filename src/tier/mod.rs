//! What lives on the device, in RAM and only in the model's file, as a state machine that moves no bytes.
//!
//! The device's budget holds the fixed part, the KV slabs, and as many layers as then fit, with a ring for the
//! others to stream through. A pass reads layers in a cycle, where evicting the least recently used would never hit,
//! so the resident set is fixed by priority. Equal priorities leave in an order that spreads the missing layers
//! evenly, which lets each copy overlap the resident layers before it.
//!
//! Experts are not read in a cycle. They lie in *banks* of a few slots each, which take what room the layers leave and
//! move as layers do; [`ExpertCache`] decides by recency which experts are in them.

mod experts;

use std::ops::Range;

pub use experts::{BANK_SLOTS, ExpertCache, ExpertPlace, Transfer};

use crate::kv::{PerTier, Tier};

/// Where a layer's weights are kept, from the fastest place to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Home {
    Device,
    Host,
    File,
}

/// Up to [`BANK_SLOTS`] slots for one layer's experts, which are allocated, moved and freed together.
#[derive(Clone, Copy, Debug)]
pub struct ExpertBank {
    pub layer: usize,
    /// Among that layer's banks.
    pub index: usize,
}

/// The sizes that a model's parts take on a device.
#[derive(Clone, Debug)]
pub struct Footprint {
    /// Embeddings, final norm and output head.
    pub core_bytes: usize,
    pub scratch_bytes: usize,
    /// The layers without their experts, and then the banks, which [`Tiers`] numbers as further layers.
    pub layer_bytes: Vec<usize>,
    pub banks: Vec<ExpertBank>,
    pub ring_bytes: usize,
    pub slab_bytes: usize,
    pub slab_frames: usize,
}

impl Footprint {
    /// The model's own layers.
    pub fn layers(&self) -> usize {
        self.layer_bytes.len() - self.banks.len()
    }

    pub fn bank(&self, layer: usize) -> Option<ExpertBank> {
        layer.checked_sub(self.layers()).map(|bank| self.banks[bank])
    }

    pub fn fixed_bytes(&self) -> usize {
        self.core_bytes + self.scratch_bytes
    }

    pub fn all_layer_bytes(&self) -> usize {
        self.layer_bytes.iter().sum()
    }

    fn least_bytes(&self) -> usize {
        self.fixed_bytes() + self.ring_bytes.min(self.all_layer_bytes())
    }

    pub fn slabs_for(&self, frames: usize) -> usize {
        frames.div_ceil(self.slab_frames)
    }

    /// The smallest device budget that has room for this many KV pages.
    pub fn minimum_bytes(&self, frames: usize) -> usize {
        self.least_bytes().saturating_add(self.slabs_for(frames).saturating_mul(self.slab_bytes))
    }
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    home: Home,
    priority: i32,
    /// The fastest home that the host allows it.
    ceiling: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub layer: usize,
    pub to: Home,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LayerTotals {
    pub count: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub struct Tiers {
    pub footprint: Footprint,
    budget_bytes: PerTier<usize>,
    slabs: PerTier<usize>,
    layers: Vec<Layer>,
    /// Layers, those to keep longest first.
    order: Vec<usize>,
    wanted: Vec<Home>,
}

impl Tiers {
    /// Every layer starts in the file.
    pub fn new(footprint: Footprint, budget_bytes: PerTier<usize>) -> Self {
        let count = footprint.layer_bytes.len();
        let layers = vec![Layer { home: Home::File, priority: 0, ceiling: Home::Device }; count];
        let mut tiers = Self {
            footprint,
            budget_bytes,
            slabs: PerTier::default(),
            layers,
            order: (0..count).collect(),
            wanted: Vec::new(),
        };
        tiers.reorder();
        tiers
    }

    pub fn home(&self, layer: usize) -> Home {
        self.layers[layer].home
    }

    pub fn budget_bytes(&self, tier: Tier) -> usize {
        self.budget_bytes[tier]
    }

    pub fn slabs(&self, tier: Tier) -> usize {
        self.slabs[tier]
    }

    /// The model's layers in a home, and the bytes of those and of the banks there.
    pub fn layers_in(&self, home: Home) -> LayerTotals {
        LayerTotals {
            count: self.layers[..self.footprint.layers()].iter().filter(|layer| layer.home == home).count(),
            bytes: self.sum(|layer| self.home(layer) == home).bytes,
        }
    }

    /// Those of the model's layers that belong on the device with all their banks.
    pub fn wanted_whole(&self) -> usize {
        let is_whole = |&layer: &usize| self.with_banks(layer).all(|part| self.wanted[part] == Home::Device);
        (0..self.footprint.layers()).filter(is_whole).count()
    }

    /// Layers that belong on the device under the present budget and KV.
    pub fn wanted_resident(&self) -> usize {
        self.sum(|layer| self.wanted[layer] == Home::Device).count
    }

    pub fn needs_ring(&self) -> bool {
        self.wanted_resident() < self.layers.len()
    }

    pub fn set_budget(&mut self, budget_bytes: PerTier<usize>) {
        self.budget_bytes = budget_bytes;
        self.replan();
    }

    pub fn set_slabs(&mut self, tier: Tier, slabs: usize) {
        self.slabs[tier] = slabs;
        self.replan();
    }

    /// As with requests, lower stays longer.
    pub fn set_priority(&mut self, layers: Range<usize>, priority: i32) {
        for layer in layers {
            self.layers[layer].priority = priority;
        }
        self.reorder();
    }

    pub fn set_ceiling(&mut self, layers: Range<usize>, ceiling: Home) {
        for part in layers.flat_map(|layer| self.with_banks(layer)).collect::<Vec<_>>() {
            self.layers[part].ceiling = ceiling;
        }
        self.replan();
    }

    /// The most slabs that leave room for `resident` layers on the device, or for all that are allowed there.
    pub fn slabs_beside(&self, resident: usize) -> usize {
        let staying = self.order.iter().filter(|&&layer| self.layers[layer].ceiling == Home::Device).take(resident);
        let LayerTotals { count, bytes } = self.totals(staying.copied());
        let ring = if count < self.layers.len() { self.footprint.ring_bytes } else { 0 };
        let weights = (bytes + ring).min(self.footprint.all_layer_bytes());
        self.budget_bytes(Tier::Device).saturating_sub(self.footprint.fixed_bytes() + weights)
            / self.footprint.slab_bytes
    }

    /// [`Tiers::slabs_beside`] the most layers that leave room for `needed` slabs, or beside none.
    pub fn fewest_slabs_from(&self, needed: usize) -> usize {
        let mut fitting = 0;
        let mut too_many = self.layers.len() + 1;
        while fitting + 1 < too_many {
            let middle = usize::midpoint(fitting, too_many);
            if self.slabs_beside(middle) >= needed {
                fitting = middle;
            } else {
                too_many = middle;
            }
        }
        self.slabs_beside(fitting)
    }

    /// Idle pages get only the RAM that layers leave.
    pub fn host_slab_limit(&self) -> usize {
        let layers = self.sum(|layer| self.wanted[layer] == Home::Host).bytes;
        self.budget_bytes(Tier::Host).saturating_sub(layers) / self.footprint.slab_bytes
    }

    /// The next move towards the plan. Those that free room come first, so no budget is passed on the way.
    pub fn next_move(&self) -> Option<Move> {
        let misplaced = || (0..self.layers.len()).filter(|&layer| self.home(layer) != self.wanted[layer]);
        let urgency = |&layer: &usize| match (self.home(layer), self.wanted[layer]) {
            (_, Home::File) => 0,
            (Home::Device, _) => 1,
            (Home::Host, _) => 2,
            (Home::File, _) => 3,
        };
        misplaced().min_by_key(urgency).map(|layer| Move { layer, to: self.wanted[layer] })
    }

    pub fn moved(&mut self, Move { layer, to }: Move) {
        self.layers[layer].home = to;
    }

    fn with_banks(&self, layer: usize) -> impl Iterator<Item = usize> {
        (0..self.layers.len()).filter(move |&part| self.footprint.bank(part).map_or(part, |bank| bank.layer) == layer)
    }

    fn sum(&self, include: impl Fn(usize) -> bool) -> LayerTotals {
        self.totals((0..self.layers.len()).filter(|&layer| include(layer)))
    }

    fn totals(&self, layers: impl Iterator<Item = usize>) -> LayerTotals {
        let mut totals = LayerTotals::default();
        for layer in layers {
            totals.count += 1;
            totals.bytes += self.footprint.layer_bytes[layer];
        }
        totals
    }

    fn reorder(&mut self) {
        // Reversing an index's bits makes every prefix of the order an even spread.
        self.order.sort_by_key(|&part| {
            let bank = self.footprint.bank(part);
            let layer = bank.map_or(part, |bank| bank.layer);
            (bank.is_some(), self.layers[layer].priority, bank.map(|bank| bank.index), layer.reverse_bits())
        });
        self.replan();
    }

    fn replan(&mut self) {
        let footprint = &self.footprint;
        let taken = footprint.fixed_bytes() + self.slabs.device * footprint.slab_bytes;
        let room = self.budget_bytes(Tier::Device).saturating_sub(taken);
        let all = footprint.all_layer_bytes();
        self.wanted.clear();
        self.wanted.resize(self.layers.len(), Home::Device);
        let held_back = self.layers.iter().any(|layer| layer.ceiling != Home::Device);
        // With so few layers that the ring is as large as they are, streaming gains nothing.
        if all <= footprint.ring_bytes || (all <= room && !held_back) {
            return;
        }
        let mut rooms = [room.saturating_sub(footprint.ring_bytes), self.budget_bytes(Tier::Host)];
        for &layer in &self.order {
            let bytes = footprint.layer_bytes[layer];
            let fits = |home: &Home| *home >= self.layers[layer].ceiling && rooms[*home as usize] >= bytes;
            let home = [Home::Device, Home::Host].into_iter().find(fits);
            if let Some(home) = home {
                rooms[home as usize] -= bytes;
            }
            self.wanted[layer] = home.unwrap_or(Home::File);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled([device, host]: [usize; 2], change: impl Fn(&mut Tiers)) -> String {
        let footprint = Footprint {
            core_bytes: 50,
            scratch_bytes: 50,
            layer_bytes: vec![10; 8],
            banks: Vec::new(),
            ring_bytes: 20,
            slab_bytes: 5,
            slab_frames: 1,
        };
        let mut tiers = Tiers::new(footprint, PerTier { device, host });
        change(&mut tiers);
        while let Some(next) = tiers.next_move() {
            tiers.moved(next);
        }
        (0..8).map(|layer| ['D', 'H', 'F'][tiers.home(layer) as usize]).collect()
    }

    #[test]
    fn missing_layers_are_spread_and_fall_through_the_tiers() {
        assert_eq!(settled([180, 0], |_| {}), "DDDDDDDD");
        assert_eq!(settled([160, 20], |_| {}), "DHDFDHDF");
        assert_eq!(settled([120, 0], |_| {}), "FFFFFFFF");
    }

    #[test]
    fn kv_displaces_the_layers_of_least_priority() {
        let grow = |tiers: &mut Tiers| {
            tiers.set_priority(0..3, 1);
            tiers.set_slabs(Tier::Device, 1);
        };
        assert_eq!(settled([180, 100], grow), "HHHDDDDD");
    }

    #[test]
    fn an_evicted_layer_stays_out_though_there_is_room() {
        assert_eq!(settled([1000, 100], |tiers| tiers.set_ceiling(2..3, Home::Host)), "DDHDDDDD");
        assert_eq!(settled([1000, 100], |tiers| tiers.set_ceiling(2..3, Home::File)), "DDFDDDDD");
    }
}
