//! A character's actions: callables that the model is offered as tools.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use godot::prelude::*;
use serde_json::{Map, Value, json};

use crate::json::{to_json, to_variant};

/// What the model is told of a call that was not carried out to its end.
pub const NOT_COMPLETED: &str = "The call was not completed.";

struct Action {
    name: String,
    description: String,
    /// Each one's JSON schema, in the order of the callable's arguments.
    parameters: Map<String, Value>,
    callable: Callable,
}

#[derive(Default)]
pub struct Actions(Vec<Action>);

impl Actions {
    /// It replaces any action of the same name.
    pub fn add(
        &mut self,
        name: &str,
        description: String,
        parameters: &VarDictionary,
        callable: Callable,
    ) -> Result<()> {
        ensure!(callable.is_valid(), "the callable is not valid");
        let mut schemas = Map::new();
        for (name, kind) in parameters.iter_shared() {
            schemas.insert(name.to_string(), schema_of(&kind).with_context(|| format!("the parameter {name}"))?);
        }
        let taken = callable.get_argument_count();
        ensure!(taken == schemas.len(), "the callable takes {taken} arguments, but has {} parameters", schemas.len());
        self.remove(name);
        self.0.push(Action { name: name.to_owned(), description, parameters: schemas, callable });
        Ok(())
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|action| action.name != name);
    }

    /// In the OpenAI shape, without those whose object has been freed. `None` if none is left.
    pub fn to_tools(&self) -> Option<Value> {
        let describe = |action: &Action| {
            let required: Vec<_> = action.parameters.keys().collect();
            let parameters = json!({
                "type": "object",
                "properties": action.parameters,
                "required": required,
                "additionalProperties": false,
            });
            let function = json!({"name": action.name, "description": action.description, "parameters": parameters});
            json!({"type": "function", "function": function})
        };
        let tools: Vec<_> = self.0.iter().filter(|action| action.callable.is_valid()).map(describe).collect();
        (!tools.is_empty()).then(|| tools.into())
    }

    /// `None` if the action has gone since the model was offered it.
    pub fn prepare(&self, name: &str, arguments: &Value) -> Option<Invocation> {
        let action = self.0.iter().find(|action| action.name == name && action.callable.is_valid())?;
        let argument = |(name, schema): (&String, &Value)| {
            let value = arguments.get(name)?;
            // A script that asks for a float gets one, also where the model has written 2.
            let float = value.as_f64().filter(|_| schema["type"] == "number");
            Some(float.map_or_else(|| to_variant(value), |float| float.to_variant()))
        };
        Some(Invocation {
            arguments: action.parameters.iter().map(argument).collect::<Option<_>>()?,
            callable: action.callable.clone(),
            result: ActionResult::default(),
        })
    }
}

/// From a `TYPE_` constant, a list of choices, or a JSON schema.
fn schema_of(kind: &Variant) -> Result<Value> {
    let is = |wanted: VariantType| kind.try_to::<i32>().is_ok_and(|given| given == wanted.ord());
    Ok(match to_json(kind)? {
        Value::Array(choices) => json!({"enum": choices}),
        schema @ Value::Object(_) => schema,
        _ if is(VariantType::STRING) => json!({"type": "string"}),
        _ if is(VariantType::INT) => json!({"type": "integer", "minimum": i32::MIN, "maximum": i32::MAX}),
        _ if is(VariantType::FLOAT) => json!({"type": "number"}),
        _ if is(VariantType::BOOL) => json!({"type": "boolean"}),
        _ => bail!("give TYPE_STRING, TYPE_INT, TYPE_FLOAT, TYPE_BOOL, a list of choices, or a JSON schema"),
    })
}

/// What an action has returned, as the model is to read it. An action that awaits fills it in a later frame.
#[derive(Clone, Default)]
pub struct ActionResult(Rc<RefCell<Option<String>>>);

impl ActionResult {
    /// `None` while the action still awaits.
    pub fn take(&self) -> Option<String> {
        // Godot drops a waiting function when its object is freed, and with it the other owner of this result.
        let is_abandoned = Rc::strong_count(&self.0) == 1;
        self.0.take().or_else(|| is_abandoned.then(|| NOT_COMPLETED.to_owned()))
    }

    fn set(&self, returned: &Variant) {
        let text = match to_json(returned) {
            Ok(Value::Null) => "done".to_owned(),
            Ok(Value::String(text)) => text,
            Ok(value) => value.to_string(),
            Err(_) => returned.to_string(),
        };
        self.0.replace(Some(text));
    }
}

pub struct Invocation {
    pub result: ActionResult,
    arguments: Vec<Variant>,
    callable: Callable,
}

impl Invocation {
    pub fn run(self) {
        // Unlike `callv`, this tells of arguments that the function does not take: it logs the cause, and panics.
        let call = || self.callable.to_variant().call("call", &self.arguments);
        let Ok(returned) = catch_unwind(AssertUnwindSafe(call)) else { return };
        // A GDScript function that awaits returns this at its first pause.
        let paused = returned.try_to::<Gd<Object>>().ok().filter(|object| object.is_class("GDScriptFunctionState"));
        match paused {
            None => self.result.set(&returned),
            Some(mut function) => {
                let result = self.result;
                let finish = move |returned: &[&Variant]| result.set(returned.first().unwrap_or(&&Variant::nil()));
                function.connect("completed", &Callable::from_fn("finish_action", finish));
            }
        }
    }
}
