//! Where each request's text and completion wait: in the queue that the host polls, or in that of its own `Reply`.

use std::collections::BTreeMap;
use std::task::Waker;

use super::event_queue::{EventQueue, QueuedEvent};
use crate::engine::ended::EndedRequest;
use crate::engine::reply::ReplyState;
use crate::sched::{RequestId, SequenceId};

/// Who takes a request's events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Polled,
    ToReply,
}

#[derive(Default)]
struct Listener {
    queue: EventQueue,
    waker: Option<Waker>,
    /// Its `Reply` has been dropped, so the request's events are too.
    has_left: bool,
}

#[derive(Default)]
pub struct Events {
    pub polled: EventQueue,
    listeners: BTreeMap<RequestId, Listener>,
    /// The sum over the listeners' queues.
    listeners_text_bytes: usize,
    /// A waker runs the host's code, so it is called or dropped only outside the mailbox's lock.
    pub due_wakers: Vec<Waker>,
}

impl Events {
    /// The memory that text takes until the host has it.
    pub fn text_bytes(&self) -> usize {
        self.polled.text_bytes() + self.listeners_text_bytes
    }

    #[cfg(feature = "internals")]
    pub fn ended(&self) -> impl Iterator<Item = &EndedRequest> {
        self.polled.ended().chain(self.listeners.values().flat_map(|listener| listener.queue.ended()))
    }

    pub fn add_listener(&mut self, id: RequestId) {
        self.listeners.insert(id, Listener::default());
    }

    /// Queues what the reply has gained since the last time, as far as its request streams it.
    pub fn push_news(&mut self, sequence: SequenceId, reply: &mut ReplyState) {
        match self.listeners.get_mut(&sequence.request) {
            None => self.polled.push_news(sequence, reply),
            Some(listener) if listener.has_left => {}
            Some(listener) => {
                let bytes_before = listener.queue.text_bytes();
                listener.queue.push_news(sequence, reply);
                self.listeners_text_bytes += listener.queue.text_bytes() - bytes_before;
                if !listener.queue.is_empty() {
                    self.due_wakers.extend(listener.waker.take());
                }
            }
        }
    }

    /// Gives the request back if nobody is left to take it.
    pub fn push_ended(&mut self, request: Box<EndedRequest>) -> Option<Box<EndedRequest>> {
        match self.listeners.get_mut(&request.id) {
            None => self.polled.push_ended(request),
            Some(listener) if listener.has_left => {
                self.listeners.remove(&request.id);
                return Some(request);
            }
            Some(listener) => {
                listener.queue.push_ended(request);
                self.due_wakers.extend(listener.waker.take());
            }
        }
        None
    }

    /// The listener is removed with its last event.
    pub fn pop_for_listener(&mut self, id: RequestId) -> Option<QueuedEvent> {
        let queue = &mut self.listeners.get_mut(&id)?.queue;
        let bytes_before = queue.text_bytes();
        let event = queue.pop()?;
        self.listeners_text_bytes -= bytes_before - queue.text_bytes();
        if matches!(event, QueuedEvent::Ended(_)) {
            self.listeners.remove(&id);
        }
        Some(event)
    }

    /// Has the waker called at the request's next event. Returns the one before it.
    pub fn replace_waker(&mut self, id: RequestId, waker: Waker) -> Option<Waker> {
        match self.listeners.get_mut(&id) {
            Some(listener) => listener.waker.replace(waker),
            None => Some(waker),
        }
    }

    pub fn wake_all_listeners(&mut self) {
        self.due_wakers.extend(self.listeners.values_mut().filter_map(|listener| listener.waker.take()));
    }

    /// Drops the listener's text. Gives its request, if that has ended.
    pub fn remove_listener(&mut self, id: RequestId) -> Option<Box<EndedRequest>> {
        let mut listener = self.listeners.remove(&id)?;
        self.listeners_text_bytes -= listener.queue.text_bytes();
        self.due_wakers.extend(listener.waker);
        let ended = listener.queue.pop_ended();
        if ended.is_none() {
            self.listeners.insert(id, Listener { has_left: true, ..Listener::default() });
        }
        ended
    }

    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        let text_bytes: usize = self.listeners.values().map(|listener| listener.queue.text_bytes()).sum();
        assert_eq!(text_bytes, self.listeners_text_bytes);
    }
}
