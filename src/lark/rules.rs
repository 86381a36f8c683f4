//! A grammar while it is made. Only what can be finished is written, so a reply never walks into a dead end.

use std::collections::{HashMap, HashSet};

use super::{Count, Lark, Term, Terms, Unordered};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rule(usize);

#[derive(Clone)]
pub enum Symbol {
    Text(&'static str),
    /// Some text must fit it.
    Term(Term),
    /// The name of a rule that is already in the Lark.
    Written(String),
    Rule(Rule),
    Repeat(Rule, Count),
    Unordered(Box<Unordered>),
}

impl Symbol {
    /// The rules without which it cannot be written.
    fn needs(&self) -> Vec<Rule> {
        match self {
            Self::Rule(rule) => vec![*rule],
            Self::Repeat(rule, count) if count.least > 0 => vec![*rule],
            Self::Unordered(list) => list.items.iter().filter(|item| item.is_required).map(|item| item.rule).collect(),
            Self::Repeat(..) | Self::Text(_) | Self::Term(_) | Self::Written(_) => Vec::new(),
        }
    }
}

pub type Sequence = Vec<Symbol>;

#[derive(Default)]
pub struct Rules {
    options: Vec<Vec<Sequence>>,
}

impl Rules {
    pub fn add(&mut self, options: Vec<Sequence>) -> Rule {
        self.options.push(options);
        Rule(self.options.len() - 1)
    }

    pub fn set(&mut self, Rule(index): Rule, options: Vec<Sequence>) {
        self.options[index] = options;
    }

    pub fn len(&self) -> usize {
        self.options.len()
    }

    /// For each rule, whether some text fits it.
    fn find_possible(&self) -> Vec<bool> {
        // For each option of each rule: the rule, and how many of its needs are not yet known to be possible.
        let mut unmet = Vec::new();
        let mut users = vec![Vec::new(); self.len()];
        let mut found = Vec::new();
        for (rule, options) in self.options.iter().enumerate() {
            for option in options {
                let needs: Vec<Rule> = option.iter().flat_map(Symbol::needs).collect();
                for &Rule(needed) in needs.iter() {
                    users[needed].push(unmet.len());
                }
                unmet.push((rule, needs.len()));
                found.extend(needs.is_empty().then_some(rule));
            }
        }
        let mut possible = vec![false; self.len()];
        while let Some(rule) = found.pop() {
            if std::mem::replace(&mut possible[rule], true) {
                continue;
            }
            for &option in &users[rule] {
                let (user, count) = &mut unmet[option];
                *count -= 1;
                found.extend((*count == 0).then_some(*user));
            }
        }
        possible
    }

    /// Returns the name of `start`. If no text fits it, the error is a chain of rules that each need the next.
    pub fn write(&self, start: Rule, terms: &mut Terms, lark: &mut Lark) -> Result<String, Vec<Rule>> {
        let possible = self.find_possible();
        let is_possible = |Rule(index): Rule| possible[index];
        if !is_possible(start) {
            return Err(self.impossible_chain(start, is_possible));
        }
        let mut names = HashMap::from([(start, lark.new_rule_name())]);
        let mut waiting = vec![start];
        while let Some(rule) = waiting.pop() {
            let mut name_of = |rule: Rule, lark: &mut Lark| {
                let name = names.entry(rule).or_insert_with(|| {
                    waiting.push(rule);
                    lark.new_rule_name()
                });
                name.clone()
            };
            let mut options = Vec::new();
            for option in &self.options[rule.0] {
                if !option.iter().flat_map(Symbol::needs).all(is_possible) {
                    continue;
                }
                let symbols = option.iter().map(|symbol| match symbol {
                    Symbol::Text(text) => Lark::literal(text),
                    Symbol::Term(term) => terms.write(*term, lark),
                    Symbol::Written(name) => name.clone(),
                    Symbol::Rule(rule) => name_of(*rule, lark),
                    Symbol::Repeat(rule, count) if !is_possible(*rule) || count.most == Some(0) => Lark::NOTHING.into(),
                    Symbol::Repeat(rule, count) => name_of(*rule, lark) + &count.operator(),
                    Symbol::Unordered(list) => {
                        list.write(lark, |rule, lark| is_possible(rule).then(|| name_of(rule, lark)))
                    }
                });
                options.push(symbols.collect::<Vec<_>>().join(" "));
            }
            lark.define(&names[&rule], &options.join(" | "));
        }
        Ok(names[&start].clone())
    }

    fn impossible_chain(&self, start: Rule, is_possible: impl Fn(Rule) -> bool) -> Vec<Rule> {
        let mut seen = HashSet::from([start]);
        let next = |rule: &Rule| {
            let mut needs = self.options[rule.0].iter().flatten().flat_map(Symbol::needs);
            needs.find(|&needed| !is_possible(needed) && seen.insert(needed))
        };
        std::iter::successors(Some(start), next).collect()
    }
}
