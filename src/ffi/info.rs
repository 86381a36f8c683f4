//! Questions about the engine, its model and its vocabulary.

use std::ffi::c_char;

use super::handles::with_engine;
use super::input;
use super::library::{EngineHandle, EngineStatus};
use super::options::device_value;
use super::output::{Loan, lend_items, lend_text, required};
use super::request::{ENGINE_POOLING_NONE, POOLINGS};
use super::sized;
use crate::text::{Encode, MAX_TEXT_BYTES};
use crate::{ModelKind, Stats};

/// It writes text, scores continuations, and gives embeddings.
pub const ENGINE_MODEL_KIND_DECODER: u32 = 0;
/// It only gives embeddings.
pub const ENGINE_MODEL_KIND_ENCODER: u32 = 1;
/// It only scores documents against a query.
pub const ENGINE_MODEL_KIND_RERANKER: u32 = 2;

/// The model and its device. Each text is a C string.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineInfo {
    pub size: u64,
    pub model_name: *const c_char,
    /// Such as "llama".
    pub architecture: *const c_char,
    /// What most weights are held in, such as "Q8_0".
    pub weight_type: *const c_char,
    /// In hex. It tells models apart, whatever their path and however they are quantized on load.
    pub fingerprint: *const c_char,
    pub parameters: u64,
    pub layers: u64,
    /// Token ids are below this.
    pub vocabulary: u64,
    /// The model's own limit, and this engine's.
    pub model_context_tokens: u64,
    pub context_tokens: u64,
    /// The ids that end a reply.
    pub end_tokens: *const u32,
    pub end_token_count: u64,
    /// Flag. Without a template, a model takes only `prompt` and `tokens`.
    pub has_chat_template: u32,
    /// ENGINE_DEVICE_CPU, ENGINE_DEVICE_CUDA or ENGINE_DEVICE_VULKAN.
    pub device: u32,
    pub device_name: *const c_char,
    /// Why this device was chosen.
    pub device_reason: *const c_char,
    /// An ENGINE_MODEL_KIND_ value.
    pub model_kind: u32,
    /// The ENGINE_POOLING_ value that ENGINE_POOLING_MODEL stands for. Where the model's files name none, it is the
    /// last token for a decoder and the mean for an encoder.
    pub pooling: u32,
    /// The floats in an embedding.
    pub embedding_length: u64,
    /// Sixteen hex digits that stand for the model, its weights in memory, the KV type and how the device computes.
    /// Engines with the same id give the same bits for the same request and settings. It is the same on every CPU.
    pub arithmetic_id: *const c_char,
}

/// Gives the statistics as of the last step. Set `stats->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_stats(
    engine: EngineHandle,
    stats: *mut Stats,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the struct is as long as it says.
    with_engine(engine, error, |engine| unsafe { sized::fill(stats, || Ok(engine.stats())) })
}

/// Describes the model and the device. Free the result with engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn engine_info(
    engine: EngineHandle,
    info: Option<&mut *const EngineInfo>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let output = required("info", info)?;
        let info = engine.info();
        let mut loan = Loan::default();
        let own_pooling = POOLINGS.iter().find(|&&(_, pooling)| pooling == Some(info.model.embedding.pooling));
        let result = EngineInfo {
            size: size_of::<EngineInfo>() as u64,
            model_name: loan.keep_text(&info.model.name),
            architecture: loan.keep_text(&info.model.architecture),
            weight_type: loan.keep_text(info.model.weight_type.name()),
            fingerprint: loan.keep_text(blake3::Hash::from_bytes(info.model.fingerprint).to_string()),
            parameters: info.model.parameters,
            layers: info.layers as u64,
            vocabulary: info.vocabulary as u64,
            model_context_tokens: info.model.context_tokens as u64,
            context_tokens: info.context_tokens as u64,
            end_tokens: loan.keep(engine.end_tokens().to_vec()),
            end_token_count: engine.end_tokens().len() as u64,
            has_chat_template: info.has_chat_template.into(),
            device: device_value(info.device),
            device_name: loan.keep_text(&info.device_name),
            arithmetic_id: loan.keep_text(&info.arithmetic_id),
            device_reason: loan.keep_text(&info.device_reason),
            model_kind: match info.model.kind {
                ModelKind::Decoder => ENGINE_MODEL_KIND_DECODER,
                ModelKind::Encoder => ENGINE_MODEL_KIND_ENCODER,
                ModelKind::Reranker => ENGINE_MODEL_KIND_RERANKER,
            },
            pooling: own_pooling.map_or(ENGINE_POOLING_NONE, |&(value, _)| value),
            embedding_length: info.model.embedding_len as u64,
        };
        *output = loan.lend(result);
        Ok(())
    })
}

/// Turns up to 8 MiB of text into ids, on the calling thread. Free them with engine_free. `add_start` begins with the
/// model's start token, if it has one; `parse_special` is as in EngineRequest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_tokenize(
    engine: EngineHandle,
    text: *const c_char,
    text_len: u64,
    add_start: u32,
    parse_special: u32,
    tokens: Option<&mut *const u32>,
    token_count: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the text comes with its length.
        let text = unsafe { input::text("text", text, text_len) }?;
        let tokens = required("tokens", tokens)?;
        let options = Encode { add_start: add_start != 0, parse_special: parse_special != 0 };
        *tokens = lend_items(engine.tokenize(text, options)?, token_count);
        Ok(())
    })
}

/// Turns ids into text; free it with engine_free. `show_special` spells out control tokens. Bytes that are not UTF-8
/// become U+FFFD.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_detokenize(
    engine: EngineHandle,
    tokens: *const u32,
    token_count: u64,
    show_special: u32,
    text: Option<&mut *const c_char>,
    text_len: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the ids come with their count.
        let tokens = unsafe { input::slice("tokens", tokens, token_count, MAX_TEXT_BYTES) }?;
        let text = required("text", text)?;
        *text = lend_text(engine.detokenize(tokens, show_special != 0)?, text_len);
        Ok(())
    })
}

/// Starts to record steps, ops and transfers, keeping the latest 262,144. On a GPU each op is then waited for, which
/// is slower. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_trace_start(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    with_engine(engine, error, |engine| engine.start_trace())
}

/// Gives the record as JSON that ui.perfetto.dev opens; free it with engine_free. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_trace_stop(
    engine: EngineHandle,
    json: Option<&mut *const c_char>,
    json_len: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let json = required("json", json)?;
        *json = lend_text(crate::trace_json(&engine.stop_trace()?), json_len);
        Ok(())
    })
}
