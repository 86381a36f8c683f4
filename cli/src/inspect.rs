//! `inspect`: what a model is and what it needs, without reading its weights.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde_json::json;

use crate::flags::EngineFlags;

#[derive(clap::Args)]
pub struct Inspect {
    /// Prints one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        let options = self.engine.options()?;
        let plan = engine::plan(&options)?;
        let description = engine::describe(&options)?;
        let info = &description.model;
        let mut output = io::stdout();
        if self.json {
            let model = json!({
                "name": info.name,
                "architecture": info.architecture,
                "kind": info.kind.name(),
                "parameters": info.parameters,
                "weight_type": info.weight_type.name(),
                "context_tokens": info.context_tokens,
                "vocabulary": description.vocabulary,
                "end_tokens": description.end_tokens,
                "has_chat_template": description.has_chat_template,
            });
            return Ok(writeln!(output, "{}", json!({"model": model, "plan": plan}))?);
        }
        let bytes = |count| HumanBytes(count).to_string();
        let layers = |count| format!("{count} of {}", plan.layers);
        let rows = [
            ("Model", info.name.clone()),
            ("  architecture", info.architecture.clone()),
            ("  kind", info.kind.name().into()),
            ("  parameters", format!("{} in {}", HumanCount(info.parameters), info.weight_type.name())),
            ("  context", format!("{} tokens", info.context_tokens)),
            ("  vocabulary", format!("{} tokens", description.vocabulary)),
            ("  chat template", if description.has_chat_template { "yes" } else { "no" }.into()),
            ("Memory", if plan.uses_vram == 1 { "VRAM" } else { "RAM" }.into()),
            ("  embeddings and head", bytes(plan.core_bytes)),
            ("  layers", bytes(plan.layer_bytes)),
            ("  scratch", bytes(plan.scratch_bytes)),
            (
                "  KV at most",
                format!("{} ({} slots of {} tokens)", bytes(plan.kv_bytes), plan.slots, plan.context_tokens),
            ),
            ("  total at most", bytes(plan.total_bytes)),
            ("Budget", bytes(plan.budget_bytes)),
            ("  minimum", bytes(plan.minimum_bytes)),
            ("  layers resident, idle", layers(plan.layers_fit_idle)),
            ("  layers resident, full", layers(plan.layers_fit_full)),
        ];
        for (name, value) in rows {
            writeln!(output, "{name:25}{value}")?;
        }
        Ok(())
    }
}
