//! Runs matchers on a thread of its own: their work cannot pause, and a mask is not needed until a pass's last op.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::Result;
use crate::constraint::{Grammar, Matcher};
use crate::error::catch_panic;
use crate::interrupt::{self, Interrupt};
use crate::sched::SequenceId;
use crate::system::{safe_sleep_time, spawn};

/// A reply's masks for its draft stop after this long, so that a slow grammar does not hold up a pass many times over.
const DRAFT_MASK_TIME: Duration = Duration::from_millis(3);

/// A reply's place in its grammar.
pub enum Position {
    /// Copying a grammar's first matcher is too slow for a step, so it is left to the thread.
    Start(Arc<Grammar>),
    Within(Box<Matcher>),
}

pub struct MatcherTask {
    pub id: SequenceId,
    pub position: Position,
    /// In [`MatcherBatch::tokens`]: the reply's new tokens, and then a draft.
    pub taken: Range<usize>,
    pub draft: Range<usize>,
    /// In [`MatcherBatch::masks`]: none, or one for the next token and one after each of the draft's.
    pub masks: Range<usize>,
    /// How many masks were made. Those after a token that the grammar forbids are not.
    pub outcome: Result<usize>,
}

/// It goes back and forth, so that its lists are reused.
#[derive(Default)]
pub struct MatcherBatch {
    pub tasks: Vec<MatcherTask>,
    pub tokens: Vec<u32>,
    /// The thread makes `masks` this long.
    pub mask_words: usize,
    pub masks: Vec<u32>,
}

impl MatcherBatch {
    fn run(&mut self, end_tokens: &[u32]) {
        // A row without a mask is still sampled, and its pick is thrown away.
        self.masks.clear();
        self.masks.resize(self.mask_words, u32::MAX);
        for task in &mut self.tasks {
            let masks = &mut self.masks[task.masks.clone()];
            let outcome = catch_panic(|| interrupt::check().and_then(|()| task.run(&self.tokens, masks, end_tokens)));
            if outcome.is_err() {
                masks.fill(u32::MAX);
            }
            task.outcome = outcome.map_err(|error| error.within("the reply's grammar"));
        }
    }
}

impl MatcherTask {
    fn run(&mut self, tokens: &[u32], masks: &mut [u32], end_tokens: &[u32]) -> Result<usize> {
        if let Position::Start(grammar) = &self.position {
            self.position = Position::Within(Box::new(grammar.matcher()));
        }
        let Position::Within(matcher) = &mut self.position else { unreachable!("it has just been given a matcher") };
        for &token in &tokens[self.taken.clone()] {
            matcher.accept(token)?;
        }
        if masks.is_empty() {
            return Ok(0);
        }
        let start = Instant::now();
        let mut masks = masks.chunks_mut(masks.len() / (1 + self.draft.len()));
        let mut last = masks.next().expect("there is a mask for the next token");
        matcher.write_mask(last)?;
        let goes_on = |mask: &[u32], token: u32| {
            mask[token as usize / 32] >> (token % 32) & 1 == 1 && !end_tokens.contains(&token)
        };
        let draft = &tokens[self.draft.clone()];
        let mut made = 1;
        if draft.first().is_some_and(|&token| goes_on(last, token)) {
            // The reply may never come this way; if it does, it meets any fault itself.
            matcher.look_ahead(|ahead| {
                for (&token, mask) in draft.iter().zip(masks) {
                    if !goes_on(last, token) || start.elapsed() > DRAFT_MASK_TIME {
                        break;
                    }
                    ahead.accept(token)?;
                    ahead.write_mask(mask)?;
                    last = mask;
                    made += 1;
                }
                Ok(())
            });
        }
        Ok(made)
    }
}

#[derive(Default)]
struct Exchange {
    asked: Option<MatcherBatch>,
    done: Option<MatcherBatch>,
    stopping: bool,
}

#[derive(Default)]
struct Channel {
    exchange: Mutex<Exchange>,
    changed: Condvar,
    /// Raised when the engine stops.
    interrupt: Interrupt,
}

impl Channel {
    fn lock(&self) -> MutexGuard<'_, Exchange> {
        self.exchange.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Exchange)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn serve(&self, end_tokens: &[u32]) {
        loop {
            let exchange =
                self.changed.wait_while(self.lock(), |exchange| exchange.asked.is_none() && !exchange.stopping);
            let Some(mut batch) = exchange.unwrap_or_else(PoisonError::into_inner).asked.take() else { return };
            self.interrupt.watch(|| batch.run(end_tokens));
            self.change(|exchange| exchange.done = Some(batch));
        }
    }
}

pub struct MatcherThread {
    channel: Arc<Channel>,
    /// `None` while the thread has it.
    batch: Option<MatcherBatch>,
    thread: Option<JoinHandle<()>>,
}

impl MatcherThread {
    pub fn start(end_tokens: Vec<u32>) -> Result<Self> {
        let channel = Arc::<Channel>::default();
        let own = channel.clone();
        let thread = spawn("engine-grammar", move || own.serve(&end_tokens))?;
        Ok(Self { channel, batch: Some(MatcherBatch::default()), thread: Some(thread) })
    }

    pub fn is_working(&self) -> bool {
        self.batch.is_none()
    }

    /// Waits for the batch to come back, if it is out; `None` at the deadline.
    pub fn batch(&mut self, deadline: Option<Instant>) -> Option<&mut MatcherBatch> {
        if self.is_working() {
            let timeout = safe_sleep_time(deadline);
            let channel = &self.channel;
            let waited =
                channel.changed.wait_timeout_while(channel.lock(), timeout, |exchange| exchange.done.is_none());
            self.batch = waited.unwrap_or_else(PoisonError::into_inner).0.done.take();
        }
        self.batch.as_mut()
    }

    /// Sends the batch out, if it has tasks.
    pub fn send(&mut self) {
        if let Some(batch) = self.batch.take_if(|batch| !batch.tasks.is_empty()) {
            self.channel.change(|exchange| exchange.asked = Some(batch));
        }
    }
}

impl Drop for MatcherThread {
    fn drop(&mut self) {
        self.channel.interrupt.raise();
        self.channel.change(|exchange| *exchange = Exchange { stopping: true, ..Exchange::default() });
        drop(self.thread.take().map(JoinHandle::join));
    }
}
