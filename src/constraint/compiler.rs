//! Compiles what a request asks of its reply into one grammar. Any number of threads may compile at once.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;

use super::parsers::ParserMaker;
use super::tries::SharedTries;
use super::vocabulary::Vocabulary;
use super::{Constraint, Matcher, gbnf};
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::lark::{Detail, Lark};
use crate::sample::mask_words;
use crate::system::on_stack;
use crate::text::channels::Answer;
use crate::text::{Reasoning, Text};
use crate::tools::Toolset;
use crate::{ErrorKind, Result, byte_order_mark, interrupt, schema};

/// llguidance recurses through rules and brackets. The deepest grammars take under half of this.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 4096;
/// A schema's grammar may have more rules than the schema has bytes.
const STACK_BYTES_PER_RULE: usize = 8192;
/// llguidance aborts if it cannot allocate, so room for its work is claimed first.
const HEAP_BYTES_PER_SOURCE_BYTE: usize = 512;
const HEAP_BYTES_PER_RULE: usize = 2048;
const TRIE_BYTES_PER_TOKEN: usize = 512;

/// All that a reply's grammar depends on.
pub struct GrammarSource {
    constraint: Option<Constraint>,
    toolset: Option<Arc<Toolset>>,
    reasoning: Option<Reasoning>,
}

impl GrammarSource {
    pub fn new(constraint: Option<Constraint>, toolset: Option<Arc<Toolset>>, reasoning: Option<Reasoning>) -> Self {
        Self { constraint, toolset, reasoning }
    }

    /// Within one process and model, sources with the same digest compile to the same grammar.
    pub fn digest(&self) -> [u8; 32] {
        let mut digest = Digest::default();
        self.constraint.hash(&mut digest);
        self.toolset.as_ref().map(|toolset| &toolset.source).hash(&mut digest);
        self.reasoning.hash(&mut digest);
        digest.0.finalize().into()
    }

    /// The size of the text that the caller wrote.
    pub fn bytes(&self) -> usize {
        self.constraint.as_ref().map_or(0, Constraint::bytes)
            + self.toolset.as_ref().map_or(0, |toolset| toolset.source.json.len())
    }

    /// The schema of the answer, as the request wrote it.
    pub fn json_schema(&self) -> Option<&str> {
        if let Some(Constraint::JsonSchema(json)) = &self.constraint { Some(json) } else { None }
    }

    /// The request's fields that an error is about.
    fn subject(&self) -> String {
        match (&self.constraint, &self.toolset) {
            (Some(constraint), None) => constraint.name().to_owned(),
            (Some(constraint), Some(_)) => format!("{} or tools", constraint.name()),
            (None, _) => "tools".to_owned(),
        }
    }
}

/// Feeds a value to BLAKE3. `Hash` writes no value as a prefix of another, so unequal values differ in their bytes.
#[derive(Default)]
struct Digest(blake3::Hasher);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.0.finalize().as_bytes()[..8])
    }
}

/// A compiled grammar. It keeps the vocabulary tries in memory, and so does each of its matchers.
pub struct Grammar {
    /// At the start of a reply. It is only ever copied.
    start: Mutex<Matcher>,
}

impl Grammar {
    /// A matcher for one reply. It copies the lexer, which takes milliseconds for a large grammar.
    pub fn matcher(&self) -> Matcher {
        self.start.lock().unwrap_or_else(PoisonError::into_inner).separate()
    }
}

pub struct Compiler {
    text: Arc<Text>,
    vocabulary: usize,
    tries: SharedTries,
}

impl Compiler {
    pub fn new(text: Arc<Text>, vocabulary: usize) -> Self {
        Self { text, vocabulary, tries: SharedTries::default() }
    }

    /// It fails with `Cancelled` if this thread's interrupt is raised.
    pub fn compile(&self, source: &GrammarSource) -> Result<Grammar> {
        let _room = claim(HEAP_BYTES_PER_SOURCE_BYTE * source.bytes(), "compiling a grammar")?;
        let start = on_stack(source.bytes() * STACK_BYTES_PER_SOURCE_BYTE, || self.first_matcher(source));
        // An interrupt may have looked like another error, or made forced text fall back to other tokens.
        interrupt::check()?;
        Ok(Grammar { start: Mutex::new(start.map_err(|error| error.within(source.subject()))?) })
    }

    /// Frees the vocabulary tries, as soon as no grammar or matcher uses them. It does not wait for a build.
    pub fn release(&self) {
        self.tries.release();
    }

    /// An estimate of the vocabulary tries, for as long as anything keeps them. It does not wait for a build.
    pub fn resident_bytes(&self) -> usize {
        self.tries.resident_bytes()
    }

    fn first_matcher(&self, source: &GrammarSource) -> Result<Matcher> {
        let has_schemas = source.json_schema().is_some() || source.toolset.is_some();
        let mut looser = [Detail::Plain, Detail::Outline].into_iter().filter(|_| has_schemas);
        let mut detail = Detail::Full;
        loop {
            let grammars = self.grammars(source, detail)?;
            interrupt::check()?;
            let rules: usize =
                grammars.iter().flat_map(|part| &part.lark_grammar).map(|lark| lark.lines().count()).sum();
            let more_rules = rules.saturating_sub(source.bytes() / 4);
            let _room = claim(HEAP_BYTES_PER_RULE * more_rules, "compiling a grammar")?;
            let start = || self.start(source, grammars);
            // Every thread of ours has room for a thousand.
            let matcher = if more_rules > 1000 { on_stack(STACK_BYTES_PER_RULE * rules, start) } else { start() };
            match (matcher, looser.next()) {
                (Err(error), Some(next)) if error.kind == ErrorKind::InvalidArgument => detail = next,
                (matcher, _) => return matcher,
            }
        }
    }

    fn start(&self, source: &GrammarSource, grammars: Vec<GrammarWithLexer>) -> Result<Matcher> {
        let end_token = self.text.usual_end_token();
        let end_token = end_token.ok_or_else(|| error!(Unsupported, "this model has no token that ends a reply"))?;
        let tries = self.tries.get_or_build(|| {
            let _room = claim(TRIE_BYTES_PER_TOKEN * self.vocabulary, "the vocabulary tries")?;
            ParserMaker::new(Arc::new(Vocabulary::new(self.text.clone(), self.vocabulary, end_token)?))
        })?;
        let parser = tries.parser(TopLevelGrammar { grammars, max_tokens: None });
        let parser = parser.map_err(|mut error| {
            // A place in a grammar that we wrote means nothing to the caller.
            if error.message.starts_with("at ") && !matches!(source.constraint, Some(Constraint::Lark(_))) {
                error.message.drain(..error.message.find("): ").map_or(0, |end| end + "): ".len()));
            }
            error
        })?;
        // It counts tokens, so a forced run could not be measured in bytes beforehand.
        ensure!(!parser.parser.grammar().lexer_spec().has_max_tokens, Unsupported, "a rule cannot have max_tokens");
        let mut matcher = Matcher::new(parser, end_token, tries)?;
        interrupt::check()?;
        // A grammar that cannot start is refused now, and every reply finds this much of the lexer built.
        matcher.write_mask(&mut vec![0; mask_words(self.vocabulary)])?;
        Ok(matcher)
    }

    /// The reply's grammar, which refers to the constraint's if there is more to it.
    fn grammars(&self, source: &GrammarSource, detail: Detail) -> Result<Vec<GrammarWithLexer>> {
        let named =
            |name: &str, lark| GrammarWithLexer { name: Some(name.into()), ..GrammarWithLexer::from_lark(lark) };
        let answer = source.constraint.as_ref().map(|constraint| to_lark(constraint, detail));
        let answer = answer.transpose()?.map(|lark| named("answer", lark));
        if source.toolset.is_none() && source.reasoning.is_none() {
            return Ok(answer.into_iter().collect());
        }
        let mut lark = Lark::with_detail(detail);
        let reference = answer.as_ref().map(|_| "@answer");
        let start = match (self.text.channels, &source.toolset) {
            (Some(channels), Some(toolset)) => {
                toolset.grammar_in_channels(&self.text, channels, &mut lark, source.reasoning, reference)?
            }
            (Some(channels), None) => channels.reply(source.reasoning, reference.map(Answer::Rule), None),
            (None, toolset) => {
                let body = match toolset {
                    Some(toolset) => toolset.grammar(&self.text, &mut lark, reference)?,
                    None => reference.unwrap_or(Lark::NOTHING).to_owned(),
                };
                let reasoning = source.reasoning.map(|reasoning| reasoning_grammar(reasoning, answer.is_some()));
                format!("{} {body}", reasoning.unwrap_or_default())
            }
        };
        let reply = named("reply", lark.starting_with(&start));
        Ok([reply].into_iter().chain(answer).collect())
    }
}

fn reasoning_grammar(Reasoning { open, close, separator }: Reasoning, has_constraint: bool) -> String {
    // If the separator could vary, it could not be told from line ends that a constrained answer begins with.
    let separator = if has_constraint { Lark::literal(separator) } else { r"/\n{1,2}/?".into() };
    let rest = format!("{}? {} {separator}", Lark::TEXT, Lark::token(close));
    open.map_or(rest.clone(), |open| format!("({} {rest})?", Lark::token(open)))
}

fn to_lark(constraint: &Constraint, detail: Detail) -> Result<String> {
    let mut lark = Lark::with_detail(detail);
    let start = match constraint {
        Constraint::Lark(source) => return Ok(byte_order_mark::strip(source).to_owned()),
        Constraint::Gbnf(source) => gbnf::translate(byte_order_mark::strip(source), &mut lark)?,
        Constraint::JsonSchema(json) => lark.json(&schema::parse(json)?)?,
        // `\d` and `\w` are ASCII, as in JSON Schema.
        Constraint::Regex(pattern) => format!("/{}/", regex_to_lark(&format!("(?:{pattern})"), "dw")),
        Constraint::Choices(choices) => lark.terminal(&Lark::one_of(choices.iter().map(String::as_str))),
    };
    Ok(lark.starting_with(&start))
}
