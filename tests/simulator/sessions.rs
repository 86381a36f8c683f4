//! The calls on sessions. The host keeps each conversation too, so that a turn can be run alone as one whole request.

use std::path::PathBuf;

use engine::text::{Chat, Encode};
use engine::{Completion, Engine, ErrorKind, Prompt, Request, RequestId, SessionId, ToolCall};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::requests::{self, Form};
use crate::setup::one_in;
use crate::world::{Record, World};

/// Longer conversations cost more and show nothing new.
const MOST_TURNS: usize = 4;

/// A whole conversation so far.
#[derive(Clone)]
enum History {
    Tokens(Vec<u32>),
    Messages(Vec<Value>),
}

#[derive(Clone, Default)]
pub struct Conversation {
    after_each_turn: Vec<History>,
    /// The request that keeps it busy.
    request: Option<RequestId>,
}

pub struct Saved {
    path: PathBuf,
    conversation: Conversation,
}

impl Conversation {
    fn without_request(&self) -> Self {
        Self { after_each_turn: self.after_each_turn.clone(), request: None }
    }

    fn form(&self) -> Option<Form> {
        self.after_each_turn.last().map(|history| match history {
            History::Tokens(_) => Form::Raw,
            History::Messages(_) => Form::Chat,
        })
    }

    fn whole_prompt(&self, turn: &Prompt, engine: &Engine) -> Prompt {
        match (self.after_each_turn.last(), turn) {
            (None, _) => turn.clone(),
            (Some(History::Tokens(before)), Prompt::Tokens(tokens)) => Prompt::Tokens([&before[..], tokens].concat()),
            (Some(History::Tokens(before)), Prompt::Text(text)) => {
                Prompt::Tokens([before.clone(), engine.tokenize(text, Encode::default()).unwrap()].concat())
            }
            (Some(History::Tokens(_)), _) => unreachable!("a session keeps its form"),
            (Some(History::Messages(before)), _) => {
                let messages = [before.clone(), messages_of(turn).expect("a session keeps its form")].concat();
                Prompt::Chat(Chat { messages, ..Chat::default() })
            }
        }
    }

    /// Only a reply that ended by itself adds a turn.
    pub fn end_turn(&mut self, record: &Record, completion: &Completion) {
        if self.request.take_if(|id| *id == completion.id).is_none() {
            assert!(!completion.finish.is_complete(), "{:?} has completed after its cancel", completion.id);
        }
        if !completion.finish.is_complete() || !record.request.continuations.is_empty() {
            return;
        }
        self.after_each_turn.push(match messages_of(&record.whole.prompt) {
            Some(mut messages) => {
                messages.extend((!completion.tokens.is_empty()).then(|| assistant_message(completion)));
                History::Messages(messages)
            }
            None => History::Tokens([&completion.prompt_tokens[..], &completion.tokens].concat()),
        });
    }

    #[track_caller]
    fn assert_is_held_by(&self, engine: &Engine, id: SessionId) {
        let info = engine.session_info(id).unwrap();
        assert_eq!(info.turns, self.after_each_turn.len(), "the turns of {id:?}");
        match self.after_each_turn.last() {
            None => assert!(info.tokens.is_empty() && info.messages.is_empty(), "{id:?} is not empty"),
            Some(History::Tokens(tokens)) => assert_eq!(&info.tokens, tokens, "{id:?}"),
            Some(History::Messages(messages)) => assert_eq!(&info.messages, messages, "{id:?}"),
        }
    }
}

fn messages_of(prompt: &Prompt) -> Option<Vec<Value>> {
    match prompt {
        Prompt::Chat(chat) => Some(chat.messages.clone()),
        Prompt::ChatJson(json) => Some(serde_json::from_str(json).unwrap()),
        Prompt::Text(_) | Prompt::Tokens(_) => None,
    }
}

fn assistant_message(reply: &Completion) -> Value {
    let mut message = json!({"role": "assistant", "content": reply.text});
    if !reply.reasoning.is_empty() {
        message["reasoning_content"] = json!(reply.reasoning);
    }
    if !reply.tool_calls.is_empty() {
        message["content"] = json!(reply.text.trim_end());
        message["tool_calls"] = reply.tool_calls.iter().map(ToolCall::to_json).collect();
    }
    message
}

/// A session whose state the host knows: outside lockstep or at a deadline, a turn may end without its knowing.
fn choose(world: &World, rng: &mut Rng) -> Option<SessionId> {
    let (&id, conversation) = rng.choice(&world.sessions)?;
    let may_have_ended = |request| !world.setup.is_lockstep || world.open[&request].request.deadline_us.is_some();
    if conversation.request.is_some_and(may_have_ended) {
        return None;
    }
    conversation.assert_is_held_by(&world.engine, id);
    Some(id)
}

fn add(world: &mut World, id: SessionId, conversation: Conversation) {
    conversation.assert_is_held_by(&world.engine, id);
    assert!(world.sessions.insert(id, conversation).is_none(), "{id:?} was given out twice");
}

/// A cancel frees a session at once. Outside lockstep the turn may have completed first, which only polling tells.
pub fn note_cancel(world: &mut World, request: RequestId) {
    if world.setup.is_lockstep {
        for conversation in world.sessions.values_mut() {
            conversation.request.take_if(|id| *id == request);
        }
    }
}

pub fn create(world: &mut World, _: &mut Rng) {
    let id = world.engine.create_session();
    world.journal.note(format!("create {id:?}"));
    add(world, id, Conversation::default());
}

pub fn take_turn(world: &mut World, rng: &mut Rng) {
    if world.setup.encoder.is_some() {
        return;
    }
    if world.sessions.len() < 2 {
        create(world, rng);
    }
    let Some(id) = choose(world, rng) else { return };
    let conversation = &world.sessions[&id];
    let form = conversation.form().unwrap_or(Form::draw(rng));
    let turn = requests::draw_turn(world.setup, form, rng);
    let whole = Request { prompt: conversation.whole_prompt(&turn.prompt, &world.engine), ..turn.clone() };
    let request = Request { session: Some(id), ..turn };
    if conversation.request.is_some() {
        let refusal = world.engine.submit(request).unwrap_err();
        assert!(matches!(refusal.kind, ErrorKind::Busy | ErrorKind::QueueFull), "{refusal:?}");
    } else if conversation.after_each_turn.len() >= MOST_TURNS {
        rewind(world, rng);
    } else if let Some(submitted) = world.submit(request, whole, rng) {
        world.sessions.get_mut(&id).unwrap().request = Some(submitted);
    }
}

pub fn fork(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let fork = world.engine.fork_session(id).unwrap();
    world.journal.note(format!("fork {id:?} as {fork:?}"));
    add(world, fork, world.sessions[&id].without_request());
}

pub fn rewind(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let conversation = world.sessions.get_mut(&id).unwrap();
    let turns = rng.usize(..=conversation.after_each_turn.len());
    let outcome = world.engine.rewind_session(id, turns);
    world.journal.note(format!("rewind {id:?} to {turns} turns: {outcome:?}"));
    if conversation.request.is_some() {
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Busy);
    } else {
        outcome.unwrap();
        conversation.after_each_turn.truncate(turns);
    }
}

/// A request that the session has goes on.
pub fn close(world: &mut World, rng: &mut Rng) {
    let Some(&id) = rng.choice(world.sessions.keys()) else { return };
    world.journal.note(format!("close {id:?}"));
    world.engine.close_session(id).unwrap();
    world.sessions.remove(&id);
    assert_eq!(world.engine.session_info(id).unwrap_err().kind, ErrorKind::NotFound);
}

pub fn save(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let with_kv = !one_in(rng, 4);
    world.journal.note(format!("save {id:?} as save {}, with KV: {with_kv}", world.saves.len()));
    let path = world.setup.folder.path().join(format!("save-{}", world.saves.len()));
    // Saving to a file also waits for the disk, so it is the rarer way.
    if one_in(rng, 10) {
        world.engine.save_session_to(id, with_kv, &path).unwrap();
    } else {
        std::fs::write(&path, world.engine.save_session(id, with_kv).unwrap()).unwrap();
    }
    world.saves.push(Saved { path, conversation: world.sessions[&id].without_request() });
    // Saved KV is read back only once the cache has lost it.
    if one_in(rng, 3) {
        world.journal.note(format!("close {id:?} and clear the cache"));
        world.engine.close_session(id).unwrap();
        world.sessions.remove(&id);
        world.engine.clear_cache().unwrap();
    }
}

pub fn restore(world: &mut World, rng: &mut Rng) {
    let Some((index, saved)) = rng.choice(world.saves.iter().enumerate()) else { return };
    let outcome = match rng.bool() {
        true => world.engine.restore_session_from(&saved.path),
        false => world.engine.restore_session(&std::fs::read(&saved.path).unwrap()),
    };
    world.journal.note(format!("restore save {index}: {outcome:?}"));
    add(world, outcome.unwrap(), saved.conversation.clone());
}
