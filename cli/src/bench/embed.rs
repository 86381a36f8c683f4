//! The `embed` workload: short facts such as a character remembers, from text to vector.

use anyhow::Result;
use engine::{Prompt, Request};

use super::{Bench, Measurement, Timer};

const TEXTS: usize = 256;
/// One text is over so soon that a round takes the median of many.
const SINGLE_RUNS: usize = 101;

const WHO: [&str; 8] = [
    "Mara",
    "The miller",
    "The old ferryman",
    "A stranger from the north",
    "The blacksmith's daughter",
    "Brother Anselm",
    "The captain of the night watch",
    "Nobody in the village",
];
const WHAT: [&str; 8] = [
    "lost a silver ring",
    "sold three goats",
    "saw a wolf",
    "owes the innkeeper twelve coins",
    "hid a letter under a loose stone",
    "mended the fishing nets",
    "heard the bells ring by themselves",
    "bought a map of the salt marshes",
];
const WHEN: [&str; 4] = [
    "yesterday",
    "at the spring fair",
    "on the night of the great storm",
    "shortly before the king's men crossed the river",
];

fn fact(index: usize) -> String {
    format!("{} {} {}.", WHO[index % 8], WHAT[index / 8 % 8], WHEN[index / 64 % 4])
}

impl Bench {
    pub(super) fn measure_embedding(&self, timer: &Timer) -> Result<Measurement> {
        let embedding = Some(timer.engine.info().model.embedding);
        let request = |index| Request { embedding, ..Request::new(Prompt::Text(fact(index))) };
        let run = |requests: Vec<Request>| {
            timer.engine.clear_cache()?;
            timer.run(requests)
        };
        let many = self.fastest(|| run((0..TEXTS).map(request).collect()))?;
        let one = self.fastest(|| {
            let mut runs = (0..SINGLE_RUNS).map(|_| run(vec![request(TEXTS / 2)])).collect::<Result<Vec<_>>>()?;
            runs.sort_by_key(|run| run.time);
            Ok(runs.swap_remove(SINGLE_RUNS / 2))
        })?;
        let rate = TEXTS as f64 / many.time.as_secs_f64();
        let figures = format!("{rate:.0} texts/s for {TEXTS} at once; {:.2?} for one alone", one.time);
        Ok(Measurement { figures, round: many })
    }
}
