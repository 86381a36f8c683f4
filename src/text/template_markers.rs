//! Finds the tokens that a chat template writes as structure, though the tokenizer does not call them control tokens.
//!
//! DeepSeek-R1's distills mark `<｜Assistant｜>` as plain text, and many fine-tunes do the same with `<|im_start|>`.

use std::collections::BTreeMap;

use super::{Text, TokenKind, Tokenizer, call_format};

/// A template may put a marker together from a message's role, so that its source does not spell it.
const ROLE_NAMES: [&str; 6] = ["system", "developer", "user", "assistant", "model", "tool"];

/// Where a token that is typed in a chat stays text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Nowhere,
    /// For a tag around a part of a message. A system message may describe it, and the model writes it.
    FromUsersAndTools,
    /// For a token that starts or ends a turn.
    Everywhere,
}

#[derive(Default)]
pub struct TemplateMarkers(BTreeMap<u32, Guard>);

impl TemplateMarkers {
    pub fn find(template: &str, tokenizer: &Tokenizer) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let mut markers = BTreeMap::new();
        for (token, _) in tokenizer.added_spellings(&without_escapes(template)) {
            let spelling = vocabulary.spelling(token);
            // Some vocabularies also add words, and runs of white space or punctuation.
            if letters(spelling).len() < spelling.trim().len() && !letters(spelling).is_empty() {
                let is_tag = partner(spelling).is_some_and(|partner| vocabulary.id(&partner).is_some());
                markers.insert(token, if is_tag { Guard::FromUsersAndTools } else { Guard::Everywhere });
            }
        }
        for token in vocabulary.ids().filter(|&token| vocabulary.kind(token) == TokenKind::Added) {
            let spelling = vocabulary.spelling(token);
            let name = letters(spelling);
            if name.len() < spelling.trim().len() && ROLE_NAMES.iter().any(|role| role.eq_ignore_ascii_case(name)) {
                markers.insert(token, Guard::Everywhere);
            }
        }
        Self(markers)
    }
}

impl Text {
    pub(super) fn guard(&self, token: u32) -> Guard {
        if self.tokenizer.is_control(token) {
            Guard::Everywhere
        } else if self.marks_reasoning(token) || call_format::is_marker(self, token) {
            Guard::FromUsersAndTools
        } else {
            self.template_markers.0.get(&token).copied().unwrap_or(Guard::Nowhere)
        }
    }
}

/// A spelling without the brackets around it.
fn letters(spelling: &str) -> &str {
    spelling.trim_matches(|character: char| !character.is_alphanumeric())
}

/// `</code>` for `<code>`, and the reverse.
fn partner(spelling: &str) -> Option<String> {
    let name = spelling.strip_prefix('<')?;
    Some(name.strip_prefix('/').map_or_else(|| format!("</{name}"), |name| format!("<{name}")))
}

/// A template's strings may spell a character as `\uFF5C`.
fn without_escapes(template: &str) -> String {
    let mut pieces = template.split("\\u");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.get(..4).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?)) {
            Some(character) => {
                plain.push(character);
                plain.push_str(&piece[4..]);
            }
            None => plain.extend(["\\u", piece]),
        }
    }
    plain
}
