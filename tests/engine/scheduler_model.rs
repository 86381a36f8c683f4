//! Drives the real scheduler and cache with random operations, on a device whose "KV" for a token is a hash of
//! everything before it. A page that is stale, wrongly shared or copied late shows as a wrong hash.

use std::collections::{BTreeMap, VecDeque};

use engine::kv::{Kv, Need, PageMemory, Place, Scope, StateFrames, Tier};
use engine::model::{CacheKind, PAGE_TOKENS};
use engine::sched::{
    Chunk, ChunkKind, Config, EXTRA_OUTPUTS, Job, PassLimits, Planned, PromptOutputs, Ranking, Scheduler, SequenceId,
};
use engine::{Batching, Policy, RequestId, SessionId, State};
use fastrand::Rng;

const MAX_LEN: usize = 200;
const GARBAGE: u64 = u64::MAX;

#[derive(Default)]
struct FakeMemory {
    frames: [Vec<[u64; PAGE_TOKENS]>; 2],
    live: [usize; 2],
    limit: [usize; 2],
    /// Device frames past this many need `Pressing`.
    spare: usize,
    copies: VecDeque<(Place, Place)>,
}

impl PageMemory for FakeMemory {
    fn grow(&mut self, tier: Tier, need: Need) -> usize {
        let index = tier as usize;
        let limit = if (tier, need) == (Tier::Device, Need::Spare) { self.spare } else { usize::MAX };
        let added = limit.min(self.limit[index]).saturating_sub(self.live[index]).min(3);
        self.live[index] += added;
        let len = self.frames[index].len().max(self.live[index]);
        self.frames[index].resize(len, [GARBAGE; PAGE_TOKENS]);
        added
    }

    fn frame_limit(&self) -> usize {
        self.limit[0]
    }

    fn copy(&mut self, from: Place, to: Place) {
        self.copies.push_back((from, to));
    }
}

impl FakeMemory {
    fn settle(&mut self) {
        while let Some((from, to)) = self.copies.pop_front() {
            self.frames[to.tier as usize][to.frame] = self.frames[from.tier as usize][from.frame];
        }
        self.frames.iter_mut().zip(self.live).for_each(|(frames, live)| frames.truncate(live));
    }
}

fn hashes(tokens: &[u32]) -> Vec<u64> {
    let next = |hash: &mut u64, &token: &u32| {
        *hash = (hash.rotate_left(23) ^ u64::from(token + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(*hash)
    };
    tokens.iter().scan(1, next).collect()
}

fn next_token(tokens: &[u32]) -> u32 {
    (hashes(tokens).pop().unwrap() >> 63) as u32
}

#[derive(Default, Debug)]
struct Seen {
    cached: u64,
    preemptions: u64,
    swapped_in: u64,
    evictions: u64,
    finished: u64,
    /// Wrong ones, and right ones.
    guesses: [u64; 2],
}

/// A request's data is the prompt positions that it has had scored.
struct Simulation {
    rng: Rng,
    scheduler: Scheduler<Vec<usize>>,
    memory: FakeMemory,
    limits: PassLimits,
    now_us: u64,
    /// How often each request has ended.
    ended: Vec<u32>,
    live: Vec<SequenceId>,
    is_planning: bool,
    pass: Vec<Chunk>,
    sessions: BTreeMap<u64, Vec<u32>>,
    pins: Vec<SequenceId>,
    recent: Vec<Vec<u32>>,
    finished: u64,
    guesses: [u64; 2],
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut window = || CacheKind::Window { tokens: [1, 5, 32, 33, 70][rng.usize(..5)] };
        let kinds = [vec![CacheKind::Full], vec![window()], vec![window(), CacheKind::Full, window()]];
        let policy = [Policy::FirstCome, Policy::ShortestFirst, Policy::RoundRobin][rng.usize(..3)];
        let config = Config {
            slots: rng.usize(1..8),
            ranking: Ranking { policy, ageing_us: 2000, time_slice_us: 300 },
            batching: if rng.bool() { Batching::IMMEDIATE } else { Batching { min: 3, timeout_us: 200, max: 5 } },
            chunk_rows: [7, 40, 150][rng.usize(..3)],
        };
        let state_pages = if seed % 4 == 3 { rng.usize(1..4) } else { 0 };
        let scheduler =
            Scheduler::new(config, Kv::new(kinds[seed as usize % 4 % 3].clone(), state_pages, rng.usize(..40)));
        let least = scheduler.peak_pages(MAX_LEN);
        Self {
            memory: FakeMemory { limit: [2 * least, rng.usize(..3) * 10], spare: least, ..FakeMemory::default() },
            limits: PassLimits { alone: config.chunk_rows, beside_replies: config.chunk_rows / 2, less_urgent: 0 },
            rng,
            scheduler,
            now_us: 0,
            ended: Vec::new(),
            live: Vec::new(),
            is_planning: false,
            pass: Vec::new(),
            sessions: BTreeMap::new(),
            pins: Vec::new(),
            recent: vec![Vec::new(); 4],
            finished: 0,
            guesses: [0; 2],
        }
    }

    /// Often the start of an earlier sequence, so that prefixes are shared and fork anywhere.
    fn related_tokens(&mut self) -> Vec<u32> {
        let mut tokens = self.recent[self.rng.usize(..4)].clone();
        tokens.truncate(self.rng.usize(..2 * MAX_LEN).min(MAX_LEN - 60));
        tokens
    }

    fn submit(&mut self) {
        let mut tokens = self.related_tokens();
        let added = self.rng.usize(usize::from(tokens.is_empty())..40);
        tokens.extend((0..added).map(|_| self.rng.u32(..3)));
        self.recent[self.rng.usize(..4)] = tokens.clone();
        let scored_from = (self.rng.u8(..8) == 0).then(|| self.rng.usize(..tokens.len()) * self.rng.usize(..2));
        let job = Job {
            prompt_len: tokens.len(),
            max_len: tokens.len() + self.rng.usize(..20),
            tokens,
            priority: self.rng.i32(-1..3),
            arrival_us: self.now_us,
            prompt_outputs: scored_from.map_or(PromptOutputs::Last, PromptOutputs::ScoredFrom),
            draft: Vec::new(),
            scope: Scope([u32::from(self.rng.u8(..5) == 0); 4]),
        };
        let id = SequenceId { request: RequestId(self.ended.len() as u64), index: 0 };
        if self.pins.len() < 2 && self.rng.u8(..12) == 0 {
            self.pins.push(id);
        }
        self.live.push(id);
        self.scheduler.submit(id, job, Vec::new());
        self.ended.push(0);
    }

    fn end(&mut self, id: SequenceId) -> Vec<u32> {
        self.live.retain(|&live| live != id);
        self.ended[id.request.0 as usize] += 1;
        self.scheduler.remove(id, true).expect("a live request is scheduled").job.tokens
    }

    /// Forces tokens on some replies, and gives others drafts whose every guess may be wrong.
    fn look_ahead(&mut self) {
        let rng = &mut self.rng;
        let running: Vec<SequenceId> = self.scheduler.running().map(|(id, _)| id).collect();
        for id in running {
            let entry = self.scheduler.get_mut(id).unwrap();
            let room = entry.job.max_len - entry.job.tokens.len();
            if entry.state == State::Decode && rng.u8(..8) == 0 {
                entry.job.tokens.extend((0..rng.usize(..room)).map(|_| rng.u32(..3)));
            }
            let mut guessed = entry.job.tokens.clone();
            for _ in 0..rng.usize(..12).saturating_sub(5) {
                guessed.push(if rng.u8(..4) == 0 { 2 } else { next_token(&guessed) });
            }
            entry.job.draft = guessed.split_off(entry.job.tokens.len());
        }
    }

    /// Often stops short of a whole plan, so that any other operation comes between two of its pieces.
    fn plan(&mut self) {
        if !std::mem::replace(&mut self.is_planning, true) {
            self.look_ahead();
            self.scheduler.begin_plan(PassLimits { less_urgent: [0, 1, 3, 200][self.rng.usize(..4)], ..self.limits });
        }
        loop {
            match self.scheduler.plan_piece(self.now_us, &mut self.memory) {
                Planned::Done => break,
                Planned::Starved(id) => {
                    assert!(!self.pins.is_empty(), "a request that fits the budget found no pages");
                    self.end(id);
                }
                Planned::Working | Planned::Started(_) | Planned::Preempted(_) => {}
            }
            if self.rng.u8(..20) == 0 {
                return;
            }
        }
        self.is_planning = false;
        self.scheduler.take_chunks(&mut self.pass);
        let further_rows =
            self.pass.iter().map(|chunk| chunk.positions.len() - usize::from(chunk.kind == ChunkKind::Decode));
        assert!(further_rows.sum::<usize>() <= self.limits.alone);
        assert!(
            self.pass.iter().map(|chunk| chunk.outputs.len()).sum::<usize>() <= self.scheduler.slots() + EXTRA_OUTPUTS
        );
        // The pass stores at once, as a real one may before it is abandoned; then it reads.
        self.memory.settle();
        for reading in [false, true] {
            for chunk in &self.pass {
                let entry = self.scheduler.get(chunk.id).unwrap();
                let kv = &self.scheduler.kv;
                let expected = hashes(&(0..chunk.positions.end).map(|at| entry.job.token(at)).collect::<Vec<_>>());
                for (page, StateFrames { before, after }) in kv.state_frames(&entry.sequence).enumerate() {
                    let state_at = |len: usize| Some([!expected[len.checked_sub(1)?] ^ page as u64; PAGE_TOKENS]);
                    let frames = &mut self.memory.frames[0];
                    assert_eq!(before.map(|frame| frames[frame]), state_at(chunk.positions.start), "a state is wrong");
                    frames[after] = state_at(chunk.positions.end).unwrap();
                }
                for (group, kind) in kv.groups().iter().enumerate() {
                    let salt = group as u64 ^ u64::from(entry.job.scope.0[0]) << 32;
                    let (first, frames) = kv.frames(&entry.sequence, group, chunk.positions.clone());
                    let frames: Vec<usize> = frames.collect();
                    let start = if reading { kind.first_visible(chunk.positions.start) } else { chunk.positions.start };
                    for (position, hash) in expected.iter().enumerate().skip(start) {
                        let slot =
                            &mut self.memory.frames[0][frames[position / PAGE_TOKENS - first]][position % PAGE_TOKENS];
                        assert!(!reading || *slot == hash ^ salt, "{:?} reads a wrong key at {position}", chunk.id);
                        *slot = hash ^ salt;
                    }
                }
            }
        }
    }

    fn commit(&mut self) {
        for chunk in std::mem::take(&mut self.pass) {
            let Some(entry) = self.scheduler.get_mut(chunk.id) else { continue };
            let known = entry.job.tokens.len();
            let job = &mut entry.job;
            entry.data.extend(chunk.outputs.clone().filter(|position| position + 1 < known));
            let picks = chunk.positions.end >= known;
            assert!(!picks || chunk.outputs.contains(&(known - 1)));
            let mut right_end = chunk.positions.end.min(known);
            if picks && known < job.max_len {
                job.tokens.push(next_token(&job.tokens));
                while right_end < chunk.positions.end && job.tokens.last() == job.draft.get(right_end - known) {
                    job.tokens.push(next_token(&job.tokens));
                    right_end += 1;
                }
                assert!(job.tokens.len() <= job.max_len);
                self.guesses[0] += u64::from(right_end < chunk.positions.end);
                self.guesses[1] += (right_end - known) as u64;
            }
            let prompt_len = self.scheduler.commit(&chunk, right_end).job.prompt_len;
            if self.pins.contains(&chunk.id) && chunk.positions.end == prompt_len {
                self.scheduler.pin_prompt(chunk.id, &mut self.memory);
            }
            let entry = self.scheduler.get(chunk.id).unwrap();
            if picks && entry.job.tokens.len() == entry.job.max_len {
                let scored = match entry.job.prompt_outputs {
                    PromptOutputs::ScoredFrom(from) => from..prompt_len - 1,
                    _ => 0..0,
                };
                assert!(entry.data.iter().copied().eq(scored), "each prompt row is scored once");
                let tokens = self.end(chunk.id);
                self.finished += 1;
                match self.rng.u8(..12) {
                    0..3 => self.park(tokens),
                    _ => self.recent[self.rng.usize(..4)] = tokens,
                }
            }
        }
    }

    /// Stands for a session's turn, fork or rewind.
    fn park(&mut self, tokens: Vec<u32>) {
        let session = self.rng.u64(..5);
        self.scheduler.park_session(SessionId(session), Scope::PLAIN, &tokens);
        self.sessions.insert(session, tokens);
    }

    fn shrink(&mut self, tier: Tier) {
        let live = self.memory.live[tier as usize];
        let keep = live.min(self.memory.limit[tier as usize]);
        while tier == Tier::Device && self.scheduler.kv.counts().held > keep {
            assert!(self.scheduler.evict_parked() || self.scheduler.preempt_last(self.now_us).is_some());
        }
        while self.scheduler.kv.evict_beyond(tier, keep, &mut self.memory) {}
        self.scheduler.kv.remove_last_frames(tier, live - keep, &mut self.memory);
        self.memory.live[tier as usize] = keep;
    }

    fn resize(&mut self) {
        self.pass.clear();
        self.is_planning = false;
        let least = self.scheduler.peak_pages(MAX_LEN) + self.scheduler.pinned_pages();
        self.memory.limit = [self.rng.usize(least..3 * least), self.memory.limit[1]];
        self.memory.spare = self.rng.usize(..3 * least);
        self.shrink(Tier::Device);
        self.memory.limit[1] = self.rng.usize(..3) * 10;
        self.shrink(Tier::Host);
    }

    fn advance(&mut self) {
        self.now_us += self.rng.u64(..100);
        if self.pass.is_empty() { self.plan() } else { self.commit() }
    }

    fn operate(&mut self) {
        match self.rng.u8(..100) {
            0..10 if self.live.len() < 12 => self.submit(),
            10..12 if !self.live.is_empty() => {
                let id = self.live[self.rng.usize(..self.live.len())];
                self.end(id);
            }
            12..15 => {
                let mut tokens = self.sessions.get(&self.rng.u64(..5)).cloned().unwrap_or_default();
                tokens.truncate(self.rng.usize(..2 * MAX_LEN));
                self.park(tokens);
            }
            15 => self.scheduler.drop_session(SessionId(self.rng.u64(..5))),
            16 => self.resize(),
            17 if self.rng.u8(..4) == 0 => while self.scheduler.kv.drop_one_idle() {},
            18 => {
                self.pins.extract_if(.., |id| !self.live.contains(id)).for_each(|id| self.scheduler.unpin(id.request))
            }
            19 => self.pass.clear(),
            20 => self.scheduler.flush(RequestId(self.ended.len() as u64)),
            _ => self.advance(),
        }
        self.scheduler.audit();
        let pages = self.scheduler.kv.counts();
        assert!(pages.frames == self.memory.live[0] && pages.frames <= self.memory.limit[0], "the budget is kept");
        assert!(pages.on_host <= self.memory.limit[1]);
        assert_eq!(self.scheduler.ids().len(), self.live.len());
    }

    fn drain(mut self, seen: &mut Seen) {
        for _ in 0..20_000 {
            if self.live.is_empty() {
                break;
            }
            self.advance();
        }
        assert!(self.ended.iter().all(|&count| count == 1), "every request ends exactly once");
        self.pins.iter().for_each(|id| self.scheduler.unpin(id.request));
        (0..5).for_each(|session| self.scheduler.drop_session(SessionId(session)));
        while self.scheduler.kv.drop_one_idle() {}
        self.scheduler.audit();
        let pages = self.scheduler.kv.counts();
        assert_eq!((pages.held, pages.idle, pages.on_host), (0, 0, 0), "no page is leaked");
        seen.cached += self.scheduler.totals.cached_tokens;
        seen.preemptions += self.scheduler.totals.preemptions;
        seen.swapped_in += pages.swapped_in;
        seen.evictions += pages.evictions;
        seen.finished += self.finished;
        seen.guesses = [0, 1].map(|kind| seen.guesses[kind] + self.guesses[kind]);
    }
}

#[test]
fn a_million_random_operations_keep_every_invariant() {
    let mut seen = Seen::default();
    for seed in 0..250 {
        // Shown only if the test fails.
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed);
        (0..4000).for_each(|_| simulation.operate());
        simulation.drain(&mut seen);
    }
    let Seen { cached, preemptions, swapped_in, evictions, finished, guesses: [wrong, right] } = seen;
    assert!(
        [cached, preemptions, swapped_in, evictions, finished, wrong, right].iter().all(|&count| count > 5000),
        "{seen:?}"
    );
}
