//! Replies that keep to a form. `cli/tests/cli/replies.rs` has JSON schemas judged by another implementation.

use std::collections::BTreeSet;
use std::time::Duration;

use engine::Constraint::{self, Choices, Gbnf, JsonSchema, Lark, Regex};
use engine::{ErrorKind, Finish, MAX_GRAMMAR_BYTES, Request, Sampling, Speculation};
use serde_json::json;
use testkit::host::{Host, assert_same, chat, folder, request, tokens};
use testkit::tiny;

fn held(constraint: Constraint, max_tokens: usize) -> Request {
    let sampling = Sampling::new(20.0, 0, 1.0, 0.0);
    Request { constraint: Some(constraint), sampling, logprobs: false, ..request(tokens(4, 1), max_tokens) }
}

/// The texts of those of 128 replies that end by themselves.
fn language(host: &Host, constraint: Constraint) -> BTreeSet<String> {
    let mut first = host.run(&Request { n: 128, ..held(constraint, 40) });
    assert!(!matches!(first.finish, Finish::Failed(_)), "{:?}", first.finish);
    let replies = std::mem::take(&mut first.others).into_iter().chain([first]);
    replies.filter(|reply| reply.finish == Finish::EndToken).map(|reply| reply.text).collect()
}

fn optional_properties(count: usize) -> serde_json::Value {
    let properties: serde_json::Map<_, _> = (0..count).map(|n| (format!("p{n}"), json!({"const": 1}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn each_kind_gives_all_of_a_small_language_and_nothing_else() {
    let host = Host::new("llama", |_| ());
    let words = ["", "go", "gone", " é\"/\\\n\x7f", "<|im_end|>"];
    let cases: [(Constraint, &[&str]); 6] = [
        (Choices(words.map(String::from).into()), &words),
        (Regex(r"^[ab]/?([\d&&[^1-9]]&)?$|안".into()), &["a", "b", "a/", "b/", "a0&", "b0&", "a/0&", "b/0&", "안"]),
        (JsonSchema("\u{feff}{\"type\": \"array\", \"items\": {\"type\": \"null\"}, \"maxItems\": 2}\r\n".into()), &["[]", "[null]", "[null, null]"]),
        (Lark("\u{feff}start: pair | \"x\"\r\n\r\npair: \"(\" D \")\"\r\nD: /[12]/\r\n".into()), &["x", "(1)", "(2)"]),
        (Gbnf("\u{feff}# Sums.\r\nroot ::= n (\r\n  \"+\" | \"\\x2d\" # signs\r\n) |\r\n  \"\\u00e9\"{2,3}\r\n\r\nn ::= [^\\x00-0\\x33-\\U0010ffff]\r\n".into()), &["1+", "1-", "2+", "2-", "éé", "ééé"]),
        (Gbnf(r#"root ::= [ab]{1,2} "a" | "<" ( | [\]-]) ">""#.into()), &["aa", "ba", "aaa", "aba", "baa", "bba", "<>", "<]>", "<->"]),
    ];
    for (constraint, expected) in cases {
        assert_eq!(language(&host, constraint), expected.iter().map(|&text| text.into()).collect());
    }
}

#[test]
fn a_recursive_grammar_keeps_its_brackets_balanced() {
    let host = Host::new("llama", |_| ());
    let gbnf = "root ::= \"[\" (item (\",\" gap item)*)? \"]\"\nitem ::= root | [1-9] [0-9]?\ngap ::= \" \"?";
    let lark = "start: \"[\" [item (\",\" \" \"? item)*] \"]\"\nitem: start | /[1-9][0-9]?/";
    for constraint in [Gbnf(gbnf.into()), Lark(lark.into())] {
        let texts = language(&host, constraint);
        assert!(texts.iter().all(|text| serde_json::from_str::<Vec<serde_json::Value>>(text).is_ok()), "{texts:?}");
        assert!(["[[", ", ", ",1"].iter().all(|part| texts.iter().any(|text| text.contains(part))), "{texts:?}");
    }
}

#[test]
fn forced_tokens_take_no_passes_and_a_grammar_is_compiled_once() {
    let host = Host::new("llama", |_| ());
    let properties = json!({"is the ferry on the river": {"type": "boolean"}, "is the man there": {"type": "boolean"}});
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let schema =
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let asked = held(JsonSchema(schema.to_string()), 200);
    let got = host.run(&asked);
    let first = host.stats();
    assert_eq!((&got.finish, got.tokens.last()), (&Finish::EndToken, Some(&tiny::END_TOKEN)));
    assert!(first.batches <= 5 && first.forced_tokens + first.batches == got.tokens.len() as u64, "{first:?}");

    let scored = host.run(&Request { logprobs: true, ..asked.clone() });
    assert!(scored.tokens == got.tokens && host.stats().batches - first.batches <= 6);
    let whole = Request { prompt_logprobs: true, ..request([tokens(4, 1), got.tokens.clone()].concat(), 0) };
    assert_eq!(scored.logprobs, host.run(&whole).prompt_logprobs[3..]);

    let cut = host.run(&Request { max_tokens: Some(7), ..asked });
    assert_eq!((cut.finish, &cut.tokens[..]), (Finish::MaxTokens, &got.tokens[..7]));
    assert_eq!((host.stats().grammar_cache_misses, host.stats().grammar_cache_hits), (1, 2));
}

#[test]
fn reasoning_is_free_and_the_answer_after_it_is_held() {
    for (opening, special) in [("", false), ("<think>\n", true), ("<think>\n\n</think>\n\n", false)] {
        let host = Host::new("llama", |options| {
            tiny::add_markers(folder(options), ["<think>", "</think>"], special);
            options.chat_template = Some(format!("{{{{ messages[0].content + {} }}}}", json!(opening)));
        });
        let asked = Request {
            constraint: Some(Choices(vec!["yes".into(), "no".into()])),
            logit_bias: vec![(320, 50.0), (321, 3.0), (tiny::END_TOKEN, 50.0)],
            n: 8,
            sampling: Sampling::new(2.0, 0, 1.0, 0.0),
            ..chat(&[("user", "Well?")], 3000)
        };
        let got = host.run(&asked);
        assert!(got.others.iter().all(|reply| ["yes", "no"].contains(&&reply.text[..])), "{got:?}");
        assert_eq!(
            got.others.iter().any(|reply| !reply.reasoning.is_empty()),
            !opening.contains("</think>"),
            "{got:?}"
        );
    }
}

#[test]
fn a_faulty_or_explosive_grammar_is_refused_with_its_cause_while_others_go_on() {
    let mut host = Host::new("llama", |_| ());
    let other = [request(tokens(5, 2), 300)];
    let expected = host.run_alone(&other);
    let lines = |count: usize, line: &dyn Fn(usize) -> String| (0..count).map(line).collect::<String>();
    let doubling = lines(60, &|n| format!("r{n} ::= r{0} r{0}\n", n + 1));
    let cases = [
        (Lark("start: start".into()), "allows no token"),
        (Gbnf("root ::= root".into()), "no way to end"),
        (Lark("start: missing".into()), "missing"),
        (Gbnf("root ::= missing".into()), "rule missing is not defined"),
        (Gbnf("a ::= \"a\"".into()), "rule root is not defined"),
        (Gbnf("root ::= \"a\"\n\nb ::= (\"b".into()), "line 3"),
        (Gbnf(format!("root ::= {}", "(".repeat(100_000))), "nest"),
        (Gbnf(format!("root ::= \"a\"{}", "?".repeat(100_000))), "nest"),
        (Lark(format!("start: {}", "(".repeat(100_000))), "lark: "),
        (Lark("start: \"a\" start".into()), "lark: "),
        (Gbnf(format!("root ::= r0\n{doubling}r60 ::= \"a\"")), "gbnf: "),
        (Lark("start: A \" done\"\nA: \"cat\" (\" dog\")*".into()), "more than 16384 bytes"),
        (Gbnf(format!("root ::= \"{}\"{{5}}", "abc def ".repeat(500))), "more than 16384 bytes"),
        (Lark(format!("start: \"{}\" <[1]> start", "abc def ".repeat(50))), "more than 16384 bytes"),
        (
            JsonSchema(
                json!({"type": "array", "items": {"const": "abc def ".repeat(100)}, "minItems": 1000}).to_string(),
            ),
            "in a row",
        ),
        (Regex("(a".into()), "unclosed group"),
        (Regex("(a)\\1".into()), "backreferences"),
        (Regex("((a{1000}){1000}){1000}".into()), "regex: "),
        (JsonSchema("{".into()), "not valid JSON"),
        (JsonSchema("[".repeat(100_000)), "not valid JSON"),
        (JsonSchema("3".into()), "must be an object"),
        (JsonSchema("false".into()), "no value fits it"),
        (JsonSchema(json!({"type": "integer", "minimum": 2, "maximum": 1}).to_string()), "no value fits it"),
        (JsonSchema(json!({"$ref": "#/$defs/absent"}).to_string()), "absent"),
    ];
    host.budget = Some(Duration::from_millis(1));
    let id = host.submit_all(&other)[0];
    let mut got = host.run_all(&cases.iter().map(|(constraint, _)| held(constraint.clone(), 50)).collect::<Vec<_>>());
    assert_eq!(got[0].id, id);
    assert_same(&[got.remove(0)], &expected);
    for (index, (done, (_, words))) in got.iter().zip(cases).enumerate() {
        let Finish::Failed(error) = &done.finish else { panic!("case {index} gave {done:?}") };
        println!("{error}");
        assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains(words), "case {index}: {error}");
        assert!(error.message.len() < 500 && !["limits.", "fuel"].iter().any(|word| error.message.contains(word)));
    }
    let too_long = host.submit(held(Regex("a".repeat(MAX_GRAMMAR_BYTES + 1)), 1)).unwrap_err();
    assert!(too_long.message.contains("the limit is 262144"));
}

#[test]
fn a_rule_that_begins_with_itself_works() {
    let host = Host::new("llama", |_| ());
    for constraint in [Lark("start: start \"a\" | \"b\"".into()), Gbnf("root ::= root \"a\" | \"b\"".into())] {
        let texts = language(&host, constraint);
        assert!(texts.len() > 3 && texts.iter().all(|text| text.trim_end_matches('a') == "b"), "{texts:?}");
    }
}

#[test]
fn the_deepest_grammars_within_the_limit_end_without_harm() {
    let host = Host::new("llama", |_| ());
    let chain = |head: &str, link: &dyn Fn(usize) -> String, last: &dyn Fn(usize) -> String| {
        let mut source = head.to_owned();
        let mut links = 0;
        while source.len() < MAX_GRAMMAR_BYTES - 200 {
            source += &link(links);
            links += 1;
        }
        source + &last(links)
    };
    let nested = |name: String| format!("{}{name}{}", "(".repeat(12), ")".repeat(12));
    let constraints = [
        Lark(chain("start: a0\n", &|n| format!("a{n:x}:{}\n", nested(format!("a{:x}", n + 1))), &|n| {
            format!("a{n:x}: \"x\"")
        })),
        Lark(chain("start: A0\n", &|n| format!("A{n:X}:A{:X}\n", n + 1), &|n| format!("A{n:X}: \"x\""))),
        Gbnf(chain("root ::= 0\n", &|n| format!("{n:x}::={:x}\n", n + 1), &|n| {
            format!("{n:x} ::= \"x\" | \"x\" root")
        })),
        JsonSchema(chain(r##"{"$ref":"#/d/0","d":{"##, &|n| format!(r##""{n}":{{"$ref":"#/d/{}"}},"##, n + 1), &|n| {
            format!(r#""{n}":{{"const":1}}}}}}"#)
        })),
        JsonSchema(json!({"type": "array", "minItems": 1_000_000_000u64, "maxItems": 2_000_000_000u64}).to_string()),
        Regex("(a|b)*a(a|b){40}".into()),
    ];
    for done in host.run_all(&constraints.map(|constraint| held(constraint, 8))) {
        println!("{:?} {:?}", done.timings.total_us, done.finish);
        match done.finish {
            Finish::Failed(error) => assert_eq!(error.kind, ErrorKind::InvalidArgument, "{error}"),
            _ => assert!(done.text.starts_with(['x', '1', '[', 'a', 'b']), "{}", done.text),
        }
    }
}

#[test]
fn a_long_run_within_the_limit_or_with_a_way_out_is_followed() {
    let host = Host::new("llama", |_| ());
    let long = "abc def ".repeat(2000);
    for constraint in [Choices(vec![long.clone()]), Regex("(abc def ){30,}".into())] {
        let got = host.run(&held(constraint, 20));
        assert!(got.finish == Finish::MaxTokens && long.starts_with(&got.text), "{got:?}");
    }
    let gbnf = "root ::= list \" done\"\nlist ::= \"(\" list \")\" | \"cat\" dogs\ndogs ::= | \" dog\" dogs";
    let texts = language(&host, Gbnf(gbnf.into()));
    assert!(["cat done", "cat dog done", "(cat) done"].iter().all(|text| texts.contains(*text)), "{texts:?}");
}

#[test]
fn an_object_with_very_many_properties_can_be_written_to_its_end() {
    let host = Host::new("llama", |_| ());
    let got = host.run(&Request { n: 8, ..held(JsonSchema(optional_properties(600).to_string()), 2000) });
    assert!(got.others.iter().chain([&got]).all(|reply| reply.finish == Finish::EndToken), "{got:?}");
    assert!(got.others.iter().any(|reply| reply.text.contains(", ")), "{got:?}");
}

#[test]
fn a_draft_that_leads_to_a_fault_and_is_not_taken_changes_nothing() {
    let host = Host::new("llama", |options| options.draft_tokens = Some(4));
    let [a, b, x] = ["a", "b", "#"].map(|text| host.tokenize(text, Default::default()).unwrap()[0]);
    // Whatever the reply has come to, the prompt goes on from there with the banned token.
    let asked = |speculation| Request {
        constraint: Some(Regex("[ab]{1,30}(#(~{1000}){1000000})?".into())),
        logit_bias: vec![(a, 100.0), (x, f32::NEG_INFINITY)],
        speculation: Some(speculation),
        ..request(
            [[b, b, b, a, x], [b, b, a, a, x], [b, a, a, a, x]].concat().into_iter().chain([b, b, b]).collect(),
            12,
        )
    };
    let expected = host.run(&asked(Speculation::Off));
    assert_eq!(expected.text, "a".repeat(12));
    assert_same(&[host.run(&asked(Speculation::Lookup))], &[expected]);
    assert!(host.stats().draft_tokens > 0);
}

#[test]
fn a_grammar_meets_its_limit_at_the_same_token_with_speculation() {
    let host = Host::new("llama", |options| {
        options.draft_model = Some(options.model.clone());
        options.draft_tokens = Some(7);
    });
    // The lexer has to remember the last characters, so nearly every mask adds states to it.
    let regex = r"(?s:[ -~]*([a-m][ -~]{24}|[aeiou -@][ -~]{23}|[b-et-z][ -~]{22})\x7f)";
    let asked = |speculation| Request {
        speculation: Some(speculation),
        logit_bias: vec![(host.tokenize("\x7f", Default::default()).unwrap()[0], f32::NEG_INFINITY)],
        ..held(Regex(regex.into()), 8000)
    };
    let expected = host.run(&asked(Speculation::Off));
    assert!(
        matches!(&expected.finish, Finish::Failed(error) if error.message.contains("intricate")),
        "{:?}",
        expected.finish
    );
    let got = host.run(&asked(Speculation::Draft));
    assert!(host.stats().draft_tokens_accepted > 0);
    assert_eq!((got.finish, got.tokens.len(), got.text), (expected.finish, expected.tokens.len(), expected.text));
}

#[test]
fn the_failure_of_any_reply_is_the_requests() {
    let host = Host::new("llama", |_| ());
    let lark = "start: \"x\" | A \" done\"\nA: \"cat\" (\" dog\")*";
    let run = |seed, n| host.run(&Request { n, seed: Some(seed), ..held(Lark(lark.into()), 9) });
    let is_fine = |seed| run(seed, 1).finish == Finish::EndToken;
    let got = run((0..64).find(|&seed| is_fine(seed) && !is_fine(seed + 1)).unwrap(), 2);
    assert!(matches!(&got.finish, Finish::Failed(error) if error.message.contains("in a row")), "{got:?}");
    assert_eq!((&got.text[..], &got.finish), ("x", &got.others[0].finish));
}

#[test]
fn a_constrained_answer_after_reasoning_keeps_its_white_space() {
    for markers in [["<think>", "</think>"], ["[THINK]", "[/THINK]"]] {
        let host = Host::new("llama", |options| {
            tiny::add_markers(folder(options), markers, false);
            options.chat_template = Some(format!("{{{{ messages[0].content }}}}{}", markers[0]));
        });
        for answer in [" yes", "\nyes", "\n\n\n yes", " ", ""] {
            let constraint = Some(Choices(vec![answer.into()]));
            let got =
                host.run(&Request { constraint, logit_bias: vec![(321, 100.0)], ..chat(&[("user", "Well?")], 20) });
            assert_eq!((got.finish, &got.text[..]), (Finish::EndToken, answer));
        }
    }
}
