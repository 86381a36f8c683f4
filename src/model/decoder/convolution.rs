//! The short convolution block, which stands in for attention.

use super::Decoder;
use crate::Result;
use crate::model::weights::Name;
use crate::model::{Convolution, Op, ProjectInput, Vector};
use crate::weights::BLOCK;

const INPUTS: Name = Name::new("conv.in_proj", "shortconv.in_proj");
/// No file has these tensors: they are the thirds of that one.
const THIRDS: [Name; 3] = [
    Name::new("conv.in_proj.entry", "shortconv.in_proj.entry"),
    Name::new("conv.in_proj.exit", "shortconv.in_proj.exit"),
    Name::new("conv.in_proj.x", "shortconv.in_proj.x"),
];
const FILTER: Name = Name::new("conv.conv", "shortconv.conv");
const OUTPUT: Name = Name::new("conv.out_proj", "shortconv.out_proj");
const TAPS: &str = "conv_L_cache";

impl Decoder<'_> {
    /// Starts a layer.
    pub fn convolution(&mut self, layer: usize) -> Result<()> {
        let width = self.width;
        let taps = self.config.count(TAPS, Convolution::MAX_TAPS)?;
        if taps == 1 {
            return Err(self.config.unsupported(TAPS, &format!("2 to {}", Convolution::MAX_TAPS)));
        }
        if !width.is_multiple_of(BLOCK) {
            return Err(self.config.unsupported("hidden_size", "multiples of 32"));
        }
        let state = layer - self.layers.len();
        let norm = self.start_layer(layer)?;
        let thirds = THIRDS.map(|name| name.in_layer(layer));
        self.weights.split(INPUTS.in_layer(layer), &[3 * width, width], thirds.map(|name| (name, width)))?;
        let [entry, exit, x] = thirds.map(|name| self.matrix_from_residual(name, width));
        let filter = self.filter(FILTER.in_layer(layer), width, taps)?;
        self.ops.push(Op::Convolution(Box::new(Convolution {
            norm,
            matrices: [entry?, exit?, x?],
            filter,
            taps,
            state,
        })));
        self.project(ProjectInput::Attended, OUTPUT.in_layer(layer), width, false, None)
    }

    /// A filter over time for each channel, as `[taps, channels]`.
    pub(super) fn filter(&mut self, name: Name, channels: usize, taps: usize) -> Result<Vector> {
        let shape: &[usize] = if self.is_gguf { &[channels, taps] } else { &[channels, 1, taps] };
        let by_channel = self.weights.all_values(name, shape)?;
        let by_tap = (0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps)).copied().collect();
        Ok(self.weights.list_vector(by_tap))
    }
}
