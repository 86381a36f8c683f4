//! Checks a finished value with the `jsonschema` crate.
//!
//! A small schema can make a validator work or recurse without bound, and the crate has no limits of its own. So each
//! reference gets a keyword of ours that counts the work and looks at the stack, and unwinds when either is used up.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use fancy_regex::{Regex, RegexBuilder};
use jsonschema::{Draft, Keyword, PatternOptions, ValidationError};
use serde_json::{Map, Value, json};

use super::ecma;
use super::normalize::normalize_with;
use crate::headroom::claim;
use crate::interrupt;
use crate::system::{ForkSafe, Process};

/// Counted in references followed.
const MAX_WORK: u64 = 1_000_000;
const WORK_TO_COMPILE_PATTERN: u64 = 2000;
const WORK_TO_MATCH_PATTERN: u64 = 10;
/// A quarter of a preparation thread's.
const MAX_STACK_BYTES: usize = 16 << 20;
const MAX_BACKTRACKS: usize = 100_000;
const MAX_PATTERN_BYTES: usize = 8 << 20;
/// The crate keeps all of these at once.
const MAX_NAME_PATTERN_BYTES: usize = 512 << 10;
const CACHED_PATTERNS: usize = 8;
const HEAP_BYTES_PER_BYTE: usize = 256;

/// Our keywords: work to count, and a reference to another document.
const WORK: &str = "x-work";
const ELSEWHERE: &str = "x-elsewhere";

/// Says why `json` does not fit the schema, or why that cannot be told. Call it on a thread of ours with a large stack.
pub fn check(schema: &Value, json: &str) -> Result<(), String> {
    let cannot_tell = |cause: &str| format!("it could not be checked: {cause:.300}");
    let _room = claim(HEAP_BYTES_PER_BYTE * (schema.to_string().len() + json.len()), "checking a reply")
        .map_err(|error| cannot_tell(&error.message))?;
    let value: Value = serde_json::from_str(json).map_err(|cause| format!("it is not valid JSON: {cause}"))?;
    let schema = normalize_with(schema, &add_our_keywords).map_err(|error| cannot_tell(&error.message))?;
    let bounds = rounded_numbers(&schema);
    if rounded_numbers(&value).iter().any(|number| bounds.contains(number)) {
        return Err(cannot_tell("it has a number past 64 bits that is too near one in the schema"));
    }
    fill_statics().map_err(cannot_tell)?;
    catch_unwind(AssertUnwindSafe(|| validate(&schema, &value))).unwrap_or_else(|stopped| {
        Err(cannot_tell(stopped.downcast_ref::<GaveUp>().map_or("the validator failed", |GaveUp(cause)| cause)))
    })
}

/// The bits of the numbers that may have been written as integers past 64 bits, and were rounded as they were read.
fn rounded_numbers(value: &Value) -> HashSet<u64> {
    const ROUNDED: Range<f64> = i64::MAX as f64..1e38;
    match value {
        Value::Array(items) => items.iter().flat_map(rounded_numbers).collect(),
        Value::Object(members) => members.values().flat_map(rounded_numbers).collect(),
        _ => value
            .as_f64()
            .filter(|number| value.is_f64() && ROUNDED.contains(&number.abs()))
            .map(f64::to_bits)
            .into_iter()
            .collect(),
    }
}

#[derive(Clone, Copy)]
enum Statics {
    Empty,
    BeingFilled(Process),
    Filled,
}

/// Has the crate fill its statics. A child that was forked meanwhile would wait for them for ever. They take too long
/// to make a fork wait, as [`crate::system::fill_library_statics`] does, since steps would wait too.
fn fill_statics() -> Result<(), &'static str> {
    static STATICS: ForkSafe<Statics> = ForkSafe::new(Statics::Empty);
    let this_process = Process::current();
    let begun = STATICS.with(|statics| {
        if matches!(statics, Statics::Empty) {
            *statics = Statics::BeingFilled(this_process);
        }
        *statics
    });
    let Statics::BeingFilled(filler) = begun else { return Ok(()) };
    if filler != this_process {
        return Err("this process was forked while the validator was starting");
    }
    let _ = validate(&json!({"prefixItems": [{"format": "date", "type": "null"}]}), &json!([1]));
    STATICS.with(|statics| *statics = Statics::Filled);
    Ok(())
}

fn add_our_keywords(schema: &mut Map<String, Value>) {
    let mut work = 0;
    if let Some(Value::Object(patterns)) = schema.shift_remove("patternProperties") {
        work += WORK_TO_MATCH_PATTERN * patterns.len() as u64;
        let mut translated = Map::new();
        for (pattern, inner) in patterns {
            // Two spellings may become one.
            let both = translated.entry(ecma::for_matching(&pattern)).or_insert(true.into());
            *both = if *both == true { inner } else { json!({"allOf": [both, inner]}) };
        }
        schema.insert("patternProperties".to_owned(), translated.into());
    }
    let reference = schema.shift_remove("$ref").map(|reference| match reference.as_str() {
        Some(target) if target.starts_with('#') || is_meta_schema(target) => json!({"$ref": target}),
        _ => json!({ELSEWHERE: reference}),
    });
    // These validate the parts beside them a second time, which doubles the work at each level.
    let repeats_work = schema.contains_key("unevaluatedProperties") || schema.contains_key("unevaluatedItems");
    work += u64::from(reference.is_some() || repeats_work);
    if work > 0 {
        let patterns = schema.get("patternProperties").and_then(Value::as_object).map_or(0, Map::len);
        let counter = json!({WORK: {"to_build": 1 + WORK_TO_COMPILE_PATTERN * patterns as u64, "to_run": work}});
        // A list is followed in order, so the work is counted before it is done.
        let all = schema.entry("allOf").or_insert_with(|| json!([]));
        all.as_array_mut().expect("allOf is a list").splice(..0, [counter].into_iter().chain(reference));
    }
}

/// The crate holds the drafts' own schemas.
fn is_meta_schema(address: &str) -> bool {
    ["http://json-schema.org/", "https://json-schema.org/"].iter().any(|start| address.starts_with(start))
}

fn validate(schema: &Value, value: &Value) -> Result<(), String> {
    let budget =
        Arc::new(Budget { work: AtomicU64::new(0), stack_start: stack_position(), patterns: Mutex::default() });
    let for_patterns = budget.clone();
    let limits = PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS).size_limit(MAX_NAME_PATTERN_BYTES);
    let options = jsonschema::options()
        .offline()
        .with_draft(Draft::Draft202012)
        .should_validate_formats(true)
        .with_pattern_options(limits)
        .with_keyword(WORK, move |_, work, _| {
            budget.spend(work["to_build"].as_u64().unwrap_or_default());
            Ok(Box::new(Work { budget: budget.clone(), work: work["to_run"].as_u64().unwrap_or_default() }))
        })
        .with_keyword(ELSEWHERE, |_, reference, _| Ok(Box::new(ExternalReference { reference: reference.to_string() })))
        .with_keyword("pattern", move |_, pattern, _| {
            let pattern = pattern.as_str().unwrap_or_default().to_owned();
            Ok(Box::new(Pattern { budget: for_patterns.clone(), pattern }))
        });
    let validator = options.build(schema).unwrap_or_else(|cause| give_up(cause.to_string()));
    if validator.is_valid(value) {
        return Ok(());
    }
    let Err(fault) = validator.validate(value) else { give_up("a pattern takes too long to match".to_owned()) };
    let mut shown = fault.instance().to_string();
    if shown.len() > 80 {
        shown = format!("{shown:.60}...");
    }
    let cause = fault.masked_with(shown).to_string();
    Err(match fault.instance_path().as_str() {
        "" => format!("{cause:.300}"),
        place => format!("at {place:.200}: {cause:.300}"),
    })
}

struct GaveUp(String);

/// Unwinding in this way calls no panic hook.
fn give_up(cause: String) -> ! {
    resume_unwind(Box::new(GaveUp(cause)))
}

fn stack_position() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

struct Budget {
    work: AtomicU64,
    stack_start: usize,
    patterns: Mutex<HashMap<String, Regex>>,
}

impl Budget {
    fn spend(&self, work: u64) {
        if self.work.fetch_add(work, Relaxed) > MAX_WORK || interrupt::check().is_err() {
            give_up("the schema takes too much work".to_owned());
        }
        if stack_position().abs_diff(self.stack_start) > MAX_STACK_BYTES {
            give_up("the schema's references nest too deeply".to_owned());
        }
    }
}

struct Work {
    budget: Arc<Budget>,
    work: u64,
}

impl<'i> Keyword<'i> for Work {
    fn validate(&self, _: &'i Value) -> Result<(), ValidationError<'i>> {
        self.budget.spend(self.work);
        Ok(())
    }

    fn is_valid(&self, value: &'i Value) -> bool {
        self.validate(value).is_ok()
    }
}

struct ExternalReference {
    reference: String,
}

impl<'i> Keyword<'i> for ExternalReference {
    fn validate(&self, _: &'i Value) -> Result<(), ValidationError<'i>> {
        give_up(format!("$ref names {}, and other documents are never fetched", self.reference))
    }

    fn is_valid(&self, value: &'i Value) -> bool {
        self.validate(value).is_ok()
    }
}

/// In place of the crate's own, which would compile all of a schema's patterns and keep them.
struct Pattern {
    budget: Arc<Budget>,
    pattern: String,
}

impl Pattern {
    fn matches(&self, text: &str) -> fancy_regex::Result<bool> {
        self.budget.spend(WORK_TO_MATCH_PATTERN);
        let mut cached = self.budget.patterns.lock().unwrap_or_else(PoisonError::into_inner);
        if !cached.contains_key(&self.pattern) {
            self.budget.spend(WORK_TO_COMPILE_PATTERN / 10);
            if cached.len() == CACHED_PATTERNS {
                cached.clear();
            }
            let mut builder = RegexBuilder::new(&ecma::for_matching(&self.pattern));
            let regex = builder.backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_PATTERN_BYTES).build()?;
            cached.insert(self.pattern.clone(), regex);
        }
        cached[&self.pattern].is_match(text)
    }
}

impl<'i> Keyword<'i> for Pattern {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.is_valid(value) {
            return Ok(());
        }
        Err(ValidationError::custom(format!("{:.80} does not match {:.200}", value.to_string(), self.pattern)))
    }

    fn is_valid(&self, value: &'i Value) -> bool {
        let Some(text) = value.as_str() else { return true };
        self.matches(text).unwrap_or_else(|cause| give_up(format!("the pattern {:.80}: {cause}", self.pattern)))
    }
}
