//! Finds the lexemes that might make a sentence impossible.
//!
//! The lexer follows all the lexemes that the parser allows at a place, and ends one only when none can take the next
//! byte. So a lexeme is *greedy* if it can run on where it, or another beside it, could end and be followed by that byte.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::{Part, Shape, reachable};
use crate::lark::{ByteSet, Term, Terms};

/// For all rounds together. Past it, every lexeme that can be split counts as greedy.
const MAX_WORK: u64 = 20_000_000;

/// It keeps its answers from one round of splitting to the next.
#[derive(Default)]
pub struct Clashes {
    first_bytes: HashMap<Term, ByteSet>,
    overlaps: HashMap<[Term; 2], bool>,
    runs_past: HashMap<([Term; 2], ByteSet), bool>,
    work: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Point {
    Before(usize),
    After(usize),
}

/// Where the parser may get to without taking a byte. A rule leads back to all its uses, which only allows more.
struct Paths<'a> {
    parts: &'a [Part],
    next: HashMap<Point, Vec<Point>>,
    lexemes: HashMap<Point, Rc<[usize]>>,
    steps: u64,
}

impl<'a> Paths<'a> {
    fn new(parts: &'a [Part], used: &[usize], terms: &Terms) -> Self {
        use Point::{After, Before};
        let mut next: HashMap<Point, Vec<Point>> = HashMap::new();
        let mut link = |from: Point, to: Point| next.entry(from).or_default().push(to);
        for &part in used {
            match (&parts[part].shape, parts[part].lexeme) {
                (_, Some(lexeme)) if terms.may_be_empty_text(lexeme) => link(Before(part), After(part)),
                (_, Some(_)) | (Shape::Character | Shape::Text(_), None) => {}
                (Shape::Sequence(items), None) => {
                    let mut here = Before(part);
                    for &item in items {
                        link(here, Before(item));
                        here = After(item);
                    }
                    link(here, After(part));
                }
                (Shape::Choice(options), None) => {
                    for &option in options {
                        link(Before(part), Before(option));
                        link(After(option), After(part));
                    }
                }
                (&Shape::Repeat(item, count), None) => {
                    link(Before(part), Before(item));
                    link(After(item), After(part));
                    if count.least == 0 {
                        link(Before(part), After(part));
                    }
                    if count.most.is_none_or(|most| most > 1) {
                        link(After(item), Before(item));
                    }
                }
            }
        }
        Self { parts, next, lexemes: HashMap::new(), steps: used.len() as u64 * 10 }
    }

    /// The lexemes that may start at the point, in order.
    fn lexemes_at(&mut self, start: Point) -> Rc<[usize]> {
        if let Some(known) = self.lexemes.get(&start) {
            return known.clone();
        }
        let mut found = Vec::new();
        let mut seen = HashSet::from([start]);
        let mut waiting = vec![start];
        while let Some(point) = waiting.pop() {
            self.steps += 2;
            if let Point::Before(part) = point
                && self.parts[part].lexeme.is_some()
            {
                found.push(part);
            }
            waiting.extend(self.next.get(&point).into_iter().flatten().filter(|&&next| seen.insert(next)));
        }
        found.sort_unstable();
        self.lexemes.entry(start).or_insert(found.into()).clone()
    }
}

impl Clashes {
    /// The greedy lexemes, in order. None is a single character.
    pub fn find(&mut self, parts: &[Part], root: usize, terms: &mut Terms) -> Vec<usize> {
        let used = reachable(parts, root);
        // The lexer takes the whole reply, so nothing follows.
        if parts[root].lexeme.is_some() {
            return Vec::new();
        }
        let can_split = |part: &usize| parts[*part].lexeme.is_some() && !matches!(parts[*part].shape, Shape::Character);
        let mut greedy = match self.search(parts, &used, terms) {
            Some(greedy) => greedy,
            None => (0..parts.len()).collect(),
        };
        greedy.retain(can_split);
        greedy.sort_unstable();
        greedy.dedup();
        greedy
    }

    /// `None` if the work runs out.
    fn search(&mut self, parts: &[Part], used: &[usize], terms: &mut Terms) -> Option<Vec<usize>> {
        let term = |part: usize| parts[part].lexeme.expect("it is a lexeme");
        let mut paths = Paths::new(parts, used, terms);
        let mut greedy = Vec::new();
        // Each is some lexemes that the parser may allow at one place.
        let mut groups = vec![paths.lexemes_at(Point::Before(used[0]))];
        let mut seen = HashSet::new();
        while let Some(group) = groups.pop() {
            if !seen.insert(group.clone()) {
                continue;
            }
            let firsts: Vec<ByteSet> = group.iter().map(|&part| self.first_bytes(term(part), terms)).collect();
            for (&short, &short_first) in group.iter().zip(&firsts) {
                let followers = paths.lexemes_at(Point::After(short));
                let next = followers.iter().map(|&part| self.first_bytes(term(part), terms));
                let next = next.fold(ByteSet::default(), ByteSet::union);
                self.work += std::mem::take(&mut paths.steps) + (followers.len() + group.len() / 8) as u64;
                for (&long, _) in group.iter().zip(&firsts).filter(|(_, first)| first.meets(short_first)) {
                    self.work += 2;
                    if self.work + terms.work() > MAX_WORK {
                        return None;
                    }
                    let pair = [term(long), term(short)];
                    if !matches!(parts[long].shape, Shape::Character) && self.runs_past(pair, next, terms) {
                        greedy.push(long);
                    }
                    // After text that both match, the parser allows what follows either.
                    if long < short && self.overlap(pair, terms) {
                        let mut both = [&followers[..], &paths.lexemes_at(Point::After(long))].concat();
                        both.sort_unstable();
                        both.dedup();
                        self.work += both.len() as u64;
                        groups.push(both.into());
                    }
                }
                groups.push(followers);
            }
        }
        Some(greedy)
    }

    fn first_bytes(&mut self, term: Term, terms: &mut Terms) -> ByteSet {
        *self.first_bytes.entry(term).or_insert_with(|| terms.first_bytes(term))
    }

    fn overlap(&mut self, pair: [Term; 2], terms: &mut Terms) -> bool {
        *self.overlaps.entry(pair).or_insert_with(|| terms.may_overlap(pair[0], pair[1]))
    }

    fn runs_past(&mut self, [long, short]: [Term; 2], next: ByteSet, terms: &mut Terms) -> bool {
        next != ByteSet::default()
            && *self.runs_past.entry(([long, short], next)).or_insert_with(|| terms.may_run_past(long, short, next))
    }
}
