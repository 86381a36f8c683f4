//! A GGUF file that cannot be run is refused with its cause, and no damage makes loading panic.

use engine::ErrorKind::{BadFile, Unsupported};
use engine::Result;
use engine::model::Model;
use engine::weights::WeightType;
use serde_json::json;
use testkit::tiny_gguf::Gguf;

use crate::support::{WITH_SPECIAL, assert_refused, load_file};

fn edited(edit: impl FnOnce(&mut Gguf)) -> Result<Model> {
    let mut gguf = Gguf::new("llama", WeightType::Q4_0);
    edit(&mut gguf);
    load_file(&gguf.to_bytes())
}

#[test]
fn keys_that_are_not_implemented_or_not_possible_are_refused_by_name() {
    for (key, value, kind, cause) in [
        ("general.architecture", json!("made-up"), Unsupported, "\"made-up\" is not supported; supported: llama"),
        ("split.count", json!(3), BadFile, "one of 3 parts"),
        ("llama.expert_count", json!(8), Unsupported, "llama.expert_count is 8"),
        ("llama.logit_scale", json!(0.5), Unsupported, "llama.logit_scale"),
        ("llama.rope.dimension_count", json!(8), Unsupported, "llama.rope.dimension_count is 8"),
        ("llama.rope.scaling.type", json!("dynamic"), Unsupported, "dynamic"),
        ("llama.attention.head_count", json!([4, 2]), Unsupported, "differs by layer"),
        ("tokenizer.ggml.model", json!("rwkv"), Unsupported, "rwkv"),
        ("tokenizer.ggml.pre", json!("falcon"), Unsupported, "falcon"),
        ("general.alignment", json!(0), BadFile, "general.alignment"),
        ("llama.block_count", json!(u32::MAX), BadFile, "llama.block_count is 4294967295"),
        ("tokenizer.ggml.token_type", json!([1, 1]), BadFile, "tokenizer.ggml.token_type"),
        ("tokenizer.ggml.merges", json!(["ab"]), BadFile, "tokenizer.ggml.merges"),
    ] {
        assert_refused(edited(|gguf| gguf.set(key, value)), kind, cause);
    }
    assert_refused(edited(|gguf| drop(gguf.keys.remove("llama.block_count"))), BadFile, "llama.block_count is missing");
    assert_refused(edited(|gguf| gguf.version = 1), Unsupported, "version 1");
    assert_refused(edited(|gguf| gguf.version = 3 << 24), Unsupported, "big-endian");
}

#[test]
fn bad_tensors_are_refused_by_name() {
    assert_refused(edited(|gguf| gguf.tensors[0].kind = 34), Unsupported, "token_embd.weight has type TQ1_0");
    assert_refused(edited(|gguf| gguf.tensors[0].kind = 999), Unsupported, "type number 999");
    assert_refused(edited(|gguf| gguf.tensors[0].shape = vec![336, 48]), BadFile, "cannot have shape");
    assert_refused(edited(|gguf| gguf.tensors[0].shape = vec![1 << 62, 1 << 62]), BadFile, "cannot have shape");
    assert_refused(edited(|gguf| gguf.tensors[0].shape = vec![300, 64]), BadFile, "the embedding has 300 rows");
    assert_refused(edited(|gguf| gguf.tensors[1].bytes.fill(0xFF)), BadFile, "not finite");
    assert_refused(edited(|gguf| gguf.tensors.push(gguf.tensors[1].clone())), BadFile, "twice");
    assert_refused(edited(|gguf| drop(gguf.tensors.pop())), BadFile, "output_norm.weight is missing");
    let extra = |gguf: &mut Gguf| gguf.add_tensor("blk.0.ffn_up.bias", &[96], WeightType::F32, &[0.5; 96]);
    assert_refused(edited(extra), Unsupported, "blk.0.ffn_up.bias");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = Gguf::new("llama", WeightType::Q4_0).to_bytes();
    for len in (4..200).chain((200..bytes.len()).step_by(97)).chain([bytes.len() - 1]) {
        assert_refused(load_file(&bytes[..len]), BadFile, "truncated");
    }
    assert_refused(load_file(b""), BadFile, "not a GGUF file");
}

#[test]
fn huge_numbers_anywhere_in_the_header_never_panic() {
    let gguf = Gguf::new("llama", WeightType::Q4_0);
    let bytes = gguf.to_bytes();
    let header_len = bytes.len() - gguf.tensors.iter().map(|tensor| tensor.bytes.len()).sum::<usize>();
    let mut tried = 0;
    let mut refused = 0;
    // The middle of the header is tokens and merges, all alike.
    for at in (0..header_len).filter(|at| !(900..header_len - 300).contains(at) || at % 23 == 0) {
        for damage in [&[0xFF; 8][..], &[0x7F]] {
            let mut damaged = bytes.clone();
            damaged[at..][..damage.len()].copy_from_slice(damage);
            tried += 1;
            refused +=
                usize::from(load_file(&damaged).and_then(|model| model.text.encode("the inn", WITH_SPECIAL)).is_err());
        }
    }
    assert!(refused > tried / 2, "only {refused} of {tried} damaged files were refused");
}
