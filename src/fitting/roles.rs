//! Repairs of who speaks when. None loses any text.

use super::message::{Message, Role};

/// Stands for a speaker who said nothing.
pub const SILENCE: &str = "...";

fn count_leading_system(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role.is_system()).count()
}

pub fn developer_to_system(messages: &mut [Message]) {
    for message in messages.iter_mut().filter(|message| message.role == Role::Developer) {
        message.role = Role::System;
    }
}

/// Those that the chat starts with become one.
pub fn join_system_messages(messages: &mut Vec<Message>) {
    let count = count_leading_system(messages);
    if count > 1 {
        for next in messages.drain(1..count).collect::<Vec<_>>() {
            messages[0].join(next);
        }
    }
}

pub fn late_system_to_user(messages: &mut [Message]) {
    let first_late = count_leading_system(messages);
    for message in messages[first_late..].iter_mut().filter(|message| message.role.is_system()) {
        message.role = Role::User;
    }
}

/// The system message becomes the start of the user's first.
pub fn system_into_user(messages: &mut Vec<Message>) {
    join_system_messages(messages);
    let Some(first) = messages.first_mut().filter(|first| first.role.is_system()) else { return };
    first.role = Role::User;
    if messages.get(1).is_some_and(|next| next.role == Role::User) {
        let next = messages.remove(1);
        messages[0].join(next);
    }
}

pub fn fill_empty_messages(messages: &mut [Message]) {
    for message in messages.iter_mut().filter(|message| message.text.is_empty() && message.calls.is_empty()) {
        message.text = SILENCE.into();
    }
}

/// The assistant's messages in a row become one, as far as its first calls.
pub fn join_replies(messages: Vec<Message>) -> Vec<Message> {
    let mut joined: Vec<Message> = Vec::new();
    for message in messages {
        match joined.last_mut().filter(|last| last.role == Role::Assistant && last.calls.is_empty()) {
            Some(last) if message.role == Role::Assistant => last.join(message),
            _ => joined.push(message),
        }
    }
    joined
}

/// Joins neighbours of one role and fills the gaps, so that the user and the assistant take turns.
pub fn in_alternating_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    for message in messages {
        let before = turns.last().filter(|last| !last.role.is_system());
        // A call and its results are only the start of the assistant's turn.
        if message.role == Role::User && before.is_some_and(Message::concerns_tools) {
            turns.push(Message::new(Role::Assistant, SILENCE));
        } else if message.role == Role::Assistant && before.is_none() {
            turns.push(Message::new(Role::User, SILENCE));
        }
        match turns.last_mut() {
            Some(last) if last.role == message.role && !last.concerns_tools() => last.join(message),
            _ => turns.push(message),
        }
    }
    turns
}

/// Gives the assistant something to answer.
pub fn end_with_user(messages: &mut Vec<Message>) {
    if messages.last().is_some_and(|last| !last.calls.is_empty()) {
        messages.push(Message::new(Role::Assistant, SILENCE));
    }
    if !messages.last().is_some_and(|last| last.role.awaits_reply()) {
        messages.push(Message::new(Role::User, SILENCE));
    }
}

/// Puts the user between the assistant's words and calls that follow in a message of their own.
pub fn pause_before_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut paused: Vec<Message> = Vec::new();
    for message in messages {
        let follows_words = paused.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
        if follows_words && !message.calls.is_empty() {
            paused.push(Message::new(Role::User, SILENCE));
        }
        paused.push(message);
    }
    paused
}
