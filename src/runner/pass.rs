//! Takes one batch through a model's ops, over as many steps as that needs.
//!
//! From [`Runner::begin_pass`] until the pass ends or is abandoned, the runner moves and frees nothing.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::fetch::{Fetch, place_experts};
use super::{Runner, Trace};
use crate::backend::{Address, Allowance, Batch, BufferId, Input, Limit, Pass, Progress, StatePage, Stream, Written};
use crate::error::catch_panic;
use crate::kv::{Kv, Place, Sequence, StateFrames, Tier};
use crate::{Error, ErrorKind, Result};

/// Where a pass finds its weights. The lists are kept from pass to pass for their memory.
pub struct Placement {
    /// By [`crate::model::TensorId`].
    addresses: Vec<Address>,
    streams: Vec<Stream>,
    /// The mixtures that lack some of their experts, in order.
    partial_mixtures: Vec<usize>,
    is_routed: Vec<bool>,
}

impl Placement {
    pub fn new(tensors: usize) -> Self {
        Self {
            addresses: vec![Address::start_of(BufferId(0)); tensors],
            streams: Vec::new(),
            partial_mixtures: Vec::new(),
            is_routed: Vec::new(),
        }
    }
}

enum Stage {
    /// The ops before this one have ended.
    Reached(usize),
    /// The op waits for weights.
    Fetching { op: usize, fetch: Fetch },
    /// The back end is working on the ops before this one.
    Computing { ready_ops: usize },
}

pub struct RunningPass {
    stage: Stage,
    has_begun: bool,
    /// Spent on it so far.
    time: Duration,
}

/// What came of one call of [`Runner::advance`].
pub enum Advanced {
    /// There is more to do.
    Partly,
    /// Only sampling is left, and it waits for the batch's masks.
    NeedsMasks,
    Finished {
        time: Duration,
    },
    /// The back end met a bug of ours. The pass is abandoned, and other passes may still work.
    Failed(Error),
}

impl Runner {
    /// Adds a sequence's rows to a batch, with the pages that they use.
    pub fn push_span(
        &self,
        batch: &mut Batch,
        kv: &Kv,
        sequence: &Sequence,
        positions: Range<usize>,
        token_at: impl Fn(usize) -> u32,
    ) {
        let address = |frame| self.address(Place { tier: Tier::Device, frame });
        batch.push_span(positions.start, positions.clone().map(|position| Input::Token(token_at(position))));
        for group in 0..kv.groups().len() {
            let (first, frames) = kv.frames(sequence, group, positions.clone());
            batch.push_table(first, frames.map(address));
        }
        for StateFrames { before, after } in kv.state_frames(sequence) {
            batch.states.push(StatePage { before: before.map(address), after: address(after) });
        }
    }

    /// Fixes where every weight is. [`Runner::settle`] must have finished, with no budget or layer changed since.
    pub fn begin_pass(&mut self) {
        let Self { weights, placement, resources, .. } = self;
        weights.place(&resources.budget.tiers, &mut placement.addresses, &mut placement.streams);
        resources.traffic.misses += placement.streams.len() as u64;
        resources.traffic.hits += (self.sizes.footprint.layers() - placement.streams.len()) as u64;
        placement.partial_mixtures.clear();
        for (mixture, cache) in weights.expert_caches.iter().enumerate() {
            place_experts(weights, mixture, &mut placement.addresses);
            if !cache.is_whole() {
                placement.partial_mixtures.push(mixture);
            }
        }
        self.pass = Some(RunningPass { stage: Stage::Reached(0), has_begun: false, time: Duration::ZERO });
    }

    /// It may have stored some keys and values, past the ends of its sequences.
    pub fn abandon_pass(&mut self) {
        self.pass = None;
    }

    /// The time that the running pass has taken so far.
    pub fn pass_time(&self) -> Duration {
        self.pass.as_ref().map_or(Duration::ZERO, |pass| pass.time)
    }

    /// Works on the pass. `batch` is the same in every call, except that its masks may arrive late. An error ends
    /// the pass.
    pub fn advance(&mut self, batch: &Batch, has_masks: bool, limit: Limit, trace: &mut Trace) -> Result<Advanced> {
        let mut pass = self.pass.take().expect("a pass has begun");
        let start = self.clock.now();
        let advanced = self.run_stages(&mut pass, batch, has_masks, Allowance::new(limit, self.usage()), trace)?;
        pass.time += self.clock.now() - start;
        match advanced {
            Advanced::Finished { .. } => return Ok(Advanced::Finished { time: pass.time }),
            Advanced::Partly | Advanced::NeedsMasks => self.pass = Some(pass),
            Advanced::Failed(_) => {}
        }
        Ok(advanced)
    }

    fn run_stages(
        &mut self,
        pass: &mut RunningPass,
        batch: &Batch,
        has_masks: bool,
        allowance: Allowance,
        trace: &mut Trace,
    ) -> Result<Advanced> {
        let held_op = if has_masks { usize::MAX } else { self.program.ops.len() - 1 };
        loop {
            match &mut pass.stage {
                &mut Stage::Reached(op) if op == held_op => return Ok(Advanced::NeedsMasks),
                &mut Stage::Reached(op) => {
                    pass.stage = match self.fetch_for(op)? {
                        Some(fetch) => Stage::Fetching { op, fetch },
                        None => self.computing_from(op, held_op, trace),
                    };
                }
                Stage::Fetching { op, fetch } => {
                    if !self.fetch(fetch, allowance, trace)? {
                        return Ok(Advanced::Partly);
                    }
                    pass.stage = self.computing_from(*op, held_op, trace);
                }
                &mut Stage::Computing { ready_ops } => {
                    return self.compute(pass, batch, ready_ops, allowance.left(self.usage()), trace);
                }
            }
        }
    }

    /// The ops, in no order, that must wait for their layer to be read from the file, or for their experts.
    fn waiting_ops(&self) -> impl Iterator<Item = usize> {
        let from_file = self.placement.streams.iter().filter(|stream| stream.from.is_none());
        let mixtures = self.placement.partial_mixtures.iter().map(|&mixture| self.weights.units.mixtures[mixture].op);
        from_file.map(|stream| stream.ops.start).chain(mixtures)
    }

    /// Lets the back end run from `op` up to the next op that must wait. While tracing, every op does.
    fn computing_from(&self, op: usize, held_op: usize, trace: &Trace) -> Stage {
        let next_wait = self.waiting_ops().filter(|&waiting| waiting > op).min().unwrap_or(usize::MAX);
        Stage::Computing { ready_ops: if trace.is_on() { op + 1 } else { next_wait.min(held_op) } }
    }

    fn fetch_for(&mut self, op: usize) -> Result<Option<Fetch>> {
        let Placement { streams, partial_mixtures, is_routed, .. } = &mut self.placement;
        let units = &self.weights.units;
        if let Some(&mixture) = partial_mixtures.iter().find(|&&mixture| units.mixtures[mixture].op == op) {
            return Fetch::experts(mixture, &mut self.weights, &mut self.resources, is_routed).map(Some);
        }
        let stream = streams.iter().find(|stream| stream.from.is_none() && stream.ops.start == op);
        Ok(stream.map(|stream| {
            let layer = units.layers.iter().position(|layer| layer.ops == stream.ops).expect("a stream is a layer");
            Fetch::Layer { layer, to: stream.to, written: Written::default() }
        }))
    }

    /// Returns whether all of it is there.
    fn fetch(&mut self, fetch: &mut Fetch, allowance: Allowance, trace: &mut Trace) -> Result<bool> {
        let start = Instant::now();
        let is_whole = loop {
            if !fetch.piece(&mut self.weights, &mut self.resources, allowance.piece_bytes())? {
                break true;
            }
            if allowance.is_spent(self.usage()) {
                break false;
            }
        };
        if is_whole && let Fetch::Experts { mixture, .. } = *fetch {
            place_experts(&self.weights, mixture, &mut self.placement.addresses);
        }
        self.resources.traffic.stalled += start.elapsed();
        trace.record(fetch.name(), start);
        Ok(is_whole)
    }

    fn compute(
        &mut self,
        running: &mut RunningPass,
        batch: &Batch,
        ready_ops: usize,
        limit: Limit,
        trace: &mut Trace,
    ) -> Result<Advanced> {
        let Self { program, sizes, placement, resources, .. } = self;
        let Placement { addresses, streams, .. } = placement;
        let pass = Pass { program, cache: &sizes.cache, tensors: addresses, batch, streams, ready_ops };
        let start = Instant::now();
        let progress = catch_panic(|| {
            if !std::mem::replace(&mut running.has_begun, true) {
                resources.backend.begin(pass)?;
            }
            resources.backend.advance(pass, limit)
        });
        trace.record(program.ops.get(ready_ops - 1).map_or("ops", |op| op.name()), start);
        match progress {
            Ok(Progress::Paused) => Ok(Advanced::Partly),
            Ok(Progress::Waiting) => {
                running.stage = Stage::Reached(ready_ops);
                Ok(Advanced::Partly)
            }
            Ok(Progress::Finished) => Ok(Advanced::Finished { time: running.time }),
            Err(error) if error.kind == ErrorKind::Internal => Ok(Advanced::Failed(error)),
            Err(error) => Err(error),
        }
    }
}
