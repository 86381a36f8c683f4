//! The grammar of a call's arguments in each family's syntax. An object's members may come in any order.
//!
//! Numbers, JSON's strings, and any value whose schema a [`Shape`] cannot say are left to llguidance's JSON compiler.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::shape::{List, Object, Shape, argument_lists, shapes};
use super::strings;
use crate::error::{ensure, error};
use crate::lark::{Item, Lark};
use crate::text::Text;
use crate::text::call_format::{Format, QUOTE, Syntax, marker};
use crate::{Result, interrupt};

pub const TAG_START: &str = "<parameter=";
pub const TAG_NAME_END: &str = ">\n";
pub const TAG_END: &str = "\n</parameter>\n";
/// As Python and as JSON spell them. Templates print constants as Python does, so models write both.
pub const CONSTANTS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

/// A name that the schema does not list. It has only escapes that no other spelling equals.
const OTHER_JSON_KEY: &str = r#"/"([^"\\\x00-\x1f]|\\["\\nrt])*"/"#;
const OTHER_PYTHON_KEY: &str = r"/'[^'\\\x00-\x1f]*'/";
const OTHER_BARE_KEY: &str = r#"/[^\s"':=<>,(){}\[\]][^\n":=<>,(){}]*/"#;

/// How the members of an object are written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keys {
    /// `"name": value`.
    Quoted,
    /// The name, this sign, and the value.
    Bare(char),
    Tags,
}

/// Writes the rules for the arguments of one tool after another.
pub struct ArgumentRules<'a> {
    format: &'static Format,
    quote: Option<u32>,
    /// The schema of the tool whose turn it is, and how many came before it.
    root: &'a Value,
    tool: usize,
    /// The rule for each schema that has been met, by its text and, if it has references, its tool. `None` if no value
    /// fits it.
    known: HashMap<(String, Option<usize>), Option<String>>,
    pub lark: &'a mut Lark,
}

impl<'a> ArgumentRules<'a> {
    pub fn new(format: &'static Format, text: &Text, lark: &'a mut Lark) -> Self {
        Self { format, quote: marker(text, QUOTE), root: &Value::Null, tool: 0, known: HashMap::new(), lark }
    }

    /// Returns the name of the rule.
    pub fn of_tool(&mut self, schema: &'a Value) -> Result<String> {
        self.root = schema;
        self.tool += 1;
        let rule = match self.format.syntax {
            Syntax::Json | Syntax::BareKeys => self.value(schema)?,
            Syntax::Tags => self.any_list_of_arguments(Keys::Tags)?,
            Syntax::Keywords => self.any_list_of_arguments(Keys::Bare('='))?,
        };
        rule.ok_or_else(|| error!(InvalidArgument, "no arguments can fit its parameters"))
    }

    fn any_list_of_arguments(&mut self, keys: Keys) -> Result<Option<String>> {
        let mut options = Vec::new();
        for list in argument_lists(self.root) {
            options.extend(self.members(&list, keys)?);
        }
        Ok(self.any_of(&options))
    }

    fn any_of(&mut self, options: &[String]) -> Option<String> {
        (!options.is_empty()).then(|| self.lark.rule(&options.join(" | ")))
    }

    /// `None` if no value fits, here and below.
    fn value(&mut self, schema: &Value) -> Result<Option<String>> {
        interrupt::check()?;
        let spelled = schema.to_string();
        let tool = spelled.contains("\"$ref\"").then_some(self.tool);
        let key = (spelled, tool);
        if let Some(rule) = self.known.get(&key) {
            return Ok(rule.clone());
        }
        // The schema may refer to itself.
        let name = self.lark.reserve_rule()?;
        self.known.insert(key.clone(), Some(name.clone()));
        let options = self.options(shapes(schema, self.root))?;
        if options.is_empty() {
            self.known.insert(key, None);
            return Ok(None);
        }
        self.lark.define(&name, &options.join(" | "));
        Ok(Some(name))
    }

    fn options(&mut self, shapes: Vec<Shape>) -> Result<Vec<String>> {
        let mut options = Vec::new();
        let mut constants = Vec::new();
        let mut between_quotes = Vec::new();
        let quote = self.quote.filter(|_| self.format.syntax == Syntax::BareKeys);
        for shape in shapes {
            match shape {
                Shape::Constant(Value::String(text)) if quote.is_some() => between_quotes.push(Lark::literal(&text)),
                Shape::String(schema) if quote.is_some() => between_quotes.push(strings::bare(&schema)),
                Shape::Constant(value) => constants.extend(self.spellings(&value)),
                Shape::String(schema) => {
                    options.push(self.json(&schema)?);
                    if self.format.syntax == Syntax::Keywords {
                        options.push(self.lark.terminal(&strings::single_quoted(&schema)));
                    }
                }
                Shape::Number(schema) | Shape::Json(schema) => options.push(self.json(&schema)?),
                Shape::List(list) => options.extend(self.items(&list)?.map(|items| format!(r#""[" {items} "]""#))),
                Shape::Object(object) => {
                    let keys = if self.format.syntax == Syntax::BareKeys { Keys::Bare(':') } else { Keys::Quoted };
                    options.extend(self.members(&object, keys)?.map(|members| format!(r#""{{" {members} "}}""#)));
                }
            }
        }
        if !constants.is_empty() {
            options.push(self.lark.terminal(&Lark::one_of(constants.iter().map(String::as_str))));
        }
        if let Some(quote) = quote.filter(|_| !between_quotes.is_empty()).map(Lark::token) {
            options.push(format!("{quote} {} {quote}", self.lark.terminal(&between_quotes.join(" | "))));
        }
        Ok(options)
    }

    /// As JSON spells a constant, and as Python does where the family has that.
    fn spellings(&self, value: &Value) -> Vec<String> {
        let in_python = match (self.format.syntax, value) {
            (Syntax::Keywords, Value::String(text)) => {
                Some(format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n")))
            }
            (Syntax::Keywords, _) | (Syntax::BareKeys, Value::Null) => python_constant(value).map(str::to_owned),
            _ => None,
        };
        in_python.into_iter().chain([value.to_string()]).collect()
    }

    /// A part of the schema on its own, with what it may refer to.
    fn json(&mut self, schema: &Value) -> Result<String> {
        let spelled = schema.to_string();
        let has_references = spelled.contains("\"$ref\"");
        let key = (format!("%json {spelled}"), has_references.then_some(self.tool));
        if let Some(Some(rule)) = self.known.get(&key) {
            return Ok(rule.clone());
        }
        let mut whole = schema.clone();
        if has_references && schema != self.root {
            whole = json!({"allOf": [whole], "$defs": {"tool": self.root}});
            move_references(&mut whole, "#/$defs/tool");
        }
        let rule = if self.format.may_be_compact { self.lark.json_or_compact(&whole) } else { self.lark.json(&whole) }?;
        self.known.insert(key, Some(rule.clone()));
        Ok(rule)
    }

    /// A comma or a colon, with the space that the family writes after it.
    fn sign(&self, sign: char) -> String {
        match self.format.syntax {
            Syntax::BareKeys => format!("\"{sign}\""),
            _ if self.format.may_be_compact => format!("/{sign} ?/"),
            Syntax::Json | Syntax::Tags | Syntax::Keywords => format!("\"{sign} \""),
        }
    }

    /// What is between a list's brackets.
    fn items(&mut self, list: &List) -> Result<Option<String>> {
        let mut first_items = Vec::new();
        for schema in list.first_items.iter().take(list.most.map_or(usize::MAX, |most| most as usize)) {
            let Some(item) = self.value(schema)? else { break };
            first_items.push(item);
        }
        let count = first_items.len() as u64;
        let has_room = first_items.len() == list.first_items.len() && list.most.is_none_or(|most| most > count);
        let other = if has_room { self.value(&list.other_items)? } else { None };
        if list.least > other.as_ref().map_or(count, |_| list.most.unwrap_or(u64::MAX)) {
            return Ok(None);
        }
        // The first item has no comma before it, so it is always written out.
        first_items.extend(other.clone().filter(|_| count == 0));
        let count = first_items.len() as u64;
        let comma = self.sign(',');
        let mut rest = match other {
            Some(item) if list.most != Some(count) => {
                let repeats = Lark::repeats(list.least.saturating_sub(count), list.most.map(|most| most - count));
                format!("({comma} {item}){repeats}")
            }
            _ => Lark::NOTHING.to_owned(),
        };
        for (index, item) in first_items.iter().enumerate().rev() {
            let before = if index == 0 { "" } else { &comma };
            let optional = if (index as u64) < list.least { "" } else { "?" };
            rest = self.lark.rule(&format!("({before} {item} {rest}){optional}"));
        }
        Ok(Some(rest))
    }

    /// What is between an object's brackets.
    fn members(&mut self, object: &Object, keys: Keys) -> Result<Option<String>> {
        let mut items = Vec::new();
        for member in &object.members {
            let within = |error: crate::Error| error.within(&member.name);
            match self.member_value(&member.schema, keys).map_err(within)? {
                Some(value) => {
                    let rule = self.lark.rule(&format!("{} {value}", self.key(&member.name, keys).map_err(within)?));
                    items.push(Item { rule, is_required: member.is_required });
                }
                None if member.is_required => return Ok(None),
                None => {}
            }
        }
        let other_value = object.others.as_ref().map(|schema| self.member_value(schema, keys)).transpose()?.flatten();
        let other = other_value.map(|value| format!("{} {value}", self.other_key(object, keys)));
        let separator = if keys == Keys::Tags { Lark::NOTHING.to_owned() } else { self.sign(',') };
        Ok(Some(self.lark.in_any_order(items, other.as_deref(), &separator)))
    }

    fn member_value(&mut self, schema: &Value, keys: Keys) -> Result<Option<String>> {
        if keys == Keys::Tags { self.tagged_value(schema) } else { self.value(schema) }
    }

    /// All that comes before a member's value.
    fn key(&self, name: &str, keys: Keys) -> Result<String> {
        Ok(match keys {
            Keys::Quoted => {
                let spellings = self.spellings(&name.into());
                format!("{} {}", Lark::one_of(spellings.iter().map(String::as_str)), self.sign(':'))
            }
            Keys::Bare(sign) => {
                // Any other name could not be told from what is around it.
                let is_clear =
                    !name.is_empty() && !name.contains(sign) && !name.starts_with([' ', '"', '\'', '}', ')']);
                let spelled = if is_clear { name.to_owned() } else { Value::from(name).to_string() };
                Lark::literal(&format!("{spelled}{sign}"))
            }
            Keys::Tags => {
                ensure!(
                    !name.contains(TAG_NAME_END),
                    Unsupported,
                    "this model cannot write a name with {TAG_NAME_END:?}"
                );
                Lark::literal(&format!("{TAG_START}{name}{TAG_NAME_END}"))
            }
        })
    }

    /// As [`ArgumentRules::key`], for any name that the object does not list.
    fn other_key(&mut self, object: &Object, keys: Keys) -> String {
        let names = object.members.iter().map(|member| &member.name[..]);
        let (any, taken): (_, Vec<String>) = match keys {
            Keys::Quoted => {
                let is_python = self.format.syntax == Syntax::Keywords;
                let any =
                    if is_python { format!("({OTHER_JSON_KEY} | {OTHER_PYTHON_KEY})") } else { OTHER_JSON_KEY.into() };
                (any, names.flat_map(|name| self.spellings(&name.into())).collect())
            }
            Keys::Bare(_) | Keys::Tags => (OTHER_BARE_KEY.into(), names.map(str::to_owned).collect()),
        };
        let name = match &taken[..] {
            [] => any,
            taken => format!("({any} & ~{})", Lark::one_of(taken.iter().map(String::as_str))),
        };
        // Each is one lexeme, as a listed name's is, so that neither ends before the other is ruled out.
        match keys {
            Keys::Quoted => format!("{} {}", self.lark.terminal(&name), self.sign(':')),
            Keys::Bare(sign) => self.lark.terminal(&format!("{name} \"{sign}\"")),
            Keys::Tags => {
                self.lark.terminal(&format!("{} {name} {}", Lark::literal(TAG_START), Lark::literal(TAG_NAME_END)))
            }
        }
    }

    /// A value and the tag that ends it. A string has no quotes here, and all within a list or an object is JSON.
    fn tagged_value(&mut self, schema: &Value) -> Result<Option<String>> {
        let shapes = shapes(schema, self.root);
        let is_text = has_bare_text(&shapes);
        let takes_any_text =
            shapes.iter().any(|shape| matches!(shape, Shape::String(only) if *only == json!({"type": "string"})));
        let mut texts = Vec::new();
        let mut others = Vec::new();
        for shape in shapes {
            match shape {
                Shape::String(schema) if is_text => texts.push(strings::before_tag(&schema)),
                Shape::Constant(Value::String(text)) if is_text => texts.push(Lark::literal(&text)),
                Shape::Constant(value) => {
                    texts
                        .extend(python_constant(&value).into_iter().chain([&value.to_string()[..]]).map(Lark::literal));
                }
                _ if takes_any_text => {}
                other => others.push(other),
            }
        }
        let mut options = Vec::new();
        if !texts.is_empty() {
            options.push(self.lark.until(&format!("({})", texts.join(" | ")), TAG_END));
        }
        let others = self.options(others)?;
        options.extend(self.any_of(&others).map(|value| format!("{value} {}", Lark::literal(TAG_END))));
        Ok(self.any_of(&options))
    }
}

/// Whether some of these are strings, and all of those can stand between tags without quotes.
pub fn has_bare_text(shapes: &[Shape]) -> bool {
    let needs_quotes = |shape: &Shape| match shape {
        Shape::Constant(Value::String(text)) => format!("{text}\n").contains(TAG_END),
        Shape::Json(_) => shape.may_hold(&"".into()),
        _ => false,
    };
    shapes.iter().any(Shape::is_string) && !shapes.iter().any(needs_quotes)
}

pub fn python_constant(value: &Value) -> Option<&'static str> {
    let in_json = matches!(value, Value::Null | Value::Bool(_)).then(|| value.to_string())?;
    CONSTANTS.iter().find(|(_, other)| *other == in_json).map(|(in_python, _)| *in_python)
}

/// For a schema whose root has been put at `new_root`.
fn move_references(schema: &mut Value, new_root: &str) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, new_root)),
        Value::Object(keywords) => {
            for (name, value) in keywords {
                match value.as_str().and_then(|reference| reference.strip_prefix('#')) {
                    Some(path) if name == "$ref" => *value = format!("{new_root}{path}").into(),
                    _ => move_references(value, new_root),
                }
            }
        }
        _ => {}
    }
}
