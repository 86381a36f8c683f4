//! Chooses each reply's draft for the next pass: as many guesses as are expected to pay for their rows.

use std::time::Duration;

use super::Stepper;
use super::drafter::Drafter;
use crate::engine::reply::{DraftSource, Reply};
use crate::sample::{MAX_DRAFT_TOKENS, Payoff, Speculation};
use crate::sched::{Entry, State};

/// Until it is measured, reading the weights is taken to cost as much as using them for this many rows.
const ROWS_A_READ: f64 = 7.0;
/// The draft model's work on a prompt is spread over this many tokens of reply, at most.
const EXPECTED_REPLY_TOKENS: usize = 128;
/// A draft model that does not pay is tried again only if it would at this rate.
const HOPED_FOR_CHANCE: f64 = 0.9;

/// What a pass of replies alone takes, and what each further row adds.
#[derive(Default)]
pub struct DecodeCost {
    replies: usize,
    seconds: f64,
    /// Fading sums over the passes that had further rows.
    further_seconds: f64,
    further_rows: f64,
}

impl DecodeCost {
    pub fn learn(&mut self, replies: usize, rows: usize, time: Duration) {
        const KEPT: f64 = 0.95;
        let (seconds, further) = (time.as_secs_f64(), (rows - replies) as f64);
        (self.further_seconds, self.further_rows) = (self.further_seconds * KEPT, self.further_rows * KEPT);
        if self.replies != replies {
            self.seconds = seconds * (ROWS_A_READ + replies as f64) / (ROWS_A_READ + rows as f64);
        } else if rows == replies {
            // A pass that lost its core for a while says little.
            self.seconds += (seconds.min(2.0 * self.seconds) - self.seconds) / 4.0;
        } else {
            self.seconds = self.seconds.min(seconds);
            self.further_seconds += (seconds - self.seconds).min(further * self.seconds / replies as f64);
            self.further_rows += further;
        }
        self.replies = replies;
    }

    /// The time of a pass without drafts, and of a further row.
    fn of(&self, replies: usize) -> (f64, f64) {
        const PRIOR_ROWS: f64 = 4.0;
        let prior = self.seconds / (ROWS_A_READ + self.replies as f64);
        let row = (self.further_seconds + prior * PRIOR_ROWS) / (self.further_rows + PRIOR_ROWS);
        (prior * (ROWS_A_READ + replies as f64), row.max(prior / 16.0))
    }
}

struct Chooser<'a> {
    payoff: Payoff,
    row_seconds: f64,
    replies: usize,
    fixed_tokens: Option<usize>,
    drafter: Option<&'a mut Drafter>,
}

impl Chooser<'_> {
    fn look_up(&mut self, entry: &mut Entry<Reply>, most: usize) {
        let Self { payoff, row_seconds, fixed_tokens, .. } = self;
        let wants = |index, chance| index < most && (fixed_tokens.is_some() || payoff.try_add(chance, *row_seconds));
        entry.data.guessing.source = DraftSource::Lookup;
        entry.data.guessing.lookup.guess(&entry.job.tokens, &mut entry.job.draft, wants);
    }

    /// How many tokens to ask the draft model for, which has yet to see `unseen` of the reply's.
    fn tokens_from_model(&mut self, entry: &mut Entry<Reply>, unseen: usize, most: usize) -> usize {
        let Some(drafter) = self.drafter.as_mut().filter(|_| self.fixed_tokens.is_none()) else { return most };
        let rate = entry.data.guessing.model_rate.get_or_insert(drafter.rate.summary());
        let (chance, seconds) =
            (f64::from(rate.chance()), self.row_seconds + drafter.pass_seconds / self.replies as f64);
        let catch_up_seconds = drafter.row_seconds * unseen.saturating_sub(MAX_DRAFT_TOKENS) as f64;
        let tokens_left = (entry.job.max_len - entry.job.tokens.len()).min(EXPECTED_REPLY_TOKENS);
        let first_seconds = seconds + catch_up_seconds / tokens_left as f64;
        let pays = |&index: &usize| {
            self.payoff.try_add(chance.powi(index as i32 + 1), if index == 0 { first_seconds } else { seconds })
        };
        let tokens = (0..most).take_while(pays).count();
        let could_pay = { self.payoff }.try_add(HOPED_FOR_CHANCE, first_seconds);
        let trial_seconds = self.row_seconds + drafter.pass_seconds + drafter.row_seconds * unseen as f64;
        if tokens == 0 && could_pay && drafter.afford_trial(trial_seconds) { 1 } else { tokens }
    }
}

impl Stepper {
    /// Fills the drafts that need no model, and orders the others.
    pub(super) fn choose_drafts(&mut self) {
        let replies = self.scheduler.running().filter(|(_, entry)| entry.state == State::Decode).count();
        let (seconds, row_seconds) = self.decode_cost.of(replies);
        // Prompts come before drafts, and may leave them no rows.
        let are_all_replies = replies == self.scheduler.running().len();
        let mut chooser = Chooser {
            payoff: Payoff { tokens: replies as f64, seconds },
            row_seconds,
            replies,
            fixed_tokens: self.shared.options.draft_tokens,
            drafter: self.drafter.as_mut().filter(|_| are_all_replies),
        };
        let most = self.scheduler.most_further_outputs().div_ceil(replies.max(1)).min(MAX_DRAFT_TOKENS);
        let has_state = self.scheduler.kv.state_pages() > 0;
        self.scheduler.each_running_mut(|id, entry| {
            let most = most.min(entry.room_for_draft(has_state)).min(chooser.fixed_tokens.unwrap_or(usize::MAX));
            let speculation = entry.data.guessing.speculation;
            if speculation == Speculation::Off || most == 0 || !entry.job.draft.is_empty() {
                return;
            }
            if speculation == Speculation::Lookup || chooser.fixed_tokens.is_none() {
                chooser.look_up(entry, most);
            }
            let unseen = chooser.drafter.as_ref().and_then(|drafter| drafter.unseen(id, &entry.job, most));
            // A short guess by lookup is a weak one.
            if let Some(unseen) = unseen.filter(|_| speculation == Speculation::Draft && entry.job.draft.len() < 3)
                && let tokens @ 1.. = chooser.tokens_from_model(entry, unseen, most)
            {
                entry.job.draft.clear();
                entry.data.guessing.source = DraftSource::Model;
                chooser.drafter.iter_mut().for_each(|drafter| drafter.order(id, tokens));
            }
        });
    }
}
