//! What a schema's grammar allows, byte by byte. `tests/engine/schemas.rs` has whole requests.

use serde_json::{Value, json};

use super::{check, parse};
use crate::lark::Lark;
use crate::lark::testing::Language;

fn to_lark(schema: &str) -> crate::Result<String> {
    let mut lark = Lark::default();
    let start = lark.json(&parse(schema)?)?;
    Ok(lark.starting_with(&start))
}

/// The validator needs more stack than a test's thread has.
fn checked(schema: &Value, text: &str) -> Result<(), String> {
    crate::system::on_stack(0, || Ok(check(schema, text))).unwrap()
}

/// Each line is a schema, values that fit it, and values that do not, with ` ¦ ` between the three and ` · ` between values.
const ENFORCED: &str = r##"
{"type": "integer"} ¦ 0 · -7 · 9223372036854775807 ¦ 1.5 · "1"
{"type": "number", "minimum": 0, "maximum": 1} ¦ 0 · 1 · 1.0 · 0.85 ¦ 1.01 · -0.1 · 2
{"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1} ¦ 0.5 · 0.0001 ¦ 0 · 0.0 · 1 · 0.99999999999999999
{"type": "number"} ¦ 6.02e23 · -1E-07 · 1e+5 · -0.5 ¦ 1e400 · null
{"type": "number", "minimum": 1e100} ¦ 1e100 · 2.5e200 ¦ 1e99
{"type": "number", "minimum": 1e-25, "maximum": 2e-25} ¦ 0.00000000000000000000000015 ¦ 0
{"type": "integer", "minimum": 0, "maximum": 18446744073709551615} ¦ 18446744073709551615 ¦ -1
{"type": "integer", "minimum": -1.7976931348623157e308, "exclusiveMaximum": 2.5} ¦ 2 · -99 ¦ 3
{"type": "integer", "multipleOf": 7} ¦ 0 · -14 · 7000007 ¦ 8
{"type": "integer", "multipleOf": 0.5} ¦ 3 ¦ 1.5
{"type": "number", "multipleOf": 0.01, "minimum": 0} ¦ 19.99 · 3 ¦ 0.001
{"type": "number", "multipleOf": 0.25} ¦ 1.75 · 2 · -0.5 · 10.50 ¦ 1.1
{"type": "integer", "multipleOf": 20} ¦ 0 · 40 · -1000 ¦ 110 · 2
{"type": "number", "multipleOf": 0.3} ¦ 0.9 · -3 ¦ 1
{"type": "number", "multipleOf": 2.5, "minimum": 1, "maximum": 9} ¦ 2.5 · 5 · 7.5 ¦ 0 · 3 · 10
{"type": "number", "minimum": 1, "exclusiveMinimum": true, "maximum": 2, "exclusiveMaximum": false} ¦ 1.5 · 2 ¦ 1
{"type": "string", "minLength": 2.0, "maxLength": 3} ¦ "é\n" · "\"\\😀" ¦ "a" · "abcd"
{"type": "string", "pattern": "b+c"} ¦ "abbcd" · "\nbc" ¦ "ac"
{"type": "string", "pattern": "^a|b$"} ¦ "ax" · "xb" ¦ "xa" · "bx"
{"type": "string", "pattern": "^(?=.*\\d)(?=.*[A-Z])(?!.* ).{4,8}$"} ¦ "aB3d" ¦ "abcd" · "aB3" · "aB3 d"
{"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"} ¦ "1.5" · "-.5" ¦ "" · "-." · "a"
{"type": "string", "pattern": "^[\\w-.[]+\\/\\:{a}[^]\\u00e9\\ud83d\\ude00$"} ¦ "a-.[/:{a}\né😀" ¦ "é/:{a}xé😀"
{"type": "string", "pattern": "(?i)^ab\\Z"} ¦ "Ab" ¦ "Abc"
{"type": "string", "pattern": "^[\"\\\\]+$"} ¦ "\"\\" ¦ "a"
{"type": "string", "pattern": "^[[:alpha:]]{3}$"} ¦ "abC" ¦ ":]]]" · "a1c"
{"type": "string", "pattern": "^[\\uD83C-\\uD83E][\\uDC00-\\uDFFF]$"} ¦ "😀" ¦ "a"
{"type": "string", "pattern": "^\\S$"} ¦ "a" ¦ " " · "\t"
{"type": "string", "pattern": "^([\\p{L}\\p{Z}\\p{N}_.:/=+\\-@]{1,256})$"} ¦ "é 1" ¦ "" · "a!"
{"type": "string", "pattern": "^(ab|c){9,8000}.{0,8000}$"} ¦ "abcccccccc!" ¦ "abc"
{"type": "object", "patternProperties": {"^[\\p{L}\\p{N}]{1,500}$": {"type": "null"}}} ¦ {} · {"a": null} ¦ {"a": 1}
{"type": "object", "patternProperties": {"^[\\w.]\\W[\\S][^\\D]$": {}}, "additionalProperties": false} ¦ {"a-é1": 1} ¦ {"a_b1": 1} · {"a- 1": 1} · {"a-bc": 1}
{"minimum": 0, "unit": "m"} ¦ 1 ¦ -1
{"const": null, "foo": 1} ¦ null ¦ 1
{"type": "string", "format": "date"} ¦ "2024-02-29" · "2000-02-29" ¦ "2023-02-29" · "1900-02-29" · "2024-04-31"
{"type": "string", "format": "date-time"} ¦ "2024-01-31T23:59:59.5+02:00" ¦ "2024-01-31T23:59:59"
{"type": "string", "format": "time", "pattern": "^\\d\\d:\\d\\d$"} ¦ "09:30" ¦ "09:30:00Z"
{"type": "string", "format": "duration"} ¦ "P1DT2H" · "PT90S" ¦ "P" · "PT"
{"type": "string", "format": "email"} ¦ "a.b+c@d-e.org" ¦ "a..b@c.org" · "a"
{"type": "string", "format": "uri", "maxLength": 2083} ¦ "https://a.b:80/c?d=%20#e" · "urn:x:y" · "file:///a" ¦ "a b" · "/a"
{"type": "string", "format": "ipv6"} ¦ "::" · "::1" · "2001:db8::8:1" ¦ "1::2::3"
{"type": "string", "format": "path"} ¦ "any thing" ¦ 1
{"enum": ["a", "bb", 1, null, [1, {"x": 2}]], "minLength": 2} ¦ "bb" · 1 · null · [1, {"x": 2}] ¦ "a" · 2
{"type": "string", "not": {"enum": ["a", "b"]}} ¦ "c" · "ab" ¦ "a"
{"not": {"type": ["string", "integer", "object", "array"]}} ¦ null · 1.5 ¦ 1 · 1.0 · "a"
{"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": true, "minItems": 2} ¦ ["b", "a"] · [1, "a", "b"] ¦ ["a", "a"] · ["a"]
{"type": "array", "items": {"type": "boolean"}, "uniqueItems": true, "maxItems": 1} ¦ [] · [true] ¦ [true, false]
{"type": "array", "items": [{"type": "null"}, {"const": 1}], "additionalItems": false} ¦ [] · [null, 1] ¦ [1] · [null, 1, 1]
{"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 3, "maxItems": 4} ¦ [1, 2, 2] ¦ [1, 2] · [1, 2, 2, 2, 2]
{"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}, "minContains": 2} ¦ [2, 2] · [1, 2, 1, 2, 1] ¦ [1, 2, 1] · []
{"type": "array", "contains": {"type": "null"}, "maxItems": 2} ¦ [1, null] ¦ [1, 1] · [1, 1, null]
{"type": "array", "allOf": [{"prefixItems": [true]}], "unevaluatedItems": false} ¦ [1] ¦ [1, 2]
{"type": "object", "properties": {"a": {"const": 1}, "b": false}, "required": ["c"]} ¦ {"a": 1, "c": []} · {"c": 1, "d": 2} ¦ {"a": 1} · {"c": 1, "b": 2} · {"c": 1, "a": 2}
{"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2, "maxProperties": 2} ¦ {"a": 1, "c": 1} · {"b": 1, "z": 1} ¦ {"a": 1} · {"a": 1, "b": 1, "c": 1} · {"a": 1, "b": 1, "z": 1}
{"type": "object", "propertyNames": {"pattern": "^[a-c]+$"}, "additionalProperties": {"type": "null"}} ¦ {"ab": null} ¦ {"d": null} · {"a": 1}
{"type": "object", "propertyNames": {"enum": ["a", "b"]}, "properties": {"c": {}}, "required": ["a"]} ¦ {"a": 1, "b": 2} ¦ {"c": 1, "a": 1}
{"type": "object", "patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 5}}, "additionalProperties": false} ¦ {"ab": 5, "a": 1, "b": "x"} ¦ {"ab": 4} · {"ab": "x"} · {"c": 1}
{"type": "object", "allOf": [{"properties": {"a": {}}}], "properties": {"b": {}}, "unevaluatedProperties": false} ¦ {"a": 1, "b": 1} ¦ {"c": 1}
{"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "dependencies": {"a": ["b"], "b": {"required": ["c"]}}} ¦ {} · {"a": 1, "b": 1, "c": 1} ¦ {"a": 1} · {"b": 1}
{"type": "object", "properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]} ¦ {"a": 1} · {"b": 1} ¦ {} · {"a": 1, "b": 1}
{"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3}]} ¦ 2 · 6 ¦ 4
{"type": "object", "properties": {"k": {"enum": ["x", "y"]}}, "required": ["k"], "if": {"properties": {"k": {"const": "x"}}}, "then": {"required": ["t"]}, "else": {"maxProperties": 1}} ¦ {"k": "x", "t": 1} · {"k": "y"} ¦ {"k": "x"} · {"k": "y", "t": 1}
{"type": "array", "items": {"$ref": "#", "maxItems": 1}} ¦ [[[]], []] ¦ [[[], []]] · [1]
{"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/a%20b", "type": "string", "definitions": {"a b": {"type": "null"}}} ¦ null ¦ "a"
{"$id": "https://example.com/r", "anyOf": [{"$ref": "s#n"}, {"$ref": "#t"}], "$defs": {"s": {"$id": "s", "$anchor": "n", "const": 1}, "t": {"id": "#t", "const": 2}}} ¦ 1 · 2 ¦ 3
{"$ref": "list", "$defs": {"i": {"$dynamicAnchor": "i", "type": "null"}, "l": {"$id": "list", "type": "array", "items": {"$dynamicRef": "#i"}, "$defs": {"i": {"$dynamicAnchor": "i"}}}}} ¦ [null] ¦ [1]
{"$schema": "http://json-schema.org/draft-03/schema#", "type": "object", "properties": {"a": {"type": ["null", {"type": "integer", "divisibleBy": 2}], "required": true}}, "extends": {"properties": {"a": {"disallow": "null"}}}} ¦ {"a": 4} ¦ {} · {"a": 3} · {"a": null}
{"type": "object", "properties": {"a": {"$ref": "#/properties/a"}, "b": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": null} ¦ {} ¦ {"b": 1}
{"name": "n", "strict": true, "schema": {"type": "NULL"}} ¦ null ¦ 1
{"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 1}}} ¦ 1 ¦ 2
"##;

/// The same, where only the validator refuses the last values.
const CHECKED: &str = r##"
{"type": "array", "items": {"type": "integer"}, "uniqueItems": true} ¦ [1, 2] ¦ [1, 1]
{"type": "array", "contains": {"const": 1}, "maxContains": 1} ¦ [1, 2] ¦ [1, 1]
{"type": "string", "pattern": "^(a|b)\\1$"} ¦ "aa" ¦ "ab"
{"type": "string", "pattern": "^((?!ab).)*$"} ¦ "ba" ¦ "cab"
{"type": "string", "pattern": "(?<!x)\\by"} ¦ "a y" ¦ "ay"
{"type": "string", "pattern": "^.\\b"} ¦ "a" ¦ "é"
{"type": "string", "format": "regex"} ¦ "a+" ¦ "("
{"type": "integer", "not": {"multipleOf": 2}} ¦ 3 ¦ 4
{"not": {"items": {"type": "null"}}} ¦ [1] ¦ [null]
{"type": "object", "patternProperties": {"^(.)\\1$": {"type": "null"}}} ¦ {"aa": null, "ab": 1} ¦ {"aa": 1}
{"type": "object", "properties": {"s": {"$ref": "http://json-schema.org/draft-07/schema#"}}} ¦ {"s": {"type": "null"}} ¦ {"s": {"type": 1}}
{"type": "object", "properties": {"s": {"$ref": "other.json"}}} ¦ {} ¦ {"s": 1}
"##;

fn hold_to_table(table: &str, is_enforced: bool) {
    let mut rng = fastrand::Rng::with_seed(1);
    for line in table.trim().lines() {
        let [json, good, bad] = line.split(" ¦ ").collect::<Vec<_>>()[..] else { panic!("{line}") };
        let schema = parse(json).unwrap();
        let language = Language::of(&to_lark(json).unwrap_or_else(|error| panic!("{json}: {error}")));
        for text in good.split(" · ") {
            assert_eq!((language.has(text), checked(&schema, text)), (true, Ok(())), "{text} in {json}");
        }
        for text in bad.split(" · ") {
            assert_eq!((language.has(text), checked(&schema, text).is_ok()), (!is_enforced, false), "{text} in {json}");
        }
        for text in (0..8).filter(|_| is_enforced).filter_map(|_| language.sample(&mut rng)) {
            // A grammar cannot keep two unlisted names apart.
            let verdict =
                checked(&schema, &text).or_else(|why| if why.contains("less than 2 prop") { Ok(()) } else { Err(why) });
            assert_eq!(verdict, Ok(()), "{text} in {json}");
        }
    }
}

#[test]
fn the_grammar_enforces_what_it_can() {
    hold_to_table(ENFORCED, true);
}

#[test]
fn the_validator_finds_what_the_grammar_lets_through() {
    hold_to_table(CHECKED, false);
}

#[test]
fn a_number_is_allowed_exactly_when_it_lies_within_random_bounds() {
    let mut rng = fastrand::Rng::with_seed(1);
    let number = |rng: &mut fastrand::Rng| {
        let reach = rng.choice([3, 30, 1200]).unwrap();
        f64::from(rng.i32(-reach..=reach)) / rng.choice([1.0, 10.0, 100.0]).unwrap()
    };
    for _ in 0..60 {
        let [least, most] = [number(&mut rng), number(&mut rng)];
        let [least, most] = [least.min(most), least.max(most) + 2.0];
        let [is_integer, is_open] = [rng.bool(), rng.bool()];
        let [lower, upper] = if is_open { ["exclusiveMinimum", "exclusiveMaximum"] } else { ["minimum", "maximum"] };
        let schema = json!({"type": if is_integer { "integer" } else { "number" }, lower: least, upper: most});
        let language = Language::of(&to_lark(&schema.to_string()).unwrap());
        for value in (0..60).map(|_| number(&mut rng)).chain([least, most]) {
            let is_within = if is_open { least < value && value < most } else { least <= value && value <= most };
            assert_eq!(
                language.has(&value.to_string()),
                is_within && (!is_integer || value.fract() == 0.0),
                "{value} in {schema}"
            );
        }
    }
}

#[test]
fn every_number_runs_out_of_digits() {
    let schemas = [
        json!({"type": "integer"}),
        json!({"type": "integer", "minimum": 5, "multipleOf": 3}),
        json!({"type": "number", "multipleOf": 0.5}),
        json!({"type": "number", "minimum": 0, "maximum": 1}),
        json!({"type": "number", "maximum": 1.7976931348623157e308}),
        json!({}),
    ];
    for schema in schemas {
        let language = Language::of(&to_lark(&schema.to_string()).unwrap());
        for start in ["3", "-3", "0.", "0.5", "1.", "1e", "1e-"] {
            for digit in ["0", "3"] {
                assert!(!language.has(&format!("{start}{}", digit.repeat(20))), "{start}{digit}... in {schema}");
            }
        }
    }
}

#[test]
fn what_is_no_schema_is_refused_with_its_place() {
    let cases = [
        (json!({"def": {"type": "object", "shape": {}}, "type": "object"}), "such as zod"),
        (json!({"_def": {"typeName": "ZodObject"}, "~standard": {"vendor": "zod"}}), "such as zod"),
        (
            json!({"properties": {"a": {"def": {"type": "string"}, "type": "string"}}}),
            "at /properties/a: it is an object",
        ),
        (json!({"Name": "", "Age": 0}), "not a JSON Schema: it has \"Name\""),
        (json!({"title": "", "id": 0}), "not a JSON Schema"),
        (json!({"title": "", "description": ""}), "not a JSON Schema"),
        (json!({"name": "", "items": null}), "not a JSON Schema"),
        (json!({"city": {"type": "string"}}), "not a JSON Schema"),
        (json!({"name": "n", "strict": true}), "not a JSON Schema"),
        (json!({"type": "str"}), "at /type: expected one of"),
        (json!({"properties": {"a": "string"}}), "at /properties/a: expected a schema"),
        (json!({"properties": {"a/b": {"maxLength": -1}}}), "at /properties/a~1b/maxLength: expected a count"),
        (json!({"items": {"pattern": "(a"}}), "at /items/pattern: \"(a\" is not a regular expression"),
        (json!({"items": {"$ref": "#/$defs/absent"}}), "at /items: $ref names \"#/$defs/absent\""),
        (json!({"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}), "none can stand at /a"),
        (json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1}), "no value fits it"),
    ];
    for (schema, words) in cases {
        let message = to_lark(&schema.to_string()).unwrap_err().message;
        assert!(message.contains(words), "{schema}: {message}");
    }
    for schema in [
        json!({}),
        json!(true),
        json!({"description": "Anything.", "x-own": 1}),
        json!({"description": ""}),
        json!({"title": "x", "id": "y"}),
    ] {
        assert!(Language::of(&to_lark(&schema.to_string()).unwrap()).has("[1]"));
    }
}

#[test]
fn a_check_that_would_take_too_long_gives_up_and_says_so() {
    let chain = |links: usize, link: &dyn Fn(Value) -> Value| {
        let next = |index: usize| json!({"$ref": format!("#/$defs/{}", index + 1)});
        let mut definitions: Value = (0..links).map(|index| (index.to_string(), link(next(index)))).collect();
        definitions[links.to_string()] = json!({"type": "string"});
        json!({"$ref": "#/$defs/0", "$defs": definitions})
    };
    let doubling = chain(60, &|next| json!({"allOf": [next, next]}));
    let deep = chain(8000, &|next| next);
    let backtracking = json!({"pattern": "^(a*)*\\1b$"});
    for schema in [doubling, deep, backtracking] {
        let verdict = checked(&schema, &format!("\"{}\"", "a".repeat(60)));
        assert!(verdict.as_ref().err().is_none_or(|why| why.starts_with("it could not be checked")), "{verdict:?}");
    }
}

#[test]
fn an_integer_that_was_rounded_on_reading_is_not_said_to_fit() {
    let schema = parse(r#"{"const": 18446744073709551617}"#).unwrap();
    assert!(checked(&schema, "18446744073709552000").unwrap_err().contains("past 64 bits"));
}
