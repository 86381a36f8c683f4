//! Brings the weights that a pass waits for: a layer that is only in the file, or the experts that its rows were
//! routed to.

use super::resources::Resources;
use super::weights::Weights;
use crate::Result;
use crate::backend::{Address, Written};
use crate::tier::{BANK_SLOTS, ExpertPlace, Transfer};

/// An expert on its way to a slot, from the file or from another slot.
pub struct Moving {
    transfer: Transfer,
    written: Written,
    copied_bytes: usize,
}

pub enum Fetch {
    Layer { layer: usize, to: Address, written: Written },
    Experts { mixture: usize, moving: Option<Moving> },
}

impl Fetch {
    /// For the pass that has just run the mixture's router. `is_routed` is only room to work in.
    pub fn experts(
        mixture: usize,
        weights: &mut Weights,
        resources: &mut Resources,
        is_routed: &mut Vec<bool>,
    ) -> Result<Self> {
        is_routed.resize(weights.units.mixtures[mixture].experts.len(), false);
        resources.backend.read_routes(is_routed)?;
        let [hits, misses] = weights.expert_caches[mixture].visit(is_routed);
        resources.traffic.hits += hits;
        resources.traffic.misses += misses;
        Ok(Self::Experts { mixture, moving: None })
    }

    /// For traces.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Layer { .. } => "read layer from file",
            Self::Experts { .. } => "fetch experts",
        }
    }

    /// Returns whether there was anything left to bring.
    pub fn piece(&mut self, weights: &mut Weights, resources: &mut Resources, piece_bytes: usize) -> Result<bool> {
        match self {
            Self::Layer { layer, to, written } => {
                Ok(resources.write_piece(&weights.units.layers[*layer].bundle, *to, written, piece_bytes)?.is_some())
            }
            Self::Experts { mixture, moving } => {
                if moving.is_none() {
                    let transfer = weights.expert_caches[*mixture].start_transfer();
                    *moving =
                        transfer.map(|transfer| Moving { transfer, written: Written::default(), copied_bytes: 0 });
                }
                let Some(expert) = moving else { return Ok(false) };
                if !expert.piece(*mixture, weights, resources, piece_bytes)? {
                    weights.expert_caches[*mixture].finish_transfer(expert.transfer);
                    *moving = None;
                }
                Ok(true)
            }
        }
    }
}

impl Moving {
    /// Returns whether there was anything left to move.
    fn piece(
        &mut self,
        mixture: usize,
        weights: &Weights,
        resources: &mut Resources,
        most_bytes: usize,
    ) -> Result<bool> {
        let Transfer { expert, from, to } = self.transfer;
        let bundle = &weights.units.mixtures[mixture].experts[expert].bundle;
        let to = expert_address(weights, mixture, expert, to);
        let Some(from) = from else {
            return Ok(resources.write_piece(bundle, to, &mut self.written, most_bytes)?.is_some());
        };
        let bytes = most_bytes.min(bundle.bytes() - self.copied_bytes);
        if bytes > 0 {
            let from = expert_address(weights, mixture, expert, from);
            resources.backend.copy(from.plus(self.copied_bytes), to.plus(self.copied_bytes), bytes)?;
            resources.traffic.bytes_moved += bytes as u64;
            self.copied_bytes += bytes;
        }
        Ok(bytes > 0)
    }
}

/// Records where each of a mixture's experts is now.
pub fn place_experts(weights: &Weights, mixture: usize, addresses: &mut [Address]) {
    for (expert, unit) in weights.units.mixtures[mixture].experts.iter().enumerate() {
        let place = weights.expert_caches[mixture].place(expert);
        unit.place(expert_address(weights, mixture, expert, place), addresses);
    }
}

fn expert_address(weights: &Weights, mixture: usize, expert: usize, place: ExpertPlace) -> Address {
    let mixture = &weights.units.mixtures[mixture];
    let in_slot = |slot: usize| {
        let bank = weights.layer_start(mixture.first_bank + slot / BANK_SLOTS).expect("a slot in use is in a bank");
        bank.plus(slot % BANK_SLOTS * mixture.expert_bytes())
    };
    match (place, weights.overflow_start()) {
        (ExpertPlace::Slot(slot), _) => in_slot(slot),
        (ExpertPlace::Overflow, Some(overflow)) => overflow.plus(expert * mixture.expert_bytes()),
        // Every slot exists, so this expert will be given one before it is read.
        (ExpertPlace::Overflow, None) => in_slot(0),
    }
}
