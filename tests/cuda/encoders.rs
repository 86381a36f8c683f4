//! Encoders and rerankers through the stand-in driver.

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::{Device, Options, WeightType};
use testkit::stand_in::StandIn;
use testkit::tiny_encoder::{NAMES, get, results};

use crate::support::{STEP_BUDGETS, finish_within_budget, vram};

#[test]
fn tiny_encoders_match_transformers() {
    let _stand_in = StandIn::take();
    for model in NAMES.map(get) {
        // CUDA rounds the inputs of 16-bit weights to 16 bits.
        let tolerance = if model.dtype == "F32" { 2e-4 } else { 0.03 };
        model.assert_matches_transformers(&model.host(|options| options.device = Device::Cuda), tolerance);
    }
}

#[test]
fn quantized_encoders_give_the_cpus_bits_however_they_run() {
    let stand_in = StandIn::take();
    for (model, host_layers) in [(get("bert"), HostLayers::Cpu), (get("xlm-roberta-reranker"), HostLayers::Stream)] {
        let quantized = |options: &mut Options| options.quantize = Some(WeightType::Q8_0);
        let requests = &model.requests()[..model.requests().len().min(5)];
        let expected = results(&model.host(quantized).run_alone(requests));
        let mut host = model.host(|options| {
            quantized(options);
            options.device = Device::Cuda;
            options.host_layers = host_layers;
        });
        let reserved = host.stats().scratch_bytes;
        assert_eq!(results(&host.run_alone(requests)), expected);
        host.evict_layers(0..2, Home::Host).unwrap();
        assert_eq!(results(&host.run_alone(&requests[..1])), expected[..expected.len() / requests.len()]);
        host.set_budget(vram(host.stats().minimum_budget_bytes)).unwrap();
        host.budget = STEP_BUDGETS[1];
        host.submit_all(requests);
        assert_eq!(results(&finish_within_budget(&host, &stand_in)), expected);
        assert_eq!(host.stats().scratch_bytes, reserved);
    }
}
