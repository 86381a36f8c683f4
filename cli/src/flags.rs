//! The flags that every subcommand with a model takes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use engine::HostLayers;
use engine::KvType;
use engine::WeightType;
use engine::{Batching, Budget, Device, Engine, Options, Policy, Source, Span, Speculation};

use crate::{hub, note};
use engine_wire::Adapters;

pub const DEVICES: &[(&str, Device)] =
    &[("auto", Device::Auto), ("cpu", Device::Cpu), ("cuda", Device::Cuda), ("vulkan", Device::Vulkan)];
const HOST_LAYERS: &[(&str, HostLayers)] =
    &[("measured", HostLayers::Measured), ("stream", HostLayers::Stream), ("cpu", HostLayers::Cpu)];
const QUANTS: &[(&str, Quant)] = &[("none", None), ("q8_0", Some(WeightType::Q8_0)), ("q4_0", Some(WeightType::Q4_0))];
const KV_TYPES: &[(&str, KvType)] = &[("f16", KvType::F16), ("q8", KvType::Q8)];
const POLICIES: &[(&str, Policy)] = &[
    ("first-come", Policy::FirstCome),
    ("shortest-first", Policy::ShortestFirst),
    ("round-robin", Policy::RoundRobin),
];
const PRESETS: &[(&str, Batching)] = &[
    ("immediate", Batching::IMMEDIATE),
    ("balanced", Batching::BALANCED),
    ("latency", Batching::LATENCY),
    ("throughput", Batching::THROUGHPUT),
];

/// Named, because clap gives a field spelled `Option` a meaning of its own.
type Quant = Option<WeightType>;

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    /// A GGUF file, a model folder, or a hub name such as HuggingFaceTB/SmolLM2-360M-Instruct or OWNER/REPO:Q4_K_M
    #[arg(help_heading = None)]
    model: PathBuf,
    /// Where a GGUF file starts within MODEL, such as a game's archive
    #[arg(long, value_name = "BYTES")]
    model_offset: Option<u64>,
    /// A Jinja file to use in place of the model's own chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// `auto` takes CUDA when it works, then a Vulkan GPU that is faster than the CPU, and otherwise the CPU
    #[arg(long, default_value = "auto", value_parser = one_of(DEVICES))]
    device: Device,
    /// Which GPU of `cuda` or `vulkan`, as the command `gpus` lists them [default: CUDA's first, or Vulkan's best]
    #[arg(long, value_name = "N")]
    device_index: Option<usize>,
    /// Whether a GPU's layers in RAM are streamed to it or multiplied on the CPU; `measured` takes the faster
    #[arg(long, default_value = "measured", value_parser = one_of(HOST_LAYERS))]
    host_layers: HostLayers,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Forces a CPU instruction set, such as avx2 [default: the fastest]
    #[arg(long, value_name = "NAME")]
    instruction_set: Option<String>,
    /// Quantizes float weights on load
    #[arg(long, default_value = "none", value_parser = one_of(QUANTS))]
    quant: Quant,
    /// How keys and values are stored
    #[arg(long, default_value = "f16", value_parser = one_of(KV_TYPES))]
    kv_dtype: KvType,
    /// The most tokens in a prompt and its reply [default: the model's own]
    #[arg(long, value_name = "TOKENS")]
    context: Option<usize>,
    /// Requests that run at once [default: 64]
    #[arg(long, value_name = "N")]
    slots: Option<usize>,
    /// Requests that may wait for a slot [default: 16384]
    #[arg(long, value_name = "N")]
    max_queue: Option<usize>,
    /// The most prompt tokens in a pass [default: the fewest at which the device reaches full speed]
    #[arg(long, value_name = "TOKENS")]
    chunk_tokens: Option<usize>,
    /// Who goes first within a priority
    #[arg(long, default_value = "first-come", value_parser = one_of(POLICIES))]
    policy: Policy,
    /// The wait that is worth one level of priority [default: 5000000]
    #[arg(long, value_name = "N")]
    ageing_us: Option<u64>,
    /// A request's turn under round-robin [default: 250000]
    #[arg(long, value_name = "N")]
    time_slice_us: Option<u64>,
    /// Holds new requests back to start them together
    #[arg(long, default_value = "immediate", value_parser = one_of(PRESETS))]
    batch_preset: Batching,
    /// Requests to wait for, in place of the preset's number
    #[arg(long, value_name = "N")]
    min_batch: Option<usize>,
    /// The longest wait for them, in place of the preset's
    #[arg(long, value_name = "N")]
    batch_timeout_us: Option<u64>,
    /// The most requests in a pass, in place of the preset's number
    #[arg(long, value_name = "N")]
    max_batch: Option<usize>,
    /// Such as 2G or 512M [default: four fifths of what is free]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    vram_budget: Option<usize>,
    /// [default: four fifths of what is free, or half beside a GPU]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    ram_budget: Option<usize>,
    /// How far memory grows only to keep finished requests' KV [default: 16384 tokens, at most 1G]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    prefix_cache: Option<usize>,
    /// The time that a step may take; 0 is a whole pass
    #[arg(long, value_name = "N", default_value_t = 0)]
    step_budget_us: u64,
    /// Guesses tokens ahead, which changes only the speed: off, lookup, or a smaller model with the same tokenizer
    #[arg(long, value_name = "MODE", default_value = "lookup")]
    speculate: PathBuf,
    /// Guesses for each reply in a pass [default: as many as pay]
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,
    /// Writes a trace of steps, ops and transfers that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name))
        .map(|given| choices.iter().find(|(name, _)| *name == given).expect("clap has checked the name").1)
}

/// K, M and G count in 1,024s.
pub fn bytes(text: &str) -> Result<usize> {
    Ok(parse_size::Config::new().with_binary().parse_size(text)?.try_into()?)
}

impl EngineFlags {
    pub fn options(&self) -> Result<Options> {
        let (speculation, draft_model) = match self.speculate.to_str() {
            Some("off") => (Speculation::Off, None),
            Some("lookup") => (Speculation::Lookup, None),
            _ => {
                let path = hub::resolve(&self.speculate, hub::Report::Text)
                    .context("--speculate takes off, lookup or a draft model")?;
                (Speculation::Draft, Some(Source::Path(path)))
            }
        };
        let read =
            |path: &PathBuf| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let chat_template = self.chat_template.as_ref().map(read).transpose()?;
        let source = match (hub::resolve(&self.model, hub::Report::Text)?, self.model_offset) {
            (path, Some(offset)) => Source::Range { path, offset, bytes: None },
            (path, None) => Source::Path(path),
        };
        let defaults = Options::new(source);
        let preset = self.batch_preset;
        Ok(Options {
            chat_template,
            speculation,
            draft_model,
            draft_tokens: self.draft_tokens,
            quantize: self.quant,
            device: self.device,
            device_index: self.device_index,
            host_layers: self.host_layers,
            threads: self.threads,
            instruction_set: self.instruction_set.clone(),
            kv_type: self.kv_dtype,
            context_tokens: self.context,
            slots: self.slots.unwrap_or(defaults.slots),
            max_queue: self.max_queue.unwrap_or(defaults.max_queue),
            chunk_tokens: self.chunk_tokens,
            policy: self.policy,
            ageing_us: self.ageing_us.unwrap_or(defaults.ageing_us),
            time_slice_us: self.time_slice_us.unwrap_or(defaults.time_slice_us),
            batching: Batching {
                min: self.min_batch.unwrap_or(preset.min),
                timeout_us: self.batch_timeout_us.unwrap_or(preset.timeout_us),
                max: self.max_batch.unwrap_or(preset.max),
            },
            budget: Budget { vram_bytes: self.vram_budget, ram_bytes: self.ram_budget },
            prefix_cache_bytes: self.prefix_cache,
            log: Some(Arc::new(|_, message| note(message))),
            ..defaults
        })
    }

    pub fn step_budget(&self) -> Option<Duration> {
        (self.step_budget_us > 0).then(|| Duration::from_micros(self.step_budget_us))
    }

    pub fn load(&self) -> Result<Engine> {
        // A path that cannot be written is better found before the run than after it.
        self.write_trace(&[])?;
        let engine = Engine::create(&self.options()?, &mut |_| true)?;
        if self.wants_trace() {
            engine.start_trace()?;
        }
        Ok(engine)
    }

    pub fn wants_trace(&self) -> bool {
        self.trace.is_some()
    }

    pub fn finish_trace(&self, engine: &Engine) -> Result<()> {
        self.write_trace(&engine.stop_trace()?)
    }

    pub fn write_trace(&self, spans: &[Span]) -> Result<()> {
        let Some(path) = &self.trace else { return Ok(()) };
        std::fs::write(path, engine::trace_json(spans)).with_context(|| format!("cannot write {}", path.display()))
    }
}

#[derive(clap::Args)]
pub struct AdapterFlags {
    /// Loads a LoRA adapter, a PEFT folder or a GGUF file, for requests to name; may be repeated
    #[arg(long, value_name = "NAME=PATH", value_parser = named_path)]
    adapter: Vec<NamedPath>,
}

#[derive(Clone)]
struct NamedPath {
    name: String,
    path: PathBuf,
}

fn named_path(text: &str) -> Result<NamedPath> {
    let (name, path) = text.split_once('=').context("give it a name, as in pirate=adapters/pirate")?;
    Ok(NamedPath { name: name.into(), path: path.into() })
}

impl AdapterFlags {
    pub fn load(&self, engine: &Engine) -> Result<Adapters> {
        let mut adapters = Adapters::new();
        for NamedPath { name, path } in &self.adapter {
            ensure!(
                adapters.insert(name.clone(), engine.load_adapter(path)?).is_none(),
                "two adapters are named {name}"
            );
        }
        Ok(adapters)
    }
}
