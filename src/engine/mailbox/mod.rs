//! All that passes between the host's threads, the preparation threads and whoever steps.
//!
//! It lies under one lock, and no call here takes longer for a longer queue. That is why submitting, cancelling and
//! polling never wait for a step. A request ends in one place, [`Mailbox::complete_if_ended`], and so exactly once.

mod event_queue;
mod events;
mod promises;
mod ticket;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_queue::QueuedEvent;
pub use events::Delivery;
use events::Events;
pub use promises::{Lengths, Promises, check_budget};
pub use ticket::{SequenceState, Ticket};

use super::adapters::Adapters;
use super::completion::{Finish, Status};
use super::controls::Controls;
use super::ended::{EndedRequest, EndedSequence};
use super::grammars::BuiltMatcher;
use super::prepare::{Lane, Preparation, PreparationQueue, Urgency};
use super::saves::{Restoring, Transferred};
use super::session::Sessions;
use super::stats::{Meter, Stats};
use super::task::Prepared;
use crate::Error;
use crate::sched::{Job, RequestId, SequenceId, SessionId};
use crate::tier::Home;

/// Vocabulary tries that the budget has no room for stay this long after their last use, so that constrained requests
/// which come one after another do not each build them.
const GRAMMAR_LINGER: Duration = Duration::from_secs(10);

/// A request that the next step may take.
pub struct Ready {
    pub request: Arc<Prepared>,
    pub first_job: Job,
}

/// A scheduled sequence that a step is to end.
pub struct Ending {
    pub id: SequenceId,
    pub finish: Finish,
}

/// A change to the cache or to memory, which only the stepper can make.
pub enum Command {
    /// Keeps the pages of the session's history as it is by then, or none if it has been closed.
    ParkSession(SessionId),
    Import(Box<Restoring>),
    Unpin(RequestId),
    ClearCache,
    Flush {
        through: RequestId,
    },
    SetLayerPriority {
        layers: Range<usize>,
        priority: i32,
    },
    SetLayerCeiling {
        layers: Range<usize>,
        ceiling: Home,
    },
}

/// Whose turn it is with the stepper.
#[derive(Default)]
pub struct StepperAccess {
    /// Calls that want it. Steps let them go first.
    pub callers: usize,
    /// The card's time that the host has granted, and that the engine's thread has not yet taken up.
    pub grant: Option<Duration>,
    pub grant_use: GrantUse,
}

/// What the engine's thread is doing with the last grant that it took up.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum GrantUse {
    #[default]
    Over,
    Working,
    /// Time is left, and requests are being prepared. It goes on once the mail has changed from this count.
    Waiting {
        changes: u64,
    },
}

/// Counts over the tickets.
#[derive(Debug, Default, PartialEq)]
struct Counts {
    with_slot: usize,
    started: usize,
    with_grammar: usize,
    /// Also of requests that have ended and have not been polled.
    bytes: usize,
}

pub struct Mailbox {
    /// A request takes an id for each of its sequences, so that a host can name one of its replies.
    last_id: u64,
    tickets: BTreeMap<RequestId, Ticket>,
    counts: Counts,
    /// By time in microseconds, earliest first.
    deadlines: BTreeSet<(u64, RequestId)>,
    pub preparation: PreparationQueue,
    /// By priority, most urgent first, and then by arrival.
    ready: BTreeMap<(i32, RequestId), Box<Ready>>,
    pub endings: VecDeque<Ending>,
    pub commands: VecDeque<Command>,
    pub matchers: VecDeque<BuiltMatcher>,
    pub events: Events,
    pub promises: Promises,
    /// Saves to a file that have not ended. The engine does not stop before they have.
    pub file_saves: BTreeSet<RequestId>,
    /// Requests whose prompt is pinned.
    pub pins: BTreeSet<RequestId>,
    pub adapters: Adapters,
    pub sessions: Sessions,
    pub meter: Meter,
    pub access: StepperAccess,
    pub controls: Controls,
    /// Counts changes that give a sleeping stepper something to do.
    pub changes: u64,
    /// After this, the engine only reports it.
    pub failure: Option<Error>,
    pub stopping: bool,
}

impl Mailbox {
    pub fn new(promises: Promises, controls: Controls) -> Self {
        Self {
            last_id: 0,
            tickets: BTreeMap::new(),
            counts: Counts::default(),
            deadlines: BTreeSet::new(),
            preparation: PreparationQueue::default(),
            ready: BTreeMap::new(),
            endings: VecDeque::new(),
            commands: VecDeque::new(),
            matchers: VecDeque::new(),
            events: Events::default(),
            promises,
            file_saves: BTreeSet::new(),
            pins: BTreeSet::new(),
            adapters: Adapters::default(),
            sessions: Sessions::default(),
            meter: Meter::default(),
            access: StepperAccess::default(),
            controls,
            changes: 0,
            failure: None,
            stopping: false,
        }
    }

    pub fn check_running(&self) -> crate::Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Whether the engine's thread has granted time to use.
    pub fn has_time_to_use(&self) -> bool {
        let goes_on = match self.access.grant_use {
            GrantUse::Over => false,
            GrantUse::Working => true,
            GrantUse::Waiting { changes } => changes != self.changes,
        };
        goes_on || self.access.grant.is_some()
    }

    pub fn last_id(&self) -> RequestId {
        RequestId(self.last_id)
    }

    pub fn unfinished(&self) -> usize {
        self.tickets.len()
    }

    pub fn queued_bytes(&self) -> usize {
        self.counts.bytes + self.events.text_bytes()
    }

    pub fn ticket(&mut self, id: RequestId) -> Option<&mut Ticket> {
        self.tickets.get_mut(&id)
    }

    pub fn open_ticket(&mut self, ticket: Ticket) -> RequestId {
        let id = RequestId(self.last_id + 1);
        self.last_id += ticket.sequences.len() as u64;
        self.counts.bytes += ticket.bytes;
        if let Some(deadline_us) = ticket.deadline_us {
            self.deadlines.insert((deadline_us, id));
        }
        self.tickets.insert(id, ticket);
        id
    }

    /// The sequence that a host's id names, if its request has not ended.
    pub fn find(&self, id: RequestId) -> Option<SequenceId> {
        let (&request, ticket) = self.tickets.range(..=id).next_back()?;
        let index = (id.0 - request.0) as usize;
        (index < ticket.sequences.len()).then_some(SequenceId { request, index })
    }

    /// `None` if no request has ever had the id.
    pub fn status(&self, id: RequestId) -> Option<Status> {
        match self.find(id) {
            Some(SequenceId { request, index: 0 }) => Some(self.tickets[&request].status()),
            Some(SequenceId { request, index }) => Some(self.tickets[&request].sequence_status(index)),
            None => (1..=self.last_id).contains(&id.0).then_some(Status::COMPLETED),
        }
    }

    /// Promises a tokenized request its room. Returns whether it goes on, which it does not if it has ended meanwhile.
    pub fn accept(&mut self, request: &Prepared) -> crate::Result<bool> {
        let Some(ticket) = self.tickets.get_mut(&request.id) else { return Ok(false) };
        let lengths =
            Lengths { tokens: request.promised_tokens(), pinned_tokens: request.pin.then_some(request.prompt_len) };
        self.promises.make_exact(&mut ticket.promise, lengths)?;
        ticket.has_grammar = request.task.grammar().is_some();
        if ticket.has_grammar {
            self.counts.with_grammar += 1;
            self.preparation.keep_grammars();
        }
        Ok(true)
    }

    pub fn make_ready(&mut self, ready: Box<Ready>) {
        let id = ready.request.id;
        match self.tickets.get_mut(&id) {
            Some(ticket) => {
                ticket.prompt_tokens = ready.first_job.prompt_len;
                self.ready.insert((ticket.priority, id), ready);
            }
            None => self.preparation.discard(ready),
        }
    }

    pub fn take_ready(&mut self) -> Option<Box<Ready>> {
        self.ready.pop_first().map(|(_, ready)| ready)
    }

    /// Marks the request's next unscheduled sequence as the scheduler's, and returns its index.
    pub fn schedule_next(&mut self, request: RequestId) -> Option<usize> {
        let ticket = self.tickets.get_mut(&request)?;
        let index = ticket.sequences.iter().position(|sequence| matches!(sequence, SequenceState::Unscheduled))?;
        ticket.sequences[index] = SequenceState::Scheduled { status: ticket.sequence_status(index), ending: None };
        Some(index)
    }

    pub fn set_status(&mut self, id: SequenceId, new: Status) {
        let Some(ticket) = self.tickets.get_mut(&id.request) else { return };
        let SequenceState::Scheduled { status, .. } = &mut ticket.sequences[id.index] else { return };
        let has_slot = |status: Status| usize::from(status.state.has_slot());
        let old = std::mem::replace(status, new);
        self.counts.with_slot -= usize::from(ticket.slots > 0);
        ticket.slots = ticket.slots + has_slot(new) - has_slot(old);
        self.counts.with_slot += usize::from(ticket.slots > 0);
        if ticket.slots > 0 && !ticket.has_started {
            ticket.has_started = true;
            self.counts.started += 1;
        }
    }

    pub fn pin_is_made(&mut self, id: RequestId) {
        self.pins.insert(id);
        if let Some(ticket) = self.tickets.get_mut(&id) {
            self.promises.pin_is_made(&mut ticket.promise);
        }
    }

    /// Ends a whole request: at once if the scheduler has none of it, and otherwise by the next step.
    pub fn stop_request(&mut self, request: RequestId, finish: &Finish, now_us: u64) {
        let sequences = self.tickets.get(&request).map_or(0, |ticket| ticket.sequences.len());
        self.stop_sequences(request, 0..sequences, finish, now_us);
    }

    /// The same for one of its sequences.
    pub fn stop_sequence(&mut self, id: SequenceId, finish: &Finish, now_us: u64) {
        self.stop_sequences(id.request, id.index..id.index + 1, finish, now_us);
    }

    fn stop_sequences(&mut self, request: RequestId, indices: Range<usize>, finish: &Finish, now_us: u64) {
        let Some(ticket) = self.tickets.get_mut(&request) else { return };
        for index in indices {
            match &mut ticket.sequences[index] {
                unscheduled @ SequenceState::Unscheduled => {
                    *unscheduled = SequenceState::Ended(EndedSequence::without_results(finish.clone()));
                }
                SequenceState::Scheduled { ending: ending @ None, .. } => {
                    *ending = Some(finish.clone());
                    // The turn is dropped, so the session need not wait for the step.
                    if let Some(session) = ticket.session {
                        self.sessions.drop_turn(session, request, finish);
                    }
                    self.endings.push_back(Ending { id: SequenceId { request, index }, finish: finish.clone() });
                }
                SequenceState::Scheduled { ending: Some(_), .. }
                | SequenceState::BeingChecked(_)
                | SequenceState::Ended(_) => {}
            }
        }
        self.complete_if_ended(request, now_us);
    }

    /// How a scheduled sequence is to end, if a cancel, its deadline or a failure has settled that.
    pub fn settled_finish(&self, id: SequenceId) -> Option<Finish> {
        match &self.tickets.get(&id.request)?.sequences[id.index] {
            SequenceState::Scheduled { ending, .. } => ending.clone(),
            SequenceState::Unscheduled | SequenceState::BeingChecked(_) | SequenceState::Ended(_) => None,
        }
    }

    pub fn next_deadline_us(&self) -> Option<u64> {
        self.deadlines.first().map(|&(deadline_us, _)| deadline_us)
    }

    /// Stops one request whose deadline has come. Returns whether there was one.
    pub fn expire_one(&mut self, now_us: u64) -> bool {
        if self.next_deadline_us().is_none_or(|deadline_us| deadline_us > now_us) {
            return false;
        }
        let (_, id) = self.deadlines.pop_first().expect("there is a deadline");
        self.stop_request(id, &Finish::Deadline, now_us);
        true
    }

    /// For a sequence that the scheduler has given up.
    pub fn end_sequence(&mut self, id: SequenceId, ended: EndedSequence, now_us: u64) {
        let last_status = self.tickets.get(&id.request).map(|ticket| ticket.sequence_status(id.index));
        self.set_status(id, Status::COMPLETED);
        let Some((ticket, last_status)) = self.tickets.get_mut(&id.request).zip(last_status) else { return };
        ticket.bytes += ended.bytes();
        self.counts.bytes += ended.bytes();
        if ended.needs_check() {
            ticket.sequences[id.index] = SequenceState::BeingChecked(last_status);
            let urgency = Urgency { priority: ticket.priority, id };
            self.preparation.add(Lane::for_check(ended.schema_bytes()), urgency, Preparation::Check(id, ended));
        } else {
            self.end_checked(id, ended, now_us);
        }
    }

    /// For a sequence that has been checked against its schemas, or needs no check.
    pub fn end_checked(&mut self, id: SequenceId, ended: EndedSequence, now_us: u64) {
        if let Some(ticket) = self.tickets.get_mut(&id.request) {
            ticket.sequences[id.index] = SequenceState::Ended(ended);
        }
        self.complete_if_ended(id.request, now_us);
    }

    /// Completes a save or a restore, unless it has been cancelled.
    pub fn end_transfer(&mut self, request: RequestId, transferred: Transferred, now_us: u64) {
        match self.tickets.get_mut(&request) {
            Some(ticket) => ticket.sequences[0] = SequenceState::Ended(EndedSequence::of_transfer(transferred)),
            None => self.preparation.discard(Box::new(transferred)),
        }
        self.complete_if_ended(request, now_us);
    }

    fn complete_if_ended(&mut self, id: RequestId, now_us: u64) {
        if !self.tickets.get(&id).is_some_and(Ticket::has_ended) {
            return;
        }
        let ticket = self.tickets.remove(&id).expect("it was just found");
        self.file_saves.remove(&id);
        self.preparation.cancel(ticket.priority, id);
        if let Some(ready) = self.ready.remove(&(ticket.priority, id)) {
            self.preparation.discard(ready);
        }
        if let Some(deadline_us) = ticket.deadline_us {
            self.deadlines.remove(&(deadline_us, id));
        }
        self.promises.end(ticket.promise);
        self.counts.started -= usize::from(ticket.has_started);
        if ticket.has_grammar {
            self.counts.with_grammar -= 1;
            let free_at = (self.counts.with_grammar == 0).then(|| Instant::now() + GRAMMAR_LINGER);
            self.preparation.limit_grammars(self.ram_to_spare(), free_at);
        }
        let sequences = ticket.sequences.into_iter().map(|sequence| match sequence {
            SequenceState::Ended(ended) => ended,
            SequenceState::Unscheduled | SequenceState::Scheduled { .. } | SequenceState::BeingChecked(_) => {
                unreachable!("the request has ended")
            }
        });
        let ended = EndedRequest {
            id,
            is_scoring: ticket.is_scoring,
            sequences: sequences.collect(),
            total_us: now_us.saturating_sub(ticket.arrival_us),
            bytes: ticket.bytes,
        };
        if let Some(session) = ticket.session {
            self.sessions.drop_turn(session, id, ended.finish());
            let was_refused = !ticket.has_started && matches!(ended.finish(), Finish::Failed(_));
            if was_refused && let Some(turn) = self.sessions.forget_turn(session, id) {
                self.preparation.discard(Box::new(turn));
            }
        }
        // The first sequence makes the pin, but any sequence can fail the request, and then no host will unpin it.
        if !ended.finish().is_complete() && self.pins.remove(&id) {
            self.commands.push_back(Command::Unpin(id));
        }
        self.meter.count_finish(ended.finish());
        if let Some(unwanted) = self.events.push_ended(Box::new(ended)) {
            self.discard_ended(unwanted);
        }
        self.changes += 1;
    }

    pub fn take_ended(&mut self) -> Option<Box<EndedRequest>> {
        let ended = self.events.polled.pop_ended()?;
        self.counts.bytes -= ended.bytes;
        Some(ended)
    }

    /// The next event of the request that has this listener, or else of all that have none.
    pub fn take_event(&mut self, listener: Option<RequestId>) -> Option<QueuedEvent> {
        let event = match listener {
            Some(id) => self.events.pop_for_listener(id)?,
            None => self.events.polled.pop()?,
        };
        if let QueuedEvent::Ended(ended) = &event {
            self.counts.bytes -= ended.bytes;
        }
        Some(event)
    }

    /// Cancels the request of a listener that leaves, and drops its events.
    pub fn abandon(&mut self, id: RequestId, now_us: u64) {
        match self.events.remove_listener(id) {
            Some(ended) => self.discard_ended(ended),
            None => self.stop_request(id, &Finish::Cancelled, now_us),
        }
    }

    fn discard_ended(&mut self, ended: Box<EndedRequest>) {
        self.counts.bytes -= ended.bytes;
        self.preparation.discard(ended);
    }

    /// Ends whatever the stepper has not.
    pub fn fail_all(&mut self, error: &Error, now_us: u64) {
        let finish = Finish::Failed(error.clone());
        while let Some(&request) = self.tickets.keys().next() {
            self.stop_request(request, &finish, now_us);
            while let Some(Ending { id, .. }) = self.endings.pop_front() {
                self.end_sequence(id, EndedSequence::without_results(finish.clone()), now_us);
            }
            // A panic may have lost an ending that a step had taken.
            for sequence in self.ticket(request).into_iter().flat_map(|ticket| &mut ticket.sequences) {
                match sequence {
                    SequenceState::Scheduled { ending, .. } => *ending = None,
                    // The next round fails it, without waiting for its check.
                    SequenceState::BeingChecked(_) => *sequence = SequenceState::Unscheduled,
                    SequenceState::Unscheduled | SequenceState::Ended(_) => {}
                }
            }
        }
    }

    /// What the RAM budget leaves once the whole model and the promised KV are in it.
    pub fn ram_to_spare(&self) -> usize {
        let stats = &self.meter.stats;
        let asked = self.promises.asked();
        if stats.vram_budget_bytes > 0 {
            return asked.host.saturating_sub((stats.layer_bytes_in_ram + stats.layer_bytes_in_file) as usize);
        }
        let model_bytes = stats.ram_bytes - stats.kv_bytes + stats.layer_bytes_in_file;
        asked.device.saturating_sub((model_bytes + self.promises.reserved_pages() as u64 * stats.page_bytes) as usize)
    }

    /// Has compiled grammars and vocabulary tries freed, once no request uses any, unless they fit in `bytes`.
    pub fn keep_grammars_within(&mut self, bytes: usize) {
        self.preparation.limit_grammars(bytes, (self.counts.with_grammar == 0).then(Instant::now));
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.meter.read();
        stats.queue_length = (self.tickets.len() - self.counts.with_slot) as u64;
        stats.requests_pending = (self.tickets.len() - self.counts.started) as u64;
        stats.sessions = self.sessions.count() as u64;
        stats.background_duty_percent = self.controls.duty_percent.unwrap_or(0).into();
        stats.minimum_budget_bytes = self.promises.minimum_bytes() as u64;
        stats
    }

    /// Panics unless the counts are those of the tickets. Returns the sequences that the scheduler should have.
    #[cfg(feature = "internals")]
    pub fn audit(&self) -> Vec<SequenceId> {
        let mut counts = Counts { bytes: self.events.ended().map(|ended| ended.bytes).sum(), ..Counts::default() };
        self.events.audit();
        let mut scheduled = Vec::new();
        for (&request, ticket) in &self.tickets {
            assert!(!ticket.has_ended(), "a request that has ended has no completion");
            counts.with_slot += usize::from(ticket.slots > 0);
            counts.started += usize::from(ticket.has_started);
            counts.with_grammar += usize::from(ticket.has_grammar);
            counts.bytes += ticket.bytes;
            for (index, sequence) in ticket.sequences.iter().enumerate() {
                if matches!(sequence, SequenceState::Scheduled { .. }) {
                    scheduled.push(SequenceId { request, index });
                }
            }
        }
        assert_eq!(counts, self.counts);
        let mut indexed = self.deadlines.iter().map(|(_, id)| id).chain(self.ready.keys().map(|(_, id)| id));
        assert!(indexed.all(|id| self.tickets.contains_key(id)), "a request that has ended is still listed");
        self.promises.audit(self.tickets.values().map(|ticket| ticket.promise));
        scheduled
    }
}
