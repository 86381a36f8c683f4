//! What a seed chooses before the first call: the model, its adapters and the engine's options.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::backend::gpu::HostLayers;
use engine::model::KvType;
use engine::weights::WeightType;
use engine::{Batching, Budget, Device, Options, Policy, Speculation};
use fastrand::Rng;
use serde_json::json;
use tempfile::TempDir;
use testkit::lavapipe::Lavapipe;
use testkit::tiny::{self, TinyTensor};
use testkit::tiny_encoder::TinyEncoder;

use crate::world::Journal;

/// A budget that holds all that a seed can ask for.
pub const AMPLE_BYTES: usize = 256 << 20;
/// The tokens from [`FIRST_MARKER`] on, in the seeds whose model reasons.
pub const MARKERS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
pub const FIRST_MARKER: u32 = 320;
/// In their place for gpt-oss, with a template that has the signs of its format.
const CHANNEL_MARKERS: [&str; 7] =
    ["<|channel|>", "<|end|>", "<|message|>", "<|start|>", "<|constrain|>", "<|return|>", "<|call|>"];
const CHANNEL_TEMPLATE: &str = "{# <|call|> functions. #}{% for message in messages %}\
    <|start|>{{ message.role }}<|channel|>final<|message|>{{ message.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

pub fn one_of<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    rng.choice(choices).expect("there is a choice").clone()
}

pub fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

/// How much work a seed is. The stand-in and lavapipe run kernels up to a hundred times slower than the CPU back end.
#[derive(Clone, Copy)]
pub struct Size {
    pub calls: usize,
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
    /// Whether some requests run to hundreds of tokens.
    pub has_long_requests: bool,
}

const ON_THE_CPU: Size = Size { calls: 150, prompt_tokens: 110, reply_tokens: 24, has_long_requests: true };
const ON_A_GPU: Size = Size { calls: 40, prompt_tokens: 40, reply_tokens: 5, has_long_requests: false };

pub struct Setup {
    pub options: Options,
    /// `None` for a decoder.
    pub encoder: Option<&'static TinyEncoder>,
    pub size: Size,
    pub adapters: Vec<PathBuf>,
    /// Whether the engine's threads come to rest after each call, so that its host knows exactly what state it is in.
    pub is_lockstep: bool,
    pub folder: TempDir,
    pub card: Option<Card>,
}

impl Setup {
    /// Successive seeds take the families in turn.
    pub fn draw(seed: u64, device: Device, rng: &mut Rng, journal: &Journal) -> Self {
        let family = tiny::NAMES[seed as usize % tiny::NAMES.len()];
        let other_family = one_of(rng, &tiny::NAMES);
        let draft_family = one_of(rng, &[None, None, None, Some(family), Some(other_family)]);
        let has_markers = one_in(rng, 3);
        let has_channels = family == "gpt-oss";
        let folder = TempDir::new().unwrap();
        let write = |family, name| {
            let path = folder.path().join(name);
            tiny::write(family, &path);
            if has_channels {
                tiny::add_markers(&path, CHANNEL_MARKERS, true);
                std::fs::write(path.join("chat_template.jinja"), CHANNEL_TEMPLATE).unwrap();
            } else if has_markers {
                tiny::add_markers(&path, MARKERS, false);
            }
            path
        };
        let log = journal.clone();
        let base = Options {
            device,
            draft_model: draft_family.map(|family| write(family, "draft").into()),
            log: Some(Arc::new(move |level, message| log.note(format!("  {level:?}: {message}")))),
            ..Options::new(write(family, "model"))
        };
        let mut options = draw_options(base, rng);
        options.device_index = (device != Device::Cpu && seed.is_multiple_of(2)).then_some(0);
        crate::controls::draw_options(&mut options, (!has_markers).then_some(family), rng, journal);
        let is_lockstep = options.background_duty_percent.is_none() && !one_in(rng, 4);
        journal.note(format!("{family}, draft {draft_family:?}, markers {has_markers}, lockstep {is_lockstep}"));
        journal.note(describe(&options));
        Self {
            options,
            encoder: None,
            size: if device == Device::Cpu { ON_THE_CPU } else { ON_A_GPU },
            adapters: [2, 24].map(|rank| write_adapter(family, rank, folder.path())).into(),
            is_lockstep,
            folder,
            card: Card::take(device, seed),
        }
    }

    /// Only the options that may change a reply are the seed's.
    pub fn solo_options(&self) -> Options {
        let Options { device, quantize, kv_type, context_tokens, .. } = self.options;
        let defaults = Options::new(self.options.model.clone());
        // Vulkan must give the CPU's bits.
        let device = if device == Device::Vulkan { Device::Cpu } else { device };
        Options { device, quantize, kv_type, context_tokens, threads: Some(1), ..defaults }
    }
}

fn draw_options(base: Options, rng: &mut Rng) -> Options {
    let min = rng.usize(1..5);
    let collecting = Batching { min, timeout_us: rng.u64(..2000), max: min + rng.usize(..6) };
    let by_draft = if base.draft_model.is_some() { Speculation::Draft } else { Speculation::Off };
    Options {
        quantize: one_of(rng, &[None, Some(WeightType::Q8_0), Some(WeightType::Q4_0)]),
        kv_type: one_of(rng, &[KvType::F16, KvType::Q8]),
        host_layers: one_of(rng, &[HostLayers::Measured, HostLayers::Stream, HostLayers::Cpu]),
        threads: Some(one_of(rng, &[1, 1, 1, 1, 1, 1, 2, 3])),
        context_tokens: one_of(rng, &[Some(96), Some(250), Some(512), None]),
        slots: one_of(rng, &[1, 2, 3, 4, 8, 64]),
        max_queue: one_of(rng, &[0, 6, 16_384, 16_384, 16_384, 16_384]),
        chunk_tokens: one_of(rng, &[Some(5), Some(17), Some(32), Some(64), None, None]),
        policy: one_of(rng, &[Policy::FirstCome, Policy::ShortestFirst, Policy::RoundRobin]),
        ageing_us: one_of(rng, &[1, 2000, 5_000_000]),
        time_slice_us: one_of(rng, &[1, 1000, 250_000]),
        batching: one_of(rng, &[Batching::IMMEDIATE, Batching::IMMEDIATE, collecting]),
        budget: Budget { ram_bytes: Some(AMPLE_BYTES), vram_bytes: Some(AMPLE_BYTES) },
        prefix_cache_bytes: one_of(rng, &[None, None, Some(0), Some(50_000)]),
        background_duty_percent: one_in(rng, 8).then(|| rng.u32(50..=100)),
        speculation: one_of(rng, &[Speculation::Off, Speculation::Lookup, by_draft, by_draft]),
        draft_tokens: one_of(rng, &[None, Some(1), Some(3), Some(9)]),
        ..base
    }
}

fn describe(options: &Options) -> String {
    macro_rules! fields {
        ($($field:ident)+) => { [$(format!("{} {:?}", stringify!($field), options.$field)),+].join(", ") };
    }
    fields!(
        quantize kv_type host_layers threads context_tokens slots max_queue chunk_tokens policy ageing_us time_slice_us
        batching prefix_cache_bytes background_duty_percent speculation draft_tokens
    )
}

/// A PEFT folder for a few kinds of matrix, of which every family has some.
fn write_adapter(family: &str, rank: usize, parent: &Path) -> PathBuf {
    const ADAPTED: [&str; 5] =
        ["self_attn.o_proj", "mlp.down_proj", "shared_expert.down_proj", "conv.in_proj", "feed_forward.w2"];
    let model = tiny::get(family);
    let mut tensors = Vec::new();
    for matrix in &model.tensors {
        let Some(module) = matrix.name.strip_suffix(".weight") else { continue };
        if ADAPTED.iter().any(|ending| module.ends_with(ending)) {
            for (half, shape) in [("A", vec![rank, matrix.shape[1]]), ("B", vec![matrix.shape[0], rank])] {
                let name = format!("base_model.model.{module}.lora_{half}.weight");
                tensors.push(TinyTensor { name, shape, center: 0.0 });
            }
        }
    }
    let folder = parent.join(format!("adapter-{rank}"));
    std::fs::create_dir(&folder).unwrap();
    tiny::write_json(&folder.join("adapter_config.json"), &json!({"peft_type": "LORA", "r": rank, "lora_alpha": 4}));
    model.write_safetensors(&tensors, &folder.join("adapter_model.safetensors"));
    folder
}

/// A GPU's driver, whose counts are independent of the engine's.
pub enum Card {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    StandIn(testkit::stand_in::StandIn),
    Lavapipe(Lavapipe),
}

impl Card {
    fn take(device: Device, seed: u64) -> Option<Self> {
        match device {
            #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
            Device::Cuda => Some(Self::StandIn(testkit::stand_in::StandIn::take())),
            Device::Vulkan => {
                let lavapipe = Lavapipe::take();
                lavapipe.change(|settings| settings.skips_validation = !seed.is_multiple_of(3));
                Some(Self::Lavapipe(lavapipe))
            }
            _ => None,
        }
    }

    /// By the engine's budget, which has a back end for each of its models.
    pub fn used_bytes(&self, models: u64) -> u64 {
        match self {
            #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
            Self::StandIn(driver) => driver.counters().vram_used_bytes,
            Self::Lavapipe(driver) => driver.counters().vram_bytes - models * Lavapipe::OWN_BYTES,
        }
    }

    pub fn live_objects(&self) -> u64 {
        match self {
            #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
            Self::StandIn(driver) => driver.counters().live_objects,
            Self::Lavapipe(driver) => driver.counters().live_objects,
        }
    }
}
