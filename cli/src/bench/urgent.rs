//! The `urgent` workload: how much longer a reply takes beside less urgent requests, and what they get done meanwhile.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use engine::{Finish, Request};

use super::{Bench, FRAME_BUDGET, Measurement, Round, Timer, random_tokens, request};

const REPLY_TOKENS: usize = 64;
const OTHERS: usize = 7;

/// What each of the less urgent requests asks for.
#[derive(Clone, Copy)]
struct Others {
    name: &'static str,
    prompt: usize,
    reply: usize,
}

const PROMPTS: Others = Others { name: "prompts", prompt: 900, reply: 1 };
const REPLIES: Others = Others { name: "replies", prompt: 4, reply: 900 };

struct Race {
    /// From the urgent request's submission to its end.
    time: Duration,
    others_tokens: usize,
}

/// The others have been submitted, and have had a step, when the urgent request comes.
fn race(timer: &Timer, others: Others, count: usize) -> Result<Race> {
    let engine = timer.engine;
    engine.clear_cache()?;
    let less_urgent =
        |_| engine.submit(Request { priority: 100, ..request(random_tokens(others.prompt), others.reply) });
    let ids = (0..count).map(less_urgent).collect::<Result<Vec<_>, _>>()?;
    engine.step(timer.budget)?;
    let progress = || -> Result<usize> {
        let done = |&id| engine.status(id).map(|status| status.prompt_tokens_done + status.generated_tokens);
        Ok(ids.iter().map(done).sum::<Result<_, _>>()?)
    };
    let before = progress()?;
    let urgent = engine.submit(request(random_tokens(16), REPLY_TOKENS))?;
    let done = loop {
        engine.step(timer.budget)?;
        if let Some(done) = engine.poll_completed() {
            break done;
        }
    };
    if let Finish::Failed(error) = done.finish {
        return Err(error.into());
    }
    ensure!(done.id == urgent, "the context is too short for this workload");
    let others_tokens = progress()?.saturating_sub(before);
    for &id in &ids {
        engine.cancel(id)?;
    }
    while engine.step(None)? > 0 {}
    while engine.poll_completed().is_some() {}
    Ok(Race { time: Duration::from_micros(done.timings.total_us), others_tokens })
}

impl Bench {
    pub(super) fn measure_urgency(&self, timer: &Timer) -> Result<Measurement> {
        let budget = timer.budget.unwrap_or(FRAME_BUDGET);
        let mut lines = format!("a reply beside {OTHERS} less urgent requests, against the same alone");
        let mut all = Round { time: Duration::ZERO, steps: Vec::new(), spans: Vec::new() };
        for (others, budget) in [(PROMPTS, None), (PROMPTS, Some(budget)), (REPLIES, None)] {
            let timer = Timer { budget, ..*timer };
            let others_tokens = Cell::new(0);
            let ([alone, beside], round) = self.compare(&timer, || {
                let alone = race(&timer, others, 0)?;
                let beside = race(&timer, others, OTHERS)?;
                others_tokens.set(others_tokens.get() + beside.others_tokens);
                Ok([alone, beside].map(|race| race.time.as_secs_f64()))
            })?;
            let steps = budget.map_or("whole passes".into(), |budget| format!("steps of {budget:?}"));
            let gained = others_tokens.get() / self.rounds.get() as usize;
            let slowdown = beside / alone;
            lines += &format!("\n  {}, {steps}: {slowdown:.2}x as long; they gain {gained} tokens", others.name);
            all.time += round.time;
            all.spans.extend(round.spans);
        }
        Ok(Measurement { figures: lines, round: all })
    }
}
