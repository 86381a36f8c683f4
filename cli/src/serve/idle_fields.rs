//! Fields of OpenAI, llama-server and vLLM that the engine has no setting for. Clients send many of them with every
//! request, so they are accepted for as long as they would not change the result.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::body::{Body, is_same};
use super::error::{Result, ensure};

/// No value of these changes a reply.
const IGNORED: [&str; 6] = [
    // They describe the caller.
    "user safety_identifier metadata request_id session_id",
    // They are hints about speed and storage.
    "store storage_routing service_tier prediction prompt_cache_key prompt_cache_retention prompt_cache_options",
    "cache_prompt n_cache_reuse id_slot backend_sampling guided_decoding_backend speculative.n_max speculative.n_min \
     speculative.p_min",
    // They are about the pace of a stream, or reports of progress.
    "stream_interval sse_ping_interval timings_per_token return_progress verbose",
    // They tune a sampler that is off, as `NEUTRAL_VALUES` sees to.
    "mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay length_penalty early_stopping",
    // They tune what never happens here: shifting the context, printing control tokens, calling built-in tools.
    "n_keep n_discard truncation_side spaces_between_special_tokens max_tool_calls reasoning_control",
];

/// For each field, the values that ask for what the server does anyway.
static NEUTRAL_VALUES: LazyLock<[Value; 3]> = LazyLock::new(|| {
    let openai = json!({
        "best_of": [1], "suffix": [""], "modalities": [["text"]], "echo": [false], "background": [false],
        "context_management": [[]], "reasoning.mode": ["standard"], "reasoning.context": ["auto"],
    });
    let llama_server = json!({
        "mirostat": [0], "typical_p": [1], "tfs_z": [1], "top_a": [0], "top_n_sigma": [-1, 0], "xtc_probability": [0],
        "dynatemp_range": [0], "adaptive_target": [-1], "min_keep": [0, 1], "samplers": [[]], "n_indent": [0],
        "t_max_predict_ms": [-1, 0], "post_sampling_probs": [false], "return_tokens": [false], "response_fields": [[]],
        "grammar_lazy": [false], "grammar_triggers": [[]], "preserved_tokens": [[]], "lora": [[]],
        "reasoning_format": ["auto", "deepseek"], "reasoning_budget_message": [""], "embd_normalize": [2],
    });
    // vllm-router adds several of these to every request.
    let vllm = json!({
        "use_beam_search": [false], "include_stop_str_in_output": [false], "no_stop_trim": [false],
        "skip_special_tokens": [true], "add_generation_prompt": [true], "separate_reasoning": [true],
        "stream_reasoning": [true], "watermarking": [false], "return_hidden_states": [false],
        "return_tokens_as_token_ids": [false], "return_prompt_text": [false], "return_token_offsets": [false],
        "return_token_ids": [false], "vllm_xargs": [{}], "mm_processor_kwargs": [{}], "media_io_kwargs": [{}],
        "structured_outputs.disable_any_whitespace": [false], "structured_outputs.disable_fallback": [false, true],
        "structured_outputs.disable_additional_properties": [false],
    });
    [openai, llama_server, vllm]
});

/// Fields that are always refused, with what to do in their place.
const REFUSED: [(&str, &str); 7] = [
    ("previous_response_id conversation", "the server keeps no conversations, so send the earlier items in input"),
    ("audio", "the server has text only"),
    ("web_search_options moderation", "the server calls no other service"),
    ("chat_template", "start the server with --chat-template"),
    ("cache_salt", "all callers share one prefix cache; start the server with --prefix-cache 0 to have none"),
    ("allowed_token_ids", "use choices or logit_bias"),
    ("truncate_prompt_tokens", "a chat has drop_old_turns, and an embedding has truncate"),
];

/// Refuses the fields that no value makes idle.
pub fn refuse(body: &Body) -> Result<()> {
    for (names, advice) in REFUSED {
        for name in names.split(' ') {
            ensure!(!body.has(name), "{name} is not supported: {advice}");
        }
    }
    Ok(())
}

/// Takes out the fields that ask for nothing, and refuses those that ask for what the server cannot do.
pub fn remove(body: &mut Body) -> Result<()> {
    refuse(body)?;
    for name in IGNORED.iter().flat_map(|names| names.split(' ')) {
        body.remove(name);
    }
    for (name, neutral) in NEUTRAL_VALUES.iter().filter_map(Value::as_object).flatten() {
        let Some(given) = body.take::<Value>(name)? else { continue };
        let is_neutral = |value: &Value| is_same(value, &given) || is_empty_table(value) && is_empty_table(&given);
        ensure!(neutral.as_array().into_iter().flatten().any(is_neutral), "{name} can only be {}", neutral[0]);
    }
    Ok(())
}

fn is_empty_table(value: &Value) -> bool {
    *value == json!([]) || *value == json!({})
}
