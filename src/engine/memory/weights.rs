//! A model's tensors, grouped into the units that move between tiers.

use std::ops::Range;

use crate::backend::Address;
use crate::model::{Op, Program, TensorId};
use crate::weights::{Bundle, Tensor};

pub struct Unit {
    pub bundle: Bundle,
    ids: Vec<TensorId>,
    pub ops: Range<usize>,
}

impl Unit {
    /// Records where each of its tensors is when the unit starts at `start`.
    pub fn place(&self, start: Address, addresses: &mut [Address]) {
        for (id, offset) in self.ids.iter().zip(self.bundle.offsets()) {
            addresses[id.0 as usize] = start.plus(offset);
        }
    }
}

pub struct Weights {
    /// What never leaves the device.
    pub core: Unit,
    pub layers: Vec<Unit>,
    pub tensors: usize,
}

impl Weights {
    pub fn new(program: &Program, tensors: &[Tensor]) -> Self {
        let layer_ops = &program.layer_ops;
        // A tensor is a layer's if no op outside that layer reads it.
        let mut owners: Vec<Option<Option<usize>>> = vec![None; tensors.len()];
        for (op, ids) in program.ops.iter().map(Op::tensors).enumerate() {
            let layer = layer_ops.iter().position(|ops| ops.contains(&op));
            for id in ids {
                let owner = &mut owners[id.0 as usize];
                *owner = Some(layer.filter(|_| owner.is_none_or(|earlier| earlier == layer)));
            }
        }
        let unit = |layer: Option<usize>, ops: Range<usize>| {
            let owned = || (0..tensors.len()).filter(|&id| owners[id] == Some(layer));
            Unit {
                bundle: Bundle::new(owned().map(|id| tensors[id].clone())),
                ids: owned().map(|id| TensorId(id as u32)).collect(),
                ops,
            }
        };
        let layers = layer_ops.iter().enumerate().map(|(layer, ops)| unit(Some(layer), ops.clone())).collect();
        Self { core: unit(None, 0..program.ops.len()), layers, tensors: tensors.len() }
    }

    pub fn core_bytes(&self) -> usize {
        self.core.bundle.bytes()
    }

    pub fn layer_bytes(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.bundle.bytes())
    }

    pub fn slot_bytes(&self) -> usize {
        self.layer_bytes().max().unwrap_or(0)
    }

    /// A second slot lets one layer arrive while another runs, where copies can overlap compute.
    pub fn ring_slots(has_host_tier: bool) -> usize {
        1 + usize::from(has_host_tier)
    }

    pub fn ring_bytes(&self, has_host_tier: bool) -> usize {
        Self::ring_slots(has_host_tier) * self.slot_bytes()
    }
}
