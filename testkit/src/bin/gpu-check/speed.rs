//! Workloads on random weights of real shapes, their kernels, and the variants of those kernels.

use std::error::Error;
use std::time::Instant;

use engine::backend::Backend;
use engine::model::{CacheLayout, KvType, Op, PAGE_TOKENS};
use engine::sample::{Choice, Sampling};
use testkit::checks::{Outcome, rig, tokens};
use testkit::random::RandomModel;
use testkit::{Feed, Rig};

use crate::card::Limits;
use crate::shapes::prefill;
use crate::streaming;
use crate::subjects::{Family, Mix, Sizes, Subject};
use crate::ways::{Way, gpu_of, open_tuned};

pub const SQUAD: usize = 6;
/// What a sequence holds when a short reply is timed.
const PROMPT_TOKENS: usize = 16;

pub fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

/// Gives the median seconds of a pass, which it runs again and again.
pub struct Timer<'a> {
    pub rig: Rig<'a>,
    pub timings: usize,
}

impl Timer<'_> {
    /// The first tokens of sequence 0.
    pub fn prefill(&mut self, rows: usize) -> Result<f64, Box<dyn Error>> {
        self.time(&[Feed::new(0, 0, &tokens(rows, 0)).with_outputs(1)])
    }

    /// One token for each of these many sequences, which all go on from sequence 0 at `position`.
    pub fn decode(&mut self, sequences: usize, position: usize, choice: Choice) -> Result<f64, Box<dyn Error>> {
        let mut feeds = Vec::new();
        for sequence in 1..=sequences {
            self.rig.share(0, sequence, position)?;
            feeds.push(Feed { choice, ..Feed::new(sequence, position, &[sequence as u32]) });
        }
        self.time(&feeds)
    }

    fn time(&mut self, feeds: &[Feed]) -> Result<f64, Box<dyn Error>> {
        self.rig.plan(feeds)?;
        for output in &mut self.rig.batch.outputs {
            output.wants_logprob = false;
        }
        self.repeat()
    }

    /// The last pass.
    fn repeat(&mut self) -> Result<f64, Box<dyn Error>> {
        let mut seconds = Vec::new();
        for _ in 0..self.timings {
            let began = Instant::now();
            self.rig.run_batch(None)?;
            seconds.push(began.elapsed().as_secs_f64());
        }
        if self.rig.backend.picks().iter().any(|pick| pick.token.is_none()) {
            return Err("the logits are not finite".into());
        }
        Ok(median(seconds))
    }

    /// Beginning the last pass again, all of which comes before its first kernel.
    fn encoding(&mut self) -> engine::Result<f64> {
        let time = |_| {
            let began = Instant::now();
            self.rig.run_batch(Some(0))?;
            let seconds = began.elapsed().as_secs_f64();
            self.rig.run_batch(None).map(|()| seconds)
        };
        Ok(median((0..self.timings).map(time).collect::<engine::Result<_>>()?))
    }
}

pub fn measure(subject: &Subject, mix: Mix, sizes: &Sizes) -> Outcome {
    println!("Random {} weights in the shape of {}", mix.name(), subject.title);
    let model = subject.model(mix, false);
    let mut gpu = open_tuned(&model.program)?;
    let limits = Limits::measure(&mut gpu, sizes)?;
    let timer = Timer { rig: rig(&mut gpu, &model, KvType::F16)?, timings: sizes.timings };
    let mut bench = Bench { timer, model: &model, limits: &limits };
    bench.workloads(subject, sizes)?;
    bench.variants(sizes)?;
    drop(bench);
    match subject.family {
        Family::Dense if gpu.has_host_tier() => streaming::measure(&mut gpu, &model, sizes, &limits),
        Family::Dense | Family::Experts { .. } | Family::Recurrent { .. } => Ok(()),
    }
}

/// All of a pass's launches of one kernel for one kind of op.
#[derive(Default)]
struct KernelTotal {
    name: String,
    launches: usize,
    seconds: f64,
    bytes: usize,
    multiplies: usize,
}

struct Bench<'a> {
    timer: Timer<'a>,
    model: &'a RandomModel,
    limits: &'a Limits,
}

impl Bench<'_> {
    fn workloads(&mut self, subject: &Subject, sizes: &Sizes) -> Outcome {
        let &Sizes { crowd, chunk, deep, shared, .. } = sizes;
        let seconds = self.timer.prefill(chunk)?;
        let kernels = self.kernels()?;
        let of_peak = self.limits.shares(0, kernels.iter().map(|kernel| kernel.multiplies).sum(), seconds).1;
        print_workload("prefill", chunk, seconds, format_args!("{of_peak:.0}% of int8 (goal for 7B: 45%)"));
        self.print_kernels()?;

        self.timer.prefill(PROMPT_TOKENS)?;
        let decode = self.timer.decode(1, PROMPT_TOKENS, Choice::Greedy)?;
        let share = self.share_of_bandwidth(PROMPT_TOKENS, decode);
        let goal = subject.decode_goal.map_or(String::new(), |goal| format!(" (goal: {goal}%)"));
        let idle = 1e6 * self.timer.encoding()?;
        let note = format!("{share:.0}% of bandwidth{goal}; the card idles {idle:.0} us for its encoding");
        print_workload("decode", 1, decode, note);
        self.print_kernels()?;

        for (name, top_k) in [("top-k 40 and top-p", 40), ("top-p alone", 0)] {
            let choice = Sampling::new(0.8, top_k, 0.95, 0.0).choice(1, 0);
            let seconds = self.timer.decode(1, PROMPT_TOKENS, choice)?;
            print_workload("sampled", 1, seconds, format_args!("{name}, {:.2}x a greedy pass", seconds / decode));
        }

        let seconds = self.timer.decode(SQUAD, PROMPT_TOKENS, Choice::Greedy)?;
        print_workload("squad", SQUAD, seconds, format_args!("{:.2}x a pass of one (goal: 1.15x)", seconds / decode));
        self.print_kernels()?;
        let batch = self.timer.decode(crowd, PROMPT_TOKENS, Choice::Greedy)?;
        print_workload("crowd", crowd, batch, format_args!("{crowd} sequences, {:.2}x a pass of one", batch / decode));
        self.print_kernels()?;

        prefill(&mut self.timer.rig, 0..deep, chunk)?;
        let seconds = self.timer.decode(crowd, shared, Choice::Greedy)?;
        let note = format!("{shared} shared tokens, {:.2}x the crowd's pass (goal: 1.25x)", seconds / batch);
        print_workload("town", crowd, seconds, note);
        self.print_kernels()?;
        let seconds = self.timer.decode(1, deep, Choice::Greedy)?;
        let share = self.share_of_bandwidth(deep, seconds);
        print_workload("deep", 1, seconds, format_args!("after {deep} tokens, {share:.0}% of bandwidth (goal: 80%)"));
        self.print_kernels()
    }

    fn variants(&mut self, sizes: &Sizes) -> Outcome {
        // A forced tile may suit a pass so ill that it takes seconds. Of five runs, most replay a graph.
        self.timer.timings = sizes.timings.min(5);
        let ways = Way::all(self.timer.rig.backend);
        let mut lines = vec![String::new(); ways.len()];
        for &rows in sizes.sweep {
            // Planned once, as each plan takes memory for a new recurrent state.
            self.timer.prefill(rows)?;
            for (way, line) in ways.iter().zip(&mut lines) {
                way.take(&mut self.timer.rig);
                *line += &format!("{:9.3}", 1e3 * self.timer.repeat()?);
            }
            self.timer.rig.backend.force_variant(None);
        }
        let heads: String = sizes.sweep.iter().map(|rows| format!("{rows:9}")).collect();
        println!("{heads}  rows: ms a pass, by variant");
        for (line, way) in lines.iter().zip(ways) {
            println!("{line}  {}", way.name);
        }
        Ok(())
    }

    /// The percentage that one row's pass reaches, by the weights, keys, values and state that it must move.
    fn share_of_bandwidth(&self, keys: usize, seconds: f64) -> f64 {
        let RandomModel { program, tensors } = self.model;
        let mut chosen_experts = 0;
        let mut read = Vec::new();
        for op in &program.ops {
            match op {
                Op::Embed { .. } => {}
                Op::Route(routing) => chosen_experts = routing.chosen,
                Op::Experts(op) => read.extend(op.experts[..chosen_experts].iter().flat_map(|e| e.tensors())),
                _ => read.extend(op.tensors()),
            }
        }
        let weight_bytes: usize = read.iter().map(|id| tensors[id.0 as usize].device_bytes()).sum();
        let cache = CacheLayout::new(program, KvType::F16);
        let kv_bytes = keys * cache.groups.len() * cache.page_bytes / PAGE_TOKENS;
        let state_bytes: usize = (0..cache.state_pages).map(|page| cache.state_bytes_in(page)).sum();
        self.limits.shares(weight_bytes + kv_bytes + 2 * state_bytes, 0, seconds).0
    }

    /// The last pass's kernels, summed over the layers.
    fn kernels(&mut self) -> engine::Result<Vec<KernelTotal>> {
        let mut totals: Vec<KernelTotal> = Vec::new();
        for time in gpu_of(&mut self.timer.rig).time_last_pass(self.limits.peak_rounds)? {
            let name = format!("{:17}{}", self.model.program.ops[time.op].name(), time.kernel);
            let index = totals.iter().position(|total| total.name == name).unwrap_or_else(|| {
                totals.push(KernelTotal { name, ..KernelTotal::default() });
                totals.len() - 1
            });
            let total = &mut totals[index];
            total.launches += 1;
            total.seconds += f64::from(time.seconds);
            total.bytes += time.bytes;
            total.multiplies += time.multiplies;
        }
        Ok(totals)
    }

    fn print_kernels(&mut self) -> Outcome {
        for KernelTotal { name, launches, seconds, bytes, multiplies } in self.kernels()? {
            let (memory, tensor) = self.limits.shares(bytes, multiplies, seconds);
            let each = 1e6 * seconds / launches as f64;
            println!("    {name:44}{launches:3} x{each:8.1} us{memory:5.0}% of bandwidth{tensor:5.0}% of int8");
        }
        Ok(())
    }
}

fn print_workload(name: &str, tokens: usize, seconds: f64, note: impl std::fmt::Display) {
    println!("{name:8}{:9.0} tokens/s{:9.3} ms a pass  {note}", tokens as f64 / seconds, seconds * 1e3);
}
