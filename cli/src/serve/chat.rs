//! Gives what only a chat has, which is its messages, tools and template variables, the forms that `run` has.

use std::collections::HashSet;

use engine::{Engine, Prompt, Request};
use serde_json::{Map, Value, json};

use super::body::{Body, read};
use super::error::{ApiError, Result, ensure};

pub fn translate(body: &mut Body, engine: &Engine) -> Result<()> {
    let mut messages: Vec<Value> = body.require("messages")?;
    let mut last_old_call = String::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let Value::Object(message) = message else { continue };
        ensure!(message.get("audio").is_none_or(Value::is_null), "messages[{index}]: audio is not supported");
        translate_refusal(message);
        translate_old_call(message, index, &mut last_old_call);
        // vLLM's name.
        if let Some(reasoning) = take_member(message, "reasoning") {
            message.entry("reasoning_content").or_insert(reasoning);
        }
    }
    body.set("messages", messages);
    translate_variables(body, engine)?;
    translate_verbosity(body)?;
    translate_tools(body)
}

fn take_member(object: &mut Map<String, Value>, name: &str) -> Option<Value> {
    object.shift_remove(name).filter(|value| !value.is_null())
}

/// A refusal is something that the assistant has said.
fn translate_refusal(message: &mut Map<String, Value>) {
    let text_part = |text: Value| json!({"type": "text", "text": text});
    if let Some(Value::Array(parts)) = message.get_mut("content") {
        for part in parts.iter_mut().filter(|part| part["type"] == "refusal") {
            *part = text_part(part["refusal"].take());
        }
    }
    let Some(refusal) = take_member(message, "refusal") else { return };
    match message.entry("content").or_insert(Value::Null) {
        Value::Array(parts) => parts.push(text_part(refusal)),
        content @ Value::Null => *content = refusal,
        content => *content = json!([text_part(content.take()), text_part(refusal)]),
    }
}

/// Before OpenAI had tools, a message had one `function_call`, with no id, and the role `function` answered it.
fn translate_old_call(message: &mut Map<String, Value>, index: usize, last_id: &mut String) {
    if let Some(function) = take_member(message, "function_call") {
        *last_id = format!("call{index:05}");
        let call = json!({"id": last_id, "type": "function", "function": function});
        match message.entry("tool_calls").or_insert(Value::Null) {
            Value::Array(calls) => calls.push(call),
            calls => *calls = json!([call]),
        }
    }
    if message.get("role").is_some_and(|role| role == "function") {
        message.insert("role".into(), "tool".into());
        message.insert("tool_call_id".into(), last_id.as_str().into());
        let content = take_member(message, "content").unwrap_or("".into());
        message.insert("content".into(), content);
    }
}

/// Whether a chat's prompt changes when it has documents.
fn template_shows_documents(engine: &Engine) -> bool {
    let prompt_with = |documents: Value| {
        let chat = json!({"messages": [{"role": "user", "content": "Hello"}], "documents": documents});
        engine.prompt_tokens(Request { prompt: Prompt::ChatJson(chat.to_string()), ..Request::default() }).ok()
    };
    prompt_with(json!([{"doc_id": 1, "title": "A", "text": "B"}])) != prompt_with(json!([]))
}

fn translate_variables(body: &mut Body, engine: &Engine) -> Result<()> {
    let mut variables: Map<String, Value> = body.take("template_variables")?.unwrap_or_default();
    variables.extend(body.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    body.unnest("reasoning", &[("effort", "reasoning_effort"), ("enabled", "enable_thinking")])?;
    if let Some(thinks) = body.take::<bool>("enable_thinking")? {
        variables.entry("enable_thinking").or_insert(thinks.into());
    }
    if let Some(effort) = body.take::<String>("reasoning_effort")? {
        variables.entry("enable_thinking").or_insert((effort != "none").into());
        variables.insert("reasoning_effort".into(), effort.into());
    }
    if let Some(documents) = body.take::<Vec<Map<String, Value>>>("documents")? {
        ensure!(
            documents.is_empty() || template_shows_documents(engine),
            "this model's template does not show documents; put their text in a message"
        );
        variables.insert("documents".into(), json!(documents));
    }
    // A reply that continues a message has no opening anyway, and vLLM's clients have to send the two together.
    let continues = body.peek("continue_final_message")? == Some(true);
    if body.take("add_generation_prompt")? == Some(false) && !continues {
        variables.insert("add_generation_prompt".into(), false.into());
    }
    ensure!(
        body.take("add_special_tokens")? != Some(true),
        "add_special_tokens can only be false in a chat, whose template adds them"
    );
    body.set("template_variables", variables);
    Ok(())
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verbosity {
    Low,
    Medium,
    High,
}

/// No open model has such a setting, so it is asked in words.
fn translate_verbosity(body: &mut Body) -> Result<()> {
    let wish = match body.take("verbosity")? {
        None | Some(Verbosity::Medium) => return Ok(()),
        Some(Verbosity::Low) => "Answer briefly.",
        Some(Verbosity::High) => "Answer in detail.",
    };
    let state: Option<String> = body.take("state_message")?;
    body.set("state_message", state.map_or(wish.to_owned(), |state| format!("{state}\n{wish}")));
    Ok(())
}

fn translate_tools(body: &mut Body) -> Result<()> {
    if body.has("functions") {
        ensure!(!body.has("tools"), "send tools or functions, not both");
        body.rename("functions", "tools")?;
        // A message has room for one `function_call`.
        body.set("parallel_tool_calls", false);
    }
    body.rename("function_call", "tool_choice")?;
    let tools: Vec<Value> = body.take("tools")?.unwrap_or_default();
    let nest = |(index, tool)| nested_tool(&format!("tools[{index}]"), tool);
    let mut tools = tools.into_iter().enumerate().map(nest).collect::<Result<Vec<_>>>()?;
    let choice = match body.take::<Value>("tool_choice")?.unwrap_or("auto".into()) {
        choice if choice["type"] == "allowed_tools" => keep_allowed(&mut tools, choice)?,
        choice @ Value::Object(_) => nested_tool("tool_choice", choice)?,
        // Mistral's name, which LangChain uses too.
        choice if choice == "any" => "required".into(),
        choice => choice,
    };
    // Some clients always send these, with or without tools.
    if tools.is_empty() && (choice == "auto" || choice == "none") {
        body.remove("parallel_tool_calls");
        return Ok(());
    }
    body.set("tool_choice", choice);
    if !tools.is_empty() {
        body.set("tools", tools);
    }
    Ok(())
}

/// In a chat's shape, `{"type": "function", "function": {...}}`. `/v1/responses` and `functions` have the inner object.
fn nested_tool(path: &str, tool: Value) -> Result<Value> {
    let mut tool: Map<String, Value> = read(path, tool)?;
    let kind = tool.get("type").filter(|kind| !kind.is_null()).cloned().unwrap_or("function".into());
    ensure!(kind == "function", "{path} has the type {:.80}; only function tools are supported", kind.to_string());
    if tool.contains_key("function") {
        tool.insert("type".into(), kind);
        return Ok(tool.into());
    }
    tool.retain(|name, value| name != "type" && !value.is_null());
    Ok(json!({"type": kind, "function": tool}))
}

/// Leaves the tools that an `allowed_tools` choice lists, and returns its mode.
fn keep_allowed(tools: &mut Vec<Value>, mut choice: Value) -> Result<Value> {
    #[derive(serde::Deserialize)]
    struct Allowed {
        mode: Option<String>,
        tools: Vec<Value>,
    }
    let name_of = |tool: &Value| tool["function"]["name"].as_str().unwrap_or_default().to_owned();
    // A chat has them one level deeper than `/v1/responses` does.
    let allowed: Allowed = read("tool_choice", choice.get_mut("allowed_tools").map(Value::take).unwrap_or(choice))?;
    let offered: HashSet<String> = tools.iter().map(name_of).collect();
    let mut names = HashSet::new();
    for tool in allowed.tools {
        let name = name_of(&nested_tool("a tool of tool_choice", tool)?);
        if !offered.contains(&name) {
            return Err(ApiError::invalid(format!("tool_choice names {name:.80?}, which is not in tools")));
        }
        names.insert(name);
    }
    tools.retain(|tool| names.contains(&name_of(tool)));
    Ok(allowed.mode.as_deref().unwrap_or("auto").into())
}
