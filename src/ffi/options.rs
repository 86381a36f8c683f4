//! `EngineOptions`, and its callbacks.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::{io, ptr};

use super::barrier::{call_back, guard};
use super::controls::find_workers;
use super::input::{borrowed_source, choice, count_if_set, if_set, optional_text, text};
use super::library::{ENGINE_NUL_TERMINATED, ENGINE_UNSET, EngineStatus, EngineWorkersHandle};
use super::sized;
use crate::backend::gpu::HostLayers;
use crate::error::{ensure, error};
use crate::model::KvType;
use crate::weights::WeightType;
use crate::{Batching, Budget, Device, Log, LogLevel, Options, Policy, Result, Source, Speculation};

/// CUDA when it works, then a Vulkan GPU that works and is faster than the CPU, and otherwise the CPU. engine_info
/// tells which, and why.
pub const ENGINE_DEVICE_AUTO: u32 = 0;
pub const ENGINE_DEVICE_CPU: u32 = 1;
pub const ENGINE_DEVICE_CUDA: u32 = 2;
pub const ENGINE_DEVICE_VULKAN: u32 = 3;

/// Weights stay as the file has them.
pub const ENGINE_QUANTIZE_NONE: u32 = 0;
pub const ENGINE_QUANTIZE_Q8_0: u32 = 1;
pub const ENGINE_QUANTIZE_Q4_0: u32 = 2;

pub const ENGINE_KV_F16: u32 = 0;
/// About half the memory, at a small cost in accuracy.
pub const ENGINE_KV_Q8: u32 = 1;

pub const ENGINE_POLICY_FIRST_COME: u32 = 0;
/// By prompt length plus `max_tokens`.
pub const ENGINE_POLICY_SHORTEST_FIRST: u32 = 1;
/// A request gives its slot to a waiting one after each time slice.
pub const ENGINE_POLICY_ROUND_ROBIN: u32 = 2;

/// No request waits for others.
pub const ENGINE_BATCH_IMMEDIATE: u32 = 0;
/// Waits up to 50 ms for 32 requests; at most 64 in a pass.
pub const ENGINE_BATCH_BALANCED: u32 = 1;
/// Waits up to 10 ms for 8 requests; at most 32 in a pass.
pub const ENGINE_BATCH_LATENCY: u32 = 2;
/// Waits up to 100 ms for 32 requests; at most 64 in a pass.
pub const ENGINE_BATCH_THROUGHPUT: u32 = 3;

/// Speculation changes the speed, and never a reply.
pub const ENGINE_SPECULATE_OFF: u32 = 0;
/// Guesses that a reply goes on as its last tokens did earlier in the prompt or the reply.
pub const ENGINE_SPECULATE_LOOKUP: u32 = 1;
/// Also asks `draft_model`.
pub const ENGINE_SPECULATE_DRAFT: u32 = 2;

/// Whichever of the other two has been faster. All three give the same replies.
pub const ENGINE_HOST_LAYERS_MEASURED: u32 = 0;
/// Layers in RAM are copied to the GPU in every pass.
pub const ENGINE_HOST_LAYERS_STREAM: u32 = 1;
/// The CPU multiplies by them, in passes of up to 16 rows without adapters or experts.
pub const ENGINE_HOST_LAYERS_CPU: u32 = 2;

pub const ENGINE_LOG_WARNING: u32 = 0;
pub const ENGINE_LOG_INFO: u32 = 1;

const DEVICES: &[(u32, Device)] = &[
    (ENGINE_DEVICE_AUTO, Device::Auto),
    (ENGINE_DEVICE_CPU, Device::Cpu),
    (ENGINE_DEVICE_CUDA, Device::Cuda),
    (ENGINE_DEVICE_VULKAN, Device::Vulkan),
];
const QUANTIZED: &[(u32, Option<WeightType>)] = &[
    (ENGINE_QUANTIZE_NONE, None),
    (ENGINE_QUANTIZE_Q8_0, Some(WeightType::Q8_0)),
    (ENGINE_QUANTIZE_Q4_0, Some(WeightType::Q4_0)),
];
const KV_TYPES: &[(u32, KvType)] = &[(ENGINE_KV_F16, KvType::F16), (ENGINE_KV_Q8, KvType::Q8)];
const POLICIES: &[(u32, Policy)] = &[
    (ENGINE_POLICY_FIRST_COME, Policy::FirstCome),
    (ENGINE_POLICY_SHORTEST_FIRST, Policy::ShortestFirst),
    (ENGINE_POLICY_ROUND_ROBIN, Policy::RoundRobin),
];
const SPECULATIONS: &[(u32, Speculation)] = &[
    (ENGINE_SPECULATE_OFF, Speculation::Off),
    (ENGINE_SPECULATE_LOOKUP, Speculation::Lookup),
    (ENGINE_SPECULATE_DRAFT, Speculation::Draft),
];
const HOST_LAYERS: &[(u32, HostLayers)] = &[
    (ENGINE_HOST_LAYERS_MEASURED, HostLayers::Measured),
    (ENGINE_HOST_LAYERS_STREAM, HostLayers::Stream),
    (ENGINE_HOST_LAYERS_CPU, HostLayers::Cpu),
];
const PRESETS: &[(u32, Batching)] = &[
    (ENGINE_BATCH_IMMEDIATE, Batching::IMMEDIATE),
    (ENGINE_BATCH_BALANCED, Batching::BALANCED),
    (ENGINE_BATCH_LATENCY, Batching::LATENCY),
    (ENGINE_BATCH_THROUGHPUT, Batching::THROUGHPUT),
];

/// Gets an ENGINE_LOG_ level and a message that lasts only for the call. It is called on any thread, and on several
/// at once, until engine_destroy returns.
pub type EngineLogCallback =
    Option<unsafe extern "C" fn(user_data: *mut c_void, level: u32, message: *const c_char, message_len: u64)>;
/// Gets the share that is loaded, from 0 to 1, on the thread that called engine_create. Return 0 to go on, or anything
/// else to cancel.
pub type EngineProgressCallback = Option<unsafe extern "C" fn(user_data: *mut c_void, loaded: f32) -> u32>;
/// Fills `buffer` with up to `byte_count` bytes of the model from `offset`. Return how many, which may be fewer, or a
/// negative number of your own to fail. It is called on any thread, one call at a time for each engine, until
/// engine_destroy returns or, with `model_read_once`, until the load ends. Calls that wait for a step refuse it.
pub type EngineReadCallback =
    Option<unsafe extern "C" fn(read_user_data: *mut c_void, offset: u64, buffer: *mut c_void, byte_count: u64) -> i64>;

/// Begin with engine_options_init; only `model`, or a buffer or a reader in its place, has no default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineOptions {
    pub size: u64,
    /// A model folder, a GGUF file, or any part of a split one. Its files stay open. One that is replaced by a rename
    /// goes on working; one that is overwritten gives ENGINE_ERROR_BAD_FILE when it is next read.
    pub model: *const c_char,
    pub model_len: u64,
    /// An ENGINE_DEVICE_ value.
    pub device: u32,
    /// An ENGINE_QUANTIZE_ value, for weights that the file holds as floats.
    pub quantize: u32,
    /// An ENGINE_KV_ value.
    pub kv_type: u32,
    /// An ENGINE_POLICY_ value: who goes first within a priority.
    pub policy: u32,
    /// An ENGINE_BATCH_ value.
    pub batch_preset: u32,
    /// From 1 to 100: the engine steps on its own thread for this share of the time. 0, the default: you step.
    pub background_duty_percent: u32,
    /// CPU threads, counting the one that steps. Unset: one per fast core, or all that the shared workers have.
    pub threads: u64,
    /// The most tokens in a prompt and its reply. Unset: the model's own. Memory is taken only as it is used.
    pub context_tokens: u64,
    /// Requests that run at once. Unset: 64.
    pub slots: u64,
    /// Requests that may wait for a slot. Unset: 16,384.
    pub max_queue: u64,
    /// The most prompt tokens in a pass. Unset: the fewest at which the device reaches full speed.
    pub chunk_tokens: u64,
    /// The wait that is worth one level of priority. Unset: 5 s.
    pub ageing_us: u64,
    /// A request's turn under ENGINE_POLICY_ROUND_ROBIN. Unset: 250 ms.
    pub time_slice_us: u64,
    /// Requests to wait for, the longest wait, and the most requests in a pass. Unset: as `batch_preset` has them.
    pub min_batch: u64,
    pub batch_timeout_us: u64,
    pub max_batch: u64,
    /// Covers weights, KV and scratch. Unset: four fifths of what is free.
    pub vram_budget_bytes: u64,
    /// The same on the CPU. Beside a GPU it bounds what moves out of VRAM, and unset is half of what is free.
    pub ram_budget_bytes: u64,
    /// How far memory grows only to keep finished requests' KV. Unset: 16,384 tokens, and at most 1 GiB.
    pub prefix_cache_bytes: u64,
    /// Forces a CPU instruction set, such as "avx2". NULL: the fastest.
    pub instruction_set: *const c_char,
    pub instruction_set_len: u64,
    /// A `CUcontext` of yours to work in, which must outlive the engine. NULL: the device's primary context.
    pub cuda_context: *mut c_void,
    /// NULL: nothing is logged.
    pub on_log: EngineLogCallback,
    pub on_progress: EngineProgressCallback,
    /// Passed to `on_log` and `on_progress`.
    pub user_data: *mut c_void,
    /// A GGUF file in memory, at any alignment. The engine packs its own copy of the weights, and reads this one again
    /// for layers that do not fit. Keep it unchanged for as long as the engine lives, unless `model_read_once` is set.
    pub model_bytes: *const c_void,
    /// Where a GGUF file starts within the file `model`, such as a game's archive. Any alignment will do.
    pub model_offset: u64,
    /// The length of the GGUF file in memory, in a reader, or at `model_offset`. Unset: up to the file's end.
    pub model_byte_count: u64,
    /// Jinja source to use in place of the model's own chat template. NULL: the model's.
    pub chat_template: *const c_char,
    pub chat_template_len: u64,
    /// An ENGINE_SPECULATE_ value, for requests that do not choose. Unset: by `draft_model`, or else by lookup.
    pub speculation: u64,
    /// A smaller model with the same tokenizer. It takes its memory from the budget, and is always resident.
    pub draft_model: *const c_char,
    pub draft_model_len: u64,
    /// From 1 to 31 guesses for each reply in a pass. Unset: as many as pay, which may be none.
    pub draft_tokens: u64,
    /// An ENGINE_HOST_LAYERS_ value: how a GPU uses the layers that are in RAM.
    pub host_layers: u64,
    /// From engine_workers_create: threads that other engines may share. 0, the default: the engine starts its own.
    pub workers: EngineWorkersHandle,
    /// Reads a GGUF file of `model_byte_count` bytes that only you can, such as one in a compressed or encrypted archive.
    pub on_read: EngineReadCallback,
    /// Passed to `on_read`.
    pub read_user_data: *mut c_void,
    /// Flag: the model is read only until the load ends, and its buffer or reader can then be freed. Every weight stays
    /// on the device in exchange: the minimum budget covers them all, and layers cannot be evicted.
    pub model_read_once: u64,
    /// With CUDA or Vulkan as the device: the `index` of a GPU from engine_gpu. Unset: CUDA's first, or Vulkan's best.
    pub device_index: u64,
}

const DEFAULTS: EngineOptions = EngineOptions {
    size: 0,
    model: ptr::null(),
    model_len: ENGINE_NUL_TERMINATED,
    device: ENGINE_DEVICE_AUTO,
    quantize: ENGINE_QUANTIZE_NONE,
    kv_type: ENGINE_KV_F16,
    policy: ENGINE_POLICY_FIRST_COME,
    batch_preset: ENGINE_BATCH_IMMEDIATE,
    background_duty_percent: 0,
    threads: ENGINE_UNSET,
    context_tokens: ENGINE_UNSET,
    slots: ENGINE_UNSET,
    max_queue: ENGINE_UNSET,
    chunk_tokens: ENGINE_UNSET,
    ageing_us: ENGINE_UNSET,
    time_slice_us: ENGINE_UNSET,
    min_batch: ENGINE_UNSET,
    batch_timeout_us: ENGINE_UNSET,
    max_batch: ENGINE_UNSET,
    vram_budget_bytes: ENGINE_UNSET,
    ram_budget_bytes: ENGINE_UNSET,
    prefix_cache_bytes: ENGINE_UNSET,
    instruction_set: ptr::null(),
    instruction_set_len: ENGINE_NUL_TERMINATED,
    cuda_context: ptr::null_mut(),
    on_log: None,
    on_progress: None,
    user_data: ptr::null_mut(),
    model_bytes: ptr::null(),
    model_offset: 0,
    model_byte_count: ENGINE_UNSET,
    chat_template: ptr::null(),
    chat_template_len: ENGINE_NUL_TERMINATED,
    speculation: ENGINE_UNSET,
    draft_model: ptr::null(),
    draft_model_len: ENGINE_NUL_TERMINATED,
    draft_tokens: ENGINE_UNSET,
    host_layers: ENGINE_HOST_LAYERS_MEASURED as u64,
    workers: 0,
    on_read: None,
    read_user_data: ptr::null_mut(),
    model_read_once: 0,
    device_index: ENGINE_UNSET,
};

pub(super) fn device_value(device: Device) -> u32 {
    DEVICES.iter().find(|&&(_, other)| other == device).map_or(ENGINE_DEVICE_AUTO, |&(value, _)| value)
}

/// Sets every default. Pass `sizeof(EngineOptions)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_options_init(
    options: *mut EngineOptions,
    size: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the host passes its struct's size.
    guard(error, || unsafe { sized::init(options, size, DEFAULTS) })
}

/// The engine's options, and the host's progress callback if it has one.
///
/// # Safety
/// `options` is null, or follows the header's rules.
pub(super) unsafe fn read(options: *const EngineOptions) -> Result<(Options, Option<impl Fn(f32) -> bool>)> {
    // SAFETY: the struct is as long as it says, and so is its text.
    let (given, model, instruction_set, chat_template, draft_model) = unsafe {
        let given = sized::read(options, DEFAULTS)?;
        let instruction_set = optional_text("instruction_set", given.instruction_set, given.instruction_set_len)?;
        let chat_template = optional_text("chat_template", given.chat_template, given.chat_template_len)?;
        let draft_model = optional_text("draft_model", given.draft_model, given.draft_model_len)?;
        (given, read_source(&given)?, instruction_set, chat_template, draft_model)
    };
    let defaults = Options::new(model);
    let preset = choice("batch_preset", "ENGINE_BATCH_", given.batch_preset, PRESETS)?;
    let options = Options {
        quantize: choice("quantize", "ENGINE_QUANTIZE_", given.quantize, QUANTIZED)?,
        device: choice("device", "ENGINE_DEVICE_", given.device, DEVICES)?,
        device_index: count_if_set(given.device_index),
        cuda_context: given.cuda_context.expose_provenance(),
        model_read_once: given.model_read_once != 0,
        threads: count_if_set(given.threads),
        workers: find_workers(given.workers)?,
        instruction_set,
        chat_template,
        kv_type: choice("kv_type", "ENGINE_KV_", given.kv_type, KV_TYPES)?,
        context_tokens: count_if_set(given.context_tokens),
        slots: count_if_set(given.slots).unwrap_or(defaults.slots),
        max_queue: count_if_set(given.max_queue).unwrap_or(defaults.max_queue),
        chunk_tokens: count_if_set(given.chunk_tokens),
        policy: choice("policy", "ENGINE_POLICY_", given.policy, POLICIES)?,
        ageing_us: if_set(given.ageing_us).unwrap_or(defaults.ageing_us),
        time_slice_us: if_set(given.time_slice_us).unwrap_or(defaults.time_slice_us),
        batching: Batching {
            min: count_if_set(given.min_batch).unwrap_or(preset.min),
            timeout_us: if_set(given.batch_timeout_us).unwrap_or(preset.timeout_us),
            max: count_if_set(given.max_batch).unwrap_or(preset.max),
        },
        budget: budget(given.vram_budget_bytes, given.ram_budget_bytes),
        prefix_cache_bytes: count_if_set(given.prefix_cache_bytes),
        background_duty_percent: Some(given.background_duty_percent).filter(|&percent| percent != 0),
        log: log(&given),
        speculation: speculation(given.speculation)?
            .or(draft_model.as_ref().map(|_| Speculation::Draft))
            .unwrap_or_default(),
        draft_model: draft_model.map(|path| Source::Path(path.into())),
        draft_tokens: count_if_set(given.draft_tokens),
        host_layers: choice("host_layers", "ENGINE_HOST_LAYERS_", given.host_layers, HOST_LAYERS)?,
        ..defaults
    };
    let progress = given.on_progress.map(|on_progress| {
        // SAFETY: the host's function, with its own pointer.
        move |loaded| call_back(|| unsafe { on_progress(given.user_data, loaded) }) == 0
    });
    Ok((options, progress))
}

unsafe fn read_source(given: &EngineOptions) -> Result<Source> {
    let offset = given.model_offset;
    let bytes = if_set(given.model_byte_count);
    if let Some(on_read) = given.on_read {
        let is_alone = given.model.is_null() && given.model_bytes.is_null() && offset == 0;
        ensure!(
            is_alone,
            InvalidArgument,
            "on_read takes the place of model, model_offset and model_bytes; leave them out"
        );
        let len = bytes.ok_or_else(|| error!(InvalidArgument, "on_read needs model_byte_count"))?;
        let user_data = given.read_user_data.expose_provenance();
        return Ok(Source::reader(len, move |offset, out| {
            let user_data = ptr::with_exposed_provenance_mut(user_data);
            // SAFETY: the host's function, which the header says is called on any thread, with a buffer of that length.
            let count = call_back(|| unsafe { on_read(user_data, offset, out.as_mut_ptr().cast(), out.len() as u64) });
            usize::try_from(count).map_err(|_| io::Error::other(format!("it returned {count}")))
        }));
    }
    if given.model_bytes.is_null() {
        // SAFETY: the path is as long as the struct says.
        let path = unsafe { text("model", given.model, given.model_len) }?.into();
        return Ok(if (offset, bytes) == (0, None) {
            Source::Path(path)
        } else {
            Source::Range { path, offset, bytes }
        });
    }
    ensure!(
        given.model.is_null() && offset == 0,
        InvalidArgument,
        "set model_bytes, or model and model_offset, not both"
    );
    ensure!(bytes.is_some(), InvalidArgument, "model_bytes needs model_byte_count");
    // SAFETY: the header has the host keep the buffer for as long as the engine reads it.
    unsafe { borrowed_source("model_bytes", given.model_bytes, given.model_byte_count) }
}

pub(super) fn speculation(number: u64) -> Result<Option<Speculation>> {
    if_set(number).map(|number| choice("speculation", "ENGINE_SPECULATE_", number, SPECULATIONS)).transpose()
}

pub(super) fn budget(vram_bytes: u64, ram_bytes: u64) -> Budget {
    Budget { vram_bytes: count_if_set(vram_bytes), ram_bytes: count_if_set(ram_bytes) }
}

fn log(given: &EngineOptions) -> Option<Log> {
    let on_log = given.on_log?;
    let user_data = given.user_data.expose_provenance();
    Some(Arc::new(move |level, message| {
        let level = match level {
            LogLevel::Warning => ENGINE_LOG_WARNING,
            LogLevel::Info => ENGINE_LOG_INFO,
        };
        let terminated = format!("{message}\0");
        let user_data = ptr::with_exposed_provenance_mut(user_data);
        // SAFETY: the host's function, which the header says is called on any thread.
        call_back(|| unsafe { on_log(user_data, level, terminated.as_ptr().cast(), message.len() as u64) });
    }))
}
