//! Drives a back end directly, with pages handed out by hand.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use engine::Result;
use engine::backend::{
    Adapted, Adapter, Address, Backend, Batch, BufferId, Bundle, Input, Limit, Output, PackedAdapter, Pass, Pick,
    Progress, StatePage,
};
use engine::model::{CacheLayout, KvType, Op, PAGE_TOKENS, Program};
use engine::pool::Pool;
use engine::sample::Choice;
use engine::weights::Tensor;

/// Tokens for one sequence in one pass.
#[derive(Clone, Debug)]
pub struct Feed {
    pub sequence: usize,
    pub position: usize,
    pub inputs: Vec<Input>,
    /// The last this many rows are outputs.
    pub outputs: usize,
    pub choice: Choice,
    pub adapter: Option<Adapted>,
    /// How many of the last rows are pooled, and the sum that they are added to.
    pub pooled: Option<(usize, Vec<f32>)>,
}

impl Feed {
    /// Every row is a greedy output.
    pub fn new(sequence: usize, position: usize, tokens: &[u32]) -> Self {
        let inputs = tokens.iter().map(|&token| Input::Token(token)).collect();
        Self { sequence, position, inputs, outputs: tokens.len(), choice: Choice::Greedy, adapter: None, pooled: None }
    }

    pub fn with_outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub logits: Vec<f32>,
    pub pick: Pick,
}

pub struct Uploaded {
    pub buffer: BufferId,
    pub bytes: usize,
    pub addresses: Vec<Address>,
}

/// Puts all tensors in one buffer.
pub fn upload(backend: &mut dyn Backend, tensors: &[Tensor]) -> Result<Uploaded> {
    upload_bundle(backend, &Bundle::new(tensors.iter().cloned()))
}

fn upload_bundle(backend: &mut dyn Backend, bundle: &Bundle) -> Result<Uploaded> {
    let mut pool = Pool::new(2)?;
    let start = Address::start_of(backend.allocate_weights(bundle.bytes())?);
    bundle.write_all(backend, &mut pool, start, 8 << 20).inspect_err(|_| backend.free(start.buffer))?;
    let addresses = bundle.offsets().map(|offset| start.plus(offset)).collect();
    Ok(Uploaded { buffer: start.buffer, bytes: bundle.bytes(), addresses })
}

/// Frees what it allocated when dropped.
pub struct Rig<'a> {
    pub backend: &'a mut dyn Backend,
    /// Gives each call to `advance` a deadline that has already passed.
    pub pausing: bool,
    /// Holds each [`Op::Experts`] back until its routes are read, and gives addresses only to the experts they name.
    pub fetching_experts: bool,
    program: &'a Program,
    cache: CacheLayout,
    tensors: Vec<Address>,
    pub batch: Batch,
    buffers: Vec<BufferId>,
    /// By sequence, cache group and page index.
    pages: HashMap<(usize, usize, usize), Address>,
    /// By sequence and length. They are all kept, so that a sequence can go on from wherever a pass has ended.
    states: HashMap<(usize, usize), Vec<Address>>,
}

impl<'a> Rig<'a> {
    pub fn new(
        backend: &'a mut dyn Backend,
        program: &'a Program,
        tensors: &[Tensor],
        kv_type: KvType,
    ) -> Result<Self> {
        let uploaded = upload(backend, tensors)?;
        Ok(Self {
            backend,
            pausing: false,
            fetching_experts: false,
            program,
            cache: CacheLayout::new(program, kv_type),
            tensors: uploaded.addresses,
            batch: Batch::default(),
            buffers: vec![uploaded.buffer],
            pages: HashMap::new(),
            states: HashMap::new(),
        })
    }

    pub fn upload_adapter(&mut self, adapter: &PackedAdapter) -> Result<Arc<Adapter>> {
        let buffer = upload_bundle(self.backend, &adapter.bundle)?.buffer;
        self.buffers.push(buffer);
        Ok(Arc::new(adapter.placed_at(Address::start_of(buffer))))
    }

    /// The sums of the last pass's pooled ranges.
    pub fn pooled(&mut self) -> Result<Vec<Vec<f32>>> {
        let mut sums = vec![vec![0.0; self.program.width]; self.batch.pooled_ranges.len()];
        sums.iter_mut().enumerate().try_for_each(|(range, sum)| self.backend.read_pooled_sum(range, sum))?;
        Ok(sums)
    }

    /// Gives `to` the very pages that hold the first `tokens` tokens of `from`, and a copy of a partial last page.
    pub fn share(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        if self.cache.state_pages > 0 {
            self.states.insert((to, tokens), self.states[&(from, tokens)].clone());
        }
        for group in 0..self.cache.groups.len() {
            for index in 0..tokens.div_ceil(PAGE_TOKENS) {
                let page = self.pages[&(from, group, index)];
                if index < tokens / PAGE_TOKENS {
                    self.pages.insert((to, group, index), page);
                } else {
                    let copy = self.page(to, group, index)?;
                    self.backend.copy(page, copy, self.cache.page_bytes)?;
                }
            }
        }
        Ok(())
    }

    fn page(&mut self, sequence: usize, group: usize, index: usize) -> Result<Address> {
        if let Some(&page) = self.pages.get(&(sequence, group, index)) {
            return Ok(page);
        }
        let page = self.new_page()?;
        self.pages.insert((sequence, group, index), page);
        Ok(page)
    }

    /// It is full of NaN, as a recycled one may be.
    fn new_page(&mut self) -> Result<Address> {
        let buffer = self.backend.allocate(self.cache.page_bytes)?;
        self.buffers.push(buffer);
        let page = Address::start_of(buffer);
        self.backend.write(page, self.cache.page_bytes, &mut |bytes| bytes.fill(0xff))?;
        Ok(page)
    }

    /// Builds the batch that [`Rig::run_batch`] runs.
    pub fn plan(&mut self, feeds: &[Feed]) -> Result<()> {
        self.batch.clear();
        for feed in feeds {
            let rows = self.batch.push_span(feed.position, feed.inputs.iter().copied());
            for group in 0..self.cache.groups.len() {
                let first = self.cache.groups[group].first_visible(feed.position) / PAGE_TOKENS;
                let indices = first..(feed.position + rows.len()).div_ceil(PAGE_TOKENS);
                let pages: Result<Vec<_>> = indices.map(|index| self.page(feed.sequence, group, index)).collect();
                self.batch.push_table(first, pages?);
            }
            self.batch.spans.last_mut().expect("a span was pushed").adapter = feed.adapter.clone();
            if let Some((count, before)) = &feed.pooled {
                self.batch.pooled_ranges.push(rows.end - count..rows.end);
                self.batch.pooled_before.extend(before);
            }
            let after = (0..self.cache.state_pages).map(|_| self.new_page()).collect::<Result<Vec<_>>>()?;
            self.batch.states.extend(after.iter().enumerate().map(|(page, &after)| StatePage {
                before: (feed.position > 0).then(|| self.states[&(feed.sequence, feed.position)][page]),
                after,
            }));
            self.states.insert((feed.sequence, feed.position + rows.len()), after);
            let output = |row| Output::new(row, feed.choice, true);
            self.batch.outputs.extend((rows.end - feed.outputs..rows.end).map(output));
        }
        Ok(())
    }

    /// Runs the planned batch, or only begins it and takes `most_steps` paused steps.
    pub fn run_batch(&mut self, most_steps: Option<usize>) -> Result<()> {
        let ops = &self.program.ops;
        let experts_at = |op: usize| match &ops[op] {
            Op::Experts(mixture) if self.fetching_experts => &mixture.experts[..],
            _ => &[],
        };
        let next_wait = |from: usize| (from..ops.len()).find(|&op| !experts_at(op).is_empty()).unwrap_or(usize::MAX);
        let mut tensors = self.tensors.clone();
        let mut ready_ops = next_wait(0);
        for id in (0..ops.len()).flat_map(experts_at).flat_map(|expert| expert.tensors()) {
            tensors[id.0 as usize] = self.tensors[0];
        }
        for step in 0..most_steps.map_or(usize::MAX, |steps| steps + 1) {
            let pass = Pass {
                program: self.program,
                cache: &self.cache,
                tensors: &tensors,
                batch: &self.batch,
                streams: &[],
                ready_ops,
            };
            if step == 0 {
                self.backend.begin(pass)?;
                continue;
            }
            let deadline = (self.pausing || most_steps.is_some()).then(Instant::now);
            match self.backend.advance(pass, Limit { deadline, device_time: None })? {
                Progress::Finished => break,
                Progress::Paused => {}
                Progress::Waiting => {
                    let mut is_routed = vec![false; experts_at(ready_ops).len()];
                    self.backend.read_routes(&mut is_routed)?;
                    let routed = experts_at(ready_ops).iter().zip(is_routed).filter(|&(_, is_routed)| is_routed);
                    for id in routed.flat_map(|(expert, _)| expert.tensors()) {
                        tensors[id.0 as usize] = self.tensors[id.0 as usize];
                    }
                    ready_ops = next_wait(ready_ops + 1);
                }
            }
        }
        Ok(())
    }

    /// One pass; returns a row per output.
    pub fn run(&mut self, feeds: &[Feed]) -> Result<Vec<Row>> {
        self.plan(feeds)?;
        self.run_planned()
    }

    pub fn run_planned(&mut self) -> Result<Vec<Row>> {
        self.run_batch(None)?;
        let picks = self.backend.picks().to_vec();
        assert_eq!(picks.len(), self.batch.outputs.len(), "one pick per output");
        let read = |(output, pick)| {
            let mut logits = vec![0.0; self.program.vocabulary];
            self.backend.read_logits(output, &mut logits)?;
            Ok(Row { logits, pick })
        };
        picks.into_iter().enumerate().map(read).collect()
    }

    /// Feeds a whole sequence from its start, `chunk` tokens a pass; returns a row per token.
    pub fn run_sequence(&mut self, sequence: usize, tokens: &[u32], chunk: usize) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for tokens in tokens.chunks(chunk) {
            rows.extend(self.run(&[Feed::new(sequence, rows.len(), tokens)])?);
        }
        Ok(rows)
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        for buffer in self.buffers.drain(..) {
            self.backend.free(buffer);
        }
    }
}
