//! The short convolution, one token after another.

use engine::backend::Pass;
use engine::model::Convolution;

use super::{Reference, Rows};

impl Reference {
    pub(super) fn convolution(&mut self, pass: Pass, op: &Convolution, residual: &Rows) -> Rows {
        let normalized = self.norm(pass, op.norm, residual);
        let [entries, exits, inputs] = op.matrices.map(|matrix| self.product(pass, matrix, None, &normalized));
        let filter = self.vector(pass, op.filter);
        let channels = op.channels();
        let (page, offset) = pass.cache.state_slot(op.state);
        let mut attended = Rows::new();
        for (index, span) in pass.batch.spans.iter().enumerate() {
            let page = pass.batch.state(index, page);
            let mut window = self.read_state(page.before, offset, op.state_len());
            for row in span.rows.clone() {
                window.extend(entries[row].iter().zip(&inputs[row]).map(|(entry, x)| entry * x));
                let filtered = |channel: usize| {
                    let taps = (channel..window.len()).step_by(channels);
                    taps.fold(0.0, |sum, at| filter[at].mul_add(window[at], sum)) * exits[row][channel]
                };
                attended.push((0..channels).map(filtered).collect());
                window.drain(..channels);
            }
            self.write_state(page.after.plus(offset), &window);
        }
        attended
    }
}
