//! The calls that start a request, follow it, and take what it gives. None of them waits for a step.

use std::time::Duration;

use super::adapters::HeldAdapter;
use super::mailbox::{Command, Ticket, Whereabouts};
use super::prepare::{Lane, Preparation, Submitted, Urgency};
use super::request::{Completion, Finish, Piece, Prompt, Request, Status};
use super::{Engine, Options};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::sched::{RequestId, SequenceId};

/// Token prompts up to this long are checked and queued on the caller's thread, which takes a few microseconds.
const INLINE_TOKENS: usize = 1 << 14;

impl Engine {
    /// Queues a request. Unless this fails, exactly one completion follows.
    pub fn submit(&self, request: Request) -> Result<RequestId> {
        let shared = self.shared()?;
        request.check_task(shared.info.model.kind)?;
        request.check(shared.info.vocabulary)?;
        if let Some(speculation) = request.speculation {
            shared.options.check_speculation(speculation)?;
        }
        let history = request.session.map(|session| shared.mailbox().sessions.history(session)).transpose()?;
        let bytes = request.queued_bytes(history.as_deref());
        let lengths = request.estimated_lengths(history.as_deref(), shared.sizes.context_tokens);
        let builds_list = shared.phrase_lists.lacks(&request.banned_phrases);
        // Building a list of phrases reads every token, which takes about as long as tokenizing a byte for each.
        let list_bytes = if builds_list { shared.info.vocabulary } else { 0 };
        let lane = Lane::for_text(request.input_bytes(history.as_deref()) + list_bytes);
        drop(claim(request.sequences() * size_of::<Completion>(), "another request")?);

        let mut mailbox = shared.mailbox();
        mailbox.check_running()?;
        ensure!(!mailbox.stopping, Cancelled, "the engine has been stopped");
        let Options { slots, max_queue, .. } = shared.options;
        ensure!(
            mailbox.unfinished() < slots + max_queue,
            QueueFull,
            "the queue is full: {max_queue} requests wait for {slots} slots"
        );
        ensure!(
            mailbox.queued_bytes() < shared.queue_limit_bytes,
            QueueFull,
            "the queue is full: requests that have not ended or have not been polled take its {} bytes",
            shared.queue_limit_bytes
        );
        let adapter = mailbox.adapters.hold(request.adapter)?;
        let scope = HeldAdapter::scope(adapter.as_ref());
        // The history may have grown since it was measured.
        let history = request.session.map(|session| mailbox.sessions.reserve(session)).transpose()?;
        let arrival_us = shared.now_us();
        let ticket = Ticket {
            arrival_us,
            priority: request.priority,
            deadline_us: request.deadline_us.map(|after_us| arrival_us.saturating_add(after_us)),
            session: request.session,
            next_history: None,
            adapter,
            promise: mailbox.promises.estimate(lengths),
            bytes,
            is_scoring: request.is_scoring(),
            has_grammar: false,
            prompt_tokens: 0,
            sequences: (0..request.sequences()).map(|_| Whereabouts::Unscheduled).collect(),
            slots: 0,
            has_started: false,
        };
        let id = mailbox.open_ticket(ticket);
        let is_quick = request.constraint.is_none()
            && !builds_list
            && request.continuations.is_empty()
            && matches!(&request.prompt, Prompt::Tokens(tokens) if tokens.len() <= INLINE_TOKENS);
        let urgency = Urgency { priority: request.priority, id: SequenceId { request: id, index: 0 } };
        let submitted = Submitted { id, request, arrival_us, history, scope };
        if is_quick {
            drop(mailbox);
            shared.prepare(submitted);
        } else {
            mailbox.preparation.add(lane, urgency, Preparation::Tokenize(Box::new(submitted)));
            // A sleeping stepper has to learn of the deadline.
            shared.publish_change(mailbox);
        }
        Ok(id)
    }

    /// Ends a request as cancelled, with what it has so far, unless it has already ended. The id of reply `i` of a
    /// request for `n`, which is the request's plus `i`, cancels that reply alone.
    pub fn cancel(&self, id: RequestId) -> Result<()> {
        self.status(id)?;
        let now_us = self.shared.now_us();
        self.shared.change(|mailbox| match mailbox.find(id) {
            Some(SequenceId { request, index: 0 }) => mailbox.stop_request(request, &Finish::Cancelled, now_us),
            Some(reply) => mailbox.stop_sequence(reply, &Finish::Cancelled, now_us),
            None => {}
        });
        Ok(())
    }

    /// Starts every request submitted so far without waiting for a fuller batch.
    pub fn flush(&self) {
        if let Ok(shared) = self.shared() {
            shared.change(|mailbox| mailbox.commands.push_back(Command::Flush { through: mailbox.last_id() }));
        }
    }

    /// How far a request has come, or one of its replies.
    pub fn status(&self, id: RequestId) -> Result<Status> {
        self.shared()?.mailbox().status(id).ok_or_else(|| error!(NotFound, "no request has the id {}", id.0))
    }

    /// The requests that have not ended.
    pub fn unfinished(&self) -> usize {
        self.shared().map_or(0, |shared| shared.mailbox().unfinished())
    }

    /// The oldest completion that has not been polled.
    pub fn poll_completed(&self) -> Option<Completion> {
        let ended = self.shared().ok()?.mailbox().take_ended()?;
        Some(ended.into_completion())
    }

    /// The next piece of any streaming request. All of a request's pieces are queued before its completion is.
    pub fn poll_text(&self) -> Option<Piece> {
        self.shared().ok()?.mailbox().events.pop_piece()
    }

    /// Sleeps until there is text or a completion to poll; returns false if the time runs out or the engine stops.
    pub fn wait(&self, timeout: Duration) -> bool {
        let Ok(shared) = self.shared() else { return false };
        !shared.wait_while(&shared.events_arrived, Some(timeout), |mailbox| mailbox.events.is_empty()).events.is_empty()
    }
}
