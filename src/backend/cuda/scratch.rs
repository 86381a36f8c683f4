//! The device buffers that ops pass data through. They grow only for a pass larger than was reserved for.

use super::device::{Device, Region, allocated_size};
use super::kernels::{Form, Picked, Shape, TILE};
use super::route::MOST_CPU_ROWS;
use super::tables::Tables;
use crate::Result;
use crate::backend::{Pass, PassShape};
use crate::model::{CacheLayout, Matrix, Op, Program};
use crate::weights::BLOCK;

/// Rows of floats are padded to whole blocks.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Area {
    #[default]
    Residual,
    /// The residual rows that `KeepOutputRows` kept.
    Kept,
    Queries,
    Keys,
    Values,
    Attended,
    Hidden,
    /// A projection on its way to a post-norm.
    Projected,
    Logits,
    Masses,
    /// A product's packed input.
    Input,
    /// `Attended` or `Hidden`, packed for its projection by the kernel that made it.
    Handoff,
    /// The results of products that ran on the CPU.
    Given,
    PartialWeights,
    PartialOutputs,
    Picks,
    Tables,
}

const AREAS: usize = Area::Tables as usize + 1;

/// Floats from one row to the next.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(BLOCK)
}

#[derive(Default)]
pub struct Scratch([Region; AREAS]);

impl Scratch {
    pub fn address(&self, area: Area) -> u64 {
        self.0[area as usize].address
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|region| region.bytes).sum()
    }

    pub fn reserve(&mut self, device: &mut Device, needs: &Needs) -> Result<()> {
        for (region, needed) in self.0.iter_mut().zip(needs.0) {
            if needed > region.bytes {
                // Growing by half keeps a lengthening context from allocating again and again.
                let roomy = allocated_size(needed.max(region.bytes + region.bytes / 2));
                device.free(std::mem::take(region))?;
                *region = device.allocate(roomy)?;
            }
        }
        Ok(())
    }
}

/// The counts in a batch that decide how much scratch it needs.
#[derive(Clone, Copy)]
pub struct Extent {
    rows: usize,
    outputs: usize,
    draws: usize,
    partials: usize,
    table_bytes: usize,
}

impl Extent {
    pub fn of(Pass { batch, .. }: Pass, tables: &Tables) -> Self {
        Self {
            rows: batch.inputs.len(),
            outputs: batch.outputs.len(),
            draws: tables.draws,
            partials: tables.groups.iter().map(|group| group.partials).max().unwrap_or(0),
            table_bytes: tables.bytes.len(),
        }
    }

    pub fn largest(program: &Program, cache: &CacheLayout, shape: PassShape) -> Self {
        let (PassShape { rows, outputs, .. }, table_bytes) = (shape, Tables::most_bytes(program, cache, shape));
        Self { rows, outputs, draws: outputs, partials: shape.partials(), table_bytes }
    }
}

/// Bytes by [`Area`].
pub struct Needs([usize; AREAS]);

impl Needs {
    pub fn new(program: &Program, extent: Extent) -> Self {
        Self(needs(program, extent))
    }

    pub fn bytes(&self) -> usize {
        self.0.into_iter().map(allocated_size).sum()
    }
}

fn needs(program: &Program, Extent { mut rows, outputs, draws, partials, table_bytes }: Extent) -> [usize; AREAS] {
    let mut needs = [0; AREAS];
    let mut need = |area: Area, bytes: usize| needs[area as usize] = needs[area as usize].max(bytes);
    let floats = |rows: usize, columns: usize| rows * padded(columns) * size_of::<f32>();
    // A block reads all its tiles, also those past the last row.
    let packed = |rows: usize, matrix: &Matrix| {
        let block_tokens = if rows <= TILE { TILE } else { Shape::Wide.tokens() };
        rows.next_multiple_of(block_tokens) / TILE * Form::of(matrix.kind).tile_bytes(matrix.columns)
    };
    let cpu_rows = rows.min(MOST_CPU_ROWS);
    need(Area::Tables, table_bytes.next_multiple_of(64 << 10));
    need(Area::Residual, floats(rows, program.width));
    for op in &program.ops {
        need(Area::Given, op.adaptable().map(|matrix| floats(cpu_rows, matrix.rows)).sum());
        op.adaptable()
            .for_each(|matrix| need(Area::Input, cpu_rows.div_ceil(TILE) * Form::F32.tile_bytes(matrix.columns)));
        match op {
            Op::Qkv(qkv) => {
                for (area, matrix) in [Area::Queries, Area::Keys, Area::Values].into_iter().zip(&qkv.matrices) {
                    need(area, floats(rows, matrix.rows));
                    need(Area::Input, packed(rows, matrix));
                }
            }
            Op::Attend { layer, .. } => {
                let heads = program.heads(*layer);
                let results = partials * heads.query;
                need(Area::PartialWeights, results * 2 * size_of::<f32>());
                need(Area::PartialOutputs, results * heads.size * size_of::<f32>());
                need(Area::Attended, floats(rows, heads.query * heads.size));
            }
            Op::GateUp { gate, up, .. } => {
                need(Area::Input, packed(rows, gate).max(packed(rows, up)));
                need(Area::Hidden, floats(rows, gate.rows));
            }
            Op::Project { matrix, post_norm, .. } => {
                need(Area::Input, packed(rows, matrix));
                need(Area::Handoff, packed(rows, matrix));
                need(Area::Projected, post_norm.map_or(0, |_| floats(rows, matrix.rows)));
            }
            Op::KeepOutputRows => {
                rows = outputs;
                need(Area::Kept, floats(rows, program.width));
            }
            Op::Logits { head, .. } => {
                need(Area::Input, packed(rows, head));
                need(Area::Logits, floats(rows, head.rows));
            }
            Op::Sample => {
                need(Area::Masses, floats(draws, program.vocabulary));
                need(Area::Picks, outputs * size_of::<Picked>());
            }
            _ => {}
        }
    }
    needs
}
