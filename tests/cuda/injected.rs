//! A whole engine's life, with each driver call failing in turn.

use engine::Hooks;
use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::weights::WeightType;
use engine::{Completion, Engine, ErrorKind, Finish, Options, Request, Result};
use testkit::host::{assert_same, request, tokens};
use testkit::stand_in::StandIn;
use testkit::tiny_gguf::{Gguf, GgufTensor};

use crate::support::small;

/// Loads, replies while the layers move to RAM and back, and destroys.
fn live(options: &Options, requests: &[Request]) -> Result<Vec<Completion>> {
    let engine = Engine::create_with(options, Hooks { skips_self_test: true, ..Hooks::default() }, &mut |_| true)?;
    let ids = requests.iter().map(|request| engine.submit(request.clone())).collect::<Result<Vec<_>>>()?;
    let outcome = [Home::Device, Home::Host, Home::Device].into_iter().try_for_each(|home| {
        engine.evict_layers(0..3, home)?;
        engine.step(None).map(drop)
    });
    let mut ended: Vec<_> = std::iter::from_fn(|| engine.poll_completed()).collect();
    ended.sort_by_key(|completion| completion.id);
    assert_eq!(ended.iter().map(|completion| completion.id).collect::<Vec<_>>(), ids, "each ends exactly once");
    if let Err(error) = &outcome {
        assert!(engine.submit(requests[0].clone()).unwrap_err().message.contains(&error.message));
        assert!(ended.iter().any(|completion| matches!(completion.finish, Finish::Failed(_))));
    } else {
        let stats = engine.stats();
        assert!(stats.layer_evictions > 0 && stats.layer_promotions > 0, "{stats:?}");
    }
    outcome.map(|()| ended)
}

#[test]
fn a_failure_at_any_driver_call_ends_each_request_once_and_leaks_nothing() {
    let stand_in = StandIn::take();
    let file = tempfile::NamedTempFile::new().unwrap();
    // Two layers would stay on the device, as the room to stream them is as large.
    let mut model = Gguf::new("llama", WeightType::Q8_0);
    let last = model.tensors.clone().into_iter().filter(|tensor| tensor.name.starts_with("blk.1"));
    model.tensors.extend(last.map(|tensor| GgufTensor { name: tensor.name.replace("blk.1", "blk.2"), ..tensor }));
    model.set("llama.block_count", 3);
    model.write(file.path());
    let mut options = Options { threads: Some(1), host_layers: HostLayers::Stream, ..Options::new(file.path()) };
    small(&mut options);
    let requests = [request(tokens(2, 1), 3), request(tokens(1, 2), 1)];
    let before = stand_in.counters().calls;
    let expected = live(&options, &requests).unwrap();
    let calls = stand_in.counters().calls - before;

    let mut failures = 0;
    let mut leaks = Vec::new();
    for failing in 1..=calls {
        let leaked_before = stand_in.counters().leaked_objects;
        stand_in.fail_call(failing);
        match live(&options, &requests) {
            Ok(got) => assert_same(&got, &expected),
            Err(error) => {
                assert_eq!(error.kind, ErrorKind::Device, "call {failing}: {error}");
                failures += 1;
            }
        }
        let after = stand_in.counters();
        assert_eq!((after.context_references, after.context_depth, after.live_objects), (0, 0, 0), "call {failing}");
        leaks.extend((after.leaked_objects > leaked_before).then_some(failing));
    }
    println!("{failures} of {calls} calls stop the engine");
    assert!(failures > calls / 2);
    // If the context cannot be made current for the last time, releasing it is what frees its objects.
    assert!(leaks.len() <= 1, "calls {leaks:?} leak");
}

#[test]
fn fifty_engines_leave_nothing_on_the_device() {
    let stand_in = StandIn::take();
    let leaked_before = stand_in.counters().leaked_objects;
    for _ in 0..50 {
        assert_eq!(crate::support::on_cuda("llama", |_| ()).run(&request(tokens(1, 1), 1)).tokens.len(), 1);
        let after = stand_in.counters();
        assert_eq!((after.vram_used_bytes, after.pinned_used_bytes, after.context_references), (0, 0, 0));
        assert_eq!(after.leaked_objects, leaked_before);
    }
}
