//! Scenes that give a step much bookkeeping to do. `bench stalls` times their steps, and `tests/stalls.rs` counts the
//! work in them, so this file uses nothing else of the command line.

use std::time::Duration;

use engine::{
    Budget, Completion, Constraint, Engine, Finish, Penalties, Prompt, Request, RequestId, Result, Sampling, Saved,
    SessionId, Status,
};
use serde_json::json;

/// Plain text in every vocabulary.
const TOKEN: u32 = 77;
/// Sessions past this much KV are forks, as 10,000 pages of a real model would take many gigabytes.
const SESSION_KV_BYTES: u64 = 256 << 20;

pub struct Scene {
    pub name: &'static str,
    /// Starts from a new engine, and may leave requests running.
    pub play: fn(&mut Stage) -> Result<()>,
}

pub const SCENES: [Scene; 8] = [
    Scene { name: "queue", play: queue },
    Scene { name: "penalties", play: penalties },
    Scene { name: "phrases", play: phrases },
    Scene { name: "cancels", play: cancels },
    Scene { name: "branches", play: branches },
    Scene { name: "sessions", play: sessions },
    Scene { name: "saves", play: saves },
    Scene { name: "regrowth", play: regrowth },
];

pub struct Stage<'a> {
    pub engine: &'a Engine,
    /// Makes one step, and measures it.
    pub step: &'a mut dyn FnMut() -> Result<()>,
    /// Divides the number of waiting requests and of sessions.
    pub crowd_divisor: usize,
    /// The time between cutting a budget and raising it again.
    pub pause: Duration,
}

impl Stage<'_> {
    /// Makes measured steps until `is_done`.
    fn step_until(&mut self, is_done: impl Fn(&Engine) -> bool) -> Result<()> {
        while !is_done(self.engine) {
            (self.step)()?;
            self.check_completions()?;
        }
        Ok(())
    }

    fn step_to_the_end(&mut self) -> Result<()> {
        self.step_until(|engine| engine.unfinished() == 0)?;
        self.check_completions()
    }

    /// Runs what has been submitted without measuring it.
    fn set_up(&self) -> Result<()> {
        while self.engine.step(None)? > 0 {}
        self.check_completions()
    }

    fn check_completions(&self) -> Result<()> {
        while let Some(completion) = self.engine.poll_completed() {
            if let Finish::Failed(error) = completion.finish {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Computes a prompt of one repeated token, as long as asked for or as the context allows.
    fn cache_long_prompt(&self, tokens: usize) -> Result<Vec<u32>> {
        let prompt = vec![TOKEN; tokens.min(self.engine.info().context_tokens.saturating_sub(16))];
        self.engine.submit(request(prompt.clone(), 0))?;
        self.set_up()?;
        Ok(prompt)
    }

    fn device_bytes(&self) -> u64 {
        let stats = self.engine.stats();
        if stats.vram_budget_bytes == 0 { stats.ram_bytes } else { stats.vram_bytes }
    }

    /// Sets the device's budget, or its minimum if that is more, and steps until memory has been rearranged.
    fn change_budget(&mut self, bytes: u64) -> Result<()> {
        let bytes = Some(bytes.max(self.engine.stats().minimum_budget_bytes) as usize);
        self.engine.set_budget(match self.engine.stats().vram_budget_bytes {
            0 => Budget { ram_bytes: bytes, vram_bytes: None },
            _ => Budget { ram_bytes: None, vram_bytes: bytes },
        })?;
        self.step_until(|engine| engine.stats().memory_pending == 0)
    }
}

fn request(tokens: Vec<u32>, max_tokens: usize) -> Request {
    let defaults = Request::new(Prompt::Tokens(tokens));
    Request { max_tokens: Some(max_tokens), sampling: Sampling::GREEDY, ignore_eos: true, ..defaults }
}

/// Two tokens that differ for each number below 40,000.
fn numbered(number: usize) -> Vec<u32> {
    vec![20 + (number % 200) as u32, 20 + (number / 200) as u32]
}

/// The prompts start alike, so that all of them want to wait for the first.
fn queue(stage: &mut Stage) -> Result<()> {
    for number in 0..16_000 / stage.crowd_divisor {
        stage.engine.submit(request([vec![TOKEN; 40], numbered(number)].concat(), 2))?;
    }
    stage.step_until(|engine| engine.stats().requests_completed >= 128)
}

fn penalties(stage: &mut Stage) -> Result<()> {
    let prompt = stage.cache_long_prompt(4096)?;
    let penalties = Penalties { dry_multiplier: 0.8, window: 4096, dry_breakers: Vec::new(), ..Penalties::default() };
    stage.engine.submit(Request { n: 64, penalties, ..request(prompt, 3) })?;
    stage.step_to_the_end()
}

/// The replies write only three tokens, so they keep spelling banned words and have them taken back.
fn phrases(stage: &mut Stage) -> Result<()> {
    let prompt = stage.cache_long_prompt(1024)?;
    let mut letters = Vec::new();
    for text in ["a", "b", "."] {
        letters.extend(stage.engine.tokenize(text, Default::default())?.pop());
    }
    let filler = (0..16_000).map(|number| format!("ab.{number}"));
    stage.engine.submit(Request {
        n: 64,
        seed: Some(1),
        sampling: Sampling::new(10.0, 0, 1.0, 0.0),
        logit_bias: letters.into_iter().map(|token| (token, 1000.0)).collect(),
        banned_phrases: ["a", "ab", "ba"].map(String::from).into_iter().chain(filler).collect(),
        ..request(prompt, 8)
    })?;
    stage.step_to_the_end()
}

fn cancels(stage: &mut Stage) -> Result<()> {
    let properties: serde_json::Map<_, _> = (0..20).map(|n| (format!("p{n}"), json!({"type": "string"}))).collect();
    let schema = Constraint::JsonSchema(json!({"type": "object", "properties": properties}).to_string());
    let submit =
        |number| stage.engine.submit(Request { constraint: Some(schema.clone()), ..request(numbered(number), 8) });
    let ids: Vec<RequestId> = (0..5000 / stage.crowd_divisor).map(submit).collect::<Result<_>>()?;
    // All are prepared before the first step.
    for &id in &ids {
        while stage.engine.status(id)? == Status::default() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    stage.step_until(|engine| engine.stats().batches >= 3)?;
    for id in ids {
        stage.engine.cancel(id)?;
    }
    stage.step_to_the_end()
}

fn branches(stage: &mut Stage) -> Result<()> {
    let prompt = stage.cache_long_prompt(8000)?;
    let continuations = (0..256).map(|number| number.to_string()).collect();
    stage.engine.submit(Request { continuations, ..request(prompt.clone(), 0) })?;
    stage.step_to_the_end()?;
    stage.engine.submit(Request { n: 64, ..request(prompt, 2) })?;
    stage.step_to_the_end()
}

fn sessions(stage: &mut Stage) -> Result<()> {
    let engine = stage.engine;
    let count = 10_000 / stage.crowd_divisor;
    let mut originals: Vec<SessionId> = Vec::new();
    while originals.len() < count && engine.stats().kv_bytes < SESSION_KV_BYTES {
        for number in (originals.len()..count).take(50) {
            let session = engine.create_session();
            engine.submit(Request { session: Some(session), ..request(numbered(number), 0) })?;
            originals.push(session);
        }
        stage.set_up()?;
    }
    for &original in originals.iter().cycle().take(count - originals.len()) {
        engine.fork_session(original)?;
    }
    stage.change_budget(stage.device_bytes() / 2)
}

/// The cache is cleared between the save and the restore, so that all of the KV has to be put back.
fn saves(stage: &mut Stage) -> Result<()> {
    let engine = stage.engine;
    let world = stage.cache_long_prompt(2048)?;
    let mut sessions = Vec::new();
    for number in 0..64 / stage.crowd_divisor {
        let session = engine.create_session();
        let prompt = [&world[64..], &numbered(number), &[TOKEN; 32]].concat();
        engine.submit(Request { session: Some(session), ..request(prompt, 0) })?;
        sessions.push(session);
    }
    stage.set_up()?;
    engine.submit_save(&sessions, true, None)?;
    let saved = loop {
        (stage.step)()?;
        match engine.poll_completed() {
            Some(Completion { finish: Finish::Failed(error), .. }) => return Err(error),
            Some(completion) => break completion.saved,
            None => {}
        }
    };
    for session in sessions {
        engine.close_session(session)?;
    }
    engine.clear_cache()?;
    engine.submit_restore(Saved::Bytes(saved))?;
    stage.step_to_the_end()
}

fn regrowth(stage: &mut Stage) -> Result<()> {
    let ample_bytes = 2 * stage.device_bytes();
    stage.change_budget(0)?;
    std::thread::sleep(stage.pause);
    stage.change_budget(ample_bytes)?;
    stage.engine.submit(request(vec![TOKEN; 40], 2))?;
    stage.step_to_the_end()
}
