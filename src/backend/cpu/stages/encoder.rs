//! The stages of an encoder's ops. Queries, keys and values lie in the first three side buffers.

use std::ops::Range;

use super::{Context, StageRunner};
use crate::backend::RowPlace;
use crate::backend::cpu::kernels::encoder::{self, Head};
use crate::backend::cpu::kernels::product::Lanes;
use crate::backend::cpu::kernels::{gates, math};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::{Workspace, attention_task_columns, padded};
use crate::backend::cpu::simd::{LANES, with_simd};
use crate::model::{EncoderOp, Heads, Matrix, Norm, Op, RankingHead, Vector};
use crate::weights::BLOCK;
use crate::weights::packed::STRIP;

impl<'a> Context<'a> {
    /// `consumer` gives the matrix that projects what the op makes.
    pub(super) fn encoder_stage(
        &self,
        op: &EncoderOp,
        stage: usize,
        consumer: impl Fn() -> &'a Matrix,
        runner: &mut StageRunner,
    ) -> Option<bool> {
        match op {
            EncoderOp::AddPositions { positions, segments } => {
                (stage == 0).then(|| self.add_positions(*positions, *segments, runner))
            }
            EncoderOp::Normalize { norm, bias } => (stage == 0).then(|| self.layer_norm(*norm, *bias, runner)),
            EncoderOp::Attend { heads, matrices, biases } => match stage {
                0 => Some(self.make_qkv(matrices, biases, runner)),
                1 => Some(self.attend_both_ways(*heads, consumer(), runner)),
                2 => Some(self.finish_inputs(&self.scratch.inputs, consumer(), runner)),
                _ => None,
            },
            EncoderOp::Expand { matrix, bias } => match stage {
                0 => Some(self.expand(matrix, *bias, consumer(), runner)),
                1 => Some(self.finish_inputs(&self.scratch.hidden, consumer(), runner)),
                _ => None,
            },
            EncoderOp::Pool { head } => match (stage, head) {
                (0, Some(head)) => Some(self.ranking_head(head, runner)),
                (0, None) | (1, Some(_)) => Some(self.add_pooled_rows(runner)),
                _ => None,
            },
        }
    }

    fn add_positions(&self, positions: Vector, segments: Vector, runner: &mut StageRunner) -> bool {
        let width = self.pass.program.width;
        self.each_row(runner, &|_, row| {
            let RowPlace { span, position } = self.scratch.places[row];
            let segment = self.pass.batch.spans[span].segment_at(position).min(segments.len / width - 1);
            // SAFETY: this task owns the row.
            let residual = unsafe { self.scratch.residual.write(self.row(row)) };
            with_simd!(self.set, |_s| {
                math::add(residual, &self.vector(segments)[run(segment * width, width)]);
                math::add(residual, &self.vector(positions)[run(position * width, width)]);
            });
        })
    }

    /// Also makes each row the input of the next op's matrices, while it is in cache.
    fn layer_norm(&self, norm: Norm, bias: Vector, runner: &mut StageRunner) -> bool {
        let next = self.pass.program.ops.get(self.cursor.op + 1);
        let matrices = if let Some(Op::Encoder(next)) = next { next.matrices() } else { &[] };
        let norm = self.norm(norm);
        let bias = self.vector(bias);
        self.each_row(runner, &|_, row| {
            // SAFETY: this task owns the row, in the residual and in the inputs.
            unsafe {
                let residual = self.scratch.residual.write(self.row(row));
                with_simd!(self.set, |s| encoder::layer_norm(s, norm, bias, residual));
                self.store_inputs(matrices, row, residual);
            }
        })
    }

    /// One strip of `matrix · inputs + bias`, for each of the tokens.
    fn biased_strip<'w>(
        &self,
        own: &'w mut Workspace,
        matrix: &Matrix,
        bias: Vector,
        strip: usize,
        tokens: &Range<usize>,
    ) -> &'w mut [Lanes] {
        let totals = &mut own.totals.all_mut()[..tokens.len()];
        self.multiply(&self.scratch.inputs, matrix, strip, tokens.start, totals);
        let bias: Lanes = self.vector(bias).as_chunks().0[strip];
        with_simd!(self.set, |s| for total in totals.iter_mut() {
            math::add_block(s, total, &bias);
        });
        totals
    }

    fn make_qkv(&self, matrices: &[Matrix; 3], biases: &[Vector; 3], runner: &mut StageRunner) -> bool {
        let strips = matrices[0].rows.div_ceil(STRIP);
        self.each_unit(&matrices[0], matrices.len() * strips, STRIP, runner, &|own, unit, tokens| {
            let part = unit / strips;
            let strip = unit % strips;
            let totals = self.biased_strip(own, &matrices[part], biases[part], strip, &tokens);
            with_simd!(self.set, |_s| for (row, total) in tokens.zip(totals) {
                let at = run((row * strips + strip) * STRIP, STRIP);
                // SAFETY: this task owns this strip of these rows.
                unsafe { self.scratch.side.products[part].write(at) }.copy_from_slice(total);
            });
        })
    }

    /// A task takes a tile of queries through a few heads, whose columns fill whole blocks of the consumer's input.
    fn attend_both_ways(&self, heads: Heads, consumer: &Matrix, runner: &mut StageRunner) -> bool {
        let width = consumer.columns;
        let stride = padded(consumer.columns);
        let task_columns = attention_task_columns(heads);
        let runs = width.div_ceil(task_columns);
        let form = consumer.kind.input_type();
        runner.run(self.scratch.query_tiles.len() * runs, &|own, task| {
            let tile = self.scratch.query_tiles[task / runs];
            let first_column = task % runs * task_columns;
            let columns = task_columns.min(width - first_column);
            let rows_of = |part: usize, rows: Range<usize>| {
                // SAFETY: this stage does not write the side buffers.
                unsafe { self.scratch.side.products[part].read(rows.start * stride + first_column..rows.end * stride) }
            };
            let queries = rows_of(0, tile.queries());
            let [keys, values] = [1, 2].map(|part| rows_of(part, tile.keys()));
            let weights = &mut own.scores.all_mut().as_chunks_mut::<LANES>().0[..tile.keys().len()];
            let attended = &mut own.heads.all_mut()[..tile.queries().len() * padded(columns)];
            if columns < padded(columns) {
                attended.fill(0.0);
            }
            with_simd!(self.set, |s| {
                for start in (0..columns).step_by(heads.size) {
                    let head = Head {
                        size: heads.size,
                        stride,
                        queries: &queries[start..],
                        query_count: tile.queries().len(),
                        keys: &keys[start..],
                        values: &values[start..],
                    };
                    encoder::attend(s, &head, weights, &mut attended[start..], padded(columns));
                }
                for (row, attended) in tile.queries().zip(attended.chunks_exact(padded(columns))) {
                    for (block, values) in (first_column / BLOCK..).zip(attended.as_chunks().0) {
                        // SAFETY: this task owns these blocks of these rows.
                        unsafe { self.scratch.inputs.store(s, form, self.rows, row, block, values) };
                    }
                }
            });
        })
    }

    fn expand(&self, matrix: &Matrix, bias: Vector, consumer: &Matrix, runner: &mut StageRunner) -> bool {
        let form = consumer.kind.input_type();
        self.each_unit(matrix, matrix.rows.div_ceil(STRIP), STRIP, runner, &|own, strip, tokens| {
            let totals = self.biased_strip(own, matrix, bias, strip, &tokens);
            with_simd!(self.set, |s| {
                encoder::gelu(s, totals.as_flattened_mut());
                // SAFETY: a strip's outputs are one block, and this task owns it for these rows.
                unsafe {
                    self.scratch.hidden.store_all(s, form, self.rows, totals, |token| (tokens.start + token, strip))
                };
            });
        })
    }

    /// Its results replace the residual.
    fn ranking_head(&self, head: &RankingHead, runner: &mut StageRunner) -> bool {
        self.each_unit(&head.matrix, head.matrix.rows.div_ceil(STRIP), STRIP, runner, &|own, strip, tokens| {
            let totals = self.biased_strip(own, &head.matrix, head.bias, strip, &tokens);
            with_simd!(self.set, |s| gates::soft_cap(s, totals.as_flattened_mut(), 1.0));
            for (row, total) in tokens.zip(totals) {
                let at = run(self.row(row).start + strip * STRIP, STRIP);
                // SAFETY: this task owns this strip of these rows, and products read only the inputs.
                unsafe { self.scratch.residual.write(at) }.copy_from_slice(total);
            }
        })
    }
}
