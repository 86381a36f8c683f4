//! How each family writes its tool calls. One description gives both the grammar and the reader.

use serde_json::Value;

use super::Text;
use super::channels::{CHANNEL, MESSAGE};

pub const NAME: &str = "{name}";
pub const ID: &str = "{id}";
/// Mistral's templates take no other length of id.
pub const ID_CHARACTERS: usize = 9;
pub const ARGUMENTS: &str = "{arguments}";
/// The rest of a header in [`super::channels`], up to and with the token that ends it.
pub const REST_OF_HEADER: &str = "{header}";
/// Nothing, a space, or a new line with some spaces. The first is usually a space, and the second nothing.
pub const SPACE: &str = "{space}";
pub const GAP: &str = "{gap}";
pub const MAX_INDENT: usize = 8;
/// Around a tool's result.
pub const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];
/// The token around a string in [`Syntax::BareKeys`].
pub const QUOTE: &str = "<|\"|>";
/// Around an argument in [`Syntax::Tags`].
pub const TAG_START: &str = "<parameter=";
pub const TAG_NAME_END: &str = ">\n";
pub const TAG_END: &str = "\n</parameter>\n";
/// As Python and as JSON spell them. Templates print constants as Python does, so models write both.
pub const CONSTANTS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

pub fn python_constant(value: &Value) -> Option<&'static str> {
    let in_json = matches!(value, Value::Null | Value::Bool(_)).then(|| value.to_string())?;
    CONSTANTS.iter().find(|(_, other)| *other == in_json).map(|(in_python, _)| *in_python)
}

/// How a call's arguments are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Json,
    /// `<parameter=name>`, the value on lines of its own, `</parameter>`. Strings have no quotes.
    Tags,
    /// `{name:value}`, with strings between quote tokens.
    BareKeys,
    /// `name=value, name=value`, as in Python.
    Keywords,
}

/// Calls are `opening first call (between call)* last`. Each part is text or, if the model has one for it, a token.
pub struct Format {
    /// What the model's template has in it.
    signs: &'static [&'static str],
    /// A control token that may come before the calls.
    pub announcement: &'static str,
    /// Empty if all calls are unmarked.
    pub opening: &'static str,
    pub first: &'static [&'static str],
    pub call: &'static [&'static str],
    /// Empty if the template takes only one call.
    pub between: &'static [&'static str],
    pub last: &'static [&'static str],
    pub syntax: Syntax,
    /// Whether its models may leave out the space after JSON's commas and colons.
    pub may_be_compact: bool,
    pub unmarked: Option<Unmarked>,
}

/// The ways in which models write a call with no opening. Text is taken for a call only once it has gone through one
/// way to begin, the name of a tool, and one way to go on.
pub struct Unmarked {
    pub before_name: &'static [&'static [&'static str]],
    pub after_name: &'static [&'static [&'static str]],
    pub rest: &'static [&'static str],
    pub optional_end: &'static [&'static str],
}

/// For a template that knows no tools: the first message describes them, and this way of calling them.
pub const DESCRIBED: Format = Format {
    signs: &[],
    announcement: "",
    opening: "<tool_call>",
    first: &[],
    call: &["\n{\"name\": \"", NAME, "\", \"arguments\": ", ARGUMENTS, "}\n", "</tool_call>"],
    between: &["\n", "<tool_call>"],
    last: &[],
    syntax: Syntax::Json,
    may_be_compact: false,
    unmarked: None,
};

const MISTRAL: Format = Format {
    signs: &["[ARGS]"],
    opening: "[TOOL_CALLS]",
    call: &[NAME, "[ARGS]", ARGUMENTS],
    between: &["[TOOL_CALLS]"],
    ..DESCRIBED
};

const MISTRAL_LIST: Format = Format {
    signs: &["[TOOL_CALLS]["],
    first: &["["],
    call: &["{\"name\": \"", NAME, "\", \"arguments\": ", ARGUMENTS, ", \"id\": \"", ID, "\"}"],
    between: &[", "],
    last: &["]"],
    ..MISTRAL
};

/// The first whose signs a template has is its format.
static FORMATS: [Format; 12] = [
    // Qwen3.5 and Qwen3-Coder.
    Format {
        signs: &["<tool_call>", "<function=", "<parameter="],
        call: &["\n<function=", NAME, ">\n", ARGUMENTS, "</function>\n", "</tool_call>"],
        syntax: Syntax::Tags,
        unmarked: Some(Unmarked {
            before_name: &[&["<function="]],
            after_name: &[&[">\n"]],
            rest: &[ARGUMENTS, "</function>"],
            optional_end: &["\n", "</tool_call>"],
        }),
        ..DESCRIBED
    },
    // Qwen2.5, Qwen3 and Hermes.
    Format { signs: &["<tool_call>", "tools"], ..DESCRIBED },
    // Gemma 4.
    Format {
        signs: &["<|tool_call>call:"],
        opening: "<|tool_call>",
        call: &["call:", NAME, ARGUMENTS, "<tool_call|>"],
        between: &["<|tool_call>"],
        syntax: Syntax::BareKeys,
        ..DESCRIBED
    },
    Format { signs: &["[CALL_ID]", "[ARGS]"], call: &[NAME, "[CALL_ID]", ID, "[ARGS]", ARGUMENTS], ..MISTRAL },
    MISTRAL,
    MISTRAL_LIST,
    Format { signs: &["[TOOL_CALLS] ["], first: &[" ["], ..MISTRAL_LIST },
    // Granite 3.1 to 3.3.
    Format {
        signs: &["<|tool_call|> followed by a JSON list"],
        opening: "<|tool_call|>",
        call: &["{\"name\": \"", NAME, "\", \"arguments\": ", ARGUMENTS, "}"],
        ..MISTRAL_LIST
    },
    // LFM2.
    Format {
        signs: &["List of tools: "],
        opening: "<|tool_call_start|>",
        first: &["["],
        call: &[NAME, "(", ARGUMENTS, ")"],
        between: &[", "],
        last: &["]", "<|tool_call_end|>"],
        syntax: Syntax::Keywords,
        ..DESCRIBED
    },
    // gpt-oss. This is what the reader needs; the grammar is that of its channels.
    Format {
        signs: &[CHANNEL, "<|call|>", "functions."],
        opening: "to=functions.",
        call: &[NAME, REST_OF_HEADER, ARGUMENTS],
        between: &[],
        ..DESCRIBED
    },
    // Llama 3.1 and later.
    Format {
        signs: &["ipython", "\"parameters\": "],
        announcement: "<|python_tag|>",
        opening: "",
        call: &["{\"name\": \"", NAME, "\", \"parameters\": ", ARGUMENTS, "}"],
        between: &[],
        may_be_compact: true,
        unmarked: Some(Unmarked {
            before_name: &[
                &["{", GAP, "\"name\":", SPACE, "\""],
                &["{", GAP, "\"type\": \"function\",", SPACE, "\"name\":", SPACE, "\""],
                &["{", GAP, "\"type\":\"function\",", SPACE, "\"name\":", SPACE, "\""],
            ],
            after_name: &[&["\",", SPACE, "\"parameters\":"], &["\",", SPACE, "\"arguments\":"]],
            rest: &[SPACE, ARGUMENTS, GAP, "}"],
            optional_end: &[],
        }),
        ..DESCRIBED
    },
    DESCRIBED,
];

impl Format {
    pub fn of(text: &Text) -> &'static Self {
        let fits = |format: &&Self| format.signs.iter().all(|sign| text.chat_template().contains(sign));
        FORMATS
            .iter()
            .filter(|format| !format.is_in_channels() || text.channels.is_some())
            .find(fits)
            .expect("the last format has no signs")
    }

    pub fn is_in_channels(&self) -> bool {
        self.call.contains(&REST_OF_HEADER)
    }

    /// The text that calls have whatever their tools and arguments are.
    pub fn wording(&self) -> impl Iterator<Item = &'static str> {
        let unmarked = self.unmarked.iter().flat_map(|Unmarked { before_name, after_name, rest, optional_end }| {
            before_name.iter().chain(*after_name).copied().chain([*rest, *optional_end])
        });
        let parts = [self.first, self.call, self.between, self.last].into_iter().chain(unmarked).flatten();
        let is_fixed = |part: &&str| !["", NAME, ID, ARGUMENTS, REST_OF_HEADER, SPACE, GAP].contains(part);
        parts.copied().chain([self.opening]).filter(is_fixed)
    }

    pub fn is_described(&self) -> bool {
        self.signs.is_empty()
    }
}

/// The token for a part of some format, if it is a tag that the model has a token for.
pub fn marker(text: &Text, part: &str) -> Option<u32> {
    let is_tag = part.starts_with(['<', '[']) && part.ends_with(['>', ']']);
    let has_it = |format: &Format| format.opening == part || format.call.contains(&part) || format.last.contains(&part);
    (is_tag && ([QUOTE, CHANNEL, MESSAGE].contains(&part) || FORMATS.iter().any(has_it)))
        .then(|| text.marker(part))
        .flatten()
}

/// Whether the token marks a call or a result.
pub fn is_marker(text: &Text, token: u32) -> bool {
    let spelling = text.vocabulary().spelling(token);
    RESULT_TAGS.contains(&spelling) || marker(text, spelling) == Some(token)
}
