//! Reads GBNF.

use std::collections::HashMap;

use crate::error::{ensure, error};
use crate::lark::Count;
use crate::{Error, Result, interrupt};

/// Of brackets and repeats.
const MAX_DEPTH: usize = 100;
const ANY_CHARACTER: &str = "(?s:.)";

pub enum Node<'a> {
    Text(String),
    /// One character, as an expression.
    Class(String),
    Rule(&'a str),
    Sequence(Vec<Node<'a>>),
    Choice(Vec<Node<'a>>),
    Repeat(Box<Node<'a>>, Count),
}

/// The rules by their names.
pub fn read(source: &str) -> Result<HashMap<&str, Node<'_>>> {
    let mut reader = Reader { source, rest: source };
    let mut rules = HashMap::new();
    while !reader.skip_blanks().is_empty() {
        let name = reader.rule_head().ok_or_else(|| reader.fault("expected a name and ::="))?;
        ensure!(rules.insert(name, reader.choice(0)?).is_none(), InvalidArgument, "rule {name:.80} is defined twice");
    }
    Ok(rules)
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn fault(&self, cause: &str) -> Error {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        error!(InvalidArgument, "line {line}: {cause}, at {:?}", self.rest.chars().take(20).collect::<String>())
    }

    fn skip_blanks(&mut self) -> &'a str {
        loop {
            self.rest = self.rest.trim_start();
            if !self.rest.starts_with('#') {
                return self.rest;
            }
            self.take_while(|character| character != '\n');
        }
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn take(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        true
    }

    fn take_symbol(&mut self, symbol: &str) -> bool {
        self.skip_blanks();
        self.take(symbol)
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|character| character.is_ascii_alphanumeric() || "-_".contains(character))
    }

    fn rule_head(&mut self) -> Option<&'a str> {
        let mut ahead = *self;
        let name = ahead.name();
        (!name.is_empty() && ahead.take_symbol("::=")).then(|| {
            *self = ahead;
            name
        })
    }

    fn choice(&mut self, depth: usize) -> Result<Node<'a>> {
        let mut options = vec![self.sequence(depth)?];
        while self.take_symbol("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(Node::Choice(options))
    }

    fn sequence(&mut self, depth: usize) -> Result<Node<'a>> {
        let mut items = Vec::new();
        while !self.skip_blanks().is_empty() && !self.rest.starts_with(['|', ')']) && self.clone().rule_head().is_none()
        {
            let mut item = self.item(depth)?;
            let mut depth = depth;
            while let Some(operator) = self.operator()? {
                depth = self.deeper(depth)?;
                item = Node::Repeat(Box::new(item), operator);
            }
            items.push(item);
        }
        Ok(Node::Sequence(items))
    }

    fn deeper(&self, depth: usize) -> Result<usize> {
        let too_deep = || self.fault(&format!("brackets nest more than {MAX_DEPTH} deep"));
        (depth < MAX_DEPTH).then_some(depth + 1).ok_or_else(too_deep)
    }

    fn item(&mut self, depth: usize) -> Result<Node<'a>> {
        interrupt::check()?;
        if self.take("(") {
            let group = self.choice(self.deeper(depth)?)?;
            return if self.take_symbol(")") { Ok(group) } else { Err(self.fault("expected )")) };
        }
        if self.take("\"") {
            let mut text = String::new();
            while !self.take("\"") {
                text.push(self.character()?);
            }
            return Ok(Node::Text(text));
        }
        if self.take("[") {
            let mut class = String::from(if self.take("^") { "^" } else { "" });
            while !self.take("]") {
                class += &format!("\\x{{{:x}}}", u32::from(self.character()?));
                if !self.rest.starts_with("-]") && self.take("-") {
                    class += &format!("-\\x{{{:x}}}", u32::from(self.character()?));
                }
            }
            return Ok(match &class[..] {
                "" => Node::Choice(Vec::new()),
                "^" => Node::Class(ANY_CHARACTER.into()),
                _ => Node::Class(format!("[{class}]")),
            });
        }
        if self.take(".") {
            return Ok(Node::Class(ANY_CHARACTER.into()));
        }
        match self.name() {
            "" => Err(self.fault("expected a string, a class of characters, a name or (")),
            name => Ok(Node::Rule(name)),
        }
    }

    fn character(&mut self) -> Result<char> {
        let is_escaped = self.take("\\");
        let character = self.rest.chars().next().ok_or_else(|| self.fault("the grammar ends too soon"))?;
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !is_escaped => return Ok(character),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            '\\' | '"' | '[' | ']' | '-' | '^' => return Ok(character),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(self.fault(&format!("\\{character} is not an escape"))),
        };
        let code = self.rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let character = code.and_then(char::from_u32).ok_or_else(|| self.fault("expected the code of a character"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    fn operator(&mut self) -> Result<Option<Count>> {
        for (operator, count) in [("*", Count::ANY), ("+", Count::at_least(1)), ("?", Count::OPTIONAL)] {
            if self.take_symbol(operator) {
                return Ok(Some(count));
            }
        }
        if !self.take("{") {
            return Ok(None);
        }
        let least = self.number();
        let most = if self.take_symbol(",") { self.number() } else { least };
        match least.filter(|_| self.take_symbol("}")) {
            Some(least) if most.is_some_and(|most| most < least) => Err(self.fault("in {m,n}, n is less than m")),
            Some(least) => Ok(Some(Count { least, most })),
            None => Err(self.fault("expected {m}, {m,} or {m,n}")),
        }
    }

    fn number(&mut self) -> Option<u64> {
        self.skip_blanks();
        let digits = self.take_while(|character| character.is_ascii_digit());
        (!digits.is_empty()).then(|| digits.parse().unwrap_or(u64::MAX))
    }
}
