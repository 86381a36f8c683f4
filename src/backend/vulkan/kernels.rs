//! Which shader a product takes, and which kernels a program needs.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use crate::backend::Tuning;
use crate::backend::gpu::args::Tile;
use crate::backend::gpu::dense_matrices;
use crate::backend::gpu::kernels::{AttentionShape, Kernel, Kernels, Launch, Options, Product, attention_shape};
use crate::model::{EncoderOp, KvType, Op, Program};
use crate::weights::WeightType;

/// The ways of a product: by packed dots, by those for a single token, or by cooperative matrices.
pub const DOTS: u8 = 0;
pub const ONE_TOKEN: u8 = 1;
pub const MATRICES: u8 = 2;

const WITH_MATRICES: Tuning = Tuning(1);
const TILES: [Tile; 3] = [Tile::Narrow, Tile::Small, Tile::Wide];
const ATTENTION_SHAPES: [AttentionShape; 4] = [
    AttentionShape { queries: 4, largest_head: 128 },
    AttentionShape { queries: 4, largest_head: 512 },
    AttentionShape { queries: 8, largest_head: 128 },
    AttentionShape { queries: 8, largest_head: 256 },
];

fn products(kind: WeightType, has_matrices: bool) -> impl Iterator<Item = Kernel> {
    let wide = if has_matrices && kind.is_quantized() { MATRICES } else { DOTS };
    let ways = [(Tile::Narrow, ONE_TOKEN), (Tile::Narrow, DOTS), (Tile::Small, DOTS), (Tile::Wide, wide)];
    ways.into_iter().map(move |(tile, way)| Kernel::Product { kind, tile, way })
}

/// Some come twice.
#[cfg(feature = "internals")]
pub fn all_kernels(has_matrices: bool) -> Vec<Kernel> {
    let mut kernels = Kernel::all_but_products(&ATTENTION_SHAPES);
    for kind in WeightType::ALL {
        kernels.extend(products(kind, false).chain(products(kind, has_matrices).last()));
    }
    kernels
}

pub struct VulkanKernels {
    pub has_matrices: bool,
    pub is_software: bool,
}

impl Kernels for VulkanKernels {
    fn tiles(&self) -> &'static [Tile] {
        &TILES
    }

    fn attention_shapes(&self) -> &'static [AttentionShape] {
        &ATTENTION_SHAPES
    }

    /// It would need every shader's writes to be coherent across the whole device.
    fn finishes_in_last_block(&self) -> bool {
        false
    }

    /// A pipeline is compiled for one type.
    fn share_launch(&self, _kinds: [WeightType; 2], _tile: Tile) -> bool {
        false
    }

    fn product(&self, Product { kinds, tile, tuning, mut grid, args, .. }: Product) -> Option<Launch> {
        let kind = kinds[0];
        let way = match tile {
            Tile::Narrow if args.tokens == 1 => ONE_TOKEN,
            Tile::Wide if self.has_matrices && tuning == WITH_MATRICES && kind.is_quantized() => MATRICES,
            Tile::Narrow | Tile::Small | Tile::Medium | Tile::Wide => DOTS,
        };
        // Several blocks share a wide tile.
        if tile == Tile::Wide {
            grid[0] *= if way == MATRICES { 2 } else { 4 };
        }
        Launch::new(Kernel::Product { kind, tile, way }, grid, args)
    }

    fn options(&self) -> Option<Options> {
        self.has_matrices.then_some(Options {
            rows: 256,
            // On the CPU, the trial would take longer than any prompt could gain.
            changes: if self.is_software { &[] } else { &[|_| WITH_MATRICES] },
            all: WITH_MATRICES,
            tile: Tile::Wide,
            name: "the wide tile with cooperative matrices",
        })
    }

    fn needed_by(&self, program: &Program, kv_type: KvType, tuning: Tuning) -> Vec<Kernel> {
        let products = |kind| products(kind, self.has_matrices && tuning == WITH_MATRICES);
        let mut kernels = Kernel::COMMON.to_vec();
        for op in &program.ops {
            kernels.extend(dense_matrices(op).flat_map(|matrix| products(matrix.kind)));
            match op {
                Op::Embed { table, .. } => kernels.push(Kernel::Embed(table.kind)),
                Op::Qkv(_) => kernels.push(Kernel::Store(kv_type)),
                Op::Attend { layer, .. } => {
                    let shape = |queries| attention_shape(self, queries, program.heads(*layer).size);
                    kernels.extend(ATTENTION_SHAPES.map(|other| Kernel::Attend(kv_type, shape(other.queries))));
                }
                Op::DeltaNet(op) => kernels.extend([Kernel::DeltaPrepare, Kernel::DeltaScan(op.shape.key_size)]),
                Op::Convolution(_) => kernels.push(Kernel::Convolve),
                Op::Experts(mixture) => {
                    let matrices =
                        mixture.experts.iter().take(1).flat_map(|expert| [expert.gate, expert.up, expert.down]);
                    kernels.extend(matrices.flat_map(|matrix| products(matrix.kind)).chain(Kernel::OF_EXPERTS));
                }
                Op::Encoder(EncoderOp::Attend { heads, .. }) => {
                    kernels.extend(Kernel::OF_ENCODERS.into_iter().chain([Kernel::attend_both_ways(heads.size)]));
                }
                Op::Encoder(_)
                | Op::Linear { .. }
                | Op::LayerInputs { .. }
                | Op::GateLayerInput { .. }
                | Op::SharedExpert { .. }
                | Op::Route(_)
                | Op::Scale { .. }
                | Op::GateUp { .. }
                | Op::Project { .. }
                | Op::KeepOutputRows
                | Op::Logits { .. }
                | Op::CapLogits { .. }
                | Op::Sample => {}
            }
        }
        kernels
    }
}
