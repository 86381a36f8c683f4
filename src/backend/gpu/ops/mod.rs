//! Turns a pass's ops into commands.
//!
//! Encoding enqueues nothing. It follows what each command will leave in the scratch areas, so that an input which is
//! already packed is not packed again.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod attention;
mod encoder;
mod experts;
mod products;
mod rows;

use bytemuck::Pod;

use super::args::{Form, Rows};
use super::buffers::Buffers;
use super::commands::{Action, Command};
use super::device::HostAddress;
use super::kernels::{Choices, Kernel, Kernels, Launch};
use super::pacing::Work;
use super::scratch::{Area, Scratch, padded};
use super::tables::Tables;
use crate::Result;
use crate::backend::{Pass, Stream};
use crate::model::{Matrix, Norm, Op, ProjectInput, TensorId, Vector};
use crate::weights::packed::Layout;

/// Rows of floats, and how they are normalized on their way into a product.
#[derive(Clone, Copy, PartialEq)]
struct Source {
    area: Area,
    norm: Option<Norm>,
}

/// What the commands so far leave behind.
#[derive(Default)]
pub struct State {
    op: usize,
    /// The rows that are left in the residual.
    rows: usize,
    /// Whether rows have been dropped, which moves the others.
    is_gathered: bool,
    /// What [`Area::Input`] holds, and the form that it is packed in.
    input: Option<(Source, Form)>,
    /// The same for [`Area::Handoff`].
    handoff: Option<(ProjectInput, Form)>,
    /// How many experts each row is routed to.
    chosen: usize,
    /// The length of a row of layer inputs.
    layer_inputs: usize,
}

pub struct CommandEncoder<'a> {
    pub kernels: &'a dyn Kernels,
    pub buffers: &'a Buffers,
    pub scratch: &'a Scratch,
    pub tables: &'a Tables,
    pub pass: Pass<'a>,
    pub multiprocessors: usize,
    pub choices: Choices,
    /// Whether layers in RAM stay there, but for the tensors that kernels need.
    pub uses_cpu: bool,
    pub commands: &'a mut Vec<Command>,
    pub state: State,
}

impl<'a> CommandEncoder<'a> {
    pub fn encode(&mut self) -> Result<()> {
        self.commands.clear();
        self.state.rows = self.pass.batch.inputs.len();
        while let Some(op) = self.pass.program.ops.get(self.state.op).filter(|_| self.state.rows > 0) {
            self.encode_op(op)?;
            self.state.op += 1;
        }
        Ok(())
    }

    fn encode_op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Encoder(op) => self.encoder_op(op)?,
            Op::Embed { table, scale } => self.embed(table, *scale)?,
            Op::Qkv(qkv) => self.qkv(qkv)?,
            Op::Attend { layer, is_gated, sinks } => self.attend(*layer, *is_gated, *sinks)?,
            Op::Linear { norm, matrices } => self.linear(*norm, matrices)?,
            Op::DeltaNet(op) => self.delta_net(op)?,
            Op::LayerInputs { norm, table } => self.layer_inputs(*norm, table.data.columns)?,
            Op::GateLayerInput { gate, first, activation } => self.gate_layer_input(*gate, *first, *activation)?,
            Op::Convolution(op) => self.convolution(op)?,
            Op::SharedExpert { down } => self.shared_expert(*down)?,
            Op::Route(routing) => self.route(routing)?,
            Op::Experts(mixture) => self.experts(mixture)?,
            Op::Scale { factor } => self.scale(*factor),
            Op::GateUp { norm, gate, up, activation } => self.gate_up(*norm, [*gate, *up], *activation)?,
            Op::Project { input, matrix, bias, post_norm } => self.project(*input, *matrix, *bias, *post_norm)?,
            Op::KeepOutputRows => self.keep_output_rows(),
            Op::Logits { norm, head } => self.logits(*norm, *head)?,
            Op::CapLogits { cap } => self.cap_logits(*cap),
            Op::Sample => self.sample(),
        }
        Ok(())
    }

    fn push(&mut self, work: Work, action: Action) {
        self.commands.push(Command { op: self.state.op, work, action });
    }

    fn launch<Args: Pod>(&mut self, kernel: Kernel, grid: [usize; 3], args: Args, work: Work) {
        if let Some(launch) = Launch::new(kernel, grid, args) {
            self.push(work, Action::Launch(launch));
        }
    }

    /// Reading and writing this many floats in each row.
    fn row_work(&self, columns: usize) -> Work {
        Work { bytes: 2 * self.state.rows * columns * size_of::<f32>(), multiplies: 0 }
    }

    fn residual(&self) -> Area {
        if self.state.is_gathered { Area::Kept } else { Area::Residual }
    }

    fn rows(&mut self, Source { area, norm }: Source, columns: usize) -> Result<Rows> {
        Ok(Rows {
            data: self.scratch.address(area),
            norm: self.vector(norm.map(|norm| norm.weight))?,
            columns: columns as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        })
    }

    fn table(&self, offset: u64) -> u64 {
        self.scratch.address(Area::Tables) + offset
    }

    /// Null for `None`.
    fn vector(&mut self, vector: Option<Vector>) -> Result<u64> {
        vector.map_or(Ok(0), |vector| self.tensor(vector.id, padded(vector.len) * size_of::<f32>()))
    }

    fn tensor(&mut self, id: TensorId, bytes: usize) -> Result<u64> {
        let to = self.buffers.on_device(self.pass.tensors[id.0 as usize], bytes)?;
        if let Some(from) = self.in_ram(id, bytes)? {
            self.push(Work { bytes, multiplies: 0 }, Action::Upload { from, to, bytes });
        }
        Ok(to)
    }

    fn stream_of(&self, op: usize) -> Option<&'a Stream> {
        let streams = self.pass.streams;
        streams.get(streams.partition_point(|stream| stream.ops.end <= op)).filter(|stream| stream.ops.start <= op)
    }

    /// Where a tensor is, if it belongs to this op's layer and that stays in RAM for this pass.
    fn in_ram(&self, id: TensorId, bytes: usize) -> Result<Option<HostAddress>> {
        let at = self.pass.tensors[id.0 as usize];
        let stream = self.stream_of(self.state.op).filter(|stream| self.uses_cpu && stream.to.buffer == at.buffer);
        let from = stream.and_then(|stream| Some(stream.from?.plus(at.offset.checked_sub(stream.to.offset)?)));
        from.map(|from| self.buffers.on_host(from, bytes)).transpose()
    }
}

pub fn matrix_bytes(matrix: &Matrix) -> usize {
    Layout::new(matrix.kind, matrix.columns).matrix_bytes(matrix.rows)
}

/// What an op's dense matrices multiply.
#[derive(Clone, Copy)]
enum DenseInput {
    /// The residual, after this norm if there is one.
    Residual(Option<Norm>),
    /// What an earlier op has made, or nothing if the op has no such matrices.
    Other,
}

/// The matrices that multiply every row.
pub fn dense_matrices(op: &Op) -> impl Iterator<Item = &Matrix> {
    dense_products(op).0
}

fn dense_products(op: &Op) -> (impl Iterator<Item = &Matrix>, DenseInput) {
    use DenseInput::{Other, Residual};
    let (first, second, input): (&[Matrix], _, _) = match op {
        Op::Encoder(op) => (op.matrices(), None, Residual(None)),
        Op::Qkv(qkv) => (&qkv.matrices, None, Residual(Some(qkv.norm))),
        Op::Linear { norm, matrices } => (matrices, None, Residual(*norm)),
        Op::GateLayerInput { gate, .. } => (std::slice::from_ref(gate), None, Residual(None)),
        Op::GateUp { norm, gate, up, .. } => (std::slice::from_ref(gate), Some(up), Residual(Some(*norm))),
        Op::Logits { norm, head } => (std::slice::from_ref(head), None, Residual(Some(*norm))),
        Op::Convolution(op) => (&op.matrices, None, Residual(Some(op.norm))),
        Op::Project { matrix, .. } | Op::SharedExpert { down: matrix } => (std::slice::from_ref(matrix), None, Other),
        Op::Embed { .. }
        | Op::Attend { .. }
        | Op::DeltaNet(_)
        | Op::LayerInputs { .. }
        | Op::Route { .. }
        | Op::Experts { .. }
        | Op::Scale { .. }
        | Op::KeepOutputRows
        | Op::CapLogits { .. }
        | Op::Sample => (&[], None, Other),
    };
    (first.iter().chain(second), input)
}
