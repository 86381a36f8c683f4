//! Checks of whole replies that every back end must pass.

use std::time::Duration;

use engine::{Constraint, Options, Penalties, Request, Sampling, Speculation, ToolChoice, Tools};
use serde_json::json;

use crate::host::{Host, assert_same, chat, request, tokens};

const SPACE: u32 = 223;

/// One of each kind of reply, over prompts that repeat themselves.
pub fn mixed_requests(max_tokens: usize) -> Vec<Request> {
    let plain = |seed| request(tokens(9, seed).repeat(3), max_tokens);
    let few = (40..44).map(|token| (token, 9.0)).collect::<Vec<_>>();
    let looping = |seed| Request { logit_bias: few.clone(), ..plain(seed) };
    let held = |seed, logprobs, constraint| Request { constraint: Some(constraint), logprobs, ..plain(seed) };
    let list = json!({"type": "array", "minItems": 30, "items": {"enum": ["the river", "the ferry"]}}).to_string();
    let tools =
        json!([{"type": "function", "function": {"name": "wait"}}, {"type": "function", "function": {"name": "go"}}]);
    vec![
        Request { sampling: Sampling::GREEDY, ..plain(1) },
        Request { top_logprobs: 3, stop: vec!["HIJK".into()], ..looping(2) },
        held(3, true, Constraint::JsonSchema(list.clone())),
        held(4, false, Constraint::JsonSchema(list)),
        Request { logprobs: false, min_tokens: max_tokens / 2, ..held(5, false, Constraint::Regex("(ab|cd)+".into())) },
        Request {
            sampling: Sampling { repetition_penalty: Some(1.3), ..Sampling::new(0.5, 0, 1.0, 0.0) },
            penalties: Penalties { frequency: 0.05, dry_multiplier: 0.1, window: 20, ..Penalties::default() },
            ..looping(6)
        },
        // The four tokens are F to I, so words are often taken back.
        Request {
            banned_phrases: vec!["f\ngg\nh i".into()],
            logit_bias: [&few[..], &[(SPACE, 10.0)]].concat(),
            ..plain(7)
        },
        Request { banned_phrases: vec!["ab ab".into()], ..held(8, false, Constraint::Regex("((ab|cd) ){9}".into())) },
        Request {
            tools: Some(Tools { json: tools.to_string(), choice: ToolChoice::Required, parallel: true }),
            logprobs: false,
            ..chat(&[("user", "Go.")], 6 * max_tokens)
        },
    ]
}

/// In one batch and with either kind of draft, each reply is what it is alone without any. The draft model is the main
/// one, so it is right wherever no penalty or grammar overrules it.
pub fn speculation_changes_no_reply(
    max_tokens: usize,
    budget: Option<Duration>,
    create: impl Fn(&dyn Fn(&mut Options)) -> Host,
) {
    let mut host = create(&|options| {
        options.draft_model = Some(options.model.clone());
        options.draft_tokens = Some(4);
    });
    let requests = mixed_requests(max_tokens);
    let expected = host.run_alone(&requests);
    assert_eq!(host.stats().draft_tokens, 0);
    host.budget = budget;
    for speculation in [Speculation::Lookup, Speculation::Draft] {
        let guessing = |request: &Request| Request { speculation: Some(speculation), ..request.clone() };
        let before = host.stats();
        assert_same(&host.run_all(&requests.iter().map(guessing).collect::<Vec<_>>()), &expected);
        let after = host.stats();
        let right = after.draft_tokens_accepted - before.draft_tokens_accepted;
        assert!(
            0 < right && right < after.draft_tokens - before.draft_tokens,
            "some guesses are right, and some wrong"
        );
        assert_eq!(after.draft_passes > 0, speculation == Speculation::Draft);
    }
}
