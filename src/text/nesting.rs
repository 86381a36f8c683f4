//! Keeps a template from nesting deeper than the stack can hold. Its interpreter bounds only parentheses and calls.
//!
//! A chain such as `a + b + c` is as deep as it is long, so the source's operators are counted. A loop can wrap a value
//! again and again only through a namespace, so what is assigned to one is copied, to a bounded depth.
//!
//! The same pass over the source makes loops and macros look at the interrupt, as the interpreter has no hook for that.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use crate::interrupt;

/// The name under which templates find [`shallow_copy`].
pub const COPY: &str = "_shallow_copy";
/// The same for [`check_interrupt`].
pub const CHECK: &str = "_check_interrupt";
const MAX_OPERATORS: usize = 8192;
const MAX_DEPTH: usize = 100;

/// The source, with a call of [`COPY`] round each value that it assigns to a namespace, and a call of [`CHECK`] at
/// the start of each loop's and macro's body.
pub fn guarded(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    let mut out = String::with_capacity(source.len());
    let mut copied = 0;
    let mut operators = 0;
    let mut in_target = false;
    let mut has_field = false;
    let mut in_value = false;
    let mut opens_tag = false;
    let mut opens_body = false;
    for token in tokenize(source, false, syntax) {
        let (token, span) = token?;
        let mut insert = |at: u32, text: &[&str]| {
            out.push_str(&source[copied..at as usize]);
            out.extend(text.iter().copied());
            copied = at as usize;
        };
        match token {
            Token::Ident("set") if opens_tag => in_target = true,
            Token::Ident("for" | "macro") if opens_tag => opens_body = true,
            Token::Dot if in_target => has_field = true,
            Token::Pipe => in_target = false,
            Token::Assign if std::mem::take(&mut in_target) && has_field => {
                in_value = true;
                insert(span.end_offset, &[COPY, "(("]);
            }
            Token::BlockEnd => {
                in_target = false;
                has_field = false;
                if std::mem::take(&mut in_value) {
                    insert(span.start_offset, &["))"]);
                }
                // The added tags take over this one's end, and with it what is done to the white space that follows.
                if std::mem::take(&mut opens_body) {
                    insert(span.start_offset, &[" %}{% if ", CHECK, "() %}{% endif "]);
                }
            }
            _ => {}
        }
        opens_tag = matches!(token, Token::BlockStart);
        operators += usize::from(can_deepen(&token));
        if operators > MAX_OPERATORS {
            return Err(Error::new(ErrorKind::SyntaxError, format!("it has over {MAX_OPERATORS} operators")));
        }
    }
    Ok(out + &source[copied..])
}

fn can_deepen(token: &Token) -> bool {
    use Token::*;
    match token {
        Ident(name) => ["and", "or", "not", "in", "is", "if", "elif"].contains(name),
        TemplateData(_) | VariableStart | VariableEnd | BlockStart | BlockEnd => false,
        Str(_) | String(_) | Int(_) | Int128(_) | Float(_) | Comma | Colon | Assign => false,
        BracketClose | ParenClose | BraceClose => false,
        _ => true,
    }
}

pub fn check_interrupt() -> Result<(), Error> {
    interrupt::check().map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.message))
}

pub fn shallow_copy(state: &State, value: Value) -> Result<Value, Error> {
    copy(state, value, 0)
}

fn copy(state: &State, value: Value, depth: usize) -> Result<Value, Error> {
    if value.as_object().is_none() {
        return Ok(value);
    }
    if depth == MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("a value nests over {MAX_DEPTH} levels deep")));
    }
    check_interrupt()?;
    state.consume_fuel(1 + value.len().unwrap_or(0) as u64 / 4)?;
    let inner = |item| copy(state, item, depth + 1);
    if value.kind() != ValueKind::Map {
        return Ok(value.try_iter()?.map(inner).collect::<Result<Vec<_>, _>>()?.into());
    }
    let pairs = value.try_iter()?.map(|key| Ok((inner(key.clone())?, inner(value.get_item(&key)?)?)));
    Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
}
