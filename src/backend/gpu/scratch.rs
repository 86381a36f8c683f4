//! The device buffers that ops pass data through. They grow only for a pass larger than was reserved for.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use super::args::{
    CANDIDATES, ExpertTile, Form, MOST_SHARES, Picked, RUN, Route, SPLIT_WARPS, ShareBest, TILE, Tile, Top,
};
use super::device::{Device, Region};
use super::host_layers::MOST_CPU_ROWS;
use super::kernels::Kernels;
use super::ops::dense_matrices;
use super::staging::Staging;
use super::tables::Tables;
use crate::Result;
use crate::backend::{LowRank, Pass, PassShape};
use crate::model::{CacheLayout, EncoderOp, Gating, MAX_ADAPTABLE, Matrix, Op, Program, SIDES, Shared};
use crate::sample::{MAX_TOP_TOKENS, mask_words};
use crate::weights::BLOCK;
use crate::weights::packed::{GROUP, STRIP};

/// Rows of floats are padded to whole blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Area {
    Residual,
    /// The residual rows that `KeepOutputRows` kept.
    Kept,
    LayerInputs,
    KeptLayerInputs,
    Side0,
    Side1,
    Side2,
    Side3,
    Queries,
    Keys,
    Values,
    Attended,
    Hidden,
    /// Rows between two kernels of one op.
    Projected,
    Logits,
    Masses,
    Masks,
    /// What the sampler's blocks leave for the last of a row.
    ShareBests,
    Runs,
    /// A product's packed input.
    Input,
    /// `Attended` or `Hidden`, packed for its projection by the kernel that made it.
    Handoff,
    /// The results of products that ran on the CPU.
    Given,
    /// The sums of each group, in a product whose columns are sliced.
    SlicedParts,
    PartialWeights,
    PartialOutputs,
    /// What adapters make of a product's input.
    Lows,
    /// The delta rule's queries, keys and values.
    Prepared,
    /// A shared expert's output, and the sum of the routed ones on its way to a norm.
    SharedExpert,
    RoutedExperts,
    Routes,
    Places,
    ExpertTiles,
    PooledSums,
    /// Of blocks that have finished. They are zero between kernels.
    Counters,
    Picks,
    Tables,
}

const AREAS: usize = Area::Tables as usize + 1;
pub const QKV_AREAS: [Area; 3] = [Area::Queries, Area::Keys, Area::Values];
pub const SIDE_AREAS: [Area; SIDES] = [Area::Side0, Area::Side1, Area::Side2, Area::Side3];

/// The most tiles that this many routes can take.
pub fn expert_tiles(routes: usize, experts: usize, tile: Tile) -> usize {
    routes.min(routes / tile.tokens() + experts)
}

/// A product's counters are that of its tail, one for each strip in case it is sliced, and then those of its groups.
pub fn first_group_counter(up: &Matrix) -> usize {
    1 + up.rows.div_ceil(STRIP)
}

/// The most strips in a product whose columns are sliced, which bounds the scratch for their parts.
pub fn most_sliced_strips(groups: usize) -> usize {
    match groups {
        0..=1 => 0,
        2..=SPLIT_WARPS => 32,
        _ => 256,
    }
}

/// Floats from one row to the next.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(BLOCK)
}

pub struct Scratch {
    regions: [Region; AREAS],
    zeroed_counter_bytes: usize,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { regions: [Region::default(); AREAS], zeroed_counter_bytes: 0 }
    }
}

impl Scratch {
    pub fn address(&self, area: Area) -> u64 {
        self.regions[area as usize].address
    }

    #[cfg(feature = "internals")]
    pub fn bytes(&self) -> usize {
        self.regions.iter().map(|region| region.bytes).sum()
    }

    pub fn release(&mut self, device: &mut Device) -> Result<()> {
        std::mem::take(self).regions.into_iter().try_for_each(|region| device.free(region))
    }

    pub fn reserve(&mut self, device: &mut Device, staging: &mut Staging, needs: &Needs) -> Result<()> {
        for (region, needed) in self.regions.iter_mut().zip(needs.0) {
            if needed > region.bytes {
                // Growing by half keeps a lengthening context from allocating again and again.
                let roomy = (device.properties.allocated_size)(needed.max(region.bytes + region.bytes / 2));
                let larger = device.allocate(roomy)?;
                device.free(*region)?;
                *region = larger;
            }
        }
        let counters = self.regions[Area::Counters as usize];
        if self.zeroed_counter_bytes < counters.bytes {
            staging.send(device, counters.address, counters.bytes, |out| out.fill(0))?;
            self.zeroed_counter_bytes = counters.bytes;
        }
        Ok(())
    }
}

/// The counts in a batch that decide how much scratch it needs.
#[derive(Clone, Copy)]
pub struct Extent {
    rows: usize,
    kept: usize,
    outputs: usize,
    pooled_ranges: usize,
    own_rows: usize,
    partials: usize,
    table_bytes: usize,
}

impl Extent {
    pub fn of(Pass { batch, .. }: Pass, tables: &Tables) -> Self {
        Self {
            rows: batch.inputs.len(),
            kept: tables.kept_rows,
            outputs: batch.outputs.len(),
            pooled_ranges: batch.pooled_ranges.len(),
            own_rows: tables.own_rows,
            partials: tables.waves.iter().map(|wave| wave.partials.len()).max().unwrap_or(0),
            table_bytes: tables.bytes.len(),
        }
    }

    pub fn largest(program: &Program, cache: &CacheLayout, shape: PassShape) -> Self {
        let PassShape { rows, outputs, .. } = shape;
        let table_bytes = Tables::most_bytes(program, cache, shape);
        Self {
            rows,
            kept: rows,
            outputs,
            pooled_ranges: outputs,
            own_rows: outputs,
            partials: shape.partials(),
            table_bytes,
        }
    }
}

/// Bytes by [`Area`].
pub struct Needs([usize; AREAS]);

impl Needs {
    pub fn new(kernels: &dyn Kernels, program: &Program, extent: Extent) -> Self {
        let mut needs = needs(program, extent);
        if !kernels.finishes_in_last_block() {
            for area in [Area::Counters, Area::SlicedParts, Area::ShareBests, Area::Runs] {
                needs[area as usize] = 0;
            }
        }
        Self(needs)
    }

    pub fn bytes(&self, device: &Device) -> usize {
        self.0.into_iter().map(device.properties.allocated_size).sum()
    }
}

fn needs(program: &Program, extent: Extent) -> [usize; AREAS] {
    let Extent { mut rows, kept, outputs, pooled_ranges, own_rows, partials, table_bytes } = extent;
    let mut needs = [0; AREAS];
    let mut need = |area: Area, bytes: usize| needs[area as usize] = needs[area as usize].max(bytes);
    let floats = |rows: usize, columns: usize| rows * padded(columns) * size_of::<f32>();
    // A block reads all its tiles, also those past the last row.
    let packed = |rows: usize, matrix: &Matrix| {
        rows.next_multiple_of(Tile::Wide.tokens()) / TILE * Form::of(matrix.kind).tile_bytes(matrix.columns)
    };
    let group_counters = |rows: usize, up: &Matrix| {
        (first_group_counter(up) + rows.div_ceil(TILE) * up.rows.div_ceil(GROUP)) * size_of::<u32>()
    };
    need(Area::Tables, table_bytes.next_multiple_of(16 << 10));
    need(Area::Residual, floats(rows, program.width));
    need(Area::Lows, floats(rows * MAX_ADAPTABLE, LowRank::MAX_RANK));
    let mut routes = 0;
    for op in &program.ops {
        let matrices = || dense_matrices(op);
        let cpu_rows = rows.min(MOST_CPU_ROWS);
        for matrix in matrices() {
            need(Area::Input, packed(rows, matrix));
        }
        let groups = matrices().next().map_or(0, |matrix| matrix.columns.div_ceil(GROUP));
        let most_strips = most_sliced_strips(groups);
        let strips = matrices().map(|matrix| matrix.rows.div_ceil(STRIP)).filter(|&strips| strips <= most_strips);
        let sliced_strips = strips.sum::<usize>().min(most_strips);
        need(Area::SlicedParts, floats(rows.min(TILE) * groups, sliced_strips * STRIP));
        need(Area::Counters, (1 + sliced_strips) * size_of::<u32>());
        if !matches!(op, Op::Logits { .. }) {
            need(Area::Given, matrices().map(|matrix| floats(cpu_rows, matrix.rows)).sum());
            for matrix in matrices() {
                need(Area::Input, cpu_rows.div_ceil(TILE) * Form::F32.tile_bytes(matrix.columns));
            }
        }
        let mut store = |areas: &[Area]| {
            for (&area, matrix) in areas.iter().zip(matrices()) {
                need(area, floats(rows, matrix.rows));
            }
        };
        match op {
            Op::Embed { .. } | Op::Scale { .. } | Op::CapLogits { .. } => {}
            Op::Encoder(EncoderOp::AddPositions { .. } | EncoderOp::Normalize { .. }) => {}
            Op::Encoder(EncoderOp::Attend { .. }) => {
                store(&QKV_AREAS);
                need(Area::Attended, floats(rows, program.width));
            }
            Op::Encoder(EncoderOp::Expand { .. }) => store(&[Area::Hidden]),
            Op::Encoder(EncoderOp::Pool { .. }) => {
                store(&[Area::Projected]);
                need(Area::PooledSums, floats(pooled_ranges, program.width));
            }
            Op::Qkv(_) => store(&QKV_AREAS),
            Op::Linear { .. } => store(&SIDE_AREAS),
            Op::GateLayerInput { .. } => store(&[Area::Hidden]),
            Op::GateUp { up, .. } => {
                store(&[Area::Hidden]);
                need(Area::Counters, group_counters(rows, up));
            }
            Op::Attend { layer, .. } => {
                let heads = program.heads(*layer);
                need(Area::PartialWeights, partials * heads.query * 2 * size_of::<f32>());
                need(Area::PartialOutputs, partials * heads.query * heads.size * size_of::<f32>());
                need(Area::Attended, floats(rows, heads.query * heads.size));
                need(Area::Counters, rows * heads.kv * size_of::<u32>());
            }
            Op::DeltaNet(op) => {
                let shape = op.shape;
                need(Area::Prepared, rows * shape.heads * (shape.head_channels() + 4) * size_of::<f32>());
                need(Area::Projected, floats(rows, shape.heads * shape.value_size));
                need(Area::Attended, floats(rows, shape.heads * shape.value_size));
            }
            Op::LayerInputs { table, .. } => {
                need(Area::LayerInputs, floats(rows, table.data.columns));
                need(Area::KeptLayerInputs, floats(kept, table.data.columns));
            }
            Op::Convolution(op) => {
                store(&SIDE_AREAS);
                need(Area::Attended, floats(rows, op.channels()));
            }
            Op::SharedExpert { down } => {
                need(Area::Handoff, packed(rows, down));
                need(Area::SharedExpert, floats(rows, program.width));
            }
            Op::Route(routing) => routes = rows * routing.chosen,
            Op::Experts(mixture) => {
                let experts = &mixture.experts;
                let places = expert_tiles(routes, experts.len(), Tile::Narrow) * TILE;
                let expert = experts[0];
                // The last tile may start at the last places.
                let read_places = places + Tile::Wide.tokens() - TILE;
                need(Area::Routes, routes * size_of::<Route>());
                need(Area::Places, routes * size_of::<u32>());
                need(Area::ExpertTiles, places / TILE * size_of::<ExpertTile>());
                need(Area::Input, packed(read_places, &expert.gate).max(packed(read_places, &expert.up)));
                need(Area::Hidden, floats(places, expert.gate.rows));
                need(Area::Counters, group_counters(places, &expert.up));
                need(Area::Handoff, packed(read_places, &expert.down));
                need(Area::Projected, floats(places, program.width));
                if matches!(mixture.gating, Gating::Clamped(_)) {
                    need(Area::Projected, floats(places, expert.up.rows));
                }
                if matches!(mixture.shared, Some(Shared::Normalized { .. })) {
                    need(Area::RoutedExperts, floats(rows, program.width));
                }
            }
            Op::Project { matrix, post_norm, .. } => {
                need(Area::Handoff, packed(rows, matrix));
                need(Area::Projected, post_norm.map_or(0, |_| floats(rows, matrix.rows)));
            }
            Op::KeepOutputRows => {
                rows = kept;
                need(Area::Kept, floats(rows, program.width));
            }
            Op::Logits { head, .. } => {
                need(Area::Logits, floats(outputs, head.rows));
                need(Area::Projected, floats(if pooled_ranges > 0 { rows } else { 0 }, program.width));
                need(Area::PooledSums, floats(pooled_ranges, program.width));
            }
            Op::Sample => {
                need(Area::Masses, floats(own_rows, program.vocabulary));
                if program.vocabulary > CANDIDATES {
                    need(Area::ShareBests, outputs * MOST_SHARES * size_of::<ShareBest>());
                    need(Area::Runs, floats(own_rows, program.vocabulary.div_ceil(RUN)));
                    need(Area::Counters, outputs * size_of::<u32>());
                }
                need(Area::Masks, own_rows * mask_words(program.vocabulary) * size_of::<u32>());
                need(Area::Picks, outputs * (size_of::<Picked>() + MAX_TOP_TOKENS * size_of::<Top>()));
            }
        }
    }
    needs
}
