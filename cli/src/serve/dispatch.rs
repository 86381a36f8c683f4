//! Steps the engine, and carries each request's text and completion to the connection that asked for it.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use axum::http::StatusCode;
use engine::{Completion, Engine, Finish, Piece, Request, RequestId};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::Server;
use super::error::{ApiError, Result, ensure};
use super::metrics::Metrics;

pub enum Event {
    Piece(Piece),
    Ended(Box<Completion>),
}

#[derive(Default)]
struct Open {
    /// With each request's place among those that were submitted together.
    listeners: HashMap<RequestId, (usize, UnboundedSender<(usize, Event)>)>,
    is_closed: bool,
}

pub struct Dispatch {
    pub engine: Engine,
    capacity: usize,
    open: Mutex<Open>,
    changed: Condvar,
}

impl Dispatch {
    pub fn new(engine: Engine) -> Self {
        let stats = engine.stats();
        let capacity = (stats.slots + stats.queue_capacity) as usize;
        Self { engine, capacity, open: Mutex::default(), changed: Condvar::new() }
    }

    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().expect("no thread has panicked")
    }

    /// Cancels every request, and refuses new ones.
    pub fn close(&self) {
        let mut open = self.open();
        open.is_closed = true;
        open.listeners.keys().for_each(|&id| _ = self.engine.cancel(id));
        self.changed.notify_one();
    }

    pub fn step_until_closed(&self, budget: Option<Duration>, metrics: &Metrics) -> anyhow::Result<()> {
        loop {
            let stepped = crate::run::step(&self.engine, budget);
            let had_requests = self.deliver(metrics);
            stepped?;
            // The engine gives memory back in steps that find no request.
            if !had_requests && self.engine.stats().memory_pending == 0 {
                let is_idle = |open: &mut Open| open.listeners.is_empty() && !open.is_closed;
                if self.changed.wait_while(self.open(), is_idle).expect("no thread has panicked").listeners.is_empty() {
                    return Ok(());
                }
            }
        }
    }

    /// Returns whether any request was open.
    fn deliver(&self, metrics: &Metrics) -> bool {
        let mut open = self.open();
        let had_requests = !open.listeners.is_empty();
        // Completions are taken first and sent last, so that no piece comes after its own.
        let completions: Vec<_> = std::iter::from_fn(|| self.engine.poll_completed()).collect();
        while let Some(piece) = self.engine.poll_text() {
            let (place, listener) = &open.listeners[&piece.id];
            let _ = listener.send((*place, Event::Piece(piece)));
        }
        for completion in completions {
            metrics.count_completion(&completion);
            let (place, listener) = open.listeners.remove(&completion.id).expect("submitting holds the same lock");
            let _ = listener.send((place, Event::Ended(completion.into())));
        }
        had_requests
    }
}

/// The requests of one HTTP request. Dropping it, as a closed connection does, cancels those that have not ended.
pub struct Running {
    server: Arc<Server>,
    ids: Vec<RequestId>,
    events: UnboundedReceiver<(usize, Event)>,
}

impl Running {
    /// Takes all of the requests or none.
    pub fn submit(server: &Arc<Server>, requests: Vec<Request>) -> Result<Self> {
        let (dispatch, count, (listener, events)) = (&server.dispatch, requests.len(), mpsc::unbounded_channel());
        let capacity = dispatch.capacity;
        ensure!(count <= capacity, "{count} prompts can never fit; the slots and the queue hold {capacity}");
        let mut running = Self { server: server.clone(), ids: Vec::new(), events };
        let mut open = dispatch.open();
        if open.is_closed {
            return Err(stopping());
        }
        dispatch.changed.notify_one();
        for (place, request) in requests.into_iter().enumerate() {
            let id = dispatch.engine.submit(request)?;
            open.listeners.insert(id, (place, listener.clone()));
            running.ids.push(id);
        }
        Ok(running)
    }

    /// The next event, with its request's place; `None` once all have ended.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        let next = self.events.recv().await;
        if let Some((_, Event::Ended(completion))) = &next {
            for reply in super::reply::replies(completion) {
                match &reply.finish {
                    Finish::Failed(error) => return Err(error.clone().into()),
                    Finish::Cancelled => return Err(stopping()),
                    _ => {}
                }
            }
        }
        Ok(next)
    }

    /// In the order of the requests.
    pub async fn completions(mut self) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        while let Some((_, event)) = self.next().await? {
            if let Event::Ended(completion) = event {
                completions.push(*completion);
            }
        }
        completions.sort_by_key(|completion| completion.id);
        Ok(completions)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.ids.iter().for_each(|&id| _ = self.server.dispatch.engine.cancel(id));
    }
}

fn stopping() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
}
