//! The device buffers that ops pass data through. They grow when a pass begins, and never during one.

use super::device::{Device, Region};
use super::kernels::{Form, Picked, Shape, TILE};
use super::tables::Tables;
use crate::Result;
use crate::backend::Pass;
use crate::model::{Matrix, Op};
use crate::weights::BLOCK;

/// Rows of floats are padded to whole blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Area {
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

    pub fn reserve(&mut self, device: &mut Device, pass: Pass, tables: &Tables) -> Result<()> {
        for (region, needed) in self.0.iter_mut().zip(needs(pass, tables)) {
            if needed > region.bytes {
                // Growing by half keeps a lengthening context from allocating again and again.
                let roomy = needed.max(region.bytes + region.bytes / 2);
                device.free(std::mem::take(region))?;
                *region = device.allocate(roomy)?;
            }
        }
        Ok(())
    }
}

fn needs(Pass { program, cache, batch, .. }: Pass, tables: &Tables) -> [usize; AREAS] {
    let mut needs = [0; AREAS];
    let mut need = |area: Area, bytes: usize| needs[area as usize] = needs[area as usize].max(bytes);
    let floats = |rows: usize, columns: usize| rows * padded(columns) * size_of::<f32>();
    // A block reads all its tiles, also those past the last row.
    let packed = |rows: usize, matrix: &Matrix| {
        let block_tokens = if rows <= TILE { TILE } else { Shape::Wide.tokens() };
        rows.next_multiple_of(block_tokens) / TILE * Form::of(matrix.kind).tile_bytes(TILE, matrix.columns)
    };
    let mut rows = batch.inputs.len();
    need(Area::Tables, tables.bytes.len().next_multiple_of(64 << 10));
    need(Area::Residual, floats(rows, program.width));
    for op in &program.ops {
        match op {
            Op::Qkv(qkv) => {
                for (area, matrix) in [Area::Queries, Area::Keys, Area::Values].into_iter().zip(&qkv.matrices) {
                    need(area, floats(rows, matrix.rows));
                    need(Area::Input, packed(rows, matrix));
                }
            }
            Op::Attend { layer, .. } => {
                let heads = program.heads(*layer);
                let results = tables.groups[cache.slots[*layer].group].partials * heads.query;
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
                rows = batch.outputs.len();
                need(Area::Kept, floats(rows, program.width));
            }
            Op::Logits { head, .. } => {
                need(Area::Input, packed(rows, head));
                need(Area::Logits, floats(rows, head.rows));
            }
            Op::Sample => {
                need(Area::Masses, floats(tables.draws, program.vocabulary));
                need(Area::Picks, batch.outputs.len() * size_of::<Picked>());
            }
            _ => {}
        }
    }
    needs
}
