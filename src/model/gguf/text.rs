//! The tokenizer, chat template and end tokens that a GGUF file carries.

use super::pre_tokenizers::{self, Lineage};
use super::reader::{Header, Value};
use super::subwords;
use crate::Result;
use crate::error::{ensure, error};
use crate::text::{
    AddedToken, Alphabet, LeadingSpace, Merges, NamedToken, Rules, SamplingAdvice, Split, Text, TokenKind, Tokenizer,
    Vocabulary,
};

/// Converters often record one end token of several, so control tokens with these spellings end a reply too.
const END_SPELLINGS: &str =
    "<|im_end|> <|eot_id|> <|eom_id|> <|end_of_text|> <end_of_turn> <eos> <|end|> <turn|> <|tool_response>";
/// It ends a reply in Qwen, Phi and gpt-oss, but not in every model that has it.
const END_OF_TEXT: &str = "<|endoftext|>";

pub fn read(header: &Header, embedding_rows: usize) -> Result<Text> {
    let token = |role: &str| header.optional(&format!("tokenizer.ggml.{role}_token_id"), Value::integer::<i64>);
    let token = |role: &str| token(role).map(|id| id.and_then(|id| u32::try_from(id).ok()));
    let flag = |name: &str| header.optional(&format!("tokenizer.ggml.{name}"), Value::flag);
    let mut rules = Rules::default();
    let model = header.required("tokenizer.ggml.model", Value::string)?;
    let architecture = header.optional("general.architecture", Value::string)?;
    let is_phi = architecture == Some("phi3");
    let vocabulary = read_vocabulary(header, model, &mut rules)?;

    let (alphabet, merges, adds_start) = match model {
        "gpt2" => {
            let pre_tokenizer = pre_tokenizers::find(header.required("tokenizer.ggml.pre", Value::string)?)?;
            rules.splits = pre_tokenizer.patterns.iter().map(|pattern| Split::new(pattern)).collect::<Result<_>>()?;
            rules.prefers_whole_words = matches!(pre_tokenizer.lineage, Lineage::Tiktoken | Lineage::WholeWords);
            rules.composes = pre_tokenizer.lineage == Lineage::Qwen;
            (Alphabet::ByteLevel, listed_merges(header, &vocabulary)?, pre_tokenizer.lineage == Lineage::Tiktoken)
        }
        "bert" | "t5" => {
            let read = if model == "bert" { subwords::wordpiece } else { subwords::unigram };
            return Ok(Text::new(read(header, vocabulary, rules, embedding_rows)?, Vec::new(), Vec::new()));
        }
        "gemma4" => {
            rules.unknown = token("unknown")?;
            (Alphabet::SentencePiece, listed_merges(header, &vocabulary)?, true)
        }
        "llama" => {
            if flag("add_space_prefix")?.unwrap_or(architecture != Some("gemma3")) {
                rules.space_at_start = LeadingSpace::Always;
                rules.space_after_added = LeadingSpace::IfMissing;
            }
            ensure!(
                flag("remove_extra_whitespaces")? != Some(true),
                Unsupported,
                "remove_extra_whitespaces is not supported"
            );
            // GGUF cannot say that Phi-3's added tokens swallow the white space after them.
            for added in rules.added.iter_mut().filter(|_| is_phi) {
                added.strips_right = !["<unk>", "<s>", END_OF_TEXT].contains(&vocabulary.spelling(added.id));
            }
            rules.unknown = token("unknown")?;
            (Alphabet::SentencePiece, scored_merges(header, &vocabulary)?, true)
        }
        other => {
            return Err(error!(
                Unsupported,
                "the tokenizer \"{other:.40}\" is not supported; supported: gpt2, llama, gemma4, bert, t5"
            ));
        }
    };
    // Gemma 4 needs its start token, though some files say otherwise.
    if model == "gemma4" || flag("add_bos_token")?.unwrap_or(adds_start) {
        rules.start_tokens.extend(token("bos")?);
    }
    if flag("add_eos_token")? == Some(true) {
        rules.closing_tokens.extend(token("eos")?);
    }

    let mut end_tokens: Vec<u32> = [token("eos")?, token("eot")?, token("eom")?].into_iter().flatten().collect();
    let has_end_of_text = is_phi || rules.composes || architecture == Some("gpt-oss");
    let spelled = END_SPELLINGS
        .split(' ')
        .chain(has_end_of_text.then_some(END_OF_TEXT))
        .filter_map(|spelling| vocabulary.id(spelling));
    end_tokens.extend(spelled.filter(|&id| vocabulary.kind(id) == TokenKind::Control));

    let mut named_tokens = Vec::new();
    for (name, role) in [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")]
    {
        named_tokens.extend(
            token(role)?.map(|id| NamedToken { name: name.to_owned(), spelling: vocabulary.spelling(id).to_owned() }),
        );
    }
    let mut text =
        Text::new(Tokenizer::new(vocabulary, alphabet, merges, rules, embedding_rows)?, named_tokens, end_tokens);
    let advised = |name: &str| {
        let value = header.keys.get(&format!("general.sampling.{name}")[..])?;
        value.float().or(value.integer::<i32>().map(f64::from))
    };
    text.sampling = SamplingAdvice {
        temperature: advised("temp"),
        top_k: advised("top_k"),
        top_p: advised("top_p"),
        min_p: advised("min_p"),
        repetition_penalty: advised("penalty_repeat"),
    };
    let suppressed = header.optional("tokenizer.ggml.suppress_tokens", Value::array)?;
    text.suppress(suppressed.into_iter().flatten().filter_map(|id| id.integer()))?;
    if let Some(source) = header.optional("tokenizer.chat_template", Value::string)? {
        text.set_chat_template(source)?;
    }
    Ok(text)
}

fn read_vocabulary(header: &Header, model: &str, rules: &mut Rules) -> Result<Vocabulary> {
    let spellings = header.required("tokenizer.ggml.tokens", Value::array)?;
    let types = header
        .required("tokenizer.ggml.token_type", |value| value.array().filter(|types| types.len() == spellings.len()))?;
    let mut vocabulary = Vocabulary::with_capacity(spellings.len());
    for (id, (spelling, kind)) in (0..).zip(spellings.zip(types)) {
        // Normal, unknown, control, user-defined, unused and byte, from 1.
        let kind = match kind.integer::<u8>() {
            Some(1 | 4) if spelling.string().is_some_and(|text| is_gemma_marker(text, model)) => TokenKind::Control,
            Some(1 | 6) => TokenKind::Ordinary,
            Some(2 | 3) => TokenKind::Control,
            Some(4) => TokenKind::Added,
            Some(0 | 5) => continue,
            _ => return Err(error!(BadFile, "token {id} has an unknown type")),
        };
        let spelling = spelling.string().ok_or_else(|| error!(BadFile, "token {id} is not UTF-8 text"))?;
        let spelling = if model == "bert" { subwords::wordpiece_spelling(spelling, kind) } else { spelling.into() };
        vocabulary.insert(id, &spelling, kind)?;
        if kind != TokenKind::Ordinary {
            rules.added.push(AddedToken { id, ..AddedToken::default() });
        }
    }
    Ok(vocabulary)
}

/// Many of Gemma's files give these another type than control. The converter calls a marker normal unless the
/// tokenizer's settings name it, and calls Gemma 4's channel and tool tokens user-defined, so that llama.cpp prints them.
fn is_gemma_marker(spelling: &str, model: &str) -> bool {
    let inside = spelling.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
    matches!(inside, "start_of_turn" | "end_of_turn" | "eos")
        || (model == "gemma4" && (inside.starts_with('|') || inside.ends_with('|')))
}

fn listed_merges(header: &Header, vocabulary: &Vocabulary) -> Result<Merges> {
    let pairs = header.required("tokenizer.ggml.merges", Value::array)?.map(|merge| {
        let pair = merge.string().and_then(|merge| merge.split_once(' '));
        pair.ok_or_else(|| error!(BadFile, "tokenizer.ggml.merges holds an entry that is not two tokens"))
    });
    Merges::listed(vocabulary, pairs)
}

fn scored_merges(header: &Header, vocabulary: &Vocabulary) -> Result<Merges> {
    let tokens = vocabulary.ids().len();
    header.required("tokenizer.ggml.scores", |value| {
        let scores: Vec<f32> = value.array()?.take(tokens).map_while(|score| Some(score.float()? as f32)).collect();
        (scores.len() == tokens).then(|| Merges::scored(scores.into_iter()))
    })
}
