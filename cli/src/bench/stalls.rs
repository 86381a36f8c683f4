//! The `stalls` workload: times every step of the scenes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use engine::{Engine, Options};

use super::scenes::{SCENES, Stage};
use super::{Bench, Measurement, Round, Timer};

const BUDGET: Duration = Duration::from_millis(1);
/// Long enough for the system to take back the huge pages that a shrink has freed.
const PAUSE: Duration = Duration::from_secs(3);

#[cfg(unix)]
fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("every thread has a CPU clock").into()
}

/// Windows counts a thread's time in ticks of about 16 ms, so the clock is the better measure there.
#[cfg(not(unix))]
fn thread_time() -> Duration {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    START.elapsed()
}

impl Bench {
    pub(super) fn measure_stalls(&self, timer: &Timer) -> Result<Measurement> {
        let options = Options { log: None, ..self.engine.options()? };
        let budget = timer.budget.unwrap_or(BUDGET);
        let start = Instant::now();
        let mut lines = String::new();
        let mut longest_of_all = Duration::ZERO;
        for scene in SCENES {
            let engine = Engine::create(&options, &mut |_| true)?;
            let mut longest = Duration::ZERO;
            let mut step = || {
                let before = thread_time();
                engine.step(Some(budget))?;
                longest = longest.max(thread_time() - before);
                Ok(())
            };
            let mut stage = Stage { engine: &engine, step: &mut step, crowd_divisor: 1, pause: PAUSE };
            (scene.play)(&mut stage).context(scene.name)?;
            longest_of_all = longest_of_all.max(longest);
            lines += &format!("\n  {:10} {longest:.2?}", scene.name);
        }
        let round = Round { time: start.elapsed(), steps: Vec::new(), spans: Vec::new() };
        let figures = format!("the longest step of {budget:?} takes {longest_of_all:.2?}{lines}");
        Ok(Measurement { figures, round })
    }
}
