//! Rotary frequencies from a config, in its old and new spellings, computed in f32 as transformers does.

use std::f32::consts::TAU;

use serde_json::{Value, json};

use super::Rope;
use super::config::Config;
use crate::Result;

const KNOWN_FIELDS: [&str; 9] = [
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "finetuned",
];

/// Reads the first of the `objects` that the config has; the base is `theta` unless that object gives its own.
pub fn read(config: &Config, objects: &[&str], theta: &str, head_size: usize) -> Result<Rope> {
    let object = objects.iter().copied().find(|object| config.get(object).is_some());
    let given =
        |field: &str| object.map(|object| format!("{object}.{field}")).filter(|name| config.get(name).is_some());
    let theta = config.positive(given("rope_theta").as_deref().unwrap_or(theta))?;
    let frequency = |pair: usize| 1.0 / libm::powf(theta, (2 * pair) as f32 / head_size as f32);
    let mut frequencies: Vec<f32> = (0..head_size / 2).map(frequency).collect();
    let Some(object) = object else { return Ok(Rope { frequencies, magnitude: 1.0 }) };

    let number = |field: &str| config.positive(&format!("{object}.{field}"));
    if let Some(kind) = given("rope_type").or_else(|| given("type")) {
        match config.string(&kind)? {
            "default" => {}
            "linear" => {
                let factor = number("factor")?;
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            "llama3" => {
                let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                for frequency in &mut frequencies {
                    let turns = context / (TAU / *frequency);
                    let kept = if turns >= high {
                        1.0
                    } else if turns <= low {
                        0.0
                    } else {
                        (turns - low) / (high - low)
                    };
                    *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
                }
            }
            _ => return Err(config.unsupported(&kind, "default, linear, llama3")),
        }
    }
    let fields = config.get(object).and_then(Value::as_object).ok_or_else(|| config.invalid(object, "an object"))?;
    for field in fields.keys().filter(|field| !KNOWN_FIELDS.contains(&field.as_str())) {
        config.require(&format!("{object}.{field}"), &Value::Null)?;
    }
    config.require(&format!("{object}.partial_rotary_factor"), &json!(1))?;
    Ok(Rope { frequencies, magnitude: 1.0 })
}
