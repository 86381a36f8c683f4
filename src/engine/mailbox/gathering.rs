//! When a host that waits for events is woken.
//!
//! A thread that wakes takes a core from the pass that is running, which costs a small model a tenth of its rate if it
//! happens for each token. So while the engine steps without a rest, later text gathers for a moment, and wakes the host
//! once. It is in its queue all the while, so a host that polls sees no delay.

use std::time::{Duration, Instant};

/// About a frame of a display.
const INTERVAL: Duration = Duration::from_millis(16);

#[derive(Default)]
pub struct Gathering {
    /// There is no timer, so whoever sets this must go on announcing the mailbox, and announce it when they clear it.
    pub is_on: bool,
    /// Something has come that must not wait, such as a reply's first text or its end.
    pub has_urgent_event: bool,
    last_wake: Option<Instant>,
}

impl Gathering {
    /// Called when there is something to wake a host for. If it returns true, the caller does so.
    pub fn allows_wake(&mut self, now: Instant) -> bool {
        let is_too_soon = self.last_wake.is_some_and(|last_wake| now < last_wake + INTERVAL);
        if self.is_on && is_too_soon && !self.has_urgent_event {
            return false;
        }
        self.has_urgent_event = false;
        self.last_wake = Some(now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_text_waits_and_only_for_the_interval() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut gathering = Gathering { is_on: true, ..Gathering::default() };
        assert_eq!(
            [0, 4, 15, 16, 20].map(|millis| gathering.allows_wake(at(millis))),
            [true, false, false, true, false]
        );
        gathering.has_urgent_event = true;
        assert_eq!([21, 22].map(|millis| gathering.allows_wake(at(millis))), [true, false]);
        gathering.is_on = false;
        assert!(gathering.allows_wake(at(23)));
    }
}
