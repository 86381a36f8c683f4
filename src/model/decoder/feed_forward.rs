//! The feed-forward block, dense or as a mixture of experts.

use super::{Decoder, MAX_WIDTH};
use crate::Result;
use crate::error::ensure;
use crate::model::weights::Name;
use crate::model::{Activation, Expert, Norm, Op, ProjectInput};
use crate::weights::RowOrder;

const FEED_FORWARD_NORM: Name = Name::new("post_attention_layernorm", "ffn_norm");
const GATE: Name = Name::new("mlp.gate_proj", "ffn_gate");
const UP: Name = Name::new("mlp.up_proj", "ffn_up");
const DOWN: Name = Name::new("mlp.down_proj", "ffn_down");
const FUSED_GATE_UP: Name = Name::new("mlp.gate_up_proj", "ffn_up");

const ROUTER: Name = Name::new("mlp.gate", "ffn_gate_inp");
const EXPERT_PARTS: [Name; 3] =
    [Name::new("gate_proj", "gate"), Name::new("up_proj", "up"), Name::new("down_proj", "down")];
/// Tensors that stack all experts, with the parts that each expert has in them.
const STACKS: [(Name, &[usize]); 4] = [
    (Name::whole("mlp.experts.gate_proj", "ffn_gate_exps.weight"), &[0]),
    (Name::whole("mlp.experts.up_proj", "ffn_up_exps.weight"), &[1]),
    (Name::whole("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"), &[0, 1]),
    (Name::whole("mlp.experts.down_proj", "ffn_down_exps.weight"), &[2]),
];

#[derive(Clone, Copy)]
pub struct FeedForward {
    pub norm: Name,
    pub activation: Activation,
    pub post_norm: Option<Name>,
    /// The setting that gives the hidden size, where it is not the usual one for a dense block or for experts.
    pub size_setting: Option<&'static str>,
    /// Times the config's hidden size.
    pub widening: usize,
    /// Whether one tensor holds the gate's rows and then the up projection's.
    pub is_fused: bool,
}

impl FeedForward {
    pub fn plain(activation: Activation) -> Self {
        Self { norm: FEED_FORWARD_NORM, activation, post_norm: None, size_setting: None, widening: 1, is_fused: false }
    }
}

impl Decoder<'_> {
    pub fn feed_forward(&mut self, layer: usize, feed_forward: FeedForward) -> Result<()> {
        let size_setting = self.config.in_layer(feed_forward.size_setting.unwrap_or("intermediate_size"), layer);
        let hidden = self.config.count(&size_setting, MAX_WIDTH)? * feed_forward.widening;
        let norm = self.start_feed_forward(layer, feed_forward)?;
        let names = [GATE, UP].map(|name| name.in_layer(layer));
        if feed_forward.is_fused {
            self.weights.split(
                FUSED_GATE_UP.in_layer(layer),
                &[2 * hidden, self.width],
                names.map(|name| (name, hidden)),
            )?;
        }
        let [gate, up] = names.map(|name| self.matrix_from_residual(name, hidden));
        self.ops.push(Op::GateUp { norm, gate: gate?, up: up?, activation: feed_forward.activation });
        let post_norm = feed_forward.post_norm.map(|name| name.in_layer(layer));
        self.project(ProjectInput::Hidden, DOWN.in_layer(layer), hidden, false, post_norm)
    }

    pub fn has_experts(&self, layer: usize) -> bool {
        self.weights.has(ROUTER.in_layer(layer))
    }

    pub fn experts(&mut self, layer: usize, feed_forward: FeedForward, renormalizes: bool) -> Result<()> {
        let (config, width) = (self.config, self.width);
        let count = config.optional_count("num_local_experts", Expert::MAX_COUNT)?;
        let count = count.map_or_else(|| config.count("num_experts", Expert::MAX_COUNT), Ok)?;
        let chosen = config.count("num_experts_per_tok", count.min(Expert::MAX_CHOSEN))?;
        let hidden = config.count(feed_forward.size_setting.unwrap_or("moe_intermediate_size"), MAX_WIDTH)?;
        let norm = self.start_feed_forward(layer, feed_forward)?;
        let matrices = vec![self.weights.precise_matrix(ROUTER.in_layer(layer), count, width)?];

        let shapes = [[hidden, width], [hidden, width], [width, hidden]];
        let name = |expert: usize, part: usize| EXPERT_PARTS[part].of_expert(expert).in_layer(layer);
        for (stack, parts) in STACKS {
            let [rows, columns] = shapes[parts[0]];
            let names = (0..count).flat_map(|expert| parts.iter().map(move |&part| (name(expert, part), rows)));
            self.weights.split(stack.in_layer(layer), &[count, parts.len() * rows, columns], names)?;
        }
        let expert = |expert| {
            let [gate, up, down] = [0, 1, 2]
                .map(|part| self.weights.matrix(name(expert, part), shapes[part][0], shapes[part][1], RowOrder::Plain));
            Ok(Expert { gate: gate?, up: up?, down: down? })
        };
        let experts = (0..count).map(expert).collect::<Result<Vec<_>>>()?;
        let kinds = |expert: &Expert| [expert.gate.kind, expert.up.kind, expert.down.kind];
        let are_alike = experts.iter().all(|expert| kinds(expert) == kinds(&experts[0]));
        ensure!(are_alike, Unsupported, "the experts of layer {layer} differ in type, which is not supported");
        self.ops.extend([
            Op::Linear { norm: Some(norm), matrices },
            Op::Route { experts: count, chosen, renormalizes },
            Op::Experts { norm, experts, activation: feed_forward.activation },
        ]);
        Ok(())
    }

    fn start_feed_forward(&mut self, layer: usize, feed_forward: FeedForward) -> Result<Norm> {
        if layer + 1 == self.layer_count {
            self.ops.push(Op::KeepOutputRows);
        }
        self.norm(feed_forward.norm.in_layer(layer), self.width)
    }
}
