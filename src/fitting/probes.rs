//! Finds out what a template does, by rendering chats that no model will see.

use serde_json::json;

use super::message::{Message, Role};
use super::outline::Outline;
use super::{Fitter, Form, PromptEnd};
use crate::error::ensure;
use crate::text::{CONTINUE_VARIABLE, Chat};
use crate::{ErrorKind, Result};

const ASKED: &str = "@first@";
const ANSWERED: &str = "@second@";
const ADDED: &str = "@third@";

impl Fitter<'_> {
    /// Refuses a form of the outline unless the template shows all of it, and every reply within a turn.
    pub(super) fn check(&self, form: &Form, outline: &Outline) -> Result<()> {
        let before_reply =
            &form.messages[..form.messages.len() - usize::from(self.prompt_end == PromptEnd::RestOfReply)];
        let chat_of = |messages: &[Message]| self.chat(messages.to_vec(), form.tools.clone());
        let (prompt, templated) = if form.appends_reply_start {
            let start = &form.messages[before_reply.len()].text;
            (self.render(chat_of(before_reply), true)? + start, before_reply)
        } else {
            let mut chat = chat_of(&form.messages);
            if self.prompt_end == PromptEnd::RestOfReply {
                chat.variables.insert(CONTINUE_VARIABLE.into(), true.into());
            }
            (self.text.render_chat(&chat)?, &form.messages[..])
        };
        let ends_with_last = outline.check(&prompt)?;

        // Gemma 4's template puts a message's text after the results of its calls, and ends the turn there.
        let last_role = before_reply.last().map(|last| last.role);
        let is_prompted = last_role == Some(Role::User) || (last_role == Some(Role::Tool) && ends_with_last);
        if self.prompt_end != PromptEnd::Nothing && !is_prompted {
            let asked = [Message::new(Role::User, ASKED)];
            let opens_reply = self.opens_reply(chat_of(if before_reply.is_empty() { &asked } else { before_reply }))?;
            ensure!(opens_reply, InvalidArgument, "the chat template cannot begin a reply after this chat");
        }
        let is_second_reply = |pair: &[Message]| {
            pair[0].role == Role::Assistant && pair[0].calls.is_empty() && pair[1].role == Role::Assistant
        };
        ensure!(
            !(templated.windows(2).any(is_second_reply) && self.leaves_second_reply_unopened()?),
            InvalidArgument,
            "the chat template cannot show two of the assistant's messages in a row"
        );
        Ok(())
    }

    fn render(&self, mut chat: Chat, opens_reply: bool) -> Result<String> {
        chat.variables.insert("add_generation_prompt".into(), opens_reply.into());
        self.text.render_chat(&chat)
    }

    /// Whether the template writes the start of a reply after this chat. If not, it can only answer a user or a tool.
    fn opens_reply(&self, chat: Chat) -> Result<bool> {
        Ok(self.render(chat.clone(), true)? != self.render(chat, false)?)
    }

    /// Empty if the template refuses these roles and texts.
    fn probe(&self, messages: &[(&str, &str)], opens_reply: bool) -> Result<String> {
        let messages = messages.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
        match self.render(Chat { messages, variables: self.variables.clone() }, opens_reply) {
            Err(error) if error.kind == ErrorKind::InvalidArgument => Ok(String::new()),
            outcome => outcome,
        }
    }

    /// Gemma 4's template ends the turn after the first, and does not open another.
    fn leaves_second_reply_unopened(&self) -> Result<bool> {
        let chat = [("user", ASKED), ("assistant", ANSWERED), ("assistant", ADDED)];
        let has_openings = self.probe(&chat[..1], true)? != self.probe(&chat[..1], false)?;
        let one = self.probe(&chat[..2], false)?;
        let two = self.probe(&chat, false)?;
        let after_first = |prompt: &str| prompt.split_once(ANSWERED).map(|(_, rest)| rest.to_owned());
        let ending_and_second = after_first(&one).map(|ending| ending + ADDED);
        Ok(has_openings && after_first(&two).zip(ending_and_second).is_some_and(|(got, bare)| got.starts_with(&bare)))
    }

    /// Whether the template shows a developer's message, and neither as a system message nor as one of any other name.
    pub(super) fn knows_developers(&self) -> Result<bool> {
        let shown_as = |role| Ok(self.probe(&[(role, ADDED), ("user", ASKED)], true)?.to_lowercase());
        let developer: String = shown_as("developer")?;
        let is_like_any_other = shown_as("narrator")?.replace("narrator", "developer") == developer;
        Ok(developer.contains(ADDED) && !is_like_any_other && developer != shown_as("system")?)
    }
}
