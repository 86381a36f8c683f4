//! Tiny random encoders and rerankers, with the results that transformers and tokenizers give for them.
//!
//! `tests/fixtures/generate_encoders.py` gives their settings. Their weights are drawn as those of [`crate::tiny`].

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use engine::weights::WeightType;
use engine::{Completion, Embedding, Hooks, Options, Pooling, Prompt, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::host::{self, Host};
use crate::tiny::{self, TinyTensor};
use crate::tiny_gguf::Gguf;

/// | Name | Weights | Tests |
/// |---|---|---|
/// | `bert` | F32 | uncased WordPiece; files that ask for the mean, normalized, of up to 160 tokens |
/// | `bert-odd` | F16 | cased WordPiece, heads of 26, a pretraining head; files that ask for the first token as it is |
/// | `xlm-roberta` | F32 | Unigram, heads of 64, positions that start at 2, no files about pooling |
/// | `roberta` | BF16 | byte pairs |
/// | `bert-reranker` | F32 | two segments, and the pooler as part of the head |
/// | `xlm-roberta-reranker` | F32 | Unigram that keeps its spaces, and two separators |
pub const NAMES: [&str; 6] = ["bert", "bert-odd", "xlm-roberta", "roberta", "bert-reranker", "xlm-roberta-reranker"];

static MODELS: LazyLock<BTreeMap<String, TinyEncoder>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../tests/fixtures/encoders.json")).expect("a valid fixture")
});
static TOKENIZERS: LazyLock<BTreeMap<String, TinyTokenizer>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../tests/fixtures/encoder_tokenizers.json")).expect("a valid fixture")
});

/// Replaced in this order within a tensor's name, for GGUF.
const RENAMES: [(&str, &str); 16] = [
    ("roberta.", ""),
    ("bert.", ""),
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer", "blk"),
    ("attention.self.query", "attn_q"),
    ("attention.self.key", "attn_k"),
    ("attention.self.value", "attn_v"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
    ("classifier.dense", "cls"),
];
const GGUF_KEYS: [(&str, &str); 5] = [
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_hidden_layers", "block_count"),
    ("num_attention_heads", "attention.head_count"),
    ("layer_norm_eps", "attention.layer_norm_epsilon"),
];

#[derive(Clone, Deserialize)]
pub struct TinyEncoder {
    pub dtype: String,
    pub config: Value,
    pub tensors: Vec<TinyTensor>,
    tokenizer: String,
    /// Those of sentence-transformers, by path.
    pub files: Map<String, Value>,
    /// To embed, or for a reranker its documents.
    pub texts: Vec<String>,
    /// Each text's pooled states, not normalized.
    #[serde(default)]
    pub means: Vec<Vec<f32>>,
    #[serde(default)]
    pub firsts: Vec<Vec<f32>>,
    #[serde(default)]
    pub lasts: Vec<Vec<f32>>,
    /// Only a reranker has these.
    pub query: Option<String>,
    #[serde(default)]
    pub relevance: Vec<f32>,
}

#[derive(Deserialize)]
pub struct TinyTokenizer {
    pub file: Value,
    /// Texts, with their tokens from the start token to the closing one.
    pub cases: Vec<(String, Vec<u32>)>,
    /// A context, a query and a document, with the tokens that the pair is cut to.
    pub cut_pairs: Vec<(usize, String, String, Vec<u32>)>,
}

/// One of [`NAMES`].
pub fn get(name: &str) -> &'static TinyEncoder {
    &MODELS[name]
}

pub fn embed(text: &str, embedding: Embedding) -> Request {
    Request { embedding: Some(embedding), ..Request::new(Prompt::Text(text.into())) }
}

pub fn rerank(query: &str, documents: &[String]) -> Request {
    Request { documents: documents.to_vec(), ..Request::new(Prompt::Text(query.into())) }
}

/// The embeddings or scores of all completions, end to end.
pub fn results(completions: &[Completion]) -> Vec<f32> {
    for completion in completions {
        assert!(completion.finish.is_complete(), "{:?}", completion.finish);
    }
    completions
        .iter()
        .flat_map(|completion| completion.embedding.iter().chain(&completion.relevance))
        .copied()
        .collect()
}

impl TinyEncoder {
    pub fn tokenizer(&self) -> &'static TinyTokenizer {
        &TOKENIZERS[&self.tokenizer]
    }

    pub fn write(&self, folder: &Path) {
        let mut files = self.files.clone();
        files.insert("config.json".into(), self.config.clone());
        files.entry("tokenizer.json").or_insert_with(|| self.tokenizer().file.clone());
        for (file, contents) in &files {
            let path = folder.join(file);
            fs::create_dir_all(path.parent().expect("it is in the folder")).expect("a writable folder");
            tiny::write_json(&path, contents);
        }
        let writer = tiny::Tiny { dtype: self.dtype.clone(), ..tiny::get("llama").clone() };
        writer.write_safetensors(&self.tensors, &folder.join("model.safetensors"));
    }

    pub fn host(&self, change: impl FnOnce(&mut Options)) -> Host {
        self.try_host(change, Hooks::default()).unwrap()
    }

    pub fn try_host(&self, change: impl FnOnce(&mut Options), hooks: Hooks) -> engine::Result<Host> {
        let in_place_of_the_decoder = |options: &mut Options| {
            let folder = host::folder(options).join("encoder");
            self.write(&folder);
            options.model = folder.into();
            change(options);
        };
        Host::with_hooks("llama", in_place_of_the_decoder, hooks)
    }

    /// Every pooling of every text, or the one reranking.
    pub fn requests(&self) -> Vec<Request> {
        if let Some(query) = &self.query {
            return vec![rerank(query, &self.texts)];
        }
        let pooled = |pooling| self.texts.iter().map(move |text| embed(text, Embedding { pooling, normalize: false }));
        [Pooling::Mean, Pooling::First, Pooling::Last].into_iter().flat_map(pooled).collect()
    }

    /// Runs [`TinyEncoder::requests`].
    #[track_caller]
    pub fn assert_matches_transformers(&self, host: &Host, tolerance: f32) {
        let expected =
            [self.means.concat(), self.firsts.concat(), self.lasts.concat(), self.relevance.clone()].concat();
        let got = results(&host.run_all(&self.requests()));
        assert_eq!(got.len(), expected.len());
        for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
            assert!((got - expected).abs() < tolerance, "{}: value {index} is {got}, not {expected}", self.config);
        }
    }

    /// As llama.cpp's converter lays it out, which leaves out BERT's pooler. Its tokenizer is WordPiece or Unigram.
    pub fn to_gguf(&self) -> Gguf {
        let mut gguf = Gguf { version: 3, keys: BTreeMap::new(), tensors: Vec::new() };
        gguf.set("general.architecture", "bert");
        gguf.set("bert.attention.causal", false);
        for (setting, key) in GGUF_KEYS {
            gguf.set(&format!("bert.{key}"), self.config[setting].clone());
        }
        for tensor in &self.tensors {
            let name = RENAMES.iter().fold(tensor.name.clone(), |name, (old, new)| name.replace(old, new));
            if ["pooler.", "lm_head.", "cls.predictions."].iter().any(|prefix| name.starts_with(prefix)) {
                continue;
            }
            let name = name.replace("classifier.out_proj", "classifier").replace("classifier", "cls.output");
            let mut shape = tensor.shape.clone();
            let mut values = tensor.values();
            if name.starts_with("position_embd") {
                let unused = if self.config["model_type"] == "bert" { 0 } else { 2 };
                values.drain(..unused * shape[1]);
                shape[0] -= unused;
                gguf.set("bert.context_length", shape[0]);
            }
            if let [1, columns] = shape[..] {
                shape = vec![columns];
            }
            gguf.add_tensor(&name, &shape, WeightType::F32, &values);
        }
        self.tokenizer().add_to(&mut gguf);
        gguf
    }
}

impl TinyTokenizer {
    fn add_to(&self, gguf: &mut Gguf) {
        let model = &self.file["model"];
        let normalizer = &self.file["normalizer"];
        let specials = self.file["added_tokens"].as_array().expect("a list of tokens").len();
        let mut set = |key: &str, value: Value| gguf.set(&format!("tokenizer.ggml.{key}"), value);
        let spellings: Vec<Value> = if let Some(pieces) = model["vocab"].as_array() {
            let map =
                normalizer.get("normalizers").map_or(normalizer, |steps| &steps[0])["precompiled_charsmap"].as_str();
            set("model", json!("t5"));
            set("precompiled_charsmap", json!(BASE64_STANDARD.decode(map.expect("a map")).expect("base64")));
            set("scores", pieces.iter().map(|piece| piece[1].clone()).collect());
            set("add_space_prefix", json!(true));
            set("remove_extra_whitespaces", json!(true));
            pieces.iter().map(|piece| piece[0].clone()).collect()
        } else {
            set("model", json!("bert"));
            set("normalizer.lowercase", normalizer["lowercase"].clone());
            let respell = |(id, spelling): (usize, &String)| match spelling.strip_prefix("##") {
                _ if id < specials => json!(spelling),
                Some(rest) => json!(rest),
                None => json!(format!("▁{spelling}")),
            };
            model["vocab"].as_object().expect("a table of tokens").keys().enumerate().map(respell).collect()
        };
        set("token_type", (0..spellings.len()).map(|id| if id < specials { 3 } else { 1 }).collect());
        set("tokens", spellings.into());
    }
}
