//! A request under way, which a thread can wait for, a task can await, and a frame loop can look at.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_core::Stream;

use crate::engine::driver::Driver;
use crate::engine::mailbox::Delivery;
use crate::engine::{Completion, Engine, Event, Finish, Request, Shared};
use crate::error::{ensure, error};
use crate::sched::RequestId;
use crate::system::Process;
use crate::weights::is_in_reader;
use crate::{Error, ErrorKind, Result};

/// How soon a waiting thread tries to step again while another one does, as that one may stop at any time.
const RETRY_STEP: Duration = Duration::from_millis(5);

impl Engine {
    /// Runs a request to its end. One that fails is an error.
    pub fn generate(&self, request: Request) -> Result<Completion> {
        self.start(request)?.wait()
    }

    /// Queues a request whose text comes piece by piece.
    pub fn stream(&self, request: Request) -> Result<Reply> {
        self.start(Request { stream: true, ..request })
    }

    /// Queues a request and returns at once. Its events go to the reply alone, and never to [`Engine::poll_event`].
    pub fn start(&self, request: Request) -> Result<Reply> {
        Ok(Reply {
            id: self.queue(request, Delivery::ToReply)?,
            shared: Arc::downgrade(&self.shared),
            driver: Arc::downgrade(&self.driver),
            process: self.process,
            has_ended: false,
        })
    }
}

/// A request under way. Its last event is its completion, or an error if its engine has been dropped. Dropping
/// the reply cancels the request.
///
/// [`Reply::wait`], [`Reply::text`] and [`Reply::events`] block, and step an engine that has no background duty.
/// [`Reply::try_next`], `.await` and the [`Stream`] never step: they need a background duty, or your own steps.
#[must_use = "dropping a reply cancels its request"]
pub struct Reply {
    id: RequestId,
    // Weak, so that dropping the engine frees its memory whatever replies are left.
    shared: Weak<Shared>,
    driver: Weak<Driver>,
    process: Process,
    has_ended: bool,
}

impl Reply {
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The request completes as cancelled, with its text so far.
    pub fn cancel(&self) {
        if let Ok(shared) = self.shared() {
            shared.change(|mailbox| mailbox.stop_request(self.id, &Finish::Cancelled, shared.now_us()));
        }
    }

    /// The next event, if it has come.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        if self.has_ended { Ok(None) } else { self.take_event(None) }
    }

    /// Blocks until the request ends. One that fails is an error.
    pub fn wait(mut self) -> Result<Completion> {
        for event in self.events() {
            if let Event::Completed(completion) = event? {
                return completion.into_result();
            }
        }
        Err(already_taken())
    }

    /// Blocks for each piece of the answer. It leaves out reasoning, tool calls, and all but the first of `n` replies.
    pub fn text(mut self) -> impl Iterator<Item = Result<String>> {
        let mut has_text = false;
        std::iter::from_fn(move || {
            self.events().find_map(|event| match event {
                Ok(Event::Piece(piece)) if piece.is_reasoning || piece.call.is_some() || piece.index > 0 => None,
                Ok(Event::Piece(piece)) => {
                    has_text = true;
                    Some(Ok(piece.text))
                }
                Ok(Event::Completed(completion)) => match completion.into_result() {
                    // Without `stream`, the text is one piece.
                    Ok(whole) => (!has_text && !whole.text.is_empty()).then_some(Ok(whole.text)),
                    Err(error) => Some(Err(error)),
                },
                Err(error) => Some(Err(error)),
            })
        })
    }

    /// Blocks for each event.
    pub fn events(&mut self) -> impl Iterator<Item = Result<Event>> {
        std::iter::from_fn(|| (!self.has_ended).then(|| self.wait_for_event()))
    }

    fn wait_for_event(&mut self) -> Result<Event> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            if let Some(event) = self.take_event(Some(&waker))? {
                return Ok(event);
            }
            if let Err(error) = self.step_or_sleep() {
                self.abandon();
                return Err(error);
            }
        }
    }

    fn step_or_sleep(&self) -> Result<()> {
        ensure!(!is_in_reader(), Busy, "a read callback may not wait for a reply");
        if self.shared()?.mailbox().controls.duty_percent.is_some() {
            thread::park();
            return Ok(());
        }
        let stepped = self.driver.upgrade().ok_or_else(closed)?.step(None);
        match stepped {
            Err(error) if error.kind == ErrorKind::Busy => thread::park_timeout(RETRY_STEP),
            other => other?,
        }
        Ok(())
    }

    fn shared(&self) -> Result<Arc<Shared>> {
        ensure!(self.process.is_current(), InvalidArgument, "this request was submitted before a fork");
        self.shared.upgrade().ok_or_else(closed)
    }

    /// If there is none, the waker is called when there is.
    fn take_event(&mut self, waker: Option<&Waker>) -> Result<Option<Event>> {
        let taken = self.take_from_mailbox(waker.cloned());
        self.has_ended = matches!(taken, Ok(Some(Event::Completed(_))) | Err(_));
        taken
    }

    fn take_from_mailbox(&self, waker: Option<Waker>) -> Result<Option<Event>> {
        let shared = self.shared()?;
        let mut mailbox = shared.mailbox();
        if let Some(event) = mailbox.take_event(Some(self.id)) {
            drop(mailbox);
            return Ok(Some(event.into_event()));
        }
        if mailbox.stopping {
            return Err(closed());
        }
        let old_waker = waker.and_then(|waker| mailbox.events.replace_waker(self.id, waker));
        drop(mailbox);
        drop(old_waker);
        Ok(None)
    }

    fn abandon(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true)
            && let Ok(shared) = self.shared()
        {
            shared.change(|mailbox| mailbox.abandon(self.id, shared.now_us()));
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Stream for Reply {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        match self.take_event(Some(context.waker())).transpose() {
            Some(event) => Poll::Ready(Some(event)),
            None => Poll::Pending,
        }
    }
}

impl IntoFuture for Reply {
    type Output = Result<Completion>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            while let Some(event) = poll_fn(|context| Pin::new(&mut self).poll_next(context)).await {
                if let Event::Completed(completion) = event? {
                    return completion.into_result();
                }
            }
            Err(already_taken())
        })
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn closed() -> Error {
    error!(Cancelled, "the engine was closed")
}

fn already_taken() -> Error {
    error!(InvalidArgument, "this reply has already given its last event")
}
