//! A prompt as one vector: its final normalized hidden states, pooled.

use crate::Result;
use crate::error::ensure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Over every token, so none can come from the cache.
    Mean,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    pub pooling: Pooling,
    /// Scales the vector to length 1, which makes a dot product a cosine.
    pub normalize: bool,
}

impl Embedding {
    /// Turns the sum of the pooled states of a prompt into its embedding.
    pub(super) fn finish(self, sum: &mut [f32], prompt_len: usize) {
        let divisor = match self.pooling {
            _ if self.normalize => sum.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt().max(1e-12),
            Pooling::Mean => prompt_len as f64,
            Pooling::Last => 1.0,
        };
        sum.iter_mut().for_each(|x| *x = (f64::from(*x) / divisor) as f32);
    }
}

pub(super) fn check_finite(sum: &[f32]) -> Result<()> {
    let is_finite = sum.iter().all(|x| x.is_finite());
    ensure!(is_finite, BadFile, "the model's hidden state is not finite; its weights may be damaged");
    Ok(())
}
