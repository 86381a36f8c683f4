//! `chat`: one conversation in the terminal.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use engine::{AdapterChoice, Completion, Engine, Event, Finish, Reply, Request, Sampling};

use crate::flags::EngineFlags;
use crate::lines::Lines;
use crate::note;

/// Ctrl-C clears it to end the reply; when it is already clear, Ctrl-C ends the program.
static IS_REPLYING: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Chat {
    /// The system message [default: the model's own]
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 takes the most likely token [default: the model's own, or 0.7]
    #[arg(long)]
    temperature: Option<f32>,
    /// [default: the model's own, or 0.9]
    #[arg(long)]
    top_p: Option<f32>,
    /// Makes the replies repeat from run to run
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The longest reply [default: until the model stops]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// A LoRA adapter to reply with: a PEFT folder or a GGUF file
    #[arg(long, value_name = "PATH")]
    adapter: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Chat {
    pub fn execute(self) -> Result<()> {
        let sampling = Sampling { temperature: self.temperature, top_p: self.top_p, ..Sampling::default() };
        sampling.check()?;
        let engine = self.engine.load()?;
        let sampling = sampling.or(engine.info().sampling).or(Sampling::new(0.7, 0, 0.9, 0.0));
        ensure!(engine.info().has_chat_template, "this model has no chat template; give raw text to `run` instead");
        let adapter = self.adapter.as_ref().map(|path| engine.load_adapter(path)).transpose()?;
        ctrlc::set_handler(|| {
            if !IS_REPLYING.swap(false, Relaxed) {
                let _ = writeln!(io::stderr());
                std::process::exit(130);
            }
        })?;
        let session = engine.session();
        session.configure(Request { system_message: self.system.clone(), ..Request::default() })?;
        let mut lines = Lines::new(io::stdin());
        let mut dropped_messages = 0;
        if io::stdin().is_terminal() {
            note("Ctrl-C stops a reply; Ctrl-D ends the chat");
        }
        while let Some(line) = ask(&mut lines)? {
            let request = Request {
                sampling,
                seed: self.seed,
                max_tokens: self.max_tokens,
                stream_reasoning: true,
                adapter: adapter.map(|id| AdapterChoice { id, scale: 1.0 }),
                drop_old_turns: true,
                ..Request::user(line)
            };
            let reply = self.print(&engine, session.stream(request)?)?;
            match &reply.finish {
                Finish::Failed(error) => note(error),
                Finish::Cancelled => note("stopped; the model will not remember this turn"),
                Finish::ContextFull => note("the reply has filled the context"),
                _ => {}
            }
            if reply.dropped_messages > dropped_messages {
                dropped_messages = reply.dropped_messages;
                note(format_args!("the oldest {dropped_messages} messages no longer fit the context"));
            }
        }
        self.engine.finish_trace(&engine)
    }

    /// Reasoning goes to standard error.
    fn print(&self, engine: &Engine, mut reply: Reply) -> Result<Completion> {
        IS_REPLYING.store(true, Relaxed);
        let mut is_reasoning = false;
        loop {
            match reply.try_next()? {
                None => {
                    if !IS_REPLYING.load(Relaxed) {
                        reply.cancel();
                    }
                    crate::run::step(engine, self.engine.step_budget())?;
                }
                Some(Event::Piece(piece)) => {
                    if is_reasoning && !piece.is_reasoning {
                        writeln!(io::stderr(), "\n")?;
                    }
                    is_reasoning = piece.is_reasoning;
                    let output: &mut dyn Write = if is_reasoning { &mut io::stderr() } else { &mut io::stdout() };
                    // A model must not be able to send the terminal commands.
                    write!(output, "{}", piece.text.replace(|c: char| c.is_control() && !"\n\t".contains(c), ""))?;
                    output.flush()?;
                }
                Some(Event::Completed(completion)) => {
                    IS_REPLYING.store(false, Relaxed);
                    writeln!(io::stdout())?;
                    return Ok(*completion);
                }
            }
        }
    }
}

/// The next line that has something to say.
fn ask(lines: &mut Lines<io::Stdin>) -> Result<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "> ")?;
        }
        match lines.next_line()?.map(String::from_utf8).transpose() {
            Ok(Some(line)) if line.trim().is_empty() => {}
            Ok(line) => return Ok(line),
            Err(cause) => note(format_args!("the line is not UTF-8: {cause}")),
        }
    }
}
