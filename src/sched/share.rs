//! How many rows less urgent sequences may add to the passes of the most urgent ones.
//!
//! Every pass earns them a share of the time that its urgent rows would take alone, and they pay for the time that
//! their own rows add. Both are measured, since a further row is almost free on a GPU and costs a whole pass on a slow
//! CPU. They get rows whenever they are not in debt, and their debt is bounded, so they are never starved.

use std::time::Duration;

/// The promise is a quarter. The rest is for what is not measured here, such as fresh pages and bookkeeping.
const SHARE: f64 = 0.18;
/// In passes' earnings. Savings make up for a pass without them, and no more, so that tokens come evenly.
const MOST_SAVINGS: f64 = 2.0;
/// In passes' earnings. A pass that has lost its core for a while is not held against them for longer.
const MOST_DEBT: f64 = 40.0;
/// After this many passes with them comes one without, which measures the urgent rows alone again.
const MOST_SHARED_IN_A_ROW: usize = 16;
/// Where it cannot be measured, reading the weights is taken to cost as much as using them for this many rows.
const ROWS_A_READ: f64 = 7.0;

/// The rows of a pass that less urgent sequences wanted to be in.
#[derive(Clone, Copy, Debug)]
pub struct Contest {
    pub urgent_rows: usize,
    pub less_urgent_rows: usize,
}

#[derive(Clone, Copy)]
struct Alone {
    rows: usize,
    seconds: f64,
}

#[derive(Default)]
pub struct LessUrgentShare {
    credit_seconds: f64,
    /// What a pass takes with only the urgent rows.
    alone: Option<Alone>,
    /// What one of their rows adds to it, once that has been measured.
    row_seconds: Option<f64>,
    /// Their rows in the last pass that had any, and what each was charged.
    last_rows: usize,
    last_row_seconds: f64,
    shared_in_a_row: usize,
}

impl LessUrgentShare {
    /// For the next pass.
    pub fn rows(&self) -> usize {
        if self.credit_seconds <= 0.0 || self.shared_in_a_row == MOST_SHARED_IN_A_ROW {
            return 0;
        }
        let affordable = self.credit_seconds / self.row_seconds.unwrap_or(self.last_row_seconds);
        // The first few rows hide behind reading the weights, so they say little about many.
        (affordable.round() as usize).clamp(1, 2 * self.last_rows + 1)
    }

    /// Call it for every finished pass. One without a contest starts the account anew.
    pub fn learn(&mut self, contest: Option<Contest>, time: Duration) {
        let Some(pass) = contest else {
            *self = Self::default();
            return;
        };
        // A coarse clock may show no time at all, and then nothing would ever be earned.
        let seconds = time.max(Duration::from_nanos(1)).as_secs_f64();
        if pass.urgent_rows == 0 {
            self.credit_seconds -= seconds;
            return;
        }
        let urgent_seconds =
            if pass.less_urgent_rows == 0 { self.learn_alone(pass, seconds) } else { self.charge(pass, seconds) };
        let earned = SHARE * urgent_seconds;
        self.credit_seconds = (self.credit_seconds + earned).clamp(-MOST_DEBT * earned, MOST_SAVINGS * earned);
    }

    fn alone_seconds(&self, rows: usize) -> Option<f64> {
        self.alone.filter(|alone| alone.rows == rows).map(|alone| alone.seconds)
    }

    /// Returns the urgent rows' time, as does the next.
    fn learn_alone(&mut self, pass: Contest, measured: f64) -> f64 {
        // One slow pass must not make the next ones look cheap.
        let seconds =
            self.alone_seconds(pass.urgent_rows).map_or(measured, |old| (old + measured.min(1.1 * old)) / 2.0);
        self.alone = Some(Alone { rows: pass.urgent_rows, seconds });
        self.shared_in_a_row = 0;
        seconds
    }

    fn charge(&mut self, pass: Contest, seconds: f64) -> f64 {
        let rows = pass.less_urgent_rows as f64;
        let added = match self.alone_seconds(pass.urgent_rows) {
            Some(alone) => {
                let added = (seconds - alone).max(0.0);
                self.row_seconds = Some(self.row_seconds.map_or(added / rows, |old| old + (added / rows - old) / 4.0));
                added
            }
            None => {
                let most_added = seconds * rows / (rows + pass.urgent_rows as f64);
                let usual = seconds * rows / (rows + pass.urgent_rows as f64 + ROWS_A_READ);
                self.row_seconds.map_or(most_added, |row_seconds| usual.max(rows * row_seconds).min(most_added))
            }
        };
        self.credit_seconds -= added;
        self.last_rows = pass.less_urgent_rows;
        self.last_row_seconds = added / rows;
        // Until a row's time is known, the urgent rows are measured again at once.
        self.shared_in_a_row = if self.row_seconds.is_some() { self.shared_in_a_row + 1 } else { MOST_SHARED_IN_A_ROW };
        seconds - added
    }
}
