//! Turns a request's prompt, joined to its past, into the tokens that the model will see.

use serde_json::Value;

use super::roles::in_alternating_turns;
use super::window::{self, Shortened};
use crate::engine::Shared;
use crate::engine::request::{Prompt, Request};
use crate::engine::session::{Dialogue, Past, claim_copy};
use crate::text::{CONTINUE_VARIABLE, Chat, Encode, message_text, text_message};
use crate::tools::{Toolset, encode_chat};
use crate::{ErrorKind, Result};

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// Whether the reply opens a message of a chat, and does not go on from other text.
    pub starts_message: bool,
    pub dropped_messages: usize,
    pub toolset: Option<Toolset>,
}

impl Shared {
    /// Takes the prompt and any tools out of the request.
    pub fn encode(&self, request: &mut Request, past: Past) -> Result<Encoded> {
        let earlier = match past {
            Past::Chat(dialogue) => return self.encode_dialogue(request, &dialogue),
            Past::Tokens(earlier) => earlier,
        };
        let new_tokens = match std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())) {
            Prompt::Chat(_) | Prompt::ChatJson(_) => unreachable!("a chat's past holds all of it"),
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                let options = Encode { add_start: earlier.is_empty(), parse_special: request.parse_special };
                let mut tokens = self.text.encode(&text, options)?;
                if request.embedding.is_some() {
                    tokens.extend(self.text.closing_tokens());
                }
                tokens
            }
        };
        let mut tokens = [&earlier[..], &new_tokens].concat();
        if request.truncate && request.embedding.is_some() {
            self.truncate(&mut tokens);
        }
        Ok(Encoded { tokens, starts_message: false, dropped_messages: 0, toolset: None })
    }

    fn encode_dialogue(&self, request: &mut Request, dialogue: &Dialogue) -> Result<Encoded> {
        let toolset = request.tools.take().map(|tools| Toolset::new(tools, &self.text)).transpose()?.flatten();
        let opens_reply = dialogue.begun.is_none() && request.embedding.is_none() && request.max_tokens != Some(0);
        let encode_from = |cut: usize| self.render(chat_from(dialogue, cut)?, toolset.as_ref(), opens_reply);
        let Shortened { tokens, dropped_messages } = if request.drop_old_turns {
            let context = self.sizes.context_tokens;
            let room = context - window::room_for_reply(request, dialogue, context);
            window::fit(&dialogue.transcript, room - context / 4..=room, encode_from)?
        } else {
            Shortened { tokens: encode_from(0)?, dropped_messages: 0 }
        };
        Ok(Encoded { tokens, starts_message: dialogue.begun.is_none(), dropped_messages, toolset })
    }

    /// A chat is given to the template as it is, unless the template takes only a user and an assistant in turn.
    fn render(&self, chat: Chat, toolset: Option<&Toolset>, opens_reply: bool) -> Result<Vec<u32>> {
        let continues = chat.variables.contains_key(CONTINUE_VARIABLE);
        let speaks_unprompted = opens_reply && chat.messages.last().is_some_and(|last| last["role"] == "assistant");
        let as_it_is = encode_chat(&chat, toolset, &self.text);
        let needs_turns = match &as_it_is {
            Err(error) => error.kind == ErrorKind::InvalidArgument,
            Ok(_) => speaks_unprompted && !self.text.opens_replies(),
        };
        let Some(messages) = needs_turns.then(|| in_alternating_turns(chat.messages, continues)).flatten() else {
            return as_it_is;
        };
        let in_turns = encode_chat(&Chat { messages, variables: chat.variables }, toolset, &self.text);
        in_turns.or_else(|error| if error.kind == ErrorKind::InvalidArgument { as_it_is } else { Err(error) })
    }
}

/// The chat without the transcript's first `cut` messages.
fn chat_from(dialogue: &Dialogue, cut: usize) -> Result<Chat> {
    let kept = || dialogue.persona.messages.iter().chain(window::kept_by(&dialogue.transcript, cut));
    let _room = claim_copy(kept().map(|message| message.bytes).sum(), kept().count())?;
    let mut messages: Vec<Value> = kept().map(|message| Value::clone(&message.value)).collect();
    if !dialogue.state.is_empty() {
        add_state(&mut messages, &dialogue.state)?;
    }
    let mut variables = dialogue.variables.clone();
    if let Some(begun) = &dialogue.begun {
        messages.push(Value::clone(&begun.value));
        variables.insert(CONTINUE_VARIABLE.into(), true.into());
    }
    Ok(Chat { messages, variables })
}

/// The state goes before the words that are being answered, or where there are none, in their place. Templates differ
/// in what they do with a late system message, and some leave it out.
fn add_state(messages: &mut Vec<Value>, state: &str) -> Result<()> {
    let is_in_a_call = |message: &Value| message["role"] == "tool" || crate::text::has_calls(message);
    match messages.iter_mut().rfind(|message| !is_in_a_call(message)).filter(|last| last["role"] == "user") {
        Some(last) => last["content"] = format!("{state}\n\n{}", message_text(last)?).into(),
        None => messages.push(text_message("user", state.to_owned())),
    }
    Ok(())
}
