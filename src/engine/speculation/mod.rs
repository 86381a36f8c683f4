//! Chooses each reply's draft for the next pass: as many guesses as are expected to pay for their rows.
//!
//! A guess is kept only if the sampler picks that very token, so nothing here can change a reply.

mod cost;
mod drafter;

use std::time::Duration;

use cost::DecodeCost;
pub use drafter::Drafter;

use super::sequence::SequenceData;
use crate::sample::{MAX_DRAFT_TOKENS, Payoff, PromptLookup, Rate, Speculation};
use crate::sched::{Entry, Job, Scheduler, SequenceId, State};

/// The draft model's work on a prompt is spread over this many tokens of reply, at most.
const EXPECTED_REPLY_TOKENS: usize = 128;
/// A draft model that does not pay is tried again only if it would at this rate.
const HOPED_FOR_CHANCE: f64 = 0.9;
/// A guess by lookup that is shorter than this is a weak one, and the draft model may replace it.
const STRONG_LOOKUP_TOKENS: usize = 3;

/// Where a job's draft came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DraftSource {
    #[default]
    Lookup,
    Model,
    /// Forced tokens, which need a pass for their log probabilities.
    Grammar,
}

/// What has been learnt about drafting one reply.
#[derive(Default)]
pub struct DraftState {
    pub lookup: PromptLookup,
    /// `None` until the draft model is first considered.
    model_rate: Option<Rate>,
    pub source: DraftSource,
}

/// The choice of drafts for one pass.
pub struct Round {
    /// What the pass is expected to give and to cost, with the drafts so far.
    payoff: Payoff,
    row_seconds: f64,
    replies: usize,
    /// The most guesses for one reply.
    most: usize,
    has_state: bool,
    /// Prompts of the same priority may leave drafts no rows, so the draft model works only while there are none.
    may_use_model: bool,
}

pub struct Speculator {
    cost: DecodeCost,
    /// Guesses for each reply, if the host has fixed their number.
    fixed_tokens: Option<usize>,
    pub drafter: Option<Drafter>,
}

impl Speculator {
    pub fn new(fixed_tokens: Option<usize>, drafter: Option<Drafter>) -> Self {
        Self { cost: DecodeCost::default(), fixed_tokens, drafter }
    }

    pub fn begin_round(&mut self, scheduler: &Scheduler<SequenceData>) -> Round {
        let replies = scheduler.urgent().filter(|(_, entry)| entry.state == State::Decode).count();
        let estimate = self.cost.estimate(replies);
        let most = scheduler.most_further_outputs().div_ceil(replies.max(1)).min(MAX_DRAFT_TOKENS);
        Round {
            payoff: Payoff { tokens: replies as f64, seconds: estimate.pass_seconds },
            row_seconds: estimate.row_seconds,
            replies,
            most: most.min(self.fixed_tokens.unwrap_or(usize::MAX)),
            has_state: scheduler.kv.state_pages() > 0,
            may_use_model: replies == scheduler.urgent().count(),
        }
    }

    /// Fills the reply's draft by lookup, or orders one from the draft model.
    pub fn choose(&mut self, round: &mut Round, id: SequenceId, entry: &mut Entry<SequenceData>) {
        let most = round.most.min(entry.room_for_draft(round.has_state));
        let Entry { job, data, .. } = entry;
        let Some(reply) = data.reply() else { return };
        let speculation = reply.settings.speculation;
        if speculation == Speculation::Off || most == 0 || !job.draft.is_empty() {
            return;
        }
        let is_fixed = self.fixed_tokens.is_some();
        let draft_state = &mut reply.draft_state;
        if speculation == Speculation::Lookup || !is_fixed {
            let wants = |index, chance| index < most && (is_fixed || round.payoff.try_add(chance, round.row_seconds));
            draft_state.source = DraftSource::Lookup;
            draft_state.lookup.guess(&job.tokens, &mut job.draft, wants);
        }
        if speculation != Speculation::Draft || !round.may_use_model || job.draft.len() >= STRONG_LOOKUP_TOKENS {
            return;
        }
        let Some(drafter) = &mut self.drafter else { return };
        let Some(unseen) = drafter.unseen(id, job, most) else { return };
        let tokens = if is_fixed { most } else { tokens_that_pay(round, drafter, draft_state, job, unseen, most) };
        if tokens > 0 {
            job.draft.clear();
            draft_state.source = DraftSource::Model;
            drafter.order(id, tokens);
        }
    }

    /// Learns from a reply's draft, of which a pass reached `checked` guesses and found the first `right` right.
    pub fn learn_from_draft(&mut self, draft_state: &mut DraftState, checked: usize, right: usize) {
        if draft_state.source != DraftSource::Model {
            return;
        }
        let overall = self.drafter.as_mut().map(|drafter| &mut drafter.rate);
        for rate in draft_state.model_rate.iter_mut().chain(overall) {
            for index in 0..checked {
                rate.record(index < right);
            }
        }
    }

    /// Learns from a pass that had only replies.
    pub fn learn_from_pass(&mut self, replies: usize, rows: usize, time: Duration) {
        self.cost.learn(replies, rows, time);
        if let Some(drafter) = &mut self.drafter {
            drafter.earn_trials(time);
        }
    }
}

/// How many tokens to ask the draft model for, which has yet to see `unseen` of the reply's.
fn tokens_that_pay(
    round: &mut Round,
    drafter: &mut Drafter,
    draft_state: &mut DraftState,
    job: &Job,
    unseen: usize,
    most: usize,
) -> usize {
    let chance = f64::from(draft_state.model_rate.get_or_insert(drafter.rate.summary()).chance());
    let seconds = round.row_seconds + drafter.pass_seconds / round.replies as f64;
    let catch_up_seconds = drafter.row_seconds * unseen.saturating_sub(MAX_DRAFT_TOKENS) as f64;
    let tokens_left = (job.max_len - job.tokens.len()).min(EXPECTED_REPLY_TOKENS);
    let first_seconds = seconds + catch_up_seconds / tokens_left as f64;
    let pays = |&index: &usize| {
        round.payoff.try_add(chance.powi(index as i32 + 1), if index == 0 { first_seconds } else { seconds })
    };
    let tokens = (0..most).take_while(pays).count();
    let mut hoped_for = round.payoff;
    let could_pay = hoped_for.try_add(HOPED_FOR_CHANCE, first_seconds);
    let trial_seconds = round.row_seconds + drafter.pass_seconds + drafter.row_seconds * unseen as f64;
    if tokens == 0 && could_pay && drafter.afford_trial(trial_seconds) { 1 } else { tokens }
}
