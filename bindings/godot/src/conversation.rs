//! A character's session, and the orders that wait for it. They are carried out one at a time, as they were given.

use std::cell::OnceCell;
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

    /// `None` if it is another engine's.
    pub fn id_in(&self, loaded: &Rc<Loaded>) -> Option<SessionId> {
        self.loaded.ptr_eq(&Rc::downgrade(loaded)).then_some(self.id)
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

/// All that a save holds of a character.
pub struct Snapshot {
    pub session: OpenSession,
    pub facts: PackedStringArray,
}

/// Empty until the character has carried out the orders from before the save.
pub type AwaitedSnapshot = Rc<OnceCell<Result<Snapshot>>>;

pub type Edit = Box<dyn FnOnce(&Engine, SessionId) -> Result<()>>;

pub enum Order {
    Speak(Promise, Box<Turn>),
    Edit(Edit),
    /// Forks the session for a save, so that no later order changes what is saved.
    Snapshot {
        facts: PackedStringArray,
        awaited: AwaitedSnapshot,
    },
    /// Holds up the later orders for as long as the restore has this token. The facts after the first `replaced_facts`
    /// were remembered while it ran, and outlast it.
    AwaitRestore {
        token: Weak<()>,
        replaced_facts: usize,
    },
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

    /// A save holds completed turns only, so it goes ahead of those that run or wait.
    pub fn order_snapshot(&mut self, facts: PackedStringArray) -> AwaitedSnapshot {
        let awaited = AwaitedSnapshot::default();
        let place = self.place_of_first_turn().unwrap_or(self.orders.len());
        self.orders.insert(place, Order::Snapshot { facts, awaited: awaited.clone() });
        awaited
    }

    pub fn refuse(&mut self, promise: Promise, error: &anyhow::Error) {
        self.finished.push_back((promise, failure(error)));
    }

    pub fn is_idle(&self) -> bool {
        self.orders.is_empty() && self.finished.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.place_of_first_turn().is_some()
    }

    fn place_of_first_turn(&self) -> Option<usize> {
        self.orders.iter().position(|order| matches!(order, Order::Speak(..)))
    }

    /// The session, after the orders that no turn or restore holds up.
    pub fn session(&mut self, loaded: &Rc<Loaded>) -> SessionId {
        self.session.take_if(|session| session.id_in(loaded).is_none());
        let id = self.session.get_or_insert_with(|| OpenSession::new(loaded, loaded.engine.create_session())).id;
        self.orders.retain(|order| !matches!(order, Order::AwaitRestore { token, .. } if token.strong_count() == 0));
        while let Some(order) = self.orders.pop_front() {
            match order {
                Order::Edit(edit) => {
                    self.said_before_last_reply = None;
                    if let Err(error) = edit(&loaded.engine, id) {
                        godot_warn!("libengine: {error:#}");
                    }
                }
                Order::Snapshot { facts, awaited } => {
                    let fork = loaded.engine.fork_session(id).map_err(anyhow::Error::from);
                    let _ = awaited.set(fork.map(|fork| Snapshot { session: OpenSession::new(loaded, fork), facts }));
                }
                waiting @ (Order::Speak(..) | Order::AwaitRestore { .. }) => {
                    self.orders.push_front(waiting);
                    break;
                }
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
        if let Some(place) = self.place_of_first_turn()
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

    /// Puts what was restored in place of the session and of the character's `facts`, also for the saves that wait.
    pub fn take_restored(
        &mut self,
        loaded: &Rc<Loaded>,
        restored: Snapshot,
        token: &Rc<()>,
        facts: &mut PackedStringArray,
    ) {
        // A save from before the restore still needs the old session.
        self.session(loaded);
        let own_token = Rc::downgrade(token);
        let own_order = self.orders.iter().enumerate().find_map(|(place, order)| match order {
            Order::AwaitRestore { token, replaced_facts } if token.ptr_eq(&own_token) => Some((place, *replaced_facts)),
            _ => None,
        });
        let Some((place, replaced)) = own_order else { return };
        self.orders.drain(..=place);
        self.said_before_last_reply = None;
        let Snapshot { session, facts: restored_facts } = restored;
        self.session = Some(session);

        let after_restore = |facts: &PackedStringArray| -> PackedStringArray {
            restored_facts.as_slice().iter().chain(facts.as_slice().iter().skip(replaced)).cloned().collect()
        };
        *facts = after_restore(facts);
        for order in &mut self.orders {
            match order {
                Order::Snapshot { facts, .. } => *facts = after_restore(facts),
                Order::AwaitRestore { replaced_facts, .. } => {
                    *replaced_facts = restored_facts.len() + replaced_facts.saturating_sub(replaced);
                }
                Order::Speak(..) | Order::Edit(_) => {}
            }
        }
    }
}
