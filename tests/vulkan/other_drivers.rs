//! Tests that need another driver than the usual lavapipe. `scripts/check-vulkan` fetches each and runs them.

use engine::backend::{Backend, Likeness, vulkan};
use engine::tier::Home;
use engine::{Device, Hooks};
use testkit::gpu_engines::trio;
use testkit::host::assert_same;
use testkit::lavapipe::Lavapipe;

use crate::support::{on_cpu, try_on};

/// It compiles for the GPU that `RADV_FORCE_FAMILY` names, without that GPU.
#[test]
#[ignore = "it needs AMD's driver; scripts/check-vulkan runs it"]
fn amds_compiler_spills_nothing_and_uses_the_dot_and_matrix_instructions() {
    let spy = Lavapipe::take();
    spy.change(|settings| {
        settings.inspects_pipelines = true;
        settings.skips_validation = true;
    });
    let mut faults = Vec::new();
    let mut matrix_shaders = 0;
    let mut count = 0;
    vulkan::compile_everything(&mut |name| {
        let Some(compiled) = spy.take_compiled() else { return };
        let statistic = |name: &str| compiled.statistics[name];
        println!("{name:32}{:4} registers{:7} bytes of code", statistic("VGPRs"), statistic("Code size"));
        if statistic("Spilled VGPRs") + statistic("Scratch size") > 0 {
            faults.push(format!("{name} spills"));
        }
        let is_float = ["F16", "F32"].iter().any(|kind| name.ends_with(kind));
        let needed = match name.split(' ').next() {
            Some("product_matrices") => "v_wmma_i32_16x16x16_iu8",
            Some("product_split" | "product_wide") if !is_float => "v_dot4",
            _ => "s_endpgm",
        };
        if !compiled.assembly.contains(needed) {
            faults.push(format!("{name} has no {needed}"));
        }
        matrix_shaders += usize::from(needed.contains("wmma"));
        count += 1;
    })
    .unwrap();
    assert!(faults.is_empty() && count > 100, "{faults:?}");
    assert_eq!(matrix_shaders > 0, std::env::var("RADV_FORCE_FAMILY").unwrap().starts_with("navi3"));
}

#[test]
#[ignore = "it needs an older lavapipe; scripts/check-vulkan runs it"]
fn a_device_that_splits_fma_is_close_to_the_cpu_and_keeps_its_own_bits() {
    let lavapipe = Lavapipe::take();
    // The layers need a newer C++ library than this driver brings into the process.
    lavapipe.change(|settings| settings.skips_validation = true);
    assert_eq!(vulkan::open_first().unwrap().likeness(), Likeness::Close);
    let gpu = try_on(Device::Vulkan, "llama", Hooks::default(), |_| ()).unwrap();
    let cpu = on_cpu("llama", |_| ());
    assert_ne!(gpu.info().arithmetic_id, cpu.info().arithmetic_id);
    let expected = gpu.run_alone(&trio());
    assert_same(&gpu.run_all(&trio()), &expected);
    gpu.clear_cache().unwrap();
    gpu.evict_layers(0..gpu.info().layers, Home::Host).unwrap();
    assert_same(&gpu.run_all(&trio()), &expected);
}
