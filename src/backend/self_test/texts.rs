//! The self-test of an encoder, whose passes take whole texts and give pooled rows.

use super::bench::{Bench, Row, Sequence};
use super::miniature::{Probe, encoder};
use super::{Pair, Workload, require_close, require_same_bits, tolerance};
use crate::Result;
use crate::backend::{Batch, Input};

/// The last needs a second tile of queries on every device.
const TEXT_TOKENS: [usize; 3] = [5, 1, encoder::POSITIONS];

pub fn check(pair: &mut Pair, workload: Workload) -> Result<()> {
    for probe in encoder::probes(workload.program) {
        check_probe(pair, &probe, workload).map_err(|error| error.within(&probe.name))?;
    }
    Ok(())
}

/// Compares all texts in one pass with the CPU. Every other way to compute a text must then give the very same bits.
fn check_probe(pair: &mut Pair, probe: &Probe, workload: Workload) -> Result<()> {
    let weights = probe.random_weights();
    let rows = TEXT_TOKENS.iter().sum();
    let mut texts = [0, 1, 2];
    let mut on_cpu = Bench::new(pair.cpu, pair.pool, probe, &weights, workload.kv_type, rows)?;
    let expected = run(&mut on_cpu, probe, &texts)?;
    let mut bench = Bench::new(pair.device, pair.pool, probe, &weights, workload.kv_type, rows)?;
    let own = run(&mut bench, probe, &texts)?;
    match tolerance(bench.backend.likeness(), &probe.program, workload.kv_type) {
        None => require_same_bits(&own, &expected, "the CPU")?,
        Some(tolerance) => require_close(&own, &expected, tolerance)?,
    }
    require_same_bits(&run(&mut bench, probe, &texts[..1])?, &own, "a larger pass")?;
    for (index, variant) in bench.backend.variants().iter().enumerate().filter(|(_, variant)| !variant.is_optional) {
        bench.backend.force_variant(Some(index));
        // Moving the rows keeps a kernel that writes nothing from passing with the last pass's results.
        texts.reverse();
        let rows = run(&mut bench, probe, &texts)?;
        require_same_bits(&rows, &own, "another kernel").map_err(|error| error.within(&variant.name))?;
    }
    bench.backend.force_variant(None);
    Ok(())
}

/// Each text pools its second half, which is also its second segment.
fn run(bench: &mut Bench, probe: &Probe, texts: &[usize]) -> Result<Vec<Row>> {
    let mut batch = Batch::default();
    for &text in texts {
        let token = |position: usize| Input::Token(((position * 37 + text) % probe.program.vocabulary) as u32);
        let rows = batch.push_span(0, (0..TEXT_TOKENS[text]).map(token));
        batch.spans.last_mut().expect("a span was pushed").second_segment = Some(rows.len() / 2);
        batch.pooled_ranges.push(rows.start + rows.len() / 2..rows.end);
    }
    batch.pooled_before.resize(texts.len() * probe.program.width, 0.0);
    bench.run_batch(&batch)?;
    let read = |(range, &index): (usize, &usize)| {
        let mut sum = vec![0.0; probe.program.width];
        bench.backend.read_pooled_sum(range, &mut sum)?;
        Ok(Row { sequence: Sequence::Plain, index, logits: sum })
    };
    texts.iter().enumerate().map(read).collect()
}
