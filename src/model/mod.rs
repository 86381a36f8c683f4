//! Model files in, one [`Program`] and its tensors out.
//!
//! ```text
//! folder/ ─┐                                  ┌─ families/ ─ decoder ─ Program
//!          ├─ Description: config, weights ───┤
//! gguf/ ───┘                                  └─ the container's tokenizer ─ Text
//! ```

mod cache_layout;
mod config;
mod decoder;
mod families;
mod file;
mod folder;
mod gguf;
mod program;
mod rope;
mod weights;

use std::path::Path;

pub use cache_layout::{CacheKind, CacheLayout, CacheSlot, Heads, KvType, LayerCache, PAGE_TOKENS};
pub use program::{
    Activation, DeltaNet, DeltaShape, Expert, MAX_ADAPTABLE, Matrix, Norm, Op, Program, ProjectInput, Qkv, Rope, SIDES,
    TensorId, TokenTable, Vector,
};

use crate::Result;
use crate::text::Text;
use crate::weights::{Tensor, WeightType};

const MAX_CONTEXT_TOKENS: usize = 1 << 30;

pub struct Model {
    pub info: ModelInfo,
    pub program: Program,
    /// By [`TensorId`], in the order that the program first uses them.
    pub tensors: Vec<Tensor>,
    pub text: Text,
}

#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub name: String,
    pub architecture: String,
    pub context_tokens: usize,
    pub parameters: u64,
    /// The type that most parameters are stored in, after any quantizing on load.
    pub weight_type: WeightType,
    /// Tells models and their fine-tunes apart, whatever their path and however they are quantized on load.
    pub fingerprint: [u8; 32],
}

/// A model in the same terms, whichever container it came in.
struct Description {
    name: String,
    family: &'static families::Family,
    config: config::Config,
    weights: weights::Weights,
}

/// Maps and checks a model folder or GGUF file, without reading the bulk of its weights.
/// `quantize` applies to matrices that the files hold as floats.
pub fn load(path: &Path, quantize: Option<WeightType>) -> Result<Model> {
    if path.is_dir() { folder::load(path, quantize) } else { gguf::load(path, quantize) }
}

impl Description {
    /// `read_text` is given the embedding's rows, and runs last as it costs the most.
    fn into_model(self, read_text: impl FnOnce(usize) -> Result<Text>) -> Result<Model> {
        let Self { name, family, mut config, mut weights } = self;
        config.fill_absent((family.defaults)());
        config.refuse_unimplemented(family.implements)?;
        let program = (family.program)(&config, &mut weights)?;
        weights.refuse_unused()?;

        let mut hasher = blake3::Hasher::new();
        hasher.update(family.name.as_bytes());
        config.hash_used(&mut hasher);
        weights.hash_samples(&mut hasher);
        let context_tokens = rope::context_tokens(&config)?;

        let text = read_text(program.vocabulary)?;
        let vocabulary = text.vocabulary();
        let spellings: Vec<&str> = vocabulary.ids().map(|id| vocabulary.spelling(id)).collect();
        hasher.update(spellings.join("\0").as_bytes());

        let info = ModelInfo {
            name,
            architecture: family.name.to_owned(),
            context_tokens,
            parameters: weights.parameters(),
            weight_type: weights.dominant_type(),
            fingerprint: hasher.finalize().into(),
        };
        Ok(Model { info, program, tensors: weights.into_tensors(), text })
    }
}
