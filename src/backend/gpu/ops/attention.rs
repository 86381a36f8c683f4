//! Ops that remember earlier tokens: attention, the short convolution, and the delta rule.

use super::{CommandEncoder, Source};
use crate::Result;
use crate::backend::Pass;
use crate::backend::gpu::args::{
    AttendArgs, CONVOLVE_THREADS, ConvolveArgs, DeltaArgs, FOLD_THREADS, FoldArgs, LayerCache, NormalizeArgs, Partials,
    SCAN_COLUMNS, STORE_WARPS, States, StoreArgs,
};
use crate::backend::gpu::kernels::{Kernel, attention_shape};
use crate::backend::gpu::pacing::Work;
use crate::backend::gpu::scratch::{Area, QKV_AREAS, SIDE_AREAS, padded};
use crate::backend::gpu::tables::WaveTables;
use crate::model::{Convolution, DeltaNet, Heads, ProjectInput, Qkv, Vector};
use crate::weights::BLOCK;

impl CommandEncoder<'_> {
    pub(super) fn qkv(&mut self, qkv: &Qkv) -> Result<()> {
        self.store_products(Some(qkv.norm), &qkv.matrices, &qkv.biases, &QKV_AREAS)?;

        let Pass { program, cache, .. } = self.pass;
        let heads = program.heads(qkv.layer);
        let [queries, keys, values] = QKV_AREAS.map(|area| self.scratch.address(area));
        let stored_heads = if qkv.matrices.len() > 1 { heads.kv } else { 0 };
        let mut args = StoreArgs {
            cache: self.layer_cache(qkv.layer),
            queries,
            keys,
            values,
            angles: self.table(self.tables.angles[qkv.rope]),
            slots: self.table(self.tables.groups[cache.slots[qkv.layer].group].slots),
            query_scale: qkv.query_scale,
            pairs: program.ropes[qkv.rope].frequencies.len() as u32,
            stored_heads: stored_heads as u32,
            ..Default::default()
        };
        for (part, norm) in qkv.head_norms.iter().enumerate() {
            args.norms[part] = self.vector(Some(norm.weight))?;
            args.epsilons[part] = norm.epsilon;
        }
        let grid = [self.state.rows, (heads.query + stored_heads).div_ceil(STORE_WARPS), 1];
        let work = self.row_work((heads.query + 2 * stored_heads) * heads.size);
        self.launch(Kernel::Store(cache.kv_type), grid, args, work);
        Ok(())
    }

    pub(super) fn attend(&mut self, layer: usize, is_gated: bool, sinks: Option<Vector>) -> Result<()> {
        let Pass { program, cache, .. } = self.pass;
        let heads = program.heads(layer);
        let group = &self.tables.groups[cache.slots[layer].group];
        let columns = heads.query * heads.size;
        let fold = FoldArgs {
            partials: Partials {
                weights: self.scratch.address(Area::PartialWeights),
                outputs: self.scratch.address(Area::PartialOutputs),
            },
            row_partials: self.table(group.row_partials),
            gate: if is_gated { self.scratch.address(SIDE_AREAS[0]) } else { 0 },
            sinks: self.vector(sinks)?,
            attended: self.scratch.address(Area::Attended),
            next: self.hand_off(ProjectInput::Attended, columns),
            heads: heads.query as u32,
            head_size: heads.size as u32,
            first_row: 0,
            first_partial: 0,
        };
        let args = AttendArgs {
            cache: self.layer_cache(layer),
            queries: self.scratch.address(Area::Queries),
            members: self.table(group.members),
            fold,
            ..Default::default()
        };
        for wave in &self.tables.waves[group.waves.clone()] {
            self.attend_wave(heads, wave, args);
        }
        Ok(())
    }

    fn attend_wave(&mut self, heads: Heads, wave: &WaveTables, mut args: AttendArgs) {
        let kv_type = self.pass.cache.kv_type;
        let columns = heads.query * heads.size;
        let queries = wave.most_members * heads.per_kv();
        let shape = attention_shape(self.kernels, queries, heads.size);
        // A block can pack only what it has whole.
        let packed_together = self.state.handoff.map_or(BLOCK, |(_, form)| form.rounded_columns());
        let folds_itself = self.kernels.finishes_in_last_block()
            && queries <= shape.queries
            && (heads.per_kv() * heads.size).is_multiple_of(packed_together);
        args.tasks = self.table(wave.tasks);
        args.counters = if folds_itself { self.scratch.address(Area::Counters) } else { 0 };
        args.fold.first_row = wave.rows.start as u32;
        args.fold.first_partial = wave.partials.start as u32;
        let bytes = 2 * wave.keys * heads.kv * kv_type.head_bytes(heads) / crate::model::PAGE_TOKENS;
        let work = Work { bytes, multiplies: 2 * wave.keys * columns * wave.most_members };
        let grid = [wave.task_count, heads.kv, queries.div_ceil(shape.queries)];
        self.launch(Kernel::Attend(kv_type, shape), grid, args, work);
        if !folds_itself {
            let grid = [wave.rows.len(), padded(columns).div_ceil(4 * FOLD_THREADS), 1];
            let bytes = (wave.partials.len() + wave.rows.len()) * columns * size_of::<f32>();
            self.launch(Kernel::FoldPartials, grid, args.fold, Work { bytes, multiplies: 0 });
        }
    }

    fn layer_cache(&self, layer: usize) -> LayerCache {
        let heads = self.pass.program.heads(layer);
        let cache = self.pass.cache;
        LayerCache {
            pages: self.table(self.tables.pages),
            offset: cache.slots[layer].offset as u64,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            head_size: heads.size as u32,
            half_bytes: cache.kv_type.head_bytes(heads) as u32,
        }
    }

    fn states(&self, first_head: usize) -> States {
        let cache = self.pass.cache;
        States {
            row_spans: self.table(self.tables.row_spans),
            spans: self.table(self.tables.spans),
            pages: self.table(self.tables.states),
            first_head: first_head as u32,
            span_pages: cache.state_pages as u32,
            page_heads: (cache.page_bytes / cache.head_state_bytes) as u32,
            head_bytes: cache.head_state_bytes as u32,
        }
    }

    pub(super) fn convolution(&mut self, op: &Convolution) -> Result<()> {
        self.linear(Some(op.norm), &op.matrices)?;
        let [entries, exits, inputs, _] = SIDE_AREAS.map(|area| self.scratch.address(area));
        let args = ConvolveArgs {
            entries,
            exits,
            inputs,
            filter: self.vector(Some(op.filter))?,
            out: self.scratch.address(Area::Attended),
            next: self.hand_off(ProjectInput::Attended, op.channels()),
            states: self.states(op.state),
            channels: op.channels() as u32,
            taps: op.taps as u32,
        };
        let grid = [self.state.rows, op.channels().div_ceil(4 * CONVOLVE_THREADS), 1];
        self.launch(Kernel::Convolve, grid, args, self.row_work(2 * op.channels()));
        Ok(())
    }

    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        let Pass { cache, batch, .. } = self.pass;
        let shape = op.shape;
        let rows = self.state.rows;
        let [channels, gate, strengths, steps] = SIDE_AREAS.map(|area| self.scratch.address(area));
        let args = DeltaArgs {
            channels,
            strengths,
            steps,
            filter: self.vector(Some(op.filter))?,
            decay_rates: self.vector(Some(op.decay_rates))?,
            step_biases: self.vector(Some(op.step_biases))?,
            prepared: self.scratch.address(Area::Prepared),
            out: self.scratch.address(Area::Projected),
            states: self.states(op.first_state),
            heads: shape.heads as u32,
            key_heads: shape.key_heads as u32,
            key_size: shape.key_size as u32,
            value_size: shape.value_size as u32,
            taps: shape.taps as u32,
            is_tiled: shape.is_tiled.into(),
        };
        let work = self.row_work(shape.heads * shape.head_channels());
        self.launch(Kernel::DeltaPrepare, [rows, shape.heads, 1], args, work);
        // Without tensor cores, and one token after another, a multiply costs as much as dozens in a product.
        let multiplies = 64 * rows * shape.heads * shape.state_len();
        let work = Work { bytes: 2 * batch.spans.len() * shape.heads * cache.head_state_bytes, multiplies };
        let grid = [batch.spans.len(), shape.heads, shape.value_size / SCAN_COLUMNS];
        self.launch(Kernel::DeltaScan(shape.key_size), grid, args, work);

        self.state.handoff = None;
        let from = self.rows(Source { area: Area::Projected, norm: Some(op.norm) }, shape.value_size)?;
        let out = self.scratch.address(Area::Attended);
        let stride = (shape.heads * shape.value_size) as u64;
        self.normalize(NormalizeArgs { from, gate, addend: 0, out, stride }, rows);
        Ok(())
    }
}
