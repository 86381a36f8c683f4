//! The delta rule. A task takes one head of one span through a run of tokens, and each stage is the next run.
//!
//! A head's state is its matrix, then `[taps - 1 tokens][query, key, value]` of the channels before their filter.

use std::ops::Range;

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::delta_rule::{self, Token};
use crate::backend::cpu::kernels::math;
use crate::backend::cpu::memory::run;
use crate::backend::cpu::side_scratch::delta_task_tokens;
use crate::backend::cpu::simd::{LANES, Simd, with_simd};
use crate::backend::{Address, Span};
use crate::model::{Activation, DeltaNet, DeltaShape, Matrix};
use crate::weights::BLOCK;

/// The history of a sequence without tokens.
static SILENCE: [f32; (DeltaShape::MAX_TAPS - 1) * 3 * DeltaShape::MAX_SIZE] = [0.0; _];

/// One head of one span.
#[derive(Clone, Copy)]
struct Head<'a> {
    op: &'a DeltaNet,
    index: usize,
    span: &'a Span,
    /// The channels of the tokens before the span.
    history: &'a [f32],
}

impl Context<'_> {
    pub(super) fn delta_net(
        &self,
        op: &DeltaNet,
        stage: usize,
        consumer: &Matrix,
        runner: &mut StageRunner,
    ) -> Option<bool> {
        let shape = op.shape;
        let spans = &self.pass.batch.spans;
        let most = delta_task_tokens(shape);
        let matrix_len = shape.key_size * shape.value_size;
        let runs = spans.iter().map(|span| span.rows.len().div_ceil(most)).fold(0, usize::max);
        if stage >= runs {
            return (stage == runs).then(|| self.finish_inputs(&self.scratch.inputs, consumer, runner));
        }
        Some(runner.run(spans.len() * shape.heads, &|own, task| {
            let span = &spans[task / shape.heads];
            let index = task % shape.heads;
            let tokens = stage * most..span.rows.len().min((stage + 1) * most);
            if tokens.is_empty() {
                return;
            }
            let (page, offset) = self.pass.cache.state_slot(op.first_state + index);
            let page = self.pass.batch.state(task / shape.heads, page);
            let bytes = |page: Address| run(page.offset + offset, shape.state_len() * size_of::<f32>());
            // SAFETY: no pass writes a state that it starts from, and this task owns this head of the new one.
            let (before, after) = unsafe {
                let before = page.before.map(|page| self.buffers.get(page.buffer).read(bytes(page)));
                (before, self.buffers.get(page.after.buffer).write(bytes(page.after)))
            };
            let before = before.map(|bytes| bytemuck::cast_slice::<_, f32>(bytes).split_at(matrix_len));
            let (matrix, history) = bytemuck::cast_slice_mut::<_, f32>(after).split_at_mut(matrix_len);
            let head = Head { op, index, span, history: before.map_or(&SILENCE[..], |(_, history)| history) };
            if stage == 0 {
                match before {
                    Some((before, _)) => matrix.copy_from_slice(before),
                    None => matrix.fill(0.0),
                }
                self.keep_history(head, history);
            }
            let channels = &mut own.heads.all_mut()[..tokens.len() * shape.head_channels()];
            with_simd!(self.set, |s| {
                let mut gates = [Token::default(); Token::MAX_PER_TASK];
                let gates = &mut gates[..tokens.len()];
                self.read_gates(s, head, span.rows.start + tokens.start, gates);
                self.filter_channels(s, head, tokens.clone(), channels);
                delta_rule::advance(s, shape, matrix, gates, channels);
                self.store_outputs(s, head, span.rows.start + tokens.start, channels, consumer);
            });
        }))
    }

    /// A part of a token's channels. Tokens count from the oldest in the head's history.
    #[inline(always)]
    fn unfiltered<'a>(&'a self, head: Head<'a>, token: usize, part: usize, channels: &Range<usize>) -> &'a [f32] {
        let shape = head.op.shape;
        match token.checked_sub(shape.taps - 1) {
            Some(within) => &self.side(0, shape.channels(), head.span.rows.start + within)[channels.clone()],
            None => &head.history[run(token * shape.head_channels() + part * shape.key_size, channels.len())],
        }
    }

    fn keep_history(&self, head: Head, history: &mut [f32]) {
        let shape = head.op.shape;
        for (token, out) in (head.span.rows.len()..).zip(history.chunks_exact_mut(shape.head_channels())) {
            for (part, channels) in shape.channels_of(head.index).iter().enumerate() {
                out[run(part * shape.key_size, channels.len())]
                    .copy_from_slice(self.unfiltered(head, token, part, channels));
            }
        }
    }

    #[inline(always)]
    fn read_gates<S: Simd>(&self, s: S, Head { op, index, .. }: Head, first_row: usize, gates: &mut [Token]) {
        let rate = self.vector(op.decay_rates)[index];
        let bias = self.vector(op.step_biases)[index];
        for (first_row, gates) in (first_row..).step_by(LANES).zip(gates.chunks_mut(LANES)) {
            let mut inputs = [[0.0; LANES]; 2];
            for (lane, row) in run(first_row, gates.len()).enumerate() {
                inputs[0][lane] = self.side(3, op.shape.heads, row)[index] + bias;
                inputs[1][lane] = self.side(2, op.shape.heads, row)[index];
            }
            Token::fill(s, rate, &inputs, gates);
        }
    }

    #[inline(always)]
    fn filter_channels<S: Simd>(&self, s: S, head: Head, tokens: Range<usize>, out: &mut [f32]) {
        let shape = head.op.shape;
        let filter = self.vector(head.op.filter);
        let lengths = [Some(1.0 / (shape.key_size as f32).sqrt()), Some(1.0), None];
        for (part, channels) in shape.channels_of(head.index).iter().enumerate() {
            for (token, out) in tokens.clone().zip(out.chunks_exact_mut(shape.head_channels())) {
                let mut taps = [[&[][..]; 2]; DeltaShape::MAX_TAPS];
                for (tap, pair) in taps[..shape.taps].iter_mut().enumerate() {
                    let weights = &filter[tap * shape.channels()..][channels.clone()];
                    *pair = [weights, self.unfiltered(head, token + tap, part, channels)];
                }
                let out = &mut out[run(part * shape.key_size, channels.len())];
                delta_rule::filter(s, &taps[..shape.taps], out);
                if let Some(length) = lengths[part] {
                    delta_rule::set_length(s, out, length);
                }
            }
        }
    }

    #[inline(always)]
    fn store_outputs<S: Simd>(&self, s: S, head: Head, first_row: usize, channels: &mut [f32], consumer: &Matrix) {
        let shape = head.op.shape;
        let form = consumer.kind.input_type();
        let first = head.index * shape.value_size;
        for (row, channels) in (first_row..).zip(channels.chunks_exact_mut(shape.head_channels())) {
            let output = &mut channels[2 * shape.key_size..];
            math::rms_norm(s, self.norm(head.op.norm), output);
            let gates = self.side(1, shape.heads * shape.value_size, row)[first..].as_chunks::<BLOCK>().0;
            for (block, (output, gate)) in output.chunks_exact(BLOCK).zip(gates).enumerate() {
                let mut gated = *gate;
                math::gate(s, Activation::Silu, &mut gated, output);
                // SAFETY: this task owns this head of this row.
                unsafe { self.scratch.inputs.store(s, form, self.rows, row, first / BLOCK + block, &gated) };
            }
        }
    }
}
