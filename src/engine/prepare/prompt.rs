//! Turns a request's prompt, after any session's history, into the tokens that the model will see.

use serde_json::Value;

use crate::Result;
use crate::engine::Shared;
use crate::engine::request::{Prompt, Request};
use crate::engine::session::History;
use crate::error::{ensure, error};
use crate::text::{Chat, Encode};
use crate::tools::{ToolChoice, Tools, Toolset, encode_chat};

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// `None` for raw text or tokens.
    pub chat: Option<EncodedChat>,
}

pub struct EncodedChat {
    /// The session's and the request's, with those that were dropped.
    pub messages: Vec<Value>,
    pub dropped_messages: usize,
    pub toolset: Option<Toolset>,
}

impl Shared {
    /// Takes the prompt and any tools out of the request.
    pub fn encode(&self, request: &mut Request, history: Option<&History>) -> Result<Encoded> {
        let empty = History::default();
        let history = history.unwrap_or(&empty);
        let new_tokens = match std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())) {
            Prompt::Chat(chat) => return self.encode_chat(request, chat, history),
            Prompt::ChatJson(json) => return self.encode_chat(request, parse_chat(&json)?, history),
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                let options = Encode { add_start: history.tokens.is_empty(), parse_special: request.parse_special };
                let mut tokens = self.text.encode(&text, options)?;
                if request.embedding.is_some() {
                    tokens.extend(self.text.closing_tokens());
                }
                tokens
            }
        };
        ensure!(history.messages.is_empty(), InvalidArgument, "this session is a chat; send it messages");
        let mut tokens = [&history.tokens[..], &new_tokens].concat();
        if request.truncate && request.embedding.is_some() {
            self.truncate(&mut tokens);
        }
        Ok(Encoded { tokens, chat: None })
    }

    fn encode_chat(&self, request: &mut Request, mut chat: Chat, history: &History) -> Result<Encoded> {
        let is_raw = history.messages.is_empty() && !history.tokens.is_empty();
        ensure!(!is_raw, InvalidArgument, "this session holds raw text; send it text or tokens");
        ensure!(!chat.messages.is_empty(), InvalidArgument, "the prompt is empty: a chat needs at least one message");
        chat.messages.splice(..0, history.messages.iter().cloned());

        let tools = take_tools(request, &mut chat)?;
        let toolset = tools.map(|tools| Toolset::new(tools, &self.text)).transpose()?.flatten();
        let encode = |chat: &Chat| encode_chat(chat, toolset.as_ref(), &self.text);

        let context = self.sizes.context_tokens;
        let mut shortened = Shortened { tokens: encode(&chat)?, dropped_messages: 0 };
        let reply_tokens = if request.only_reads() { Some(0) } else { request.max_tokens };
        let room = context - reply_tokens.unwrap_or(context / 4).min(context / 2);
        let length = shortened.tokens.len();
        if request.drop_old_turns && length > room {
            // Dropping a quarter of the context at a time keeps the cut still, and the cache useful, for many turns.
            let wanted = length.saturating_sub((length - room).next_multiple_of(context.div_ceil(4)));
            shortened = drop_old_turns(encode, &chat, wanted)?.unwrap_or(shortened);
        }
        let Shortened { tokens, dropped_messages } = shortened;
        Ok(Encoded { tokens, chat: Some(EncodedChat { messages: chat.messages, dropped_messages, toolset }) })
    }
}

struct Shortened {
    tokens: Vec<u32>,
    dropped_messages: usize,
}

/// They are the request's own, or among the chat's variables as in a request to OpenAI.
fn take_tools(request: &mut Request, chat: &mut Chat) -> Result<Option<Tools>> {
    let [tools, choice, parallel] =
        ["tools", "tool_choice", "parallel_tool_calls"].map(|name| chat.variables.remove(name).unwrap_or_default());
    let choice = ToolChoice::from_json(&choice)?;
    if tools.is_null() {
        ensure!(
            matches!(choice, ToolChoice::Auto | ToolChoice::None),
            InvalidArgument,
            "tool_choice needs tools beside it"
        );
        return Ok(request.tools.take());
    }
    ensure!(request.tools.is_none(), InvalidArgument, "there are tools in both the request and its chat");
    Ok(Some(Tools { json: tools.to_string(), choice, parallel: parallel != false }))
}

fn parse_chat(json: &str) -> Result<Chat> {
    let json = json.trim_start_matches('\u{feff}');
    let value =
        crate::json::read(json, "the chat", |cause| error!(InvalidArgument, "the chat is not valid JSON: {cause}"))?;
    let (messages, variables) = match value {
        Value::Object(mut variables) => (variables.remove("messages").unwrap_or_default(), variables),
        messages => (messages, Default::default()),
    };
    let Value::Array(messages) = messages else {
        return Err(error!(InvalidArgument, "a chat must be a list of messages, or an object with one as `messages`"));
    };
    Ok(Chat { messages, variables })
}

/// Drops the fewest turns that bring the chat to `wanted` tokens, but never the system prompt or the last turn.
fn drop_old_turns(encode: impl Fn(&Chat) -> Result<Vec<u32>>, chat: &Chat, wanted: usize) -> Result<Option<Shortened>> {
    let role = |index: usize| chat.messages[index]["role"].as_str();
    let system =
        (0..chat.messages.len()).take_while(|&index| matches!(role(index), Some("system" | "developer"))).count();
    let turn_starts: Vec<usize> =
        (system + 1..chat.messages.len()).filter(|&index| role(index) == Some("user")).collect();
    let encode_from = |start: usize| {
        let messages = [&chat.messages[..system], &chat.messages[start..]].concat();
        encode(&Chat { messages, variables: chat.variables.clone() })
    };
    let too_long = turn_starts.partition_point(|&start| encode_from(start).is_ok_and(|tokens| tokens.len() > wanted));
    let start = turn_starts.get(too_long).or(turn_starts.last());
    start.map(|&start| Ok(Shortened { tokens: encode_from(start)?, dropped_messages: start - system })).transpose()
}
