//! The feed-forward block as a mixture of experts, in each of the forms that families give it.

use super::feed_forward::{DOWN, GATE, UP};
use super::{Decoder, FeedForward, MAX_WIDTH};
use crate::Result;
use crate::error::ensure;
use crate::model::weights::Name;
use crate::model::{
    ClampedGating, Expert, Gating, Matrix, MixtureOfExperts, Norm, Op, Routing, Shared, Vector, Weighing,
};
use crate::weights::{BLOCK, RowOrder};

const ROUTER: Name = Name::new("mlp.gate", "ffn_gate_inp");
const PARTS: [Name; 3] = [Name::new("gate_proj", "gate"), Name::new("up_proj", "up"), Name::new("down_proj", "down")];
const GATE_UP_STACK: Name = Name::whole("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight");
const DOWN_STACK: Name = Name::whole("mlp.experts.down_proj", "ffn_down_exps.weight");
/// Tensors that stack all experts, with the parts that each expert has in them.
const STACKS: [(Name, &[usize]); 4] = [
    (Name::whole("mlp.experts.gate_proj", "ffn_gate_exps.weight"), &[0]),
    (Name::whole("mlp.experts.up_proj", "ffn_up_exps.weight"), &[1]),
    (GATE_UP_STACK, &[0, 1]),
    (DOWN_STACK, &[2]),
];

// Qwen3.5's, and the first three also Granite's.
const SHARED_GATE: Name = Name::new("mlp.shared_expert.gate_proj", "ffn_gate_shexp");
const SHARED_UP: Name = Name::new("mlp.shared_expert.up_proj", "ffn_up_shexp");
const SHARED_DOWN: Name = Name::new("mlp.shared_expert.down_proj", "ffn_down_shexp");
const SHARED_ROUTER: Name = Name::new("mlp.shared_expert_gate", "ffn_gate_inp_shexp");

// Gemma 4's.
const ROUTER_SCALES: Name = Name::whole("router.scale", "ffn_gate_inp.scale");
const EXPERT_SCALES: Name = Name::whole("router.per_expert_scale", "ffn_down_exps.scale");
const EXPERTS_NORM: Name = Name::new("pre_feedforward_layernorm_2", "pre_ffw_norm_2");
const SHARED_POST_NORM: Name = Name::new("post_feedforward_layernorm_1", "post_ffw_norm_1");
const ROUTED_POST_NORM: Name = Name::new("post_feedforward_layernorm_2", "post_ffw_norm_2");

// gpt-oss's. In a folder the first two are one tensor, in which they take turns.
const GATE_BIASES: Name = Name::whole("mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias");
const UP_BIASES: Name = Name::whole("", "ffn_up_exps.bias");
const DOWN_BIASES: Name = Name::whole("mlp.experts.down_proj_bias", "ffn_down_exps.bias");

// LFM2's.
const RANKING_BIASES: Name = Name::whole("feed_forward.expert_bias", "exp_probs_b.bias");

#[derive(Clone, Copy)]
pub struct ExpertSizes {
    count: usize,
    chosen: usize,
    hidden: usize,
}

fn part_name(layer: usize, expert: usize, part: usize) -> Name {
    PARTS[part].of_expert(expert).in_layer(layer)
}

impl Decoder<'_> {
    pub fn has_experts(&self, layer: usize) -> bool {
        self.weights.has(ROUTER.in_layer(layer))
    }

    fn expert_sizes(&self) -> Result<ExpertSizes> {
        self.expert_sizes_named("num_experts_per_tok", "moe_intermediate_size")
    }

    /// By the names of the settings that give the experts of one token and their hidden size.
    pub fn expert_sizes_named(&self, chosen_name: &str, hidden_name: &str) -> Result<ExpertSizes> {
        let config = self.config;
        let count = config.optional_count("num_local_experts", Expert::MAX_COUNT)?;
        let count = count.map_or_else(|| config.count("num_experts", Expert::MAX_COUNT), Ok)?;
        let chosen = config.count(chosen_name, count.min(Expert::MAX_CHOSEN))?;
        Ok(ExpertSizes { count, chosen, hidden: config.count(hidden_name, MAX_WIDTH)? })
    }

    /// Routed experts alone.
    pub fn experts(&mut self, layer: usize, feed_forward: FeedForward, renormalizes: bool) -> Result<()> {
        let hidden_name = feed_forward.size_setting.unwrap_or("moe_intermediate_size");
        let sizes = self.expert_sizes_named("num_experts_per_tok", hidden_name)?;
        let routing = Routing::plain(sizes.count, sizes.chosen, renormalizes);
        self.routed_experts(layer, feed_forward, sizes, routing)
    }

    /// Each expert's weight is the sigmoid of its own score.
    pub fn sigmoid_experts(&mut self, layer: usize, feed_forward: FeedForward) -> Result<()> {
        let config = self.config;
        let sizes = self.expert_sizes()?;
        let biases = RANKING_BIASES.in_layer(layer);
        let has_biases = if self.is_gguf { self.weights.has(biases) } else { config.flag("use_expert_bias")? };
        let scale = config.positive("routed_scaling_factor")?;
        let routing = Routing {
            weighing: Weighing::Sigmoid,
            biases: has_biases.then(|| self.vector(biases, sizes.count, RowOrder::Plain)).transpose()?,
            scales: (scale != 1.0).then(|| self.weights.list_vector(vec![scale; sizes.count])),
            ..Routing::plain(sizes.count, sizes.chosen, config.flag("norm_topk_prob")?)
        };
        self.routed_experts(layer, feed_forward, sizes, routing)
    }

    /// Beside the routed experts is one that every token takes, whose output is added as it is.
    pub fn experts_with_shared(&mut self, layer: usize, shared: FeedForward, sizes: ExpertSizes) -> Result<()> {
        let norm = self.start_feed_forward(layer, shared)?;
        // A folder names it as it names a dense block.
        let names = if self.is_gguf { [SHARED_GATE, SHARED_UP, SHARED_DOWN] } else { [GATE, UP, DOWN] };
        self.shared_expert(layer, shared, norm, names)?;
        let matrices = vec![self.router(layer, sizes)?];
        self.ops.push(Op::Linear { norm: Some(norm), matrices });
        let experts = self.expert_matrices(layer, sizes)?;
        let gating = Gating::Plain(shared.activation);
        let mixture = MixtureOfExperts { norm, experts, gating, shared: Some(Shared::Plain) };
        self.mix(Routing::plain(sizes.count, sizes.chosen, true), mixture);
        Ok(())
    }

    /// Beside the routed experts is one that every token takes, with a gate of its own.
    pub fn experts_with_gated_shared(&mut self, layer: usize, feed_forward: FeedForward) -> Result<()> {
        let sizes = self.expert_sizes()?;
        let hidden = Some(self.config.count("shared_expert_intermediate_size", MAX_WIDTH)?);
        let norm = self.start_feed_forward(layer, feed_forward)?;
        self.shared_expert(layer, FeedForward { hidden, ..feed_forward }, norm, [SHARED_GATE, SHARED_UP, SHARED_DOWN])?;
        let shared_router = SHARED_ROUTER.in_layer(layer);
        self.weights.widen_to_matrix(shared_router);
        let matrices = vec![self.router(layer, sizes)?, self.weights.precise_matrix(shared_router, 1, self.width)?];
        self.ops.push(Op::Linear { norm: Some(norm), matrices });
        let experts = self.expert_matrices(layer, sizes)?;
        let gating = Gating::Plain(feed_forward.activation);
        let mixture = MixtureOfExperts { norm, experts, gating, shared: Some(Shared::Gated) };
        self.mix(Routing::plain(sizes.count, sizes.chosen, true), mixture);
        Ok(())
    }

    /// Routed experts beside the whole dense block. The router and the experts have norms of their own, and so has
    /// each of the two results.
    pub fn experts_beside_dense(&mut self, layer: usize, feed_forward: FeedForward, sizes: ExpertSizes) -> Result<()> {
        let width = self.width;
        let dense_norm = self.start_feed_forward(layer, feed_forward)?;
        self.shared_expert(layer, feed_forward, dense_norm, [GATE, UP, DOWN])?;
        let router_scales = self.weights.all_values(ROUTER_SCALES.in_layer(layer), &[width])?;
        let router_norm = self.norm_of(router_scales.iter().map(|scale| scale / (width as f32).sqrt()).collect())?;
        let matrices = vec![self.router(layer, sizes)?];
        self.ops.push(Op::Linear { norm: Some(router_norm), matrices });

        let scales = Some(self.vector(EXPERT_SCALES.in_layer(layer), sizes.count, RowOrder::Plain)?);
        let post_norm = feed_forward.post_norm.expect("the family has a norm after this block");
        let [norm, shared_norm, routed_norm, sum_norm] = [EXPERTS_NORM, SHARED_POST_NORM, ROUTED_POST_NORM, post_norm]
            .map(|name| self.norm(name.in_layer(layer), width));
        let mixture = MixtureOfExperts {
            norm: norm?,
            experts: self.expert_matrices(layer, sizes)?,
            gating: Gating::Plain(feed_forward.activation),
            shared: Some(Shared::Normalized {
                shared_norm: shared_norm?,
                routed_norm: routed_norm?,
                sum_norm: sum_norm?,
            }),
        };
        self.mix(Routing { scales, ..Routing::plain(sizes.count, sizes.chosen, true) }, mixture);
        Ok(())
    }

    /// Experts with [`ClampedGating`], whose router has biases too.
    pub fn clamped_experts(&mut self, layer: usize, feed_forward: FeedForward, sizes: ExpertSizes) -> Result<()> {
        let ExpertSizes { count, chosen, hidden } = sizes;
        let width = self.width;
        let norm = self.start_feed_forward(layer, feed_forward)?;
        let matrices = vec![self.router(layer, sizes)?];
        self.ops.push(Op::Linear { norm: Some(norm), matrices });
        let biases = Some(self.vector(ROUTER.in_layer(layer).bias(), count, RowOrder::Plain)?);

        let mut read = |name: Name, rows: usize| self.weights.all_values(name.in_layer(layer), &[count, rows]);
        let [gate_biases, up_biases] = if self.is_gguf {
            [read(GATE_BIASES, hidden)?, read(UP_BIASES, hidden)?]
        } else {
            let woven = read(GATE_BIASES, 2 * hidden)?;
            [0, 1].map(|first| woven[first..].iter().step_by(2).copied().collect())
        };
        let down_biases = read(DOWN_BIASES, width)?;
        let gating = Gating::Clamped(ClampedGating {
            limit: self.config.positive("swiglu_limit")?,
            slope: self.config.positive("swiglu_alpha")?,
            gate_biases: self.padded_rows(&gate_biases, hidden),
            up_biases: self.padded_rows(&up_biases, hidden),
            down_biases: self.padded_rows(&down_biases, width),
        });

        if !self.is_gguf {
            for (stack, parts, shape) in [(GATE_UP_STACK, 0..2, [hidden, width]), (DOWN_STACK, 2..3, [width, hidden])] {
                let names_of = |expert| parts.clone().map(|part| part_name(layer, expert, part)).collect();
                let names: Vec<Vec<Name>> = (0..count).map(names_of).collect();
                self.weights.split_woven_stack(stack.in_layer(layer), shape, &names)?;
            }
        }
        let mixture = MixtureOfExperts { norm, experts: self.expert_matrices(layer, sizes)?, gating, shared: None };
        self.mix(Routing { biases, ..Routing::plain(count, chosen, true) }, mixture);
        Ok(())
    }

    fn routed_experts(
        &mut self,
        layer: usize,
        feed_forward: FeedForward,
        sizes: ExpertSizes,
        routing: Routing,
    ) -> Result<()> {
        let norm = self.start_feed_forward(layer, feed_forward)?;
        let matrices = vec![self.router(layer, sizes)?];
        self.ops.push(Op::Linear { norm: Some(norm), matrices });
        let experts = self.expert_matrices(layer, sizes)?;
        let gating = Gating::Plain(feed_forward.activation);
        self.mix(routing, MixtureOfExperts { norm, experts, gating, shared: None });
        Ok(())
    }

    fn shared_expert(
        &mut self,
        layer: usize,
        feed_forward: FeedForward,
        norm: Norm,
        [gate, up, down]: [Name; 3],
    ) -> Result<()> {
        let hidden = self.gate_up(layer, feed_forward, norm, [gate, up])?;
        let down = self.weights.matrix(down.in_layer(layer), self.width, hidden, RowOrder::Plain)?;
        self.ops.push(Op::SharedExpert { down });
        Ok(())
    }

    fn router(&mut self, layer: usize, sizes: ExpertSizes) -> Result<Matrix> {
        self.weights.precise_matrix(ROUTER.in_layer(layer), sizes.count, self.width)
    }

    fn mix(&mut self, routing: Routing, mixture: MixtureOfExperts) {
        self.ops.extend([Op::Route(routing), Op::Experts(Box::new(mixture))]);
    }

    fn expert_matrices(&mut self, layer: usize, ExpertSizes { count, hidden, .. }: ExpertSizes) -> Result<Vec<Expert>> {
        let shapes = [[hidden, self.width], [hidden, self.width], [self.width, hidden]];
        for (stack, parts) in STACKS {
            let [rows, columns] = shapes[parts[0]];
            let names =
                (0..count).flat_map(|expert| parts.iter().map(move |&part| (part_name(layer, expert, part), rows)));
            self.weights.split(stack.in_layer(layer), &[count, parts.len() * rows, columns], names)?;
        }
        let expert = |expert| {
            let [gate, up, down] = [0, 1, 2].map(|part| {
                let [rows, columns] = shapes[part];
                self.weights.matrix(part_name(layer, expert, part), rows, columns, RowOrder::Plain)
            });
            Ok(Expert { gate: gate?, up: up?, down: down? })
        };
        let experts = (0..count).map(expert).collect::<Result<Vec<_>>>()?;
        let kinds = |expert: &Expert| [expert.gate.kind, expert.up.kind, expert.down.kind];
        let are_alike = experts.iter().all(|expert| kinds(expert) == kinds(&experts[0]));
        ensure!(are_alike, Unsupported, "the experts of layer {layer} differ in type, which is not supported");
        Ok(experts)
    }

    /// Lists `values` with zeros after each row of `len`, up to a multiple of 32.
    fn padded_rows(&mut self, values: &[f32], len: usize) -> Vector {
        let padding = &[0.0; BLOCK][..len.next_multiple_of(BLOCK) - len];
        self.weights.list_vector(values.chunks(len).flat_map(|row| [row, padding]).flatten().copied().collect())
    }
}
