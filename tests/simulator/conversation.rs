//! What a session must hold, kept in plain lists, so that a turn can be run alone as one whole request.

use engine::text::{Chat, Encode};
use engine::{Completion, Engine, Finish, Prompt, Request, RequestId, SessionId, ToolCall, ToolChoice};
use serde_json::{Value, json};

use crate::requests::Form;

/// The messages after the persona, and how many of them there were after each turn.
#[derive(Clone, Default)]
pub struct Lines {
    pub messages: Vec<Value>,
    pub turns: Vec<usize>,
}

impl Lines {
    pub fn add_turn(&mut self, message: Option<Value>) {
        self.messages.extend(message);
        self.turns.push(self.messages.len());
    }

    /// The last reply's calls that have no result.
    pub fn open_calls(&self) -> Vec<Value> {
        let Some(reply) = self.messages.iter().rposition(|message| message["role"] != "tool") else {
            return Vec::new();
        };
        let results = self.messages.len() - reply - 1;
        self.messages[reply]["tool_calls"].as_array().into_iter().flatten().skip(results).cloned().collect()
    }

    fn reopen_last(&mut self) -> Value {
        let last = self.messages.pop().unwrap();
        self.turns.retain(|&end| end <= self.messages.len());
        last
    }
}

/// A chat's latest turn, from which the history can be made with any reply.
#[derive(Clone)]
pub struct ChatTurn {
    pub request: RequestId,
    lines: Lines,
    begun: Option<Value>,
    pub added: Vec<Value>,
    persona: Vec<Value>,
    persona_before: Vec<Value>,
    /// Whether it has failed, or is still to be polled.
    pub may_be_refused: bool,
}

#[derive(Clone, Default)]
pub struct Conversation {
    pub persona: Vec<Value>,
    pub lasting_persona: usize,
    pub lines: Lines,
    /// For raw text, the tokens after each turn.
    pub raw_turns: Vec<Vec<u32>>,
    pub state: String,
    pub settings: Option<Request>,
    pub latest: Option<ChatTurn>,
    /// The request that keeps it busy.
    pub request: Option<RequestId>,
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn messages_of(prompt: &Prompt) -> Option<Vec<Value>> {
    match prompt {
        Prompt::Chat(chat) => Some(chat.messages.clone()),
        Prompt::ChatJson(json) => Some(serde_json::from_str(json).unwrap()),
        Prompt::Text(_) | Prompt::Tokens(_) => None,
    }
}

/// A request with `after_tool_results`, as one without it would say the same.
pub fn spell_out(mut request: Request) -> Request {
    if !request.after_tool_results {
        return request;
    }
    if let Some(tools) = request.tools.as_mut().filter(|tools| tools.choice != ToolChoice::None) {
        tools.choice = ToolChoice::Auto;
    }
    let prompt = Request::default().prompt;
    Request { prompt, system_message: None, reply_start: None, after_tool_results: false, ..request }
}

fn assistant_message(reply: &Completion) -> Value {
    let mut message = message("assistant", &reply.text);
    if !reply.reasoning.is_empty() {
        message["reasoning_content"] = json!(reply.reasoning);
    }
    if !reply.tool_calls.is_empty() {
        message["content"] = json!(reply.text.trim_end());
        message["tool_calls"] = reply.tool_calls.iter().map(ToolCall::to_json).collect();
    }
    message
}

impl Conversation {
    /// As a fork or a save has it.
    pub fn copy(&self) -> Self {
        Self { latest: None, request: None, ..self.clone() }
    }

    pub fn messages(&self) -> Vec<Value> {
        [&self.persona[..], &self.lines.messages].concat()
    }

    pub fn turns(&self) -> usize {
        self.lines.turns.len() + self.raw_turns.len()
    }

    pub fn is_raw(&self) -> bool {
        let runs_on_raw_text = self.request.is_some() && self.latest.is_none();
        runs_on_raw_text || !self.raw_turns.is_empty()
    }

    pub fn form(&self) -> Option<Form> {
        let has_tools = self.settings.as_ref().is_some_and(|settings| settings.tools.is_some());
        let is_chat = self.turns() > 0 || !self.persona.is_empty() || !self.state.is_empty() || has_tools;
        if self.is_raw() { Some(Form::Raw) } else { is_chat.then_some(Form::Chat) }
    }

    pub fn set_persona(&mut self, persona: Vec<Value>) {
        if let Some(turn) = &mut self.latest {
            turn.persona = persona.clone();
            turn.persona_before = persona.clone();
        }
        self.lasting_persona = persona.len();
        self.persona = persona;
    }

    /// The turn as it stands before its reply. `None` for raw text.
    pub fn chat_turn(&self, request: &Request) -> Option<ChatTurn> {
        let mut new = messages_of(&request.prompt)?;
        let mut lines = self.lines.clone();
        let mut persona = self.persona.clone();
        if request.regenerate {
            lines.reopen_last();
        }
        if lines.messages.is_empty() && new.first().is_some_and(|first| first["role"] == "system") {
            if lines.turns.is_empty() {
                persona.truncate(self.lasting_persona);
            }
            persona.push(new.remove(0));
        }
        if let Some(text) = &request.system_message {
            persona = vec![message("system", text)];
        }
        lines.messages.extend(new);
        let given = request.reply_start.as_deref().map(|text| message("assistant", text));
        let begun = given.or_else(|| request.continue_final_message.then(|| lines.reopen_last()));
        let persona_before = self.persona.clone();
        let added = Vec::new();
        Some(ChatTurn { request: RequestId(0), lines, begun, added, persona, persona_before, may_be_refused: true })
    }

    /// The same request without a session.
    pub fn whole(&self, request: &Request, engine: &Engine) -> Request {
        let Some(turn) = self.chat_turn(request) else {
            let prompt = match (self.raw_turns.last(), &request.prompt) {
                (None, prompt) => prompt.clone(),
                (Some(before), Prompt::Tokens(tokens)) => Prompt::Tokens([&before[..], tokens].concat()),
                (Some(before), Prompt::Text(text)) => {
                    Prompt::Tokens([before.clone(), engine.tokenize(text, Encode::default()).unwrap()].concat())
                }
                (Some(_), _) => unreachable!("a session keeps its form"),
            };
            return Request { prompt, ..request.clone() };
        };
        let messages = [&turn.persona[..], &turn.lines.messages, turn.begun.as_slice()].concat();
        Request {
            prompt: Prompt::Chat(Chat { messages, ..Chat::default() }),
            system_message: None,
            state_message: Some(request.state_message.clone().unwrap_or(self.state.clone())),
            reply_start: None,
            continue_final_message: turn.begun.is_some(),
            regenerate: false,
            ..request.clone()
        }
    }

    pub fn begin_turn(&mut self, id: RequestId, request: &Request) {
        self.latest = self.chat_turn(request).map(|turn| ChatTurn { request: id, ..turn });
        self.request = Some(id);
        if let Some(turn) = &self.latest {
            self.persona = turn.persona.clone();
        }
    }

    pub fn keep_turn(&mut self, reply: Option<Value>) {
        let turn = self.latest.as_ref().unwrap();
        let mut last = turn.begun.clone().or(reply.clone());
        if let (Some(last), Some(begun), Some(reply)) = (&mut last, &turn.begun, &reply) {
            last["content"] = json!([&begun["content"], &reply["content"]].map(|text| text.as_str().unwrap()).concat());
            if !reply["tool_calls"].is_null() {
                last["tool_calls"] = reply["tool_calls"].clone();
            }
        }
        self.lines = turn.lines.clone();
        self.lines.add_turn(last);
        for message in &turn.added {
            self.lines.add_turn(Some(message.clone()));
        }
        self.persona = turn.persona.clone();
        self.request = None;
    }

    /// Only a reply that ended by itself adds a turn.
    pub fn end_turn(&mut self, completion: &Completion) {
        if let Some(turn) = self.latest.as_mut().filter(|turn| turn.request == completion.id) {
            turn.may_be_refused = matches!(completion.finish, Finish::Failed(_)) && completion.tokens.is_empty();
        }
        if self.request.take_if(|id| *id == completion.id).is_none() {
            return;
        }
        match (&completion.finish, &self.latest) {
            (Finish::Failed(_), Some(turn)) => self.persona = turn.persona_before.clone(),
            (finish, _) if !finish.is_complete() => {}
            (_, Some(_)) => self.keep_turn((!completion.tokens.is_empty()).then(|| assistant_message(completion))),
            (_, None) => self.raw_turns.push([&completion.prompt_tokens[..], &completion.tokens].concat()),
        }
    }

    #[track_caller]
    pub fn assert_is_held_by(&self, engine: &Engine, id: SessionId) {
        let info = engine.session_info(id).unwrap();
        assert_eq!(info.turns, self.turns(), "the turns of {id:?}");
        assert_eq!((info.messages, &info.state_message), (self.messages(), &self.state), "{id:?}");
        if let Some(tokens) = self.raw_turns.last() {
            assert_eq!(&info.tokens, tokens, "{id:?}");
        }
        assert_eq!(engine.session_status(id).unwrap().is_busy, self.request.is_some(), "{id:?}");
    }
}
