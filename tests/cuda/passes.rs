//! What passes ask of the driver and of the host.

use std::time::Duration;

use engine::backend::cuda;
use engine::backend::gpu::{Gpu, Settings};
use engine::backend::{Address, Backend, Batch, Input, Limit, Output, Pass, Progress};
use engine::model::{CacheKind, CacheLayout, KvType};
use engine::sample::Choice;
use engine::weights::WeightType;
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::StandIn;
use testkit::{Uploaded, upload};

use crate::support::{busy_time, scale_card, share_in_graphs};

const MILLISECOND: Duration = Duration::from_millis(1);

fn card_time(time: Duration) -> Limit {
    Limit { deadline: None, device_time: Some(time) }
}

/// One token through a model, without a rig, so that limits and tensor addresses can be chosen.
struct OneToken {
    model: RandomModel,
    cache: CacheLayout,
    weights: Uploaded,
    batch: Batch,
}

impl OneToken {
    fn new(cuda: &mut Gpu, layers: usize) -> Self {
        let layers = vec![Some(CacheKind::Full); layers];
        let model = RandomModel::new(&Shape { layers, ..Shape::small(WeightType::Q4_0) }, 1);
        let mut batch = Batch::default();
        let cache = CacheLayout::new(&model.program, KvType::F16);
        let weights = upload(cuda, &model.tensors).unwrap();
        batch.push_span(0, [Input::Token(7)]);
        batch.push_table(0, [Address::start_of(cuda.allocate(cache.page_bytes).unwrap())]);
        batch.outputs.push(Output::new(0, Choice::Greedy, true));
        Self { model, cache, weights, batch }
    }

    fn pass(&self) -> Pass<'_> {
        Pass {
            program: &self.model.program,
            cache: &self.cache,
            tensors: &self.weights.addresses,
            batch: &self.batch,
            streams: &[],
            ready_ops: usize::MAX,
        }
    }

    fn run(&self, cuda: &mut Gpu) -> Vec<engine::backend::Pick> {
        cuda.begin(self.pass()).unwrap();
        assert_eq!(cuda.advance(self.pass(), Limit::NONE), Ok(Progress::Finished));
        cuda.picks().to_vec()
    }
}

/// A back end on the virtual clock, and a pass of 24 layers that takes the card about 10 ms. Its pace is known.
fn ten_milliseconds(stand_in: &StandIn) -> (Gpu, OneToken) {
    let mut cuda = cuda::open(Settings { clock: stand_in.clock(), ..Settings::with_threads(1).unwrap() }).unwrap();
    let token = OneToken::new(&mut cuda, 24);
    scale_card(stand_in, 10 * MILLISECOND, || {
        token.run(&mut cuda);
        1
    });
    for _ in 0..12 {
        token.run(&mut cuda);
    }
    (cuda, token)
}

#[test]
fn a_limit_is_used_and_kept_to_mostly_by_graphs_and_leaves_nothing_running() {
    let stand_in = StandIn::take();
    let (mut cuda, token) = ten_milliseconds(&stand_in);
    let expected = token.run(&mut cuda);
    for limit in [4 * MILLISECOND, 2 * MILLISECOND] {
        let mut run_in_slices = || {
            cuda.begin(token.pass()).unwrap();
            loop {
                let before = busy_time(&stand_in);
                let progress = cuda.advance(token.pass(), card_time(limit)).unwrap();
                let used = busy_time(&stand_in) - before;
                assert!(used < limit + MILLISECOND * 3 / 4, "{used:?} of {limit:?}");
                assert_eq!(stand_in.counters().queued_launches, 0);
                if progress == Progress::Finished {
                    return assert_eq!(cuda.picks(), expected);
                }
                assert!(used > limit * 9 / 10, "{used:?} of {limit:?}");
            }
        };
        run_in_slices();
        let before = stand_in.counters();
        for _ in 0..3 {
            run_in_slices();
        }
        let share = share_in_graphs(before, stand_in.counters());
        assert!(share > 0.75, "{share} of the kernels ran in graphs under {limit:?}");
    }
}

#[test]
fn a_first_pass_keeps_to_its_limit_on_a_card_far_slower_than_expected() {
    let stand_in = StandIn::take();
    // This leaves the card slow.
    drop(ten_milliseconds(&stand_in));
    let mut cuda = cuda::open_first().unwrap();
    let token = OneToken::new(&mut cuda, 24);
    cuda.begin(token.pass()).unwrap();
    let before = busy_time(&stand_in);
    assert_eq!(cuda.advance(token.pass(), card_time(2 * MILLISECOND)), Ok(Progress::Paused));
    assert!(busy_time(&stand_in) - before < 3 * MILLISECOND);
}

#[test]
fn the_smallest_limit_runs_one_kernel() {
    let stand_in = StandIn::take();
    let mut cuda = cuda::open_first().unwrap();
    let token = OneToken::new(&mut cuda, 2);
    token.run(&mut cuda);
    for limit in [card_time(Duration::ZERO), Limit { deadline: Some(std::time::Instant::now()), device_time: None }] {
        cuda.begin(token.pass()).unwrap();
        let before = stand_in.counters();
        assert_eq!(cuda.advance(token.pass(), limit), Ok(Progress::Paused));
        let after = stand_in.counters();
        assert_eq!((after.launches, after.queued_launches), (before.launches + 1, 0));
        assert!(after.spun_nanoseconds > before.spun_nanoseconds, "so short a wait is polled for");
    }
}

#[test]
fn usage_is_the_cards_own_count_and_long_waits_do_not_spin() {
    let stand_in = StandIn::take();
    let (mut cuda, token) = ten_milliseconds(&stand_in);
    let usage = cuda.usage();
    let before = stand_in.counters();
    token.run(&mut cuda);
    token.run(&mut cuda);
    cuda.read_logits(0, &mut [0.0]).unwrap();
    let after = stand_in.counters();
    let busy = Duration::from_nanos(after.busy_nanoseconds - before.busy_nanoseconds);
    for counted in [cuda.usage().device_busy - usage.device_busy, cuda.usage().waited - usage.waited] {
        assert!(counted.abs_diff(busy) < busy / 50, "{counted:?} for {busy:?}");
    }
    assert_eq!(after.spun_nanoseconds, before.spun_nanoseconds);
}

#[test]
fn copies_outside_a_pass_are_charged_at_once_at_the_rate_that_the_card_has_shown() {
    const BYTES: usize = 4 << 20;
    let stand_in = StandIn::take();
    stand_in.change(|settings| settings.upload_nanoseconds_a_kilobyte = 40);
    let mut cuda = cuda::open_first().unwrap();
    let token = OneToken::new(&mut cuda, 1);
    token.run(&mut cuda);
    let [host, device] = [cuda.allocate_host(BYTES), cuda.allocate(2 * BYTES)].map(|id| Address::start_of(id.unwrap()));
    for (from, to) in [(host, device), (device, device.plus(BYTES))] {
        cuda.copy(from, to, BYTES).unwrap();
        token.run(&mut cuda);
        let charged_before = cuda.usage().device_busy;
        let busy_before = busy_time(&stand_in);
        for _ in 0..10 {
            cuda.copy(from, to, BYTES).unwrap();
        }
        let charged = cuda.usage().device_busy - charged_before;
        stand_in.pass_time(100 * MILLISECOND);
        let busy = busy_time(&stand_in) - busy_before;
        assert!(charged.abs_diff(busy) < busy / 8, "{charged:?} for {busy:?}");
    }
}

#[test]
fn a_hitch_of_the_renderer_costs_little_but_a_slower_card_is_believed() {
    let stand_in = StandIn::take();
    let (mut cuda, token) = ten_milliseconds(&stand_in);
    let mut step = || {
        let charged = cuda.usage().device_busy;
        let busy = busy_time(&stand_in);
        cuda.begin(token.pass()).unwrap();
        cuda.advance(token.pass(), card_time(4 * MILLISECOND)).unwrap();
        (cuda.usage().device_busy - charged, busy_time(&stand_in) - busy)
    };
    stand_in.change(|settings| {
        settings.tick_nanoseconds = 1_000_000_000;
        settings.frame_nanoseconds = 1_000_000_000;
        settings.render_nanoseconds = 200_000_000;
    });
    // This ends at the start of a frame, so the step waits 200 ms for the card.
    stand_in.clock().begin_sleep(MILLISECOND);
    let (charged, _) = step();
    assert!(charged < 11 * MILLISECOND, "{charged:?}");
    let (_, busy) = step();
    assert!(busy > 3 * MILLISECOND, "the next step gets {busy:?}");

    stand_in.change(|settings| settings.block_bytes *= 4);
    step();
    for _ in 0..3 {
        let (charged, busy) = step();
        assert!(charged >= busy, "{charged:?} for {busy:?}");
    }
}

#[test]
fn released_scratch_is_freed_and_a_later_pass_takes_it_again() {
    let stand_in = StandIn::take();
    let mut cuda = cuda::open_first().unwrap();
    let token = OneToken::new(&mut cuda, 2);
    let expected = token.run(&mut cuda);
    assert_eq!(token.run(&mut cuda), expected);
    cuda.release_scratch();
    let kept = token.weights.bytes + token.cache.page_bytes;
    assert_eq!((cuda.scratch_bytes(), stand_in.counters().vram_used_bytes), (0, kept as u64));
    assert!(cuda.read_logits(0, &mut [0.0]).is_err());
    for _ in 0..3 {
        assert_eq!(token.run(&mut cuda), expected);
    }
}

#[test]
fn weights_may_move_between_passes_and_calls_may_change_thread() {
    let _stand_in = StandIn::take();
    let mut cuda = cuda::open_first().unwrap();
    let mut token = OneToken::new(&mut cuda, 4);
    let expected = token.run(&mut cuda);
    let old = token.weights.buffer;
    let new = cuda.allocate(token.weights.bytes).unwrap();
    cuda.copy(Address::start_of(old), Address::start_of(new), token.weights.bytes).unwrap();
    cuda.free(old);
    for address in token.weights.addresses.iter_mut() {
        address.buffer = new;
    }
    assert_eq!(std::thread::spawn(move || token.run(&mut cuda)).join().unwrap(), expected);
}

#[test]
fn dropping_in_the_middle_of_a_pass_frees_everything() {
    let stand_in = StandIn::take();
    // A second user of the context stands for a host that uses CUDA itself.
    let _host = cuda::open_first().unwrap();
    let before = stand_in.counters();
    let mut cuda = cuda::open_first().unwrap();
    let token = OneToken::new(&mut cuda, 4);
    cuda.begin(token.pass()).unwrap();
    assert_eq!(cuda.advance(token.pass(), card_time(Duration::ZERO)), Ok(Progress::Paused));
    let held = token.weights.bytes + token.cache.page_bytes + cuda.scratch_bytes();
    assert_eq!(stand_in.counters().vram_used_bytes, held as u64);
    drop(cuda);
    let after = stand_in.counters();
    assert_eq!((after.live_objects, after.vram_used_bytes, after.context_references), (before.live_objects, 0, 1));
}
