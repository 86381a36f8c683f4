//! A driver that fails, and bugs that the spy must find.

use ash::vk;
use engine::backend::gpu::HostLayers;
use engine::backend::{Address, Backend, vulkan};
use engine::tier::Home;
use engine::{Completion, Device, ErrorKind, Finish, Result};
use testkit::gpu_engines::{STEP_BUDGETS, trio};
use testkit::host::{assert_same, request, tokens};
use testkit::lavapipe::{FALLIBLE, Lavapipe, Omission};

use crate::support::{on_vulkan, try_on, untested};

/// Loads, replies while layers move to RAM and back, and destroys.
fn live() -> Result<Vec<Completion>> {
    let host = try_on(Device::Vulkan, "gemma3", untested(), |options| options.host_layers = HostLayers::Stream)?;
    let ids = host.submit_all(&[request(tokens(2, 1), 3), request(tokens(1, 2), 1)]);
    let mut outcome = [Home::Device, Home::Host, Home::Device].into_iter().try_for_each(|home| {
        host.evict_layers(0..4, home)?;
        host.step(None).map(drop)
    });
    while outcome.is_ok() && host.stats().requests_completed < 2 {
        outcome = host.step(None).map(drop);
    }
    let mut ended: Vec<_> = std::iter::from_fn(|| host.poll_completed()).collect();
    ended.sort_by_key(|completion| completion.id);
    assert_eq!(ended.iter().map(|completion| completion.id).collect::<Vec<_>>(), ids, "each ends exactly once");
    outcome?;
    let failure = ended
        .iter()
        .find_map(|ended| if let Finish::Failed(error) = &ended.finish { Some(error.clone()) } else { None });
    failure.map_or(Ok(ended), Err)
}

#[test]
fn a_failure_of_any_function_gives_an_error_or_the_right_reply_and_leaks_nothing() {
    let lavapipe = Lavapipe::take();
    let expected = live().unwrap();
    let calls = lavapipe.counters();
    let mut errors = 0;
    for (index, &function) in FALLIBLE.iter().enumerate() {
        let count = calls.calls_of(function);
        assert!(count > 0, "{function} is never called");
        for nth in std::collections::BTreeSet::from([1, count]) {
            // They would take most of the time, so they watch each function fail once.
            lavapipe.change(|settings| settings.skips_validation = count > 1 && (nth == 1) == (index % 2 == 0));
            lavapipe.fail_call(function, nth, vk::Result::ERROR_OUT_OF_HOST_MEMORY);
            match live() {
                Ok(got) => assert_same(&got, &expected),
                Err(error) => {
                    assert!(matches!(error.kind, ErrorKind::Device | ErrorKind::OutOfMemory), "{function}: {error}");
                    assert!(error.message.contains(function), "{function}: {error}");
                    errors += 1;
                }
            }
            assert_eq!((lavapipe.counters().live_objects, lavapipe.take_findings()), (0, vec![]), "{function} {nth}");
        }
    }
    assert!(errors >= FALLIBLE.len());
}

#[test]
fn a_lost_device_ends_every_request_once() {
    let lavapipe = Lavapipe::take();
    let losses = [("vkQueueSubmit2", 1), ("vkWaitSemaphores", 20), ("vkQueueSubmit2", 7)];
    for ((function, nth), step_budget) in losses.into_iter().zip(STEP_BUDGETS) {
        lavapipe.fail_call(function, u32::MAX.into(), vk::Result::SUCCESS);
        let host = on_vulkan("gemma3", |_| ());
        host.evict_layers(1..4, Home::Host).unwrap();
        let ids = host.submit_all(&[trio(), trio()].concat());
        host.steps(2);
        lavapipe.fail_call(function, nth, vk::Result::ERROR_DEVICE_LOST);
        let error = std::iter::repeat_with(|| host.step(step_budget)).take(1000).find_map(Result::err).unwrap();
        assert!(error.kind == ErrorKind::Device && error.message.contains("VK_ERROR_DEVICE_LOST"), "{error}");
        let ended: Vec<_> = std::iter::from_fn(|| host.poll_completed()).collect();
        assert_eq!(ended.iter().map(|completion| completion.id).collect::<Vec<_>>(), ids);
        assert!(ended.iter().all(|completion| matches!(completion.finish, Finish::Failed(_))));
        assert!(host.step(None).is_err() && host.submit(trio().remove(0)).is_err());
        drop(host);
        assert_eq!(lavapipe.counters().live_objects, 0);
    }
}

#[test]
fn a_lost_device_whose_waits_succeed_gives_no_stale_token() {
    let lavapipe = Lavapipe::take();
    let host = on_vulkan("llama", |_| ());
    host.submit_all(&[request(tokens(2, 1), 20)]);
    host.steps(3);
    let generated = host.stats().generated_tokens;
    lavapipe.change(|settings| settings.is_silently_lost = true);
    assert!(host.step(None).unwrap_err().message.contains("VK_ERROR_DEVICE_LOST"));
    assert_eq!(host.stats().generated_tokens, generated);
}

/// Lavapipe runs one command at a time, so none of these changes a result there.
#[test]
fn the_check_of_order_finds_each_kind_of_missing_barrier_and_wait() {
    let lavapipe = Lavapipe::take();
    let omissions = [
        (Omission::BarriersAfterDispatches, "no barrier orders a dispatch after a dispatch"),
        (Omission::BarriersAfterCopies, "no barrier orders a dispatch after a copy"),
        (Omission::BarriersForTheHost, "no barrier orders the host's reads"),
        (Omission::WaitsForTheOtherLane, "a dispatch races with the other lane"),
        (Omission::WaitsForTheOtherLane, "a copy races with the other lane"),
    ];
    for (omission, words) in omissions {
        lavapipe.change(|settings| {
            settings.omission = Some(omission);
            settings.skips_validation = true;
        });
        let _ = live();
        assert!(lavapipe.take_findings().iter().any(|finding| finding.contains(words)), "{omission:?}");
    }
}

#[test]
fn the_validation_layers_are_listening() {
    let lavapipe = Lavapipe::take();
    lavapipe.change(|settings| settings.omission = Some(Omission::BarriersAfterCopies));
    let mut gpu = vulkan::open_first().unwrap();
    let start = Address::start_of(gpu.allocate(512).unwrap());
    gpu.copy(start, start.plus(256), 256).unwrap();
    gpu.read(start.plus(256), &mut [0; 256]).unwrap();
    drop(gpu);
    assert!(lavapipe.take_findings().iter().any(|finding| finding.contains("READ_AFTER_WRITE hazard detected")));
}
