//! Reads a model, chooses a device for it, and puts an engine together.

use std::hash::RandomState;
use std::sync::{Arc, Condvar, Mutex};

use super::controls::Controls;
use super::devices::{Chosen, choose_device};
use super::grammars::GrammarCache;
use super::hooks::Hooks;
use super::mailbox::{Mailbox, Promises};
use super::options::{LoadProgress, LogLevel, Options};
use super::plan::Plan;
use super::saves::Identity;
use super::setup::{Setup, of_draft};
use super::speculation::Drafter;
use super::stepper::Stepper;
use super::{Engine, Info, Shared};
use crate::Result;
use crate::clock::Stopwatch;
use crate::constraint::Compiler;
use crate::error::ensure;
use crate::float_env::with_default_float_mode;
use crate::model::{self, Model, PAGE_TOKENS, Source, Targets, UnreadText};
use crate::runner::{Runner, Sizes};
use crate::sample::Sampling;
use crate::sched::{Config, Ranking, Scheduler};
use crate::system::{BackgroundTask, available_ram_bytes, on_large_stack};
use crate::text::Text;
use crate::tier::{Home, LayerTotals};

/// Waiting requests may take half of the RAM that is free when the engine starts, within these bounds.
const LEAST_QUEUE_BYTES: usize = 64 << 20;
const MOST_QUEUE_BYTES: usize = 2 << 30;

fn read_model(source: &Source, options: &Options, context_tokens: Option<usize>) -> Result<(Model<()>, UnreadText)> {
    let (mut model, text) = on_large_stack(|| model::open(source, options.quantize))?;
    model.program.fit_context(context_tokens.unwrap_or(model.info.context_tokens));
    Ok((model, text))
}

struct DraftModel {
    model: Model<()>,
    text: Text,
}

impl DraftModel {
    fn read(options: &Options) -> Result<Option<Self>> {
        let Some(source) = &options.draft_model else { return Ok(None) };
        let (model, text) = read_model(source, options, None).map_err(of_draft)?;
        let text = on_large_stack(|| text.read()).map_err(of_draft)?.text;
        Ok(Some(Self { model, text }))
    }

    fn check_tokenizer(&self, main: &Model) -> Result<()> {
        for id in 0..main.program.vocabulary as u32 {
            let own = self.text.token_bytes(id);
            let mains = main.text.token_bytes(id);
            ensure!(
                own == mains || own.is_empty() || mains.is_empty(),
                InvalidArgument,
                "it must have the main model's tokenizer, but token {id} is {:?} in it and {:?} in the main one",
                String::from_utf8_lossy(own),
                String::from_utf8_lossy(mains)
            );
        }
        Ok(())
    }
}

/// What the model would need, without loading its weights.
pub fn plan(options: &Options) -> Result<Plan> {
    options.check()?;
    with_default_float_mode(|| {
        let (model, text) = read_model(&options.model, options, options.context_tokens)?;
        on_large_stack(|| text.read())?;
        let draft = DraftModel::read(options)?;
        let draft = draft.as_ref().map(|draft| &draft.model);
        let hooks = Hooks::default();
        Ok(choose_device(options, |candidate| Setup::new(options, &hooks, candidate, &model, draft))?.outcome.plan())
    })
}

pub fn create(options: &Options, hooks: &Hooks, progress: &mut LoadProgress) -> Result<Engine> {
    options.check()?;
    let Some(reader) = options.model.closable().filter(|_| options.model_read_once) else {
        return load(options, hooks, progress);
    };
    let engine = load(&Options { model: Source::Reader(reader.clone()), ..options.clone() }, hooks, progress);
    reader.close();
    engine
}

fn load(options: &Options, hooks: &Hooks, progress: &mut LoadProgress) -> Result<Engine> {
    with_default_float_mode(|| {
        let (model, text) = read_model(&options.model, options, options.context_tokens)?;
        // The tokenizer is built while the weights are packed, and a fault in it ends the packing.
        let text = BackgroundTask::start(move || text.read())?;
        let draft = DraftModel::read(options)?;
        let chosen = choose_device(options, |candidate| {
            let mut setup = Setup::new(options, hooks, candidate, &model, draft.as_ref().map(|draft| &draft.model))?;
            setup.load(&mut |loaded| !text.has_failed() && progress(loaded))?;
            Ok(setup)
        });
        let mut model = model.with_text(text.finish()?);
        let Chosen { outcome: Setup { main, drafter, .. }, device, reason } = chosen?;
        if let Some(draft) = &draft {
            draft.check_tokenizer(&model).map_err(of_draft)?;
        }
        if let Some(source) = &options.chat_template {
            model.text.set_chat_template(source)?;
        }
        let identity = Identity::new(options, &model, &main);
        let info = Info {
            model: model.info.clone(),
            device,
            device_name: main.backend().info().name.clone(),
            device_reason: reason,
            arithmetic_id: identity.arithmetic_id(&model),
            context_tokens: main.sizes.context_tokens,
            vocabulary: model.program.vocabulary,
            layers: main.sizes.footprint.layers(),
            has_chat_template: model.text.has_chat_template(),
            sampling: Sampling::recommended(&model.text),
        };
        log_placement(options, &info, &main, drafter.as_ref());
        let scheduler =
            Scheduler::new(config(options, &main.sizes), main.sizes.new_cache(idle_pages(options, &main.sizes)));
        let shared = Arc::new(share(options, hooks, info, identity, model, &main));
        Engine::assemble(shared.clone(), Stepper::new(shared, main, scheduler, drafter)?)
    })
}

fn log_placement(options: &Options, info: &Info, main: &Runner, drafter: Option<&Drafter>) {
    let Info { model, device_name, device_reason, .. } = info;
    options.log(LogLevel::Info, &format!("running {} on {device_name}, as {device_reason}", model.name));
    if let LayerTotals { count: missing @ 1.., bytes } = main.budget().tiers.layers_in(Home::File) {
        let message =
            format!("{missing} layers ({bytes} bytes) do not fit the budget; each pass reads them from the file");
        options.log(LogLevel::Warning, &message);
    }
    if let Some(bytes) = drafter.filter(|drafter| !drafter.is_wanted()).map(Drafter::bytes) {
        options.log(
            LogLevel::Warning,
            &format!("the draft model ({bytes} bytes) does not fit the budget, and is not used"),
        );
    }
}

fn config(options: &Options, sizes: &Sizes) -> Config {
    let ranking =
        Ranking { policy: options.policy, ageing_us: options.ageing_us, time_slice_us: options.time_slice_us };
    Config { slots: options.slots, ranking, batching: options.batching, chunk_rows: sizes.chunk_rows }
}

/// How far memory grows only to keep finished requests' KV.
fn idle_pages(options: &Options, sizes: &Sizes) -> usize {
    let cache = &sizes.cache;
    let default_pages = 16_384 / PAGE_TOKENS * cache.groups.len() + 16 * cache.state_pages;
    let default_bytes = (default_pages * cache.page_bytes).min(1 << 30);
    options.prefix_cache_bytes.unwrap_or(default_bytes) / cache.page_bytes
}

fn share(options: &Options, hooks: &Hooks, info: Info, identity: Identity, model: Model, main: &Runner) -> Shared {
    let adapter_targets = Targets::new(&model);
    let text = Arc::new(model.text);
    let controls = Controls { threads: main.threads(), duty_percent: options.background_duty_percent };
    Shared {
        options: options.clone(),
        phrase_lists: Default::default(),
        grammars: GrammarCache::new(Compiler::new(text.clone(), info.vocabulary)),
        info,
        text,
        adapter_targets,
        classifier: model.program.classifier().cloned(),
        sizes: main.sizes.clone(),
        queue_limit_bytes: (available_ram_bytes() / 2).clamp(LEAST_QUEUE_BYTES, MOST_QUEUE_BYTES),
        clock: hooks.clock.clone(),
        stopwatch: Stopwatch::start(hooks.clock.clone()),
        workers: main.workers(),
        seeds: RandomState::new(),
        identity,
        session_calls: Mutex::default(),
        mailbox: Mutex::new(Mailbox::new(Promises::new(main.sizes.clone(), main.budget().allowed()), controls)),
        work_arrived: Condvar::new(),
        changed: Condvar::new(),
        events_arrived: Condvar::new(),
        preparation_threads: Mutex::default(),
    }
}
