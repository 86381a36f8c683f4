//! Less urgent work slows a more urgent reply by a quarter at most, and is not starved. The scheduler runs here on
//! modelled machines, whose passes take a time that follows from their rows.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::kv::Kv;
use engine::model::CacheKind;
use engine::sched::{Config, Job, LessUrgentShare, PassLimits, Planned, PromptOutputs, Ranking, Scheduler, SequenceId};
use engine::{Batching, Policy, Request, RequestId};
use testkit::host::{Host, assert_same, request, tokens};

use crate::scheduling::Plenty;

/// In microseconds.
#[derive(Clone, Copy, Debug)]
struct Machine {
    weights: u64,
    /// The first `free_rows` hide behind reading the weights.
    free_rows: u64,
    row: u64,
    /// For each thousand tokens that a sequence in the pass attends to.
    context: u64,
}

const CPU: Machine = Machine { weights: 5000, free_rows: 2, row: 700, context: 700 };
const SLOW_CPU: Machine = Machine { weights: 100, free_rows: 0, row: 20_000, context: 5000 };
const GPU: Machine = Machine { weights: 4000, free_rows: 60, row: 50, context: 20 };

#[derive(Clone, Copy)]
struct Ask {
    priority: i32,
    prompt: usize,
    reply: usize,
}

const PLAYER: Ask = Ask { priority: 0, prompt: 16, reply: 200 };
const LONG_PROMPT: Ask = Ask { priority: 100, prompt: 900, reply: 1 };
const CHATTER: Ask = Ask { priority: 100, prompt: 1, reply: 2000 };

struct Model {
    machine: Machine,
    scheduler: Scheduler<()>,
    share: LessUrgentShare,
    /// Each pass takes up to this much longer or shorter, in percent.
    noise: u64,
    rng: fastrand::Rng,
    prompt_outputs: PromptOutputs,
    now_us: u64,
    passes: u64,
    /// By request, in the order of their submission.
    rows: BTreeMap<u64, usize>,
}

impl Model {
    fn new(machine: Machine, asks: &[Ask]) -> Self {
        let ranking = Ranking { policy: Policy::FirstCome, ageing_us: 5_000_000, time_slice_us: 0 };
        let config = Config { slots: 64, ranking, batching: Batching::IMMEDIATE, chunk_rows: 512 };
        let mut model = Self {
            machine,
            scheduler: Scheduler::new(config, Kv::new(vec![CacheKind::Full], 0, 0)),
            share: LessUrgentShare::default(),
            noise: 0,
            rng: fastrand::Rng::with_seed(1),
            prompt_outputs: PromptOutputs::Last,
            now_us: 0,
            passes: 0,
            rows: BTreeMap::new(),
        };
        for &ask in asks {
            model.submit(ask);
        }
        model
    }

    fn submit(&mut self, Ask { priority, prompt, reply }: Ask) -> SequenceId {
        let number = self.rows.len() as u64;
        self.rows.insert(number, 0);
        let job = Job {
            tokens: tokens(prompt, number),
            prompt_len: prompt,
            max_len: prompt + reply,
            priority,
            arrival_us: self.now_us,
            prompt_outputs: self.prompt_outputs,
            ..Job::default()
        };
        let id = SequenceId { request: RequestId(number), index: 0 };
        self.scheduler.submit(id, job, ());
        id
    }

    fn pass(&mut self) {
        self.scheduler.begin_plan(PassLimits { alone: 512, beside_replies: 64, less_urgent: self.share.rows() });
        while self.scheduler.plan_piece(self.now_us, &mut Plenty) != Planned::Done {}
        let mut chunks = Vec::new();
        self.scheduler.take_chunks(&mut chunks);
        let Machine { weights, free_rows, row, context } = self.machine;
        let rows: u64 = chunks.iter().map(|chunk| chunk.positions.len() as u64).sum();
        let attended: u64 = chunks.iter().map(|chunk| chunk.positions.end as u64).sum();
        let exact_us = weights + rows.saturating_sub(free_rows) * row + attended * context / 1000;
        let time_us = exact_us * self.rng.u64(100 - self.noise..=100 + self.noise) / 100;
        self.share.learn(self.scheduler.contest(&chunks), Duration::from_micros(time_us));
        self.now_us += time_us;
        self.passes += 1;
        for chunk in &chunks {
            *self.rows.get_mut(&chunk.id.request.0).unwrap() += chunk.positions.len();
            let job = &mut self.scheduler.get_mut(chunk.id).unwrap().job;
            job.tokens.extend((!chunk.outputs.is_empty()).then_some(7));
            let has_ended = job.tokens.len() == job.max_len;
            self.scheduler.commit(chunk, chunk.positions.end);
            if has_ended {
                self.scheduler.remove(chunk.id, false);
            }
        }
    }

    /// Returns how long it takes.
    fn run(&mut self, ask: Ask) -> f64 {
        let start_us = self.now_us;
        let id = self.submit(ask);
        while self.scheduler.get(id).is_some() {
            self.pass();
        }
        (self.now_us - start_us) as f64
    }

    fn rows_of(&self, requests: std::ops::Range<u64>) -> usize {
        self.rows.range(requests).map(|(_, rows)| rows).sum()
    }
}

#[test]
fn less_urgent_work_slows_a_request_by_a_quarter_at_most_and_uses_that_time() {
    let urgent_asks = [PLAYER, Ask { reply: 24, ..PLAYER }, Ask { prompt: 3000, reply: 20, ..PLAYER }];
    let crowds = [vec![LONG_PROMPT; 7], vec![CHATTER; 7], [[LONG_PROMPT; 30], [CHATTER; 30]].concat()];
    for machine in [CPU, SLOW_CPU, GPU] {
        for (urgent, crowd) in urgent_asks.iter().flat_map(|&ask| crowds.iter().map(move |crowd| (ask, crowd))) {
            for noise in [0, 10] {
                let alone = Model::new(machine, &[]).run(urgent);
                let mut model = Model { noise, ..Model::new(machine, crowd) };
                let slowdown = model.run(urgent) / alone;
                let gained = model.rows_of(0..crowd.len() as u64);
                let case = format!("{machine:?}, {} + {} tokens, {} others", urgent.prompt, urgent.reply, crowd.len());
                assert!(slowdown <= 1.25 && gained * 10 >= urgent.reply, "{case}: {slowdown}x for {gained} rows");
            }
        }
    }
}

#[test]
fn the_cheaper_a_row_is_the_more_of_them_less_urgent_work_gets() {
    let rows_a_pass = |machine, ask| {
        let mut model = Model::new(machine, &[ask; 7]);
        model.run(Ask { reply: 100, ..PLAYER });
        model.rows_of(0..7) as f64 / 100.0
    };
    assert!(rows_a_pass(CPU, LONG_PROMPT) > 1.5 && rows_a_pass(GPU, LONG_PROMPT) > 40.0);
    assert!(rows_a_pass(GPU, CHATTER) > 6.0);
}

#[test]
fn nothing_starves_under_an_endless_stream_of_more_urgent_work() {
    for urgent in [PLAYER, Ask { prompt: 512, reply: 1, ..PLAYER }, Ask { prompt: 1, reply: 1, ..PLAYER }] {
        let middle = Ask { priority: 50, prompt: 100_000, reply: 1 };
        let mut model = Model::new(CPU, &[middle, LONG_PROMPT, CHATTER, CHATTER]);
        while model.passes < 400 {
            model.run(urgent);
        }
        let rows = [0, 1, 2, 3].map(|request| model.rows[&request]);
        assert!(rows.iter().all(|&rows| rows >= 10), "{rows:?}");
        assert!(rows[0] >= 3 * model.rows_of(1..4), "the least urgent took too much: {rows:?}");
    }
}

#[test]
fn newcomers_do_not_keep_the_longest_wait_from_its_turn() {
    let text = |priority| Ask { priority, prompt: 30, reply: 1 };
    let mut model = Model { prompt_outputs: PromptOutputs::Whole, ..Model::new(CPU, &[]) };
    let least_urgent = model.submit(text(2));
    while model.passes < 400 {
        model.submit(text(1));
        model.run(text(0));
        // The backlog leaves slots free, so that only turns decide.
        while model.scheduler.ids().len() > 10 {
            let newest = model.scheduler.ids().last().unwrap();
            model.scheduler.remove(newest, false);
        }
    }
    assert!(model.scheduler.get(least_urgent).is_none());
}

#[test]
fn an_encoders_less_urgent_texts_get_whole_passes_at_the_same_cost() {
    let time_and_rows = |others: u64| {
        let mut model = Model { prompt_outputs: PromptOutputs::Whole, ..Model::new(CPU, &[]) };
        for _ in 0..others {
            model.submit(Ask { prompt: 100, ..LONG_PROMPT });
        }
        let time: f64 = (0..300).map(|_| model.run(Ask { prompt: 30, reply: 1, ..PLAYER })).sum();
        (time, model.rows_of(0..others))
    };
    let (time, rows) = time_and_rows(50);
    assert!(time <= 1.25 * time_and_rows(0).0 && rows >= 1000, "{time} for {rows} rows");
}

#[test]
fn less_urgent_replies_take_turns_and_prompts_finish_one_by_one() {
    let mut model = Model::new(CPU, &[CHATTER, CHATTER, CHATTER, CHATTER, LONG_PROMPT, LONG_PROMPT]);
    model.run(PLAYER);
    let replies = [0, 1, 2, 3].map(|request| model.rows[&request]);
    assert!(replies.iter().all(|rows| rows.abs_diff(replies[0]) <= 2 && *rows > 30), "{replies:?}");
    assert!(model.rows[&4] > 30 && 10 * model.rows[&5] < model.rows[&4], "{:?}", model.rows);
}

#[test]
fn requests_of_one_priority_fill_their_passes() {
    let mut model = Model::new(CPU, &[CHATTER, CHATTER, LONG_PROMPT, LONG_PROMPT]);
    for _ in 0..11 {
        model.pass();
    }
    assert_eq!(model.rows_of(0..4), 512 + 10 * (2 + 64));
}

#[test]
fn an_engine_gives_less_urgent_prompts_only_a_few_rows_and_changes_no_reply() {
    let host = Host::new("gemma3", |_| ());
    let requests = [Request { priority: 1, ..request(tokens(900, 1), 5) }, request(tokens(16, 2), 100)];
    let expected = host.run_alone(&requests);
    host.clear_cache().unwrap();
    let ids = host.submit_all(&requests);
    // However the passes are timed, the first has none of their rows, and each has at most twice the last one's and one.
    for (pass, most) in [0, 1, 4, 11].into_iter().enumerate() {
        host.steps(1);
        assert_eq!(host.status(ids[1]).unwrap().generated_tokens, pass + 1);
        assert!((most.min(1)..=most).contains(&host.status(ids[0]).unwrap().prompt_tokens_done));
    }
    assert_same(&host.run_all(&[]), &expected);
}

#[test]
fn a_long_pass_gives_way_to_an_urgent_request_also_straight_after_a_cancel() {
    let host = Host::new("llama", |_| ());
    let steps = |count| (0..count).for_each(|_| _ = host.step(Some(Duration::ZERO)).unwrap());
    let long = |seed| host.submit(Request { priority: 1, ..request(tokens(3000, seed), 1) }).unwrap();
    let cancelled = long(1);
    let short = host.submit(Request { priority: 1, ..request(tokens(5, 3), 50) }).unwrap();
    let kept = long(2);
    steps(40);
    host.cancel(cancelled).unwrap();
    steps(40);
    assert_eq!(host.stats().batches, 0);
    let urgent = host.submit(request(tokens(5, 4), 50)).unwrap();
    host.steps(1);
    let done = [urgent, short, kept].map(|id| host.status(id).unwrap().prompt_tokens_done);
    assert_eq!(done, [5, 0, 0]);
}
