//! Listing devices, asking for one, and what `auto` takes.

use ash::vk;
use engine::backend::{Backend, Tuning, vulkan};
use engine::pool::SharedPool;
use engine::weights::WeightType;
use engine::{Device, ErrorKind, GpuKind, Hooks, Info, ListedGpu, Options, Source};
use testkit::host::{assert_same, request, tokens};
use testkit::lavapipe::Lavapipe;
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::StandIn;
use testkit::tiny_gguf::Gguf;

use crate::support::{on_cpu, try_on, untested};

/// The stand-in keeps any real CUDA driver out of the choice.
fn without_cuda() -> (Lavapipe, StandIn) {
    let lavapipe = Lavapipe::take();
    let stand_in = StandIn::take();
    stand_in.change(|settings| settings.devices = 0);
    (lavapipe, stand_in)
}

fn as_a_card(lavapipe: &Lavapipe) {
    lavapipe.change(|settings| settings.device_type = Some(vk::PhysicalDeviceType::DISCRETE_GPU));
}

fn auto(hooks: Hooks, change: impl FnOnce(&mut Options)) -> Info {
    try_on(Device::Auto, "llama", hooks, change).unwrap().info().clone()
}

#[track_caller]
fn assert_took_the_cpu(info: Info, words: &str) {
    assert!(info.device == Device::Cpu && info.device_reason.contains(words), "{info:?}");
}

#[test]
fn gpus_are_listed_and_can_be_chosen_by_their_index() {
    let lavapipe = Lavapipe::take();
    let _stand_in = StandIn::take();
    let listed: Vec<ListedGpu> = engine::gpus().collect();
    let summary: Vec<_> = listed.iter().map(|gpu| (gpu.device, gpu.index, gpu.info.kind)).collect();
    assert_eq!(summary, [(Device::Cuda, 0, GpuKind::Discrete), (Device::Vulkan, 0, GpuKind::Software)]);
    for ListedGpu { device, index, info } in listed {
        assert!(info.memory_bytes > 0 && info.unusable_reason.is_none());
        let choose = |index| try_on(device, "llama", untested(), |options| options.device_index = Some(index));
        assert_eq!(choose(index).unwrap().info().device_name, info.name);
        let error = choose(1).err().unwrap();
        assert!(error.kind == ErrorKind::Device && error.message.contains("device 1"), "{error}");
    }
    let error = try_on(Device::Auto, "llama", untested(), |options| options.device_index = Some(0)).err().unwrap();
    assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains("device_index"), "{error}");
    assert_eq!(lavapipe.counters().live_objects, 0);
}

#[test]
fn a_driver_that_is_too_old_is_listed_and_refused_with_the_reason() {
    let (lavapipe, _stand_in) = without_cuda();
    as_a_card(&lavapipe);
    lavapipe.change(|settings| settings.api_version = Some(vk::API_VERSION_1_2));
    let words = "has Vulkan 1.2 and 1.3 is needed";
    assert!(engine::gpus().next().unwrap().info.unusable_reason.unwrap().contains(words));
    assert!(try_on(Device::Vulkan, "llama", untested(), |_| ()).err().unwrap().message.contains(words));
    assert_took_the_cpu(auto(untested(), |_| ()), words);
}

#[test]
fn auto_prefers_cuda_and_then_a_real_gpu_that_is_faster_than_the_cpu() {
    let (lavapipe, stand_in) = without_cuda();
    let at_speed = |ratio| Hooks { speed_ratio: Some(ratio), ..untested() };
    assert_took_the_cpu(auto(at_speed(3.0), |_| ()), "is no real GPU");
    as_a_card(&lavapipe);
    assert_took_the_cpu(auto(at_speed(0.8), |_| ()), "had 80% of the CPU's speed");
    assert_took_the_cpu(auto(untested(), |_| ()), "too small to time");

    let host = try_on(Device::Auto, "llama", Hooks { skips_self_test: false, ..at_speed(3.0) }, |_| ()).unwrap();
    let Info { device, device_reason, .. } = host.info();
    assert!(*device == Device::Vulkan && device_reason.contains("faster") && device_reason.contains("CUDA cannot"));
    let reply = [request(tokens(5, 1), 4)];
    assert_same(&host.run_all(&reply), &on_cpu("llama", |_| ()).run_all(&reply));
    drop(host);

    stand_in.change(|settings| settings.devices = 1);
    assert_eq!(auto(at_speed(3.0), |_| ()).device, Device::Cuda);
    assert_eq!(lavapipe.counters().live_objects, 0);
}

#[test]
fn auto_takes_the_device_that_has_room_for_the_model() {
    let (lavapipe, _stand_in) = without_cuda();
    as_a_card(&lavapipe);
    assert_eq!(auto(untested(), |options| options.budget.ram_bytes = Some(0)).device, Device::Vulkan);

    lavapipe.change(|settings| settings.device_type = Some(vk::PhysicalDeviceType::INTEGRATED_GPU));
    let load = || {
        let hooks = Hooks { speed_ratio: Some(3.0), ..untested() };
        let change = |options: &mut Options| {
            options.model = model_worth_timing();
            options.quantize = None;
        };
        try_on(Device::Auto, "llama", hooks, change).unwrap()
    };
    lavapipe.change(|settings| settings.skips_validation = true);
    let stats = load().stats();
    lavapipe.change(|settings| settings.vram_bytes = Some(Lavapipe::OWN_BYTES + stats.minimum_budget_bytes));
    assert_took_the_cpu(load().info().clone(), "has no room for the whole model");
}

/// A host's thread may have a small stack.
#[test]
fn drivers_are_loaded_and_compile_on_our_own_threads() {
    let lavapipe = Lavapipe::take();
    assert!(!vulkan::list().unwrap().is_empty());
    try_on(Device::Vulkan, "llama", untested(), |_| ()).unwrap().run_all(&[request(tokens(2, 1), 2)]);
    let counters = lavapipe.counters();
    assert!(counters.called_by_the_host.contains("vkQueueSubmit2"));
    for function in ["vkCreateInstance", "vkCreateDevice", "vkCreateShaderModule", "vkCreateComputePipelines"] {
        assert!(counters.calls_of(function) > 0 && !counters.called_by_the_host.contains(function), "{function}");
    }
}

/// A tiny model with feed-forward blocks of over 1 MB.
fn model_worth_timing() -> Source {
    const HIDDEN: usize = 2048;
    let mut gguf = Gguf::new("llama", WeightType::F32);
    gguf.set("llama.feed_forward_length", HIDDEN);
    for mut tensor in std::mem::take(&mut gguf.tensors) {
        let Some(axis) = ["ffn_gate", "ffn_down", "ffn_up"].iter().position(|part| tensor.name.contains(part)) else {
            gguf.tensors.push(tensor);
            continue;
        };
        tensor.shape[axis % 2] = HIDDEN;
        gguf.add_tensor(&tensor.name, &tensor.shape, WeightType::F32, &vec![0.01; tensor.shape.iter().product()]);
    }
    Source::memory(gguf.to_bytes())
}

/// Lavapipe is many times slower than the CPU back end, on the same processor.
#[test]
fn the_trial_finds_a_slow_gpu_out() {
    let (lavapipe, _stand_in) = without_cuda();
    as_a_card(&lavapipe);
    lavapipe.change(|settings| settings.skips_validation = true);
    let info = auto(untested(), |options| {
        options.model = model_worth_timing();
        options.quantize = None;
    });
    assert_took_the_cpu(info, "of the CPU's speed in a trial");
}

#[test]
fn a_gpu_that_computes_wrongly_is_refused() {
    let (lavapipe, _stand_in) = without_cuda();
    as_a_card(&lavapipe);
    lavapipe.change(|settings| settings.drops_last_blocks = true);
    let hooks = || Hooks { speed_ratio: Some(3.0), ..Hooks::default() };
    assert_took_the_cpu(auto(hooks(), |_| ()), "the self-test of");
    let error = try_on(Device::Vulkan, "llama", hooks(), |_| ()).err().unwrap();
    assert!(error.kind == ErrorKind::Device && error.message.contains("the CPU gives"), "{error}");
}

#[test]
fn a_card_races_its_cooperative_matrices_and_keeps_nothing_of_the_trial() {
    let lavapipe = Lavapipe::take();
    as_a_card(&lavapipe);
    let shape =
        Shape { width: 256, hidden: 1312, vocabulary: 32, layers: vec![None], ..Shape::small(WeightType::Q8_0) };
    let mut gpu = vulkan::open_first().unwrap();
    // No trial may take a variant that gives other bits, however fast it is.
    lavapipe.change(|settings| settings.skips_matrices = true);
    gpu.tune(&RandomModel::new(&shape, 1).program, &SharedPool::new(1).unwrap(), 64 << 20).unwrap();
    let counters = lavapipe.counters();
    assert!(counters.vram_peak_bytes > 2 << 20 && counters.vram_bytes == Lavapipe::OWN_BYTES, "{counters:?}");
    assert_eq!(gpu.tuning(), Tuning::default());
}
