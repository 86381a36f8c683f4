//! The feed-forward block without experts.

use super::{Decoder, MAX_WIDTH};
use crate::Result;
use crate::model::weights::Name;
use crate::model::{Activation, Norm, Op, ProjectInput};

const FEED_FORWARD_NORM: Name = Name::new("post_attention_layernorm", "ffn_norm");
pub(super) const GATE: Name = Name::new("mlp.gate_proj", "ffn_gate");
pub(super) const UP: Name = Name::new("mlp.up_proj", "ffn_up");
pub(super) const DOWN: Name = Name::new("mlp.down_proj", "ffn_down");
const FUSED_GATE_UP: Name = Name::new("mlp.gate_up_proj", "ffn_up");

#[derive(Clone, Copy)]
pub struct FeedForward {
    pub norm: Name,
    pub activation: Activation,
    pub post_norm: Option<Name>,
    /// The setting that gives the hidden size, where it is not the usual one for a dense block or for experts.
    pub size_setting: Option<&'static str>,
    /// A dense block's hidden size, where no setting gives it as it is.
    pub hidden: Option<usize>,
    /// Times the hidden size.
    pub widening: usize,
    /// Whether one tensor holds the gate's rows and then the up projection's.
    pub is_fused: bool,
}

impl FeedForward {
    pub fn plain(activation: Activation) -> Self {
        Self {
            norm: FEED_FORWARD_NORM,
            activation,
            post_norm: None,
            size_setting: None,
            hidden: None,
            widening: 1,
            is_fused: false,
        }
    }
}

impl Decoder<'_> {
    pub fn feed_forward(&mut self, layer: usize, feed_forward: FeedForward) -> Result<()> {
        let norm = self.start_feed_forward(layer, feed_forward)?;
        let hidden = self.gate_up(layer, feed_forward, norm, [GATE, UP])?;
        let post_norm = feed_forward.post_norm.map(|name| name.in_layer(layer));
        self.project(ProjectInput::Hidden, DOWN.in_layer(layer), hidden, false, post_norm)
    }

    /// Returns the block's norm.
    pub(super) fn start_feed_forward(&mut self, layer: usize, feed_forward: FeedForward) -> Result<Norm> {
        if layer + 1 == self.layer_count {
            self.ops.push(Op::KeepOutputRows);
        }
        self.norm(feed_forward.norm.in_layer(layer), self.width)
    }

    /// Returns the hidden size.
    pub(super) fn gate_up(
        &mut self,
        layer: usize,
        feed_forward: FeedForward,
        norm: Norm,
        names: [Name; 2],
    ) -> Result<usize> {
        let size_setting = self.config.in_layer(feed_forward.size_setting.unwrap_or("intermediate_size"), layer);
        let configured = || self.config.count(&size_setting, MAX_WIDTH);
        let hidden = feed_forward.hidden.map_or_else(configured, Ok)? * feed_forward.widening;
        let names = names.map(|name| name.in_layer(layer));
        if feed_forward.is_fused {
            self.weights.split(
                FUSED_GATE_UP.in_layer(layer),
                &[2 * hidden, self.width],
                names.map(|name| (name, hidden)),
            )?;
        }
        let [gate, up] = names.map(|name| self.matrix_from_residual(name, hidden));
        self.ops.push(Op::GateUp { norm, gate: gate?, up: up?, activation: feed_forward.activation });
        Ok(hidden)
    }
}
