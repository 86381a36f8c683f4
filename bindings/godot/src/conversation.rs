//! A character's session, and the orders that wait for it. They are carried out one at a time, as they were given.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use anyhow::Result;
use engine::{Engine, SessionId};
use godot::prelude::*;

use crate::actions::Invocation;
use crate::loaded::Loaded;
use crate::promise::{Promise, cancelled, failure};
use crate::recall::Vectors;
use crate::turn::{Progress, Surroundings, Turn, interrupt_reply};

/// Dropping it closes the session.
pub struct OpenSession {
    /// Weak, so that freeing the engine's node frees the model.
    loaded: Weak<Loaded>,
    id: SessionId,
}

impl OpenSession {
    pub fn new(loaded: &Rc<Loaded>, id: SessionId) -> Self {
        Self { loaded: Rc::downgrade(loaded), id }
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        if let Some(loaded) = self.loaded.upgrade() {
            // An engine that has failed has no session left to close.
            let _ = loaded.engine.close_session(self.id);
        }
    }
}

pub type Edit = Box<dyn FnOnce(&Engine, SessionId) -> Result<()>>;

pub enum Order {
    Speak(Promise, Box<Turn>),
    Edit(Edit),
    /// Holds up the later orders for as long as the restore has this token.
    AwaitRestore(Weak<()>),
}

/// What scripts are to be told.
pub enum Notice {
    Recalled(Vec<String>),
    Text(String),
    Call { name: String, arguments: VarDictionary },
    Action(Invocation),
    Finished(Promise, VarDictionary),
}

#[derive(Default)]
pub struct Conversation {
    /// The first may be a turn that has begun.
    orders: VecDeque<Order>,
    /// Turns that a call has ended.
    finished: VecDeque<(Promise, VarDictionary)>,
    /// While the history ends with a finished turn's words: what that turn said before its last reply.
    said_before_last_reply: Option<String>,
    session: Option<OpenSession>,
    vectors: Vectors,
}

impl Conversation {
    pub fn add(&mut self, order: Order) {
        self.orders.push_back(order);
    }

    pub fn refuse(&mut self, promise: Promise, error: &anyhow::Error) {
        self.finished.push_back((promise, failure(error)));
    }

    pub fn is_idle(&self) -> bool {
        self.orders.is_empty() && self.finished.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.orders.iter().any(|order| matches!(order, Order::Speak(..)))
    }

    /// The session, once it has all the edits that no turn holds up.
    pub fn session(&mut self, loaded: &Rc<Loaded>) -> SessionId {
        self.session.take_if(|session| !session.loaded.ptr_eq(&Rc::downgrade(loaded)));
        let id = self.session.get_or_insert_with(|| OpenSession::new(loaded, loaded.engine.create_session())).id;
        self.orders.retain(|order| !matches!(order, Order::AwaitRestore(token) if token.strong_count() == 0));
        while let Some(Order::Edit(edit)) = self.orders.pop_front_if(|order| matches!(order, Order::Edit(_))) {
            self.said_before_last_reply = None;
            if let Err(error) = edit(&loaded.engine, id) {
                godot_warn!("libengine: {error:#}");
            }
        }
        id
    }

    pub fn next_notice(&mut self, surroundings: &Surroundings) -> Option<Notice> {
        if let Some((promise, result)) = self.finished.pop_front() {
            return Some(Notice::Finished(promise, result));
        }
        if self.orders.is_empty() {
            return None;
        }
        let loaded = match &surroundings.engine {
            Ok(loaded) => loaded.as_ref()?,
            Err(error) => {
                self.end_turns(|_| failure(error));
                return self.finished.pop_front().map(|(promise, result)| Notice::Finished(promise, result));
            }
        };
        let session = self.session(loaded);
        let Some(Order::Speak(_, turn)) = self.orders.front_mut() else { return None };
        let result = match turn.advance(loaded, session, surroundings, &mut self.vectors) {
            Ok(Progress::Waiting) => return None,
            Ok(Progress::Notice(notice)) => return Some(notice),
            Ok(Progress::Finished(result)) => result,
            Err(error) => failure(error),
        };
        let Some(Order::Speak(promise, turn)) = self.orders.pop_front() else { return None };
        self.said_before_last_reply = turn.ends_with_words().then(|| turn.said_before_reply().to_owned());
        if !turn.ends_with_words() {
            turn.cancel();
        }
        Some(Notice::Finished(promise, result))
    }

    /// Ends the running turn and those that wait.
    pub fn cancel(&mut self) {
        self.end_turns(|turn| cancelled(turn.text()));
    }

    fn end_turns(&mut self, result: impl Fn(&Turn) -> VarDictionary) {
        for order in std::mem::take(&mut self.orders) {
            match order {
                Order::Speak(promise, turn) => {
                    self.finished.push_back((promise, result(&turn)));
                    self.said_before_last_reply = None;
                    turn.cancel();
                }
                other => self.orders.push_back(other),
            }
        }
    }

    /// Keeps the first turn that has not ended, or else the last one that has, with `shown` as all that was said.
    pub fn interrupt(&mut self, shown: &str, loaded: Option<&Rc<Loaded>>) {
        let session = loaded.map(|loaded| (&loaded.engine, self.session(loaded)));
        let place = self.orders.iter().position(|order| matches!(order, Order::Speak(..)));
        if let Some(place) = place
            && let Some(Order::Speak(promise, turn)) = self.orders.remove(place)
        {
            self.finished.push_back((promise, cancelled(shown)));
            self.said_before_last_reply = None;
            match turn.unsubmitted_exchange(shown) {
                Some(edit) => self.orders.insert(place, Order::Edit(edit)),
                None => turn.interrupt(shown),
            }
        } else if let (Some((engine, session)), Some(said_before)) = (session, &self.said_before_last_reply) {
            interrupt_reply(engine, session, said_before, shown);
        }
    }

    /// The session takes the place of the one before, and the orders from before its restore no longer apply.
    pub fn take_restored(&mut self, session: OpenSession, token: &Rc<()>) {
        let is_its_own = |order: &Order| matches!(order, Order::AwaitRestore(own) if own.ptr_eq(&Rc::downgrade(token)));
        let Some(place) = self.orders.iter().position(is_its_own) else { return };
        self.session = Some(session);
        self.said_before_last_reply = None;
        for order in self.orders.drain(..=place) {
            if let Order::Speak(promise, _) = order {
                self.finished.push_back((promise, cancelled("")));
            }
        }
    }
}
