//! What the tests of every GPU back end give to their engines.

use std::time::Duration;

use engine::weights::WeightType;
use engine::{Budget, Device, Options, Request};
use tempfile::TempDir;

use crate::host::{request, tokens};
use crate::tiny;

/// Between them they have every op of a decoder.
pub const FAMILIES: [&str; 13] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "phi3",
    "gemma3",
    "gemma4",
    "qwen3.5",
    "qwen3.5-moe",
    "gemma4-moe",
    "gpt-oss",
    "lfm2",
];

/// Two layers would never leave VRAM, as the ring is as large as they are.
pub const LEAST_LAYERS: usize = 4;

/// No budget, the smallest, and one that is about a pass on the stand-in's default card.
pub const STEP_BUDGETS: [Option<Duration>; 3] = [None, Some(Duration::ZERO), Some(Duration::from_micros(200))];

/// Small enough that a few requests fill it, and that scratch does not dwarf the tiny layers.
pub fn small_on(device: Device, options: &mut Options) {
    options.device = device;
    options.slots = 4;
    options.chunk_tokens = Some(32);
    options.context_tokens = Some(1024);
    options.quantize = Some(WeightType::Q8_0);
}

/// A tiny model's folder. If the model has two layers, they are repeated up to `layers`.
pub fn deepened(name: &str, layers: usize) -> TempDir {
    let model = tiny::get(name);
    let folder = TempDir::new().unwrap();
    if model.config["num_hidden_layers"] == 2 {
        model.deepened(layers).write(folder.path());
    } else {
        model.write(folder.path());
    }
    folder
}

pub fn vram(bytes: u64) -> Budget {
    Budget { vram_bytes: Some(bytes as usize), ram_bytes: None }
}

pub fn trio() -> Vec<Request> {
    (0..3).map(|seed| request(tokens(10 + 17 * seed, seed as u64), 8)).collect()
}

/// Asks for the log probability of each of these tokens.
pub fn score(tokens: Vec<u32>) -> Request {
    Request { prompt_logprobs: true, ..request(tokens, 0) }
}
