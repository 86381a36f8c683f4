//! Whole tiny models against transformers: 330 tokens, so past every window, ten pages and a segment.

use engine::backend::Backend;
use engine::backend::cpu::{Cpu, InstructionSet};
use engine::model::{self, Activation, CacheKind, KvType, Model, Op};
use engine::weights::{Tensor, WeightType};
use testkit::tiny::{self, Tiny};
use testkit::tiny_gguf::{self, Gguf};
use testkit::{Reference, Rig, Row};

use crate::support::{Folder, assert_refused, load_file};

/// Keys and values are rounded to f16, and the expected values to four places.
const F32_TOLERANCE: f32 = 0.01;

fn tolerance(kind: WeightType) -> f32 {
    match kind {
        WeightType::F32 | WeightType::F16 => F32_TOLERANCE,
        // The inputs of every product are rounded to 8 significant bits.
        WeightType::Bf16 => 0.1,
        _ => 0.25,
    }
}

fn run(backend: &mut dyn Backend, model: &Model, tokens: &[u32]) -> Vec<Row> {
    let mut program = model.program.clone();
    program.fit_context(tokens.len());
    Rig::new(backend, &program, &model.tensors, KvType::F16).unwrap().run_sequence(0, tokens, 100).unwrap()
}

/// The largest difference from transformers, in a logit or a log probability.
fn error(rows: &[Row], expected: &Tiny) -> f32 {
    let logprobs = rows
        .iter()
        .zip(&expected.tokens[1..])
        .map(|(row, &next)| row.logits[next as usize] - row.logits.iter().map(|logit| logit.exp()).sum::<f32>().ln());
    let mut errors: Vec<f32> = logprobs.zip(&expected.logprobs).map(|(got, wanted)| got - wanted).collect();
    for (position, logits) in expected.logits.iter().filter(|(position, _)| *position < rows.len()) {
        errors.extend(rows[*position].logits.iter().zip(logits).map(|(got, wanted)| got - wanted));
    }
    errors.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
pub fn assert_matches(backend: &mut dyn Backend, model: &Model, name: &str) {
    let expected = tiny::get(name);
    let kind = model.info.weight_type;
    let error = error(&run(backend, model, &expected.tokens), expected);
    assert!(error < tolerance(kind), "{name} in {kind:?} is off by {error}");
}

fn load_as_f32(name: &str) -> Model {
    Folder::of(&Tiny { dtype: "F32".into(), ..tiny::get(name).clone() }).load().unwrap()
}

#[test]
fn folders_match_transformers_on_the_reference() {
    for name in tiny::NAMES {
        assert_matches(&mut Reference::default(), &load_as_f32(name), name);
    }
}

#[test]
fn folders_match_transformers_on_the_cpu_in_their_own_type() {
    for name in tiny::NAMES {
        let model = Folder::new(name).load().unwrap();
        assert_eq!(model.info.weight_type.name(), tiny::get(name).dtype);
        assert_matches(&mut cpu(), &model, name);
    }
}

#[test]
fn granite_in_bf16_is_as_close_to_transformers_as_in_f32() {
    let expected = tiny::get("granite3");
    let model = Folder::new("granite3").load().unwrap();
    let error = error(&run(&mut cpu(), &model, &expected.tokens), expected);
    assert!(error < F32_TOLERANCE, "{error}");
}

#[test]
fn a_bf16_weight_that_granite_cannot_hold_as_f16_is_refused() {
    let mut huge = tiny::get("granite3").clone();
    huge.tensors.iter_mut().find(|tensor| tensor.name.contains("o_proj")).unwrap().center = 70_000.0;
    let folder = Folder::of(&huge);
    let created = engine::Engine::create(&engine::Options::new(folder.0.path()), &mut |_| true);
    assert_refused(created, engine::ErrorKind::BadFile, "F16's range");
}

#[test]
fn experts_in_mxfp4_safetensors_match_transformers() {
    let name = "gpt-oss-mxfp4";
    let folder = Folder::new("gpt-oss-mxfp4");
    let error_of = |model: Model| error(&run(&mut cpu(), &model, &tiny::get(name).tokens), tiny::get(name));
    let model = folder.load().unwrap();
    assert_eq!(model.info.weight_type, WeightType::Mxfp4);
    // Only the experts' inputs are rounded to 8 bits.
    let error = error_of(model);
    assert!(error < 0.05, "{error}");
    let error = error_of(folder.set("config.json", "swiglu_limit", 1.0).load().unwrap());
    assert!(error > 0.2, "the limit moves the results by only {error}");
}

#[test]
fn gguf_files_match_transformers() {
    let in_f32 = tiny_gguf::NAMES.map(|name| (name, WeightType::F32));
    let in_others = [WeightType::F16, WeightType::Bf16, WeightType::Q8_0].map(|kind| ("llama", kind));
    for (name, kind) in in_f32.into_iter().chain(in_others) {
        let model = load_file(&Gguf::new(name, kind).to_bytes()).unwrap();
        assert_eq!(model.info.weight_type, kind);
        assert_matches(&mut cpu(), &model, name);
    }
}

#[test]
fn quantizing_on_load_equals_a_file_quantized_beforehand() {
    let folder = Folder::new("llama-biased");
    let tokens = &tiny::get("llama-biased").tokens[..1];
    for kind in [WeightType::Q8_0, WeightType::Q4_0] {
        let mut gguf = Gguf::new("llama-biased", kind);
        for (tensor, eight_bit) in gguf.tensors.iter_mut().zip(Gguf::new("llama-biased", WeightType::Q8_0).tensors) {
            if ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str()) {
                *tensor = eight_bit;
            }
        }
        let models = [model::load(folder.0.path(), Some(kind)), load_file(&gguf.to_bytes())];
        let [on_load, beforehand] = models.map(|model| run(&mut cpu(), &model.unwrap(), tokens));
        assert_eq!(on_load, beforehand);
    }
}

/// Shows that the comparisons above can fail.
#[test]
fn a_fault_in_any_one_part_exceeds_the_tolerance() {
    for name in
        ["llama-biased", "gemma3-multimodal", "gemma4", "qwen3.5", "qwen3-moe", "gemma4-moe", "gpt-oss", "lfm2-moe"]
    {
        let folder = Folder::new(name);
        let expected = tiny::get(name);
        let assert_caught = |part: &str, fault: &dyn Fn(&mut Model)| {
            let mut model = folder.load().unwrap();
            fault(&mut model);
            let error = error(&run(&mut cpu(), &model, &expected.tokens[..64]), expected);
            assert!(error > 1.5 * F32_TOLERANCE, "{name}: a fault in {part} moves the results by only {error}");
        };
        let model = folder.load().unwrap();
        for (index, tensor) in model.tensors.iter().enumerate() {
            // Gemma 4's norm on values has no weights to lose.
            if let Tensor::Vector(values) = tensor
                && values.iter().any(|&value| value != 1.0)
            {
                let neutral = vec![values[0].round(); values.len()];
                assert_caught(&format!("tensor {index}"), &|model| {
                    model.tensors[index] = Tensor::Vector(neutral.clone())
                });
            }
        }
        for (layer, cache) in model.program.layers.iter().enumerate() {
            if let CacheKind::Window { tokens } = cache.kind {
                assert_caught("a window", &|model| {
                    model.program.layers[layer].kind = CacheKind::Window { tokens: tokens + 1 }
                });
            }
        }
        for rope in 0..model.program.ropes.len() {
            assert_caught("a rotation", &|model| model.program.ropes[rope].frequencies[5] *= 2.0);
        }
        for (index, op) in model.program.ops.iter().enumerate() {
            let mut faulty = op.clone();
            match &mut faulty {
                Op::Embed { scale, .. } => *scale *= 1.1,
                Op::Qkv(qkv) => qkv.query_scale *= 1.1,
                Op::GateUp { activation: activation @ Activation::Silu, .. } => *activation = Activation::GeluTanh,
                Op::GateUp { activation, .. } => *activation = Activation::Silu,
                Op::Attend { is_gated: is_gated @ true, .. } => *is_gated = false,
                Op::DeltaNet(op) => op.shape.is_tiled ^= true,
                // The norm on the sum of Gemma 4's experts undoes any common factor.
                Op::Route(routing) if name != "gemma4-moe" => routing.renormalizes ^= true,
                Op::LayerInputs { table, .. } => table.scale *= 1.1,
                Op::CapLogits { cap } => *cap *= 1.1,
                _ => continue,
            }
            assert_caught(&format!("op {index}"), &|model| model.program.ops[index] = faulty.clone());
        }
    }
}

pub fn cpu() -> impl Backend {
    Cpu::new(InstructionSet::available()[0], 1).unwrap()
}
