//! One turn of a character: it recalls facts, replies, carries out the reply's actions, and replies to their results.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use anyhow::Result;
use engine::{Completion, Engine, Event, Finish, Reply, Role, SessionId, ToolCall};
use engine_wire::{Purpose, Wanted};
use godot::prelude::*;
use serde_json::{Map, Value, json};

use crate::actions::{ActionResult, Actions};
use crate::conversation::{Edit, Notice};
use crate::loaded::{Availability, Loaded};
use crate::promise::result_of;
use crate::recall::{Search, Vectors};

/// What the model is told of a call that was never carried out.
const NOT_DONE: &str = "not done";
/// These would repeat or undo the turn's first reply.
const FIRST_REPLY_ONLY: [&str; 5] = ["messages", "tool_choice", "reply_start", "regenerate", "continue_final_message"];

/// What a turn reads of its character, as it is now.
pub struct Surroundings<'a> {
    pub engine: Availability,
    /// `None` if the character has no engine for recall.
    pub recall_engine: Option<Availability>,
    pub recalled_facts: usize,
    pub facts: &'a PackedStringArray,
    pub actions: &'a Actions,
    pub max_action_rounds: u32,
    pub replies_after_actions: bool,
}

pub enum Progress {
    Waiting,
    Notice(Notice),
    Finished(VarDictionary),
}

enum Stage {
    New,
    Recalling(Search),
    AboutToReply,
    Replying(Reply, Wanted),
    Acting(Acting),
}

struct Acting {
    /// Those that have no result yet.
    calls: VecDeque<ToolCall>,
    /// The first one's, once it has been started.
    result: Option<ActionResult>,
    reply: VarDictionary,
    loaded: Weak<Loaded>,
    session: SessionId,
}

pub struct Turn {
    /// The player's words, or nothing if the character speaks unprompted.
    line: String,
    /// The next reply's request.
    fields: Map<String, Value>,
    stage: Stage,
    /// Of all its replies so far.
    text: String,
    /// Where the latest reply begins in `text`.
    reply_offset: usize,
    replies: u32,
}

impl Turn {
    pub fn new(line: String, mut fields: Map<String, Value>) -> Self {
        if !line.is_empty() {
            fields.insert("messages".into(), json!([{"role": "user", "content": line}]));
        }
        Self { line, fields, stage: Stage::New, text: String::new(), reply_offset: 0, replies: 0 }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn said_before_reply(&self) -> &str {
        &self.text[..self.reply_offset]
    }

    /// If the session has not seen the turn yet: an edit that adds the player's line, and `shown` as its reply.
    pub fn unsubmitted_exchange(&self, shown: &str) -> Option<Edit> {
        let exchange = [(Role::User, self.line.clone()), (Role::Assistant, shown.to_owned())];
        (self.replies == 0).then_some(Box::new(move |engine, session| {
            for (role, text) in exchange.iter().filter(|(_, text)| !text.is_empty()) {
                engine.add_message(session, *role, text)?;
            }
            Ok(())
        }))
    }

    /// Cancels any reply, and leaves no call without a result. Returns [`Turn::said_before_reply`].
    pub fn end(self) -> String {
        if let Stage::Acting(acting) = &self.stage
            && let Some(loaded) = acting.loaded.upgrade()
        {
            if let Some(result) = acting.result.as_ref().and_then(ActionResult::take) {
                // It is refused if an interrupt has dropped the calls.
                let _ = loaded.engine.add_message(acting.session, Role::Tool, &result);
            }
            close_calls(&loaded.engine, acting.session);
        }
        self.said_before_reply().to_owned()
    }

    pub fn advance(
        &mut self,
        loaded: &Rc<Loaded>,
        session: SessionId,
        surroundings: &Surroundings,
        vectors: &mut Vectors,
    ) -> Result<Progress> {
        loop {
            match &mut self.stage {
                Stage::New => self.stage = self.first_stage(surroundings),
                Stage::Recalling(search) => match &surroundings.recall_engine {
                    None => self.stage = Stage::AboutToReply,
                    Some(Ok(None)) => return Ok(Progress::Waiting),
                    Some(Err(error)) => anyhow::bail!("recall_engine: {error}"),
                    Some(Ok(Some(encoder))) => {
                        let found = search.poll(encoder, vectors, surroundings.recalled_facts)?;
                        return Ok(found.map_or(Progress::Waiting, |facts| self.take_facts(facts)));
                    }
                },
                Stage::AboutToReply => self.start_reply(loaded, session, surroundings)?,
                Stage::Replying(reply, wanted) => match reply.try_next()? {
                    None => return Ok(Progress::Waiting),
                    Some(Event::Piece(piece)) if piece.call.is_some() => {}
                    Some(Event::Piece(piece)) => {
                        self.text += &piece.text;
                        return Ok(Progress::Notice(Notice::Text(piece.text)));
                    }
                    Some(Event::Completed(completion)) => {
                        let mut reply = result_of(&completion, *wanted);
                        reply.set("text", self.text.as_str());
                        if !has_sound_calls(&completion) {
                            return Ok(Progress::Finished(reply));
                        }
                        let calls = completion.tool_calls.into();
                        let loaded = Rc::downgrade(loaded);
                        self.stage = Stage::Acting(Acting { calls, result: None, reply, loaded, session });
                    }
                },
                Stage::Acting(acting) => match acting.advance(loaded, surroundings.actions)? {
                    Progress::Finished(_) if surroundings.replies_after_actions => self.stage = Stage::AboutToReply,
                    progress => return Ok(progress),
                },
            }
        }
    }

    fn first_stage(&self, surroundings: &Surroundings) -> Stage {
        if surroundings.recall_engine.is_none() || self.line.is_empty() || surroundings.facts.is_empty() {
            return Stage::AboutToReply;
        }
        Stage::Recalling(Search::new(self.line.clone(), crate::json::to_strings(surroundings.facts)))
    }

    /// They join the state, so that they never enter the history.
    fn take_facts(&mut self, facts: Vec<String>) -> Progress {
        let state = self.fields.get("state_message").and_then(Value::as_str);
        let lines: Vec<&str> = state.into_iter().chain(facts.iter().map(String::as_str)).collect();
        self.fields.insert("state_message".into(), lines.join("\n").into());
        self.stage = Stage::AboutToReply;
        Progress::Notice(Notice::Recalled(facts))
    }

    fn start_reply(&mut self, loaded: &Loaded, session: SessionId, surroundings: &Surroundings) -> Result<()> {
        let mut fields = self.fields.clone();
        if self.replies < surroundings.max_action_rounds
            && let Some(tools) = surroundings.actions.to_tools()
        {
            fields.insert("tools".into(), tools);
        }
        let mut request = loaded.read_request(fields, Purpose::Turn)?;
        request.session = Some(session);
        let wanted = Wanted::by(&request);
        self.stage = Stage::Replying(loaded.engine.stream(request)?, wanted);
        self.replies += 1;
        self.reply_offset = self.text.len();
        self.fields.retain(|name, _| !FIRST_REPLY_ONLY.contains(&name.as_str()));
        Ok(())
    }
}

/// Answers each of the last reply's calls that has no result, as some chat templates insist on.
pub fn close_calls(engine: &Engine, session: SessionId) {
    while engine.add_message(session, Role::Tool, NOT_DONE).is_ok() {}
}

/// A reply that was cut short is not acted on.
fn has_sound_calls(completion: &Completion) -> bool {
    completion.finish == Finish::EndToken && !completion.tool_calls.is_empty()
}

impl Acting {
    fn advance(&mut self, loaded: &Loaded, actions: &Actions) -> Result<Progress> {
        while let Some(call) = self.calls.front() {
            let result = match &self.result {
                Some(result) => result.take(),
                None => match actions.prepare(call) {
                    None => Some(NOT_DONE.to_owned()),
                    Some(invocation) => {
                        self.result = Some(invocation.result.clone());
                        return Ok(Progress::Notice(Notice::Action(invocation)));
                    }
                },
            };
            let Some(result) = result else { return Ok(Progress::Waiting) };
            self.result = None;
            loaded.engine.add_message(self.session, Role::Tool, &result)?;
            self.calls.pop_front();
        }
        Ok(Progress::Finished(self.reply.clone()))
    }
}
