//! `run`: one thread reads and submits requests, while the main thread steps and prints.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use engine::{Engine, Event, RequestId, SessionId};
use engine_wire::Adapters;

use crate::actions::Action;
use crate::flags::{AdapterFlags, EngineFlags};
use crate::lines::Lines;
use crate::wire::{Job, Label, error_line, piece_line, result_line, salvage_id};

#[derive(clap::Args)]
pub struct Run {
    /// Prints a last line of statistics
    #[arg(long)]
    stats: bool,
    /// The folder in which lines may save and restore sessions
    #[arg(long, value_name = "FOLDER")]
    saves: Option<PathBuf>,
    #[command(flatten)]
    adapters: AdapterFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

struct Conversation {
    session: SessionId,
    has_request: bool,
    later_turns: VecDeque<Job>,
}

/// Every line from when it is read until its answer is taken for printing.
#[derive(Default)]
struct Ledger {
    unanswered: usize,
    submitted: HashMap<RequestId, Label>,
    conversations: HashMap<String, Conversation>,
    answers: Vec<String>,
    end_of_input: Option<io::Result<()>>,
    saves: Option<PathBuf>,
}

impl Ledger {
    fn start(&mut self, engine: &Engine, job: Job) {
        let Some(name) = job.label.session.clone() else {
            self.submit(engine, job);
            return;
        };
        let open = || Conversation { session: engine.create_session(), has_request: false, later_turns: [].into() };
        let conversation = self.conversations.entry(name.clone()).or_insert_with(open);
        // An interrupt does not wait for the end of the turn that it is to stop.
        if matches!(job.action, Some(Action::Interrupt(_))) && conversation.later_turns.is_empty() {
            let mut session = conversation.session;
            return self.act(engine, &mut session, job);
        }
        conversation.later_turns.push_back(job);
        if !conversation.has_request {
            self.start_next_turn(engine, &name);
        }
    }

    fn start_next_turn(&mut self, engine: &Engine, name: &str) {
        let (name, mut conversation) = self.conversations.remove_entry(name).expect("conversations stay open");
        conversation.has_request = false;
        while !conversation.has_request
            && let Some(mut job) = conversation.later_turns.pop_front()
        {
            if job.action.is_some() {
                self.act(engine, &mut conversation.session, job);
                continue;
            }
            job.request.session = Some(conversation.session);
            conversation.has_request = self.submit(engine, job);
        }
        self.conversations.insert(name, conversation);
    }

    fn act(&mut self, engine: &Engine, session: &mut SessionId, Job { request, label, action }: Job) {
        let action = action.expect("the line has an action");
        self.answers.push(match action.apply(engine, session, request, self.saves.as_deref()) {
            Ok(mut result) => {
                result["id"] = label.id;
                result.to_string()
            }
            Err(error) => error_line(&label.id, error),
        });
    }

    /// Returns whether the engine took it.
    fn submit(&mut self, engine: &Engine, Job { request, label, .. }: Job) -> bool {
        match engine.submit(request) {
            Ok(id) => self.submitted.insert(id, label).is_none(),
            Err(error) => {
                self.answers.push(error_line(&label.id, error));
                false
            }
        }
    }

    fn take_answers(&mut self, engine: &Engine) -> Vec<String> {
        let mut lines = Vec::new();
        while let Some(event) = engine.poll_event() {
            match event {
                Event::Piece(piece) => lines.extend(piece_line(&self.submitted[&piece.id], &piece)),
                Event::Completed(completion) => {
                    let label = self.submitted.remove(&completion.id).expect("submitting and recording share a lock");
                    self.answers.push(result_line(&label, &completion));
                    label.session.inspect(|name| self.start_next_turn(engine, name));
                }
            }
        }
        self.unanswered -= self.answers.len();
        lines.append(&mut self.answers);
        lines
    }
}

struct Runner {
    engine: Engine,
    adapters: Adapters,
    ledger: Mutex<Ledger>,
    changed: Condvar,
}

impl Runner {
    fn ledger_once(&self, is_ready: impl Fn(&Ledger) -> bool) -> MutexGuard<'_, Ledger> {
        let ledger = self.ledger.lock().expect("no thread has panicked");
        self.changed.wait_while(ledger, |ledger| !is_ready(ledger)).expect("no thread has panicked")
    }

    /// Lines that arrive together are submitted together, so that they start in one pass. Reading pauses while the
    /// engine's queue is full.
    fn read_requests(&self) -> io::Result<()> {
        let stats = self.engine.stats();
        let capacity = (stats.slots + stats.queue_capacity) as usize;
        let mut lines = Lines::new(io::stdin());
        let mut arrived = VecDeque::new();
        while let Some(line) = lines.next_line()? {
            if !line.trim_ascii().is_empty() {
                arrived.push_back(
                    Job::parse(&line, &self.adapters, self.engine.info().model.embedding)
                        .map_err(|cause| error_line(&salvage_id(&line), cause)),
                );
            }
            while !arrived.is_empty() && !lines.has_buffered_line() {
                let mut ledger = self.ledger_once(|ledger| ledger.unanswered < capacity);
                for job in arrived.drain(..arrived.len().min(capacity - ledger.unanswered)) {
                    ledger.unanswered += 1;
                    match job {
                        Ok(job) => ledger.start(&self.engine, job),
                        Err(refusal) => ledger.answers.push(refusal),
                    }
                }
                self.changed.notify_all();
            }
        }
        Ok(())
    }

    fn print_results(&self, budget: Option<Duration>) -> Result<()> {
        loop {
            let mut ledger = self.ledger_once(|ledger| ledger.unanswered > 0 || ledger.end_of_input.is_some());
            if ledger.unanswered == 0 {
                return ledger.end_of_input.take().unwrap_or(Ok(())).context("cannot read standard input");
            }
            drop(ledger);
            let stepped = step(&self.engine, budget);
            let answers = self.ledger_once(|_| true).take_answers(&self.engine);
            if !answers.is_empty() {
                self.changed.notify_all();
                writeln!(io::stdout(), "{}", answers.join("\n"))?;
            }
            stepped?;
        }
    }
}

/// A step for a loop with nothing else to do: it rests when a budgeted step finds nothing ready, instead of spinning.
pub fn step(engine: &Engine, budget: Option<Duration>) -> Result<usize> {
    const BRIEF: Duration = Duration::from_micros(20);
    let start = Instant::now();
    let unfinished = engine.step(budget)?;
    if unfinished > 0 && budget.is_some_and(|budget| start.elapsed() < budget.min(BRIEF)) {
        std::thread::sleep(BRIEF);
    }
    Ok(unfinished)
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let engine = self.engine.load()?;
        let adapters = self.adapters.load(&engine)?;
        let ledger = Mutex::new(Ledger { saves: self.saves, ..Ledger::default() });
        let runner = Arc::new(Runner { engine, adapters, ledger, changed: Condvar::new() });
        let reader = runner.clone();
        // Never joined: after a closed pipe it may be waiting for input that no one needs.
        std::thread::spawn(move || {
            let outcome = reader.read_requests();
            reader.ledger_once(|_| true).end_of_input = Some(outcome);
            reader.changed.notify_all();
        });
        runner.print_results(self.engine.step_budget())?;
        if self.stats {
            writeln!(io::stdout(), "{}", serde_json::json!({"stats": runner.engine.stats()}))?;
        }
        self.engine.finish_trace(&runner.engine)
    }
}
