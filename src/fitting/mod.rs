//! Puts a chat into a form that the model's template takes whole.
//!
//! Templates differ in the chats that they take, and many leave out what they do not expect. So the template is first
//! tried on an [`Outline`] of the chat. If it shows all of that, it gets the chat as it is, as in transformers.
//! Otherwise [`Repair`]s are added, mildest first, until it does, and those that prove needless are taken away again.
//!
//! The outline has none of the chat's words, so the same repairs are found turn after turn, and prompts start alike.

mod calls;
mod message;
mod outline;
mod probes;
mod roles;
mod tool_list;

use serde_json::{Map, Value};

use message::{Message, Role};
use outline::Outline;

use crate::text::call_format::Format;
use crate::text::{CONTINUE_VARIABLE, Chat, Text};
use crate::tools::Toolset;
use crate::{Error, ErrorKind, Result, interrupt};

/// What follows a chat's messages in its prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptEnd {
    /// The chat is only read.
    Nothing,
    NewReply,
    /// The last message is the start of the reply.
    RestOfReply,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Repair {
    JoinSystemMessages,
    LateSystemToUser,
    ShortCallIds,
    CompleteTools,
    ArgumentsAsObjects,
    AddEmptyReasoning,
    FillEmptyMessages,
    OneCallAMessage,
    StrayResultsToUser,
    JoinReplies,
    TakeTurns,
    EndWithUser,
    /// The template opens a new reply, and its given start is written after that.
    AppendReplyStart,
    SystemIntoUser,
    TextApartFromCalls,
    PauseBeforeCalls,
    ResultsToUser,
    CallsIntoText,
    DescribeTools,
}

/// Mildest first.
const REPAIRS: [Repair; 19] = [
    Repair::JoinSystemMessages,
    Repair::LateSystemToUser,
    Repair::ShortCallIds,
    Repair::CompleteTools,
    Repair::ArgumentsAsObjects,
    Repair::AddEmptyReasoning,
    Repair::FillEmptyMessages,
    Repair::OneCallAMessage,
    Repair::StrayResultsToUser,
    Repair::JoinReplies,
    Repair::TakeTurns,
    Repair::EndWithUser,
    Repair::AppendReplyStart,
    Repair::SystemIntoUser,
    Repair::TextApartFromCalls,
    Repair::PauseBeforeCalls,
    Repair::ResultsToUser,
    Repair::CallsIntoText,
    Repair::DescribeTools,
];

/// A chat as it is given to the template.
#[derive(PartialEq)]
struct Form {
    messages: Vec<Message>,
    /// `None` if the template is not to be told of any.
    tools: Option<Vec<Value>>,
    appends_reply_start: bool,
}

struct Fitter<'a> {
    text: &'a Text,
    format: &'static Format,
    toolset: Option<&'a Toolset>,
    variables: Map<String, Value>,
    prompt_end: PromptEnd,
}

/// The prompt for a chat. It has every message, or else the chat is refused.
pub fn encode_chat(chat: Chat, prompt_end: PromptEnd, toolset: Option<&Toolset>, text: &Text) -> Result<Vec<u32>> {
    let Chat { messages, variables } = chat;
    let has_no_opening = variables.get("add_generation_prompt") == Some(&Value::Bool(false));
    let prompt_end = if prompt_end == PromptEnd::NewReply && has_no_opening { PromptEnd::Nothing } else { prompt_end };
    let fitter = Fitter { text, format: Format::of(text), toolset, variables, prompt_end };

    let mut messages = Message::list(messages)?;
    if messages.iter().any(|message| message.role == Role::Developer) && !fitter.knows_developers()? {
        roles::developer_to_system(&mut messages);
    }
    let has_tools = toolset.is_some() || messages.iter().any(Message::concerns_tools);
    if has_tools && text.chat_template().contains("message.thinking") {
        for message in &mut messages {
            message.copy_reasoning_to_thinking();
        }
    }

    let repairs = fitter.find_repairs(&Outline::of(&messages))?;
    let form = fitter.repair(messages, &repairs)?;
    let own: Vec<_> = form.messages.iter().map(|message| message.own.clone()).collect();
    let appends_reply_start = form.appends_reply_start;
    let mut chat = fitter.chat(form.messages, form.tools);
    if appends_reply_start {
        let start = chat.messages.pop().expect("the reply's start is a message");
        return text.encode_chat_and_reply_start(&chat, &own, start["content"].as_str().unwrap_or_default());
    }
    if prompt_end == PromptEnd::RestOfReply {
        chat.variables.insert(CONTINUE_VARIABLE.into(), true.into());
    }
    text.encode_edited_chat(&chat, &own)
}

impl Fitter<'_> {
    fn find_repairs(&self, outline: &Outline) -> Result<Vec<Repair>> {
        let form_with = |repairs: &[Repair]| self.repair(outline.messages.clone(), repairs);
        let mut repairs = Vec::new();
        let mut form = form_with(&repairs)?;
        let Some(first_fault) = self.fault_in(&form, outline)? else { return Ok(repairs) };

        loop {
            repairs.push(*REPAIRS.get(repairs.len()).ok_or_else(|| first_fault.clone())?);
            let earlier = std::mem::replace(&mut form, form_with(&repairs)?);
            if form != earlier && self.fault_in(&form, outline)?.is_none() {
                break;
            }
        }
        for index in (0..repairs.len() - 1).rev() {
            let mut fewer = repairs.clone();
            fewer.remove(index);
            let milder = form_with(&fewer)?;
            if milder == form || self.fault_in(&milder, outline)?.is_none() {
                repairs = fewer;
                form = milder;
            }
        }
        Ok(repairs)
    }

    /// Why the template does not take this form of the outline, if it does not.
    fn fault_in(&self, form: &Form, outline: &Outline) -> Result<Option<Error>> {
        match self.check(form, outline) {
            Err(error) if error.kind == ErrorKind::InvalidArgument => Ok(Some(error)),
            outcome => outcome.map(|()| None),
        }
    }

    /// Those that change who speaks come before those that put the speakers in order.
    fn repair(&self, mut messages: Vec<Message>, repairs: &[Repair]) -> Result<Form> {
        interrupt::check()?;
        let has = |repair| repairs.contains(&repair);
        let knows_no_tools = self.format.is_described();
        let reply_start = messages.pop_if(|_| self.prompt_end == PromptEnd::RestOfReply);

        if has(Repair::ShortCallIds) {
            calls::shorten_ids(&mut messages);
        }
        if has(Repair::ArgumentsAsObjects) {
            calls::wrap_arguments(&mut messages);
        }
        if has(Repair::OneCallAMessage) {
            messages = calls::one_call_a_message(messages);
        }
        if knows_no_tools || has(Repair::CallsIntoText) {
            for message in &mut messages {
                calls::move_into_text(message, self.format);
            }
        }
        if knows_no_tools || has(Repair::ResultsToUser) {
            messages = calls::results_to_user(messages, calls::Results::All);
        } else if has(Repair::StrayResultsToUser) {
            messages = calls::results_to_user(messages, calls::Results::WithoutCall);
        }

        let mut tools = self.toolset.map(|toolset| toolset.offered.clone());
        if let Some(tools) = tools.take_if(|_| knows_no_tools || has(Repair::DescribeTools)) {
            tool_list::describe(&tools, self.format, &mut messages);
        }
        if has(Repair::CompleteTools) {
            for tool in tools.iter_mut().flatten() {
                tool_list::complete(tool);
            }
        }

        if has(Repair::JoinSystemMessages) {
            roles::join_system_messages(&mut messages);
        }
        if has(Repair::LateSystemToUser) {
            roles::late_system_to_user(&mut messages);
        }
        if has(Repair::SystemIntoUser) {
            roles::system_into_user(&mut messages);
        }
        if has(Repair::FillEmptyMessages) {
            roles::fill_empty_messages(&mut messages);
        }
        if has(Repair::JoinReplies) {
            messages = roles::join_replies(messages);
        }
        if has(Repair::TakeTurns) {
            messages = roles::in_alternating_turns(messages);
        }
        if has(Repair::EndWithUser) {
            roles::end_with_user(&mut messages);
        }
        if has(Repair::TextApartFromCalls) {
            messages = calls::text_apart_from_calls(messages);
        }
        if has(Repair::PauseBeforeCalls) {
            messages = roles::pause_before_calls(messages);
        }

        let appends_reply_start = reply_start.is_some() && has(Repair::AppendReplyStart);
        messages.extend(reply_start);
        if has(Repair::AddEmptyReasoning) {
            for reply in messages.iter_mut().filter(|message| message.role == Role::Assistant) {
                reply.fields.entry("reasoning_content").or_insert("".into());
            }
        }
        Ok(Form { messages, tools, appends_reply_start })
    }

    fn chat(&self, messages: Vec<Message>, tools: Option<Vec<Value>>) -> Chat {
        let mut variables = self.variables.clone();
        if let Some(tools) = tools {
            // SmolLM3's first template reads the tools only under this name.
            if self.text.chat_template().contains("xml_tools") {
                variables.insert("xml_tools".into(), tools.clone().into());
            }
            variables.insert("tools".into(), tools.into());
        }
        Chat { messages: messages.into_iter().map(Message::into_json).collect(), variables }
    }
}
