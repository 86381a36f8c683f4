//! `docs/contributing/arithmetic.md` as plain scalar code: slow, and sharing no kernel with the real back ends.

mod adapter;
mod attention;
mod convolution;
mod delta_net;
mod encoder;
mod experts;
mod math;
mod sample;

use std::ops::Range;

use engine::Result;
use engine::backend::{
    Address, Backend, BufferId, DeviceInfo, Input, Limit, Pass, PassShape, Pick, Progress, RowPlace, Transfers,
};
use engine::model::{CacheLayout, Matrix, Norm, Op, PAGE_TOKENS, Program, ProjectInput, Qkv, Vector};
use math::PlainMatrix;
pub use sample::pick;

pub struct Reference {
    info: DeviceInfo,
    buffers: Vec<Vec<u8>>,
    logits: Vec<Vec<f32>>,
    picks: Vec<Pick>,
    pooled_sums: Rows,
}

impl Default for Reference {
    fn default() -> Self {
        let info = DeviceInfo { name: "reference".into(), arithmetic: "reference".into(), best_pass_rows: 256 };
        Self { info, buffers: Vec::new(), logits: Vec::new(), picks: Vec::new(), pooled_sums: Vec::new() }
    }
}

type Rows = Vec<Vec<f32>>;

impl Reference {
    fn bytes(&self, at: Address) -> &[u8] {
        &self.buffers[at.buffer.0 as usize][at.offset..]
    }

    fn vector(&self, pass: Pass, vector: Vector) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&self.bytes(pass.tensors[vector.id.0 as usize])[..4 * vector.len])
    }

    /// A head's state, at `offset` in a page. Without a page it is zeros.
    fn read_state(&self, page: Option<Address>, offset: usize, len: usize) -> Vec<f32> {
        page.map_or(vec![0.0; len], |page| bytemuck::pod_collect_to_vec(&self.bytes(page.plus(offset))[..4 * len]))
    }

    fn write_state(&mut self, to: Address, state: &[f32]) {
        self.buffers[to.buffer.0 as usize][to.offset..][..4 * state.len()].copy_from_slice(bytemuck::cast_slice(state));
    }

    fn matrix(&self, pass: Pass, matrix: Matrix) -> PlainMatrix {
        PlainMatrix::unpack(matrix, self.bytes(pass.tensors[matrix.id.0 as usize]))
    }

    fn tokens(&self, pass: Pass) -> impl Iterator<Item = u32> {
        pass.batch.inputs.iter().map(|&input| match input {
            Input::Token(token) => token,
        })
    }

    /// Normalizes each run of the weight's length: a whole row, or each of its heads.
    fn norm(&self, pass: Pass, norm: Norm, rows: &Rows) -> Rows {
        let weight = self.vector(pass, norm.weight);
        let normalize = |run| math::rms_norm(run, &weight, norm.epsilon);
        rows.iter().map(|row| row.chunks(weight.len()).flat_map(normalize).collect()).collect()
    }

    fn product(&self, pass: Pass, matrix: Matrix, bias: Option<Vector>, rows: &Rows) -> Rows {
        let plain = self.matrix(pass, matrix);
        let mut out: Rows = rows.iter().map(|row| plain.times(row)).collect();
        let mut spans: Vec<usize> = pass.batch.rows().map(|row| row.span).collect();
        if rows.len() < spans.len() {
            spans = pass.batch.kept_rows().map(|row| spans[row]).collect();
        }
        for ((input, out), span) in rows.iter().zip(&mut out).zip(spans) {
            if let Some(adapted) = &pass.batch.spans[span].adapter {
                self.add_low_rank(adapted, matrix, input, out);
            }
        }
        if let Some(bias) = bias {
            combine(&mut out, &vec![self.vector(pass, bias); rows.len()], |x, bias| x + bias);
        }
        out
    }

    fn sum_pools(&mut self, pass: Pass, states: Rows) {
        let mut pooled = states.into_iter();
        self.pooled_sums = pass.batch.pooled_before.chunks(pass.program.width).map(<[f32]>::to_vec).collect();
        for (sum, rows) in self.pooled_sums.iter_mut().zip(&pass.batch.pooled_ranges) {
            for state in pooled.by_ref().take(rows.len()) {
                for (sum, x) in sum.iter_mut().zip(state) {
                    *sum += x;
                }
            }
        }
    }

    /// The buffer and bytes of a token's head; value heads are numbered after key heads.
    fn slot(pass: Pass, layer: usize, span: usize, position: usize, head: usize) -> (usize, Range<usize>) {
        let slot = pass.cache.slots[layer];
        let page = pass.batch.pages[pass.batch.table(span, slot.group).page_of(position)];
        let token_bytes = pass.cache.kv_type.head_bytes(pass.program.heads(layer)) / PAGE_TOKENS;
        let start = page.offset + slot.offset + (head * PAGE_TOKENS + position % PAGE_TOKENS) * token_bytes;
        (page.buffer.0 as usize, start..start + token_bytes)
    }

    fn qkv(&mut self, pass: Pass, op: &Qkv, residual: &Rows) -> Rows {
        let input = self.norm(pass, op.norm, residual);
        let [mut queries, mut keys, values] = [0, 1, 2].map(|part| {
            let Some(&matrix) = op.matrices.get(part) else { return vec![Vec::new(); input.len()] };
            let rows = self.product(pass, matrix, op.biases.get(part).copied(), &input);
            op.head_norms.get(part).map(|&norm| self.norm(pass, norm, &rows)).unwrap_or(rows)
        });
        let size = pass.program.heads(op.layer).size;
        let pairs = pass.program.ropes[op.rope].frequencies.len();
        let mut angles = vec![0.0; pass.program.ropes[op.rope].angles_len()];
        for (row, RowPlace { span, position }) in pass.batch.rows().enumerate() {
            pass.program.ropes[op.rope].angles(position as u32, &mut angles);
            for head in queries[row].chunks_mut(size).chain(keys[row].chunks_mut(size)) {
                for (i, j) in (0..pairs).zip(pairs..) {
                    let a = head[i];
                    let b = head[j];
                    let cos = angles[i];
                    let sin = angles[j];
                    head[i] = a * cos - b * sin;
                    head[j] = b * cos + a * sin;
                }
            }
            for x in queries[row].iter_mut() {
                *x *= op.query_scale * angles[2 * pairs];
            }
            for (index, head) in keys[row].chunks(size).chain(values[row].chunks(size)).enumerate() {
                let (buffer, range) = Self::slot(pass, op.layer, span, position, index);
                attention::store(pass.cache.kv_type, head, &mut self.buffers[buffer][range]);
            }
        }
        queries
    }

    fn attend(&self, pass: Pass, layer: usize, sinks: Option<Vector>, queries: &Rows) -> Rows {
        let sinks = sinks.map(|sinks| self.vector(pass, sinks));
        let heads = pass.program.heads(layer);
        let kind = pass.cache.groups[pass.cache.slots[layer].group];
        let attend_row = |(row, RowPlace { span, position }): (&Vec<f32>, RowPlace)| {
            let first = kind.first_visible(position);
            let load = |head| -> Vec<_> {
                let slots = (first..=position).map(|key| Self::slot(pass, layer, span, key, head));
                slots
                    .map(|(at, range)| attention::load(pass.cache.kv_type, &self.buffers[at][range], heads.size))
                    .collect()
            };
            let mut out = Vec::new();
            for (head, queries) in row.chunks(heads.per_kv() * heads.size).enumerate() {
                let keys = load(head);
                let values = load(heads.kv + head);
                for (index, query) in (head * heads.per_kv()..).zip(queries.chunks(heads.size)) {
                    let sink = sinks.as_ref().map(|sinks| sinks[index]);
                    out.extend(attention::attend(query, first, &keys, &values, sink));
                }
            }
            out
        };
        queries.iter().zip(pass.batch.rows()).map(attend_row).collect()
    }
}

fn combine(rows: &mut Rows, others: &Rows, with: impl Fn(f32, f32) -> f32) {
    for (x, other) in rows.iter_mut().flatten().zip(others.iter().flatten()) {
        *x = with(*x, *other);
    }
}

impl Backend for Reference {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn available_bytes(&mut self) -> Result<usize> {
        Ok(1 << 32)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn scratch_needed(&self, _: &Program, _: &CacheLayout, _: PassShape) -> Result<usize> {
        Ok(0)
    }

    fn reserve_scratch(&mut self, _: &Program, _: &CacheLayout, _: PassShape) -> Result<()> {
        Ok(())
    }

    fn release_scratch(&mut self) {}

    fn allocated_size(&self, bytes: usize) -> usize {
        bytes
    }

    fn has_host_tier(&self) -> bool {
        false
    }

    fn allocate_host(&mut self, bytes: usize) -> Result<BufferId> {
        self.allocate(bytes)
    }

    fn transfers(&self) -> Transfers {
        Transfers::default()
    }

    fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        self.buffers.push(vec![0xff; bytes]);
        Ok(BufferId(self.buffers.len() as u32 - 1))
    }

    fn free(&mut self, buffer: BufferId) {
        self.buffers[buffer.0 as usize] = Vec::new();
    }

    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        fill(&mut self.buffers[to.buffer.0 as usize][to.offset..][..bytes]);
        Ok(())
    }

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.bytes(from)[..out.len()]);
        Ok(())
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let copied = self.bytes(from)[..bytes].to_vec();
        self.write(to, bytes, &mut |out| out.copy_from_slice(&copied))
    }

    fn begin(&mut self, _: Pass) -> Result<()> {
        Ok(())
    }

    fn advance(&mut self, pass: Pass, _: Limit) -> Result<Progress> {
        let [mut residual, mut queries, mut attended, mut hidden, mut layer_inputs] = [const { Rows::new() }; 5];
        let mut shared = Rows::new();
        let mut sides = Vec::<Rows>::new();
        let mut routes = Vec::new();
        for op in &pass.program.ops {
            match op {
                Op::Encoder(op) => self.encoder_op(pass, op, &mut residual, &mut attended, &mut hidden),
                &Op::Embed { table, scale } => {
                    let plain = self.matrix(pass, table);
                    let embed = |token| plain.row(token as usize).take(table.columns).map(|x| x * scale).collect();
                    residual = self.tokens(pass).map(embed).collect();
                }
                Op::Qkv(op) => queries = self.qkv(pass, op, &residual),
                &Op::Attend { layer, is_gated, sinks } => {
                    attended = self.attend(pass, layer, sinks, &queries);
                    if is_gated {
                        combine(&mut attended, &sides[0], |x, gate| x * math::sigmoid(gate));
                    }
                }
                Op::Linear { norm, matrices } => {
                    let input = norm.map_or_else(|| residual.clone(), |norm| self.norm(pass, norm, &residual));
                    sides = matrices.iter().map(|&matrix| self.product(pass, matrix, None, &input)).collect();
                }
                Op::DeltaNet(op) => attended = self.delta_net(pass, op, &sides),
                Op::LayerInputs { norm, table } => {
                    let mut looked_up = sides[0].clone();
                    for (token, out) in self.tokens(pass).zip(&mut looked_up) {
                        table.row(token, out).unwrap();
                    }
                    layer_inputs = self.norm(pass, *norm, &sides[0]);
                    combine(&mut layer_inputs, &looked_up, |x, entry| x + entry);
                }
                &Op::GateLayerInput { gate, first, activation } => {
                    hidden = self.product(pass, gate, None, &residual);
                    let inputs = layer_inputs.iter().map(|row| row[first..][..gate.rows].to_vec()).collect();
                    combine(&mut hidden, &inputs, |gate, input| math::activate(activation, gate) * input);
                }
                Op::Convolution(op) => attended = self.convolution(pass, op, &residual),
                &Op::SharedExpert { down } => shared = self.product(pass, down, None, &hidden),
                Op::Route(routing) => {
                    routes = sides[0].iter().map(|scores| self.route(pass, routing, scores)).collect()
                }
                Op::Experts(mixture) => {
                    let mut branch = self.experts(pass, mixture, &routes, &residual);
                    if let Some(joining) = mixture.shared {
                        branch = self.with_shared_expert(pass, joining, branch, &shared, &sides);
                    }
                    combine(&mut residual, &branch, |x, branch| x + branch);
                }
                Op::Scale { factor } => {
                    for x in residual.iter_mut().flatten() {
                        *x *= factor;
                    }
                }
                &Op::CapLogits { cap } => {
                    for x in self.logits.iter_mut().flatten() {
                        *x = math::soft_cap(*x, cap);
                    }
                }
                &Op::GateUp { norm, gate, up, activation } => {
                    let input = self.norm(pass, norm, &residual);
                    hidden = self.product(pass, gate, None, &input);
                    let up = self.product(pass, up, None, &input);
                    combine(&mut hidden, &up, |gate, up| math::activate(activation, gate) * up);
                }
                &Op::Project { input, matrix, bias, post_norm } => {
                    let input = if input == ProjectInput::Attended { &attended } else { &hidden };
                    let mut branch = self.product(pass, matrix, bias, input);
                    if let Some(norm) = post_norm {
                        branch = self.norm(pass, norm, &branch);
                    }
                    combine(&mut residual, &branch, |x, branch| x + branch);
                }
                Op::KeepOutputRows => {
                    for rows in [&mut residual, &mut layer_inputs].into_iter().filter(|rows| !rows.is_empty()) {
                        *rows = pass.batch.kept_rows().map(|row| rows[row].clone()).collect();
                    }
                }
                &Op::Logits { norm, head } => {
                    let mut states = self.norm(pass, norm, &residual);
                    self.sum_pools(pass, states.split_off(pass.batch.outputs.len()));
                    self.logits = self.product(pass, head, None, &states);
                }
                Op::Sample => {
                    let rows = self.logits.iter().zip(&pass.batch.outputs);
                    self.picks = rows.map(|(logits, output)| pick(logits, output, pass.batch)).collect();
                }
            }
        }
        Ok(Progress::Finished)
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.logits[output]);
        Ok(())
    }

    fn read_pooled_sum(&mut self, range: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.pooled_sums[range]);
        Ok(())
    }
}
