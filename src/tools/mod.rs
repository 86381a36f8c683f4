//! Tool calls: offered through the model's template, held to their schemas, and read back in the OpenAI shape.

mod cursor;
mod grammar;
mod reader;
mod transcriber;
mod writer;

use serde_json::{Value, json};

pub(crate) use reader::{CallReader, NewArguments, call_id};
pub(crate) use writer::{Part, example_call, write_calls};

use crate::Result;
use crate::error::{ensure, error, within};
use crate::schema::TaggedTypes;
use crate::text::Text;
use crate::text::call_format::{Format, Syntax, TAG_END, TAG_START};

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
    /// A JSON object. It fits the tool's schema unless the completion has a `schema_error`.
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
    callable: Vec<Tool>,
    format: &'static Format,
}

struct Tool {
    name: String,
    /// Of its arguments.
    schema: Value,
    /// Empty unless they are written between tags.
    tagged_types: TaggedTypes,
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
        let format = Format::of(text);
        let mut callable: Vec<Tool> = Vec::new();
        for (index, tool) in offered.iter().enumerate() {
            let (name, schema) = read_tool(tool).map_err(|error| error.within(format_args!("tools[{index}]")))?;
            ensure!(callable.iter().all(|other| other.name != name), InvalidArgument, "two tools are named {name}");
            let tagged_types =
                if format.syntax == Syntax::Tags { TaggedTypes::new(&schema)? } else { TaggedTypes::default() };
            callable.push(Tool { name, schema, tagged_types });
        }
        if let ToolChoice::Named(wanted) = &source.choice {
            callable.retain(|tool| tool.name == *wanted);
            ensure!(!callable.is_empty(), InvalidArgument, "tool_choice names {wanted:.80?}, which is not in tools");
        }
        let can_call = source.choice != ToolChoice::None && !callable.is_empty();
        Ok(can_call.then_some(Self { source, offered, callable, format }))
    }

    /// Says why a call's arguments do not fit its tool's schema.
    pub fn check(&self, call: &ToolCall) -> Result<(), String> {
        let Some(Tool { name, schema, .. }) = self.callable.iter().find(|tool| tool.name == call.name) else {
            return Err(format!("no tool is named {:.80?}", call.name));
        };
        crate::schema::check(schema, &call.arguments).map_err(|cause| format!("the call of {name}: {cause}"))
    }

    /// The text that calls have whatever their tools and arguments are.
    pub fn wording(&self) -> impl Iterator<Item = &'static str> {
        let around_arguments = [TAG_START, TAG_END];
        self.format.wording().chain(around_arguments.into_iter().filter(|_| self.format.syntax == Syntax::Tags))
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
    let function = tool["function"].as_object().filter(|_| tool["function"]["parameters"].is_null());
    if let Some((key, _)) = function.into_iter().flatten().find(|(_, value)| value["properties"].is_object()) {
        return Err(error!(InvalidArgument, "{name} has its schema in {key:.80?}; it goes in \"parameters\""));
    }
    let schema = read_parameters(&tool["function"]["parameters"]).map_err(|error| error.within(name))?;
    Ok((name.to_owned(), schema))
}

/// The schema of a tool's arguments, normalized.
fn read_parameters(parameters: &Value) -> Result<Value> {
    let given = match parameters {
        Value::Null => &json!({}),
        Value::Object(_) => crate::schema::recognize(parameters)?,
        _ => return Err(error!(InvalidArgument, "parameters must be a JSON Schema")),
    };
    let mut schema = crate::schema::normalize(given)?;
    let kind = &schema["type"];
    ensure!(
        kind.is_null() || kind == "object" || kind.as_array().is_some_and(|kinds| kinds.contains(&"object".into())),
        InvalidArgument,
        "parameters must have the type object"
    );
    schema["type"] = "object".into();
    // A function has no use for arguments that it does not list.
    let is_empty = |value: &Value| *value == json!({}) || *value == json!([]);
    let says_nothing = |(keyword, value): (&String, &Value)| keyword == "type" || is_empty(value);
    if schema.as_object().is_some_and(|keywords| keywords.iter().all(says_nothing))
        && schema["additionalProperties"].is_null()
    {
        schema["additionalProperties"] = false.into();
    }
    Ok(schema)
}
