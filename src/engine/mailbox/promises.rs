//! The host's memory budget, and the room in it that has been promised to accepted requests, pins and adapters.
//!
//! A request's need is exact only once it has been tokenized. Until then a generous estimate counts towards the minimum.
//! Should a template make a prompt longer still, a lower budget comes into force only when that request has ended.

use std::collections::BTreeMap;

use crate::Result;
use crate::error::ensure;
use crate::kv::PerTier;
use crate::runner::Sizes;

/// The room that one request may count on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Promise {
    /// For its longest sequence.
    pages: usize,
    /// For a pin that it has yet to make.
    pin_pages: usize,
    is_exact: bool,
    /// What the budget left beside the adapters and added threads when the request was submitted.
    room_bytes: usize,
    /// What a later budget must still leave beside those, or 0 if that budget was enough.
    floor_bytes: usize,
}

/// Numbers that may repeat, of which the largest is wanted.
#[derive(Debug, Default, PartialEq)]
struct Multiset(BTreeMap<usize, usize>);

impl Multiset {
    fn add(&mut self, number: usize) {
        *self.0.entry(number).or_default() += 1;
    }

    fn remove(&mut self, number: usize) {
        let count = self.0.get_mut(&number).expect("it was added");
        *count -= 1;
        if *count == 0 {
            self.0.remove(&number);
        }
    }

    fn largest(&self) -> usize {
        self.0.last_key_value().map_or(0, |(&number, _)| number)
    }
}

/// Requests can run one after another, but pins add up.
#[derive(Debug, Default, PartialEq)]
struct Needs {
    pages: Multiset,
    pin_pages: usize,
}

#[derive(Debug, Default, PartialEq)]
struct Totals {
    exact: Needs,
    estimated: Needs,
    floors: Multiset,
}

impl Totals {
    fn needs(&mut self, promise: Promise) -> &mut Needs {
        if promise.is_exact { &mut self.exact } else { &mut self.estimated }
    }

    fn add(&mut self, promise: Promise) -> Promise {
        self.needs(promise).pages.add(promise.pages);
        self.needs(promise).pin_pages += promise.pin_pages;
        self.floors.add(promise.floor_bytes);
        promise
    }

    fn remove(&mut self, promise: Promise) {
        self.needs(promise).pages.remove(promise.pages);
        self.needs(promise).pin_pages -= promise.pin_pages;
        self.floors.remove(promise.floor_bytes);
    }
}

/// A request's longest sequence, and the prompt that it pins, if any.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub tokens: usize,
    pub pinned_tokens: Option<usize>,
}

pub struct Promises {
    sizes: Sizes,
    /// What the host has asked for.
    asked: PerTier<usize>,
    pub pinned_pages: usize,
    /// For loaded adapters, and for unloaded ones that are still in use.
    pub adapter_bytes: usize,
    /// For the scratch of threads that were added after the load.
    pub thread_bytes: usize,
    totals: Totals,
}

impl Promises {
    pub fn new(sizes: Sizes, asked: PerTier<usize>) -> Self {
        Self { sizes, asked, pinned_pages: 0, adapter_bytes: 0, thread_bytes: 0, totals: Totals::default() }
    }

    pub fn asked(&self) -> PerTier<usize> {
        self.asked
    }

    /// The budget that steps keep to.
    pub fn in_force(&self) -> PerTier<usize> {
        PerTier { device: self.asked.device.max(self.totals.floors.largest() + self.set_aside_bytes()), ..self.asked }
    }

    /// The pages that a budget must have room for: the pins', and the largest tokenized request's.
    pub fn reserved_pages(&self) -> usize {
        self.pinned_pages + self.totals.exact.pin_pages + self.totals.exact.pages.largest()
    }

    /// Enough for every request so far, tokenized or not.
    fn needed_bytes(&self) -> usize {
        let Totals { exact, estimated, .. } = &self.totals;
        let largest = exact.pages.largest().max(estimated.pages.largest());
        self.sizes.minimum_bytes(self.pinned_pages + exact.pin_pages + estimated.pin_pages + largest)
            + self.set_aside_bytes()
    }

    /// Estimates are high, and pages that requests share are counted twice, but the present budget is known to work.
    pub fn minimum_bytes(&self) -> usize {
        self.needed_bytes().min(self.asked.device)
    }

    pub fn ask(&mut self, budget: PerTier<usize>) -> Result<()> {
        check_budget(&self.sizes, budget.device, self.minimum_bytes())?;
        self.asked = budget;
        Ok(())
    }

    pub fn add_adapter(&mut self, bytes: usize) -> Result<()> {
        check_budget(&self.sizes, self.asked.device, self.needed_bytes() + bytes)?;
        self.adapter_bytes += bytes;
        Ok(())
    }

    /// Fails unless [`Promises::thread_bytes`] may become `bytes`.
    pub fn check_thread_bytes(&self, bytes: usize) -> Result<()> {
        if bytes <= self.thread_bytes {
            return Ok(());
        }
        check_budget(&self.sizes, self.asked.device, self.needed_bytes() + bytes - self.thread_bytes)
    }

    fn set_aside_bytes(&self) -> usize {
        self.adapter_bytes + self.thread_bytes
    }

    fn room_bytes(&self) -> usize {
        self.asked.device.saturating_sub(self.set_aside_bytes())
    }

    fn promise_for(&self, lengths: Lengths) -> Promise {
        Promise {
            pages: self.sizes.peak_pages(lengths.tokens),
            pin_pages: lengths.pinned_tokens.map_or(0, |tokens| self.sizes.peak_pages(tokens)),
            room_bytes: self.room_bytes(),
            ..Promise::default()
        }
    }

    pub fn estimate(&mut self, lengths: Lengths) -> Promise {
        self.totals.add(self.promise_for(lengths))
    }

    /// Replaces an estimate. It fails if the request fits neither this budget nor the one that it was submitted under.
    pub fn make_exact(&mut self, promise: &mut Promise, lengths: Lengths) -> Result<()> {
        let mut exact = Promise { is_exact: true, ..self.promise_for(lengths) };
        let needed = self.sizes.footprint.minimum_bytes(exact.pages);
        ensure!(
            needed <= exact.room_bytes.max(promise.room_bytes),
            OutOfMemory,
            "a prompt and reply of {} tokens need a budget of {} bytes, and it is {}; shorten the prompt, lower \
             max_tokens or raise the budget",
            lengths.tokens,
            needed + self.set_aside_bytes(),
            self.asked.device
        );
        let pins = self.pinned_pages + self.totals.exact.pin_pages;
        let beside_pins = self.sizes.minimum_bytes(exact.pages + pins).min(promise.room_bytes);
        if beside_pins > exact.room_bytes {
            exact.floor_bytes = beside_pins;
        }
        self.totals.remove(*promise);
        *promise = self.totals.add(exact);
        Ok(())
    }

    /// The request's pin now counts in [`Promises::pinned_pages`].
    pub fn pin_is_made(&mut self, promise: &mut Promise) {
        self.totals.remove(*promise);
        *promise = self.totals.add(Promise { pin_pages: 0, ..*promise });
    }

    pub fn end(&mut self, promise: Promise) {
        self.totals.remove(promise);
    }

    /// Panics unless these are all the promises that stand.
    #[cfg(feature = "internals")]
    pub fn audit(&self, promises: impl Iterator<Item = Promise>) {
        let mut totals = Totals::default();
        for promise in promises {
            totals.add(promise);
        }
        assert_eq!(totals, self.totals, "a promise leaked");
    }
}

pub fn check_budget(sizes: &Sizes, budget_bytes: usize, minimum_bytes: usize) -> Result<()> {
    let name = if sizes.has_host_tier { "VRAM" } else { "RAM" };
    ensure!(
        budget_bytes >= minimum_bytes,
        OutOfMemory,
        "a {name} budget of {budget_bytes} bytes is below the minimum of {minimum_bytes} bytes"
    );
    Ok(())
}
