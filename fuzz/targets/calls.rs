//! The input is a sequence of calls, three bytes each. Every request must end once, with the reply that it gets alone.
#![no_main]

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use engine::tier::Home;
use engine::{Budget, Completion, Finish, Policy, Request, RequestId, SessionId};
use engine_fuzz::{accepted, write_seed};
use testkit::host::{Host, assert_same, request, tokens};

const MODELS: [&str; 4] = ["mistral", "gemma4", "qwen3.5", "qwen3-moe"];
const MAX_CALLS: usize = 48;

/// They share prefixes that end inside pages and at their edges.
static REQUESTS: LazyLock<Vec<Request>> = LazyLock::new(|| {
    let one =
        |index: usize| request([tokens(index * 8, 0), tokens(1 + index % 3, index as u64 + 1)].concat(), index % 7);
    (0..12).map(one).collect()
});
static ALONE: LazyLock<[Vec<Completion>; 4]> =
    LazyLock::new(|| MODELS.map(|model| Host::new(model, |_| ()).run_alone(&REQUESTS)));

/// Returns a request that it has submitted, with its place in `REQUESTS` if nothing else goes into its reply.
fn call(host: &Host, [function, a, b]: [u8; 3]) -> Option<(RequestId, Option<usize>)> {
    let id = RequestId(a.into());
    let session = SessionId(u64::from(a % 4));
    let layers = usize::from(a % 3)..usize::from(a / 3 % 7);
    match function % 16 {
        0..3 => {
            let index = usize::from(a) % REQUESTS.len();
            let session = (b & 1 == 1).then_some(SessionId(u64::from(b >> 6)));
            let pin = b & 2 > 0;
            let stream = b & 4 > 0;
            let priority = i32::from(b >> 3 & 3);
            let request = Request { session, pin, stream, priority, ..REQUESTS[index].clone() };
            return Some((accepted(host.submit(request))?, session.is_none().then_some(index)));
        }
        3 => (0..a % 4).for_each(|_| _ = host.step(None).unwrap()),
        4 => (0..a).for_each(|_| _ = host.step(Some(Duration::ZERO)).unwrap()),
        5 => _ = accepted(host.cancel(id)),
        6 => _ = accepted(host.unpin(id)),
        7 => host.clear_cache().unwrap(),
        8 => {
            let bytes = host.stats().minimum_budget_bytes as usize + (usize::from(a) << (b % 16));
            accepted(host.set_budget(Budget { ram_bytes: Some(bytes), vram_bytes: None }));
        }
        9 => _ = accepted(host.evict_layers(layers, [Home::Device, Home::Host, Home::File][usize::from(b % 3)])),
        10 => _ = accepted(host.set_layer_priority(layers, b.into())),
        11 => _ = host.create_session(),
        12 => _ = accepted(host.fork_session(session)),
        13 => _ = accepted(host.rewind_session(session, usize::from(b % 3))),
        14 => _ = accepted(host.close_session(session)),
        _ => _ = host.restore_session(&accepted(host.save_session(session, b & 1 == 0))?).unwrap(),
    }
    None
}

libfuzzer_sys::fuzz_target!(
    init: for seed in 0..16 {
        write_seed(&seed.to_string(), tokens(3 * MAX_CALLS, seed).iter().map(|&token| token as u8).collect::<Vec<_>>());
    },
    |input: &[u8]| {
        let [[model, slots, chunk], calls @ ..] = input.as_chunks().0 else { return };
        let model = usize::from(*model) % MODELS.len();
        let host = Host::new(MODELS[model], |options| {
            options.policy = [Policy::FirstCome, Policy::ShortestFirst, Policy::RoundRobin][usize::from(slots / 4 % 3)];
            options.slots = 1 + usize::from(slots % 4);
            options.chunk_tokens = Some(1 + usize::from(chunk % 64));
            options.max_queue = 8;
            options.time_slice_us = 0;
            options.context_tokens = Some(200);
        });
        let mut open: HashMap<_, _> = calls.iter().take(MAX_CALLS).filter_map(|&bytes| call(&host, bytes)).collect();
        for completion in host.finish() {
            match (open.remove(&completion.id).expect("one completion each"), &completion.finish) {
                (_, Finish::Failed(error)) => _ = accepted::<()>(Err(error.clone())),
                (_, Finish::Cancelled) | (None, _) => {}
                (Some(index), _) => assert_same(&[completion], &ALONE[model][index..=index]),
            }
        }
        assert!(open.is_empty(), "{open:?} never ended");
    }
);
