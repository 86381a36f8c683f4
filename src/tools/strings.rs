//! Terminals for strings that are written as they are, without JSON's quotes and escapes.

use llguidance::regex_to_lark;
use serde_json::Value;

use crate::lark::Lark;

const ANY_TEXT: &str = "/(?s:.*)/";
/// Text in which no line but the first starts with a tag.
const NO_TAG_LINE: &str = r"/([^\n]|\n+[^\n<])*\n*/";

/// The usual spellings of a format. Each fits it, though not all that fits it is here.
fn format_pattern(name: &str) -> Option<String> {
    const DAY: &str = "(0[1-9]|1[0-9]|2[0-8])";
    const LEAP_YEAR: &str = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
    const HOURS_AND_MINUTES: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const LABEL: &str = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    const GROUP: &str = "[0-9a-fA-F]{1,4}";
    const IN_PATH: &str = "([-a-zA-Z0-9._~!$&'()*+,;=:@/?]|%[0-9a-fA-F]{2})*";
    let date =
        format!("([0-9]{{4}}-((0[1-9]|1[0-2])-{DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{LEAP_YEAR}-02-29)");
    let time = format!(r"{HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{HOURS_AND_MINUTES})");
    let host = format!(r"{LABEL}(\.{LABEL})*");
    let groups = |most: usize| format!("({GROUP}(:{GROUP}){{0,{}}})?", most - 1);
    let clock = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    Some(match name {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => format!("P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({clock})?|{clock}|[0-9]+W)"),
        "hostname" => host,
        "email" => format!(r"[-a-zA-Z0-9_+']+(\.[-a-zA-Z0-9_+']+)*@{LABEL}(\.{LABEL})+"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let shortened = (1..7).map(|before| format!("{}::{}", groups(before), groups(7 - before)));
            shortened.chain([format!("{GROUP}(:{GROUP}){{7}}")]).collect::<Vec<_>>().join("|")
        }
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uri" => {
            let place = format!("//({host}(:[0-9]{{1,5}})?)?([/?]{IN_PATH})?|[a-zA-Z0-9+]{IN_PATH}");
            format!("[a-zA-Z][-a-zA-Z0-9+.]*:({place})(#{IN_PATH})?")
        }
        _ => return None,
    })
}

/// `\d` and `\w` are ASCII, as in JSON Schema.
fn whole_match(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(&format!("(?:{pattern})"), "dw"))
}

/// A schema's pattern may match anywhere, unless it has anchors.
fn search(pattern: &str) -> String {
    let anchors = pattern.replace(r"\\", "").replace(r"\^", "").replace(r"\$", "").replace("[^", "");
    let unless = |anchor| if anchors.contains(anchor) { "" } else { ANY_TEXT };
    format!("{} {} {}", unless('^'), whole_match(pattern), unless('$'))
}

struct Lengths {
    least: u64,
    most: Option<u64>,
}

impl Lengths {
    fn of(schema: &Value) -> Self {
        Self { least: schema["minLength"].as_u64().unwrap_or(0), most: schema["maxLength"].as_u64() }
    }

    fn of_each(&self, character: &str) -> String {
        format!("/({character}){}/", Lark::repeats(self.least, self.most))
    }
}

/// What the schema's pattern and format ask for.
fn patterns(schema: &Value) -> Vec<String> {
    let format = schema["format"].as_str().and_then(format_pattern).map(|pattern| whole_match(&pattern));
    schema["pattern"].as_str().map(search).into_iter().chain(format).collect()
}

fn all_of(terminals: &[String]) -> String {
    format!("({})", terminals.join(" & "))
}

/// For a string between tokens.
pub fn bare(schema: &Value) -> String {
    all_of(&[patterns(schema), vec![Lengths::of(schema).of_each("(?s:.)")]].concat())
}

/// For a string that a tag on the next line ends. A lexeme would run over a tag that comes before the string may end,
/// so none may come there.
pub fn before_tag(schema: &Value) -> String {
    if !patterns(schema).is_empty() {
        return all_of(&[bare(schema), NO_TAG_LINE.into()]);
    }
    // An intersection with a long length exhausts the lexer, so the start has either no line end or no bracket.
    let Lengths { least, most } = Lengths::of(schema);
    let rest = Lengths { least: 0, most: most.map(|most| most - least) }.of_each("(?s:.)");
    match least {
        0 => rest,
        _ => format!(r"(/[^\n]{{{least}}}|[^<]{{{}}}[^<\n]/ {rest})", least - 1),
    }
}

/// For a string of Python's, with its quotes.
pub fn single_quoted(schema: &Value) -> String {
    let patterns = patterns(schema);
    let character = if patterns.is_empty() { r#"[^'\\]|\\[\\'"nrt]"# } else { r"[^'\\]" };
    format!(r#"("'" {} "'")"#, all_of(&[patterns, vec![Lengths::of(schema).of_each(character)]].concat()))
}
