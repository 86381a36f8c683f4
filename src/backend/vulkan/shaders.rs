//! The shader and the specialization constants of each kernel. `shaders/` explains the constants.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use super::adapter::{Abilities, Adapter};
use super::kernels::{MATRICES, ONE_TOKEN};
use super::tables::first_entry;
use crate::backend::gpu::args::{Form, Tile};
use crate::backend::gpu::kernels::{AttentionShape, Kernel};
use crate::model::KvType;
use crate::weights::codebook::Codebook;
use crate::weights::{Values, WeightType, any_quantized};

/// What `shaders/NAME.comp` compiles to.
#[derive(Clone, Copy)]
pub struct Source {
    pub name: &'static str,
    spirv: &'static [u8],
}

macro_rules! source {
    ($name:literal) => {
        Source { name: $name, spirv: include_bytes!(concat!("../../../shaders/built/", $name, ".spv")) }
    };
}

pub static PROBE: Source = source!("probe");

fn source_of(kernel: Kernel) -> Source {
    match kernel {
        Kernel::AddPositions => source!("add_positions"),
        Kernel::Attend(..) => source!("attend"),
        Kernel::AttendBothWays(_) => source!("attend_both_ways"),
        Kernel::ClampExperts => source!("clamp_experts"),
        Kernel::CombineExperts => source!("combine_experts"),
        Kernel::Convolve => source!("convolve"),
        Kernel::DeltaPrepare => source!("delta_prepare"),
        Kernel::DeltaScan(_) => source!("delta_scan"),
        Kernel::Embed(_) => source!("embed"),
        Kernel::ExactGelu => source!("exact_gelu"),
        Kernel::FinishGiven => source!("finish_given"),
        Kernel::FoldPartials => source!("fold_partials"),
        Kernel::GatherRows => source!("gather_rows"),
        Kernel::LayerNorm => source!("layer_norm"),
        Kernel::LowerInput => source!("lower_input"),
        Kernel::MapRows => source!("map_rows"),
        Kernel::NormalizeRuns => source!("normalize_runs"),
        Kernel::PackRows => source!("pack_rows"),
        Kernel::Peak => source!("peak"),
        Kernel::PlaceRoutes => source!("place_routes"),
        Kernel::Product { way: MATRICES, .. } => source!("product_matrices"),
        Kernel::Product { tile: Tile::Wide, .. } => source!("product_wide"),
        Kernel::Product { .. } => source!("product_split"),
        Kernel::Route => source!("route"),
        Kernel::Sample => source!("sample"),
        Kernel::Store(_) => source!("store"),
        Kernel::SumPools => source!("sum_pools"),
    }
}

fn split_tokens(tile: Tile, way: u8) -> usize {
    if way == ONE_TOKEN { 1 } else { tile.tokens() }
}

/// Such as `product_split 8 Q4_K`.
pub fn name_of(kernel: Kernel) -> String {
    let name = source_of(kernel).name;
    if let Kernel::Product { kind, tile, way } = kernel {
        let tokens = if tile == Tile::Wide { String::new() } else { format!(" {}", split_tokens(tile, way)) };
        format!("{name}{tokens} {}", kind.name())
    } else if let Kernel::Attend(kv_type, AttentionShape { queries, largest_head }) = kernel {
        format!("{name} {queries}x{largest_head} {kv_type:?}")
    } else {
        name.into()
    }
}

/// All that a pipeline is made from.
pub struct Shader {
    pub source: Source,
    /// By their ids.
    pub constants: Vec<u32>,
    /// Whether each of its subgroups must have all its threads.
    pub needs_full_subgroups: bool,
    pub subgroup_size: Option<u32>,
}

impl Shader {
    pub fn plain(source: Source) -> Self {
        Self { source, constants: Vec::new(), needs_full_subgroups: false, subgroup_size: None }
    }

    pub fn of(kernel: Kernel, adapter: &Adapter) -> Self {
        let element_bytes = |kv_type| if kv_type == KvType::Q8 { 1 } else { 2 };
        let mut shader = Self::plain(source_of(kernel));
        if let Kernel::Embed(kind) | Kernel::Product { kind, .. } = kernel {
            shader.constants = type_constants(kind);
        }
        if let Kernel::Store(kv_type) | Kernel::Attend(kv_type, _) = kernel {
            shader.constants.push(element_bytes(kv_type));
        }
        if let Kernel::Attend(_, shape) = kernel {
            shader.constants.extend([shape.queries as u32, shape.largest_head as u32]);
        }
        if let Kernel::AttendBothWays(size) | Kernel::DeltaScan(size) = kernel {
            shader.constants.push(size as u32);
        }
        if let (Kernel::Product { way: MATRICES, .. }, Some(shape)) = (kernel, adapter.matrices) {
            let Abilities { subgroup_size, can_require_subgroup_size, .. } = adapter.abilities;
            shader.constants.extend([4 * subgroup_size, shape.tokens, shape.rows, shape.columns]);
            shader.subgroup_size = can_require_subgroup_size.then_some(subgroup_size);
        } else if let Kernel::Product { tile, way, .. } = kernel {
            shader.constants.push(split_tokens(tile, way) as u32);
        }
        shader.needs_full_subgroups = matches!(kernel, Kernel::DeltaScan(_) | Kernel::Product { way: MATRICES, .. });
        shader
    }

    /// The SPIR-V, without the float modes that the device lacks.
    pub fn words(&self, abilities: Abilities) -> Vec<u32> {
        const HEADER_WORDS: usize = 5;
        const OP_EXECUTION_MODE: u32 = 16;
        const OP_CAPABILITY: u32 = 17;
        // Each has its capability and its execution mode: DenormPreserve, and RoundingModeRTE.
        let modes = [(abilities.keeps_subnormals, 4464, 4459), (abilities.can_round_to_even, 4467, 4462)];
        let is_lacking = |instruction: &[u32]| {
            modes.iter().any(|&(is_there, capability, mode)| match instruction[0] & 0xffff {
                OP_CAPABILITY => !is_there && instruction[1] == capability,
                OP_EXECUTION_MODE => !is_there && instruction[2] == mode,
                _ => false,
            })
        };
        let all: Vec<u32> = bytemuck::pod_collect_to_vec(self.source.spirv);
        let (header, mut rest) = all.split_at(HEADER_WORDS);
        let mut kept = header.to_vec();
        while let Some(first) = rest.first() {
            let (instruction, later) = rest.split_at(*first as usize >> 16);
            if !is_lacking(instruction) {
                kept.extend(instruction);
            }
            rest = later;
        }
        kept
    }
}

/// The constants of `shaders/weights.glsl`.
fn type_constants(kind: WeightType) -> Vec<u32> {
    let format = kind.format();
    let values = match (kind, format.map(|format| format.values)) {
        (any_quantized!(), Some(Values::Iq4 | Values::Fp4)) => 1,
        (any_quantized!(), Some(Values::Indexed(_))) => 2,
        (any_quantized!(), _) => 0,
        (WeightType::F16, _) => 3,
        (WeightType::Bf16, _) => 4,
        (WeightType::F32, _) => 5,
    };
    let float_bits = if kind == WeightType::F32 { 32 } else { 16 };
    let codebook = format.and_then(|format| format.values.codebook());
    vec![
        Form::of(kind) as u32,
        values,
        format.map_or(float_bits, |format| format.bits),
        format.map_or(1, |format| format.spans as u32),
        format.map_or(0, |format| format.scales as u32),
        format.is_some_and(|format| format.has_minimum).into(),
        format.map_or(0, |format| first_entry(format.values) as u32),
        codebook.map_or(0, Codebook::high_bits) as u32,
        codebook.map_or(1, Codebook::parts) as u32,
        codebook.is_none_or(Codebook::has_column_signs).into(),
        codebook.map_or(1.0, Codebook::unit).to_bits(),
    ]
}
