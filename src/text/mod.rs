//! Text to tokens and back: the tokenizer, the chat template, and a reply as it streams.

pub(crate) mod call_format;
pub(crate) mod channels;
mod character_map;
mod chat;
mod default_prompt;
mod long_search;
mod merges;
mod message;
mod nesting;
mod normalizer;
mod progress;
mod reasoning;
mod reply;
mod split;
mod strftime;
mod template;
mod template_markers;
mod tojson;
mod tokenizer;
mod unigram;
mod vocabulary;
mod wordpiece;

pub(crate) use character_map::CharacterMap;
pub use chat::Chat;
pub(crate) use chat::{CONTINUE_VARIABLE, OwnText};
pub(crate) use default_prompt::DefaultPrompt;
pub(crate) use merges::Merges;
pub(crate) use message::{check_message, has_calls, is_system, message_text, text_message};
pub(crate) use normalizer::Normalizer;
pub use progress::ReasoningProgress;
pub use reasoning::{Reasoning, ReplyParts};
pub use reply::ReplyText;
pub(crate) use split::{Split, patterns};
pub(crate) use strftime::{LAST_UNIX_TIME, TIME_VARIABLE, unix_time_now};
use template::Template;
use template_markers::TemplateMarkers;
pub(crate) use tokenizer::{AddedToken, LeadingSpace, PairRules, Rules, Subwords, Tokenizer};
pub(crate) use unigram::Unigram;
pub(crate) use vocabulary::{Alphabet, MAX_TOKENS, TokenKind, Vocabulary};
pub(crate) use wordpiece::WordPiece;

use crate::error::{ensure, error};
use crate::{Result, byte_order_mark};

/// The longest text that is tokenized, and the longest that a template may write.
pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// The most tokens that a model's files may ban.
pub const MAX_SUPPRESSED: usize = 256;

pub(crate) fn check_text_size(name: &str, text: &str) -> Result<()> {
    let bytes = text.len();
    ensure!(
        bytes <= MAX_TEXT_BYTES,
        InvalidArgument,
        "{name} is too long: {bytes} bytes; the limit is {MAX_TEXT_BYTES}"
    );
    Ok(())
}

/// How a model's files say that its replies should be sampled. The values are not checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SamplingAdvice {
    pub temperature: Option<f64>,
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encode {
    /// Begins with the model's start token, if its tokenizer adds one.
    pub add_start: bool,
    /// Reads control tokens such as `<|im_end|>` as such, instead of as plain text.
    pub parse_special: bool,
}

/// A token that a model's files give a name, such as `bos_token`. Templates find its spelling under that name.
#[derive(Clone)]
pub(crate) struct NamedToken {
    pub name: String,
    pub spelling: String,
}

/// All that a model knows about text.
pub struct Text {
    tokenizer: Tokenizer,
    template: Option<Template>,
    template_markers: TemplateMarkers,
    named_tokens: Vec<NamedToken>,
    end_tokens: Vec<u32>,
    markers: Option<reasoning::Markers>,
    pub(crate) channels: Option<channels::Channels>,
    pub(crate) sampling: SamplingAdvice,
    /// Logit biases that ban what its files say it must never write.
    pub(crate) bans: Vec<(u32, f32)>,
    /// A decoder loads even if its files fail to give this. The error then goes to each text that it is to embed.
    pub(crate) default_prompt: Result<DefaultPrompt>,
}

impl Text {
    pub(crate) fn new(tokenizer: Tokenizer, named_tokens: Vec<NamedToken>, mut end_tokens: Vec<u32>) -> Self {
        let channels = channels::Channels::find(&tokenizer);
        if let Some(channels) = channels {
            channels.correct_end_tokens(&mut end_tokens);
        }
        end_tokens.retain(|&token| tokenizer.model_has(token));
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let markers = reasoning::Markers::find(tokenizer.vocabulary());
        Self {
            tokenizer,
            template: None,
            template_markers: TemplateMarkers::default(),
            named_tokens,
            end_tokens,
            markers,
            channels,
            sampling: SamplingAdvice::default(),
            bans: Vec::new(),
            default_prompt: Ok(DefaultPrompt::default()),
        }
    }

    pub(crate) fn suppress(&mut self, tokens: impl Iterator<Item = u32>) -> Result<()> {
        let known = tokens.filter(|&token| self.tokenizer.model_has(token));
        self.bans = known.map(|token| (token, f32::NEG_INFINITY)).take(MAX_SUPPRESSED + 1).collect();
        ensure!(self.bans.len() <= MAX_SUPPRESSED, Unsupported, "suppress_tokens lists over {MAX_SUPPRESSED} tokens");
        Ok(())
    }

    pub fn set_chat_template(&mut self, source: &str) -> Result<()> {
        self.template = Some(Template::new(byte_order_mark::strip(source), self.named_tokens.clone())?);
        self.template_markers = TemplateMarkers::find(source, &self.tokenizer);
        Ok(())
    }

    /// What the tokenizer puts after a text that is not to be continued. Embedding models are trained with them.
    pub fn closing_tokens(&self) -> &[u32] {
        self.tokenizer.closing_tokens()
    }

    pub(crate) fn start_tokens(&self) -> &[u32] {
        self.tokenizer.start_tokens()
    }

    pub(crate) fn pair_rules(&self) -> PairRules {
        self.tokenizer.pair_rules()
    }

    /// The others drop or change text, so a reply in their tokens cannot be held to a grammar.
    pub(crate) fn is_byte_pair(&self) -> bool {
        self.tokenizer.is_byte_pair()
    }

    pub fn encode(&self, text: &str, options: Encode) -> Result<Vec<u32>> {
        self.tokenizer
            .encode(text, options.add_start, |token, _| options.parse_special || !self.tokenizer.is_control(token))
    }

    /// Whether the text's size alone shows that it has more than `most` tokens. It is far quicker than encoding, and
    /// never true of a text that fits. It says nothing of a chat, whose template may leave text out.
    pub fn is_surely_over(&self, text: &str, most: usize) -> bool {
        self.tokenizer.is_surely_over(text, most)
    }

    /// Text that goes on from other text: it gets no start token and no leading space.
    pub(crate) fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode_within(text)
    }

    /// The chat as its template writes it, up to where the reply begins. Only the template makes control tokens.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        for (index, message) in chat.messages.iter().enumerate() {
            check_message(message).map_err(|error| error.within(format_args!("messages[{index}]")))?;
        }
        self.encode_edited_chat(chat, &[])
    }

    /// For a checked chat that we have written into. `own` has an entry for each message, or none.
    pub(crate) fn encode_edited_chat(&self, chat: &Chat, own: &[OwnText]) -> Result<Vec<u32>> {
        self.encode_prompt(&self.prompt(chat, own)?)
    }

    /// As [`Text::encode_edited_chat`], and then the first words of the answer.
    pub(crate) fn encode_chat_and_reply_start(&self, chat: &Chat, own: &[OwnText], words: &str) -> Result<Vec<u32>> {
        let mut marked = self.marked_prompt(chat, own)?;
        marked += &self.way_to_answer(&self.encode_prompt(&chat::Prompt::from_marked(&marked)?)?);
        marked += &chat::marked_reply(self, words)?;
        self.encode_prompt(&chat::Prompt::from_marked(&marked)?)
    }

    /// What the template writes, for finding out what it does. The messages are not checked.
    pub(crate) fn render_chat(&self, chat: &Chat) -> Result<String> {
        Ok(self.prompt(chat, &[])?.text)
    }

    fn marked_prompt(&self, chat: &Chat, own: &[OwnText]) -> Result<String> {
        let template = self.template.as_ref();
        let template = template.ok_or_else(|| {
            error!(Unsupported, "this model has no chat template; send raw text instead, or give one")
        })?;
        template.render(chat.marked_variables(self, own)?)
    }

    fn prompt(&self, chat: &Chat, own: &[OwnText]) -> Result<chat::Prompt> {
        let prompt = chat::Prompt::from_marked(&self.marked_prompt(chat, own)?)?;
        ensure!(
            prompt.is_cut_short || !chat.continues(),
            InvalidArgument,
            "the chat template leaves out the text of the last message, so it cannot be continued"
        );
        Ok(prompt)
    }

    fn encode_prompt(&self, prompt: &chat::Prompt) -> Result<Vec<u32>> {
        self.tokenizer.encode(&prompt.text, false, |_, spelling| !prompt.was_typed(spelling))
    }

    /// Ids that only pad the vocabulary give nothing; bytes that are not UTF-8 give U+FFFD.
    pub fn decode(&self, tokens: &[u32], show_special: bool) -> String {
        let mut bytes = Vec::new();
        for &token in tokens {
            bytes.extend_from_slice(self.tokenizer.bytes(token, show_special));
        }
        String::from_utf8_lossy(self.tokenizer.without_leading_space(&bytes)).into_owned()
    }

    /// The tokens that end a reply, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The one that the model's files call `eos_token`, or else any.
    pub(crate) fn usual_end_token(&self) -> Option<u32> {
        let named = self.named_tokens.iter().find(|token| token.name == "eos_token");
        let named = named.and_then(|token| self.vocabulary().id(&token.spelling));
        named.filter(|token| self.end_tokens.contains(token)).or(self.end_tokens.last().copied())
    }

    /// Nothing for a control token, or for an id that only pads the vocabulary.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.tokenizer.bytes(token, false)
    }

    /// [`Text::token_bytes`], with control tokens spelled out.
    pub(crate) fn token_spelling(&self, token: u32) -> &[u8] {
        self.tokenizer.bytes(token, true)
    }

    /// The token with this spelling, if it is one that is matched whole.
    pub(crate) fn marker(&self, spelling: &str) -> Option<u32> {
        let is_whole = |token| matches!(self.vocabulary().kind(token), TokenKind::Added | TokenKind::Control);
        self.vocabulary().id(spelling).filter(|&token| is_whole(token) && self.tokenizer.model_has(token))
    }

    /// Its source; empty if there is none.
    pub(crate) fn chat_template(&self) -> &str {
        self.template.as_ref().map_or("", |template| &template.source)
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn longest_token_bytes(&self) -> usize {
        self.tokenizer.longest_token_bytes()
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        self.tokenizer.vocabulary()
    }
}
