//! The calls that start a request, follow it, and take what it gives. None of them waits for a step.

use std::time::Duration;

use super::adapters::HeldAdapter;
use super::completion::{Completion, Event, Finish, Piece, Status};
use super::mailbox::{Command, Delivery, Mailbox, SequenceState, Ticket};
use super::prepare::{Lane, Preparation, Submitted, Urgency};
use super::request::{Prompt, Request};
use super::session::{History, Past, take_chat};
use super::{Engine, Options, Shared};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::sched::{RequestId, SequenceId};
use crate::text::MAX_TEXT_BYTES;

/// Token prompts up to this long are checked and queued on the caller's thread, which takes a few microseconds.
const INLINE_TOKENS: usize = 1 << 14;

/// More than a token stands for in ordinary text, with its share of the messages' JSON.
const HISTORY_BYTES_PER_TOKEN: usize = 8;

impl Shared {
    /// Gives the request its session's settings, and joins its prompt to the history. A fault in the prompt is the
    /// inner error, as it arrives as a failed completion.
    pub(super) fn join_session(&self, request: &mut Request, history: &History) -> Result<Result<Past>> {
        let chat = match take_chat(request) {
            Ok(chat) => chat,
            Err(fault) => return Ok(Err(fault)),
        };
        if let Some(settings) = &history.settings {
            settings.fill(request, self)?;
            request.check(self.info.vocabulary).map_err(|error| error.within("with its session's settings"))?;
        }
        Ok(Past::join(history, chat, request))
    }

    pub(super) fn check_room_in_queue(&self, mailbox: &Mailbox) -> Result<()> {
        mailbox.check_running()?;
        ensure!(!mailbox.stopping, Cancelled, "the engine has been stopped");
        let Options { slots, max_queue, .. } = self.options;
        ensure!(
            mailbox.unfinished() < slots + max_queue,
            QueueFull,
            "the queue is full: {max_queue} requests wait for {slots} slots"
        );
        ensure!(
            mailbox.queued_bytes() < self.queue_limit_bytes,
            QueueFull,
            "the queue is full: requests that have not ended or have not been polled take its {} bytes",
            self.queue_limit_bytes
        );
        Ok(())
    }
}

impl Engine {
    /// Queues a request. Unless this fails, exactly one completion follows, which [`Engine::poll_event`] gives.
    pub fn submit(&self, request: Request) -> Result<RequestId> {
        self.queue(request, Delivery::Polled)
    }

    pub(super) fn queue(&self, mut request: Request, delivery: Delivery) -> Result<RequestId> {
        let shared = self.shared()?;
        let context = shared.sizes.context_tokens;
        request.check_task(shared.info.model.kind)?;
        request.check(shared.info.vocabulary)?;
        if let Some(speculation) = request.speculation {
            shared.options.check_speculation(speculation)?;
        }
        let is_scoring = request.is_scoring();
        // Scoring only reads its session, so it may run beside a turn.
        let turn_of = request.session.filter(|_| !is_scoring);
        let calls = turn_of.map(|_| shared.lock_sessions());
        let history = match request.session {
            None => None,
            Some(session) if is_scoring => Some(shared.mailbox().sessions.history(session)?),
            Some(session) => Some(shared.mailbox().sessions.idle_history(session)?),
        };
        let mut input_bytes = request.input_bytes();
        let mut prompt_len = request.prompt_len();
        let mut past = Ok(None);
        if let Some(history) = &history {
            past = shared.join_session(&mut request, history)?.map(Some);
            let most_read = if request.drop_old_turns { HISTORY_BYTES_PER_TOKEN * context } else { MAX_TEXT_BYTES };
            input_bytes += history.fixed_bytes() + history.transcript.bytes().min(most_read);
            prompt_len += history.tokens.len();
        }
        let bytes = request.queued_bytes(input_bytes);
        let builds_list = shared.phrase_lists.lacks(&request.banned_phrases);
        // Building a list of phrases reads every token, which takes about as long as tokenizing a byte for each.
        let lane = Lane::for_text(input_bytes + if builds_list { shared.info.vocabulary } else { 0 });
        drop(claim(request.sequences() * size_of::<Completion>(), "another request")?);

        let mut mailbox = shared.mailbox();
        shared.check_room_in_queue(&mailbox)?;
        let adapter = mailbox.adapters.hold(request.adapter)?;
        let scope = HeldAdapter::scope(adapter.as_ref());
        let arrival_us = shared.now_us();
        let ticket = Ticket {
            arrival_us,
            priority: request.priority,
            deadline_us: request.deadline_us.map(|after_us| arrival_us.saturating_add(after_us)),
            session: turn_of,
            adapter,
            promise: mailbox.promises.estimate(request.estimated_lengths(prompt_len, context)),
            bytes,
            is_scoring,
            has_grammar: false,
            prompt_tokens: 0,
            sequences: (0..request.sequences()).map(|_| SequenceState::Unscheduled).collect(),
            slots: 0,
            has_started: false,
        };
        let id = mailbox.open_ticket(ticket);
        if delivery == Delivery::ToReply {
            mailbox.events.add_listener(id);
        }
        let joined = past.as_ref().ok().and_then(Option::as_ref);
        let _turn_before = turn_of.and_then(|session| mailbox.sessions.begin_turn(session, id, joined));
        drop(calls);
        let past = match past {
            Ok(past) => past,
            Err(error) => {
                mailbox.stop_request(id, &Finish::Failed(error), arrival_us);
                shared.publish_change(mailbox);
                return Ok(id);
            }
        };
        let is_quick = request.constraint.is_none()
            && !builds_list
            && request.continuations.is_empty()
            && matches!(&request.prompt, Prompt::Tokens(tokens) if tokens.len() <= INLINE_TOKENS);
        let urgency = Urgency::of_request(request.priority, id);
        let submitted = Submitted { id, request, arrival_us, past, bytes, scope };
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

    /// The next piece of text or completion of any submitted request. A completion comes after all of its text.
    pub fn poll_event(&self) -> Option<Event> {
        let event = self.shared().ok()?.mailbox().take_event(None)?;
        Some(event.into_event())
    }

    /// The oldest completion that has not been polled.
    pub fn poll_completed(&self) -> Option<Completion> {
        let ended = self.shared().ok()?.mailbox().take_ended()?;
        Some(ended.into_completion())
    }

    /// The next piece of any streaming request. All of a request's pieces are queued before its completion is.
    pub fn poll_text(&self) -> Option<Piece> {
        self.shared().ok()?.mailbox().events.polled.pop_piece()
    }

    /// Sleeps until there is text or a completion to poll; returns false if the time runs out or the engine stops.
    pub fn wait(&self, timeout: Duration) -> bool {
        let Ok(shared) = self.shared() else { return false };
        let is_empty = |mailbox: &Mailbox| mailbox.events.polled.is_empty();
        !is_empty(&shared.wait_while(&shared.events_arrived, Some(timeout), is_empty))
    }
}
