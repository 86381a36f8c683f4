//! What an engine makes of a step's budget and of a background duty, on the modelled card and by its virtual clock.
//!
//! The reference is always the card's own count of its busy time, for the same requests without a budget.

use std::time::Duration;

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::{Completion, Constraint, Engine, Hooks, Options, Request, Speculation, Stats};
use testkit::host::{Host, assert_same, request, tokens};
use testkit::stand_in::StandIn;
use testkit::tiny;

use crate::support::{busy_time, deepened, scale_card, share_in_graphs, small, vram};

const LAYERS: usize = 12;
const FRAME: Duration = Duration::from_nanos(1_000_000_000 / 60);
const BUDGET: Duration = Duration::from_millis(4);
/// Passes that every frame cuts, and passes of which a frame holds two.
const LONG_PASS: Duration = Duration::from_millis(10);
const SHORT_PASS: Duration = Duration::from_millis(2);
const WINDOWS_TICK_NANOSECONDS: u64 = 15_625_000;

struct Game {
    /// Dropped before the stand-in and the model.
    host: Host,
    stand_in: StandIn,
    _model: tempfile::TempDir,
}

/// What one reply took in a loop of frames.
struct Played {
    /// The tokens made, as a share of those that [`BUDGET`] of the card's time in each frame could make.
    share: f64,
    mean_frame: Duration,
    longest_frame: Duration,
    stats_before: Stats,
}

impl Game {
    fn new(model: &str, change: impl FnOnce(&mut Options)) -> Self {
        let stand_in = StandIn::take();
        // A tiny model's layers and experts then take about as long to copy as to run.
        stand_in.change(|settings| settings.upload_nanoseconds_a_kilobyte = 2000);
        let folder = deepened(model, LAYERS);
        let change = |options: &mut Options| {
            small(options);
            options.model = folder.path().into();
            options.context_tokens = Some(128);
            change(options);
        };
        let host = Host::with_hooks(model, change, Hooks { clock: stand_in.clock(), ..Hooks::default() }).unwrap();
        Self { host, stand_in, _model: folder }
    }

    /// Runs the request from an empty cache, with no budget or else on the background thread.
    fn run(&self, request: &Request) -> Completion {
        self.host.clear_cache().unwrap();
        if self.host.stats().background_duty_percent == 0 {
            return self.host.run(request);
        }
        self.host.submit(request.clone()).unwrap();
        assert!(self.host.wait(Duration::from_secs(600)), "the reply does not end");
        self.host.poll_completed().unwrap()
    }

    fn set_pass_time(&self, pass_time: Duration) {
        scale_card(&self.stand_in, pass_time, || {
            let before = self.host.stats().batches;
            self.run(&request(tokens(2, 1), 4));
            (self.host.stats().batches - before) as u32
        });
    }

    /// Steps once a frame, and keeps the host's thread away from the driver.
    fn play(&self, request: &Request) -> Played {
        let Self { host, stand_in, .. } = self;
        let before = busy_time(stand_in);
        let expected = self.run(request);
        let needed = busy_time(stand_in) - before;

        host.clear_cache().unwrap();
        host.submit_and_await(std::slice::from_ref(request));
        let stats_before = host.stats();
        let clock = stand_in.clock();
        let first_frame = clock.now();
        let mut frames = Vec::new();
        let got = loop {
            let busy = busy_time(stand_in);
            let calls = stand_in.counters().thread_calls;
            host.step(Some(BUDGET)).unwrap();
            assert_eq!(stand_in.counters().thread_calls, calls, "the host's thread called the driver");
            let next_frame = first_frame + FRAME * (frames.len() as u32 + 1);
            stand_in.pass_time(next_frame.saturating_duration_since(clock.now()));
            frames.push(busy_time(stand_in) - busy);
            if let Some(completion) = host.poll_completed() {
                break completion;
            }
            assert!(frames.len() < 2000, "the reply does not end");
        };
        assert_same(&[got], &[expected]);
        let count = frames.len() as u32;
        Played {
            share: needed.div_duration_f64(BUDGET * count),
            mean_frame: frames.iter().sum::<Duration>() / count,
            longest_frame: frames.into_iter().max().unwrap(),
            stats_before,
        }
    }

    /// `activity` counts what the case is about, which must go on in the frames.
    fn assert_budget_is_used(&self, name: &str, request: Request, activity: fn(&Stats) -> u64) {
        for (pass_time, tokens) in [(LONG_PASS, 16), (SHORT_PASS, 60)] {
            self.set_pass_time(pass_time);
            let Played { share, mean_frame, longest_frame, stats_before } =
                self.play(&Request { max_tokens: Some(tokens), ..request.clone() });
            let report =
                format!("{name}, {pass_time:?} a pass: {share:.3}, {mean_frame:?} a frame, {longest_frame:?} at most");
            println!("{report}");
            assert!(activity(&self.host.stats()) >= activity(&stats_before) + tokens as u64 / 2, "{report}");
            assert!(share >= 0.85, "{report}");
            assert!(mean_frame <= BUDGET * 21 / 20 && longest_frame <= BUDGET * 5 / 4, "{report}");
        }
    }
}

fn reply() -> Request {
    request(tokens(4, 2), 16)
}

#[test]
fn a_frames_budget_is_used_by_plain_decoding() {
    Game::new("llama", |_| ()).assert_budget_is_used("plain", reply(), |stats| stats.batches);
}

#[test]
fn a_frames_budget_is_used_under_a_constraint() {
    // A schema's reply would also wait for its check, which does not go by the virtual clock.
    let request = Request { constraint: Some(Constraint::Regex("[a-z]{200,}".into())), ..reply() };
    Game::new("llama", |_| ()).assert_budget_is_used("constraint", request, |stats| stats.batches);
}

#[test]
fn a_frames_budget_is_used_with_a_draft_model() {
    let draft = tempfile::tempdir().unwrap();
    tiny::write("llama", draft.path());
    let game = Game::new("llama", |options| {
        options.speculation = Speculation::Draft;
        options.draft_model = Some(draft.path().into());
        options.draft_tokens = Some(3);
    });
    game.assert_budget_is_used("draft", reply(), |stats| stats.draft_passes);
}

#[test]
fn a_frames_budget_is_used_with_experts_fetched_on_demand() {
    let game = Game::new("qwen3-moe", |_| ());
    game.host.set_budget(vram(game.host.stats().minimum_budget_bytes)).unwrap();
    game.assert_budget_is_used("experts", reply(), |stats| stats.layer_misses);
}

#[test]
fn a_frames_budget_is_used_with_layers_in_ram() {
    for (name, host_layers) in [("on the CPU", HostLayers::Cpu), ("streamed", HostLayers::Stream)] {
        let game = Game::new("llama", |options| options.host_layers = host_layers);
        game.host.evict_layers(0..4, Home::Host).unwrap();
        game.assert_budget_is_used(name, reply(), |stats| stats.layer_misses);
        assert_eq!(game.host.stats().cpu_products > 0, host_layers == HostLayers::Cpu);
    }
}

#[test]
fn a_renderer_that_inflates_the_events_never_makes_us_take_more_than_the_budget() {
    let game = Game::new("llama", |_| ());
    game.set_pass_time(LONG_PASS);
    // The driver gives the renderer every other millisecond.
    game.stand_in.change(|settings| {
        settings.frame_nanoseconds = 2_000_000;
        settings.render_nanoseconds = 1_000_000;
    });
    let Played { share, mean_frame, .. } = game.play(&reply());
    println!("beside a renderer: {share:.3}, {mean_frame:?} a frame");
    assert!(share > 0.4 && mean_frame <= BUDGET, "{share}, {mean_frame:?} a frame");
}

#[test]
fn steps_return_while_the_card_does_not_answer() {
    let Game { host, stand_in, .. } = &Game::new("llama", |_| ());
    stand_in.change(|settings| settings.block_bytes = 10 << 20);
    let expected = host.run_alone(&[reply()]);
    host.clear_cache().unwrap();
    host.submit_and_await(&[reply()]);
    stand_in.change(|settings| settings.is_frozen = 1);
    while stand_in.counters().frozen_threads == 0 {
        assert_eq!(Engine::step(host, Some(BUDGET)), Ok(1));
        std::thread::yield_now();
    }
    assert_eq!(Engine::step(host, Some(BUDGET)), Ok(1));
    stand_in.change(|settings| settings.is_frozen = 0);
    assert_same(&host.finish(), &expected);
}

#[test]
fn a_duty_is_the_cards_share_of_the_time_whatever_the_timers_tick() {
    let game = Game::new("llama", |options| options.background_duty_percent = Some(10));
    let Game { stand_in, .. } = &game;
    for (pass_time, tokens) in [(LONG_PASS, 20), (SHORT_PASS, 60)] {
        game.set_pass_time(pass_time);
        for tick in [1, WINDOWS_TICK_NANOSECONDS] {
            stand_in.change(|settings| settings.tick_nanoseconds = tick);
            let start = stand_in.clock().now();
            let busy = busy_time(stand_in);
            let before = stand_in.counters();
            game.run(&Request { max_tokens: Some(tokens), ..reply() });
            let duty = (busy_time(stand_in) - busy).div_duration_f64(stand_in.clock().now() - start);
            let in_graphs = share_in_graphs(before, stand_in.counters());
            let report = format!("{pass_time:?} a pass, a tick of {tick} ns: {duty:.3} busy, {in_graphs:.2} in graphs");
            println!("{report}");
            assert!((0.08..=0.12).contains(&duty) && in_graphs > 0.6, "{report}");
        }
    }
}

#[test]
fn a_full_duty_keeps_the_card_busy_with_graphs_and_does_not_spin() {
    let game = Game::new("llama", |options| options.background_duty_percent = Some(100));
    let Game { stand_in, .. } = &game;
    stand_in.change(|settings| settings.tick_nanoseconds = WINDOWS_TICK_NANOSECONDS);
    game.set_pass_time(LONG_PASS);
    game.run(&reply());
    let start = stand_in.clock().now();
    let busy = busy_time(stand_in);
    let before = stand_in.counters();
    game.run(&reply());
    let elapsed = stand_in.clock().now() - start;
    let after = stand_in.counters();
    let duty = (busy_time(stand_in) - busy).div_duration_f64(elapsed);
    let in_graphs = share_in_graphs(before, after);
    println!("a full duty: {duty:.3} busy, {in_graphs:.2} in graphs");
    assert!(duty > 0.95 && in_graphs > 0.8, "{duty} busy, {in_graphs} in graphs");
    assert!(Duration::from_nanos(after.spun_nanoseconds - before.spun_nanoseconds) < elapsed / 100);
}

#[test]
fn a_paused_engine_leaves_the_card_alone_and_its_deadlines_wait() {
    let game = Game::new("llama", |_| ());
    let Game { host, stand_in, .. } = &game;
    game.set_pass_time(LONG_PASS);
    let expected = game.run(&reply());
    for duty in [None, Some(100)] {
        host.clear_cache().unwrap();
        host.submit(Request { deadline_us: Some(60_000_000), ..reply() }).unwrap();
        host.step(Some(BUDGET)).unwrap();
        host.pause().unwrap();
        let busy = busy_time(stand_in);
        host.set_background_duty(duty).unwrap();
        for _ in 0..3 {
            stand_in.pass_time(Duration::from_secs(100));
            assert_eq!(host.step(Some(BUDGET)).is_ok(), duty.is_none());
            assert!(!host.wait(Duration::from_millis(5)));
        }
        assert_eq!(busy_time(stand_in), busy);
        host.resume().unwrap();
        assert!(duty.is_none() || host.wait(Duration::from_secs(600)));
        host.set_background_duty(None).unwrap();
        assert_same(&host.finish(), std::slice::from_ref(&expected));
    }
}

#[test]
fn a_new_duty_holds_at_once_and_steps_get_the_card_back() {
    let game = Game::new("llama", |_| ());
    let Game { host, stand_in, .. } = &game;
    game.set_pass_time(LONG_PASS);
    for percent in [100, 10, 50] {
        host.set_background_duty(Some(percent)).unwrap();
        let start = stand_in.clock().now();
        let busy = busy_time(stand_in);
        game.run(&Request { max_tokens: Some(20), ..reply() });
        let duty = (busy_time(stand_in) - busy).div_duration_f64(stand_in.clock().now() - start);
        assert!((0.8..=1.2).contains(&(duty * 100.0 / f64::from(percent))), "{duty} busy at {percent}%");
    }
    host.set_background_duty(None).unwrap();
    let share = game.play(&reply()).share;
    assert!(share > 0.8, "{share} of the budget is used");
}
