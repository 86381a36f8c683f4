//! Rotary frequencies from a config, in its old and new spellings, computed in f32 as transformers does.

use std::f32::consts::TAU;

use serde_json::{Value, json};

use super::config::Config;
use super::program::ShortContext;
use super::{MAX_CONTEXT_TOKENS, QueryGrowth, Rope};
use crate::Result;

/// Where a model with one rotation describes it, in the old spelling and the new.
pub const OBJECTS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const QUERY_GROWTH: &str = "llama_4_scaling_beta";
const KNOWN_FIELDS: &[&str] = &[
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    ORIGINAL_CONTEXT,
    "partial_rotary_factor",
    // transformers ignores these four.
    "finetuned",
    "max_position_embeddings",
    "apply_yarn_scaling",
    "attn_factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    "short_factor",
    "long_factor",
    // Text has one position on every axis, so how an image's axes share the frequencies does not matter.
    "mrope_section",
    "mrope_interleaved",
];

/// Where a rotation's settings are.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The first of these that the config has is read.
    pub objects: &'a [&'a str],
    /// The base, unless that object gives its own.
    pub theta: &'a str,
    /// The rotated elements of a head, as GGUF gives them.
    pub size: &'a str,
    pub head_size: usize,
    /// Whether the family can rotate only the start of a head.
    pub may_be_partial: bool,
    /// Whether the family's queries can grow with their position.
    pub may_grow_queries: bool,
}

impl<'a> Source<'a> {
    pub fn new(objects: &'a [&'a str], head_size: usize) -> Self {
        Self {
            objects,
            theta: "rope_theta",
            size: "rotary_dim",
            head_size,
            may_be_partial: false,
            may_grow_queries: false,
        }
    }
}

/// An object of rope settings, which may be absent.
struct Settings<'a> {
    config: &'a Config,
    object: &'a str,
}

impl<'a> Settings<'a> {
    fn new(config: &'a Config, objects: &[&'a str]) -> Self {
        Self {
            config,
            object: objects.iter().copied().find(|object| config.get(object).is_some()).unwrap_or(objects[0]),
        }
    }

    fn name(&self, field: &str) -> String {
        format!("{}.{field}", self.object)
    }

    /// The field's name if it is there, and otherwise `other`.
    fn name_or(&self, field: &str, other: &str) -> String {
        Some(self.name(field)).filter(|name| self.config.get(name).is_some()).unwrap_or_else(|| other.to_owned())
    }

    fn number(&self, field: &str) -> Result<f32> {
        self.config.positive(&self.name(field))
    }

    fn optional(&self, field: &str) -> Result<Option<f32>> {
        self.config.optional_positive(&self.name(field))
    }

    /// Zero turns such a field off.
    fn nonzero(&self, field: &str) -> Result<Option<f32>> {
        self.config.nonzero(&self.name(field))
    }

    /// The setting that holds the type.
    fn kind_name(&self) -> String {
        self.name_or("rope_type", &self.name("type"))
    }

    fn kind(&self) -> Result<&str> {
        let name = self.kind_name();
        let kind = self.config.get(&name).map_or(Ok("default"), |_| self.config.string(&name))?;
        // Early Phi-3 checkpoints have other names for LongRoPE.
        let is_long = self.config.get(&self.name("long_factor")).is_some() && ["su", "yarn"].contains(&kind);
        Ok(if is_long { "longrope" } else { kind })
    }

    /// As in transformers, the config's own setting wins over the object's.
    fn original_context(&self) -> Result<usize> {
        let own = self.config.optional_count(ORIGINAL_CONTEXT, MAX_CONTEXT_TOKENS)?;
        own.map_or_else(
            || self.config.count(&self.name_or(ORIGINAL_CONTEXT, "max_position_embeddings"), MAX_CONTEXT_TOKENS),
            Ok,
        )
    }

    fn stretch(&self) -> Result<f32> {
        let by_context = self.config.positive("max_position_embeddings")? / self.original_context()? as f32;
        Ok(self.optional("factor")?.unwrap_or(by_context))
    }

    fn llama3(&self, rope: &mut Rope) -> Result<()> {
        let factor = self.number("factor")?;
        let context = self.number(ORIGINAL_CONTEXT)?;
        let low = self.number("low_freq_factor")?;
        let high = self.number("high_freq_factor")?;
        for frequency in &mut rope.frequencies {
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
        Ok(())
    }

    fn yarn(&self, theta: f32, rope: &mut Rope) -> Result<()> {
        let factor = self.stretch()?;
        let context = self.original_context()?;
        let pairs = rope.frequencies.len() as f64;
        let pair_with =
            |turns: f32| pairs * libm::log(context as f64 / f64::from(turns * TAU)) / libm::log(theta.into());
        let mut low = pair_with(self.optional("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(self.optional("beta_slow")?.unwrap_or(1.0));
        if self.config.get(&self.name("truncate")).is_none() || self.config.flag(&self.name("truncate"))? {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0) as f32;
        let high = high.min(2.0 * pairs - 1.0) as f32;
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let scaled = ((pair as f32 - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
            *frequency = scaled * *frequency / factor + (1.0 - scaled) * *frequency;
        }
        let magnitude_with = |weight: f32| 0.1 * weight * libm::logf(factor.max(1.0)) + 1.0;
        let magnitude = match self.nonzero("mscale")?.zip(self.nonzero("mscale_all_dim")?) {
            Some((weight, cancelled_weight)) => magnitude_with(weight) / magnitude_with(cancelled_weight),
            None => magnitude_with(1.0),
        };
        rope.magnitude = self.optional("attention_factor")?.unwrap_or(magnitude);
        Ok(())
    }

    /// GGUF has the rate outside the rope's settings.
    fn query_growth(&self) -> Result<Option<QueryGrowth>> {
        let Some(rate) = self.config.nonzero(&self.name_or(QUERY_GROWTH, "query_growth_rate"))? else {
            return Ok(None);
        };
        Ok(Some(QueryGrowth { rate, period_tokens: self.original_context()? as u32 }))
    }

    fn long_rope(&self, rope: &mut Rope) -> Result<()> {
        let context = self.original_context()?;
        let pairs = rope.frequencies.len();
        let [short, long] = ["short_factor", "long_factor"].map(|field| {
            if self.config.get(&self.name(field)).and_then(Value::as_array).is_none_or(|list| list.len() != pairs) {
                return Err(self.config.invalid(&self.name(field), &format!("a list of {pairs} numbers")));
            }
            (0..pairs).map(|pair| self.number(&format!("{field}.{pair}"))).collect::<Result<Vec<_>>>()
        });
        split_by_context(rope, [&short?, &long?], context);
        let magnitude = (1.0 + libm::logf(self.stretch()?.max(1.0)) / libm::logf(context as f32)).sqrt();
        rope.magnitude = self.optional("attention_factor")?.unwrap_or(magnitude);
        Ok(())
    }
}

pub fn divided(frequencies: &[f32], divisors: &[f32]) -> Vec<f32> {
    frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect()
}

/// LongRoPE: one set of divisors for contexts of up to `tokens`, and another for longer ones.
pub fn split_by_context(rope: &mut Rope, [short, long]: [&[f32]; 2], tokens: usize) {
    rope.short = Some(ShortContext { frequencies: divided(&rope.frequencies, short), most_tokens: tokens });
    rope.frequencies = divided(&rope.frequencies, long);
}

/// Turning YaRN on lengthens the context, also where the config still gives the original one.
pub fn context_tokens(config: &Config) -> Result<usize> {
    let settings = Settings::new(config, &OBJECTS);
    let given = config.count("max_position_embeddings", MAX_CONTEXT_TOKENS)?;
    if settings.kind()? != "yarn" {
        return Ok(given);
    }
    Ok(((settings.stretch()? * settings.original_context()? as f32) as usize).clamp(given, MAX_CONTEXT_TOKENS))
}

pub fn read(config: &Config, source: Source) -> Result<Rope> {
    let settings = Settings::new(config, source.objects);
    let kind_name = settings.kind_name();
    let kind = settings.kind()?;
    let share_name = settings.name_or("partial_rotary_factor", "partial_rotary_factor");
    let share = config.get(&share_name).map_or(Some(1.0), Value::as_f64).filter(|share| (0.0..=1.0).contains(share));
    let rotated = (share.ok_or_else(|| config.invalid(&share_name, "from 0 to 1"))? * source.head_size as f64) as usize;
    let size = if kind == "proportional" {
        source.head_size
    } else if source.may_be_partial {
        config.optional_count(source.size, source.head_size)?.unwrap_or(rotated)
    } else {
        config.require(&share_name, &json!(1))?;
        config.require(source.size, &source.head_size.into())?;
        source.head_size
    };
    if size == 0 || !size.is_multiple_of(2) {
        return Err(
            config.invalid(&share_name, &format!("such that an even part of a head turns, not {size} elements"))
        );
    }

    let theta = config.positive(&settings.name_or("rope_theta", source.theta))?;
    let frequency = |pair: usize| 1.0 / libm::powf(theta, (2 * pair) as f32 / size as f32);
    let mut rope = Rope::new((0..size / 2).map(frequency).collect());
    if source.may_grow_queries {
        rope.query_growth = settings.query_growth()?;
    }
    match kind {
        "default" => {}
        "linear" => rope.frequencies = divided(&rope.frequencies, &vec![settings.number("factor")?; size]),
        "proportional" => {
            rope.frequencies[rotated / 2..].fill(0.0);
            rope.frequencies = divided(&rope.frequencies, &vec![settings.optional("factor")?.unwrap_or(1.0); size]);
        }
        "llama3" => settings.llama3(&mut rope)?,
        "yarn" => settings.yarn(theta, &mut rope)?,
        "longrope" => settings.long_rope(&mut rope)?,
        _ => return Err(config.unsupported(&kind_name, "default, linear, llama3, yarn, longrope, proportional")),
    }
    if let Some(object) = config.get(settings.object) {
        let fields = object.as_object().ok_or_else(|| config.invalid(settings.object, "an object"))?;
        let is_known =
            |field: &str| KNOWN_FIELDS.contains(&field) || (source.may_grow_queries && field == QUERY_GROWTH);
        for field in fields.keys().filter(|field| !is_known(field)) {
            config.require(&settings.name(field), &Value::Null)?;
        }
    }
    Ok(rope)
}
