//! What the host's threads and the engine's own have in common: the model's facts, and the mailbox with its signals.
//!
//! Whoever changes the mailbox unlocks it through [`Shared::announce`] or a call that ends in that, if the change may
//! give a sleeping thread something to do. Wakers are called only once the lock has been released.

use std::cell::Cell;
use std::hash::RandomState;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::grammars::GrammarCache;
use super::mailbox::Mailbox;
use super::saves::Identity;
use super::{Info, Options};
use crate::clock::{SharedClock, Stopwatch};
use crate::filter::PhraseCache;
use crate::model::{Classifier, Targets};
use crate::pool::Workers;
use crate::runner::Sizes;
use crate::system::is_own_thread;
use crate::text::Text;
use crate::thread_flag::while_set;
use crate::weights::is_in_reader;

thread_local! {
    /// A waker is the host's code, and may run in the middle of a step.
    static IS_IN_WAKER: Cell<bool> = const { Cell::new(false) };
}

pub struct Shared {
    pub options: Options,
    pub info: Info,
    pub text: Arc<Text>,
    pub grammars: GrammarCache,
    pub phrase_lists: PhraseCache,
    pub adapter_targets: Targets,
    /// Only a reranker has one.
    pub classifier: Option<Arc<Classifier>>,
    pub sizes: Sizes,
    /// The most memory that requests may take from their submission until they are polled.
    pub queue_limit_bytes: usize,
    pub clock: SharedClock,
    /// Whether the engine is paused, and the time that requests go by. It is paused and resumed as a change of the mail.
    pub stopwatch: Stopwatch,
    pub workers: Workers,
    pub seeds: RandomState,
    pub identity: Identity,
    /// Held by a host's call that changes a session.
    pub session_calls: Mutex<()>,
    pub mailbox: Mutex<Mailbox>,
    /// Wakes a preparation thread.
    pub work_arrived: Condvar,
    /// Wakes whoever waits to step.
    pub changed: Condvar,
    /// Wakes hosts that wait for text or completions.
    pub events_arrived: Condvar,
    pub preparation_threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Shared {
    pub fn now_us(&self) -> u64 {
        self.stopwatch.elapsed().as_micros() as u64
    }

    pub fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the mail, and wakes all who may care.
    pub fn change<T>(&self, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let mut mailbox = self.mailbox();
        let outcome = change(&mut mailbox);
        self.publish_change(mailbox);
        outcome
    }

    pub fn publish_change(&self, mut mailbox: MutexGuard<'_, Mailbox>) {
        mailbox.changes += 1;
        self.announce(mailbox);
        self.changed.notify_all();
    }

    /// Unlocks the mailbox, and wakes hosts and preparation threads for whom it holds something.
    pub fn announce(&self, mut mailbox: MutexGuard<'_, Mailbox>) {
        let has_events = !mailbox.events.polled.is_empty();
        let wakers = std::mem::take(&mut mailbox.events.due_wakers);
        let has_work = mailbox.preparation.needs_a_thread();
        drop(mailbox);
        for waker in wakers {
            while_set(&IS_IN_WAKER, || waker.wake());
        }
        if has_events {
            self.events_arrived.notify_all();
        }
        if has_work {
            self.work_arrived.notify_one();
        }
    }

    /// Has a preparation thread free what would take too long to free in a step.
    pub fn discard(&self, garbage: Box<dyn Send>) {
        let mut mailbox = self.mailbox();
        mailbox.preparation.discard(garbage);
        self.announce(mailbox);
    }

    /// Sleeps on a signal while the condition holds, until the timeout or until the engine stops.
    pub fn wait_while(
        &self,
        signal: &Condvar,
        timeout: Option<Duration>,
        condition: impl Fn(&Mailbox) -> bool,
    ) -> MutexGuard<'_, Mailbox> {
        let waits = |mailbox: &mut Mailbox| !mailbox.stopping && condition(mailbox);
        match timeout {
            None => signal.wait_while(self.mailbox(), waits).unwrap_or_else(PoisonError::into_inner),
            Some(timeout) => {
                signal.wait_timeout_while(self.mailbox(), timeout, waits).unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }

    /// A game that saves and quits must not lose its save. A preparation thread writes it, and needs no steps.
    pub fn stop(&self) {
        // In a callback, the save may be waiting for this very thread.
        let may_wait = !is_own_thread() && !is_in_reader() && !IS_IN_WAKER.get();
        let mut mailbox = self.wait_while(&self.changed, None, |mailbox| may_wait && !mailbox.file_saves.is_empty());
        mailbox.stopping = true;
        mailbox.preparation.interrupt_all();
        mailbox.events.wake_all_listeners();
        self.announce(mailbox);
        for signal in [&self.work_arrived, &self.changed, &self.events_arrived] {
            signal.notify_all();
        }
    }
}
