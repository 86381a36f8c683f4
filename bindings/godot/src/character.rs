//! The node that scripts talk to: its properties, calls and signals.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use engine::{Engine, Role, SessionId};
use godot::classes::notify::NodeNotification;
use godot::prelude::*;
use serde_json::{Map, Value};

use crate::actions::{Actions, NOT_COMPLETED};
use crate::conversation::{AwaitedSnapshot, Conversation, Notice, Order, Snapshot};
use crate::engine_node::LanguageEngine;
use crate::json::{to_json, to_object, to_strings, to_variant};
use crate::loaded::{Availability, Loaded};
use crate::promise::{Promise, failure, success};
use crate::turn::{Surroundings, Turn};

/// One character's conversation. Its calls are carried out in the order that they were made, and wait for the model to
/// load. Freeing it cancels its reply and forgets the conversation.
#[derive(GodotClass)]
#[class(init, base = Node)]
pub struct LanguageCharacter {
    /// The engine that writes its replies. A conversation stays with its engine, so save it before you change this.
    #[export]
    #[var(get = get_engine)]
    engine: Option<Gd<LanguageEngine>>,
    /// Who it is. Begin with what all characters know, and they share the work of reading that.
    #[export(multiline)]
    persona: GString,
    /// What is true now, such as the time of day. The model reads it at each turn, and it never enters the history.
    #[export(multiline)]
    state: GString,
    /// The longest reply.
    #[export]
    #[init(val = 128)]
    max_tokens: u32,
    /// 0 always takes the most likely token.
    #[export(range = (0.0, 2.0, 0.05))]
    #[init(val = 0.7)]
    temperature: f64,
    /// A lower number is answered first.
    #[export]
    priority: i32,
    /// Words and phrases that it never says.
    #[export]
    banned_phrases: PackedStringArray,
    /// Any other fields of a request, such as [code]{"top_p": 0.9}[/code].
    #[export]
    settings: VarDictionary,
    /// The most replies with actions in one turn. The reply after them is offered none.
    #[export]
    #[init(val = 4)]
    max_action_rounds: u32,
    /// Without it, a turn ends once its first actions have been carried out.
    #[export]
    #[init(val = true)]
    replies_after_actions: bool,
    /// An engine with an embedding model, which chooses among [member facts].
    #[export]
    #[var(get = get_recall_engine)]
    recall_engine: Option<Gd<LanguageEngine>>,
    /// All that it can recall. They are saved with it.
    #[export]
    pub facts: PackedStringArray,
    /// How many of them the model reads at each turn: those nearest in meaning to the player's line.
    #[export]
    #[init(val = 2)]
    recalled_facts: u32,
    had_persona: bool,
    actions: Actions,
    conversation: Conversation,
    base: Base<Node>,
}

#[godot_api]
impl INode for LanguageCharacter {
    fn on_notification(&mut self, what: NodeNotification) {
        match what {
            NodeNotification::READY => self.base_mut().set_process_internal(true),
            NodeNotification::INTERNAL_PROCESS if !self.conversation.is_idle() => self.run_deferred_gd(deliver_notices),
            _ => {}
        }
    }
}

/// It stops at the end of a turn, since a script may for ever start another that fails at once.
fn deliver_notices(mut character: Gd<LanguageCharacter>) {
    while character.is_instance_valid() {
        let Some(notice) = character.bind_mut().next_notice() else { return };
        let is_end = matches!(notice, Notice::Finished(..));
        deliver(&mut character, notice);
        if is_end {
            return;
        }
    }
}

fn deliver(character: &mut Gd<LanguageCharacter>, notice: Notice) {
    match notice {
        Notice::Recalled(facts) => {
            let facts: PackedStringArray = facts.iter().map(GString::from).collect();
            character.emit_signal("recalled", &[facts.to_variant()]);
        }
        Notice::Text(text) => _ = character.emit_signal("text_received", &[text.to_variant()]),
        Notice::Call { name, arguments } => {
            character.emit_signal("action_called", &[name.to_variant(), arguments.to_variant()]);
        }
        Notice::Action(invocation) => invocation.run(),
        Notice::Finished(promise, result) => {
            character.emit_signal("reply_finished", &[result.to_variant()]);
            promise.resolve(&result);
        }
    }
}

#[godot_api]
impl LanguageCharacter {
    /// The next piece of its reply.
    #[signal]
    fn text_received(text: GString);

    /// One of its actions is about to be called, unless you [method cancel] the turn now.
    #[signal]
    fn action_called(name: GString, arguments: VarDictionary);

    /// The facts that the model reads in this turn, the nearest first.
    #[signal]
    fn recalled(facts: PackedStringArray);

    /// Once for each [method ask], with the result's [code]text[/code], [code]finish_reason[/code] and [code]error[/code].
    #[signal]
    fn reply_finished(result: VarDictionary);

    /// Gives it the player's line to answer, or with an empty line has it speak unprompted. Await it for the result.
    #[func]
    fn ask(&mut self, line: GString) -> Signal {
        self.ask_with(line, VarDictionary::new())
    }

    /// As [method ask], with fields of a request for this turn alone, such as [code]choices[/code] or [code]seed[/code].
    #[func]
    fn ask_with(&mut self, line: GString, settings: VarDictionary) -> Signal {
        let promise = Promise::new();
        let signal = promise.signal();
        if self.had_persona && self.persona.is_empty() {
            self.conversation.add(Order::Edit(Box::new(remove_system_message)));
        }
        self.had_persona = !self.persona.is_empty();
        match self.request_fields(&settings) {
            Ok(fields) => self.conversation.add(Order::Speak(promise, Box::new(Turn::new(line.to_string(), fields)))),
            Err(error) => self.conversation.refuse(promise, &error),
        }
        signal
    }

    /// Ends its turn, and keeps [param shown] as all that it has said: the part that the player has seen or heard.
    /// It also works just after the turn has ended.
    #[func]
    fn interrupt(&mut self, shown: GString) {
        let loaded = self.availability().ok().flatten();
        self.conversation.interrupt(&shown.to_string(), loaded.as_ref());
    }

    /// Ends its turn and those that wait. It remembers none of them, but for actions that it has carried out.
    #[func]
    fn cancel(&mut self) {
        self.conversation.cancel();
    }

    /// Whether a turn is running or waiting.
    #[func]
    fn is_busy(&self) -> bool {
        self.conversation.is_busy()
    }

    /// Adds something that it has overheard, with no reply.
    #[func]
    fn hear(&mut self, text: GString) {
        self.add_message(Role::User, &text);
    }

    /// Adds a line that you have written for it, as if it had said that.
    #[func]
    fn add_scripted_line(&mut self, text: GString) {
        self.add_message(Role::Assistant, &text);
    }

    /// Adds to [member facts].
    #[func]
    fn remember(&mut self, fact: GString) {
        self.facts.push(&fact);
    }

    /// Its completed turns, each message with [code]role[/code] and [code]content[/code]. Empty until the model has loaded.
    #[func]
    fn get_messages(&mut self) -> VarArray {
        let Ok(Some(loaded)) = self.availability() else { return VarArray::new() };
        let info = loaded.engine.session_info(self.conversation.session(&loaded));
        info.iter().flat_map(|info| &info.messages).map(to_variant).collect()
    }

    /// Replaces its history with a list such as [method get_messages] gives. With an empty one it forgets all.
    #[func]
    fn set_messages(&mut self, messages: AnyArray) {
        let messages: Result<Vec<Value>> = messages.iter_shared().map(|message| to_json(&message)).collect();
        let edit = move |engine: &Engine, session: SessionId| -> Result<()> {
            engine.set_session_messages(session, messages?)?;
            // The list may have been read while an action ran.
            Ok(engine.answer_open_calls(session, NOT_COMPLETED)?)
        };
        self.conversation.add(Order::Edit(Box::new(edit)));
    }

    /// Lets it call [param callable], which may await. What that returns is told to the model.
    /// [param parameters] has an entry for each argument, in order: [constant TYPE_STRING], [constant TYPE_INT],
    /// [constant TYPE_FLOAT], [constant TYPE_BOOL], a list of choices, or a JSON schema.
    #[func]
    fn add_action(
        &mut self,
        name: GString,
        description: GString,
        parameters: VarDictionary,
        callable: Callable,
    ) -> VarDictionary {
        let added = self.actions.add(&name.to_string(), description.to_string(), &parameters, callable);
        added.with_context(|| format!("the action {name}")).map_or_else(failure, |()| success())
    }

    /// Null once it has been freed.
    #[func]
    fn get_engine(&self) -> Option<Gd<LanguageEngine>> {
        self.engine.as_ref().filter(|engine| engine.is_instance_valid()).cloned()
    }

    /// Null once it has been freed.
    #[func]
    fn get_recall_engine(&self) -> Option<Gd<LanguageEngine>> {
        self.recall_engine.as_ref().filter(|engine| engine.is_instance_valid()).cloned()
    }

    /// It is no longer offered, from the next reply on.
    #[func]
    fn remove_action(&mut self, name: GString) {
        self.actions.remove(&name.to_string());
    }
}

impl LanguageCharacter {
    pub fn engine_id(&self) -> Option<InstanceId> {
        self.engine.as_ref().map(Gd::instance_id_unchecked)
    }

    pub fn order_snapshot(&mut self) -> AwaitedSnapshot {
        self.conversation.order_snapshot(self.facts.clone())
    }

    /// Carries out the calls that no turn or restore holds up, even if its node is paused.
    pub fn catch_up(&mut self, loaded: &Rc<Loaded>) {
        self.conversation.session(loaded);
    }

    /// Later calls wait until the token is dropped.
    pub fn begin_restore(&mut self, token: &Rc<()>) {
        self.conversation.cancel();
        self.conversation.add(Order::AwaitRestore { token: Rc::downgrade(token), replaced_facts: self.facts.len() });
    }

    pub fn take_restored(&mut self, loaded: &Rc<Loaded>, restored: Snapshot, token: &Rc<()>) {
        self.conversation.take_restored(loaded, restored, token, &mut self.facts);
    }

    fn availability(&self) -> Availability {
        availability_of(self.engine.as_ref().context("the LanguageCharacter has no engine")?)
    }

    fn next_notice(&mut self) -> Option<Notice> {
        let surroundings = Surroundings {
            engine: self.availability(),
            recall_engine: self.recall_engine.as_ref().map(availability_of),
            recalled_facts: self.recalled_facts as usize,
            facts: &self.facts,
            actions: &self.actions,
            max_action_rounds: self.max_action_rounds,
            replies_after_actions: self.replies_after_actions,
        };
        self.conversation.next_notice(&surroundings)
    }

    fn add_message(&mut self, role: Role, text: &GString) {
        let text = text.to_string();
        let edit = move |engine: &Engine, session| Ok(engine.add_message(session, role, &text)?);
        self.conversation.add(Order::Edit(Box::new(edit)));
    }

    /// The turn's own settings win over `settings`, and those over the other properties. Banned phrases add up.
    fn request_fields(&self, of_turn: &VarDictionary) -> Result<Map<String, Value>> {
        let mut fields = Map::new();
        fields.insert("max_tokens".into(), self.max_tokens.into());
        fields.insert("temperature".into(), self.temperature.into());
        fields.insert("priority".into(), self.priority.into());
        fields.insert("drop_old_turns".into(), true.into());
        for (name, text) in [("system_message", &self.persona), ("state_message", &self.state)] {
            if !text.is_empty() {
                fields.insert(name.into(), text.to_string().into());
            }
        }
        let mut banned: Vec<Value> = to_strings(&self.banned_phrases).into_iter().map(Value::from).collect();
        for settings in [&self.settings, of_turn] {
            fields.extend(to_object(settings)?);
            match fields.remove("banned_phrases") {
                Some(Value::Array(phrases)) => banned.extend(phrases),
                phrase => banned.extend(phrase),
            }
        }
        fields.insert("banned_phrases".into(), banned.into());
        Ok(fields)
    }
}

fn remove_system_message(engine: &Engine, session: SessionId) -> Result<()> {
    if engine.session_message(session, 0).is_ok_and(|first| first.role == Role::System) {
        engine.remove_messages(session, 0, 1)?;
    }
    Ok(())
}

fn availability_of(engine: &Gd<LanguageEngine>) -> Availability {
    if engine.is_instance_valid() { engine.bind().availability() } else { Err(anyhow!("the engine has been freed")) }
}
