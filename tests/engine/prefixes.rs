//! The prefix cache and windows.

use engine::model::KvType;
use engine::{Completion, Request};
use testkit::host::{Host, assert_same, request, tokens};

const MODELS: [&str; 3] = ["llama", "mistral", "gemma3"];

fn after(prefix: &[u32], seed: u64, added: usize) -> Request {
    request([prefix, &[seed as u32], &tokens(added - 1, seed)].concat(), 8)
}

fn cached(completions: &[Completion]) -> Vec<usize> {
    completions.iter().map(|completion| completion.cached_tokens).collect()
}

#[test]
fn a_repeated_or_continued_prompt_hits_to_the_token_and_changes_nothing() {
    for (model, kv_type) in MODELS.into_iter().zip([KvType::F16, KvType::F16, KvType::Q8]) {
        let host = Host::new(model, |options| options.kv_type = kv_type);
        let first = request(tokens(100, 1), 90);
        let reply = host.run(&first);
        let conversation = [&reply.prompt_tokens[..], &reply.tokens].concat();
        let requests = [first.clone(), after(&conversation, 3, 20), after(&conversation[..90], 4, 20), first];
        assert_eq!(host.cached_tokens(requests[1].clone()).unwrap(), (189, 210));
        let got: Vec<_> = requests.iter().map(|request| host.run(request)).collect();
        assert_eq!(cached(&got), [99, 189, 90, 99], "{model}");
        let stats = host.stats();
        assert_eq!((stats.prefix_hits, stats.prefix_misses, stats.prefix_cached_tokens), (4, 1, 477));
        let expected = host.run_alone(&requests);
        assert_eq!(cached(&expected), [0; 4]);
        assert_same(&got, &expected);
    }
}

#[test]
fn a_fork_far_behind_the_window_is_replayed_once_and_then_hits() {
    for model in MODELS {
        let host = Host::new(model, |_| ());
        let requests = [3, 4, 5].map(|seed| after(&tokens(140, 1), seed, 300));
        let got: Vec<_> = requests.iter().map(|request| host.run(request)).collect();
        assert_eq!(cached(&got), [0, if model == "llama" { 140 } else { 0 }, 140], "{model}");
        assert_same(&got, &host.run_alone(&requests));
    }
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    for model in MODELS {
        let host = Host::new(model, |_| ());
        let requests: Vec<_> = (3..15).map(|seed| after(&tokens(700, 1), seed, 100)).collect();
        let got = host.run_all(&requests);
        assert_eq!(host.stats().prefill_tokens, 700 + 12 * 100, "{model}");
        assert_same(&got, &host.run_alone(&requests));
    }
}

#[test]
fn windowed_layers_hold_the_same_memory_at_2_and_at_50_windows() {
    // Gemma 3's one full layer is one page per 32 tokens; its five windowed layers are a page table each.
    for (model, window, full_groups) in [("mistral", 16, 0), ("gemma3", 40, 1)] {
        let host = Host::new(model, |_| ());
        let id = host.submit(request(tokens(2 * window, 1), 48 * window + 1)).unwrap();
        let mut windowed_pages = Vec::new();
        while host.step(None).unwrap() > 0 {
            let stored = 2 * window + host.status(id).unwrap().generated_tokens - 1;
            windowed_pages.push(host.stats().pages_in_use as usize - full_groups * stored.div_ceil(32));
        }
        let most = |pages: &[usize]| pages.iter().copied().max();
        assert_eq!(most(&windowed_pages[..64]), most(&windowed_pages), "{model}");

        let host = Host::new(model, |_| ());
        host.submit(request(tokens(50 * window, 2), 100)).unwrap();
        host.steps(30);
        let stats = host.stats();
        let kept = (stats.pages_in_use + stats.pages_cached) as usize - full_groups * (50 * window + 32).div_ceil(32);
        assert!(Some(kept / 2) <= most(&windowed_pages), "{model}: a long prompt leaves {kept} windowed pages");
    }
}

#[test]
fn the_cache_keeps_to_its_allowance_and_evicts_the_least_recently_used() {
    let page_bytes = Host::new("llama", |_| ()).stats().page_bytes as usize;
    let host = Host::new("llama", |options| options.prefix_cache_bytes = Some(32 * page_bytes));
    let [kept, pinned, forgotten] = [1, 2, 3].map(|seed| request(tokens(100, seed), 1));
    let pin = host.run(&Request { pin: true, ..pinned.clone() }).id;
    host.run_all(&[kept.clone(), forgotten.clone()]);
    for seed in 10..1010 {
        host.run(&request(tokens(33, seed), 1));
        if seed % 5 == 0 {
            assert_eq!(host.run(&kept).cached_tokens, 99);
        }
    }
    let cached = |request: &Request| host.cached_tokens(request.clone()).unwrap().0;
    assert!(cached(&forgotten) < 4);
    let stats = host.stats();
    assert!(
        stats.prefix_evictions > 1900 && stats.kv_bytes <= 48 * stats.page_bytes && stats.pages_in_use == 4,
        "{stats:?}"
    );

    host.clear_cache().unwrap();
    assert_eq!([cached(&kept), cached(&pinned)], [0, 99]);
    host.unpin(pin).unwrap();
    host.clear_cache().unwrap();
    host.steps(1);
    assert_eq!((cached(&pinned), host.stats().kv_bytes), (0, 0));
    assert!(host.unpin(pin).is_err());
}

#[test]
fn a_short_prompt_hits_among_many_long_ones_whose_windows_have_moved_on() {
    for (model, seed) in ["mistral", "gemma3"].into_iter().flat_map(|model| (0..4).map(move |seed| (model, seed))) {
        let host = Host::new(model, |_| ());
        let system = tokens(10, seed);
        (20..40).for_each(|first| _ = host.run(&after(&system, first, 150)));
        let short = [after(&system, 100, 5), after(&system, 101, 5), after(&system, 5, 5)];
        let got: Vec<_> = short.iter().map(|request| host.run(request)).collect();
        assert_eq!(got[1].cached_tokens, 10, "{model}");
        assert_same(&got, &host.run_alone(&short));
    }
}

#[test]
fn pins_that_share_a_world_pay_for_it_once_and_leave_room_for_a_crowd() {
    let host = Host::new("llama", |options| options.chunk_tokens = Some(64));
    let world = tokens(640, 1);
    let empty = host.stats();
    let characters: Vec<_> = (3..23).map(|seed| Request { pin: true, ..after(&world, seed, 4) }).collect();
    let ram_bytes = Some((empty.ram_bytes + 96 * empty.page_bytes) as usize);
    host.set_budget(engine::Budget { ram_bytes, vram_bytes: None }).unwrap();
    host.run_all(&characters);
    assert_eq!(host.stats().pages_in_use, 20 + 20);
    assert!(host.stats().minimum_budget_bytes <= empty.minimum_budget_bytes + 48 * empty.page_bytes);
    host.submit_all(&(30..40).map(|seed| after(&world, seed, 4)).collect::<Vec<_>>());
    host.steps(2);
    assert_eq!(host.stats().slots_used, 10);
}

#[test]
fn a_pin_holds_the_prompt_from_the_start_of_a_long_reply_and_ends_with_a_cancel() {
    let host = Host::new("mistral", |_| ());
    let pinned = Request { pin: true, ..request(tokens(100, 1), 200) };
    for is_cancelled in [true, false] {
        let id = host.submit(pinned.clone()).unwrap();
        host.steps(150);
        host.clear_cache().unwrap();
        if is_cancelled {
            host.cancel(id).unwrap();
        }
        host.finish();
        host.clear_cache().unwrap();
        assert_eq!(host.cached_tokens(pinned.clone()).unwrap().0, if is_cancelled { 0 } else { 99 });
    }
}

#[test]
fn a_burst_leaves_no_more_cached_than_the_allowance() {
    let page_bytes = Host::new("llama", |_| ()).stats().page_bytes;
    let host = Host::new("llama", |options| options.prefix_cache_bytes = Some(16 * page_bytes as usize));
    host.run_all(&(0..30).map(|seed| request(tokens(100, seed), 30)).collect::<Vec<_>>());
    host.steps(1);
    assert_eq!(host.stats().kv_bytes, 16 * page_bytes);
}
