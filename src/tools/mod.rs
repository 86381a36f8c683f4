//! Tool calls: offered through the model's template, held to their schemas, and read back in the OpenAI shape.

mod arguments;
mod keywords;
mod reader;
mod writer;

use serde_json::{Value, json};

pub(crate) use reader::{CallReader, call_id};
pub(crate) use writer::{Part, example_call, write_calls};

use crate::Result;
use crate::error::{ensure, error, within};
use crate::lark::Lark;
use crate::text::Reasoning;
use crate::text::Text;
use crate::text::call_format::{ARGUMENTS, Format, ID, NAME, REST_OF_HEADER, marker};
use crate::text::channels::{Answer, Channels};

const MAX_TOOLS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Tools {
    /// A list in the OpenAI shape: `[{"type": "function", "function": {"name", "description", "parameters"}}]`.
    /// Empty stands for those in the session's settings.
    pub json: String,
    pub choice: ToolChoice,
    /// Whether one reply may make several calls.
    pub parallel: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    /// Text, calls, or text and then calls.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    Required,
    /// One call of this tool.
    Named(String),
}

impl Tools {
    /// For a request that has no tools of its own. `None` if it also leaves the choice to its session.
    pub fn of_session(choice: ToolChoice, parallel: bool) -> Option<Self> {
        (choice != ToolChoice::Auto || !parallel).then(|| Self { json: String::new(), choice, parallel })
    }
}

impl ToolChoice {
    /// From OpenAI's `tool_choice`; null is `Auto`.
    pub fn from_json(choice: &Value) -> Result<Self> {
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            _ if choice.is_null() => Ok(Self::Auto),
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) => Ok(Self::Named(name.to_owned())),
            _ => Err(error!(
                InvalidArgument,
                r#"tool_choice must be "auto", "none", "required" or {{"type": "function", "function": {{"name": ...}}}}"#
            )),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object that fits the tool's schema.
    pub arguments: String,
}

impl ToolCall {
    /// In the OpenAI shape.
    pub fn to_json(&self) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

/// Checked tools that a reply may call.
pub(crate) struct Toolset {
    pub source: Tools,
    /// As the template gets them.
    pub offered: Vec<Value>,
    /// Each name, and the schema of its arguments.
    callable: Vec<(String, Value)>,
    format: &'static Format,
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

impl Toolset {
    /// `None` if no call can be made.
    pub fn new(source: Tools, text: &Text) -> Result<Option<Self>> {
        crate::lark::check_size("tools", source.json.len())?;
        let refuse = |cause| error!(InvalidArgument, "tools must be a JSON list: {cause}");
        let mut offered = crate::json::read(&source.json, "the tools", refuse)?;
        crate::json::mend_tools(&mut offered);
        let offered: Vec<Value> = serde_json::from_value(offered).map_err(refuse)?;
        within("the number of tools", offered.len(), usize::from(source.choice == ToolChoice::Required), MAX_TOOLS)?;
        let mut callable: Vec<(String, Value)> = Vec::new();
        for (index, tool) in offered.iter().enumerate() {
            let (name, schema) = read_tool(tool).map_err(|error| error.within(format_args!("tools[{index}]")))?;
            ensure!(callable.iter().all(|(other, _)| *other != name), InvalidArgument, "two tools are named {name}");
            callable.push((name, schema));
        }
        if let ToolChoice::Named(wanted) = &source.choice {
            callable.retain(|(name, _)| name == wanted);
            ensure!(!callable.is_empty(), InvalidArgument, "tool_choice names {wanted:.80?}, which is not in tools");
        }
        let can_call = source.choice != ToolChoice::None && !callable.is_empty();
        Ok(can_call.then(|| Self { source, offered, callable, format: Format::of(text) }))
    }

    /// The text that calls have whatever their tools and arguments are.
    pub fn wording(&self) -> impl Iterator<Item = &'static str> {
        let Format { opening, first, call, between, last, syntax, .. } = self.format;
        let parts = [*first, *call, *between, *last, syntax.wording()].into_iter().flatten().chain([opening]);
        parts.copied().filter(|part| ![NAME, ID, ARGUMENTS, REST_OF_HEADER].contains(part))
    }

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
        let mut calls = Vec::new();
        for (name, schema) in &self.callable {
            let arguments = self.format.syntax.grammar(schema, text, lark).map_err(|error| error.within(name))?;
            calls.push(channels.call(name, &arguments));
        }
        let call = lark.rule(&calls.join(" | "));
        let answer = (self.source.choice == ToolChoice::Auto).then(|| answer.map_or(Answer::AnyText, Answer::Rule));
        Ok(channels.reply(reasoning, answer, Some(&call)))
    }

    /// Adds the rules for a reply, and returns the name of the first. `answer` is what it must be if it is not calls.
    pub fn grammar(&self, text: &Text, lark: &mut Lark, answer: Option<&str>) -> Result<String> {
        let format = self.format;
        ensure!(
            answer.is_none() || self.source.choice != ToolChoice::Auto || !format.opening.starts_with('{'),
            Unsupported,
            "this model writes calls as bare JSON, which cannot be told from a constrained answer; \
             leave out one of them, or set tool_choice"
        );
        let spell = |part: &str| marker(text, part).map_or_else(|| Lark::literal(part), Lark::token);
        let spell_all = |parts: &[&str]| parts.iter().map(|part| spell(part)).collect::<Vec<_>>().join(" ");
        let mut options = Vec::new();
        for (name, schema) in &self.callable {
            let part = |&part: &&str| match part {
                NAME => Ok(Lark::literal(name)),
                ID => Ok("/[a-zA-Z0-9]{9}/".to_owned()),
                ARGUMENTS => format.syntax.grammar(schema, text, lark).map_err(|error| error.within(name)),
                _ => Ok(spell(part)),
            };
            options.push(format.call.iter().map(part).collect::<Result<Vec<_>>>()?.join(" "));
        }
        let call = lark.rule(&options.join(" | "));
        let is_single = !self.source.parallel || matches!(self.source.choice, ToolChoice::Named(_));
        let more = if is_single || format.between.is_empty() {
            String::new()
        } else {
            format!("({} {call})*", spell_all(format.between))
        };
        let calls = lark.rule(&format!("{} {call} {more} {}", spell_all(format.first), spell_all(format.last)));
        let (opening, any_text) = (spell(format.opening), Lark::TEXT);
        let body = match answer {
            _ if self.source.choice != ToolChoice::Auto => format!("{opening} {calls}"),
            Some(answer) => format!("{opening} {calls} | {answer}"),
            None if marker(text, format.opening).is_some() => format!("{any_text}? ({opening} {calls})?"),
            None => {
                let announced = text.marker(format.announcement).map(|token| Lark::token(token) + "?");
                let opened = lark.until(&format!("{any_text}?"), format.opening);
                format!("{any_text}? | {} {opened} {calls}", announced.unwrap_or_default())
            }
        };
        Ok(lark.rule(&body))
    }
}

fn read_tool(tool: &Value) -> Result<(String, Value)> {
    let name = tool["function"]["name"].as_str().filter(|_| tool["type"] == "function");
    let name = name
        .ok_or_else(|| error!(InvalidArgument, r#"a tool is {{"type": "function", "function": {{"name": ...}}}}"#))?;
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_name_byte),
        InvalidArgument,
        "the name {name:.80?} must be 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens or underscores"
    );
    let mut schema = match &tool["function"]["parameters"] {
        Value::Null => json!({"properties": {}}),
        schema @ Value::Object(_) => schema.clone(),
        _ => return Err(error!(InvalidArgument, "parameters must be a JSON Schema")),
    };
    ensure!(
        schema["type"].is_null() || schema["type"] == "object",
        InvalidArgument,
        "parameters must have the type object"
    );
    crate::lark::check_properties(&schema)?;
    schema["type"] = "object".into();
    // A function has no use for arguments that it does not list.
    let lists_all = arguments::is_plain_object(&schema) || schema.as_object().is_some_and(|keys| keys.len() == 1);
    if lists_all && schema["additionalProperties"].is_null() {
        schema["additionalProperties"] = false.into();
        schema["properties"] = schema.get("properties").cloned().unwrap_or_else(|| json!({}));
    }
    Ok((name.to_owned(), schema))
}
