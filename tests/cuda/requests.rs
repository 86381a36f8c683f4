//! Whole requests through an engine on the stand-in driver.

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::{Constraint, Device, Request, SessionId};
use testkit::host::{Host, assert_same, request, tokens};
use testkit::stand_in::StandIn;

use crate::support::{STEP_BUDGETS, on_cuda, trio};

#[test]
fn prefix_hits_behind_a_window_change_no_reply() {
    let _stand_in = StandIn::take();
    for model in ["mistral", "gemma3"] {
        let host = on_cuda(model, |_| ());
        let first = request(tokens(100, 1), 6);
        let requests = [first.clone(), request([tokens(90, 1), vec![3; 20]].concat(), 6), first];
        let got: Vec<_> = requests.iter().map(|request| host.run(request)).collect();
        assert_eq!([got[1].cached_tokens, got[2].cached_tokens], [90, 99], "{model}");
        assert_same(&got, &host.run_alone(&requests));
    }
}

#[test]
fn a_saved_session_keeps_its_kv_on_cuda_and_is_recomputed_on_the_other_device() {
    let _stand_in = StandIn::take();
    let turn = |host: &Host, session: SessionId, seed| {
        host.run(&Request { session: Some(session), ..request(tokens(70, seed), 4) })
    };
    let create = |device| on_cuda("gemma3", |options| options.device = device);
    for (from, to) in [(Device::Cuda, Device::Cuda), (Device::Cuda, Device::Cpu), (Device::Cpu, Device::Cuda)] {
        let saver = create(from);
        let loader = create(to);
        let session = saver.create_session();
        turn(&saver, session, 1);
        let got = turn(&loader, loader.restore_session(&saver.save_session(session, true).unwrap()).unwrap(), 2);
        assert_eq!(got.cached_tokens, if from == to { 64 } else { 0 });
        let expected = create(to).run(&request(got.prompt_tokens.clone(), 4));
        assert_same(&[got], &[expected]);
    }
}

#[test]
fn constraints_penalties_and_drafts_mix_in_a_batch() {
    let _stand_in = StandIn::take();
    for (model, budget) in [("llama", None), ("mistral", STEP_BUDGETS[1]), ("qwen3.5", None)] {
        testkit::reply_checks::speculation_changes_no_reply(10, budget, |change| on_cuda(model, change));
    }
}

#[test]
fn a_pass_that_waits_for_its_masks_still_replays_a_graph() {
    let stand_in = StandIn::take();
    let host = on_cuda("llama", |_| ());
    let before = stand_in.counters().graph_launches;
    let got =
        host.run(&Request { constraint: Some(Constraint::Regex("[a-z]{200,}".into())), ..request(tokens(4, 1), 12) });
    assert!(got.tokens.len() == 12 && got.text.bytes().all(|byte| byte.is_ascii_lowercase()), "{got:?}");
    assert!(stand_in.counters().graph_launches - before >= 9);
}

#[test]
fn the_hosts_own_context_is_used_and_left_as_it_was() {
    let stand_in = StandIn::take();
    let expected = on_cuda("llama", |_| ()).run_all(&trio());
    let before = stand_in.counters();
    let host = on_cuda("llama", |options| options.cuda_context = stand_in.host_context());
    assert_same(&host.run_all(&trio()), &expected);
    let during = stand_in.counters();
    assert!(during.host_context_calls > before.host_context_calls && during.context_references == 0);
    drop(host);
    assert_eq!((stand_in.counters().live_objects, stand_in.counters().context_depth), (0, 0));
}

#[test]
fn a_cancel_in_the_middle_of_a_streamed_pass_spoils_no_later_one() {
    let stand_in = StandIn::take();
    for host_layers in [HostLayers::Stream, HostLayers::Cpu] {
        let mut host = on_cuda("gemma3", |options| options.host_layers = host_layers);
        let short = [request(tokens(4, 1), 2)];
        let expected = host.run_alone(&short);
        host.evict_layers(0..1, Home::File).unwrap();
        host.evict_layers(1..6, Home::Host).unwrap();
        for steps in (30..130).step_by(9) {
            stand_in.change(|settings| settings.hasty_uploads = steps as u64 % 2);
            host.clear_cache().unwrap();
            host.budget = STEP_BUDGETS[1];
            let id = host.submit(request(tokens(4, 2), 50)).unwrap();
            host.steps(steps);
            host.cancel(id).unwrap();
            host.budget = None;
            assert_same(&host.run_all(&short)[1..], &expected);
        }
    }
}

#[test]
fn a_trace_waits_for_each_op_and_changes_no_reply() {
    let _stand_in = StandIn::take();
    let host = on_cuda("gemma3", |_| ());
    let expected = host.run_alone(&trio()[..1]);
    host.evict_layers(1..4, Home::Host).unwrap();
    host.start_trace().unwrap();
    assert_same(&host.run_alone(&trio()[..1]), &expected);
    assert_eq!(engine::trace_json(&host.stop_trace().unwrap()).matches("\"attend\"").count(), 6 * 8);
}
