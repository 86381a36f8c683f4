//! A mixture of experts whose file mixes MXFP4 and the codebook types, at every tier.

use std::path::Path;

use engine::backend::gpu::HostLayers;
use engine::backend::self_test::random_matrix;
use engine::model::{Matrix, TensorId};
use engine::weights::WeightType;
use engine::{Budget, Device};
use tempfile::TempDir;
use testkit::host::{assert_same, ram, request, tokens};
use testkit::stand_in::StandIn;
use testkit::tiny_gguf::{Gguf, GgufTensor};

use crate::support::{on_cuda, vram};

/// Each with GGUF's number for it.
const TYPES: [(WeightType, u32); 8] = [
    (WeightType::Iq3S, 21),
    (WeightType::Iq3Xxs, 18),
    (WeightType::Iq2S, 22),
    (WeightType::Iq2Xs, 17),
    (WeightType::Iq2Xxs, 16),
    (WeightType::Iq1S, 19),
    (WeightType::Iq1M, 29),
    (WeightType::Mxfp4, 39),
];
/// These types need rows of whole groups.
const WIDTH: usize = 256;

/// Widens a tiny model, and gives its matrices the types in turn.
fn write_model(path: &Path) {
    let mut gguf = Gguf::new("qwen3-moe", WeightType::F32);
    for key in ["embedding_length", "expert_feed_forward_length"] {
        gguf.set(&format!("qwen3moe.{key}"), WIDTH);
    }
    gguf.set("qwen3moe.attention.head_count", 8);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut types = TYPES.into_iter().cycle();
    for GgufTensor { name, mut shape, .. } in std::mem::take(&mut gguf.tensors) {
        let last = shape.len() - 1;
        if !name.contains("q_norm") && !name.contains("k_norm") {
            shape[last] = WIDTH;
        }
        if last == 0 {
            gguf.add_tensor(&name, &shape, WeightType::F32, &vec![1.0; shape[0]]);
            continue;
        }
        if ["attn_q.", "attn_output.", "_exps."].iter().any(|part| name.contains(part)) {
            shape[last - 1] = WIDTH;
        }
        let (kind, number) = types.next().unwrap();
        let matrix = Matrix { id: TensorId(0), kind, rows: shape[..last].iter().product(), columns: WIDTH };
        let bytes = random_matrix(matrix, &mut rng).bytes.read_all().unwrap();
        gguf.tensors.push(GgufTensor { name, shape, kind: number, bytes });
    }
    gguf.write(path);
}

#[test]
fn codebook_types_and_mxfp4_give_the_same_replies_from_every_tier() {
    let _stand_in = StandIn::take();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("mixed.gguf");
    write_model(&path);
    let create = |device, budget, host_layers| {
        on_cuda("qwen3-moe", |options| {
            options.model = (&path).into();
            options.quantize = None;
            options.context_tokens = Some(64);
            options.device = device;
            options.budget = budget;
            options.host_layers = host_layers;
        })
    };
    let requests = [request(tokens(9, 1), 4), request(tokens(3, 2), 3)];
    for device in [Device::Cpu, Device::Cuda] {
        let whole = create(device, Budget::default(), HostLayers::Stream);
        let expected = whole.run_all(&requests);
        let least = whole.stats().minimum_budget_bytes;
        drop(whole);
        let cases = match device {
            Device::Cpu => vec![(ram(least), HostLayers::Stream)],
            _ => vec![
                (vram(least), HostLayers::Stream),
                (vram(least), HostLayers::Cpu),
                (Budget { ram_bytes: Some(0), ..vram(least) }, HostLayers::Stream),
            ],
        };
        for (budget, host_layers) in cases {
            let host = create(device, budget, host_layers);
            assert_same(&host.run_all(&requests), &expected);
            assert!(host.stats().layer_misses > 0, "{device:?}: {:?}", host.stats());
        }
    }
}
