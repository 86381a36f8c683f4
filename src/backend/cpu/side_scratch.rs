//! The buffers that only some families' ops work in: side products, layer inputs and routes to experts.

use bytemuck::{Pod, Zeroable};

use super::kernels::delta_rule::Token;
use super::memory::Region;
use super::scratch::{attention_task_columns, padded};
use super::simd::LANES;
use crate::Result;
use crate::model::{EncoderOp, Matrix, Op, Program, Routing, SIDES};

/// Multiply-adds of a state's elements that keep a task of the delta rule near 40 µs on one Zen 5 core.
const DELTA_TASK_WORK: usize = 48 * 128 * 128;

/// One row's way to one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Route {
    pub expert: u32,
    pub weight: f32,
    /// Its place when all routes are sorted by expert.
    pub slot: u32,
}

/// The slots `first..end`, which all belong to one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SlotRun {
    pub expert: u32,
    pub first: u32,
    pub end: u32,
}

#[derive(Default)]
pub struct SideScratch {
    /// Each `[row][padded rows of its matrix]`.
    pub products: [Region<f32>; SIDES],
    /// `[row of the batch][every layer's input]`.
    pub layer_inputs: Region<f32>,
    pub layer_inputs_len: usize,
    pub kept_rows: Vec<usize>,
    /// `[row][chosen]`, in ascending order of expert.
    pub routes: Region<Route>,
    pub chosen: usize,
    /// Expert `e` has the slots `first_slots[e]..first_slots[e + 1]`.
    pub first_slots: Region<u32>,
    /// The slots, cut into runs for tasks.
    pub runs: Region<SlotRun>,
    /// How many runs there are, as its one element.
    pub run_count: Region<usize>,
    /// `[slot][padded width]`.
    pub expert_outputs: Region<f32>,
}

impl SideScratch {
    pub fn bytes(&self) -> usize {
        let floats = self.products.iter().chain([&self.layer_inputs, &self.expert_outputs]);
        floats.map(Region::bytes).sum::<usize>() + self.routes.bytes() + self.first_slots.bytes() + self.runs.bytes()
    }

    fn reserve_products(&mut self, matrices: &[Matrix], rows: usize) -> Result<()> {
        self.products.iter_mut().zip(matrices).try_for_each(|(side, matrix)| side.reserve(rows * padded(matrix.rows)))
    }

    pub fn reserve(&mut self, op: &Op, rows: usize, width: usize) -> Result<()> {
        match *op {
            Op::Linear { ref matrices, .. } => self.reserve_products(matrices, rows),
            Op::Convolution(ref op) => self.reserve_products(&op.matrices, rows),
            Op::LayerInputs { ref table, .. } => {
                self.layer_inputs_len = table.data.columns;
                self.layer_inputs.reserve(rows * table.data.columns)
            }
            Op::Route(Routing { experts, chosen, .. }) => {
                self.chosen = chosen;
                self.routes.reserve(rows * chosen)?;
                self.first_slots.reserve(experts + 1)?;
                self.runs.reserve(rows * chosen)?;
                self.run_count.reserve(1)?;
                self.expert_outputs.reserve(rows * chosen * padded(width))
            }
            Op::Encoder(EncoderOp::Attend { ref matrices, .. }) => {
                self.products[..matrices.len()].iter_mut().try_for_each(|side| side.reserve(rows * padded(width)))
            }
            Op::Encoder(_)
            | Op::Embed { .. }
            | Op::Qkv(_)
            | Op::Attend { .. }
            | Op::DeltaNet(_)
            | Op::GateLayerInput { .. }
            | Op::SharedExpert { .. }
            | Op::Experts { .. }
            | Op::Scale { .. }
            | Op::GateUp { .. }
            | Op::Project { .. }
            | Op::KeepOutputRows
            | Op::Logits { .. }
            | Op::CapLogits { .. }
            | Op::Sample => Ok(()),
        }
    }
}

/// The tokens of a span that one task of the delta rule takes.
pub fn delta_task_tokens(shape: crate::model::DeltaShape) -> usize {
    (DELTA_TASK_WORK / (shape.key_size * shape.value_size)).min(Token::MAX_PER_TASK)
}

/// Floats that a thread needs for these ops.
pub fn workspace_len(program: &Program) -> usize {
    let needs = program.ops.iter().map(|op| match op {
        Op::DeltaNet(op) => delta_task_tokens(op.shape) * op.shape.head_channels(),
        Op::Convolution(op) => 2 * op.channels(),
        Op::Route(routing) => 2 * padded(routing.experts),
        Op::LayerInputs { norm, .. } => norm.weight.len,
        Op::Encoder(EncoderOp::Attend { heads, .. }) => LANES * attention_task_columns(*heads),
        Op::Encoder(_)
        | Op::Embed { .. }
        | Op::Qkv(_)
        | Op::Attend { .. }
        | Op::Linear { .. }
        | Op::GateLayerInput { .. }
        | Op::SharedExpert { .. }
        | Op::Experts { .. }
        | Op::Scale { .. }
        | Op::GateUp { .. }
        | Op::Project { .. }
        | Op::KeepOutputRows
        | Op::Logits { .. }
        | Op::CapLogits { .. }
        | Op::Sample => 0,
    });
    needs.fold(0, usize::max)
}
