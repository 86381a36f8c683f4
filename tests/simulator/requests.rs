//! Random requests. Their prompts often start alike, so that they share pages.

use engine::text::Chat;
use engine::{Constraint, Embedding, Penalties, Pooling, Prompt, Request, Sampling, Speculation, ToolChoice, Tools};
use fastrand::Rng;
use serde_json::json;
use testkit::host::tokens;
use testkit::tiny::END_TOKEN;

use crate::setup::{FIRST_MARKER, MARKERS, Setup, Size, one_in, one_of};

const STORY: &str =
    "The ferryman waits at the river, and the river waits for no one. A wolf é 안 crosses the mill road.";

const SPACE: u32 = 223;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Text or tokens.
    Raw,
    Chat,
}

impl Form {
    pub fn draw(rng: &mut Rng) -> Self {
        one_of(rng, &[Self::Raw, Self::Raw, Self::Chat])
    }
}

/// A request for any task.
pub fn draw(setup: &Setup, rng: &mut Rng) -> Request {
    if let Some(model) = setup.encoder {
        return crate::encoders::draw_request(setup, model, rng);
    }
    let form = Form::draw(rng);
    match rng.u8(..12) {
        0 | 1 => {
            let embedding = Embedding { pooling: one_of(rng, &[Pooling::Mean, Pooling::Last]), normalize: rng.bool() };
            let truncate = form == Form::Raw && rng.bool();
            Request { embedding: Some(embedding), truncate, ..draw_base(setup, form, rng) }
        }
        2 | 3 => Request { n: rng.usize(2..5), ..draw_reply(setup, form, rng) },
        _ => draw_turn(setup, form, rng),
    }
}

/// A request that a session can take.
pub fn draw_turn(setup: &Setup, form: Form, rng: &mut Rng) -> Request {
    if one_in(rng, 10) {
        let continuations = (0..rng.usize(1..6)).map(|_| draw_words(8, rng)).collect();
        Request { continuations, ..draw_base(setup, form, rng) }
    } else {
        draw_reply(setup, form, rng)
    }
}

/// The fields that every task has.
pub fn draw_base(setup: &Setup, form: Form, rng: &mut Rng) -> Request {
    let mut chat_text = || (form == Form::Chat && one_in(rng, 5)).then(|| draw_words(10, rng));
    Request {
        system_message: chat_text(),
        state_message: chat_text(),
        reply_start: chat_text(),
        unix_time: one_in(rng, 5).then_some(86_400),
        seed: Some(rng.u64(..4)),
        priority: one_of(rng, &[0, 0, 0, -1, 1, 50]),
        deadline_us: one_in(rng, 10).then(|| rng.u64(..10_000)),
        pin: one_in(rng, 12),
        drop_old_turns: rng.bool(),
        ..Request::new(draw_prompt(setup.size, form, rng))
    }
}

pub fn draw_words(most_chars: usize, rng: &mut Rng) -> String {
    STORY.chars().skip(one_of(rng, &[0, 0, 4, 33])).take(rng.usize(1..=most_chars)).collect()
}

fn draw_prompt(size: Size, form: Form, rng: &mut Rng) -> Prompt {
    if form == Form::Chat {
        let roles: &[&str] =
            one_of(rng, &[&["user"][..], &["user"], &["system", "user"], &["user", "assistant", "user"]]);
        let message = |role| json!({"role": role, "content": draw_words(size.prompt_tokens / 4, rng)});
        let messages: Vec<_> = roles.iter().map(message).collect();
        return match rng.bool() {
            true => Prompt::ChatJson(json!(messages).to_string()),
            false => Prompt::Chat(Chat { messages, ..Chat::default() }),
        };
    }
    if one_in(rng, 4) {
        return Prompt::Text(draw_words(size.prompt_tokens, rng));
    }
    let most = if size.has_long_requests && one_in(rng, 15) { 600 } else { size.prompt_tokens };
    // Lengths at the edge of a page are where mistakes are.
    let any_length = rng.usize(1..most);
    let length = one_of(rng, &[any_length, any_length, any_length, 1, 31, 32, 33]);
    let mut prompt = tokens(length, rng.u64(..3));
    if rng.bool() {
        prompt.extend(tokens(rng.usize(1..10), rng.u64(..)));
    }
    Prompt::Tokens(prompt)
}

pub fn draw_reply(setup: &Setup, form: Form, rng: &mut Rng) -> Request {
    let sampled = Sampling::new(one_of(rng, &[0.7, 3.0]), one_of(rng, &[0, 40]), one_of(rng, &[1.0, 0.9]), 0.01);
    let by_draft = setup.options.draft_model.as_ref().map(|_| Speculation::Draft);
    let mut request = Request {
        max_tokens: Some(rng.usize(..=setup.size.reply_tokens)),
        sampling: one_of(rng, &[sampled, sampled, Sampling::GREEDY, Sampling::default()]),
        ignore_eos: rng.bool(),
        stream: rng.bool(),
        stream_reasoning: rng.bool(),
        stream_tool_calls: rng.bool(),
        logprobs: !one_in(rng, 3),
        top_logprobs: one_of(rng, &[0, 0, 0, 3]),
        prompt_logprobs: one_in(rng, 10),
        min_tokens: one_of(rng, &[0, 0, 4]),
        logit_bias: draw_bias(rng),
        speculation: one_of(rng, &[None, None, Some(Speculation::Off), Some(Speculation::Lookup), by_draft]),
        constraint: one_in(rng, 4).then(|| draw_constraint(rng)),
        tools: (form == Form::Chat && one_in(rng, 5) && setup.size.has_long_requests).then(|| draw_tools(rng)),
        ..draw_base(setup, form, rng)
    };
    if one_in(rng, 4) {
        request.sampling.repetition_penalty = Some(1.3);
        let window = one_of(rng, &[4, 1024]);
        request.penalties =
            Penalties { presence: 0.5, frequency: 0.2, window, dry_multiplier: 0.8, ..request.penalties };
    }
    if one_in(rng, 4) {
        request.stop = one_of(rng, &[&["e"][..], &["aab", "ba"], &["never said"]]).iter().map(|&s| s.into()).collect();
    }
    if one_in(rng, 4) {
        // It makes short words of few letters, or leaves a grammar one way or none.
        let lists = [&["a", "AB\r\nb a", "bba"][..], &["flee", "mill", "true"], &["river", "x"], &["never said"]];
        request.banned_phrases = one_of(rng, &lists).iter().map(|&phrase| phrase.into()).collect();
        if rng.bool() {
            request.logit_bias = vec![(67, 12.0), (68, 12.0), (SPACE, 12.0)];
        }
    }
    if one_in(rng, 8) {
        request.stop_token_ids = vec![68, FIRST_MARKER + 1];
    }
    request.max_reasoning_tokens = one_in(rng, 3).then(|| rng.usize(..6));
    if request.tools.is_some() {
        request.max_tokens = Some(90);
    }
    // Only a short context bounds the cost of a reply that has no limit of its own.
    if setup.size.has_long_requests && setup.options.context_tokens.is_some() && one_in(rng, 20) {
        request.max_tokens = one_of(rng, &[None, None, Some(300)]);
    }
    request
}

fn draw_bias(rng: &mut Rng) -> Vec<(u32, f32)> {
    match rng.u8(..8) {
        // A reply of two letters repeats itself, so that guesses are often right and stop strings match.
        0 | 1 => vec![(67, 12.0), (68, 12.0)],
        2 => vec![(END_TOKEN, 5.0), (70, f32::NEG_INFINITY)],
        3 => (FIRST_MARKER..).take(MARKERS.len()).map(|marker| (marker, 5.0)).collect(),
        _ => Vec::new(),
    }
}

fn draw_constraint(rng: &mut Rng) -> Constraint {
    let properties = json!({"is the ferry in": {"type": "boolean"}, "n": {"enum": [1, 22]}});
    let schema = json!({"type": "object", "properties": properties, "required": ["is the ferry in"]});
    let constraints = [
        Constraint::JsonSchema(schema.to_string()),
        // Only the check of the finished value can tell whether these fit.
        Constraint::JsonSchema(
            json!({"type": "integer", "minimum": 0, "maximum": 9, "not": {"multipleOf": 2}}).to_string(),
        ),
        Constraint::Regex(format!("[a-d]{{2,{}}} at the river [0-9]+", rng.u8(2..60))),
        Constraint::Choices(vec!["fight".into(), "flee to the mill".into(), "flee é".into()]),
        Constraint::Lark("start: \"[\" (start | /[a-c]+,/)* \"]\"".into()),
        Constraint::Gbnf("root ::= \"(\" root \")\" | [x-z]{1,5}".into()),
        // It fails alone, and in the same way in its solo run.
        Constraint::Lark("start: undefined".into()),
    ];
    one_of(rng, &constraints)
}

fn draw_tools(rng: &mut Rng) -> Tools {
    let parameters = json!({"type": "object", "properties": {"to": {"enum": ["mill", "inn"]}}, "required": ["to"]});
    Tools {
        json: json!([{"type": "function", "function": {"name": "go", "parameters": parameters}}]).to_string(),
        choice: one_of(
            rng,
            &[ToolChoice::Auto, ToolChoice::None, ToolChoice::Required, ToolChoice::Named("go".into())],
        ),
        parallel: rng.bool(),
    }
}

/// For the journal: the prompt's size, and the fields that are not at their defaults.
pub fn describe(request: &Request) -> String {
    let default = Request::new(Prompt::Tokens(Vec::new()));
    let mut parts = vec![match &request.prompt {
        Prompt::Tokens(tokens) => format!("{} tokens from {}", tokens.len(), tokens[0]),
        Prompt::Text(text) => format!("{} bytes of text", text.len()),
        Prompt::Chat(_) | Prompt::ChatJson(_) => "a chat".into(),
    }];
    macro_rules! fields {
        ($($field:ident)+) => {$(
            if request.$field != default.$field {
                parts.push(format!("{} {:.60}", stringify!($field), format!("{:?}", request.$field)));
            }
        )+};
    }
    fields!(
        system_message state_message reply_start continue_final_message regenerate after_tool_results
        session max_tokens n embedding continuations adapter priority deadline_us pin stream stop logprobs
        prompt_logprobs constraint tools speculation banned_phrases stop_token_ids max_reasoning_tokens
        documents truncate
    );
    parts.join(", ")
}
