//! The grammar of a reply that may call tools.

use super::{ToolChoice, Toolset};
use crate::Result;
use crate::error::ensure;
use crate::lark::Lark;
use crate::schema::Notation;
use crate::text::call_format::{ARGUMENTS, GAP, ID, ID_CHARACTERS, MAX_INDENT, NAME, QUOTE, SPACE, Unmarked, marker};
use crate::text::channels::{Answer, Channels};
use crate::text::{Reasoning, Text};

/// A tool, and the rule for its arguments.
#[derive(Clone, Default)]
struct Callee<'a> {
    name: &'a str,
    arguments: String,
}

/// The rules for a call of any tool that has no opening.
struct UnmarkedCall {
    alone: String,
    /// With any text before it.
    after_text: String,
}

impl Toolset {
    /// As [`Toolset::grammar`], but with the reasoning, for a model whose replies have channels.
    pub fn grammar_in_channels(
        &self,
        text: &Text,
        channels: Channels,
        lark: &mut Lark,
        reasoning: Option<Reasoning>,
        answer: Option<&str>,
    ) -> Result<String> {
        if !self.format.is_in_channels() {
            // The host's template has another format, whose calls are part of the answer.
            let rule = self.grammar(text, lark, answer)?;
            return Ok(channels.reply(reasoning, Some(Answer::Rule(&rule)), None));
        }
        let callees = self.callees(text, lark)?;
        let calls: Vec<_> = callees.iter().map(|callee| channels.call(callee.name, &callee.arguments)).collect();
        let call = lark.rule(&calls.join(" | "));
        let answer = (self.source.choice == ToolChoice::Auto).then(|| answer.map_or(Answer::AnyText, Answer::Rule));
        Ok(channels.reply(reasoning, answer, Some(&call)))
    }

    /// Adds the rules for a reply, and returns the name of the first. `answer` is what it must be if it is not calls.
    pub fn grammar(&self, text: &Text, lark: &mut Lark, answer: Option<&str>) -> Result<String> {
        let format = self.format;
        let must_call = self.source.choice != ToolChoice::Auto;
        ensure!(
            answer.is_none() || must_call || !format.opening.is_empty(),
            Unsupported,
            "this model writes calls as bare JSON, which cannot be told from a constrained answer; \
             leave out one of them, or set tool_choice"
        );
        let callees = self.callees(text, lark)?;
        let unmarked = format.unmarked.as_ref().map(|unmarked| unmarked_call(unmarked, &callees, text, lark));
        let any_text = format!("{}?", Lark::TEXT);
        if let Some(UnmarkedCall { alone, after_text }) = unmarked.as_ref().filter(|_| format.opening.is_empty()) {
            let announcement = text.marker(format.announcement).map(Lark::token);
            return Ok(lark.rule(&match (announcement, must_call) {
                (Some(announcement), true) => format!("{announcement}? {alone}"),
                (Some(announcement), false) => format!("{any_text} ({announcement} {alone})? | {after_text}"),
                (None, true) => alone.clone(),
                (None, false) => format!("{any_text} | {after_text}"),
            }));
        }

        let fixed = |parts: &[&str]| spell(parts, &Callee::default(), text);
        let calls: Vec<_> = callees.iter().map(|callee| spell(format.call, callee, text)).collect();
        let call = lark.rule(&calls.join(" | "));
        let is_single = !self.source.parallel || matches!(self.source.choice, ToolChoice::Named(_));
        let more = match &unmarked {
            _ if is_single || format.between.is_empty() => String::new(),
            Some(unmarked) => format!(r#"({} {call} | "\n" {})*"#, fixed(format.between), unmarked.alone),
            None => format!("({} {call})*", fixed(format.between)),
        };
        let calls = lark.rule(&format!("{} {call} {more} {}", fixed(format.first), fixed(format.last)));
        let opening = fixed(&[format.opening]);
        let or_unmarked = unmarked.map_or(String::new(), |unmarked| format!("| {} {more}", unmarked.after_text));
        let body = match answer {
            _ if must_call => format!("{opening} {calls}"),
            Some(answer) => format!("{opening} {calls} | {answer}"),
            None if marker(text, format.opening).is_some() => format!("{any_text} ({opening} {calls})? {or_unmarked}"),
            None => format!("{any_text} | {} {calls} {or_unmarked}", lark.until(&any_text, format.opening)),
        };
        Ok(lark.rule(&body))
    }

    /// A tool that no arguments fit is left out, since a host cannot mend the tools of others.
    fn callees(&self, text: &Text, lark: &mut Lark) -> Result<Vec<Callee<'_>>> {
        let quote_token = marker(text, QUOTE);
        let mut callees = Vec::new();
        let mut first_error = None;
        for tool in &self.callable {
            let notation = Notation::of_call(self.format, quote_token, &tool.tagged_types);
            match lark.arguments(&tool.schema, notation) {
                Ok(arguments) => callees.push(Callee { name: &tool.name, arguments }),
                Err(error) => first_error = first_error.or(Some(error.within(&tool.name))),
            }
            crate::interrupt::check()?;
        }
        match first_error {
            Some(error) if callees.is_empty() => Err(error),
            _ => Ok(callees),
        }
    }
}

fn unmarked_call(unmarked: &Unmarked, callees: &[Callee], text: &Text, lark: &mut Lark) -> UnmarkedCall {
    let mut any_of = |ways: &[&[&str]]| {
        let ways: Vec<_> = ways.iter().map(|way| spell(way, &Callee::default(), text)).collect();
        lark.terminal(&ways.join(" | "))
    };
    let before_name = any_of(unmarked.before_name);
    let after_name = any_of(unmarked.after_name);
    let mut alone = Vec::new();
    let mut after_text = Vec::new();
    for callee in callees {
        let head = lark.terminal(&format!("{before_name} {} {after_name}", Lark::literal(callee.name)));
        let optional_end = spell(unmarked.optional_end, callee, text);
        let rest = lark.rule(&format!("{} ({optional_end})?", spell(unmarked.rest, callee, text)));
        alone.push(format!("{head} {rest}"));
        after_text.push(format!("{} {rest}", lark.shortest(&format!("{}? {head}", Lark::TEXT))));
    }
    UnmarkedCall { alone: lark.rule(&alone.join(" | ")), after_text: lark.rule(&after_text.join(" | ")) }
}

fn spell(parts: &[&str], callee: &Callee, text: &Text) -> String {
    let spell_part = |&part: &&str| match part {
        NAME => Lark::literal(callee.name),
        ID => format!("/[a-zA-Z0-9]{{{ID_CHARACTERS}}}/"),
        ARGUMENTS => callee.arguments.clone(),
        SPACE | GAP => format!(r"/ |\n {{0,{MAX_INDENT}}}/?"),
        _ => marker(text, part).map_or_else(|| Lark::literal(part), Lark::token),
    };
    if parts.is_empty() { Lark::NOTHING.to_owned() } else { parts.iter().map(spell_part).collect::<Vec<_>>().join(" ") }
}
