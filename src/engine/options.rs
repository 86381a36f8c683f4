//! What a host chooses when it creates an engine.

use crate::Result;
use crate::backend::gpu::HostLayers;
use crate::error::{ensure, within};
use crate::kv::PerTier;
use crate::model::{KvType, Source};
use crate::pool::{MAX_THREADS, Workers};
use crate::sample::{MAX_DRAFT_TOKENS, Speculation};
use crate::sched::{Batching, Policy};
use crate::weights::WeightType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// CUDA when it works, then a Vulkan GPU that works and is faster than the CPU, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda,
    Vulkan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Warning,
    Info,
}

/// `None` leaves a budget as it is or, at creation, takes it from the memory that is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub vram_bytes: Option<usize>,
    pub ram_bytes: Option<usize>,
}

impl Budget {
    /// On the CPU and on an integrated GPU, RAM is the device's memory and there is no tier below it.
    pub(super) fn by_tier(self, has_host_tier: bool) -> PerTier<Option<usize>> {
        if has_host_tier {
            PerTier { device: self.vram_bytes, host: self.ram_bytes }
        } else {
            PerTier { device: self.ram_bytes, host: Some(0) }
        }
    }
}

/// What a host chooses when it creates an engine. Start from [`Options::new`].
#[derive(Clone)]
pub struct Options {
    pub model: Source,
    /// Reads `model` only while loading, and then lets go of a buffer or a reader. Every weight stays on the device in
    /// exchange: the minimum budget covers them all, and layers cannot be evicted.
    pub model_read_once: bool,
    /// Jinja source that takes the place of the model's own chat template.
    pub chat_template: Option<String>,
    /// Quantizes float weights on load.
    pub quantize: Option<WeightType>,
    pub device: Device,
    /// Which of that driver's GPUs, as [`super::gpus`] numbers them. The default is CUDA's first, or Vulkan's best.
    pub device_index: Option<usize>,
    /// A `CUcontext` of the host's to work in, which must outlive the engine; or 0.
    pub cuda_context: usize,
    pub host_layers: HostLayers,
    /// Counts the thread that steps. The default is one per core that the process may use, or all that `workers` has.
    pub threads: Option<usize>,
    /// Threads to compute on, which other engines may share. By default the engine starts its own.
    pub workers: Option<Workers>,
    /// Forces a CPU instruction set by name.
    pub instruction_set: Option<String>,
    pub kv_type: KvType,
    /// The most tokens in a prompt and its reply. The default is the model's own.
    pub context_tokens: Option<usize>,
    /// Requests that run at once.
    pub slots: usize,
    /// Requests that may wait beyond those.
    pub max_queue: usize,
    /// The most prompt tokens in a pass. The default is the fewest at which the device reaches full speed.
    pub chunk_tokens: Option<usize>,
    pub policy: Policy,
    pub ageing_us: u64,
    pub time_slice_us: u64,
    pub batching: Batching,
    pub budget: Budget,
    /// How far memory grows only to keep finished requests' KV. The default is 16,384 tokens, and at most 1 GiB.
    pub prefix_cache_bytes: Option<usize>,
    /// Steps on a thread of the engine's own, working this percentage of the time.
    pub background_duty_percent: Option<u32>,
    pub log: Option<Log>,
    /// For requests that do not choose.
    pub speculation: Speculation,
    /// A smaller model with the same tokenizer, for [`Speculation::Draft`].
    pub draft_model: Option<Source>,
    /// Guesses for each reply in a pass. The default is as many as pay, which may be none.
    pub draft_tokens: Option<usize>,
}

impl Options {
    pub fn new(model: impl Into<Source>) -> Self {
        Self {
            model: model.into(),
            model_read_once: false,
            chat_template: None,
            quantize: None,
            device: Device::Auto,
            device_index: None,
            cuda_context: 0,
            host_layers: HostLayers::Measured,
            threads: None,
            workers: None,
            instruction_set: None,
            kv_type: KvType::F16,
            context_tokens: None,
            slots: 64,
            max_queue: 16_384,
            chunk_tokens: None,
            policy: Policy::FirstCome,
            ageing_us: 5_000_000,
            time_slice_us: 250_000,
            batching: Batching::IMMEDIATE,
            budget: Budget::default(),
            prefix_cache_bytes: None,
            background_duty_percent: None,
            log: None,
            speculation: Speculation::Lookup,
            draft_model: None,
            draft_tokens: None,
        }
    }

    pub(super) fn log(&self, level: LogLevel, message: &str) {
        if let Some(log) = &self.log {
            log(level, message);
        }
    }

    pub(super) fn check_speculation(&self, speculation: Speculation) -> Result<()> {
        let can = speculation != Speculation::Draft || self.draft_model.is_some();
        ensure!(can, InvalidArgument, "speculation by a draft model needs an engine with a draft_model");
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        let can_encode = matches!(self.quantize, None | Some(WeightType::Q8_0 | WeightType::Q4_0));
        ensure!(can_encode, InvalidArgument, "weights can be quantized on load only to Q8_0 or Q4_0");
        if self.device_index.is_some() {
            let is_gpu = matches!(self.device, Device::Cuda | Device::Vulkan);
            ensure!(
                is_gpu,
                InvalidArgument,
                "device_index needs the device to be CUDA or Vulkan, as each numbers its own GPUs"
            );
            let has_context = self.device == Device::Cuda && self.cuda_context != 0;
            ensure!(!has_context, InvalidArgument, "cuda_context already chooses a GPU, so device_index cannot be set");
        }
        self.check_speculation(self.speculation)?;
        within("draft_tokens", self.draft_tokens.unwrap_or(1), 1, MAX_DRAFT_TOKENS)?;
        within("slots", self.slots, 1, 4096)?;
        within("max_queue", self.max_queue, 0, 1 << 20)?;
        within("threads", self.threads.unwrap_or(1), 1, MAX_THREADS)?;
        within("chunk_tokens", self.chunk_tokens.unwrap_or(1), 1, 4096)?;
        within("ageing_us", self.ageing_us, 1, u64::MAX)?;
        within("the maximum batch", self.batching.max, 1, usize::MAX)?;
        within("the minimum batch", self.batching.min, 1, self.batching.max)?;
        if let Some(workers) = &self.workers {
            threads_on(workers, self.threads)?;
        }
        check_duty(self.background_duty_percent)
    }
}

pub(super) fn check_duty(percent: Option<u32>) -> Result<()> {
    within("the background duty", percent.unwrap_or(1), 1, 100)
}

/// The threads of an engine that shares these workers and has asked for so many.
pub(super) fn threads_on(workers: &Workers, asked: Option<usize>) -> Result<usize> {
    let most = workers.threads()?;
    let threads = asked.unwrap_or(most);
    ensure!(threads <= most, InvalidArgument, "threads is {threads}, but the shared workers were created for {most}");
    Ok(threads)
}

/// Gets the share that is loaded, from 0 to 1; returning false cancels the load.
pub type LoadProgress<'a> = dyn FnMut(f32) -> bool + 'a;

/// Gets each message, on any of the engine's threads, while no lock is held.
pub type Log = std::sync::Arc<dyn Fn(LogLevel, &str) + Send + Sync>;
