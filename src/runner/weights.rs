//! The owner of a model's weights. It loads them, and moves layers to where [`crate::tier`] wants them, a piece at a
//! time. Room is always freed before it is taken.

use super::budget::Owner;
use super::resources::{Allocation, Resources};
use super::sweep::Sweep;
use super::units::Units;
use crate::backend::{Address, Stream, Written};
use crate::error::error;
use crate::kv::Tier;
use crate::tier::{ExpertCache, Home, Move, Tiers};
use crate::{Error, Result};

/// A buffer that is being filled from the file.
struct Filling {
    /// `None` for the core.
    layer: Option<Move>,
    buffer: Allocation,
    written: Written,
}

pub struct Weights {
    pub units: Units,
    /// One for each of [`Units::mixtures`].
    pub expert_caches: Vec<ExpertCache>,
    has_host_tier: bool,
    core: Option<Allocation>,
    /// Each layer's packed copy, on the device or in RAM.
    layers: Vec<Option<Allocation>>,
    /// Where layers and experts that are not on the device pass through it.
    ring: Option<Allocation>,
    filling: Option<Filling>,
    /// Set while a load only takes and places buffers, which [`Weights::start_sweep`] then fills.
    leaves_filling_to_sweep: bool,
}

impl Weights {
    pub fn new(units: Units, has_host_tier: bool) -> Self {
        Self {
            expert_caches: units.mixtures.iter().map(|mixture| ExpertCache::new(mixture.experts.len())).collect(),
            has_host_tier,
            core: None,
            layers: units.layers.iter().map(|_| None).collect(),
            ring: None,
            filling: None,
            leaves_filling_to_sweep: false,
            units,
        }
    }

    pub fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        let filling = self.filling.as_ref().map(|filling| &filling.buffer);
        self.layers.iter().flatten().chain(&self.core).chain(&self.ring).chain(filling)
    }

    /// Call it before the first move. Weights from a host's read function are then left for [`Weights::start_sweep`].
    pub fn start_loading(&mut self) {
        self.leaves_filling_to_sweep =
            self.units.core.bundle.file_bytes().any(|bytes| bytes.position_in_reader().is_some());
    }

    /// The filling that the load's moves have left undone, if any. Call it when settled.
    pub fn start_sweep(&mut self) -> Option<Sweep> {
        let units = self.units.layers.iter().zip(&self.layers).chain([(&self.units.core, &self.core)]);
        let placed = units.filter_map(|(unit, buffer)| Some((&unit.bundle, buffer.as_ref()?.start())));
        std::mem::take(&mut self.leaves_filling_to_sweep).then(|| Sweep::new(placed))
    }

    pub fn layer_start(&self, layer: usize) -> Option<Address> {
        self.layers[layer].as_ref().map(Allocation::start)
    }

    /// Where experts without a slot in a bank go; `None` if every slot exists.
    pub fn overflow_start(&self) -> Option<Address> {
        Some(self.ring.as_ref()?.start().plus(self.units.overflow_offset(self.has_host_tier)))
    }

    pub fn is_settled(&self, tiers: &Tiers) -> bool {
        let is_whole = self.core.is_some() && self.filling.is_none();
        is_whole && tiers.next_move().is_none() && self.ring.is_some() == tiers.needs_ring()
    }

    /// Takes one step towards the plan. Returns whether there was one to take.
    pub fn move_piece(&mut self, resources: &mut Resources, piece_bytes: usize) -> Result<bool> {
        self.drop_stale_filling(resources);
        let tiers = &resources.budget.tiers;
        if self.filling.is_some() {
            self.fill_piece(resources, piece_bytes)?;
        } else if self.core.is_none() {
            let buffer = resources.allocate(Owner::Weights, Tier::Device, self.units.core_bytes())?;
            self.filling = Some(Filling { layer: None, buffer, written: Written::default() });
        } else if let Some(ring) = self.ring.take_if(|_| !tiers.needs_ring()) {
            resources.free(ring);
        } else if let Some(next) = tiers.next_move() {
            self.start_move(resources, next)?;
        } else if self.ring.is_none() && tiers.needs_ring() {
            let had_layers = tiers.wanted_resident() > 0;
            let bytes = self.units.ring_bytes(self.has_host_tier);
            self.ring = resources.try_allocate(Owner::Weights, Tier::Device, bytes)?;
            if self.ring.is_none() && !had_layers {
                return Err(no_room_for_a_layer(resources));
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Moves out at once what the plan no longer has in a tier, until there is room for `bytes`.
    pub fn make_room(&mut self, resources: &mut Resources, tier: Tier, bytes: usize) -> Result<()> {
        self.drop_stale_filling(resources);
        while !resources.budget.has_room_for(tier, bytes) {
            let tiers = &resources.budget.tiers;
            let Some(demotion) = tiers.next_move().filter(|next| tiers.home(next.layer) < next.to) else { break };
            self.start_move(resources, demotion)?;
        }
        Ok(())
    }

    /// Frees one buffer, whatever the plan. Returns whether there was one.
    pub fn free_one(&mut self, resources: &mut Resources) -> bool {
        if let Some(layer) = self.layers.iter().position(Option::is_some) {
            self.finish_move(resources, Move { layer, to: Home::File }, None);
            return true;
        }
        let filling = self.filling.take().map(|filling| filling.buffer);
        let Some(buffer) = filling.or_else(|| self.ring.take()).or_else(|| self.core.take()) else { return false };
        resources.free(buffer);
        true
    }

    fn drop_stale_filling(&mut self, resources: &mut Resources) {
        let is_stale =
            |filling: &mut Filling| filling.layer.is_some() && filling.layer != resources.budget.tiers.next_move();
        if let Some(stale) = self.filling.take_if(is_stale) {
            resources.free(stale.buffer);
        }
    }

    fn fill_piece(&mut self, resources: &mut Resources, piece_bytes: usize) -> Result<()> {
        let Some(Filling { layer, buffer, written }) = &mut self.filling else { return Ok(()) };
        let unit = layer.map_or(&self.units.core, |next| &self.units.layers[next.layer]);
        let is_full = self.leaves_filling_to_sweep
            || resources.write_piece(&unit.bundle, buffer.start(), written, piece_bytes)?.is_none();
        if let Some(Filling { layer, buffer, .. }) = self.filling.take_if(|_| is_full) {
            match layer {
                Some(next) => self.finish_move(resources, next, Some(buffer)),
                None => self.core = Some(buffer),
            }
        }
        Ok(())
    }

    /// Completes the move at once unless it reads the file. One that finds no room is left for a later try.
    fn start_move(&mut self, resources: &mut Resources, next: Move) -> Result<()> {
        let from = self.layer_start(next.layer);
        let bytes = self.units.layers[next.layer].bundle.bytes();
        let tier = if next.to == Home::Device { Tier::Device } else { Tier::Host };
        let fits = resources.budget.has_room_for(tier, resources.budget.tiers.footprint.layer_bytes[next.layer]);
        // Where two layers change places in full tiers, one goes by way of the file.
        if next.to == Home::File || (from.is_some() && !fits) {
            self.finish_move(resources, Move { to: Home::File, ..next }, None);
            return Ok(());
        }
        let Some(buffer) = resources.try_allocate(Owner::Weights, tier, bytes)? else {
            let can_stream = tier == Tier::Host || resources.budget.tiers.needs_ring();
            return if can_stream { Ok(()) } else { Err(no_room_for_a_layer(resources)) };
        };
        let Some(from) = from else {
            self.filling = Some(Filling { layer: Some(next), buffer, written: Written::default() });
            return Ok(());
        };
        if let Err(error) = resources.backend.copy(from, buffer.start(), bytes) {
            resources.free(buffer);
            return Err(error);
        }
        resources.traffic.bytes_moved += bytes as u64;
        self.finish_move(resources, next, Some(buffer));
        Ok(())
    }

    fn finish_move(&mut self, resources: &mut Resources, next: Move, buffer: Option<Allocation>) {
        if let Some(old) = std::mem::replace(&mut self.layers[next.layer], buffer) {
            resources.free(old);
        }
        if next.to < resources.budget.tiers.home(next.layer) {
            resources.traffic.promotions += 1;
        } else {
            resources.traffic.evictions += 1;
        }
        resources.budget.tiers.moved(next);
        if let Some(index) = self.units.mixtures.iter().rposition(|mixture| mixture.first_bank <= next.layer) {
            self.expert_caches[index].bank_moved(next.layer - self.units.mixtures[index].first_bank, next.to);
        }
    }

    /// Says where a pass finds each tensor but the experts', and which layers it must stream. Call it when settled.
    pub fn place(&self, tiers: &Tiers, addresses: &mut [Address], streams: &mut Vec<Stream>) {
        self.units.core.place(self.core.as_ref().expect("settled weights have a core").start(), addresses);
        let slots = Units::ring_slots(self.has_host_tier);
        let slot_bytes = self.units.slot_bytes();
        streams.clear();
        for (index, layer) in self.units.layers[..tiers.footprint.layers()].iter().enumerate() {
            let stored = self.layer_start(index);
            if tiers.home(index) == Home::Device {
                layer.place(stored.expect("a resident layer has a buffer"), addresses);
                continue;
            }
            let ring = self.ring.as_ref().expect("settled weights have a ring for missing layers");
            let to = ring.start().plus(streams.len() % slots * slot_bytes);
            streams.push(Stream { from: stored, to, bytes: layer.bundle.bytes(), ops: layer.ops.clone() });
            layer.place(to, addresses);
        }
    }
}

fn no_room_for_a_layer(resources: &Resources) -> Error {
    error!(OutOfMemory, "{} has no free memory left for even one layer of the model", resources.backend.info().name)
}
