//! Ops on whole rows, from the embedding to the pick.

use super::{CommandEncoder, Source, matrix_bytes};
use crate::Result;
use crate::backend::Pass;
use crate::backend::gpu::args::{
    EmbedArgs, GatherArgs, MOST_SHARES, MapArgs, Mapping, NormalizeArgs, Picked, PoolArgs, ROW_THREADS, SAMPLE_THREADS,
    SampleArgs, Top, pack_format,
};
use crate::backend::gpu::commands::Action;
use crate::backend::gpu::kernels::Kernel;
use crate::backend::gpu::pacing::Work;
use crate::backend::gpu::scratch::{Area, SIDE_AREAS, padded};
use crate::error::ensure;
use crate::model::{Activation, Matrix, Norm};

impl CommandEncoder<'_> {
    pub(super) fn embed(&mut self, table: &Matrix, scale: f32) -> Result<()> {
        let vocabulary = self.pass.program.vocabulary;
        ensure!(table.rows >= vocabulary, Internal, "{} embeddings cannot serve {vocabulary} tokens", table.rows);
        let args = EmbedArgs {
            table: self.tensor(table.id, matrix_bytes(table))?,
            tokens: self.table(self.tables.tokens),
            residual: self.scratch.address(Area::Residual),
            columns: table.columns as u32,
            scale,
            format: pack_format(table.kind).into(),
        };
        self.launch(Kernel::Embed(table.kind), [self.state.rows, 1, 1], args, self.row_work(table.columns));
        Ok(())
    }

    pub(super) fn normalize(&mut self, args: NormalizeArgs, rows: usize) {
        let grid = [rows, (args.stride / u64::from(args.from.columns).next_multiple_of(32)) as usize, 1];
        self.launch(Kernel::NormalizeRuns, grid, args, self.row_work(args.stride as usize));
    }

    pub(super) fn add_normalized(&mut self, branch: Source) -> Result<()> {
        self.normalize_into(branch, self.residual(), true)
    }

    /// Stores rows of the residual's shape in `out`, or `adds` them to it.
    pub(super) fn normalize_into(&mut self, source: Source, out: Area, adds: bool) -> Result<()> {
        let width = self.pass.program.width;
        let out = self.scratch.address(out);
        let from = self.rows(source, width)?;
        let addend = if adds { out } else { 0 };
        self.normalize(NormalizeArgs { from, gate: 0, addend, out, stride: padded(width) as u64 }, self.state.rows);
        Ok(())
    }

    pub(super) fn layer_inputs(&mut self, norm: Norm, columns: usize) -> Result<()> {
        self.state.layer_inputs = columns;
        let from = self.rows(Source { area: SIDE_AREAS[0], norm: Some(norm) }, norm.weight.len)?;
        let addend = self.table(self.tables.looked_up);
        let out = self.scratch.address(Area::LayerInputs);
        self.normalize(NormalizeArgs { from, gate: 0, addend, out, stride: columns as u64 }, self.state.rows);
        Ok(())
    }

    pub(super) fn gate_layer_input(&mut self, gate: Matrix, first: usize, activation: Activation) -> Result<()> {
        self.store_products(None, &[gate], &[], &[Area::Hidden])?;
        self.state.handoff = None;
        let inputs = if self.state.is_gathered { Area::KeptLayerInputs } else { Area::LayerInputs };
        let factors = self.scratch.address(inputs) + (first * size_of::<f32>()) as u64;
        let args = MapArgs { factors, factor_stride: self.state.layer_inputs as u32, ..Default::default() };
        let mapping = match activation {
            Activation::Silu => Mapping::Silu,
            Activation::GeluTanh => Mapping::Gelu,
        };
        self.map(Area::Hidden, gate.rows, mapping, args);
        Ok(())
    }

    pub(super) fn scale(&mut self, constant: f32) {
        self.state.input = None;
        self.map(self.residual(), self.pass.program.width, Mapping::Scale, MapArgs { constant, ..Default::default() });
    }

    pub(super) fn cap_logits(&mut self, constant: f32) {
        self.map(Area::Logits, self.pass.program.vocabulary, Mapping::Cap, MapArgs { constant, ..Default::default() });
    }

    pub(super) fn map(&mut self, area: Area, columns: usize, mapping: Mapping, args: MapArgs) {
        let args =
            MapArgs { rows: self.scratch.address(area), columns: columns as u32, mapping: mapping as u32, ..args };
        let grid = [self.state.rows, columns.div_ceil(ROW_THREADS), 1];
        self.launch(Kernel::MapRows, grid, args, self.row_work(columns));
    }

    pub(super) fn keep_output_rows(&mut self) {
        // They ascend, so as many as there are rows are all the rows.
        let kept = self.tables.kept_rows;
        if std::mem::replace(&mut self.state.rows, kept) == kept {
            return;
        }
        self.state.is_gathered = true;
        let residual = (Area::Residual, Area::Kept, padded(self.pass.program.width));
        let layer_inputs = (Area::LayerInputs, Area::KeptLayerInputs, self.state.layer_inputs);
        for (from, to, stride) in [residual, layer_inputs].into_iter().filter(|&(_, _, stride)| stride > 0) {
            let [from, to] = [from, to].map(|area| self.scratch.address(area));
            let args = GatherArgs { from, to, rows: self.table(self.tables.kept), stride: stride as u64 };
            self.launch(Kernel::GatherRows, [kept, 1, 1], args, self.row_work(stride));
        }
    }

    pub(super) fn logits(&mut self, norm: Norm, head: Matrix) -> Result<()> {
        let Pass { program, batch, .. } = self.pass;
        let outputs = batch.outputs.len();
        let stride = padded(program.width);
        if !batch.pooled_ranges.is_empty() {
            let mut from = self.rows(Source { area: self.residual(), norm: Some(norm) }, program.width)?;
            from.data += (outputs * stride * size_of::<f32>()) as u64;
            let out = self.scratch.address(Area::Projected);
            self.normalize(
                NormalizeArgs { from, gate: 0, addend: 0, out, stride: stride as u64 },
                self.state.rows - outputs,
            );
            self.sum_pools(Area::Projected);
        }
        self.state.rows = outputs;
        self.store_products(Some(norm), &[head], &[], &[Area::Logits])
    }

    /// `rows` holds the pooled rows alone.
    pub(super) fn sum_pools(&mut self, rows: Area) {
        let Pass { program, batch, .. } = self.pass;
        let args = PoolArgs {
            rows: self.scratch.address(rows),
            starts: self.table(self.tables.pooled_starts),
            before: self.table(self.tables.pooled_before),
            sums: self.scratch.address(Area::PooledSums),
            columns: program.width as u64,
        };
        let grid = [batch.pooled_ranges.len(), program.width.div_ceil(ROW_THREADS), 1];
        self.launch(Kernel::SumPools, grid, args, self.row_work(padded(program.width)));
    }

    pub(super) fn sample(&mut self) {
        let outputs = self.pass.batch.outputs.len();
        let vocabulary = self.pass.program.vocabulary;
        let pick_bytes = outputs * size_of::<Picked>();
        let most_top_tokens = self.pass.batch.most_top_tokens();
        // A block fills a multiprocessor, and the rows share them out.
        let largest_count = if self.kernels.finishes_in_last_block() { MOST_SHARES } else { 1 };
        let most_shares = (self.multiprocessors / outputs.max(1)).clamp(1, largest_count);
        let quads = vocabulary.div_ceil(4);
        let share_quads = quads.div_ceil(most_shares).next_multiple_of(SAMPLE_THREADS);
        let shares = quads.div_ceil(share_quads);
        let args = SampleArgs {
            logits: self.scratch.address(Area::Logits),
            masses: self.scratch.address(Area::Masses),
            choices: self.table(self.tables.choices),
            adjustments: if self.pass.batch.adjustments.is_empty() { 0 } else { self.table(self.tables.adjustments) },
            masks: self.scratch.address(Area::Masks),
            picks: self.scratch.address(Area::Picks),
            tops: self.scratch.address(Area::Picks) + pick_bytes as u64,
            bests: self.scratch.address(Area::ShareBests),
            runs: self.scratch.address(Area::Runs),
            counters: self.scratch.address(Area::Counters),
            vocabulary: vocabulary as u32,
            most_top_tokens: most_top_tokens as u32,
            shares: shares as u32,
            share_quads: share_quads as u32,
        };
        if !self.pass.batch.masks.is_empty() {
            self.push(Work::default(), Action::SendMasks { to: args.masks });
        }
        let bytes = (outputs + 3 * self.tables.own_rows) * vocabulary * size_of::<f32>();
        self.launch(Kernel::Sample, [outputs, shares, 1], args, Work { bytes, multiplies: 0 });
        self.push(
            Work::default(),
            Action::Download { from: args.picks, bytes: pick_bytes + outputs * most_top_tokens * size_of::<Top>() },
        );
    }
}
