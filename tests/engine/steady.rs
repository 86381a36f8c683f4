//! A steady decode pass allocates nothing.

use engine::{Constraint, Penalties, Request, Speculation};
use testkit::heap::{self, Counting};
use testkit::host::{Host, request, tokens};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Two rounds of eight replies: the first grows the lists and slabs that the second reuses, and a request that waits
/// keeps them. Returns the allocations and the tokens of `passes` passes of the second.
fn steady_passes(host: &Host, request: impl Fn(u64) -> Request, passes: usize) -> (u64, u64) {
    host.submit_and_await(&(0..20).map(request).collect::<Vec<_>>());
    while host.stats().requests_completed < 8 {
        host.steps(1);
    }
    while host.poll_text().is_some() {}
    host.clear_cache().unwrap();
    host.steps(3);
    let before = heap::of_this_thread().allocations;
    let generated = host.stats().generated_tokens;
    host.steps(passes);
    (heap::of_this_thread().allocations - before, host.stats().generated_tokens - generated)
}

#[test]
fn a_steady_decode_pass_allocates_nothing() {
    for model in ["llama", "gemma3", "gemma4", "qwen3-moe", "qwen3.5", "gemma4-moe", "gpt-oss", "lfm2-moe"] {
        let streamed = |seed| Request {
            stream: true,
            stop: vec!["never said".into()],
            constraint: (seed % 4 == 1).then(|| Constraint::Regex("[a-z ]{1000,}".into())),
            penalties: Penalties { presence: 0.1 * (seed % 2) as f32, window: 8, ..Penalties::default() },
            top_logprobs: seed as usize % 3,
            ..request(tokens(20, seed), 150)
        };
        assert_eq!(steady_passes(&Host::new(model, |options| options.slots = 8), streamed, 100), (0, 800), "{model}");
    }
}

#[test]
fn nor_does_one_that_filters_words() {
    let filtered = |seed| Request {
        stream: true,
        banned_phrases: ('a'..='z').map(|letter| format!("{letter}never said")).collect(),
        ..request(tokens(20, seed), 150)
    };
    let (allocations, tokens) = steady_passes(&Host::new("llama", |options| options.slots = 8), filtered, 100);
    // Tokens count when they are released.
    assert!(allocations == 0 && tokens.abs_diff(800) < 20, "{allocations} allocations for {tokens} tokens");
}

#[test]
fn nor_does_one_that_checks_drafts() {
    for speculation in [Speculation::Lookup, Speculation::Draft] {
        let host = Host::new("llama", |options| {
            options.slots = 8;
            options.speculation = speculation;
            options.draft_tokens = Some(2);
            options.draft_model = Some(options.model.clone());
        });
        // Only one token is allowed, so every guess is right and the replies keep in step.
        let repeating =
            |seed| Request { logit_bias: vec![(77, 1e3)], ..request([tokens(18, seed), vec![77; 2]].concat(), 150) };
        let same_as_draft = |seed| request(tokens(20, seed), 150);
        let counts = match speculation {
            Speculation::Lookup => steady_passes(&host, repeating, 30),
            _ => steady_passes(&host, same_as_draft, 30),
        };
        assert_eq!(counts, (0, 30 * 8 * 3), "{speculation:?}");
    }
}
