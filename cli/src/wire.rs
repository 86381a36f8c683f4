//! The lines of `run`: a request with its sender's id, session and action, and what is printed for it.

use anyhow::{Result, anyhow, bail, ensure};
use engine::json::Lenient;
use engine::{Completion, Embedding, Request};
use engine_wire::{Adapters, Context, Outcome, Purpose, Wanted, read_request};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::actions::Action;
use crate::lines::MAX_LINE_BYTES;

/// A line's fields that are not its request's.
#[derive(Deserialize)]
struct Envelope {
    #[serde(default)]
    id: Value,
    session: Option<String>,
    action: Option<Action>,
}

impl Envelope {
    fn take_from(fields: &mut Map<String, Value>) -> Result<Self> {
        let own: Map<_, _> =
            ["id", "session", "action"].iter().filter_map(|&name| fields.shift_remove_entry(name)).collect();
        Ok(serde_path_to_error::deserialize(Lenient(own.into()))?)
    }
}

/// A request, with what only its sender knows about it.
pub struct Job {
    pub request: Request,
    pub label: Label,
    /// What to do with its session, in place of a turn.
    pub action: Option<Action>,
}

pub struct Label {
    pub id: Value,
    /// The sender's name for a conversation.
    pub session: Option<String>,
    wanted: Wanted,
}

impl Job {
    /// `embedding` is the model's own way to embed.
    pub fn parse(line: &[u8], adapters: &Adapters, embedding: Embedding) -> Result<Self> {
        ensure!(line.len() <= MAX_LINE_BYTES, "the line is too long; the limit is {MAX_LINE_BYTES} bytes");
        let text = str::from_utf8(line).map_err(|cause| anyhow!("the line is not UTF-8: {cause}"))?;
        let Value::Object(mut fields) = engine::json::parse(text).map_err(|cause| anyhow!("invalid JSON: {cause}"))?
        else {
            bail!("invalid JSON: a request is an object, all on one line");
        };
        let Envelope { id, session, action } = Envelope::take_from(&mut fields)?;
        let purpose = match (&session, &action) {
            (None, None) => Purpose::Alone,
            (None, Some(_)) => bail!("action needs a session"),
            (Some(_), None) => Purpose::Turn,
            (Some(_), Some(_)) => Purpose::Settings,
        };
        if action.as_ref().is_some_and(|action| !matches!(action, Action::Configure))
            && let Some((setting, _)) = fields.iter().find(|(_, value)| !value.is_null())
        {
            bail!("{setting} has no meaning beside this action");
        }
        let request = read_request(fields, &Context { purpose, adapters, embedding })?;
        let label = Label { id, session, wanted: Wanted::by(&request) };
        Ok(Self { request, label, action })
    }
}

/// `None` unless the piece is of a tool call.
pub fn piece_line(label: &Label, piece: &engine::Piece) -> Option<String> {
    let call = piece.call.as_ref()?;
    let delta = json!({"index": call.index, "id": call.id, "name": call.name, "arguments": piece.text});
    Some(json!({"id": label.id, "reply": piece.index, "tool_call_piece": delta}).to_string())
}

/// The id of a bad line, if it comes before the JSON breaks off; otherwise null.
pub fn salvage_id(line: &[u8]) -> Value {
    struct FindId<'a>(&'a mut Value);
    impl<'de> Visitor<'de> for FindId<'_> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
            while let Some(name) = fields.next_key::<String>()? {
                if name == "id" {
                    let id: &serde_json::value::RawValue = fields.next_value()?;
                    *self.0 = engine::json::parse(id.get()).unwrap_or_default();
                    return Ok(());
                }
                fields.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }
    let mut id = Value::Null;
    let _ = serde_json::Deserializer::from_slice(line).deserialize_map(FindId(&mut id));
    id
}

pub fn error_line(id: &Value, cause: impl std::fmt::Display) -> String {
    json!({"id": id, "error": cause.to_string()}).to_string()
}

pub fn result_line(label: &Label, completion: &Completion) -> String {
    match Outcome::of(completion, Some(&label.id), label.wanted) {
        Ok(outcome) => serde_json::to_string(&outcome).expect("a result is plain data"),
        Err(error) => error_line(&label.id, error),
    }
}
