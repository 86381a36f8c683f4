//! Translates GBNF into Lark.
//!
//! GBNF has no lexer, and llguidance is fast only with one. So at first each run of items that leads to no recursion is
//! one lexeme. But a lexeme takes every byte that it can and gives none back, so those that might take a byte from what
//! follows are split, until none might. At worst that leaves single characters, which never do.

mod clashes;
mod reader;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use crate::error::{ensure, error};
use crate::lark::{Count, Lark, Rule, Rules, Symbol, Term, Terms};
use crate::{Result, interrupt};
use clashes::Clashes;
use reader::Node;

/// For making the lexemes. Rules that double each other's length would never end.
const MAX_WORK: u64 = 5_000_000;

/// Adds the grammar to `lark`, and returns the name of its root.
pub fn translate(source: &str, lark: &mut Lark) -> Result<String> {
    let rules = reader::read(source)?;
    let mut grammar = Grammar { parts: Vec::new(), terms: Terms::new() };
    let root = Assembler { rules: &rules, bodies: HashMap::new(), grammar: &mut grammar }.rule("root")?;
    let mut clashes = Clashes::default();
    loop {
        interrupt::check()?;
        let greedy = clashes.find(&grammar.parts, root, &mut grammar.terms);
        if greedy.is_empty() {
            return grammar.write(root, lark);
        }
        for part in greedy {
            grammar.split(part);
        }
    }
}

/// Parts refer to each other by their indices.
#[derive(Clone)]
enum Shape {
    Character,
    Text(String),
    /// A use of a rule is a sequence of its body alone.
    Sequence(Vec<usize>),
    Choice(Vec<usize>),
    Repeat(usize, Count),
}

struct Part {
    shape: Shape,
    /// Set while the lexer takes the whole part.
    lexeme: Option<Term>,
}

impl Part {
    /// The parts that the parser sees in it.
    fn inner(&self) -> &[usize] {
        match &self.shape {
            _ if self.lexeme.is_some() => &[],
            Shape::Sequence(parts) | Shape::Choice(parts) => parts,
            Shape::Repeat(item, _) => std::slice::from_ref(item),
            Shape::Character | Shape::Text(_) => &[],
        }
    }
}

/// The parts that the parser sees from `root`, which is first.
fn reachable(parts: &[Part], root: usize) -> Vec<usize> {
    let mut is_seen = vec![false; parts.len()];
    let mut found = Vec::new();
    let mut waiting = vec![root];
    while let Some(part) = waiting.pop() {
        if !std::mem::replace(&mut is_seen[part], true) {
            found.push(part);
            waiting.extend(parts[part].inner());
        }
    }
    found
}

struct Grammar {
    parts: Vec<Part>,
    terms: Terms,
}

impl Grammar {
    fn add(&mut self, shape: Shape, lexeme: Option<Term>) -> usize {
        self.parts.push(Part { shape, lexeme });
        self.parts.len() - 1
    }

    fn text(&mut self, text: &str) -> usize {
        let lexeme = self.terms.literal(text);
        self.add(if text.chars().count() == 1 { Shape::Character } else { Shape::Text(text.to_owned()) }, Some(lexeme))
    }

    /// It is a lexeme if all its parts are.
    fn group(&mut self, parts: Vec<usize>, is_choice: bool) -> usize {
        if let [only] = parts[..] {
            return only;
        }
        let lexemes: Option<Vec<Term>> = parts.iter().map(|&part| self.parts[part].lexeme).collect();
        let lexeme = lexemes.map(|all| if is_choice { self.terms.any_of(&all) } else { self.terms.sequence(&all) });
        self.add(if is_choice { Shape::Choice(parts) } else { Shape::Sequence(parts) }, lexeme)
    }

    /// Leaves the part to the parser, and the parts within it to the lexer.
    fn split(&mut self, part: usize) {
        if let Shape::Text(text) = self.parts[part].shape.clone() {
            let characters = text.chars().map(|character| self.text(character.encode_utf8(&mut [0; 4]))).collect();
            self.parts[part].shape = Shape::Sequence(characters);
        }
        self.parts[part].lexeme = None;
    }

    fn write(&mut self, root: usize, lark: &mut Lark) -> Result<String> {
        let mut rules = Rules::default();
        let used = reachable(&self.parts, root);
        let rule_of: HashMap<usize, Rule> = used.iter().map(|&part| (part, rules.add(Vec::new()))).collect();
        let symbol = |part: &usize| match self.parts[*part].lexeme {
            Some(lexeme) if lexeme != Term::NO_MATCH => Symbol::Term(lexeme),
            _ => Symbol::Rule(rule_of[part]),
        };
        for part in &used {
            let options = match (&self.parts[*part].shape, self.parts[*part].lexeme) {
                (_, Some(Term::NO_MATCH)) => Vec::new(),
                (Shape::Sequence(items), None) => vec![items.iter().map(symbol).chain([Symbol::Text("")]).collect()],
                (Shape::Choice(options), None) => options.iter().map(|option| vec![symbol(option)]).collect(),
                (Shape::Repeat(item, count), None) => vec![vec![Symbol::Repeat(rule_of[item], *count)]],
                _ => vec![vec![symbol(part)]],
            };
            rules.set(rule_of[part], options);
        }
        let name = rules.write(rule_of[&root], &mut self.terms, lark);
        name.map_err(|_| error!(InvalidArgument, "no text fits it: root, or a rule that it needs, has no way to end"))
    }
}

/// Makes parts of what was read, with the largest lexemes that recursion allows.
struct Assembler<'a> {
    rules: &'a HashMap<&'a str, Node<'a>>,
    bodies: HashMap<&'a str, usize>,
    grammar: &'a mut Grammar,
}

impl<'a> Assembler<'a> {
    fn rule(&mut self, name: &'a str) -> Result<usize> {
        if let Some(&body) = self.bodies.get(name) {
            return Ok(body);
        }
        let node = self.rules.get(name).ok_or_else(|| error!(InvalidArgument, "rule {name:.80} is not defined"))?;
        // Whatever meets the rule while it is being made is recursive, and so is the rule itself.
        let unfinished = self.grammar.add(Shape::Sequence(Vec::new()), None);
        self.bodies.insert(name, unfinished);
        let body = self.node(node)?;
        self.grammar.parts[unfinished].shape = Shape::Sequence(vec![body]);
        self.bodies.insert(name, body);
        Ok(body)
    }

    fn node(&mut self, node: &'a Node<'a>) -> Result<usize> {
        interrupt::check()?;
        ensure!(self.grammar.terms.work() < MAX_WORK, InvalidArgument, "its rules expand to too much text");
        Ok(match node {
            Node::Text(text) => self.grammar.text(text),
            Node::Class(regex) => {
                let lexeme = self.grammar.terms.regex(regex)?;
                self.grammar.add(Shape::Character, Some(lexeme))
            }
            // Each use is a lexeme of its own, so that one can be split while the others stay whole.
            Node::Rule(name) => {
                let body = self.rule(name)?;
                self.grammar.add(Shape::Sequence(vec![body]), self.grammar.parts[body].lexeme)
            }
            Node::Sequence(items) => self.group(items, false)?,
            Node::Choice(options) => self.group(options, true)?,
            Node::Repeat(item, count) => {
                let item = self.node(item)?;
                let lexeme = self.grammar.parts[item].lexeme.map(|item| self.grammar.terms.repeat(item, *count));
                self.grammar.add(Shape::Repeat(item, *count), lexeme)
            }
        })
    }

    fn group(&mut self, nodes: &'a [Node<'a>], is_choice: bool) -> Result<usize> {
        let parts = nodes.iter().map(|node| self.node(node)).collect::<Result<Vec<_>>>()?;
        let is_lexeme = |part: &usize| self.grammar.parts[*part].lexeme.is_some();
        let runs: Vec<&[usize]> = parts.chunk_by(|one, next| is_lexeme(one) && is_lexeme(next)).collect();
        let runs = runs.into_iter().map(|run| self.grammar.group(run.to_vec(), is_choice)).collect();
        Ok(self.grammar.group(runs, is_choice))
    }
}
