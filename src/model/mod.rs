//! Model files in, one [`Program`] and its tensors out.
//!
//! ```text
//! folder/ ─┐                                  ┌─ families/ ─ decoder ─ Program
//!          ├─ Description: config, weights ───┤
//! gguf/ ───┘                                  └─ the container's tokenizer ─ Text
//! ```

mod access;
mod adapter;
mod cache_layout;
mod config;
mod decoder;
mod encoder;
mod families;
mod file;
mod folder;
mod gguf;
mod mixture;
mod program;
mod purpose;
mod rope;
mod source;
mod weights;

pub use adapter::Factors;
pub(crate) use adapter::{FittedAdapter, Targets};
pub use cache_layout::{CacheKind, CacheLayout, Heads, KvType, LayerCache, PAGE_TOKENS};
pub use encoder::{Classifier, EncoderOp, MAX_ENCODER_HEAD_SIZE, RankingHead};
pub use mixture::{ClampedGating, Expert, Gating, MixtureOfExperts, Routing, Shared, Weighing};
pub use program::{
    Activation, Convolution, DeltaNet, DeltaShape, MAX_ADAPTABLE, Matrix, Norm, Op, Program, ProjectInput, Qkv,
    QueryGrowth, Rope, SIDES, TensorId, TokenTable, Vector,
};
pub use purpose::{Embedding, ModelKind, Pooling};
pub use source::Source;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use access::Access;

use crate::Result;
use crate::error::ensure;
use crate::text::Text;
use crate::weights::{Tensor, WeightType};

const MAX_CONTEXT_TOKENS: usize = 1 << 30;

/// A `Model<()>` still lacks its text, and the vocabulary's part of its fingerprint.
pub struct Model<T = Text> {
    pub info: ModelInfo,
    pub program: Program,
    /// By [`TensorId`], in the order that the program first uses them.
    pub tensors: Vec<Tensor>,
    pub text: T,
}

#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub name: String,
    pub architecture: String,
    pub kind: ModelKind,
    pub context_tokens: usize,
    /// An engine's context unless it is told otherwise. An encoder's files may ask for less than its limit.
    pub default_context_tokens: usize,
    /// How its files say that its embeddings are made. Where they are silent, a decoder pools the last token, an
    /// encoder the mean, and both normalize.
    pub embedding: Embedding,
    /// The floats in an embedding.
    pub embedding_len: usize,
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

/// Opens and checks a model folder or GGUF file, without reading the bulk of its weights.
/// `quantize` applies to matrices that the files hold as floats.
pub fn load(source: impl Into<Source>, quantize: Option<WeightType>) -> Result<Model> {
    let (model, text) = open(&source.into(), quantize)?;
    Ok(model.with_text(text.read()?))
}

/// [`load`], up to the part that costs the most.
pub(crate) fn open(source: &Source, quantize: Option<WeightType>) -> Result<(Model<()>, UnreadText)> {
    open_with(source, quantize, Access::Whole)
}

/// All of [`load`]'s checks but those of tensors' values. `weights` stands for the files that hold tensors.
pub(crate) fn check_headers(path: &Path, weights: &BTreeMap<PathBuf, Source>) -> Result<()> {
    let (_, text) = open_with(&path.into(), None, Access::HeadersOnly(weights))?;
    text.read().map(drop)
}

fn open_with(source: &Source, quantize: Option<WeightType>, access: Access) -> Result<(Model<()>, UnreadText)> {
    match source.folder() {
        Some(folder) => folder::open(folder, quantize, access),
        None => gguf::open(source, quantize, access),
    }
}

pub(crate) struct UnreadText {
    read: Box<dyn FnOnce() -> Result<Text> + Send>,
    /// Holds the rest of the fingerprint.
    hasher: blake3::Hasher,
}

pub(crate) struct LoadedText {
    pub text: Text,
    /// The whole model's, which the vocabulary completes.
    fingerprint: [u8; 32],
}

impl UnreadText {
    pub fn read(mut self) -> Result<LoadedText> {
        let text = (self.read)()?;
        text.vocabulary().hash_into(&mut self.hasher);
        Ok(LoadedText { text, fingerprint: self.hasher.finalize().into() })
    }
}

impl Model<()> {
    pub(crate) fn with_text(self, LoadedText { text, fingerprint }: LoadedText) -> Model {
        Model { info: ModelInfo { fingerprint, ..self.info }, program: self.program, tensors: self.tensors, text }
    }
}

impl Description {
    /// `read_text` is given the embedding's rows, and the model's kind.
    fn into_model(
        self,
        read_text: impl FnOnce(usize, ModelKind) -> Result<Text> + Send + 'static,
    ) -> Result<(Model<()>, UnreadText)> {
        let Self { name, family, mut config, mut weights } = self;
        config.fill_absent((family.defaults)());
        config.refuse_unimplemented(family.implements)?;
        weights.sample_in_file_order()?;
        let program = (family.program)(&config, &mut weights)?;
        weights.refuse_unused()?;

        let mut hasher = blake3::Hasher::new();
        hasher.update(family.name.as_bytes());
        config.hash_used(&mut hasher);
        weights.hash_samples(&mut hasher);
        let context_tokens = program.encoder_positions().map_or_else(|| rope::context_tokens(&config), Ok)?;
        let kind = ModelKind::of(&program);

        let rows = program.vocabulary;
        let info = ModelInfo {
            name,
            architecture: family.name.to_owned(),
            kind,
            context_tokens,
            default_context_tokens: purpose::default_context_tokens(&config, kind, context_tokens)?,
            embedding: purpose::own_embedding(&config, kind)?,
            embedding_len: program.width,
            parameters: weights.parameters(),
            weight_type: weights.dominant_type(),
            fingerprint: [0; 32],
        };
        let read = move || {
            let text = read_text(rows, kind)?;
            let fits = kind != ModelKind::Decoder || text.is_byte_pair();
            ensure!(fits, Unsupported, "WordPiece and Unigram tokenizers are supported only in encoders");
            Ok(text)
        };
        let text = UnreadText { read: Box::new(read), hasher };
        Ok((Model { info, program, tensors: weights.into_tensors(), text: () }, text))
    }
}
