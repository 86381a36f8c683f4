//! Cuts a pass's commands into slices that keep to a limit, and each slice into groups that can be replayed.
//!
//! A *run* is a row of kernels with nothing else between them. It is one group if the slice has time for all of it, and
//! is otherwise cut at fixed places, so that the same groups come again in later passes wherever the slices end.
//!
//! ```text
//! commands  |0 1 2 3 4 5 6 7|8 9 . . . . . .|. . . . . . . .|. . . download
//! slices    |     group          group      |     group       group   one
//! ```

use std::time::{Duration, Instant};

use super::pacing::{Forecast, Meter, Pace, size_class};
use crate::backend::Stream;

/// Runs are cut before each command whose index is a multiple of this.
const GROUP_COMMANDS: usize = 8;
/// How far a slice may go past its time to end with a whole group, and never by more than that time again.
const MOST_OVERRUN: Duration = Duration::from_micros(500);
/// A slice with a limit holds at most this many times the work that its pace rests on.
const TRUST: f32 = 2.0;
/// How many times its nominal time a weak integrated GPU takes.
const SLOWEST_PACE: f32 = 30.0;

pub trait Sliceable {
    /// The op that it is part of.
    fn op(&self) -> usize;
    fn is_kernel(&self) -> bool;
    fn nominal_seconds(&self) -> f32;
}

/// When the work in one slice should end, in seconds from its start.
pub struct Timeline {
    /// For enqueuing that takes the host's time.
    pub deadline: Option<Instant>,
    pub budget: f32,
    overrun: f32,
    size_class: usize,
    pace: Pace,
    margin: f32,
    nominal_seconds: f32,
    /// Of the commands since the last submission.
    unsubmitted_seconds: f32,
    pub commands: f32,
    pub copies: f32,
}

/// Commands that are enqueued together.
pub struct Group {
    pub count: usize,
    /// Whether they are kernels that later passes will group in the same way.
    pub recurs: bool,
}

impl Group {
    /// A lone command gains nothing from being replayed.
    fn recurring(count: usize) -> Self {
        Self { count, recurs: count > 1 }
    }
}

impl Timeline {
    /// For a pass of `rows` rows. With no `time`, the slice holds all that is ready.
    pub fn new(meter: &Meter, rows: usize, time: Option<Duration>, deadline: Option<Instant>) -> Self {
        let size_class = size_class(rows);
        Self {
            deadline,
            budget: time.map_or(f32::INFINITY, |time| time.as_secs_f32()),
            overrun: time.unwrap_or_default().min(MOST_OVERRUN).as_secs_f32(),
            size_class,
            pace: meter.command_pace(size_class),
            margin: meter.margin(size_class),
            nominal_seconds: 0.0,
            unsubmitted_seconds: 0.0,
            commands: 0.0,
            copies: 0.0,
        }
    }

    /// Whether the commands should end in time.
    pub fn has_time_for(&self, commands: &[impl Sliceable]) -> bool {
        self.fits(nominal_seconds(commands), 0.0)
    }

    /// The largest group from `first` on that fits the slice. It may be empty.
    pub fn next_group(&self, commands: &[impl Sliceable], first: usize, streams: &[Stream]) -> Group {
        let continues_run = |index: usize| {
            let [before, command] = [&commands[index - 1], &commands[index]];
            before.is_kernel() && command.is_kernel() && stage(streams, before.op()) == stage(streams, command.op())
        };
        let starts_run = first == 0 || !continues_run(first);
        let kernels_before = |latest_end: usize| {
            let end = (first + 1..latest_end).find(|&index| !continues_run(index)).unwrap_or(latest_end);
            &commands[first..end]
        };
        if starts_run {
            let run = kernels_before(commands.len());
            if self.admits(run, self.margin) {
                return Group::recurring(run.len());
            }
        }
        if starts_run || first.is_multiple_of(GROUP_COMMANDS) {
            let part = kernels_before((first + 1).next_multiple_of(GROUP_COMMANDS).min(commands.len()));
            if self.admits(part, 0.0) {
                // The margin does not break a group up, but leaves it to the next slice.
                let is_deferred = self.nominal_seconds > 0.0 && !self.admits(part, self.margin);
                return Group::recurring(if is_deferred { 0 } else { part.len() });
            }
        }
        Group { count: usize::from(self.admits(&commands[first..=first], self.margin)), recurs: false }
    }

    /// Their predicted seconds, or those of a weak GPU if no pass of this size has been timed.
    pub fn cautious_seconds(&self, commands: &[impl Sliceable]) -> f32 {
        let nominal_seconds = nominal_seconds(commands);
        if self.pace.evidence > 0.0 { self.pace.predict(nominal_seconds) } else { SLOWEST_PACE * nominal_seconds }
    }

    /// Counts the commands into a submission. Returns whether they must start a new one to keep within its length.
    pub fn starts_submission(&mut self, commands: &[impl Sliceable], longest_seconds: f32) -> bool {
        let seconds = self.cautious_seconds(commands);
        let is_full = self.unsubmitted_seconds > 0.0 && self.unsubmitted_seconds + seconds > longest_seconds;
        self.unsubmitted_seconds = if is_full { seconds } else { self.unsubmitted_seconds + seconds };
        is_full
    }

    pub fn add(&mut self, commands: &[impl Sliceable]) {
        let nominal_seconds = nominal_seconds(commands);
        self.nominal_seconds += nominal_seconds;
        self.commands += self.pace.predict(nominal_seconds);
    }

    pub fn forecast(&self) -> Forecast {
        let Self { size_class, nominal_seconds, .. } = *self;
        Forecast { size_class, nominal_seconds, seconds: self.commands.max(self.copies) }
    }

    /// It errs toward a short slice, as another can follow in the same call.
    fn admits(&self, commands: &[impl Sliceable], margin: f32) -> bool {
        let nominal_seconds = nominal_seconds(commands);
        let is_trusted = self.nominal_seconds + nominal_seconds <= TRUST * self.pace.evidence;
        self.budget.is_infinite() || (is_trusted && self.fits(nominal_seconds, margin))
    }

    fn fits(&self, nominal_seconds: f32, margin: f32) -> bool {
        let end = self.commands + self.pace.predict(nominal_seconds);
        self.commands < self.budget && end * (1.0 + margin) <= self.budget + self.overrun
    }
}

fn nominal_seconds(commands: &[impl Sliceable]) -> f32 {
    commands.iter().map(Sliceable::nominal_seconds).sum()
}

/// A number that changes wherever a streamed layer starts or ends, as a wait or a copy must go there.
fn stage(streams: &[Stream], op: usize) -> usize {
    streams.partition_point(|stream| stream.ops.start <= op) + streams.partition_point(|stream| stream.ops.end <= op)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Kernel(f32);

    impl Sliceable for Kernel {
        fn op(&self) -> usize {
            0
        }
        fn is_kernel(&self) -> bool {
            true
        }
        fn nominal_seconds(&self) -> f32 {
            self.0
        }
    }

    /// Which of six groups of a nominal millisecond start a submission, in a slice that has time for all.
    fn starts(meter: &Meter) -> [bool; 6] {
        let mut timeline = Timeline::new(meter, 512, Some(Duration::from_secs(1)), None);
        [(); 6].map(|()| timeline.starts_submission(&[Kernel(1e-3)], 0.05))
    }

    #[test]
    fn submissions_are_short_across_groups_and_before_the_pace_is_known() {
        let mut meter = Meter::default();
        assert_eq!(starts(&meter), [false, true, true, true, true, true]);
        meter.charge_slice(Forecast { size_class: size_class(512), nominal_seconds: 1e-3, seconds: 1e-3 }, 0.02, 0.0);
        assert_eq!(starts(&meter), [false, false, true, false, true, false]);
    }
}
