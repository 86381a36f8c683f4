//! Expressions for the values of `format`.
//!
//! Validators disagree about the rare forms, such as a leap second or an address without a dot in its domain. These
//! keep to what they all take, and bound every run of digits.

const HEX: &str = "[0-9a-fA-F]";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const SHORT_LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?";
const POINTER: &str = r#"(/([^/~"\\\x00-\x1f]|~[01])*)*"#;

/// None of them matches a character that JSON escapes. `None` for a format that is only an annotation.
pub fn regex(format: &str) -> Option<String> {
    Some(match format {
        "date" => date(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{}T{TIME}", date()),
        "duration" => duration(),
        "email" => {
            let letter = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]";
            let local = format!(r"{letter}{{1,64}}|{letter}(\.?{letter}){{0,31}}");
            format!(r"({local})@(({LABEL}\.){{1,2}}|({SHORT_LABEL}\.){{1,5}})[a-zA-Z]{{2,24}}")
        }
        // A whole name may have 253 characters, and an address 254.
        "hostname" => format!(r"{LABEL}(\.{LABEL}){{0,2}}|{SHORT_LABEL}(\.{SHORT_LABEL}){{0,6}}"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => uuid(HEX, HEX),
        "uri" => uri(""),
        "uri-reference" => format!("{}|{}", uri(""), relative_uri("")),
        "iri" => uri(BEYOND_ASCII),
        "iri-reference" => format!("{}|{}", uri(BEYOND_ASCII), relative_uri(BEYOND_ASCII)),
        "json-pointer" => POINTER.to_owned(),
        "relative-json-pointer" => format!("(0|[1-9][0-9]{{0,8}})(#|{POINTER})"),
        // These are pydantic's own.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        _ => return None,
    })
}

fn date() -> String {
    let year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let fourth = "(0[48]|[2468][048]|[13579][26])";
    let day = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    format!("({year}-{day}|([0-9]{{2}}{fourth}|{fourth}00)-02-29)")
}

/// As in RFC 3339, which skips no unit between two others.
fn duration() -> String {
    let n = "[0-9]{1,6}";
    let seconds = "[0-9]{1,9}S";
    let time = format!("T({n}H({n}M({seconds})?)?|{n}M({seconds})?|{seconds})");
    format!("P(({n}Y({n}M({n}D)?)?|{n}M({n}D)?|{n}D)({time})?|{time}|{n}W)")
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

fn ipv4() -> String {
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    format!(r"({byte}\.){{3}}{byte}")
}

fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut options = vec![format!("({group}:){{7}}{group}"), format!("::(ffff:)?{}", ipv4())];
    for before in 0..=7 {
        let start = if before == 0 { ":".to_owned() } else { format!("({group}:){{{before}}}") };
        let end = if before == 7 { String::new() } else { format!("({group}(:{group}){{0,{}}})?", 6 - before) };
        options.push(format!("{start}:{end}"));
    }
    format!("({})", options.join("|"))
}

const BEYOND_ASCII: &str = r"\x{a0}-\x{d7ff}";

/// A character of any part of a URI, or one of `more`.
fn uri_character(more: &str) -> String {
    format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})")
}

fn query_and_fragment(more: &str) -> String {
    let character = uri_character(&format!(":@/?{more}"));
    format!(r"(\?{character}*)?(#{character}*)?")
}

fn authority_and_path(more: &str) -> String {
    let user = uri_character(&format!(":{more}"));
    let host = format!(r"([a-zA-Z0-9_{more}-]+(\.[a-zA-Z0-9_{more}-]+)*|\[{}\])", ipv6());
    let port = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])";
    let path = uri_character(&format!(":@/{more}"));
    format!("//(({user}+@)?{host}(:{port})?(/{path}*)?|/{path}*)")
}

fn uri(more: &str) -> String {
    let first = uri_character(&format!(":@{more}"));
    let path = uri_character(&format!(":@/{more}"));
    format!("[a-zA-Z][a-zA-Z0-9+.-]*:({}|/?{first}{path}*){}", authority_and_path(more), query_and_fragment(more))
}

fn relative_uri(more: &str) -> String {
    let first = uri_character(&format!("@{more}"));
    let path = uri_character(&format!(":@/{more}"));
    format!("({}|/?({first}+(/{path}*)?)?){}", authority_and_path(more), query_and_fragment(more))
}
