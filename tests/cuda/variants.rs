//! Each way in which the kernels can share out work gives the same bits, also on a card of real size.

use engine::backend::cuda::{self, Loads, Variants};
use engine::backend::gpu::{Gpu, Tile};
use engine::backend::{Address, AttentionPlan, Backend, Batch, BufferId, Input, TileLimits};
use engine::model::{CacheKind, Heads, KvType, PAGE_TOKENS};
use engine::pool::SharedPool;
use engine::weights::WeightType::{self, F16, F32, Q4_0, Q4K, Q5_1, Q6K, Q8_0};
use testkit::checks::{self, Pair};
use testkit::host::tokens;
use testkit::random::{Block, MixtureKind, RandomModel, Shape};
use testkit::stand_in::{Settings, StandIn};
use testkit::{Feed, Reference, Rig, Row, gpu_checks};

/// As an H100 has.
const MULTIPROCESSORS: u64 = 132;

fn card(stand_in: &StandIn, multiprocessors: u64) -> Gpu {
    stand_in.change(|settings| settings.multiprocessors = multiprocessors);
    cuda::open_first().unwrap()
}

/// The bits of each row's logits, in one pass.
fn logits(backend: &mut dyn Backend, model: &RandomModel, rows: usize) -> Vec<Vec<u32>> {
    let mut rig = Rig::new(backend, &model.program, &model.tensors, KvType::F16).unwrap();
    let tokens: Vec<u32> = (0..rows as u32).map(|row| (7 * row + 3) % model.program.vocabulary as u32).collect();
    rig.run_sequence(0, &tokens, rows).unwrap().iter().map(bits).collect()
}

fn bits(row: &Row) -> Vec<u32> {
    assert!(row.logits.iter().all(|logit| logit.is_finite()));
    row.logits.iter().map(|logit| logit.to_bits()).collect()
}

/// One has a gate and an up projection of two rounds, and one a down projection of three with a short last round.
fn long_rows(kinds: &[WeightType], extras: bool) -> [RandomModel; 2] {
    [(2304, 256), (256, 4352)].map(|(width, hidden)| {
        let layers = vec![None];
        let kinds = kinds.to_vec();
        RandomModel::new(&Shape { width, hidden, vocabulary: 40, layers, kinds, extras, ..Shape::small(F32) }, 5)
    })
}

#[test]
fn every_variant_of_the_narrow_tile_matches_the_reference() {
    let stand_in = StandIn::take();
    // With this many, 8 or 9 strips are sliced by rounds and the head's 2 by groups.
    let cuda = &mut card(&stand_in, 16);
    let mixes = [&[Q4K][..], &[Q6K], &[Q8_0], &[Q4_0], &[Q4_0, Q4K, Q6K, Q5_1]];
    for (index, model) in mixes.iter().enumerate().flat_map(|(mix, kinds)| long_rows(kinds, mix % 2 == 1)).enumerate() {
        let expected = logits(&mut Reference::default(), &model, 8);
        let ways = [(Loads::Staged, false, 1), (Loads::Staged, true, 8), (Loads::LatePrefetch, true, 3)];
        for (loads, slices_columns, rows) in ways {
            let variants = Variants { loads, slices_columns, starts_early: false };
            cuda.force_tuning(Some(variants.tuning()));
            stand_in.take_kernels_run();
            assert!(logits(cuda, &model, rows) == expected[..rows], "model {index}, {variants:?}");
            assert_eq!(stand_in.take_kernels_run().contains("product_staged"), loads == Loads::Staged);
        }
    }
}

#[test]
fn sliced_columns_change_no_bit_of_a_float_product() {
    let stand_in = StandIn::take();
    for model in long_rows(&[F32, F16], false) {
        let expected = logits(&mut card(&stand_in, 1), &model, 3);
        for multiprocessors in [16, MULTIPROCESSORS] {
            let cuda = &mut card(&stand_in, multiprocessors);
            cuda.force_tuning(Some(Variants { slices_columns: true, ..Variants::default() }.tuning()));
            assert!(logits(cuda, &model, 3) == expected, "{multiprocessors} multiprocessors");
        }
    }
}

#[test]
fn products_that_start_early_wait_before_they_touch_memory() {
    let stand_in = StandIn::take();
    let attention = Block::Attention { kind: CacheKind::Full, is_gated: false };
    let blocks = [attention, Block::KeepOutputRows, Block::Experts { count: 4, chosen: 2, renormalizes: true }];
    let shape = Shape { width: 256, hidden: 256, layers: Vec::new(), ..Shape::small(Q4_0) };
    let model = RandomModel::of_blocks(&shape, &blocks, 9);
    let expected = logits(&mut card(&stand_in, 4), &model, 2);
    // The stand-in ends the process if a kernel starts early on the older card.
    for (compute_capability, loads) in [(90, Loads::Staged), (120, Loads::EarlyPrefetch), (89, Loads::EarlyPrefetch)] {
        stand_in.change(|settings| settings.compute_capability = compute_capability);
        let cuda = &mut card(&stand_in, 4);
        let graph_launches = stand_in.counters().graph_launches;
        cuda.force_tuning(Some(Variants { loads, slices_columns: true, starts_early: true }.tuning()));
        for _ in 0..3 {
            assert!(logits(cuda, &model, 2) == expected, "{compute_capability}");
        }
        assert_eq!(stand_in.counters().graph_launches - graph_launches, 2);
    }
}

/// What the trial chooses on a card of one multiprocessor where `change` has been made, and the kernels that it ran.
fn trial(stand_in: &StandIn, hidden: usize, spare_bytes: usize, change: fn(&mut Settings)) -> (Variants, u64) {
    let shape = Shape { width: 256, hidden, vocabulary: 32, layers: vec![None; 2], ..Shape::small(Q8_0) };
    let program = RandomModel::new(&shape, 10).program;
    stand_in.change(|settings| {
        settings.compute_capability = 90;
        settings.takes_early_starts = 1;
        settings.staged_percent = 100;
        settings.block_bytes = 1000;
        settings.memory_nanoseconds_a_megabyte = 100_000;
        change(settings);
    });
    let cuda = &mut card(stand_in, 1);
    let before = stand_in.counters();
    cuda.tune(&program, &SharedPool::new(1).unwrap(), spare_bytes).unwrap();
    let after = stand_in.counters();
    assert_eq!(after.vram_used_bytes, before.vram_used_bytes);
    assert!(after.vram_peak_bytes <= spare_bytes as u64);
    (Variants::from(cuda.tuning()), after.launches - before.launches)
}

#[test]
fn the_trial_chooses_what_is_faster_and_never_what_fails_or_gives_other_bits() {
    let stand_in = StandIn::take();
    let chosen = |change| trial(&stand_in, 1536, 5 << 20, change).0;
    let early = Variants { starts_early: true, ..Variants::default() };
    assert_eq!(chosen(|_| ()), early);
    assert_eq!(chosen(|settings| settings.staged_percent = 50), Variants { loads: Loads::Staged, ..early });
    assert_eq!(chosen(|settings| settings.takes_early_starts = 0), Variants::default());
    stand_in.plant_fault("product_staged", 1 << 10);
    assert_eq!(chosen(|settings| settings.staged_percent = 50), early);
}

#[test]
fn a_small_model_or_budget_gets_no_trial() {
    let stand_in = StandIn::take();
    assert_eq!(trial(&stand_in, 1024, 1 << 30, |_| ()), (Variants::default(), 0));
    assert_eq!(trial(&stand_in, 1536, 2 << 20, |_| ()), (Variants::default(), 0));
}

#[test]
fn experts_match_the_reference_in_every_tile() {
    let stand_in = StandIn::take();
    let shape = Shape { width: 64, hidden: 160, layers: Vec::new(), kinds: vec![Q8_0, Q4_0], ..Shape::small(F32) };
    let clamped = Block::Mixture { count: 2, chosen: 1, kind: MixtureKind::Clamped };
    let blocks = [Block::KeepOutputRows, Block::Experts { count: 3, chosen: 2, renormalizes: true }, clamped];
    let model = RandomModel::of_blocks(&shape, &blocks, 6);
    let cuda = &mut card(&stand_in, 4);
    let expected = logits(&mut Reference::default(), &model, 105);
    for tile in Tile::ALL {
        cuda.force_tile(Some(tile));
        assert!(logits(cuda, &model, 105) == expected, "{tile:?}");
        assert!(logits(cuda, &model, 1) == expected[..1], "{tile:?}");
    }
}

#[test]
fn blocks_that_share_a_row_pick_what_a_sort_does() {
    let stand_in = StandIn::take();
    // The sixty rows of the first check get three blocks each.
    let subject = &mut card(&stand_in, 180);
    let trusted = &mut Reference::default();
    for check in [checks::sampling, gpu_checks::large_vocabulary] {
        check(&mut Pair { subject, trusted, same_floats: false }).unwrap();
    }
}

#[test]
fn a_long_turn_cut_into_segments_and_waves_changes_no_bit() {
    let stand_in = StandIn::take();
    let context = 2310;
    let turn = 250;
    // The first folds in the attention kernel, and the second in a kernel of its own.
    for size in [32, 18] {
        let heads = Heads { query: 1, kv: 1, size };
        let layers = vec![Some(CacheKind::Full)];
        let model = RandomModel::new(&Shape { width: 32, hidden: 32, heads, layers, ..Shape::small(F16) }, 7);
        let tokens = tokens(context + turn, 8);
        let run = |multiprocessors| {
            let cuda = &mut card(&stand_in, multiprocessors);
            let mut rig = Rig::new(cuda, &model.program, &model.tensors, KvType::F16).unwrap();
            rig.run(&[Feed::new(0, 0, &tokens[..context]).with_outputs(0)]).unwrap();
            let before = stand_in.counters().launches;
            let rows = rig.run(&[Feed::new(0, context, &tokens[context..]).with_outputs(40)]).unwrap();
            (rows.iter().map(bits).collect::<Vec<_>>(), stand_in.counters().launches - before)
        };
        let (whole, launches) = run(1);
        let (cut, launches_in_waves) = run(64);
        assert!(cut == whole, "heads of {size}");
        assert!(launches_in_waves > launches, "there was one wave");
    }
}

#[test]
fn a_short_turn_at_a_long_context_fills_the_card() {
    let context = 32_768;
    let limits = TileLimits { rows: 8, short_span_rows: 8, pairs: usize::MAX };
    let tasks_to_fill = MULTIPROCESSORS.div_ceil(8) as usize;
    for (rows, is_cut) in [(9, true), (16, true), (100, true), (512, false)] {
        let mut batch = Batch::default();
        let mut plan = AttentionPlan::default();
        batch.push_span(context - rows, vec![Input::Token(0); rows]);
        batch.push_table(0, (0..context / PAGE_TOKENS).map(|page| Address::start_of(BufferId(0)).plus(page)));
        plan.build_in_waves(&batch, 0, CacheKind::Full, limits, tasks_to_fill);
        assert_eq!(plan.partials(), if is_cut { rows * 128 } else { rows });
        assert_eq!(plan.waves.iter().map(|wave| wave.rows.len()).sum::<usize>(), rows);
        for wave in &plan.waves {
            assert!(wave.tasks.len() >= tasks_to_fill && wave.partials.len() <= rows + 2048, "{rows} rows: {wave:?}");
        }
    }
}
