//! Takes in what the host and the preparation threads have sent, a piece at a time.

use std::sync::Arc;

use super::{PIECE_WORK, Stepper};
use crate::Error;
use crate::engine::adapters::HeldAdapter;
use crate::engine::completion::Finish;
use crate::engine::controls::Controls;
use crate::engine::grammars::BuiltMatcher;
use crate::engine::mailbox::{Command, Ending, Mailbox, Ready};
use crate::engine::sequence::{Produced, SequenceData};
use crate::engine::task::Prepared;
use crate::kv::PerTier;
use crate::model::PAGE_TOKENS;
use crate::sched::{Job, SequenceId};

/// What handling one item of mail counts for, in the units of [`Stepper::work_done`].
const MAIL_ITEM_WORK: u64 = 20;

enum MailItem {
    Command(Command),
    Controls(Controls),
    Budget(PerTier<usize>),
    Ending(Ending),
    /// A deadline has passed, and the mailbox has done its part.
    Expired,
    Matcher(BuiltMatcher),
    Request {
        ready: Box<Ready>,
        adapter: Option<HeldAdapter>,
    },
}

/// What the stepper knows of the mail between two readings.
#[derive(Default)]
pub struct Inbox {
    /// The mail's count of changes when it was last read to its end; `None` while there is more to read.
    pub changes_seen: Option<u64>,
    /// Whether anything has happened since memory was last rebalanced.
    pub is_stale: bool,
    /// An error that has kept any request from starting. While it is set, waiting ones are failed with it.
    pub shortage: Option<Error>,
}

impl Inbox {
    /// The engine is idle only when a whole round of the phases has found nothing to do and nothing has come in
    /// meanwhile. If nothing has, this gives the count of changes at which the stepper may sleep.
    pub fn quiet_since(&self) -> Option<u64> {
        self.changes_seen.filter(|_| !self.is_stale)
    }
}

#[derive(Default)]
pub struct MailState {
    pub had_any: bool,
    pub has_more: bool,
    /// Whether a call is waiting for the stepper, or the engine is stopping.
    pub has_callers: bool,
}

impl Stepper {
    pub(super) fn read_mail(&mut self) -> MailState {
        let mut state = MailState::default();
        let until = self.work_done() + PIECE_WORK;
        while self.work_done() < until {
            if !self.tidy_up() {
                let shared = self.shared.clone();
                let mut mailbox = shared.mailbox();
                state.has_callers = mailbox.access.callers > 0 || mailbox.stopping;
                let Some(item) = self.next_mail_item(&mut mailbox) else {
                    if self.inbox.changes_seen != Some(mailbox.changes) {
                        self.inbox.changes_seen = Some(mailbox.changes);
                        self.inbox.is_stale = true;
                    }
                    if state.had_any {
                        shared.announce(mailbox);
                    }
                    return state;
                };
                drop(mailbox);
                self.handle(item);
            }
            self.own_work += MAIL_ITEM_WORK;
            self.inbox.changes_seen = None;
            state.had_any = true;
        }
        self.shared.announce(self.shared.mailbox());
        MailState { has_more: true, ..state }
    }

    fn next_mail_item(&mut self, mailbox: &mut Mailbox) -> Option<MailItem> {
        self.rebalancing.reserved_pages = mailbox.promises.reserved_pages();
        if let Some(command) = mailbox.commands.pop_front() {
            return Some(MailItem::Command(command));
        }
        // Threads are added after a larger budget, and taken away before a smaller one.
        let budget = mailbox.promises.in_force();
        if mailbox.controls != self.controls && budget.device <= self.runner.budget().allowed().device {
            return Some(MailItem::Controls(mailbox.controls));
        }
        if budget != self.runner.budget().allowed() {
            return Some(MailItem::Budget(budget));
        }
        if let Some(ending) = mailbox.endings.pop_front() {
            return Some(MailItem::Ending(ending));
        }
        if mailbox.next_deadline_us().is_some() && mailbox.expire_one(self.shared.now_us()) {
            return Some(MailItem::Expired);
        }
        if let Some(built) = mailbox.matchers.pop_front() {
            return Some(MailItem::Matcher(built));
        }
        let ready = mailbox.take_ready()?;
        mailbox.schedule_next(ready.request.id);
        let adapter = mailbox.ticket(ready.request.id).and_then(|ticket| ticket.adapter.clone());
        Some(MailItem::Request { ready, adapter })
    }

    fn handle(&mut self, item: MailItem) {
        match item {
            MailItem::Command(command) => self.run_command(command),
            MailItem::Controls(controls) => self.follow_controls(controls),
            MailItem::Budget(budget) => self.change_memory(|runner| runner.budget_mut().allow(budget)),
            MailItem::Ending(Ending { id, finish }) => self.end_sequence(id, finish),
            MailItem::Expired => {}
            MailItem::Matcher(built) => {
                let id = built.id;
                if self.matchers.receive(built)
                    && let Some(entry) = self.scheduler.get_mut(id)
                {
                    entry.is_blocked = false;
                    let priority = entry.job.priority;
                    match self.matchers.check(id) {
                        Ok(()) => self.give_way_to(priority),
                        Err(error) => self.end_sequence(id, Finish::Failed(error)),
                    }
                }
            }
            MailItem::Request { ready, adapter } => {
                let Ready { request, first_job } = *ready;
                let priority = request.priority;
                self.schedule(request, 0, first_job, adapter);
                self.give_way_to(priority);
            }
        }
    }

    fn schedule(&mut self, request: Arc<Prepared>, index: usize, job: Job, adapter: Option<HeldAdapter>) {
        let id = SequenceId { request: request.id, index };
        let data = SequenceData { wants_pin: request.pin && index == 0, request, adapter, produced: Produced::Nothing };
        self.scheduler.submit(id, job, data);
    }

    /// Queues the sequence that follows `id` in its request, if any does. So a waiting request has one in the queue.
    pub(super) fn schedule_after(&mut self, id: SequenceId) {
        let Some(entry) = self.scheduler.get(id).filter(|entry| entry.data.request.task.sequences() > 1) else {
            return;
        };
        let Some(index) = self.shared.mailbox().schedule_next(id.request) else { return };
        let request = entry.data.request.clone();
        let adapter = entry.data.adapter.clone();
        let job = request.job(index, request.spare_prompt.clone());
        self.own_work += (job.tokens.len() / PAGE_TOKENS) as u64;
        self.schedule(request, index, job, adapter);
    }

    /// Carries out every command in the mail, however long that takes.
    pub fn run_commands(&mut self) {
        loop {
            let Some(command) = self.shared.mailbox().commands.pop_front() else { break };
            self.run_command(command);
        }
        while self.rebalancing.is_clearing && self.clear_cache_piece() {}
    }

    fn run_command(&mut self, command: Command) {
        match command {
            Command::ParkSession(session) => {
                let history = self.shared.mailbox().sessions.history(session);
                match history {
                    Ok(history) => self.scheduler.park_session(session, history.scope, &history.tokens),
                    Err(_closed) => self.scheduler.drop_session(session),
                }
            }
            Command::Import(restoring) => {
                self.imports.waiting.push_back(restoring);
                self.inbox.is_stale = true;
            }
            Command::Unpin(request) => self.scheduler.unpin(request),
            Command::ClearCache => self.rebalancing.is_clearing = true,
            Command::Flush { through } => self.scheduler.flush(through),
            Command::SetLayerPriority { layers, priority } => {
                self.change_memory(|runner| runner.budget_mut().tiers.set_priority(layers, priority));
            }
            Command::SetLayerCeiling { layers, ceiling } => {
                self.change_memory(|runner| runner.budget_mut().tiers.set_ceiling(layers, ceiling));
            }
        }
    }

    /// Does one thing that earlier mail or passes have left to do. Returns whether there was any.
    fn tidy_up(&mut self) -> bool {
        if self.release_one_retired() {
            return true;
        }
        if let Some(error) = &self.inbox.shortage {
            let waiting = self.scheduler.ids().next();
            match waiting {
                Some(id) => self.end_sequence(id, Finish::Failed(error.clone())),
                None => self.inbox.shortage = None,
            }
            return true;
        }
        self.rebalancing.is_clearing && self.clear_cache_piece()
    }
}
