//! Turns a request's prompt, joined to its past, into the tokens that the model will see.

use serde_json::Value;

use super::window::{self, Shortened};
use crate::engine::Shared;
use crate::engine::request::{Prompt, Request};
use crate::engine::session::{Dialogue, Past, claim_copy};
use crate::fitting::{PromptEnd, encode_chat};
use crate::text::{Chat, Encode, message_text, text_message};
use crate::tools::Toolset;
use crate::{Error, Result};

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// Whether the reply opens a message of a chat, and does not go on from other text.
    pub starts_message: bool,
    pub dropped_messages: usize,
    pub toolset: Option<Toolset>,
    /// How many of the first tokens an embedding leaves out. It may be more than there are.
    pub unpooled_tokens: usize,
}

impl Shared {
    /// Takes the prompt and any tools out of the request.
    pub fn encode(&self, request: &mut Request, past: Past) -> Result<Encoded> {
        let earlier = match past {
            Past::Chat(dialogue) => return self.encode_dialogue(request, &dialogue),
            Past::Tokens(earlier) => earlier,
        };
        let options = Encode { add_start: earlier.is_empty(), parse_special: request.parse_special };
        let mut unpooled_tokens = 0;
        let new_tokens = match std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())) {
            Prompt::Chat(_) | Prompt::ChatJson(_) => unreachable!("a chat's past holds all of it"),
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) if request.embedding.is_none() && request.documents.is_empty() => {
                self.text.encode(&text, options)?
            }
            Prompt::Text(text) => {
                let default_prompt = self.text.default_prompt.as_ref().map_err(Error::clone)?;
                unpooled_tokens = default_prompt.unpooled_tokens;
                let mut tokens = default_prompt.encode_with(&text, options, &self.text)?;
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
        Ok(Encoded { tokens, starts_message: false, dropped_messages: 0, toolset: None, unpooled_tokens })
    }

    fn encode_dialogue(&self, request: &mut Request, dialogue: &Dialogue) -> Result<Encoded> {
        let toolset = request.tools.take().map(|tools| Toolset::new(tools, &self.text)).transpose()?.flatten();
        let replies = request.embedding.is_none() && request.max_tokens != Some(0);
        let prompt_end = match dialogue.begun {
            Some(_) => PromptEnd::RestOfReply,
            None if replies || !request.continuations.is_empty() => PromptEnd::NewReply,
            None => PromptEnd::Nothing,
        };
        let encode_from = |cut: usize| encode_chat(chat_from(dialogue, cut)?, prompt_end, toolset.as_ref(), &self.text);
        let Shortened { tokens, dropped_messages } = if request.drop_old_turns {
            let context = self.sizes.context_tokens;
            let room = context - window::room_for_reply(request, dialogue, context);
            window::fit(&dialogue.transcript, room - context / 4..=room, encode_from)?
        } else {
            Shortened { tokens: encode_from(0)?, dropped_messages: 0 }
        };
        Ok(Encoded { tokens, starts_message: dialogue.begun.is_none(), dropped_messages, toolset, unpooled_tokens: 0 })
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
    messages.extend(dialogue.begun.iter().map(|begun| Value::clone(&begun.value)));
    Ok(Chat { messages, variables: dialogue.variables.clone() })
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
