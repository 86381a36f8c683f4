//! Ends sequences. The host hears of it at once, but a pass that uses the sequence's pages keeps them until it is over.

use super::Stepper;
use crate::Error;
use crate::engine::Shared;
use crate::engine::completion::Finish;
use crate::engine::ended::EndedSequence;
use crate::engine::sequence::SequenceData;
use crate::engine::session::TurnEnd;
use crate::error::catch_panic;
use crate::model::PAGE_TOKENS;
use crate::sched::{Entry, SequenceId, SessionId, State};

/// A sequence that has ended, and that the scheduler still has.
pub struct Retired {
    pub id: SequenceId,
    /// Whether what it computed stays cached.
    keep: bool,
}

/// A session, and how the sequence of its turn has ended.
struct FinishedTurn {
    session: SessionId,
    end: TurnEnd,
}

/// What an ended sequence leaves for its request, and for its session if it has one.
struct Conclusion {
    ended: EndedSequence,
    turn: Option<FinishedTurn>,
}

/// Releases and streams a reply's held text, and takes what its session needs of it, if it has one.
fn finish_reply(
    shared: &Shared,
    id: SequenceId,
    entry: &mut Entry<SequenceData>,
    finish: &Finish,
) -> Option<FinishedTurn> {
    let reply = entry.data.reply()?;
    reply.end_text(finish, &shared.text);
    let mut mailbox = shared.mailbox();
    mailbox.events.push_news(id, reply);
    let session = mailbox.ticket(id.request)?.session?;
    drop(mailbox);
    let end = TurnEnd {
        tokens: entry.job.tokens[..].into(),
        scope: entry.job.scope,
        is_complete: finish.is_complete(),
        reply: (finish.is_complete() && !entry.job.reply().is_empty()).then(|| reply.to_message()),
    };
    Some(FinishedTurn { session, end })
}

/// Takes the sequence's results. It ends as a failure if that meets a bug of ours.
fn conclude(shared: &Shared, id: SequenceId, entry: &mut Entry<SequenceData>, finish: Finish) -> Conclusion {
    match catch_panic(|| Ok(finish_reply(shared, id, entry, &finish))) {
        Ok(turn) => Conclusion { ended: EndedSequence::take_from(entry, id.index, finish, shared.now_us()), turn },
        Err(bug) => Conclusion { ended: EndedSequence::without_results(Finish::Failed(bug)), turn: None },
    }
}

impl Stepper {
    /// Does nothing if it has already ended.
    pub(super) fn end_sequence(&mut self, id: SequenceId, finish: Finish) {
        let Some(entry) = self.scheduler.get(id).filter(|entry| entry.state != State::Completed) else { return };
        let has_run = entry.started_us.is_some();
        if !entry.data.has_started() {
            self.schedule_after(id);
        }
        self.scheduler.retire(id);
        self.matchers.stop(id);

        let shared = self.shared.clone();
        let finish = shared.mailbox().settled_finish(id).unwrap_or(finish);
        let entry = self.scheduler.get_mut(id).expect("a retired sequence exists");
        let Conclusion { mut ended, turn } = conclude(&shared, id, entry, finish);
        self.own_work += (entry.job.tokens.len() / PAGE_TOKENS) as u64;
        self.lengths.add(entry.job.tokens.len());

        let retired = Retired { id, keep: !matches!(ended.finish, Finish::Failed(_)) };
        self.reconsider_pass_without(id);
        if self.pass_uses(id) {
            self.pass.retired.push(retired);
        } else {
            self.release(retired);
        }

        // A host that sees a completion must find it in the stats and in its session too.
        let mut mailbox = shared.mailbox();
        if let Some(FinishedTurn { session, mut end }) = turn {
            // A cancel that has come meanwhile has dropped the turn, and the completion has to agree.
            if let Some(finish) = mailbox.settled_finish(id).filter(|_| end.is_complete) {
                ended.finish = finish;
            }
            if mailbox.sessions.end_turn(session, id.request, &mut end) {
                drop(mailbox);
                self.scheduler.park_session(session, end.scope, &end.tokens);
                mailbox = shared.mailbox();
            }
        }
        if has_run {
            self.report(&mut mailbox);
        }
        mailbox.end_sequence(id, ended, shared.now_us());
    }

    fn release(&mut self, Retired { id, keep }: Retired) {
        let entry = self.scheduler.remove(id, keep).expect("a retired sequence exists");
        let SequenceData { request, .. } = entry.data;
        // Parsed tools are many small allocations.
        if request.task.grammar().is_some() {
            self.shared.mailbox().preparation.discard(Box::new(request));
        }
    }

    /// Returns whether there was one.
    pub(super) fn release_one_retired(&mut self) -> bool {
        let Some(retired) = self.retired.pop() else { return false };
        self.release(retired);
        true
    }

    /// Has every sequence in a slot fail or, if there is none, every one that waits.
    pub(super) fn fail_running(&mut self, error: Error) {
        if self.scheduler.running().len() == 0 {
            self.inbox.shortage = Some(error);
            return;
        }
        let finish = Finish::Failed(error);
        let mut mailbox = self.shared.mailbox();
        for (id, _) in self.scheduler.running() {
            mailbox.stop_sequence(id, &finish, self.shared.now_us());
        }
    }

    /// Fails every request, with the text that it has so far. It trusts nothing but the replies themselves.
    pub fn give_up(&mut self, error: &Error) {
        let shared = &self.shared;
        // A host that sees one of these completions must find that the engine has stopped.
        shared.mailbox().failure = Some(error.clone());
        for id in self.scheduler.ids().collect::<Vec<_>>() {
            if let Some(entry) = self.scheduler.get_mut(id).filter(|entry| entry.state != State::Completed) {
                let Conclusion { ended, .. } = conclude(shared, id, entry, Finish::Failed(error.clone()));
                shared.mailbox().end_sequence(id, ended, shared.now_us());
            }
        }
        shared.change(|mailbox| mailbox.fail_all(error, shared.now_us()));
    }
}
