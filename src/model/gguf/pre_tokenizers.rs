//! What each value of `tokenizer.ggml.pre` stands for. The converter names a tokenizer after the first model that it
//! met with the same behaviour, so one family's files have many names.

use crate::Result;
use crate::error::error;
use crate::text::patterns::{DIGIT, DIGITS, GPT2, LLAMA3, O200K, QWEN2, QWEN3_5, TEKKEN};

pub struct PreTokenizer {
    /// Parted by spaces.
    names: &'static str,
    /// Each cuts the words of the one before.
    pub patterns: &'static [&'static str],
    pub lineage: Lineage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lineage {
    Plain,
    /// A word that is itself a token is not merged.
    WholeWords,
    /// Prefers whole words too, and adds a start token unless the file says otherwise.
    Tiktoken,
    /// Composes characters first.
    Qwen,
}

const LINE_END: &str = r"[\r\n]";
/// DeepSeek's range for Chinese, Japanese and Korean, which takes in most other scripts of Asia.
const ASIAN_LETTERS: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
/// Letters that have case, less those that DeepSeek's list leaves out.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}--[\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2D}\x{A790}-\x{A7FA}",
    r"\x{AB30}-\x{AB68}\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]]+"
);
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+";
const SEED_CODER: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"
);

const fn row(names: &'static str, patterns: &'static [&'static str], lineage: Lineage) -> PreTokenizer {
    PreTokenizer { names, patterns, lineage }
}

const PRE_TOKENIZERS: &[PreTokenizer] = &[
    row("gpt-2 roberta-bpe granite-docling phi-2 gigachat a.x-4.0 mellum trillion", &[GPT2], Lineage::Plain),
    row("smollm refact starcoder minerva-7b mellum2", &[DIGIT, GPT2], Lineage::Plain),
    row("llama-bpe llama3 llama-v3 falcon3 midm-2.0 jina-v5-nano lfm2", &[LLAMA3], Lineage::Tiktoken),
    row("dbrx smaug-bpe", &[LLAMA3], Lineage::Plain),
    row("minicpm5", &[r"\p{N}{1,3}", LLAMA3], Lineage::WholeWords),
    row("tekken pixtral", &[TEKKEN], Lineage::Tiktoken),
    row("qwen2 deepseek-r1-qwen f2llmv2", &[QWEN2], Lineage::Qwen),
    row("megrez kormo domyn-edge stablelm2", &[QWEN2], Lineage::Plain),
    row("qwen35", &[QWEN3_5], Lineage::Qwen),
    row("gpt-4o llama4 kanana2", &[O200K], Lineage::Plain),
    row("seed-coder", &[SEED_CODER], Lineage::Plain),
    row("viking", &[r" ?[^(\s|.,!?…。，、।۔،)]+", DIGIT], Lineage::Plain),
    row("deepseek-coder", &[LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", ASIAN_LETTERS, DIGIT], Lineage::Plain),
    row(
        "deepseek-llm",
        &[LINE_END, DEEPSEEK_WORD, DEEPSEEK_PUNCTUATION, r"\s+\z", ASIAN_LETTERS, DIGITS],
        Lineage::Plain,
    ),
    row("default", &[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, "[0-9]{3}"], Lineage::Plain),
];

pub fn find(name: &str) -> Result<&'static PreTokenizer> {
    PRE_TOKENIZERS.iter().find(|known| known.names.split(' ').any(|known| known == name)).ok_or_else(|| {
        let supported: Vec<&str> = PRE_TOKENIZERS.iter().flat_map(|known| known.names.split(' ')).collect();
        error!(Unsupported, "the pre-tokenizer \"{name:.40}\" is not supported; supported: {}", supported.join(", "))
    })
}
