//! Opens a device for a model and any draft model, shares the budget between them, and loads them.

use std::sync::Arc;

use super::devices::Candidate;
use super::hooks::Hooks;
use super::mailbox::check_budget;
use super::options::{Device, LoadProgress, LogLevel, Options, threads_on};
use super::plan::Plan;
use super::speculation::Drafter;
use crate::backend::cpu::{Cpu, InstructionSet};
use crate::backend::self_test::{self, Workload};
use crate::backend::{Backend, Tuning, cuda, gpu, vulkan};
use crate::error::{ensure, error, within};
use crate::kv::PerTier;
use crate::model::{Model, Op};
use crate::pool::{Pool, SharedPool};
use crate::runner::{Capacity, Runner, Sizes};
use crate::system::{available_ram_bytes, default_threads};
use crate::{Error, Result};

/// More replies than this leave a pass no time to gain by drafts.
const MOST_DRAFTED_REPLIES: usize = 16;
/// A GPU that gains less than this over the CPU is better left to the renderer.
const LEAST_SPEED_RATIO: f64 = 1.1;
const DRAFT_CHUNK_ROWS: usize = 128;
const MOST_DRAFT_KV_TOKENS: usize = 16_384;
const MOST_DRAFT_KV_BYTES: usize = 256 << 20;

pub fn of_draft(error: Error) -> Error {
    error.within("the draft model")
}

/// Where back ends come from.
struct BackendFactory<'a> {
    options: &'a Options,
    hooks: &'a Hooks,
    candidate: Candidate,
    pool: SharedPool,
}

impl BackendFactory<'_> {
    fn open_backend(&self, device: Device) -> Result<Box<dyn Backend>> {
        let instruction_set = instruction_set(self.options.instruction_set.as_deref())?;
        let settings = gpu::Settings {
            index: self.candidate.index,
            cuda_context: self.options.cuda_context,
            host_layers: self.options.host_layers,
            instruction_set,
            pool: self.pool.clone(),
            clock: self.hooks.clock.clone(),
        };
        Ok(match device {
            Device::Cuda => Box::new(cuda::open(settings)?),
            Device::Vulkan => Box::new(vulkan::open(settings)?),
            Device::Cpu | Device::Auto => Box::new(Cpu::with_pool(instruction_set, self.pool.clone())),
        })
    }

    fn runner(&self, model: &Model<()>, capacity: Capacity) -> Result<Runner> {
        let mut backend = self.open_backend(self.candidate.device)?;
        if let Some(wrap) = &self.hooks.wrap_backend {
            backend = wrap(backend);
        }
        let program = Arc::new(model.program.clone());
        Runner::new(program, &model.tensors, capacity, backend, self.pool.clone(), self.hooks.clock.clone())
    }

    /// Lets a GPU choose its fastest kernels. No model is loaded yet, so it may use the whole budget meanwhile.
    fn tune(&self, runner: &mut Runner, budget_bytes: usize) -> Result<()> {
        let program = runner.program.clone();
        runner.backend_mut().tune(&program, &self.pool, budget_bytes)
    }

    /// Refuses a GPU unless it computes what the CPU does.
    fn verify(&self, runner: &mut Runner, progress: &mut LoadProgress) -> Result<()> {
        if self.candidate.device == Device::Cpu || self.hooks.skips_self_test {
            return Ok(());
        }
        ensure!(progress(0.0), Cancelled, "loading was cancelled");
        let mut outcome = self.self_test(runner);
        if let Err(error) = &outcome
            && runner.backend().tuning() != Tuning::default()
        {
            self.options.log(LogLevel::Warning, &format!("the GPU's fastest kernels are not used: {error}"));
            runner.backend_mut().set_tuning(Tuning::default());
            outcome = self.self_test(runner);
        }
        outcome.inspect_err(|error| self.options.log(LogLevel::Warning, &format!("the GPU is not used: {error}")))
    }

    /// Reading layers from the file in every pass is slower than either device, so room for the model comes first.
    fn require_faster_than_cpu(&self, runner: &mut Runner, progress: &mut LoadProgress) -> Result<()> {
        let name = runner.backend().info().name.clone();
        let Sizes { footprint, has_host_tier, .. } = &runner.sizes;
        let model_bytes = footprint.fixed_bytes() + footprint.all_layer_bytes();
        let ram_bytes = self.options.budget.ram_bytes.unwrap_or_else(|| default_share(available_ram_bytes()));
        let budget = runner.budget().allowed();
        if model_bytes > ram_bytes && *has_host_tier {
            return Ok(());
        }
        let gpus_bytes = budget.device.saturating_add(if *has_host_tier { budget.host } else { 0 });
        ensure!(
            model_bytes <= gpus_bytes || model_bytes > ram_bytes,
            Device,
            "{name} has no room for the whole model, and the CPU has"
        );

        ensure!(progress(0.0), Cancelled, "loading was cancelled");
        let program = runner.program.clone();
        let cpu = &mut *self.open_backend(Device::Cpu)?;
        let measured = gpu::speed_ratio(runner.backend_mut(), cpu, &program, &self.pool, budget.device.min(ram_bytes))?;
        let Some(ratio) = self.hooks.speed_ratio.or(measured) else {
            return Err(error!(Device, "the model or the budget is too small to time {name} against the CPU"));
        };
        ensure!(
            ratio >= LEAST_SPEED_RATIO,
            Device,
            "{name} had {:.0}% of the CPU's speed in a trial, and needs {:.0}%",
            100.0 * ratio,
            100.0 * LEAST_SPEED_RATIO
        );
        Ok(())
    }

    fn self_test(&self, runner: &Runner) -> Result<()> {
        let mut device = self.open_backend(self.candidate.device)?;
        device.set_tuning(runner.backend().tuning());
        let workload =
            Workload { program: &runner.program, kv_type: self.options.kv_type, rows: runner.sizes.shape.rows };
        self_test::check(device, &mut *self.open_backend(Device::Cpu)?, &self.pool, workload)
    }
}

/// The models on a device, each with its budget.
pub struct Setup<'a> {
    backends: BackendFactory<'a>,
    pub main: Runner,
    pub drafter: Option<Drafter>,
}

impl<'a> Setup<'a> {
    /// It reads no weights.
    pub fn new(
        options: &'a Options,
        hooks: &'a Hooks,
        candidate: Candidate,
        model: &Model<()>,
        draft: Option<&Model<()>>,
    ) -> Result<Self> {
        let pool = match &options.workers {
            Some(workers) => Pool::on(workers.clone(), threads_on(workers, options.threads)?)?,
            None => Pool::new(options.threads.unwrap_or_else(default_threads))?,
        };
        let backends = BackendFactory { options, hooks, candidate, pool: pool.into() };
        let context_tokens = options.context_tokens.unwrap_or(model.info.default_context_tokens);
        within("context_tokens", context_tokens, 2, model.info.context_tokens)?;
        ensure!(
            !options.model_read_once || !model.program.ops.iter().any(|op| matches!(op, Op::LayerInputs { .. })),
            Unsupported,
            "this model reads its per-layer embeddings from its file in every pass, so model_read_once cannot be set"
        );
        let slots = options.slots.min(options.batching.max);
        let capacity = Capacity {
            context_tokens,
            slots,
            chunk_rows: options.chunk_tokens,
            kv_type: options.kv_type,
            keeps_all_weights: options.model_read_once,
        };

        let can_draft = draft.is_none_or(|draft| !draft.program.is_encoder() && !model.program.is_encoder());
        ensure!(
            can_draft,
            InvalidArgument,
            "an encoder generates no text, so it can neither have a draft model nor be one"
        );
        let draft_runner = draft.map(|draft| draft_runner(&backends, draft, capacity).map_err(of_draft)).transpose()?;
        let drafter = draft_runner.map(|runner| Drafter::new(runner, model.program.vocabulary));
        let mut main = backends.runner(model, capacity)?;
        let budget = initial_budget(options, &mut main)?;
        main.budget_mut().allow(budget);
        Ok(Self { backends, main, drafter })
    }

    fn draft_bytes(&self) -> usize {
        self.drafter.as_ref().map_or(0, Drafter::bytes)
    }

    pub fn plan(&self) -> Plan {
        Plan::new(self.backends.options, &self.main.sizes, self.main.budget().allowed(), self.draft_bytes())
    }

    /// A draft model that the budget has no room for stays out until it has.
    pub fn load(&mut self, progress: &mut LoadProgress) -> Result<()> {
        let budget_bytes = self.main.budget().allowed().device;
        check_budget(&self.main.sizes, budget_bytes, self.main.sizes.minimum_bytes(0))?;
        self.backends.tune(&mut self.main, budget_bytes)?;
        if self.backends.candidate.must_beat_cpu {
            self.backends.require_faster_than_cpu(&mut self.main, progress)?;
        }
        self.backends.verify(&mut self.main, progress)?;
        if let Some(drafter) = &mut self.drafter {
            self.backends.tune(&mut drafter.runner, budget_bytes).map_err(of_draft)?;
            self.backends.verify(&mut drafter.runner, progress).map_err(of_draft)?;
            if self.main.sizes.leaves_room_for_draft(budget_bytes, 0, drafter.bytes()) {
                self.main.budget_mut().change_set_aside(|set_aside| set_aside.draft_model = drafter.bytes());
            } else {
                drafter.unload();
            }
        }
        self.main.load(progress)?;
        match &mut self.drafter {
            Some(drafter) => drafter.runner.load(&mut |_| progress(1.0)).map_err(of_draft),
            None => Ok(()),
        }
    }
}

/// Its budget is all the memory that it will ever take.
fn draft_runner(backends: &BackendFactory, draft: &Model<()>, main: Capacity) -> Result<Runner> {
    let capacity = Capacity {
        context_tokens: main.context_tokens.min(draft.info.context_tokens).max(2),
        slots: main.slots.min(MOST_DRAFTED_REPLIES),
        chunk_rows: Some(DRAFT_CHUNK_ROWS),
        keeps_all_weights: false,
        ..main
    };
    let mut runner = backends.runner(draft, capacity)?;
    let Sizes { context_tokens, slots, chunk_rows, cache, footprint, .. } = &runner.sizes;
    let tokens = MOST_DRAFT_KV_TOKENS.min(context_tokens * slots);
    let pages = runner.sizes.peak_pages(tokens) + slots * runner.sizes.peak_pages(*chunk_rows);
    let slabs = footprint.slabs_for(pages.min(MOST_DRAFT_KV_BYTES / cache.page_bytes));
    let device = footprint.fixed_bytes() + footprint.all_layer_bytes() + slabs * footprint.slab_bytes;
    runner.budget_mut().allow(PerTier { device, host: 0 });
    Ok(runner)
}

fn default_share(free_bytes: usize) -> usize {
    free_bytes - free_bytes / 5
}

/// A default leaves the rest of the program a fifth of what is free, or half of the RAM beside a GPU.
fn initial_budget(options: &Options, runner: &mut Runner) -> Result<PerTier<usize>> {
    let asked = options.budget.by_tier(runner.sizes.has_host_tier);
    let free = runner.backend_mut().available_bytes()?;
    let default = default_share(free).max(runner.sizes.minimum_bytes(0).min(free));
    Ok(PerTier {
        device: asked.device.unwrap_or(default),
        host: asked.host.unwrap_or_else(|| available_ram_bytes() / 2),
    })
}

fn instruction_set(name: Option<&str>) -> Result<InstructionSet> {
    let sets = InstructionSet::available();
    sets.iter().copied().find(|set| name.is_none_or(|name| name == set.name())).ok_or_else(|| {
        let names: Vec<_> = sets.iter().map(|set| set.name()).collect();
        error!(
            InvalidArgument,
            "this CPU has no instruction set named {:?}; it has {}",
            name.unwrap_or(""),
            names.join(", ")
        )
    })
}
