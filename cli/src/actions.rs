//! Lines of `run` that read, edit, save or restore a session, and ask for no reply.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use engine::{Engine, Request, RestoredKv, Role, SessionId};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    /// The line's other fields are the settings.
    Configure,
    Info,
    Interrupt(String),
    SetSystemMessage(String),
    SetStateMessage(String),
    SetMessages(Vec<Value>),
    AddMessage {
        role: String,
        text: String,
    },
    AnswerOpenCalls(String),
    EditMessage {
        index: i64,
        text: String,
    },
    RemoveMessages {
        first: i64,
        count: usize,
    },
    Rewind(usize),
    Save {
        name: String,
        #[serde(default)]
        with_kv: bool,
    },
    Restore {
        name: String,
    },
}

impl Action {
    /// Returns the fields of its result. A restore puts another session in the place of `session`.
    pub fn apply(
        self,
        engine: &Engine,
        session: &mut SessionId,
        settings: Request,
        saves: Option<&Path>,
    ) -> Result<Value> {
        let id = *session;
        let mut result = json!({});
        match self {
            Self::Configure => engine.configure_session(id, settings)?,
            Self::Info => {
                let info = engine.session_info(id)?;
                result = json!({"messages": info.messages, "state_message": info.state_message});
            }
            Self::Interrupt(shown) => engine.interrupt_session(id, &shown)?,
            Self::SetSystemMessage(text) => engine.set_system_message(id, &text)?,
            Self::SetStateMessage(text) => engine.set_state_message(id, &text)?,
            Self::SetMessages(messages) => engine.set_session_messages(id, messages)?,
            Self::AddMessage { role, text } => {
                let known = Role::from_name(&role);
                let role = known.with_context(|| format!("role {role:.40?} is not system, user, assistant or tool"))?;
                engine.add_message(id, role, &text)?;
            }
            Self::AnswerOpenCalls(text) => engine.answer_open_calls(id, &text)?,
            Self::EditMessage { index, text } => engine.edit_message(id, index, &text)?,
            Self::RemoveMessages { first, count } => engine.remove_messages(id, first, count)?,
            Self::Rewind(turns) => engine.rewind_session(id, turns)?,
            Self::Save { name, with_kv } => engine.save_session_to(id, with_kv, &save_path(saves, &name)?)?,
            Self::Restore { name } => {
                *session = engine.restore_session_from(&save_path(saves, &name)?)?;
                engine.close_session(id)?;
                result = restored_kv(engine.session_status(*session)?.restored_kv);
            }
        }
        let status = engine.session_status(*session)?;
        result["turns"] = status.turns.into();
        result["message_count"] = status.messages.into();
        Ok(result)
    }
}

/// Lines may come from others, so they name files only in the folder that the command line gives.
fn save_path(folder: Option<&Path>, name: &str) -> Result<PathBuf> {
    let folder = folder.context("saving and restoring need a folder; give one with --saves")?;
    let is_plain = |character: char| character.is_alphanumeric() || " -_.".contains(character);
    ensure!(
        name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain),
        "the name {name:.80?} must begin with a letter or digit, and have only those, spaces, dots, hyphens and underscores"
    );
    Ok(folder.join(name))
}

fn restored_kv(outcome: RestoredKv) -> Value {
    let (name, tokens) = match outcome {
        RestoredKv::NotSaved => ("not_saved", 0),
        RestoredKv::Restored { tokens } => ("used", tokens),
        RestoredKv::OtherModel => ("other_model", 0),
        RestoredKv::OtherArithmetic => ("other_arithmetic", 0),
        RestoredKv::NoRoom => ("no_room", 0),
    };
    json!({"restored_kv": name, "restored_tokens": tokens})
}
