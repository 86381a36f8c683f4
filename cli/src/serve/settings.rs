//! Gives the settings of a reply, as OpenAI, llama-server and vLLM spell them, the names and forms that `run` has.

use std::collections::BTreeMap;

use engine::{Encode, Engine};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::{Body, is_same, read};
use super::error::{ApiError, Result, ensure};
use engine_wire::Strings;

/// Each of the peers' names, with ours.
const SPELLINGS: [(&str, &str); 14] = [
    ("n_predict", "max_tokens"),
    ("max_output_tokens", "max_tokens"),
    ("n_cmpl", "n"),
    ("repeat_penalty", "repetition_penalty"),
    ("repeat_last_n", "penalty_window"),
    ("dry_penalty_last_n", "penalty_window"),
    ("dry_sequence_breakers", "dry_breakers"),
    ("reasoning_budget_tokens", "max_reasoning_tokens"),
    ("thinking_budget_tokens", "max_reasoning_tokens"),
    ("thinking_token_budget", "max_reasoning_tokens"),
    ("bad_words", "banned_phrases"),
    ("guided_regex", "regex"),
    ("guided_choice", "choices"),
    ("guided_grammar", "grammar"),
];
/// What OpenAI has beside a schema. None of them changes a reply.
const LABELS: [&str; 3] = ["name", "description", "strict"];
const MAX_PENALTY_WINDOW: usize = 4096;

/// `default_max_tokens` is for a request that says nothing of its length.
pub fn translate(body: &mut Body, engine: &Engine, default_max_tokens: Option<usize>) -> Result<()> {
    body.refuse("pooling")?;
    let constraints = [("json", "guided_json"), ("regex", "regex"), ("choice", "choices"), ("grammar", "grammar")];
    body.unnest("structured_outputs", &constraints)?;
    // One window serves all penalties, so DRY has a say in it only when it is on.
    if body.get("dry_multiplier").is_none_or(|multiplier| is_same(multiplier, &0.into())) {
        body.remove("dry_penalty_last_n");
    }
    for (theirs, ours) in SPELLINGS {
        body.rename(theirs, ours)?;
    }
    if let Some(most) = body.take::<Value>("max_completion_tokens")? {
        body.set("max_tokens", most);
    }
    if let Some(most) = default_max_tokens {
        body.set_default("max_tokens", most);
    }
    translate_negatives(body);
    if let Some(Strings(mut stops)) = body.take("stop")? {
        stops.retain(|stop| !stop.is_empty());
        body.set("stop", stops);
    }
    // Picking the best n of n changes nothing.
    if body.get("best_of").zip(body.get("n")).is_some_and(|(best_of, n)| is_same(best_of, n)) {
        body.remove("best_of");
    }
    if let Some(count) = body.take::<usize>("n_probs")?.filter(|&count| count > 0) {
        body.set_from("n_probs", "top_logprobs", count)?;
    }
    translate_biases(body, engine)?;
    translate_constraints(body)
}

/// The peers write -1 for "no limit" and for "any seed".
fn translate_negatives(body: &mut Body) {
    let is = |body: &Body, name: &str, number: i64| body.get(name).is_some_and(|value| is_same(value, &number.into()));
    for name in ["max_tokens", "max_reasoning_tokens", "seed"] {
        if is(body, name, -1) {
            body.remove(name);
        }
    }
    // llama-server's "until the context is full".
    if is(body, "max_tokens", -2) {
        body.remove("max_tokens");
    }
    if is(body, "top_k", -1) {
        body.set("top_k", 0);
    }
    if is(body, "penalty_window", -1) {
        body.set("penalty_window", MAX_PENALTY_WINDOW);
    }
    if let Ok(Some(seed)) = body.peek::<i64>("seed") {
        body.set("seed", seed.cast_unsigned());
    }
}

/// llama-server also takes a list of pairs, text in place of an id, and `false` for a ban.
fn translate_biases(body: &mut Body, engine: &Engine) -> Result<()> {
    const MAX_TEXT_BYTES: usize = 16 << 10;
    /// As an `f32` it is minus infinity, which JSON lacks.
    const BAN: f64 = -1e100;
    let pairs: Vec<(Value, Value)> = match body.take("logit_bias")? {
        None => return Ok(()),
        Some(Value::Object(biases)) => {
            let token =
                |name: String| name.parse::<f64>().ok().filter(|id| id.is_finite()).map_or(name.into(), Value::from);
            biases.into_iter().map(|(name, bias)| (token(name), bias)).collect()
        }
        Some(list) => read("logit_bias", list)?,
    };
    let text_bytes: usize = pairs.iter().filter_map(|(token, _)| token.as_str()).map(str::len).sum();
    ensure!(text_bytes <= MAX_TEXT_BYTES, "logit_bias has {text_bytes} bytes of text; the limit is {MAX_TEXT_BYTES}");
    let mut biases = BTreeMap::<u32, f64>::new();
    for (token, bias) in pairs {
        let bias = if bias == false { BAN } else { read("logit_bias", bias)? };
        let ids = match token {
            Value::String(text) => engine.tokenize(&text, Encode::default())?,
            id => vec![read("logit_bias", id)?],
        };
        for id in ids {
            *biases.entry(id).or_default() += bias;
        }
    }
    body.set("logit_bias", json!(biases));
    Ok(())
}

#[derive(Deserialize)]
struct ResponseFormat {
    #[serde(default, rename = "type")]
    kind: FormatKind,
    /// Where llama-server and `/v1/responses` have it.
    schema: Option<Value>,
    /// Where OpenAI's chats have it.
    json_schema: Option<NamedSchema>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    #[default]
    Text,
    JsonObject,
    JsonSchema,
}

fn translate_constraints(body: &mut Body) -> Result<()> {
    let any_object = json!({"type": "object"});
    if let Some(ResponseFormat { kind, schema, json_schema, others }) = body.take("response_format")? {
        if let Some((name, _)) =
            others.iter().find(|(name, value)| !LABELS.contains(&name.as_str()) && !value.is_null())
        {
            return Err(ApiError::invalid(format!(
                "response_format has {name:.80?}; a schema goes in its json_schema"
            )));
        }
        let schemas: Vec<Value> = schema.into_iter().chain(json_schema.and_then(NamedSchema::into_schema)).collect();
        ensure!(
            kind != FormatKind::Text || schemas.is_empty(),
            "response_format has a schema, so its type must be json_schema"
        );
        if kind != FormatKind::Text && schemas.is_empty() {
            body.set_default("json_schema", any_object.clone());
        }
        for schema in schemas {
            // An empty schema allows any value, and this format promises an object.
            let is_any = kind == FormatKind::JsonObject && schema == json!({});
            body.set_from("response_format", "json_schema", if is_any { any_object.clone() } else { schema })?;
        }
    }
    match body.take("guided_json")? {
        Some(Value::String(text)) => {
            let schema = engine::json::parse::<Value>(text)
                .map_err(|cause| ApiError::invalid(format!("guided_json is not valid JSON: {cause}")))?;
            body.set_from("guided_json", "json_schema", schema)?;
        }
        Some(schema) => body.set_from("guided_json", "json_schema", schema)?,
        None => {}
    }
    if body.take("structured_outputs.json_object")? == Some(true) {
        body.set_default("json_schema", any_object);
    }
    if let Some(grammar) = body.take::<String>("grammar")?.filter(|grammar| !grammar.is_empty()) {
        // vLLM takes either notation under one name.
        let notation = if grammar.contains("::=") { "gbnf" } else { "lark" };
        body.set_from("grammar", notation, grammar)?;
    }
    Ok(())
}

/// OpenAI's `{name, description, strict, schema}`.
#[derive(Deserialize)]
struct NamedSchema(Map<String, Value>);

impl NamedSchema {
    /// Some clients leave out the wrapper, and give the schema itself.
    fn into_schema(mut self) -> Option<Value> {
        if let Some(schema) = self.0.shift_remove("schema").filter(|schema| !schema.is_null()) {
            return Some(schema);
        }
        self.0.retain(|name, _| !LABELS.contains(&name.as_str()));
        (!self.0.is_empty()).then(|| self.0.into())
    }
}
