//! A host for tests: an engine on a tiny model, and short ways to run requests through it.

use std::ops::Deref;
use std::time::Duration;

use engine::text::Chat;
use engine::{
    Budget, Completion, Device, Embedding, Engine, Finish, Hooks, Options, Piece, Pooling, Prompt, Request, RequestId,
    Sampling, Speculation, ToolCall,
};
use serde_json::json;
use tempfile::TempDir;

use crate::tiny;

pub struct Host {
    engine: Engine,
    pub options: Options,
    /// What each step is given.
    pub budget: Option<Duration>,
    _folder: TempDir,
}

impl Deref for Host {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Host {
    /// On the CPU with one thread and without speculation, unless `change` says otherwise.
    pub fn new(model: &str, change: impl FnOnce(&mut Options)) -> Self {
        Self::try_new(model, change).unwrap()
    }

    pub fn try_new(model: &str, change: impl FnOnce(&mut Options)) -> engine::Result<Self> {
        Self::with_hooks(model, change, Hooks::default())
    }

    pub fn with_hooks(model: &str, change: impl FnOnce(&mut Options), hooks: Hooks) -> engine::Result<Self> {
        let folder = TempDir::new().unwrap();
        tiny::write(model, folder.path());
        let mut options = Options { device: Device::Cpu, threads: Some(1), ..Options::new(folder.path()) };
        options.speculation = Speculation::Off;
        change(&mut options);
        let engine = Engine::create_with(&options, hooks, &mut |_| true)?;
        Ok(Self { engine, options, budget: None, _folder: folder })
    }

    /// A GPU works on after a step with a budget has returned. This waits for it, so that tests see the step's result.
    pub fn step(&self, budget: Option<Duration>) -> engine::Result<usize> {
        let unfinished = self.engine.step(budget);
        self.engine.await_rest();
        unfinished
    }

    pub fn steps(&self, count: usize) {
        for _ in 0..count {
            self.step(self.budget).unwrap();
        }
    }

    /// Steps until nothing is left; returns the completions in the order that they ended.
    pub fn finish(&self) -> Vec<Completion> {
        while self.step(self.budget).unwrap() > 0 {}
        std::iter::from_fn(|| self.poll_completed()).collect()
    }

    pub fn submit_all(&self, requests: &[Request]) -> Vec<RequestId> {
        requests.iter().map(|request| self.submit(request.clone()).unwrap()).collect()
    }

    /// Returns once all have been prepared.
    pub fn submit_and_await(&self, requests: &[Request]) {
        self.submit_all(requests);
        self.await_preparation();
    }

    /// Runs requests together; returns the completions in the order of the requests.
    pub fn run_all(&self, requests: &[Request]) -> Vec<Completion> {
        self.submit_all(requests);
        let mut completions = self.finish();
        completions.sort_by_key(|completion| completion.id);
        completions
    }

    pub fn run(&self, request: &Request) -> Completion {
        self.run_all(std::slice::from_ref(request)).pop().unwrap()
    }

    /// Each request alone, on an empty cache: the answers that nothing may change.
    pub fn run_alone(&self, requests: &[Request]) -> Vec<Completion> {
        let alone = |request| {
            self.clear_cache().unwrap();
            self.run(request)
        };
        requests.iter().map(alone).collect()
    }
}

/// Where the tiny model is, for a change that edits its files.
pub fn folder(options: &Options) -> &std::path::Path {
    let engine::Source::Path(folder) = &options.model else { panic!("the model is not a folder") };
    folder
}

/// Tokens that are in every tiny vocabulary, and never the end token.
pub fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(10..250)).collect()
}

/// A sampled reply of exactly `max_tokens` tokens, with log probabilities.
pub fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request {
        max_tokens: Some(max_tokens),
        sampling: Sampling::new(0.9, 60, 0.95, 0.0),
        seed: Some(7),
        ignore_eos: true,
        logprobs: true,
        ..Request::new(Prompt::Tokens(prompt))
    }
}

pub fn ram(bytes: u64) -> Budget {
    Budget { ram_bytes: Some(bytes as usize), vram_bytes: None }
}

pub fn embed(tokens: Vec<u32>, pooling: Pooling, normalize: bool) -> Request {
    Request { embedding: Some(Embedding { pooling, normalize }), ..Request::new(Prompt::Tokens(tokens)) }
}

pub fn chat(messages: &[(&str, &str)], max_tokens: usize) -> Request {
    let messages = messages.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    Request { prompt: Prompt::Chat(Chat { messages, ..Chat::default() }), ..request(Vec::new(), max_tokens) }
}

/// Puts calls together from their pieces, as a host would.
pub fn add_call_piece(calls: &mut Vec<ToolCall>, piece: Piece) {
    let call = piece.call.expect("a piece of a call");
    if call.index == calls.len() {
        calls.push(ToolCall { id: call.id.clone(), name: call.name.clone(), arguments: String::new() });
    }
    assert_eq!(call.index + 1, calls.len(), "calls come one after another");
    let known = &mut calls[call.index];
    assert_eq!((&known.id, &known.name), (&call.id, &call.name));
    known.arguments += &piece.text;
}

/// Tokens and log probabilities must match bit for bit.
#[track_caller]
pub fn assert_same(got: &[Completion], expected: &[Completion]) {
    let answer = |completion: &Completion| {
        assert!(!matches!(completion.finish, Finish::Failed(_)), "{:?}", completion.finish);
        let bits: Vec<u32> =
            completion.logprobs.iter().chain(&completion.prompt_logprobs).map(|x| x.to_bits()).collect();
        (
            completion.finish.clone(),
            completion.tokens.clone(),
            completion.text.clone(),
            bits,
            completion.top_logprobs.clone(),
            completion.tool_calls.clone(),
            completion.schema_error.clone(),
        )
    };
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert_eq!(answer(got), answer(expected), "request {index}");
    }
}
