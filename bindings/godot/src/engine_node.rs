//! The node that loads a model, and steps it within a share of each frame.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use engine::{Budget, Device, KvType, Loading, LogLevel, Options, Speculation};
use godot::classes::Engine as Godot;
use godot::classes::node::ProcessMode;
use godot::classes::notify::NodeNotification;
use godot::prelude::*;
use serde_json::json;

use crate::character::LanguageCharacter;
use crate::jobs::{Jobs, Work};
use crate::json::{to_dictionary, to_object};
use crate::loaded::{Availability, Loaded};
use crate::model::{LanguageModel, PackedFiles};
use crate::promise::{failure, success};

/// The frame rate that a game is taken to want, unless it sets a maximum.
const USUAL_FRAME_RATE: u32 = 60;

#[derive(GodotConvert, Var, Export, Clone, Copy, Default)]
#[godot(via = GString)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Vulkan,
}

#[derive(Default)]
enum State {
    #[default]
    Unloaded,
    Loading(Loading, PackedFiles),
    Ready(Rc<Loaded>),
    Failed(String),
}

/// Runs a language model within a share of each frame. Give it to any number of [LanguageCharacter] nodes.
/// Freeing it frees the model. Calls that are made before the model has loaded wait for it.
#[derive(GodotClass)]
#[class(init, base = Node)]
pub struct LanguageEngine {
    /// The model to load.
    #[export]
    model: Option<Gd<LanguageModel>>,
    /// Without it, call [method load_model] yourself.
    #[export]
    #[init(val = true)]
    load_on_ready: bool,
    /// The share of each frame that the engine may take. It can change at any time.
    #[export(range = (0.0, 1.0, 0.01))]
    #[init(val = 0.25)]
    frame_share: f64,
    /// [code]Auto[/code] takes a GPU that works and is faster than the CPU. It is read when the model loads.
    #[export]
    device: DeviceChoice,
    /// CPU threads, counting the main one. 0 is one for each core. It is read when the model loads.
    #[export]
    threads: u32,
    /// The most tokens in a prompt and its reply. 0 is the model's own. It is read when the model loads.
    #[export]
    context_tokens: u32,
    /// The most RAM to use, in MiB. 0 takes a share of what is free. After the load, use [method set_budget].
    #[export]
    ram_budget_mib: u32,
    /// The same for a GPU's own memory.
    #[export]
    vram_budget_mib: u32,
    /// Halves the memory that conversations take, at a small cost in accuracy. It is read when the model loads.
    #[export]
    eight_bit_kv: bool,
    /// A smaller model with the same tokenizer, which speeds up replies and changes none.
    #[export]
    draft_model: Option<Gd<LanguageModel>>,
    // Before the state, so that they are dropped while the engine lives.
    jobs: Jobs,
    state: State,
    has_news_of_load: bool,
    last_frame: Option<Instant>,
    base: Base<Node>,
}

#[godot_api]
impl INode for LanguageEngine {
    fn on_notification(&mut self, what: NodeNotification) {
        match what {
            NodeNotification::READY => self.begin(),
            NodeNotification::INTERNAL_PROCESS => {
                self.work();
                if self.has_news_of_load || !self.jobs.is_empty() {
                    self.run_deferred_gd(deliver_results);
                }
            }
            _ => {}
        }
    }
}

fn deliver_results(mut node: Gd<LanguageEngine>) {
    if node.is_instance_valid() && std::mem::take(&mut node.bind_mut().has_news_of_load) {
        let error = node.bind().availability().err().map(|error| error.to_string()).unwrap_or_default();
        node.emit_signal("load_finished", &[error.to_variant()]);
    }
    if !node.is_instance_valid() {
        return;
    }
    let availability = node.bind().availability();
    let results = node.bind_mut().jobs.take_results(&availability);
    drop(availability);
    for (promise, result) in results {
        promise.resolve(&result);
    }
}

#[godot_api]
impl LanguageEngine {
    /// The model has loaded, if [param error] is empty.
    #[signal]
    fn load_finished(error: GString);

    /// Starts to load [member model] on another thread. It does nothing if a model is loading or has loaded.
    #[func]
    fn load_model(&mut self) {
        if matches!(self.state, State::Unloaded | State::Failed(_)) {
            match self.start_loading() {
                Ok(loading) => self.state = loading,
                Err(error) => self.fail(&error),
            }
        }
    }

    /// Whether the model can be used.
    #[func]
    fn is_loaded(&self) -> bool {
        matches!(self.state, State::Ready(_))
    }

    /// From 0 to 1.
    #[func]
    fn get_load_progress(&self) -> f32 {
        match &self.state {
            State::Unloaded | State::Failed(_) => 0.0,
            State::Loading(loading, _) => loading.progress(),
            State::Ready(_) => 1.0,
        }
    }

    /// Runs one request that belongs to no character. Await it for the result.
    #[func]
    fn generate(&mut self, request: VarDictionary) -> Signal {
        self.add_job(to_object(&request).map(Work::Generate))
    }

    /// Await it for a result whose [code]embedding[/code] is the text's vector, of length 1.
    #[func]
    fn embed(&mut self, text: GString) -> Signal {
        self.add_job(Ok(Work::Embed(text.to_string())))
    }

    /// Saves the characters' completed turns and their facts. Await it for a result whose [code]saved[/code] can go
    /// into [method FileAccess.store_var]. With KV the save is far larger, and the next replies start sooner.
    #[func]
    fn save_characters(&mut self, characters: AnyArray, #[opt(default = false)] with_kv: bool) -> Signal {
        let work = self.own_characters(&characters).map(|characters| Work::save(characters, with_kv));
        self.add_job(work)
    }

    /// Gives the characters what [method save_characters] has saved of them, in the same order. Their running turns are
    /// cancelled, and later ones wait. If it fails, they keep what they knew. Await it for the result.
    #[func]
    fn restore_characters(&mut self, characters: AnyArray, saved: VarDictionary) -> Signal {
        let work = self.own_characters(&characters).and_then(|characters| Work::restore(characters, &saved));
        self.add_job(work)
    }

    /// Changes the memory budgets while replies run. 0 leaves one as it is.
    #[func]
    fn set_budget(&self, ram_mib: u32, #[opt(default = 0)] vram_mib: u32) -> VarDictionary {
        self.control(|loaded| Ok(loaded.engine.set_budget(budget(ram_mib, vram_mib))?))
    }

    /// Stops all computing, and the clock that deadlines go by, or goes on with them.
    #[func]
    fn set_paused(&self, is_paused: bool) -> VarDictionary {
        self.control(|loaded| Ok(if is_paused { loaded.engine.pause() } else { loaded.engine.resume() }?))
    }

    /// From 1 to 100, the engine works on its own thread for this share of the time, as suits a loading screen.
    /// With 0 it goes back to [member frame_share].
    #[func]
    fn set_background_duty(&self, percent: u32) -> VarDictionary {
        self.control(|loaded| Ok(loaded.engine.set_background_duty((percent > 0).then_some(percent))?))
    }

    /// Reads a LoRA adapter, which a request or a character's settings can then name as [code]adapter[/code].
    #[func]
    fn load_adapter(&self, name: GString, path: GString) -> VarDictionary {
        self.control(|loaded| loaded.load_adapter(name.to_string(), &path))
    }

    /// Replies that use it go on to their end.
    #[func]
    fn unload_adapter(&self, name: GString) -> VarDictionary {
        self.control(|loaded| loaded.unload_adapter(&name.to_string()))
    }

    /// The library's statistics, or nothing until the model has loaded.
    #[func]
    fn get_stats(&self) -> VarDictionary {
        let State::Ready(loaded) = &self.state else { return VarDictionary::new() };
        to_dictionary(&json!(loaded.engine.stats()))
    }

    /// The model's name and context, and which device runs it and why, or nothing until it has loaded.
    #[func]
    fn get_info(&self) -> VarDictionary {
        let State::Ready(loaded) = &self.state else { return VarDictionary::new() };
        let info = loaded.engine.info();
        to_dictionary(&json!({
            "model": info.model.name,
            "context_tokens": info.context_tokens,
            "device": info.device_name,
            "device_reason": info.device_reason,
        }))
    }
}

impl LanguageEngine {
    pub fn availability(&self) -> Availability {
        match &self.state {
            State::Unloaded | State::Loading(..) => Ok(None),
            State::Ready(loaded) => Ok(Some(loaded.clone())),
            State::Failed(message) => bail!("{message}"),
        }
    }

    fn begin(&mut self) {
        self.base_mut().set_process_internal(true);
        // A game saves and restores from its pause menu.
        if self.base().get_process_mode() == ProcessMode::INHERIT {
            self.base_mut().set_process_mode(ProcessMode::ALWAYS);
        }
    }

    fn start_loading(&self) -> Result<State> {
        let mut files = PackedFiles::default();
        let model = self.model.as_ref().context("the LanguageEngine has no model")?;
        let mut options = Options::new(files.open(&model.bind().path)?);
        options.device = match self.device {
            DeviceChoice::Auto => Device::Auto,
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Cuda => Device::Cuda,
            DeviceChoice::Vulkan => Device::Vulkan,
        };
        options.threads = unless_zero(self.threads);
        options.context_tokens = unless_zero(self.context_tokens);
        options.budget = budget(self.ram_budget_mib, self.vram_budget_mib);
        options.kv_type = if self.eight_bit_kv { KvType::Q8 } else { KvType::F16 };
        options.log = Some(Arc::new(log));
        if let Some(draft_model) = &self.draft_model {
            options.draft_model = Some(files.open(&draft_model.bind().path)?);
            options.speculation = Speculation::Draft;
        }
        Ok(State::Loading(Loading::start(options)?, files))
    }

    fn fail(&mut self, error: &anyhow::Error) {
        let message = format!("the model has not loaded: {error:#}");
        godot_warn!("libengine: {message}");
        self.state = State::Failed(message);
        self.has_news_of_load = true;
    }

    fn work(&mut self) {
        let step_budget = self.step_budget();
        match &mut self.state {
            // In its first frame, since its own script's `_ready` or its parent's may set the model.
            State::Unloaded if self.load_on_ready => self.load_model(),
            State::Unloaded | State::Failed(_) => {}
            State::Loading(loading, files) => match loading.poll() {
                Ok(None) => {}
                Ok(Some(engine)) => {
                    self.state = State::Ready(Rc::new(Loaded::new(engine, std::mem::take(files))));
                    self.has_news_of_load = true;
                }
                Err(error) => self.fail(&error.into()),
            },
            // A step is refused under a background duty. After any other error, each request tells of it.
            State::Ready(loaded) => _ = loaded.engine.step(Some(step_budget)),
        }
    }

    /// A slow frame earns no more than the one that the game wants, or the engine would keep it slow.
    fn step_budget(&mut self) -> Duration {
        let max_rate = u32::try_from(Godot::singleton().get_max_fps()).ok().filter(|&rate| rate > 0);
        let wanted_frame = Duration::from_secs(1) / max_rate.unwrap_or(USUAL_FRAME_RATE);
        let last_frame = self.last_frame.replace(Instant::now()).map_or(wanted_frame, |start| start.elapsed());
        let seconds = last_frame.min(wanted_frame).as_secs_f64() * self.frame_share.clamp(0.0, 1.0);
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    fn add_job(&mut self, work: Result<Work>) -> Signal {
        let availability = self.availability();
        self.jobs.add(work, &availability)
    }

    fn own_characters(&self, list: &AnyArray) -> Result<Vec<Gd<LanguageCharacter>>> {
        let own_id = self.base().instance_id();
        let check = |(index, item): (usize, Variant)| {
            let character = item.try_to::<Gd<LanguageCharacter>>().ok();
            let character = character.filter(|character| character.bind().engine_id() == Some(own_id));
            character.ok_or_else(|| anyhow!("item {index} is not a LanguageCharacter that has this engine"))
        };
        list.iter_shared().enumerate().map(check).collect()
    }

    fn control(&self, change: impl FnOnce(&Loaded) -> Result<()>) -> VarDictionary {
        let loaded = self.availability().and_then(|loaded| loaded.context("the model has not loaded yet"));
        loaded.and_then(|loaded| change(&loaded)).map_or_else(failure, |()| success())
    }
}

fn unless_zero(setting: u32) -> Option<usize> {
    (setting > 0).then_some(setting as usize)
}

fn budget(ram_mib: u32, vram_mib: u32) -> Budget {
    let bytes = |mib| unless_zero(mib).map(|mib| mib << 20);
    Budget { ram_bytes: bytes(ram_mib), vram_bytes: bytes(vram_mib) }
}

fn log(level: LogLevel, message: &str) {
    match level {
        LogLevel::Warning => godot_warn!("libengine: {message}"),
        LogLevel::Info => godot::global::print_verbose(&[format!("libengine: {message}").to_variant()]),
    }
}
