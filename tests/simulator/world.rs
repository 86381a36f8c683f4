//! The engine under test, and all that its host knows of it from the calls that it has made.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::{
    AdapterChoice, AdapterId, Completion, Engine, Error, ErrorKind, Event, Finish, Options, Piece, Reply, Request,
    RequestId, SessionId, Stats,
};
use fastrand::Rng;

use crate::conversation::Conversation;
use crate::saves::{self, Saves};
use crate::setup::{Setup, one_in, one_of};
use crate::{invariants, requests};

/// Far more passes than all of a seed's requests need.
const MOST_PASSES: usize = 50_000;

/// What a seed has done so far, to print if it fails.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub fn note(&self, line: String) {
        self.0.lock().unwrap().push(line);
    }

    pub fn text(&self) -> String {
        self.0.lock().unwrap().join("\n")
    }
}

#[derive(Clone, Default)]
pub struct ReplyRecord {
    pub was_cancelled: bool,
    streamed_text: String,
    streamed_reasoning: String,
    streamed_calls: Vec<engine::ToolCall>,
}

/// A request from its submission on.
pub struct Record {
    pub request: Request,
    /// The same without its session. Both have the session's settings, and its whole history as the prompt.
    pub whole: Request,
    /// Its adapter's index in [`Setup::adapters`].
    pub adapter: Option<usize>,
    pub replies: Vec<ReplyRecord>,
    /// Whether the budget at its submission might not hold it, and it has not yet been seen accepted.
    may_be_refused: bool,
    /// Whether the budget has had less room than a full context at any time since its submission.
    met_tight_budget: bool,
}

pub struct Ended {
    pub record: Record,
    pub completion: Completion,
}

pub struct World<'a> {
    pub engine: Engine,
    pub setup: &'a Setup,
    pub journal: Journal,
    pub open: BTreeMap<RequestId, Record>,
    /// Of the open requests that were started, and not submitted.
    replies: Vec<Reply>,
    pub ended: Vec<Ended>,
    pub sessions: BTreeMap<SessionId, Conversation>,
    pub saves: Saves,
    /// Each loaded adapter, with its index in [`Setup::adapters`].
    pub adapters: Vec<(AdapterId, usize)>,
    /// For each request that holds a pin, its index in `ended`.
    pub pins: Vec<usize>,
    /// The device's budget, as it was last set.
    pub budget_bytes: usize,
    pub at_start: Stats,
    full_context_bytes: u64,
}

impl<'a> World<'a> {
    pub fn new(setup: &'a Setup, journal: Journal) -> Self {
        let one_slot = engine::plan(&Options { slots: 1, ..setup.options.clone() }).unwrap();
        let engine = Engine::create(&setup.options, &mut |_| true).unwrap();
        Self {
            at_start: engine.stats(),
            engine,
            setup,
            journal,
            open: BTreeMap::new(),
            replies: Vec::new(),
            ended: Vec::new(),
            sessions: BTreeMap::new(),
            saves: Saves::default(),
            adapters: Vec::new(),
            pins: Vec::new(),
            budget_bytes: crate::setup::AMPLE_BYTES,
            full_context_bytes: one_slot.kv_bytes,
        }
    }

    pub fn is_budget_tight(&self) -> bool {
        (self.budget_bytes as u64) < self.engine.stats().minimum_budget_bytes + self.full_context_bytes
    }

    pub fn unfinished(&self) -> usize {
        self.open.len() + self.saves.unfinished()
    }

    pub fn is_queue_full(&self) -> bool {
        self.unfinished() >= self.setup.options.slots + self.setup.options.max_queue
    }

    /// Submits a request, often with an adapter. Returns `None` if the queue is full.
    pub fn submit(&mut self, mut request: Request, mut whole: Request, rng: &mut Rng) -> Option<RequestId> {
        let adapter = rng.choice(&self.adapters).copied().filter(|_| !one_in(rng, 3));
        request.adapter = adapter.map(|(id, _)| AdapterChoice { id, scale: one_of(rng, &[1.0, 1.0, -0.5, 0.0]) });
        whole.adapter = request.adapter;
        let is_tight = self.is_budget_tight();
        let outcome = if one_in(rng, 3) {
            self.engine.start(request.clone()).map(|reply| {
                let id = reply.id();
                self.replies.push(reply);
                id
            })
        } else {
            self.engine.submit(request.clone())
        };
        self.journal.note(format!("submit {}: {outcome:?}", requests::describe(&request)));

        if let Err(error) = &outcome {
            assert!(error.kind == ErrorKind::QueueFull && self.is_queue_full(), "{error:?}");
        }
        let id = outcome.ok()?;
        let record = Record {
            replies: vec![ReplyRecord::default(); request.n],
            request: Request { session: request.session, ..whole.clone() },
            whole,
            adapter: adapter.map(|(_, index)| index),
            may_be_refused: is_tight,
            met_tight_budget: is_tight,
        };
        assert!(self.open.insert(id, record).is_none(), "{id:?} was given out twice");
        Some(id)
    }

    fn is_in_background(&self) -> bool {
        self.engine.stats().background_duty_percent > 0
    }

    /// Beside a background thread, this only gives that thread some time.
    pub fn step(&mut self, budget: Option<Duration>) {
        if self.is_in_background() {
            self.engine.wait(budget.unwrap_or(Duration::from_millis(1)));
        } else {
            self.engine.step(budget).unwrap();
        }
        self.observe();
        if budget.is_none() && self.setup.is_lockstep {
            invariants::check_after_a_whole_pass(self);
        }
    }

    /// Takes all that the engine has for its host, and checks the invariants.
    pub fn observe(&mut self) {
        if self.setup.is_lockstep {
            self.engine.await_preparation();
            self.engine.await_rest();
        }
        let is_tight = self.is_budget_tight();
        for (&id, record) in &mut self.open {
            record.met_tight_budget |= is_tight;
            record.may_be_refused &= self.engine.status(id).unwrap().prompt_tokens == 0;
        }
        let mut events: Vec<_> = std::iter::from_fn(|| self.engine.poll_event()).collect();
        for reply in &mut self.replies {
            events.extend(std::iter::from_fn(|| reply.try_next().unwrap()));
        }
        for event in events {
            match event {
                Event::Piece(piece) => self.take_piece(piece),
                Event::Completed(completion) if saves::take_completion(self, &completion) => {}
                Event::Completed(completion) => self.take_completion(*completion),
            }
        }
        self.replies.retain(|reply| self.open.contains_key(&reply.id()));
        invariants::check(self);
    }

    fn take_piece(&mut self, piece: Piece) {
        let record = self.open.get_mut(&piece.id).expect("no piece follows its completion");
        let reply = &mut record.replies[piece.index];
        if piece.call.is_some() {
            testkit::host::add_call_piece(&mut reply.streamed_calls, piece);
        } else if piece.is_reasoning {
            reply.streamed_reasoning.push_str(&piece.text);
        } else {
            reply.streamed_text.push_str(&piece.text);
        }
    }

    fn take_completion(&mut self, completion: Completion) {
        let Completion { id, finish, tokens, .. } = &completion;
        self.journal.note(format!("  {id:?} ends after {} tokens: {finish:?}", tokens.len()));
        let record = self.open.remove(id).expect("a request ends once");
        let request = &record.request;
        for (reply, known) in replies(&completion).zip(&record.replies) {
            assert_eq!(known.streamed_text, if request.stream { &reply.text } else { "" }, "the pieces of {id:?}");
            let reasoning = if request.stream_reasoning { &reply.reasoning } else { "" };
            assert_eq!(known.streamed_reasoning, reasoning, "the pieces of reasoning of {id:?}");
            let calls = if request.stream_tool_calls { &reply.tool_calls[..] } else { &[] };
            let may_be_cut = request.stream_tool_calls && reply.finish != Finish::EndToken;
            let unfinished = known.streamed_calls.strip_prefix(calls).map(<[_]>::len);
            assert!(unfinished.is_some_and(|count| count <= usize::from(may_be_cut)), "the pieces of calls of {id:?}");
            match &reply.finish {
                Finish::Cancelled => assert!(known.was_cancelled, "nobody cancelled {id:?}"),
                Finish::Deadline => assert!(request.deadline_us.is_some(), "{id:?} has no deadline"),
                Finish::Failed(error) if error.kind == ErrorKind::OutOfMemory => {
                    assert!(self.may_run_out_of_memory(&record, error), "{id:?} had to finish: {error}");
                }
                Finish::Failed(error) => assert!(error.kind != ErrorKind::Internal, "{id:?}: {error}"),
                Finish::EndToken
                | Finish::StopString
                | Finish::MaxTokens
                | Finish::ContextFull
                | Finish::SchemaMismatch => {}
                Finish::Done => panic!("{id:?} is no save or restore"),
            }
        }
        if let Some(conversation) = request.session.and_then(|session| self.sessions.get_mut(&session)) {
            conversation.end_turn(&completion);
        }
        if request.pin && finish.is_complete() {
            self.pins.push(self.ended.len());
        }
        self.ended.push(Ended { record, completion });
    }

    /// The causes that docs/budgets.md gives.
    fn may_run_out_of_memory(&self, record: &Record, error: &Error) -> bool {
        let request = &record.request;
        let is_open_ended =
            request.max_tokens.is_none() && request.embedding.is_none() && request.continuations.is_empty();
        let mut all_records = self.open.values().chain(self.ended.iter().map(|ended| &ended.record));
        let blames_pins = error.message.contains("pin") && (request.pin || all_records.any(|other| other.request.pin));
        record.may_be_refused || (record.met_tight_budget && (is_open_ended || blames_pins))
    }

    /// Steps until every request has ended, under the budgets that the last calls left.
    pub fn finish_requests(&mut self, rng: &mut Rng) {
        self.journal.note("step to the end".into());
        let in_background = self.is_in_background();
        let mut passes = 0;
        while self.unfinished() > 0 {
            self.step(Some(crate::calls::draw_step_budget(rng)));
            self.step(None);
            passes += 1;
            assert!(in_background || passes < MOST_PASSES, "these never end: {:?}", self.open.keys());
        }
    }
}

/// A completion's replies, in order.
pub fn replies(completion: &Completion) -> impl Iterator<Item = &Completion> {
    std::iter::once(completion).chain(&completion.others)
}
