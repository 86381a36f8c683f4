//! A model's tensors, grouped into the units that move between tiers.

use std::ops::Range;

use crate::backend::{Address, Bundle};
use crate::model::{Expert, Op, Program, TensorId};
use crate::tier::{BANK_SLOTS, ExpertBank, ExpertCache};
use crate::weights::Tensor;

pub struct Unit {
    pub bundle: Bundle,
    ids: Vec<TensorId>,
    pub ops: Range<usize>,
}

impl Unit {
    fn new(ids: Vec<TensorId>, tensors: &[Tensor], ops: Range<usize>) -> Self {
        Self { bundle: Bundle::new(ids.iter().map(|id| tensors[id.0 as usize].clone())), ids, ops }
    }

    /// Records where each of its tensors is when the unit starts at `start`.
    pub fn place(&self, start: Address, addresses: &mut [Address]) {
        for (id, offset) in self.ids.iter().zip(self.bundle.offsets()) {
            addresses[id.0 as usize] = start.plus(offset);
        }
    }
}

/// The experts of one op, which all have one size.
pub struct Mixture {
    pub op: usize,
    pub experts: Vec<Unit>,
    /// Index into [`Units::layers`].
    pub first_bank: usize,
}

impl Mixture {
    pub fn expert_bytes(&self) -> usize {
        self.experts[0].bundle.bytes()
    }
}

/// The unit that holds a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TensorUnit {
    /// It is one expert's own, or no op reads it.
    Neither,
    Core,
    Layer(usize),
}

/// By [`TensorId`]. A tensor is a layer's if no op outside that layer reads it.
fn tensor_units(program: &Program, tensors: usize) -> Vec<TensorUnit> {
    let mut units = vec![TensorUnit::Neither; tensors];
    for (index, op) in program.ops.iter().enumerate() {
        let layer = program.layer_ops.iter().position(|ops| ops.contains(&index));
        let reader = layer.map_or(TensorUnit::Core, TensorUnit::Layer);
        let ids = if let Op::Experts(mixture) = op { mixture.common_tensors() } else { op.tensors() };
        for id in ids {
            let unit = &mut units[id.0 as usize];
            let has_other_reader = *unit != TensorUnit::Neither && *unit != reader;
            *unit = if has_other_reader { TensorUnit::Core } else { reader };
        }
    }
    units
}

pub struct Units {
    /// What never leaves the device.
    pub core: Unit,
    /// The layers without their experts, and then the banks, each with the experts that it starts with.
    pub layers: Vec<Unit>,
    pub banks: Vec<ExpertBank>,
    pub mixtures: Vec<Mixture>,
}

impl Units {
    pub fn new(program: &Program, tensors: &[Tensor]) -> Self {
        let layer_ops = &program.layer_ops;
        let owners = tensor_units(program, tensors.len());
        let unit = |wanted: TensorUnit, ops: Range<usize>| {
            let owned = (0..tensors.len()).filter(|&id| owners[id] == wanted);
            Unit::new(owned.map(|id| TensorId(id as u32)).collect(), tensors, ops)
        };
        let mut units = Self {
            core: unit(TensorUnit::Core, 0..program.ops.len()),
            layers: layer_ops
                .iter()
                .enumerate()
                .map(|(layer, ops)| unit(TensorUnit::Layer(layer), ops.clone()))
                .collect(),
            banks: Vec::new(),
            mixtures: Vec::new(),
        };
        for (layer, ops) in layer_ops.iter().enumerate() {
            for op in ops.clone() {
                if let Op::Experts(mixture) = &program.ops[op] {
                    units.add_mixture(layer, op, &mixture.experts, tensors);
                }
            }
        }
        units
    }

    fn add_mixture(&mut self, layer: usize, op: usize, experts: &[Expert], tensors: &[Tensor]) {
        let unit =
            |experts: &[Expert]| Unit::new(experts.iter().flat_map(Expert::tensors).collect(), tensors, op..op + 1);
        self.mixtures.push(Mixture {
            op,
            experts: experts.chunks(1).map(unit).collect(),
            first_bank: self.layers.len(),
        });
        for index in 0..experts.len().div_ceil(BANK_SLOTS) {
            self.layers.push(unit(&experts[ExpertCache::bank(experts.len(), index)]));
            self.banks.push(ExpertBank { layer, index });
        }
    }

    pub fn core_bytes(&self) -> usize {
        self.core.bundle.bytes()
    }

    pub fn layer_bytes(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.bundle.bytes())
    }

    pub fn slot_bytes(&self) -> usize {
        self.layer_bytes().take(self.layers.len() - self.banks.len()).max().unwrap_or(0)
    }

    /// A second slot lets one layer arrive while another runs, where copies can overlap compute.
    pub fn ring_slots(has_host_tier: bool) -> usize {
        1 + usize::from(has_host_tier)
    }

    /// The ring's buffer ends with the overflow for experts.
    pub fn overflow_offset(&self, has_host_tier: bool) -> usize {
        Self::ring_slots(has_host_tier) * self.slot_bytes()
    }

    pub fn ring_bytes(&self, has_host_tier: bool) -> usize {
        let overflow = self.mixtures.iter().map(|mixture| mixture.experts.len() * mixture.expert_bytes()).max();
        self.overflow_offset(has_host_tier) + overflow.unwrap_or(0)
    }
}
