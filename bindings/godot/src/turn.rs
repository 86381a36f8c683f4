//! One turn of a character: it recalls facts, replies, carries out the reply's actions, and replies to their results.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use anyhow::Result;
use engine::{Completion, Engine, Event, Finish, Prompt, Reply, Request, Role, SessionId, ToolCall};
use engine_wire::{Purpose, Wanted};
use godot::prelude::*;
use serde_json::{Map, Value, json};

use crate::actions::{ActionResult, Actions, NOT_COMPLETED};
use crate::conversation::{Edit, Notice};
use crate::json::to_dictionary;
use crate::loaded::{Availability, Loaded};
use crate::promise::result_of;
use crate::recall::{Search, Vectors};

/// What the model is told of an action that goes on after its turn has been ended.
const STARTED: &str = "The action has started.";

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
    first_call: CallState,
    reply: VarDictionary,
}

enum CallState {
    New,
    /// Scripts have been told of it, with these arguments, and may have ended the turn.
    Announced(Value),
    Started(ActionResult),
}

/// Where the turn's latest reply has gone.
struct Submission {
    loaded: Weak<Loaded>,
    session: SessionId,
    undo: Undo,
}

/// How to take back a reply that the engine has finished, but that scripts have not yet been given.
enum Undo {
    Rewind {
        turns: usize,
    },
    /// The reply replaces or continues the last message, which a rewind does not bring back.
    SetMessages(Vec<Value>),
}

impl Undo {
    fn before(request: &Request, engine: &Engine, session: SessionId) -> Result<Self> {
        let continues_by_variable =
            matches!(&request.prompt, Prompt::Chat(chat) if chat.variables.contains_key("continue_final_message"));
        if request.regenerate || request.continue_final_message || continues_by_variable {
            return Ok(Self::SetMessages(engine.session_info(session)?.messages));
        }
        Ok(Self::Rewind { turns: engine.session_status(session)?.turns })
    }

    fn apply(self, engine: &Engine, session: SessionId) -> Result<()> {
        match self {
            Self::Rewind { turns } => {
                if engine.session_status(session)?.turns > turns {
                    engine.rewind_session(session, turns)?;
                }
            }
            Self::SetMessages(messages) => engine.set_session_messages(session, messages)?,
        }
        Ok(())
    }
}

pub struct Turn {
    /// The player's words, or nothing if the character speaks unprompted.
    line: String,
    /// The request of each of its replies.
    fields: Map<String, Value>,
    stage: Stage,
    /// Of all its replies so far.
    text: String,
    /// Where the latest reply begins in `text`.
    reply_offset: usize,
    replies: u32,
    submission: Option<Submission>,
}

impl Turn {
    pub fn new(line: String, mut fields: Map<String, Value>) -> Self {
        if !line.is_empty() {
            fields.insert("messages".into(), json!([{"role": "user", "content": line}]));
        }
        Self { line, fields, stage: Stage::New, text: String::new(), reply_offset: 0, replies: 0, submission: None }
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

    /// The session forgets the running reply, and no call is left without a result.
    pub fn cancel(self) {
        let Some(Submission { loaded, session, undo }) = self.submission else { return };
        let Some(loaded) = loaded.upgrade() else { return };
        // These edits fail only on an engine that has stopped.
        match self.stage {
            Stage::New | Stage::Recalling(_) | Stage::AboutToReply => {}
            Stage::Replying(reply, _) => {
                drop(reply);
                let _ = undo.apply(&loaded.engine, session);
            }
            Stage::Acting(acting) => {
                if let CallState::Started(result) = acting.first_call {
                    let _ = loaded.engine.add_message(session, Role::Tool, result.take().as_deref().unwrap_or(STARTED));
                }
                let _ = loaded.engine.answer_open_calls(session, NOT_COMPLETED);
            }
        }
    }

    /// The session keeps `shown` as all that the turn has said. A reply whose actions have begun stays whole.
    pub fn interrupt(self, shown: &str) {
        if let (Stage::Replying(..), Some(submission)) = (&self.stage, &self.submission)
            && let Some(loaded) = submission.loaded.upgrade()
        {
            interrupt_reply(&loaded.engine, submission.session, self.said_before_reply(), shown);
        } else {
            self.cancel();
        }
    }

    /// Whether its last reply is the session's last message, once it has finished.
    pub fn ends_with_words(&self) -> bool {
        matches!(self.stage, Stage::Replying(..))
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
                            // Its whole calls stay in the history.
                            if !completion.tool_calls.is_empty() {
                                loaded.engine.answer_open_calls(session, NOT_COMPLETED)?;
                            }
                            return Ok(Progress::Finished(reply));
                        }
                        let calls = completion.tool_calls.into();
                        self.stage = Stage::Acting(Acting { calls, first_call: CallState::New, reply });
                    }
                },
                Stage::Acting(acting) => match acting.advance(&loaded.engine, session, surroundings.actions)? {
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

    fn start_reply(&mut self, loaded: &Rc<Loaded>, session: SessionId, surroundings: &Surroundings) -> Result<()> {
        let mut fields = self.fields.clone();
        if self.replies < surroundings.max_action_rounds
            && let Some(tools) = surroundings.actions.to_tools()
        {
            fields.insert("tools".into(), tools);
        }
        let mut request = loaded.read_request(fields, Purpose::Turn)?;
        request.session = Some(session);
        request.after_tool_results |= self.replies > 0;
        let wanted = Wanted::by(&request);
        let undo = Undo::before(&request, &loaded.engine, session)?;
        self.submission = Some(Submission { loaded: Rc::downgrade(loaded), session, undo });
        self.stage = Stage::Replying(loaded.engine.stream(request)?, wanted);
        self.replies += 1;
        self.reply_offset = self.text.len();
        Ok(())
    }
}

/// A reply that was cut short, or that does not fit its schema, is not acted on.
fn has_sound_calls(completion: &Completion) -> bool {
    completion.finish == Finish::EndToken && !completion.tool_calls.is_empty()
}

/// `shown` is of the whole turn, whose earlier replies have said `said_before`.
pub fn interrupt_reply(engine: &Engine, session: SessionId, said_before: &str, shown: &str) {
    // It is refused if the reply was, and then there is nothing to shorten.
    let _ = engine.interrupt_session(session, shown.strip_prefix(said_before).unwrap_or_default());
}

impl Acting {
    fn advance(&mut self, engine: &Engine, session: SessionId, actions: &Actions) -> Result<Progress> {
        while let Some(call) = self.calls.front() {
            let result = match &self.first_call {
                CallState::New => {
                    let parsed = engine::json::parse(&call.arguments)?;
                    let arguments = to_dictionary(&parsed);
                    self.first_call = CallState::Announced(parsed);
                    return Ok(Progress::Notice(Notice::Call { name: call.name.clone(), arguments }));
                }
                CallState::Announced(arguments) => match actions.prepare(&call.name, arguments) {
                    None => Some(NOT_COMPLETED.to_owned()),
                    Some(invocation) => {
                        self.first_call = CallState::Started(invocation.result.clone());
                        return Ok(Progress::Notice(Notice::Action(invocation)));
                    }
                },
                CallState::Started(result) => result.take(),
            };
            let Some(result) = result else { return Ok(Progress::Waiting) };
            self.first_call = CallState::New;
            engine.add_message(session, Role::Tool, &result)?;
            self.calls.pop_front();
        }
        Ok(Progress::Finished(self.reply.clone()))
    }
}
