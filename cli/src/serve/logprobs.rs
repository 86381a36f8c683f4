//! Log probabilities in OpenAI's two shapes.

use engine::{Completion, Engine, Finish, TopToken};
use serde_json::{Map, Value, json};

/// What OpenAI gives for a token that cannot occur, as JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

/// A token, with the likeliest tokens in its place.
struct Scored<'a> {
    chosen: TopToken,
    top: &'a [TopToken],
}

fn scored<'a>(tokens: &'a [u32], logprobs: &'a [f32], tops: &'a [Vec<TopToken>]) -> impl Iterator<Item = Scored<'a>> {
    tokens.iter().zip(logprobs).enumerate().map(|(at, (&token, &logprob))| Scored {
        chosen: TopToken { token, logprob },
        top: tops.get(at).map_or(&[], Vec::as_slice),
    })
}

fn without_end_token(reply: &Completion) -> &[u32] {
    let has_end_token = matches!(reply.finish, Finish::EndToken | Finish::SchemaMismatch);
    &reply.tokens[..reply.tokens.len().saturating_sub(usize::from(has_end_token))]
}

fn number(token: &TopToken) -> Value {
    token.logprob.max(LEAST_LOGPROB).into()
}

/// So that no two look alike, a control token is spelled out, and part of a character is written as its bytes.
pub fn spelling(engine: &Engine, token: u32) -> String {
    let bytes = engine.token_bytes(token);
    match str::from_utf8(bytes) {
        Ok("") => engine.detokenize(&[token], true).unwrap_or_default(),
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}

/// As a chat and a response have them: an object for each token but an end token.
pub fn of_tokens(engine: &Engine, reply: &Completion) -> Value {
    let entry = |entry: &TopToken| {
        let TopToken { token, .. } = *entry;
        json!({"token": spelling(engine, token), "logprob": number(entry), "bytes": engine.token_bytes(token)})
    };
    let with_top = |Scored { chosen, top }| {
        let mut chosen = entry(&chosen);
        chosen["top_logprobs"] = top.iter().map(entry).collect();
        chosen
    };
    scored(without_end_token(reply), &reply.logprobs, &reply.top_logprobs).map(with_top).collect()
}

/// As a completion has them: a list for each property. An echoed prompt comes first.
pub fn of_text(engine: &Engine, echoed: Option<&Completion>, reply: &Completion) -> Value {
    let mut tokens = Vec::new();
    let mut logprobs = Vec::new();
    let mut tops = Vec::new();
    let mut rest_of_prompt = None;
    if let Some(first) = echoed
        && let Some((&start, rest)) = first.prompt_tokens.split_first()
    {
        // Nothing predicts the first token.
        tokens.push(start);
        logprobs.push(Value::Null);
        tops.push(Value::Null);
        rest_of_prompt = Some(scored(rest, &first.prompt_logprobs, &first.prompt_top_logprobs));
    }
    // Clients that score a text ask for one more token and drop the last entry, so even an end token must have one.
    let generated = if echoed.is_some() { &reply.tokens } else { without_end_token(reply) };
    let generated = scored(generated, &reply.logprobs, &reply.top_logprobs);
    for Scored { chosen, top } in rest_of_prompt.into_iter().flatten().chain(generated) {
        tokens.push(chosen.token);
        logprobs.push(number(&chosen));
        let top = top.iter().chain([&chosen]).map(|entry| (spelling(engine, entry.token), number(entry)));
        tops.push(top.collect::<Map<_, _>>().into());
    }
    // Offsets count characters, each of which has one byte that does not continue another.
    let characters = |token: u32| engine.token_bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
    let mut offsets = Vec::with_capacity(tokens.len());
    let mut offset = 0;
    for &token in &tokens {
        offsets.push(offset);
        offset += characters(token);
    }
    json!({
        "tokens": tokens.iter().map(|&token| spelling(engine, token)).collect::<Value>(),
        "token_logprobs": logprobs,
        "top_logprobs": tops,
        "text_offset": offsets,
    })
}
