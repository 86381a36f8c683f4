//! The calls that open, close and edit sessions, and give them turns.

use engine::{ErrorKind, Prompt, Request, RequestId, Role, SessionId};
use fastrand::Rng;
use serde_json::json;

use crate::conversation::{Conversation, Lines, message, spell_out};
use crate::requests::{self, Form, draw_words};
use crate::setup::{one_in, one_of};
use crate::world::World;

/// Longer conversations cost more and show nothing new.
const MOST_TURNS: usize = 5;

/// A session whose state the host knows: outside lockstep or at a deadline, a turn may end without its knowing.
pub fn choose(world: &World, rng: &mut Rng) -> Option<SessionId> {
    let (&id, conversation) = rng.choice(&world.sessions)?;
    let may_have_ended = |request| !world.setup.is_lockstep || world.open[&request].request.deadline_us.is_some();
    if conversation.request.is_some_and(may_have_ended) {
        return None;
    }
    conversation.assert_is_held_by(&world.engine, id);
    Some(id)
}

fn choose_chat(world: &World, rng: &mut Rng) -> Option<SessionId> {
    let id = choose(world, rng)?;
    if world.sessions[&id].is_raw() {
        assert_eq!(world.engine.set_state_message(id, "dusk").unwrap_err().kind, ErrorKind::InvalidArgument);
        return None;
    }
    Some(id)
}

pub fn add(world: &mut World, id: SessionId, conversation: Conversation) {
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

/// Often a chat's turn has no new message.
fn draw_turn(world: &World, conversation: &Conversation, rng: &mut Rng) -> Request {
    let form = conversation.form().unwrap_or_else(|| one_of(rng, &[Form::Raw, Form::Chat]));
    let turn = requests::draw_turn(world.setup, form, rng);
    if conversation.lines.messages.last().is_some_and(|last| last["role"] == "tool") && !one_in(rng, 4) {
        return Request { after_tool_results: true, ..turn };
    }
    let Some(last) = conversation.lines.messages.last().filter(|_| rng.bool()) else { return turn };
    let mut turn = Request { prompt: Request::default().prompt, ..turn };
    if last["role"] == "assistant" {
        turn.regenerate = conversation.lines.messages.len() > 1 && one_in(rng, 3);
        let may_continue = !turn.regenerate && turn.reply_start.is_none() && last["tool_calls"].is_null();
        turn.continue_final_message = may_continue && rng.bool();
    }
    turn
}

pub fn take_turn(world: &mut World, rng: &mut Rng) {
    if world.setup.encoder.is_some() {
        return;
    }
    if world.sessions.len() < 2 {
        create(world, rng);
    }
    let Some(id) = choose(world, rng) else { return };
    if one_in(rng, 6) {
        script_calls(world, id, rng);
    }
    if !world.sessions[&id].lines.open_calls().is_empty() && !one_in(rng, 4) {
        answer_open_calls_of(world, id, rng);
    }
    let conversation = &world.sessions[&id];
    let mut turn = draw_turn(world, conversation, rng);
    let mut with_settings = turn.clone();
    if let Some(settings) = &conversation.settings {
        let own = |base: Request| Request {
            prompt: turn.prompt.clone(),
            system_message: turn.system_message.clone(),
            reply_start: turn.reply_start.clone(),
            continue_final_message: turn.continue_final_message,
            regenerate: turn.regenerate,
            after_tool_results: turn.after_tool_results,
            seed: turn.seed,
            ..base
        };
        with_settings = own(settings.clone());
        turn = own(Request::default());
    }
    let whole = conversation.whole(&spell_out(with_settings), &world.engine);
    let request = Request { session: Some(id), ..turn };
    if !request.continuations.is_empty() {
        world.submit(request, whole, rng);
    } else if conversation.request.is_some() {
        assert_eq!(world.engine.submit(request).unwrap_err().kind, ErrorKind::Busy);
    } else if conversation.turns() >= MOST_TURNS {
        rewind(world, rng);
    } else if let Some(submitted) = world.submit(request.clone(), whole, rng) {
        world.sessions.get_mut(&id).unwrap().begin_turn(submitted, &spell_out(request));
    }
}

/// Its result is the same however far the turn has got, so the host need not know.
pub fn interrupt(world: &mut World, rng: &mut Rng) {
    let Some((&id, conversation)) = rng.choice(&mut world.sessions) else { return };
    let shown = if one_in(rng, 4) { String::new() } else { draw_words(12, rng) };
    let outcome = world.engine.interrupt_session(id, &shown);
    world.journal.note(format!("interrupt {id:?} after {shown:?}: {outcome:?}"));
    let Some(turn) = conversation.latest.as_ref().filter(|turn| !(turn.may_be_refused && outcome.is_err())) else {
        return assert_eq!(outcome.unwrap_err().kind, ErrorKind::InvalidArgument);
    };
    outcome.unwrap();
    if let Some(record) = world.open.get_mut(&turn.request) {
        record.replies[0].was_cancelled = true;
    }
    conversation.keep_turn((!shown.is_empty()).then(|| message("assistant", &shown)));
    conversation.assert_is_held_by(&world.engine, id);
}

pub fn configure(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let conversation = world.sessions.get_mut(&id).unwrap();
    let settings = Request {
        prompt: Prompt::Chat(Default::default()),
        system_message: None,
        state_message: None,
        reply_start: None,
        prompt_logprobs: false,
        pin: false,
        ..requests::draw_reply(world.setup, conversation.form().unwrap_or(Form::Raw), rng)
    };
    world.journal.note(format!("configure {id:?}: {}", requests::describe(&settings)));
    world.engine.configure_session(id, settings.clone()).unwrap();
    conversation.settings = Some(settings);
}

/// These may come while a turn runs.
pub fn add_to_chat(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose_chat(world, rng) else { return };
    let conversation = world.sessions.get_mut(&id).unwrap();
    let text = draw_words(10, rng);
    let choice = one_of(rng, &["system message", "state", "user", "assistant"]);
    world.journal.note(format!("give {id:?} the {choice} {text:?}"));
    match choice {
        "system message" => {
            world.engine.set_system_message(id, &text).unwrap();
            conversation.set_persona(vec![message("system", &text)]);
        }
        "state" => {
            world.engine.set_state_message(id, &text).unwrap();
            conversation.state = text;
        }
        role => {
            world.engine.add_message(id, Role::from_name(role).unwrap(), &text).unwrap();
            conversation.lines.add_turn(Some(message(role, &text)));
            if let Some(turn) = &mut conversation.latest {
                turn.added.push(message(role, &text));
            }
        }
    }
}

/// Replaces an idle chat with one that ends in open calls, as few replies get as far as a whole call.
fn script_calls(world: &mut World, id: SessionId, rng: &mut Rng) {
    let conversation = world.sessions.get_mut(&id).unwrap();
    if conversation.request.is_some() || conversation.is_raw() {
        return;
    }
    let function = json!({"name": "go", "arguments": "{}"});
    let call = |index| json!({"id": format!("call{index}"), "type": "function", "function": function});
    let mut reply = message("assistant", "");
    reply["tool_calls"] = (0..rng.usize(1..=3)).map(call).collect();
    world.journal.note(format!("script the calls of {id:?}: {reply}"));
    conversation.lines = Lines { messages: vec![message("user", "Go."), reply], turns: vec![2] };
    conversation.lasting_persona = conversation.persona.len();
    conversation.latest = None;
    world.engine.set_session_messages(id, conversation.messages()).unwrap();
}

pub fn answer_open_calls(world: &mut World, rng: &mut Rng) {
    if let Some(id) = choose(world, rng) {
        answer_open_calls_of(world, id, rng);
    }
}

fn answer_open_calls_of(world: &mut World, id: SessionId, rng: &mut Rng) {
    let conversation = world.sessions.get_mut(&id).unwrap();
    let text = draw_words(6, rng);
    let outcome = world.engine.answer_open_calls(id, &text);
    world.journal.note(format!("answer the open calls of {id:?} with {text:?}: {outcome:?}"));
    if conversation.request.is_some() {
        return assert_eq!(outcome.unwrap_err().kind, ErrorKind::Busy);
    }
    outcome.unwrap();
    for call in conversation.lines.open_calls() {
        let mut result = message("tool", &text);
        result["tool_call_id"] = call["id"].clone();
        result["name"] = call["function"]["name"].clone();
        conversation.lines.add_turn(Some(result));
        conversation.latest = None;
    }
    conversation.assert_is_held_by(&world.engine, id);
}

/// Changes or removes a message, or sets them all. These wait for a turn's end.
pub fn edit(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose_chat(world, rng) else { return };
    let conversation = world.sessions.get_mut(&id).unwrap();
    let Some(index) = rng.choice(0..conversation.lines.messages.len()) else { return };
    let from_end = index as i64 - conversation.lines.messages.len() as i64;
    let mut edited = conversation.copy();
    let lines = &mut edited.lines;
    let choice = one_of(rng, &["change", "remove", "set"]);
    let outcome = match choice {
        "change" => {
            lines.messages[index]["content"] = "changed".into();
            lines.messages[index].as_object_mut().unwrap().shift_remove("reasoning_content");
            world.engine.edit_message(id, from_end, "changed")
        }
        // Something stays first, so that the session stays a chat with the same persona.
        "remove" if index > 0 => {
            lines.messages.remove(index);
            lines.turns.iter_mut().filter(|end| **end > index).for_each(|end| *end -= 1);
            world.engine.remove_messages(id, (conversation.persona.len() + index) as i64, 1)
        }
        _ => {
            lines.messages.truncate(index + 1);
            let ends_turn = |&end: &usize| end == index + 1 || lines.messages[end - 1]["role"] == "assistant";
            lines.turns = (1..=index + 1).filter(ends_turn).collect();
            edited.lasting_persona = edited.persona.len();
            world.engine.set_session_messages(id, edited.messages())
        }
    };
    world.journal.note(format!("{choice} message {index} of {id:?}: {outcome:?}"));
    if conversation.request.is_some() {
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Busy);
    } else {
        outcome.unwrap();
        *conversation = edited;
    }
}

pub fn fork(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let fork = world.engine.fork_session(id).unwrap();
    world.journal.note(format!("fork {id:?} as {fork:?}"));
    add(world, fork, world.sessions[&id].copy());
}

pub fn rewind(world: &mut World, rng: &mut Rng) {
    let Some(id) = choose(world, rng) else { return };
    let conversation = world.sessions.get_mut(&id).unwrap();
    let turns = rng.usize(..=conversation.turns());
    let outcome = world.engine.rewind_session(id, turns);
    world.journal.note(format!("rewind {id:?} to {turns} turns: {outcome:?}"));
    if conversation.request.is_some() {
        return assert_eq!(outcome.unwrap_err().kind, ErrorKind::Busy);
    }
    outcome.unwrap();
    conversation.latest = None;
    conversation.raw_turns.truncate(turns);
    conversation.lines.turns.truncate(turns);
    conversation.lines.messages.truncate(conversation.lines.turns.last().copied().unwrap_or(0));
    if turns == 0 {
        conversation.persona.truncate(conversation.lasting_persona);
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
