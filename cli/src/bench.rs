//! `bench`: times fixed workloads, most of them of random tokens.

mod dialogue;
mod embed;
mod replies;
mod scenes;
mod stalls;
mod urgent;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use engine::{Engine, Finish, ModelKind, Prompt, Request, Sampling, Span, Speculation};

use crate::flags::EngineFlags;

const FRAME_BUDGET: Duration = Duration::from_millis(2);
const TOWN: Load = Load { requests: 32, prompt: 1536, reply: 32, is_cached: true };

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// One prompt of 512 tokens
    Prefill,
    /// One reply of 64 tokens
    Decode,
    /// One reply of 32 tokens after 4,096
    Deep,
    /// 6 replies of 64 tokens
    Squad,
    /// 32 prompts of 32 tokens, and their replies of 32
    Crowd,
    /// 32 replies of 32 tokens after a shared prompt of 1,536
    Town,
    /// The first token of a parked session of 2,048 tokens, against recomputing it
    Return,
    /// A prompt of 2,000 tokens beside `town`, under a step budget (2 ms unless given) and without one
    Frame,
    /// The share of a pass that goes to scheduling, with 256 replies running and 10,000 requests queued
    Backlog,
    /// From the model's file to the first token
    Load,
    /// A reply that mostly repeats its prompt, with speculation and without
    Edit,
    /// A story, where lookup has little to find, with speculation and without
    Story,
    /// A reply held to a JSON schema, against a free one of the same length
    Json,
    /// A story with 1,000 banned phrases, against the same without
    Filter,
    /// A reply beside seven less urgent prompts or replies, against the same alone
    Urgent,
    /// The time to prepare a session's turn, after 100 turns and after 50,000
    Dialogue,
    /// The longest step under a budget (1 ms unless given), in scenes that are heavy on bookkeeping
    Stalls,
    /// The embeddings of 256 short texts at once, and of one alone
    Embed,
}

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    engine: EngineFlags,
    /// [default: all, or `embed` for an encoder]
    #[arg(help_heading = None)]
    workloads: Vec<Workload>,
    /// Each workload runs this often, and its fastest round counts
    #[arg(long, value_name = "N", default_value = "3", help_heading = "Bench")]
    rounds: NonZeroU32,
    /// Also prints each op's share of the time
    #[arg(long, help_heading = "Bench")]
    profile: bool,
    /// Writes the time of each step of `frame`
    #[arg(long, value_name = "FILE", help_heading = "Bench")]
    csv: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Load {
    requests: usize,
    prompt: usize,
    reply: usize,
    /// The prompt is common to all requests, and computed before the clock starts.
    is_cached: bool,
}

struct Round {
    time: Duration,
    steps: Vec<Duration>,
    spans: Vec<Span>,
}

/// What a workload has found, and the round whose spans go into the profile.
struct Measurement {
    figures: String,
    round: Round,
}

fn random_tokens(count: usize) -> Vec<u32> {
    (0..count).map(|_| fastrand::u32(20..250)).collect()
}

fn request(tokens: Vec<u32>, max_tokens: usize) -> Request {
    let defaults = Request::new(Prompt::Tokens(tokens));
    Request {
        max_tokens: Some(max_tokens),
        sampling: Sampling::GREEDY,
        ignore_eos: true,
        speculation: Some(Speculation::Off),
        ..defaults
    }
}

struct Timer<'a> {
    engine: &'a Engine,
    budget: Option<Duration>,
    traces: bool,
}

impl Timer<'_> {
    fn run(&self, requests: Vec<Request>) -> Result<Round> {
        if self.traces {
            self.engine.start_trace()?;
        }
        let start = Instant::now();
        let mut steps = Vec::with_capacity(1 << 16);
        for request in requests {
            self.engine.submit(request)?;
        }
        while self.engine.unfinished() > 0 {
            let step_start = Instant::now();
            self.engine.step(self.budget)?;
            steps.push(step_start.elapsed());
        }
        let time = start.elapsed();
        while let Some(completion) = self.engine.poll_completed() {
            match completion.finish {
                Finish::MaxTokens => {}
                Finish::Failed(error) => return Err(error.into()),
                _ => anyhow::bail!("the context is too short for this workload"),
            }
        }
        Ok(Round { time, steps, spans: self.engine.stop_trace()? })
    }

    /// Leaves in the cache only what the load finds there, and gives its requests.
    fn prepare(&self, load: Load) -> Result<Vec<Request>> {
        self.engine.clear_cache()?;
        let common = random_tokens(if load.is_cached { load.prompt } else { 16 });
        self.run(vec![request(common.clone(), 1)])?;
        // An uncached prompt's last pass gives a token that is not counted as a reply's.
        let one = |index| match load.is_cached {
            true => request([&common[..], &[20 + index as u32]].concat(), load.reply),
            false => request(random_tokens(load.prompt), load.reply + 1),
        };
        Ok((0..load.requests).map(one).collect())
    }
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let engine = self.engine.load()?;
        let traces = self.profile || self.engine.wants_trace();
        let timer = Timer { engine: &engine, budget: self.engine.step_budget(), traces };
        let workloads = match &self.workloads[..] {
            [] if engine.info().model.kind == ModelKind::Decoder => Workload::value_variants(),
            [] => &[Workload::Embed],
            named => named,
        };
        let mut all_spans = Vec::new();
        for &workload in workloads {
            let name = workload.to_possible_value().expect("none is hidden").get_name().to_owned();
            let Measurement { figures, round } = self.measure(&timer, workload).with_context(|| name.clone())?;
            writeln!(io::stdout(), "{name:8} {figures}")?;
            if self.profile {
                print_profile(&round.spans)?;
            }
            all_spans.extend(round.spans);
        }
        self.engine.write_trace(&all_spans)
    }

    fn fastest(&self, round: impl Fn() -> Result<Round>) -> Result<Round> {
        let rounds = (0..self.rounds.get()).map(|_| round()).collect::<Result<Vec<_>>>()?;
        Ok(rounds.into_iter().min_by_key(|round| round.time).expect("there is at least one round"))
    }

    fn measure(&self, timer: &Timer, workload: Workload) -> Result<Measurement> {
        let load = |requests, prompt, reply, is_cached| Load { requests, prompt, reply, is_cached };
        let load = match workload {
            Workload::Prefill => load(1, 512, 0, false),
            Workload::Decode => load(1, 16, 64, true),
            Workload::Deep => load(1, 4096, 32, true),
            Workload::Squad => load(6, 16, 64, true),
            Workload::Crowd => load(32, 32, 32, false),
            Workload::Town => TOWN,
            Workload::Return => return self.measure_return(timer),
            Workload::Frame => return self.measure_frame(timer),
            Workload::Backlog => return self.measure_backlog(),
            Workload::Load => return self.measure_load(timer),
            Workload::Edit => return self.measure_speculation(timer, replies::EDIT),
            Workload::Story => return self.measure_speculation(timer, replies::STORY),
            Workload::Json => return self.measure_constraint(timer),
            Workload::Embed => return self.measure_embedding(timer),
            Workload::Filter => return self.measure_filter(timer),
            Workload::Urgent => return self.measure_urgency(timer),
            Workload::Dialogue => return timer.measure_dialogue(),
            Workload::Stalls => return self.measure_stalls(timer),
        };
        let round = self.fastest(|| timer.run(timer.prepare(load)?))?;
        let tokens = load.requests * if load.reply > 0 { load.reply } else { load.prompt };
        let figures = format!("{:.1} tokens/s", tokens as f64 / round.time.as_secs_f64());
        Ok(Measurement { figures, round })
    }

    fn measure_return(&self, timer: &Timer) -> Result<Measurement> {
        let session = timer.engine.create_session();
        let turn = |tokens| timer.run(vec![Request { session: Some(session), ..request(random_tokens(tokens), 1) }]);
        let recomputed = self.fastest(|| timer.engine.rewind_session(session, 0).map(|()| turn(2048))?)?.time;
        let parked = self.fastest(|| timer.engine.rewind_session(session, 1).map(|()| turn(1))?)?;
        timer.engine.close_session(session)?;
        let gain = recomputed.div_duration_f64(parked.time);
        let figures = format!("{:.1?} to the first token, {gain:.0}x sooner than {recomputed:.1?}", parked.time);
        Ok(Measurement { figures, round: parked })
    }

    fn measure_frame(&self, timer: &Timer) -> Result<Measurement> {
        let with_budget = |budget| {
            self.fastest(|| {
                let mut requests = timer.prepare(TOWN)?;
                requests.push(request(random_tokens(2000), 1));
                Timer { budget, ..*timer }.run(requests)
            })
        };
        let budget = timer.budget.unwrap_or(FRAME_BUDGET);
        let free = with_budget(None)?;
        let mut round = with_budget(Some(budget))?;
        if let Some(path) = &self.csv {
            let rows = round.steps.iter().enumerate().map(|(step, time)| format!("{step},{}\n", time.as_micros()));
            std::fs::write(path, format!("step,step_us\n{}", rows.collect::<String>()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        round.steps.sort_unstable();
        let [p50, p99, max] = [50, 99, 100].map(|percent| round.steps[(round.steps.len() * percent).div_ceil(100) - 1]);
        let rate = 100.0 * free.time.div_duration_f64(round.time);
        let steps = format!("steps of {budget:?}: p50 {p50:.2?}, p99 {p99:.2?}, max {max:.2?}");
        let figures = format!("{steps}, at {rate:.0}% of the unbudgeted rate");
        Ok(Measurement { figures, round })
    }

    fn measure_backlog(&self) -> Result<Measurement> {
        const PASSES: u32 = 8;
        let engine =
            Engine::create(&engine::Options { slots: 256, log: None, ..self.engine.options()? }, &mut |_| true)?;
        for _ in 0..256 + 10_000 {
            engine.submit(request(random_tokens(1), 1000))?;
        }
        while engine.stats().requests_decoding < 256 && engine.step(None)? > 0 {}
        engine.start_trace()?;
        for _ in 0..PASSES {
            engine.step(None)?;
        }
        let spans = engine.stop_trace()?;
        let sum = |of_steps| {
            spans.iter().filter(|span| (span.name == "step") == of_steps).map(|span| span.duration).sum::<Duration>()
        };
        let time = sum(true);
        let outside_ops = time.saturating_sub(sum(false));
        let share = 100.0 * outside_ops.div_duration_f64(time);
        let figures = format!("{:.0?} of a pass of {:.1?}: {share:.2}%", outside_ops / PASSES, time / PASSES);
        Ok(Measurement { figures, round: Round { time, steps: Vec::new(), spans } })
    }

    fn measure_load(&self, timer: &Timer) -> Result<Measurement> {
        let options = engine::Options { log: None, ..self.engine.options()? };
        let round = self.fastest(|| {
            let start = Instant::now();
            let engine = Engine::create(&options, &mut |_| true)?;
            let round = Timer { engine: &engine, ..*timer }.run(vec![request(random_tokens(1), 1)])?;
            Ok(Round { time: start.elapsed(), ..round })
        })?;
        let figures = format!("{:.1?} to the first token", round.time);
        Ok(Measurement { figures, round })
    }
}

fn print_profile(spans: &[Span]) -> io::Result<()> {
    let mut totals = BTreeMap::<&str, Duration>::new();
    for span in spans {
        *totals.entry(span.name).or_default() += span.duration;
    }
    let all = totals.remove("step").unwrap_or_default();
    totals.insert("the rest of the steps", all.saturating_sub(totals.values().sum()));
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
    for (name, time) in totals {
        writeln!(io::stdout(), "  {:5.1}% {time:10.2?}  {name}", 100.0 * time.div_duration_f64(all))?;
    }
    Ok(())
}
