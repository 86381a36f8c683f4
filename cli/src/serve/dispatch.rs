//! Steps the engine while it has requests, and gives each connection the replies that it has asked for.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use axum::http::StatusCode;
use engine::{Completion, Engine, Event, Finish, Reply, Request, RequestId};
use futures_util::StreamExt;
use futures_util::stream::SelectAll;

use super::Server;
use super::error::{ApiError, Result, ensure};

#[derive(Default)]
struct Open {
    requests: HashSet<RequestId>,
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
        open.requests.iter().for_each(|&id| _ = self.engine.cancel(id));
        self.changed.notify_one();
    }

    pub fn step_until_closed(&self, budget: Option<Duration>) -> anyhow::Result<()> {
        loop {
            let had_requests = self.engine.unfinished() > 0;
            crate::run::step(&self.engine, budget)?;
            // The engine gives memory back in steps that find no request.
            if !had_requests && self.engine.stats().memory_pending == 0 {
                let is_idle = |open: &mut Open| self.engine.unfinished() == 0 && !open.is_closed;
                let open = self.changed.wait_while(self.open(), is_idle).expect("no thread has panicked");
                if open.is_closed && self.engine.unfinished() == 0 {
                    return Ok(());
                }
            }
        }
    }
}

/// The requests of one HTTP request. Dropping it, as a closed connection does, cancels those that have not ended.
pub struct Running {
    server: Arc<Server>,
    /// In the order of the requests, which is also theirs.
    ids: Vec<RequestId>,
    replies: SelectAll<Reply>,
}

impl Running {
    /// Takes all of the requests or none.
    pub fn submit(server: &Arc<Server>, requests: Vec<Request>) -> Result<Self> {
        let dispatch = &server.dispatch;
        let count = requests.len();
        let capacity = dispatch.capacity;
        ensure!(count <= capacity, "{count} prompts can never fit; the slots and the queue hold {capacity}");
        let mut running = Self { server: server.clone(), ids: Vec::new(), replies: SelectAll::new() };
        let mut open = dispatch.open();
        if open.is_closed {
            return Err(stopping());
        }
        dispatch.changed.notify_one();
        for request in requests {
            let reply = dispatch.engine.start(request)?;
            open.requests.insert(reply.id());
            running.ids.push(reply.id());
            running.replies.push(reply);
        }
        Ok(running)
    }

    /// The next event, with its request's place; `None` once all have ended.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        match self.replies.next().await.transpose()? {
            None => Ok(None),
            Some(Event::Piece(piece)) => Ok(Some((self.place(piece.id), Event::Piece(piece)))),
            Some(Event::Completed(completion)) => {
                self.server.metrics.count_completion(&completion);
                let completion = completion.into_result()?;
                if super::reply::replies(&completion).any(|reply| reply.finish == Finish::Cancelled) {
                    return Err(stopping());
                }
                Ok(Some((self.place(completion.id), Event::Completed(Box::new(completion)))))
            }
        }
    }

    fn place(&self, id: RequestId) -> usize {
        self.ids.partition_point(|&earlier| earlier < id)
    }

    /// In the order of the requests.
    pub async fn completions(mut self) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        while let Some((_, event)) = self.next().await? {
            if let Event::Completed(completion) = event {
                completions.push(*completion);
            }
        }
        completions.sort_by_key(|completion| completion.id);
        Ok(completions)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut open = self.server.dispatch.open();
        for id in &self.ids {
            open.requests.remove(id);
        }
    }
}

fn stopping() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
}
