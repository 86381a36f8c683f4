//! Runs a probe's passes on one back end.
//!
//! Two sequences hold the same tokens, so that a row has one right value in whichever pass it is computed. Where the
//! probe attends, both start after a whole segment of keys, which is one real page listed again and again.

use std::ops::Range;
use std::sync::Arc;

use super::miniature::{Probe, Weights};
use crate::Result;
use crate::backend::{
    Adapted, Address, Backend, Batch, BufferId, Bundle, Input, Limit, Output, Pass, Progress, SEGMENT_TOKENS,
    StatePage, Stream,
};
use crate::model::{CacheLayout, KvType, PAGE_TOKENS};
use crate::pool::SharedPool;
use crate::sample::Choice;

const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sequence {
    Plain,
    /// It runs with the probe's adapter.
    Adapted,
}

/// Some of a sequence's rows. They start at 0, or where its last feed ended.
pub struct Feed {
    pub sequence: Sequence,
    pub rows: Range<usize>,
    /// The last this many get logits.
    pub outputs: usize,
}

impl Feed {
    pub fn new(sequence: Sequence, rows: Range<usize>) -> Self {
        Self { sequence, outputs: rows.len(), rows }
    }
}

pub struct Row {
    pub sequence: Sequence,
    pub index: usize,
    pub logits: Vec<f32>,
}

impl std::fmt::Display for Row {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let adapter = if self.sequence == Sequence::Adapted { " with an adapter" } else { "" };
        write!(out, "row {}{adapter}", self.index)
    }
}

/// Where a sequence keeps what it remembers.
#[derive(Default)]
struct Memory {
    /// From position 0.
    pages: Vec<Address>,
    /// The pages of its latest state, and those that its next state goes to.
    state: Vec<Address>,
    next_state: Vec<Address>,
}

/// Frees its buffers when dropped.
pub struct Bench<'a> {
    pub backend: &'a mut dyn Backend,
    probe: &'a Probe,
    cache: CacheLayout,
    buffers: Vec<BufferId>,
    tensors: Vec<Address>,
    tensor_bytes: usize,
    adapter: Option<Adapted>,
    streams: Vec<Stream>,
    /// By [`Sequence`].
    memories: [Memory; 2],
    /// The position of each sequence's row 0.
    start: usize,
}

impl<'a> Bench<'a> {
    /// No pass and no sequence will have more than `most_rows` rows.
    pub fn new(
        backend: &'a mut dyn Backend,
        pool: &SharedPool,
        probe: &'a Probe,
        weights: &Weights,
        kv_type: KvType,
        most_rows: usize,
    ) -> Result<Self> {
        let bundle = Bundle::new(weights.tensors.iter().cloned());
        let mut bench = Self {
            backend,
            probe,
            cache: CacheLayout::new(&probe.program, kv_type),
            buffers: Vec::new(),
            tensors: Vec::new(),
            tensor_bytes: bundle.bytes(),
            adapter: None,
            streams: Vec::new(),
            memories: Default::default(),
            start: 0,
        };
        let start = bench.upload(&bundle, pool)?;
        bench.tensors = bundle.offsets().map(|offset| start.plus(offset)).collect();
        if weights.adapter.bundle.bytes() > 0 {
            let adapter = weights.adapter.placed_at(bench.upload(&weights.adapter.bundle, pool)?);
            bench.adapter = Some(Adapted { adapter: Arc::new(adapter), scale: 1.0 });
        }
        if !bench.cache.groups.is_empty() {
            bench.store_first_segment(most_rows)?;
        }
        if bench.cache.state_pages > 0 {
            for sequence in 0..bench.memories.len() {
                bench.memories[sequence].state = bench.allocate_pages(bench.cache.state_pages)?;
                bench.memories[sequence].next_state = bench.allocate_pages(bench.cache.state_pages)?;
            }
        }
        Ok(bench)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let buffer = self.backend.allocate(bytes)?;
        self.buffers.push(buffer);
        Ok(Address::start_of(buffer))
    }

    fn allocate_pages(&mut self, count: usize) -> Result<Vec<Address>> {
        let first = self.allocate(count * self.cache.page_bytes)?;
        Ok((0..count).map(|page| first.plus(page * self.cache.page_bytes)).collect())
    }

    fn upload(&mut self, bundle: &Bundle, pool: &SharedPool) -> Result<Address> {
        let start = self.allocate(bundle.bytes())?;
        bundle.write_all(self.backend, &mut pool.lock(), start, PIECE_BYTES)?;
        Ok(start)
    }

    /// Fills one page, and gives both sequences a segment of it and then pages of their own.
    fn store_first_segment(&mut self, most_rows: usize) -> Result<()> {
        let shared = self.allocate_pages(1)?;
        self.memories[Sequence::Plain as usize].pages = shared.clone();
        for first in (0..PAGE_TOKENS).step_by(most_rows) {
            self.run(&[Feed {
                sequence: Sequence::Plain,
                rows: first..PAGE_TOKENS.min(first + most_rows),
                outputs: 0,
            }])?;
        }
        self.start = SEGMENT_TOKENS;
        for sequence in 0..self.memories.len() {
            let own = self.allocate_pages(most_rows.div_ceil(PAGE_TOKENS))?;
            self.memories[sequence].pages = [shared.repeat(SEGMENT_TOKENS / PAGE_TOKENS), own].concat();
        }
        Ok(())
    }

    /// From now on, each pass must fetch the block's tensors from RAM.
    pub fn move_block_to_ram(&mut self) -> Result<()> {
        let to = self.tensors[self.probe.first_block_tensor];
        let bytes = self.tensor_bytes - to.offset;
        let from = Address::start_of(self.backend.allocate_host(bytes)?);
        self.buffers.push(from.buffer);
        self.backend.copy(to, from, bytes)?;
        self.backend.write(to, bytes, &mut |out| out.fill(0))?;
        self.streams.push(Stream { from: Some(from), to, bytes, ops: self.probe.program.layer_ops[0].clone() });
        Ok(())
    }

    /// One pass; returns a row for each output.
    pub fn run(&mut self, feeds: &[Feed]) -> Result<Vec<Row>> {
        let mut batch = Batch::default();
        for feed in feeds.iter() {
            self.add_span(&mut batch, feed);
        }
        self.run_batch(&batch)?;
        // One read for all rows, as beside a renderer each read may wait for its turn on the card.
        let vocabulary = self.probe.program.vocabulary;
        let mut all_logits = vec![0.0; batch.outputs.len() * vocabulary];
        if !all_logits.is_empty() {
            self.backend.read_logits(0, &mut all_logits)?;
        }
        let mut rows = Vec::new();
        for feed in feeds {
            for index in feed.rows.end - feed.outputs..feed.rows.end {
                let logits = all_logits[rows.len() * vocabulary..][..vocabulary].to_vec();
                rows.push(Row { sequence: feed.sequence, index, logits });
            }
        }
        Ok(rows)
    }

    fn add_span(&mut self, batch: &mut Batch, feed: &Feed) {
        let positions = self.start + feed.rows.start..self.start + feed.rows.end;
        let vocabulary = self.probe.program.vocabulary;
        let token = |position: usize| Input::Token(((position * 37 + position / PAGE_TOKENS) % vocabulary) as u32);
        let rows = batch.push_span(positions.start, positions.clone().map(token));
        if feed.sequence == Sequence::Adapted {
            batch.spans.last_mut().expect("a span was pushed").adapter = self.adapter.clone();
        }
        batch.outputs.extend((rows.end - feed.outputs..rows.end).map(|row| Output::new(row, Choice::Greedy, false)));

        let memory = &mut self.memories[feed.sequence as usize];
        // At most one of a probe's layers stores keys.
        if let Some(kind) = self.cache.groups.first() {
            let first = kind.first_visible(positions.start) / PAGE_TOKENS;
            batch.push_table(first, memory.pages[first..positions.end.div_ceil(PAGE_TOKENS)].iter().copied());
        }
        for (&before, &after) in memory.state.iter().zip(&memory.next_state) {
            batch.states.push(StatePage { before: (positions.start > 0).then_some(before), after });
        }
        std::mem::swap(&mut memory.state, &mut memory.next_state);
    }

    pub fn run_batch(&mut self, batch: &Batch) -> Result<()> {
        let pass = Pass {
            program: &self.probe.program,
            cache: &self.cache,
            tensors: &self.tensors,
            batch,
            streams: &self.streams,
            ready_ops: usize::MAX,
        };
        self.backend.begin(pass)?;
        while self.backend.advance(pass, Limit::NONE)? == Progress::Paused {}
        Ok(())
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        for buffer in self.buffers.drain(..) {
            self.backend.free(buffer);
        }
    }
}
