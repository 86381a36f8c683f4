//! What passes ask of the driver and of the host.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use engine::backend::cuda::Cuda;
use engine::backend::{Address, Backend, Batch, Input, Output, Pass, Progress};
use engine::model::{CacheKind, CacheLayout, KvType};
use engine::sample::Choice;
use engine::weights::WeightType;
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::StandIn;
use testkit::{Feed, Rig};
use testkit::{Uploaded, upload};

thread_local! {
    static HOST_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HOST_ALLOCATIONS.set(HOST_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LAYERS: u64 = 4;

fn model() -> RandomModel {
    let layers = vec![Some(CacheKind::Full); LAYERS as usize];
    RandomModel::new(&Shape { layers, ..Shape::small(WeightType::Q4_0) }, 1)
}

#[test]
fn steady_decode_allocates_nothing_and_waits_once() {
    let (stand_in, model) = (StandIn::take(), model());
    for (sequences, launches_a_layer) in [(1, 7), (6, 9)] {
        let mut cuda = Cuda::new().unwrap();
        let mut rig = Rig::new(&mut cuda, &model.program, &model.tensors, KvType::F16).unwrap();
        for position in 0..4 {
            let feeds: Vec<Feed> = (0..sequences).map(|sequence| Feed::new(sequence, position, &[7])).collect();
            rig.plan(&feeds).unwrap();
            let (before, host_before) = (stand_in.counters(), HOST_ALLOCATIONS.get());
            rig.run_batch(None).unwrap();
            let after = stand_in.counters();
            if position > 0 {
                assert_eq!((after.allocations, HOST_ALLOCATIONS.get()), (before.allocations, host_before));
                assert_eq!(after.waits - before.waits, 1);
                assert_eq!(after.launches - before.launches, LAYERS * launches_a_layer + 4);
                assert_eq!(after.bytes_to_host - before.bytes_to_host, 12 * sequences as u64);
                assert_eq!(after.context_depth, 0);
            }
        }
    }
}

/// One token through [`model`], without a [`Rig`], so that deadlines and tensor addresses can be chosen.
struct OneToken {
    model: RandomModel,
    cache: CacheLayout,
    weights: Uploaded,
    batch: Batch,
}

impl OneToken {
    fn new(cuda: &mut Cuda) -> Self {
        let (model, mut batch) = (model(), Batch::default());
        let cache = CacheLayout::new(&model.program, KvType::F16);
        let weights = upload(cuda, &model.tensors).unwrap();
        batch.push_span(0, [Input::Token(7)]);
        batch.push_table(0, [Address::start_of(cuda.allocate(cache.page_bytes).unwrap())]);
        batch.outputs.push(Output { row: 0, choice: Choice::Greedy, wants_logprob: true });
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

    fn run(&self, cuda: &mut Cuda) -> Vec<engine::backend::Pick> {
        cuda.begin(self.pass()).unwrap();
        assert_eq!(cuda.advance(self.pass(), None), Ok(Progress::Finished));
        cuda.picks().to_vec()
    }
}

#[test]
fn a_deadline_bounds_the_queue_and_never_waits() {
    // The stand-in's clock is made up. Launches of a minute keep the real clock out of the result.
    const LAUNCH: Duration = Duration::from_secs(60);
    let stand_in = StandIn::take();
    stand_in.change(|settings| settings.launch_nanoseconds = LAUNCH.as_nanos() as u64);
    let mut cuda = Cuda::new().unwrap();
    let token = OneToken::new(&mut cuda);
    let expected = token.run(&mut cuda);
    let mut longest_queue = |budget_launches: u32| {
        let (waits, mut longest) = (stand_in.counters().waits, 0);
        cuda.begin(token.pass()).unwrap();
        while cuda.advance(token.pass(), Some(Instant::now() + LAUNCH * budget_launches)) == Ok(Progress::Paused) {
            longest = stand_in.counters().queued_launches.max(longest);
        }
        assert_eq!((cuda.picks(), stand_in.counters().waits), (&expected[..], waits));
        longest
    };
    assert_eq!(longest_queue(0), 2, "one op at a time, which also teaches the pace");
    for budget in [8, 16] {
        let longest = longest_queue(budget) as u32;
        assert!((budget * 3 / 4..=budget * 5 / 4).contains(&longest), "{longest} launches for a budget of {budget}");
    }
}

#[test]
fn weights_may_move_between_passes_and_calls_may_change_thread() {
    let _stand_in = StandIn::take();
    let mut cuda = Cuda::new().unwrap();
    let mut token = OneToken::new(&mut cuda);
    let expected = token.run(&mut cuda);
    let (old, new) = (token.weights.buffer, cuda.allocate(token.weights.bytes).unwrap());
    cuda.copy(Address::start_of(old), Address::start_of(new), token.weights.bytes).unwrap();
    cuda.free(old);
    token.weights.addresses.iter_mut().for_each(|address| address.buffer = new);
    assert_eq!(std::thread::spawn(move || token.run(&mut cuda)).join().unwrap(), expected);
}

#[test]
fn dropping_in_the_middle_of_a_pass_frees_everything() {
    let stand_in = StandIn::take();
    // A second user of the context stands for a host that uses CUDA itself.
    let _host = Cuda::new().unwrap();
    let before = stand_in.counters();
    let mut cuda = Cuda::new().unwrap();
    let token = OneToken::new(&mut cuda);
    cuda.begin(token.pass()).unwrap();
    assert_eq!(cuda.advance(token.pass(), Some(Instant::now())), Ok(Progress::Paused));
    let held = token.weights.bytes + token.cache.page_bytes + cuda.scratch_bytes();
    assert_eq!(stand_in.counters().vram_used_bytes, held as u64);
    drop(cuda);
    let after = stand_in.counters();
    assert_eq!((after.live_objects, after.vram_used_bytes, after.context_references), (before.live_objects, 0, 1));
}
