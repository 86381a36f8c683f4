use std::collections::BTreeSet;

use super::translate;
use crate::lark::Lark;
use crate::lark::testing::Language;

const LETTERS: [char; 3] = ['a', 'b', 'é'];
const RULES: [&str; 3] = ["root", "x", "y"];
const LONGEST: usize = 5;

fn to_lark(gbnf: &str) -> crate::Result<String> {
    let mut lark = Lark::default();
    let root = translate(gbnf, &mut lark)?;
    Ok(lark.starting_with(&root))
}

enum Item {
    Text(String),
    Class(Vec<char>),
    Rule(usize),
    Sequence(Vec<Item>),
    Choice(Vec<Item>),
    Repeat(Box<Item>, usize, Option<usize>),
}

type Sentences = BTreeSet<String>;

fn joined(starts: &Sentences, ends: &Sentences) -> Sentences {
    let all = starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
    all.filter(|text| text.chars().count() <= LONGEST).collect()
}

impl Item {
    fn random(rng: &mut fastrand::Rng, depth: usize) -> Self {
        let letters = |rng: &mut fastrand::Rng, least| {
            (0..rng.usize(least..3)).map(|_| rng.choice(LETTERS).unwrap()).collect::<Vec<_>>()
        };
        let several = |rng: &mut fastrand::Rng| (0..rng.usize(2..4)).map(|_| Self::random(rng, depth - 1)).collect();
        match rng.usize(if depth == 0 { 0..5 } else { 2..11 }) {
            0 | 1 => Self::Text(letters(rng, 0).into_iter().collect()),
            2 => Self::Class(letters(rng, 1)),
            3 | 4 => Self::Rule(rng.usize(..RULES.len())),
            5 | 6 => Self::Sequence(several(rng)),
            7 | 8 => Self::Choice(several(rng)),
            _ => {
                let (least, most) = rng.choice([(0, None), (1, None), (0, Some(1)), (2, Some(3))]).unwrap();
                Self::Repeat(Box::new(Self::random(rng, depth - 1)), least, most)
            }
        }
    }

    fn gbnf(&self) -> String {
        let all = |items: &[Item], between| items.iter().map(Self::gbnf).collect::<Vec<_>>().join(between);
        match self {
            Self::Text(text) => format!("\"{text}\""),
            Self::Class(letters) => format!("[{}]", String::from_iter(letters)),
            Self::Rule(rule) => RULES[*rule].to_owned(),
            Self::Sequence(items) => format!("({})", all(items, " ")),
            Self::Choice(items) => format!("({})", all(items, " | ")),
            Self::Repeat(item, least, most) => {
                item.gbnf() + &Lark::repeats(*least as u64, most.map(|most| most as u64))
            }
        }
    }

    /// Its short sentences, straight from the definition of each operator, given those of the rules so far.
    fn sentences(&self, rules: &[Sentences]) -> Sentences {
        let empty = Sentences::from([String::new()]);
        match self {
            Self::Text(text) => [text.clone()].into(),
            Self::Class(letters) => letters.iter().map(char::to_string).collect(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Sequence(items) => items.iter().fold(empty, |starts, item| joined(&starts, &item.sentences(rules))),
            Self::Choice(items) => items.iter().flat_map(|item| item.sentences(rules)).collect(),
            Self::Repeat(item, least, most) => {
                let once = item.sentences(rules);
                let powers = std::iter::successors(Some(empty), |power| Some(joined(power, &once)));
                powers.take(most.unwrap_or(LONGEST) + 1).skip(*least).flatten().collect()
            }
        }
    }
}

#[test]
fn a_random_grammar_gives_all_of_its_short_sentences_and_no_other() {
    let letters: Sentences = LETTERS.iter().map(char::to_string).chain([String::new()]).collect();
    let texts = (1..LONGEST).fold(letters.clone(), |texts, _| joined(&texts, &letters));
    let mut recursive = 0;
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let bodies = RULES.map(|_| Item::random(&mut rng, 2));
        let gbnf: String =
            RULES.iter().zip(&bodies).map(|(name, body)| format!("{name} ::= {}\n", body.gbnf())).collect();
        let mut expected = vec![Sentences::new(); RULES.len()];
        loop {
            let grown: Vec<Sentences> = bodies.iter().map(|body| body.sentences(&expected)).collect();
            if std::mem::replace(&mut expected, grown) == expected {
                break;
            }
        }
        let Ok(lark) = to_lark(&gbnf) else {
            assert!(expected[0].is_empty(), "{gbnf}");
            continue;
        };
        recursive += usize::from(lark.lines().filter(|line| line.starts_with("rule")).count() > 1);
        let language = Language::of(&lark);
        for text in &texts {
            assert_eq!(language.has(text), expected[0].contains(text), "{text:?} with seed {seed}\n{gbnf}\n{lark}");
        }
    }
    assert!(recursive > 100, "{recursive}");
}

#[test]
fn a_lexeme_takes_no_byte_from_what_follows() {
    let sums = r#"root ::= expr " = ok"
                  expr ::= num (" + " num)* | "(" expr ")"
                  num ::= [0-9]+"#;
    let cases: [(&str, &[&str]); 4] = [
        (sums, &["1 + 2 = ok", "12 = ok", "(1 + 23) = ok"]),
        ("root ::= [a-z]+ more\nmore ::= \"x\" | \"x\" more", &["ax", "xx", "axxbx"]),
        ("root ::= list \" done\"\nlist ::= \"cat\" (\" dog\")* | list \" dog!\"", &["cat done", "cat dog dog! done"]),
        ("root ::= .* \"END\" tail\ntail ::= | \"(\" tail \")\"", &["END", "é EN END END(())"]),
    ];
    for (gbnf, sentences) in cases {
        let language = Language::of(&to_lark(gbnf).unwrap());
        for sentence in sentences {
            assert!(language.has(sentence) && !language.has(&format!("{sentence}?")), "{sentence}");
        }
    }
}

#[test]
fn the_strings_and_numbers_of_a_grammar_for_json_stay_whole_lexemes() {
    let gbnf = r#"
        root   ::= "{" ws (pair ("," ws pair)*)? "}" ws
        pair   ::= string ":" ws value
        value  ::= root | "[" ws (value ("," ws value)*)? "]" ws | string | number | ("true" | "null") ws
        string ::= "\"" ([^"\\] | "\\" ["\\nt])* "\"" ws
        number ::= "-"? [0-9]+ ("." [0-9]+)? ws
        ws     ::= [ \n]{0,20}"#;
    let lark = to_lark(gbnf).unwrap();
    // An expression would stand in a rule only if the lexeme around it had been split.
    assert!(lark.lines().filter(|line| line.starts_with("rule")).all(|line| !line.contains('/')), "{lark}");
    assert!(Language::of(&lark).has("{\"a\\\"\" : [1.5 , {}, true],\n\"b\":\"\"} "));
}
