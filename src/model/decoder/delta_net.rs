//! The gated DeltaNet block, which stands in for attention.

use super::{Decoder, MAX_HEADS};
use crate::Result;
use crate::error::ensure;
use crate::model::weights::Name;
use crate::model::{DeltaNet, DeltaShape, Op, ProjectInput};
use crate::weights::{BLOCK, RowOrder};

const CHANNELS: Name = Name::new("linear_attn.in_proj_qkv", "attn_qkv");
const GATE: Name = Name::new("linear_attn.in_proj_z", "attn_gate");
const STRENGTHS: Name = Name::new("linear_attn.in_proj_b", "ssm_beta");
const STEPS: Name = Name::new("linear_attn.in_proj_a", "ssm_alpha");
/// Newer GGUF files join those in pairs.
const CHANNELS_AND_GATE: Name = Name::new("", "attn_qkv_gate");
const STRENGTHS_AND_STEPS: Name = Name::new("", "ssm_beta_alpha");
const FILTER: Name = Name::new("linear_attn.conv1d", "ssm_conv1d");
const DECAY_RATES: Name = Name::whole("linear_attn.A_log", "ssm_a");
const STEP_BIASES: Name = Name::whole("linear_attn.dt_bias", "ssm_dt.bias");
const NORM: Name = Name::new("linear_attn.norm", "ssm_norm");
const OUTPUT: Name = Name::new("linear_attn.out_proj", "ssm_out");

impl Decoder<'_> {
    pub fn delta_shape(&self) -> Result<DeltaShape> {
        let config = self.config;
        let heads = config.count("linear_num_value_heads", MAX_HEADS)?;
        let key_heads = config.count("linear_num_key_heads", heads)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(config.invalid("linear_num_key_heads", &format!("a divisor of the {heads} value heads")));
        }
        let key_size = config.count("linear_key_head_dim", DeltaShape::MAX_SIZE)?;
        let value_size = if self.is_gguf {
            config.count("linear_value_dim", heads * DeltaShape::MAX_SIZE)? / heads
        } else {
            config.count("linear_value_head_dim", DeltaShape::MAX_SIZE)?
        };
        ensure!(
            key_size.is_multiple_of(BLOCK) && value_size.is_multiple_of(BLOCK) && value_size > 0,
            Unsupported,
            "linear attention heads of size {key_size} by {value_size} are not supported; both must be multiples of 32"
        );
        let taps = config.count("linear_conv_kernel_dim", DeltaShape::MAX_TAPS)?;
        Ok(DeltaShape { heads, key_heads, key_size, value_size, taps, is_tiled: self.is_gguf })
    }

    /// Starts a layer.
    pub fn delta_net(&mut self, layer: usize, shape: DeltaShape) -> Result<()> {
        let width = self.width;
        let channels = shape.channels();
        let values = shape.heads * shape.value_size;
        let first_state = (layer - self.layers.len()) * shape.heads;
        let norm = self.start_layer(layer)?;
        let large = [(CHANNELS.in_layer(layer), channels), (GATE.in_layer(layer), values)];
        let small = [STRENGTHS, STEPS].map(|name| (name.in_layer(layer), shape.heads));
        self.weights.split(CHANNELS_AND_GATE.in_layer(layer), &[channels + values, width], large)?;
        self.weights.split(STRENGTHS_AND_STEPS.in_layer(layer), &[2 * shape.heads, width], small)?;
        let large = large.map(|(name, rows)| self.matrix_from_residual(name, rows));
        let small = small.map(|(name, rows)| self.weights.precise_matrix(name, rows, width));
        self.ops
            .push(Op::Linear { norm: Some(norm), matrices: large.into_iter().chain(small).collect::<Result<_>>()? });

        let filter = self.filter(FILTER.in_layer(layer), channels, shape.taps)?;
        let mut rates = self.weights.all_values(DECAY_RATES.in_layer(layer), &[shape.heads])?;
        if !self.is_gguf {
            for rate in &mut rates {
                *rate = -libm::expf(*rate);
            }
        }
        // Unlike the family's other norms, this one has no offset.
        let norm_weights = self.weights.all_values(NORM.in_layer(layer), &[shape.value_size])?;
        let op = DeltaNet {
            shape,
            filter,
            decay_rates: self.weights.list_vector(rates),
            step_biases: self.vector(STEP_BIASES.in_layer(layer), shape.heads, RowOrder::Plain)?,
            norm: self.norm_of(norm_weights)?,
            first_state,
        };
        self.ops.push(Op::DeltaNet(Box::new(op)));
        self.project(ProjectInput::Attended, OUTPUT.in_layer(layer), values, false, None)
    }
}
