//! A driver that is unfit, full or failing gives an error, and never a panic or a leak.

use engine::backend::cuda;
use engine::backend::gpu::Gpu;
use engine::backend::{Address, Backend};
use engine::model::{CacheKind, Heads, KvType};
use engine::weights::WeightType;
use engine::{ErrorKind, Result};
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::{Settings, StandIn};
use testkit::{Feed, Rig, Row};

fn tiny_model() -> RandomModel {
    let heads = Heads { query: 1, kv: 1, size: 32 };
    let layers = vec![Some(CacheKind::Full)];
    let shape = Shape { width: 32, hidden: 32, vocabulary: 32, heads, layers, ..Shape::small(WeightType::Q8_0) };
    RandomModel::new(&shape, 1)
}

#[test]
fn an_unfit_driver_or_card_is_refused_with_the_reason() {
    let refusal = |change: fn(&mut Settings)| {
        let stand_in = StandIn::take();
        stand_in.change(change);
        let error = cuda::open_first().err().expect("a refusal");
        assert_eq!((error.kind, stand_in.counters().context_references), (ErrorKind::Device, 0));
        error.message
    };
    assert!(refusal(|settings| settings.driver_version = 11_080).contains("CUDA 11.8 and 12.0 is needed"));
    assert!(refusal(|settings| settings.is_stub = 1).contains("toolkit's stub"));
    assert!(refusal(|settings| settings.devices = 0).contains("no GPU"));
    assert!(refusal(|settings| settings.compute_capability = 61).contains("capability 6.1 and 7.5"));
}

/// Uses every kind of driver call: a whole pass, a copy, then a larger pass in slices.
fn use_everything(cuda: &mut Gpu, model: &RandomModel) -> Result<Vec<Row>> {
    cuda.available_bytes()?;
    let mut rig = Rig::new(cuda, &model.program, &model.tensors, KvType::F16)?;
    rig.run(&[Feed::new(0, 0, &[1])])?;
    rig.share(0, 1, 1)?;
    rig.pausing = true;
    rig.run(&[Feed::new(1, 1, &[2, 3, 4]).with_outputs(1)])
}

#[test]
fn a_failure_at_any_driver_call_leaves_no_wrong_result_and_no_leak() {
    let stand_in = StandIn::take();
    let model = tiny_model();
    let before = stand_in.counters();
    let mut cuda = cuda::open_first().unwrap();
    let expected = use_everything(&mut cuda, &model).unwrap();
    let working_calls = stand_in.counters().calls - before.calls;
    drop(cuda);
    let all_calls = stand_in.counters().calls - before.calls;

    let mut messages = Vec::new();
    for failing in 1..=all_calls {
        let leaked_before = stand_in.counters().leaked_objects;
        stand_in.fail_call(failing);
        match cuda::open_first().and_then(|mut cuda| use_everything(&mut cuda, &model)) {
            Ok(rows) => assert_eq!(rows, expected, "call {failing}"),
            Err(error) => {
                assert_eq!(error.kind, ErrorKind::Device, "call {failing}: {error}");
                messages.push(error.message);
            }
        }
        let after = stand_in.counters();
        assert_eq!((after.context_references, after.context_depth, after.capture_mode), (0, 0, 0), "call {failing}");
        // Drop's first call makes the context current. Without that, releasing the context is all it can do.
        assert!(after.leaked_objects == leaked_before || failing == working_calls + 1, "call {failing} leaks");
    }
    for cause in ["loading the kernels", "cuMemAlloc_v2", "cuLaunchKernel", "cuEventSynchronize", "cuEventQuery"] {
        assert!(messages.iter().any(|message| message.contains(cause)), "no error names {cause}");
    }
}

#[test]
fn any_refusal_to_pin_memory_falls_back_to_pageable_memory() {
    let stand_in = StandIn::take();
    let model = tiny_model();
    let expected = use_everything(&mut cuda::open_first().unwrap(), &model).unwrap();
    // Out of memory, an invalid value, the operating system's refusal, and no support.
    for code in [2, 1, 304, 801] {
        stand_in.change(|settings| {
            settings.pinned_bytes = 0;
            settings.pinning_error = code;
        });
        assert_eq!(use_everything(&mut cuda::open_first().unwrap(), &model).unwrap(), expected, "error {code}");
    }
}

#[test]
fn a_host_that_captures_a_graph_neither_stops_us_nor_loses_its_capture() {
    let stand_in = StandIn::take();
    let model = tiny_model();
    let expected = use_everything(&mut cuda::open_first().unwrap(), &model).unwrap();
    stand_in.change(|settings| settings.host_is_capturing = 1);
    assert_eq!(use_everything(&mut cuda::open_first().unwrap(), &model).unwrap(), expected);
    let after = stand_in.counters();
    assert_eq!((after.spoiled_captures, after.capture_mode), (0, 0));
}

#[test]
fn full_memory_is_reported_and_can_be_recovered_from() {
    let stand_in = StandIn::take();
    let model = tiny_model();
    let mut cuda = cuda::open_first().unwrap();
    let mut rig = Rig::new(&mut cuda, &model.program, &model.tensors, KvType::F16).unwrap();
    let short = [Feed::new(0, 0, &[1])];
    let long = [Feed::new(0, 0, &[1; 20])];
    let expected = rig.run(&short).unwrap();

    let used = stand_in.counters().vram_used_bytes;
    stand_in.change(|settings| settings.vram_bytes = used + 1000);
    assert_eq!(rig.backend.available_bytes(), Ok(1000));
    assert_eq!(rig.backend.allocate(1001).unwrap_err().kind, ErrorKind::OutOfMemory);
    assert_eq!(rig.run(&long).unwrap_err().kind, ErrorKind::OutOfMemory);
    assert_eq!(rig.run(&short).unwrap(), expected);

    stand_in.change(|settings| settings.vram_bytes = 1 << 30);
    assert_eq!(rig.run(&long).unwrap()[..1], expected);
}

#[test]
fn bad_tokens_and_addresses_never_reach_the_device() {
    let _stand_in = StandIn::take();
    let model = tiny_model();
    let mut cuda = cuda::open_first().unwrap();
    let start = Address::start_of(cuda.allocate(256).unwrap());
    assert!(cuda.read(start.plus(1), &mut [0; 256]).unwrap_err().message.contains("do not fit"));
    cuda.free(start.buffer);
    assert!(cuda.read(start, &mut [0]).unwrap_err().message.contains("not allocated"));

    let mut rig = Rig::new(&mut cuda, &model.program, &model.tensors, KvType::F16).unwrap();
    assert_eq!(rig.run(&[Feed::new(0, 0, &[32])]).unwrap_err().kind, ErrorKind::InvalidArgument);
    assert!(rig.run(&[Feed::new(0, 0, &[31])]).is_ok());
}
