//! Repeats small passes, in which the last block of a kernel to finish reads what the other blocks wrote.
//!
//! A missing fence there gives a wrong value once in many runs. Passes with different tokens take turns, so that a
//! value left by the pass before is a wrong one.

use engine::backend::{Batch, Pick};
use engine::model::KvType;
use engine::sample::Sampling;
use testkit::checks::{Outcome, rig};
use testkit::{Feed, Rig};

use crate::shapes::prefill;
use crate::subjects::{Mix, Sizes, Subject};
use crate::ways::{Way, open_tuned};

/// The sequences in each pass of a round. A size comes twice so that it gets a graph.
const ROUND: [usize; 4] = [1, 1, 6, 6];
/// The kernels that the back end chooses are run this many times as often as a forced variant.
const CHOSEN_FACTOR: usize = 4;

/// A pass of a round, and the picks that it gave the first time.
struct Turn {
    batch: Batch,
    picks: Vec<Pick>,
}

pub fn check(subject: &Subject, sizes: &Sizes) -> Outcome {
    let mut passes = 0;
    // Post-norms give the last block more to do.
    for extras in [false, true] {
        let model = subject.shortened().model(Mix::Q4KM, extras);
        let mut gpu = open_tuned(&model.program)?;
        let mut rig = rig(&mut gpu, &model, KvType::F16)?;
        let round = first_round(&mut rig, sizes)?;
        for way in Way::all(rig.backend) {
            way.take(&mut rig);
            let repeats = sizes.repeats * if way.is_forced() { 1 } else { CHOSEN_FACTOR };
            for (repeat, Turn { batch, picks }) in round.iter().cycle().take(repeats).enumerate() {
                rig.batch.clone_from(batch);
                rig.run_batch(None)?;
                // A log probability sums all the logits, so its bits change with almost any value before them.
                if rig.backend.picks() != picks {
                    let rows = batch.inputs.len();
                    return Err(format!("{}: run {repeat}, of {rows} rows, differs from the first", way.name).into());
                }
            }
            passes += repeats;
        }
    }
    println!("{passes} passes gave the same bits");
    Ok(())
}

fn first_round(rig: &mut Rig, sizes: &Sizes) -> Result<Vec<Turn>, Box<dyn std::error::Error>> {
    prefill(rig, 0..sizes.shared, sizes.chunk)?;
    let mut round = Vec::new();
    for (turn, sequences) in ROUND.into_iter().enumerate() {
        let mut feeds = Vec::new();
        for sequence in 1..=sequences {
            rig.share(0, sequence, sizes.shared)?;
            let choice = Sampling::new(if turn % 2 == 0 { 0.0 } else { 0.8 }, 40, 0.95, 0.0).choice(1, sequence);
            feeds.push(Feed { choice, ..Feed::new(sequence, sizes.shared, &[(10 * turn + sequence) as u32]) });
        }
        let picks: Vec<Pick> = rig.run(&feeds)?.iter().map(|row| row.pick).collect();
        if picks.iter().any(|pick| pick.token.is_none()) {
            return Err("the logits are not finite".into());
        }
        round.push(Turn { batch: rig.batch.clone(), picks });
    }
    Ok(round)
}
