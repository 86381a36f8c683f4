//! Replies whose digests are recorded in `tests/fixtures/digests.txt`, and which every processor must give.

use std::path::Path;

use engine::model::KvType;
use engine::weights::WeightType;
use engine::{Device, Engine, Options, Request, Sampling};

use crate::host::request;
use crate::tiny;
use crate::tiny_gguf::Gguf;

/// A line for each case: its model, its ENGINE_KV_ value, its prompt's length and its digest.
pub const RECORDED: &str = include_str!("../../tests/fixtures/digests.txt");

/// Enough for the tiles that prompts use.
const SHORT_PROMPT: usize = 14;
/// It reaches a second segment of keys.
const LONG_PROMPT: usize = 260;
const REPLY_TOKENS: usize = 6;
/// Between them they have every op of a decoder, and each kind of rotation.
const FAMILIES: [&str; 7] = ["llama-odd", "ministral3", "phi3", "gemma4-moe", "qwen3.5-moe", "gpt-oss", "lfm2-moe"];

pub struct Case {
    pub model: &'static str,
    pub kv_type: KvType,
    pub prompt_tokens: usize,
}

/// Writes the cases' models into a folder.
pub fn write_cases(folder: &Path) -> Vec<Case> {
    let mut cases = Vec::new();
    for kind in WeightType::ALL {
        Gguf::random(kind).write(&folder.join(kind.name()));
        cases.push(Case { model: kind.name(), kv_type: KvType::F16, prompt_tokens: SHORT_PROMPT });
    }
    for model in FAMILIES {
        tiny::write(model, &folder.join(model));
        cases.push(Case { model, kv_type: KvType::F16, prompt_tokens: SHORT_PROMPT });
    }
    tiny::write("llama", &folder.join("llama"));
    cases.extend([KvType::F16, KvType::Q8].map(|kv_type| Case { model: "llama", kv_type, prompt_tokens: LONG_PROMPT }));
    cases
}

impl Case {
    pub fn options(&self, folder: &Path) -> Options {
        Options {
            device: Device::Cpu,
            threads: Some(1),
            kv_type: self.kv_type,
            ..Options::new(folder.join(self.model))
        }
    }

    /// Its line of [`RECORDED`], as this engine gives it. `tests/c/digests.c` does the same from C.
    pub fn line(&self, engine: &Engine) -> String {
        let prompt = (0..self.prompt_tokens as u32).map(|index| 10 + index * 7 % 300).collect();
        let sampling = Sampling::new(0.9, 60, 0.95, 0.0);
        engine.submit(Request { sampling, prompt_logprobs: true, ..request(prompt, REPLY_TOKENS) }).unwrap();
        while engine.step(None).unwrap() > 0 {}
        let done = engine.poll_completed().unwrap();
        assert_eq!((done.tokens.len(), done.prompt_logprobs.len()), (REPLY_TOKENS, self.prompt_tokens - 1));
        let logprobs = done.logprobs.iter().chain(&done.prompt_logprobs).map(|logprob| logprob.to_bits());
        let words = done.tokens.iter().copied().chain(logprobs);
        let digest = words.fold(0u64, |digest, word| digest.wrapping_mul(1_000_003).wrapping_add(word.into()));
        let kv = u8::from(self.kv_type == KvType::Q8);
        format!("{} {kv} {} {digest:016x}\n", self.model, self.prompt_tokens)
    }
}
