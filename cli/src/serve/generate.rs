//! Runs the requests of a chat, a completion or a response, and answers whole or as a stream. A [`Writer`] gives the
//! answer the shape of its path.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{self, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use engine::{Completion, Event, Piece, Request};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::body::Body;
use super::dispatch::Running;
use super::error::{ApiError, Result};
use super::{Server, chat, settings};

/// What a reply has grown by.
#[derive(Clone, Copy)]
pub enum Delta<'a> {
    Reasoning(&'a str),
    Text(&'a str),
    /// A call begins.
    Call {
        id: &'a str,
        name: &'a str,
    },
    /// More of the latest call's arguments.
    Arguments(&'a str),
}

impl<'a> Delta<'a> {
    /// `begins_call` tells whether the piece is the first of a call.
    fn of_piece(piece: &'a Piece, begins_call: bool) -> impl Iterator<Item = Self> {
        let call =
            piece.call.as_ref().filter(|_| begins_call).map(|call| Self::Call { id: &call.id, name: &call.name });
        let text = match piece.call {
            Some(_) => Self::Arguments(&piece.text),
            None if piece.is_reasoning => Self::Reasoning(&piece.text),
            None => Self::Text(&piece.text),
        };
        call.into_iter().chain((!piece.text.is_empty()).then_some(text))
    }

    /// A whole reply, as if it had been streamed.
    pub fn of_reply(reply: &'a Completion) -> impl Iterator<Item = Self> {
        let reasoning = (!reply.reasoning.is_empty()).then_some(Self::Reasoning(&reply.reasoning));
        let text = (!reply.text.is_empty()).then_some(Self::Text(&reply.text));
        reasoning.into_iter().chain(text).chain(Self::of_calls(reply))
    }

    fn of_calls(reply: &'a Completion) -> impl Iterator<Item = Self> {
        let calls = reply.tool_calls.iter();
        calls.flat_map(|call| [Self::Call { id: &call.id, name: &call.name }, Self::Arguments(&call.arguments)])
    }
}

/// `place` is a request's place among those of the submission, and `index` a reply's among the `n` of its request.
pub trait Writer: Send + 'static {
    fn whole(self, completions: &[Completion]) -> Value;
    fn delta(&mut self, place: usize, index: usize, delta: Delta) -> Vec<sse::Event>;
    fn ending(&mut self, place: usize, completion: &Completion) -> Vec<sse::Event>;
    /// The last events of a stream, once every request has ended or one has failed.
    fn closing(&mut self, failure: Option<ApiError>) -> Vec<sse::Event>;
}

/// An HTTP request, read but not yet submitted.
pub struct Submission {
    pub requests: Vec<Request>,
    pub delivery: Delivery,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    pub streams: bool,
    has_reasoning: bool,
}

impl Delivery {
    pub fn take(body: &mut Body) -> Result<Self> {
        Ok(Self {
            streams: body.take("stream")?.unwrap_or(false),
            has_reasoning: body.take("include_reasoning")?.unwrap_or(true),
        })
    }

    fn leave_out_unwanted(self, completion: &mut Completion) {
        if !self.has_reasoning {
            completion.reasoning.clear();
            for other in &mut completion.others {
                other.reasoning.clear();
            }
        }
    }
}

impl Submission {
    pub fn of_chat(server: &Server, mut body: Body) -> Result<Self> {
        let delivery = Delivery::take(&mut body)?;
        chat::translate(&mut body, &server.dispatch.engine)?;
        settings::translate(&mut body, &server.dispatch.engine, None)?;
        Ok(Self { requests: vec![body.into_request(server)?], delivery })
    }

    /// Each request's prompt, as the model would see it.
    pub async fn prompt_tokens(self, server: &Arc<Server>) -> Result<Vec<Vec<u32>>> {
        server
            .tokenizing(|engine| self.requests.into_iter().map(|request| engine.prompt_tokens(request)).collect())
            .await
    }

    pub async fn answer(self, server: &Arc<Server>, mut writer: impl Writer) -> Result<Response> {
        let Self { mut requests, delivery } = self;
        if !delivery.streams {
            let mut completions = Running::submit(server, requests)?.completions().await?;
            for completion in &mut completions {
                delivery.leave_out_unwanted(completion);
            }
            return Ok(Json(writer.whole(&completions)).into_response());
        }
        for request in &mut requests {
            request.stream = true;
            request.stream_tool_calls = true;
            request.stream_reasoning = delivery.has_reasoning;
        }
        let mut running = Running::submit(server, requests)?;
        // The status waits for the first event, so that a prompt that is refused gets its own.
        let first = running.next().await?;
        let later = stream::unfold(Some(running), async |running| {
            let mut running = running?;
            let next = running.next().await;
            let goes_on = matches!(next, Ok(Some(_)));
            Some((next, goes_on.then_some(running)))
        });
        let mut begun_calls = HashSet::new();
        let events = stream::iter([Ok(first)]).chain(later).flat_map(move |next| {
            stream::iter(match next {
                Ok(Some((place, Event::Piece(piece)))) => {
                    let begins_call =
                        piece.call.as_ref().is_some_and(|call| begun_calls.insert((place, piece.index, call.index)));
                    let deltas = Delta::of_piece(&piece, begins_call);
                    deltas.flat_map(|delta| writer.delta(place, piece.index, delta)).collect()
                }
                Ok(Some((place, Event::Completed(completion)))) => writer.ending(place, &completion),
                Ok(None) => writer.closing(None),
                Err(error) => writer.closing(Some(error)),
            })
        });
        Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response())
    }
}
