//! All that passes between the host's threads, the preparation thread and whoever steps. Its lock is only ever held
//! briefly, which is why submitting, cancelling and polling never wait for a step.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::adapters::Adapters;
use super::prepare::{Prepared, Submitted};
use super::request::{Completion, Finish, Piece, Request, Status};
use super::session::Sessions;
use super::stats::Meter;
use crate::Error;
use crate::headroom::Claim;
use crate::sched::{RequestId, SessionId, State};

/// A request from its submission to its completion.
pub struct Ticket {
    pub status: Status,
    pub arrival_us: u64,
    priority: i32,
    pub session: Option<SessionId>,
    /// Whether the scheduler has it, so that only a step can end it.
    pub is_scheduled: bool,
    /// The pages that every budget must leave room for.
    promised_pages: usize,
    /// Its replies or continuations, and those that have ended.
    pub members: usize,
    ended: Vec<Completion>,
    /// For the tables that it joins, which double when they are full.
    _room: Claim,
}

#[derive(Default)]
pub struct Mailbox {
    pub last_id: u64,
    pub tickets: HashMap<RequestId, Ticket>,
    /// Yet to be prepared, most urgent first.
    pub submitted: BTreeMap<(i32, RequestId), Submitted>,
    pub prepared: VecDeque<Prepared>,
    pub cancels: Vec<RequestId>,
    pub flush: Option<RequestId>,
    pub completions: VecDeque<Completion>,
    /// Streamed pieces: whose each is, of which reply, its length and whether it is reasoning. Their bytes share one
    /// queue, so that none is allocated.
    pieces: VecDeque<(RequestId, usize, usize, bool)>,
    piece_bytes: VecDeque<u8>,
    /// What the host has asked for, by [`crate::kv::Tier`].
    pub budget_bytes: [usize; 2],
    /// How many requests have been promised each number of pages.
    promises: BTreeMap<usize, usize>,
    pub pinned_pages: usize,
    pub adapters: Adapters,
    pub sessions: Sessions,
    pub meter: Meter,
    /// Counts changes that give a sleeping stepper something to do.
    pub changes: u64,
    /// After this, the engine only reports it.
    pub failure: Option<Error>,
    pub stopping: bool,
}

impl Mailbox {
    pub fn open_ticket(&mut self, arrival_us: u64, request: &Request, room: Claim) -> RequestId {
        let ticket = Ticket {
            status: Status::default(),
            arrival_us,
            priority: request.priority,
            session: request.session,
            is_scheduled: false,
            promised_pages: 0,
            members: request.members(),
            ended: Vec::new(),
            _room: room,
        };
        let id = RequestId(self.last_id + 1);
        self.last_id += ticket.members as u64;
        self.tickets.insert(id, ticket);
        id
    }

    /// Queues a request for the scheduler, unless it has been cancelled meanwhile.
    pub fn accept(&mut self, prepared: Prepared, promised_pages: usize) {
        if let Some(ticket) = self.tickets.get_mut(&prepared.id) {
            (ticket.status.prompt_tokens, ticket.promised_pages) = (prepared.members[0].0.prompt_len, promised_pages);
            *self.promises.entry(promised_pages).or_default() += 1;
            self.prepared.push_back(prepared);
            self.changes += 1;
        }
    }

    /// The pages that a budget must have room for: the pins', and the largest accepted request's.
    pub fn reserved_pages(&self) -> usize {
        self.pinned_pages + self.promises.last_key_value().map_or(0, |(&pages, _)| pages)
    }

    /// The one place where a request ends; a second call for it does nothing.
    pub fn complete(&mut self, mut completion: Completion, now_us: u64) {
        let Some(ticket) = self.tickets.remove(&completion.id) else { return };
        self.submitted.remove(&(ticket.priority, completion.id));
        if let Some(count) = self.promises.get_mut(&ticket.promised_pages) {
            *count -= 1;
            if *count == 0 {
                self.promises.remove(&ticket.promised_pages);
            }
        }
        ticket.session.into_iter().for_each(|session| self.sessions.end_turn(session));
        completion.timings.total_us = now_us.saturating_sub(ticket.arrival_us);
        self.meter.count_finish(&completion.finish);
        self.completions.push_back(completion);
        self.changes += 1;
    }

    /// Completes a request once all of its replies or continuations have ended.
    pub fn end_member(&mut self, id: RequestId, completion: Completion, now_us: u64) {
        let Some(ticket) = self.tickets.get_mut(&id) else { return };
        ticket.ended.push(completion);
        if ticket.ended.len() == ticket.members {
            let whole = Completion::gather(std::mem::take(&mut ticket.ended));
            self.complete(whole, now_us);
        }
    }

    pub fn end_unscheduled(&mut self, id: RequestId, finish: Finish, now_us: u64) {
        self.complete(Completion::empty(id, finish), now_us);
    }

    pub fn status(&self, id: RequestId) -> Option<Status> {
        let completed = Status { state: State::Completed, ..Status::default() };
        self.tickets.get(&id).map(|ticket| ticket.status).or((1..=self.last_id).contains(&id.0).then_some(completed))
    }

    pub fn push_pieces(&mut self, id: RequestId, member: RequestId, [reasoning, answer]: [&str; 2]) {
        for (text, is_reasoning) in [(reasoning, true), (answer, false)] {
            if !text.is_empty() {
                self.pieces.push_back((id, (member.0 - id.0) as usize, text.len(), is_reasoning));
                self.piece_bytes.extend(text.as_bytes());
            }
        }
    }

    pub fn pop_piece(&mut self) -> Option<Piece> {
        let (id, index, len, is_reasoning) = self.pieces.pop_front()?;
        let text = String::from_utf8(self.piece_bytes.drain(..len).collect()).expect("pieces are whole UTF-8");
        Some(Piece { id, index, text, is_reasoning })
    }

    pub fn has_events(&self) -> bool {
        !self.pieces.is_empty() || !self.completions.is_empty()
    }
}
