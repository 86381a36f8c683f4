//! A model's settings under the names that config.json gives them; GGUF keys are translated to these.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::error::{ensure, error};
use crate::{Error, Result};

#[derive(Default)]
pub struct Config {
    values: Map<String, Value>,
    /// What the file calls a setting, where that is not its name here.
    spellings: Vec<(&'static str, String)>,
    used: RefCell<BTreeSet<String>>,
}

impl Config {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { values, ..Self::default() }
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.values.insert(name.to_owned(), value.into());
    }

    pub fn spell(&mut self, name: &'static str, spelling: String) {
        self.spellings.push((name, spelling));
    }

    /// A setting that is `null` is not absent: Mistral's `"sliding_window": null` turns the default window off.
    pub fn fill_absent(&mut self, defaults: Value) {
        for (name, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(name).or_insert_with(|| value.clone());
        }
    }

    /// A dotted name reaches into objects and lists. `null` is `None`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let mut path = name.split('.');
        let value = self.values.get(path.next()?)?;
        let value = path
            .try_fold(value, |value, field| value.get(field).or_else(|| value.get(field.parse::<usize>().ok()?)))
            .filter(|value| !value.is_null())?;
        self.used.borrow_mut().insert(name.to_owned());
        Some(value)
    }

    pub fn optional_count(&self, name: &str, max: usize) -> Result<Option<usize>> {
        self.get(name).map(|_| self.count(name, max)).transpose()
    }

    pub fn count(&self, name: &str, max: usize) -> Result<usize> {
        let count =
            self.get(name).and_then(Value::as_f64).filter(|count| count.fract() == 0.0).map(|count| count as usize);
        count
            .filter(|count| (1..=max).contains(count))
            .ok_or_else(|| self.invalid(name, &format!("a whole number from 1 to {max}")))
    }

    /// Absent means 0.
    pub fn count_from_zero(&self, name: &str, max: usize) -> Result<usize> {
        if self.get(name).is_none_or(|value| value == 0) { Ok(0) } else { self.count(name, max) }
    }

    /// The name of a layer's value in a setting that may be a list.
    pub fn in_layer(&self, name: &str, layer: usize) -> String {
        if self.values.get(name).is_some_and(Value::is_array) { format!("{name}.{layer}") } else { name.to_owned() }
    }

    /// Whether `layer_types` makes a layer `other` rather than `full_attention`; `None` without that list.
    pub fn is_of_type(&self, layer: usize, other: &str) -> Result<Option<bool>> {
        match self.get("layer_types").map(|types| types[layer].as_str()) {
            None => Ok(None),
            Some(Some(kind)) if kind == other || kind == "full_attention" => Ok(Some(kind == other)),
            Some(_) => Err(self.unsupported("layer_types", &format!("{other} or full_attention for each layer"))),
        }
    }

    /// As [`Config::is_of_type`], or else by `pattern`: a flag for each layer, or the period of the full ones.
    pub fn is_of_type_or_pattern(&self, layer: usize, other: &str, pattern: &str) -> Result<bool> {
        match self.is_of_type(layer, other)? {
            Some(is_other) => Ok(is_other),
            None if self.get(pattern).is_some_and(Value::is_array) => {
                let name = self.in_layer(pattern, layer);
                self.get(&name).and_then(Value::as_bool).ok_or_else(|| self.invalid(&name, "true or false"))
            }
            None => Ok(!(layer + 1).is_multiple_of(self.count(pattern, u32::MAX as usize)?)),
        }
    }

    pub fn optional_positive(&self, name: &str) -> Result<Option<f32>> {
        self.get(name).map(|_| self.positive(name)).transpose()
    }

    /// A positive number, in a setting that zero turns off.
    pub fn nonzero(&self, name: &str) -> Result<Option<f32>> {
        if self.get(name).is_some_and(|value| value.as_f64() == Some(0.0)) {
            return Ok(None);
        }
        self.optional_positive(name)
    }

    pub fn positive(&self, name: &str) -> Result<f32> {
        let number = self.get(name).and_then(Value::as_f64).map(|number| number as f32);
        number
            .filter(|number| number.is_normal() && *number > 0.0)
            .ok_or_else(|| self.invalid(name, "a positive number"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get(name).map_or(Some(false), Value::as_bool).ok_or_else(|| self.invalid(name, "true or false"))
    }

    pub fn string(&self, name: &str) -> Result<&str> {
        self.get(name).and_then(Value::as_str).ok_or_else(|| self.invalid(name, "a string"))
    }

    pub fn invalid(&self, name: &str, wanted: &str) -> Error {
        error!(BadFile, "{}; it must be {wanted}", self.describe(name))
    }

    pub fn unsupported(&self, name: &str, supported: &str) -> Error {
        error!(Unsupported, "{}, which is not supported; supported: {supported}", self.describe(name))
    }

    /// Refuses a setting unless it is absent or has the one value that is implemented.
    pub fn require(&self, name: &str, implemented: &Value) -> Result<()> {
        let is_same =
            |value: &Value| value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64());
        ensure!(self.get(name).is_none_or(is_same), Unsupported, "{}, which is not supported", self.describe(name));
        Ok(())
    }

    /// Settings that change the arithmetic in ways that most families do not implement, each with its harmless value.
    pub fn refuse_unimplemented(&self, implemented: &[&str]) -> Result<()> {
        let harmless = json!({
            "quantization_config": null,
            "mlp_bias": false,
            "partial_rotary_factor": 1,
            "rope_interleaved": false,
            "attn_logit_softcapping": 0,
            "final_logit_softcapping": 0,
            "attention_chunk_size": null,
            "use_bidirectional_attention": false,
            "is_causal": true,
            "num_local_experts": 0,
            "per_layer_config": null,
        });
        harmless
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !implemented.contains(&name.as_str()))
            .try_for_each(|(name, value)| self.require(name, value))
    }

    /// Only the settings that have been read count, so that editing any other leaves saved sessions valid.
    pub fn hash_used(&self, hasher: &mut blake3::Hasher) {
        for name in self.used.take() {
            hasher.update(json!([name, self.get(&name)]).to_string().as_bytes());
        }
    }

    fn describe(&self, name: &str) -> String {
        let spelling = self.spellings.iter().find(|(other, _)| *other == name).map_or(name, |(_, spelling)| spelling);
        format!("{spelling} is {:.100}", self.get(name).map_or("missing".to_owned(), Value::to_string))
    }
}
