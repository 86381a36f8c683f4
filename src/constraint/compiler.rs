//! Compiles what a request asks of its reply into one grammar, and keeps the latest ones.

use std::sync::{Arc, OnceLock};

use llguidance::api::{GrammarWithLexer, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::TokEnv;
use llguidance::{ParserFactory, regex_to_lark};

use super::guide::refusal;
use super::vocabulary::Vocabulary;
use super::{Constraint, Guide, Lark, check_properties, gbnf};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::sample::mask_words;
use crate::system::on_stack;
use crate::text::{Reasoning, Text};
use crate::tools::Toolset;

const CACHED_GRAMMARS: usize = 32;
/// Large grammars take many times their size, so the cache holds only a few of them.
const CACHED_SOURCE_BYTES: usize = 1 << 20;
/// llguidance recurses through rules and brackets. The deepest grammars take under half of this.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 4096;
/// A state takes up to 2 KB.
const MAX_LEXER_STATES: usize = 100_000;
/// Each optional property of an object takes a few.
const MAX_ITEMS_IN_ROW: usize = 4000;

#[derive(PartialEq)]
struct Key {
    constraint: Option<Constraint>,
    tools: Option<crate::Tools>,
    reasoning: Option<Reasoning>,
}

struct Compiled {
    key: Key,
    source_bytes: usize,
    guide: Guide,
}

pub struct Compiler {
    text: Arc<Text>,
    vocabulary: usize,
    /// Made on first use, as it is large and slow to build.
    factory: OnceLock<Result<ParserFactory>>,
    /// The most recently used is last.
    cache: Vec<Compiled>,
}

impl Compiler {
    pub fn new(text: Arc<Text>, vocabulary: usize) -> Self {
        Self { text, vocabulary, factory: OnceLock::new(), cache: Vec::new() }
    }

    /// A guide for each of `replies` replies, and whether the grammar was cached.
    pub fn guides(
        &mut self,
        constraint: Option<Constraint>,
        toolset: Option<&Toolset>,
        reasoning: Option<Reasoning>,
        replies: usize,
    ) -> Result<(Vec<Guide>, bool)> {
        let key = Key { constraint, tools: toolset.map(|toolset| toolset.source.clone()), reasoning };
        let cached = self.cache.iter().position(|compiled| compiled.key == key);
        let compiled = match cached {
            Some(index) => self.cache.remove(index),
            None => {
                let subject = match (&key.constraint, toolset) {
                    (Some(constraint), None) => constraint.name().to_owned(),
                    (Some(constraint), Some(_)) => format!("{} or tools", constraint.name()),
                    (None, _) => "tools".to_owned(),
                };
                let source_bytes = key.constraint.as_ref().map_or(0, Constraint::bytes)
                    + key.tools.as_ref().map_or(0, |tools| tools.json.len());
                let _room = claim(512 * (self.vocabulary + source_bytes), "compiling a grammar")?;
                let guide = on_stack(source_bytes * STACK_BYTES_PER_SOURCE_BYTE, || self.compile(&key, toolset));
                Compiled { guide: guide.map_err(|error| error.within(subject))?, source_bytes, key }
            }
        };
        let guides = (0..replies).map(|_| compiled.guide.separate()).collect();
        self.cache.push(compiled);
        let source_bytes = |cache: &[Compiled]| cache.iter().map(|compiled| compiled.source_bytes).sum::<usize>();
        while self.cache.len() > CACHED_GRAMMARS || source_bytes(&self.cache) > CACHED_SOURCE_BYTES {
            self.cache.remove(0);
        }
        Ok((guides, cached.is_some()))
    }

    fn compile(&self, key: &Key, toolset: Option<&Toolset>) -> Result<Guide> {
        let end_token = self.text.usual_end_token();
        let end_token = end_token.ok_or_else(|| error!(Unsupported, "this model has no token that ends a reply"))?;
        let grammars = self.grammars(key, toolset)?;
        let factory = self.factory.get_or_init(|| self.make_factory(end_token)).as_ref().map_err(Clone::clone)?;
        let parser = factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
        let parser = parser.map_err(|cause| {
            let mut error = refusal(cause);
            // A place in a grammar that we wrote means nothing to the caller.
            if error.message.starts_with("at ") && !matches!(key.constraint, Some(Constraint::Lark(_))) {
                error.message.drain(..error.message.find("): ").map_or(0, |end| end + "): ".len()));
            }
            error
        })?;
        // It counts tokens, so a forced run could not be measured in bytes beforehand.
        ensure!(!parser.parser.grammar().lexer_spec().has_max_tokens, Unsupported, "a rule cannot have max_tokens");
        let mut guide = Guide::new(parser, end_token)?;
        // A grammar that cannot start is refused now, and every reply finds this much of the lexer built.
        guide.write_mask(&mut vec![0; mask_words(self.vocabulary)])?;
        Ok(guide)
    }

    fn make_factory(&self, end_token: u32) -> Result<ParserFactory> {
        let vocabulary: TokEnv = Arc::new(Vocabulary::new(self.text.clone(), self.vocabulary, end_token));
        // The tokens that fit in a JSON string, by length. Where a grammar allows all of a slice, none is looked at.
        let slices = ["{1,10}", "{1,30}", "+"].map(|repeats| format!(r#"[^"\\\x00-\x1F\x7F]{repeats}"#));
        let mut factory = ParserFactory::new(&vocabulary, Default::default(), &slices).map_err(refusal)?;
        *factory.quiet().limits_mut() = ParserLimits {
            max_lexer_states: MAX_LEXER_STATES,
            max_items_in_row: MAX_ITEMS_IN_ROW,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(factory)
    }

    /// The reply's grammar, which refers to the constraint's if there is more to it.
    fn grammars(&self, key: &Key, toolset: Option<&Toolset>) -> Result<Vec<GrammarWithLexer>> {
        let named =
            |name: &str, source| GrammarWithLexer { name: Some(name.into()), ..GrammarWithLexer::from_lark(source) };
        let answer = key.constraint.as_ref().map(to_lark).transpose()?.map(|source| named("answer", source));
        if toolset.is_none() && key.reasoning.is_none() {
            return Ok(answer.into_iter().collect());
        }
        let mut lark = Lark::default();
        let reference = answer.as_ref().map(|_| "@answer");
        let body = match toolset {
            Some(toolset) => toolset.grammar(&self.text, &mut lark, reference)?,
            None => reference.unwrap_or(Lark::NOTHING).to_owned(),
        };
        let reasoning = key.reasoning.map_or_else(String::new, |Reasoning { open, close, separator }| {
            // If the separator could vary, it could not be told from line ends that a constrained answer begins with.
            let separator = if answer.is_some() { Lark::literal(separator) } else { r"/\n{1,2}/?".into() };
            let rest = format!("{}? {} {separator}", Lark::TEXT, Lark::token(close));
            open.map_or(rest.clone(), |open| format!("({} {rest})?", Lark::token(open)))
        });
        let reply = named("reply", lark.starting_with(&format!("{reasoning} {body}")));
        Ok([reply].into_iter().chain(answer).collect())
    }
}

fn to_lark(constraint: &Constraint) -> Result<String> {
    let (mut lark, clean) = (Lark::default(), |text: &str| text.trim_start_matches('\u{feff}').to_owned());
    let start = match constraint {
        Constraint::Lark(source) => return Ok(clean(source)),
        Constraint::Gbnf(source) => gbnf::translate(&clean(source), &mut lark)?,
        Constraint::JsonSchema(json) => {
            let schema = serde_json::from_str(&clean(json));
            let schema = schema.map_err(|cause| error!(InvalidArgument, "it is not valid JSON: {cause}"))?;
            check_properties(&schema)?;
            lark.json(&schema)?
        }
        // `\d` and `\w` are ASCII, as in JSON Schema.
        Constraint::Regex(pattern) => format!("/{}/", regex_to_lark(&format!("(?:{pattern})"), "dw")),
        Constraint::Choices(choices) => lark.terminal(&Lark::one_of(choices.iter().map(String::as_str))),
    };
    Ok(lark.starting_with(&start))
}
