//! A card that computes wrongly is found out at load, and a sound one is accepted.

use std::sync::{Arc, Mutex};

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::cuda;
use engine::backend::gpu::HostLayers;
use engine::backend::self_test::{self, Workload};
use engine::backend::{Backend, Tuning};
use engine::model::{CacheKind, Heads, KvType, Program};
use engine::pool::SharedPool;
use engine::tier::Home;
use engine::weights::WeightType;
use engine::{Device, ErrorKind, LogLevel, Options, Pooling, Result};
use testkit::host::{Host, assert_same, embed, request, tokens};
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::StandIn;
use testkit::tiny;

use crate::support::{on_cuda, small, trio, vram};

/// In a float, these change a value by one unit in the last place, and by a quarter or more.
const LOWEST_BIT: u32 = 1;
const HIGH_BIT: u32 = 1 << 22;

/// Staged loads, sliced columns and early starts together.
const EVERY_VARIANT: Tuning = Tuning(11);

fn check(program: &Program, kv_type: KvType, rows: usize) -> Result<()> {
    check_tuned(program, kv_type, rows, Tuning::default())
}

fn check_tuned(program: &Program, kv_type: KvType, rows: usize, tuning: Tuning) -> Result<()> {
    let mut card = Box::new(cuda::open_first()?);
    card.set_tuning(tuning);
    assert_eq!(card.tuning(), tuning);
    let pool = SharedPool::new(1)?;
    let mut cpu = Cpu::with_pool(InstructionSet::available()[0], pool.clone());
    self_test::check(card, &mut cpu, &pool, Workload { program, kv_type, rows })
}

fn program_of(name: &str, quantize: Option<WeightType>) -> Program {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(name, folder.path());
    engine::model::load(folder.path(), quantize).unwrap().program
}

#[test]
fn a_planted_fault_makes_auto_take_the_cpu_and_a_demand_for_cuda_fail() {
    let stand_in = StandIn::take();
    let on = |device| {
        move |options: &mut Options| {
            small(options);
            options.device = device;
        }
    };
    let expected = Host::new("llama", on(Device::Cpu)).run_all(&trio());
    assert_eq!(Host::new("llama", on(Device::Auto)).info().device, Device::Cuda);

    let faults = [
        ("product_*Q8_0", LOWEST_BIT, "products of Q8_0 weights"),
        ("attend_*", HIGH_BIT, "attention"),
        ("sample*", LOWEST_BIT, "picking tokens"),
    ];
    for (kernels, bits, culprit) in faults {
        stand_in.plant_fault(kernels, bits);
        let warnings = Arc::new(Mutex::new(String::new()));
        let host = Host::new("llama", |options| {
            on(Device::Auto)(options);
            let warnings = warnings.clone();
            options.log = Some(Arc::new(move |level, message| {
                if level == LogLevel::Warning {
                    warnings.lock().unwrap().push_str(message);
                }
            }));
        });
        let error = Host::try_new("llama", on(Device::Cuda)).err().expect("a faulty card is refused");
        assert_eq!((host.info().device, error.kind), (Device::Cpu, ErrorKind::Device), "{kernels}");
        for message in [&host.info().device_reason, &*warnings.lock().unwrap(), &error.message] {
            assert!(message.contains("self-test") && message.contains(culprit), "{kernels}: {message}");
        }
        assert_same(&host.run_all(&trio()), &expected);
        assert_eq!(stand_in.counters().context_references, 0, "the card is let go");
    }
}

#[test]
fn a_fault_in_a_type_that_only_the_draft_model_has_is_found() {
    let stand_in = StandIn::take();
    let draft = tempfile::tempdir().unwrap();
    tiny::write("llama-biased", draft.path());
    stand_in.plant_fault("product_*_F16", HIGH_BIT);
    let create = |draft_model| {
        Host::try_new("llama", |options| {
            options.device = Device::Cuda;
            options.draft_model = draft_model;
        })
    };
    assert!(create(None).is_ok());
    let error = create(Some(draft.path().into())).err().expect("a faulty card is refused");
    assert!(error.message.contains("the draft model") && error.message.contains("of F16"), "{error}");
}

#[test]
fn a_fault_in_any_kernel_that_it_runs_is_found() {
    let stand_in = StandIn::take();
    let mut tried = std::collections::BTreeSet::new();
    for name in ["gemma4", "qwen3.5", "qwen3-moe", "gpt-oss", "lfm2"] {
        let kv_type = if name == "qwen3.5" { KvType::Q8 } else { KvType::F16 };
        let program = program_of(name, Some(WeightType::Q8_0));
        stand_in.plant_fault("", 0);
        stand_in.take_kernels_run();
        check(&program, kv_type, 24).unwrap();
        for kernel in stand_in.take_kernels_run().into_iter().filter(|kernel| tried.insert(kernel.clone())) {
            // The kernels that write indices must keep them in range, or the stand-in ends the process.
            let bits = match kernel.as_str() {
                "place_routes" => continue,
                name if name == "route" || name.starts_with("sample") => LOWEST_BIT,
                _ => HIGH_BIT,
            };
            stand_in.plant_fault(&kernel, bits);
            assert_eq!(check(&program, kv_type, 24).map_err(|error| error.kind), Err(ErrorKind::Device), "{kernel}");
        }
    }
    assert!(tried.len() > 20, "{tried:?}");
}

#[test]
fn it_runs_every_kernel_that_requests_go_on_to_use() {
    let stand_in = StandIn::take();
    let models = [
        ("gemma4", Some(WeightType::Q4_0), KvType::Q8),
        ("gemma3", None, KvType::F16),
        ("qwen3.5", Some(WeightType::Q8_0), KvType::F16),
        ("qwen3-moe-mixed", Some(WeightType::Q8_0), KvType::F16),
        ("qwen3.5-moe", Some(WeightType::Q8_0), KvType::F16),
        ("gemma4-moe", Some(WeightType::Q8_0), KvType::F16),
        ("gpt-oss", Some(WeightType::Q8_0), KvType::F16),
        ("lfm2-moe", Some(WeightType::Q8_0), KvType::F16),
    ];
    for (name, quantize, kv_type) in models {
        stand_in.take_kernels_run();
        let graphs_before = stand_in.counters().graph_launches;
        let host = on_cuda(name, |options| {
            options.quantize = quantize;
            options.kv_type = kv_type;
            options.chunk_tokens = Some(80);
            options.host_layers = HostLayers::Measured;
        });
        let proven = stand_in.take_kernels_run();
        assert!(stand_in.counters().graph_launches > graphs_before, "{name}: no graph was tried");
        host.run_all(&[request(tokens(260, 1), 3), request(tokens(3, 2), 6), embed(tokens(5, 3), Pooling::Mean, true)]);
        host.evict_layers(0..2, Home::Host).unwrap();
        host.run(&request(tokens(12, 4), 4));
        let unproven: Vec<_> = stand_in.take_kernels_run().difference(&proven).cloned().collect();
        assert!(unproven.is_empty(), "{name} uses {unproven:?}");
    }
}

#[test]
fn a_sound_card_passes_with_every_weight_type() {
    let stand_in = StandIn::take();
    let heads = Heads { query: 4, kv: 1, size: 64 };
    let layers = vec![Some(CacheKind::Full); 2];
    let shape = Shape {
        width: 256,
        hidden: 256,
        heads,
        layers,
        kinds: WeightType::ALL.into(),
        ..Shape::small(WeightType::F32)
    };
    let program = RandomModel::new(&shape, 1).program;
    for (compute_capability, kv_type) in [(75, KvType::Q8), (86, KvType::F16)] {
        stand_in.change(|settings| settings.compute_capability = compute_capability);
        check(&program, kv_type, 16).unwrap();
    }
}

#[test]
fn a_faulty_variant_is_found_if_it_is_chosen_and_does_no_harm_if_not() {
    let stand_in = StandIn::take();
    let shape = Shape { width: 256, hidden: 256, layers: vec![None], ..Shape::small(WeightType::Q8_0) };
    let program = RandomModel::new(&shape, 1).program;
    check_tuned(&program, KvType::F16, 16, EVERY_VARIANT).unwrap();
    stand_in.plant_fault("product_staged", HIGH_BIT);
    assert_eq!(check_tuned(&program, KvType::F16, 16, EVERY_VARIANT).unwrap_err().kind, ErrorKind::Device);
    check(&program, KvType::F16, 16).unwrap();
}

#[test]
fn early_starts_are_tried_and_a_driver_that_refuses_them_still_passes() {
    let stand_in = StandIn::take();
    let program = program_of("llama", Some(WeightType::Q8_0));
    let [refusing, taking] = [0, 1].map(|takes_early_starts| {
        stand_in.change(|settings| settings.compute_capability = 90);
        stand_in.change(|settings| settings.takes_early_starts = takes_early_starts);
        let before = stand_in.counters().graphs_built;
        check_tuned(&program, KvType::F16, 16, EVERY_VARIANT).unwrap();
        stand_in.counters().graphs_built - before
    });
    assert!(refusing < taking, "{refusing} and {taking} graphs");
}

#[test]
fn a_driver_call_that_fails_during_it_is_an_error_and_leaks_nothing() {
    let stand_in = StandIn::take();
    let program = program_of("llama", Some(WeightType::Q8_0));
    let before = stand_in.counters();
    check(&program, KvType::F16, 16).unwrap();
    let calls = stand_in.counters().calls - before.calls;
    let mut failures = 0;
    // It repeats a few kinds of call a thousand times, so a sample will do. The last calls close the back end.
    let sample: Vec<u64> = (1..calls - 200).step_by(31).collect();
    for &failing in &sample {
        stand_in.fail_call(failing);
        if let Err(error) = check(&program, KvType::F16, 16) {
            assert_eq!(error.kind, ErrorKind::Device, "call {failing}: {error}");
            failures += 1;
        }
        let after = stand_in.counters();
        assert_eq!((after.context_references, after.leaked_objects), (0, before.leaked_objects), "call {failing}");
    }
    assert!(failures > sample.len() / 3, "{failures} of {}", sample.len());
}

#[test]
fn it_keeps_to_the_smallest_budget_and_leaves_nothing_behind() {
    let stand_in = StandIn::take();
    for name in tiny::NAMES {
        let folder = tempfile::tempdir().unwrap();
        tiny::write(name, folder.path());
        let mut options = Options::new(folder.path());
        small(&mut options);
        options.slots = 1;
        options.chunk_tokens = Some(1);
        let minimum = engine::plan(&options).unwrap().minimum_bytes;
        options.budget = vram(minimum);
        stand_in.change(|_| ());
        let stats = engine::Engine::create(&options, &mut |_| true).map(|engine| {
            assert_eq!(stand_in.counters().vram_used_bytes, engine.stats().vram_bytes, "{name}");
            engine.stats()
        });
        let peak = stand_in.counters().vram_peak_bytes;
        assert!(peak <= minimum, "{name} took {peak} bytes of {minimum}");
        assert_eq!(stats.map(|stats| stats.bytes_streamed + stats.cpu_products), Ok(0), "{name}");
    }
}
