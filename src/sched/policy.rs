//! Who goes first.
//!
//! A request's *rank* is a time: its priority times the ageing interval, less the time that it has waited. Lower
//! goes first. All waiting requests age alike, so their order never changes and the queue needs no re-sorting.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    #[default]
    FirstCome,
    /// Within a priority, by prompt length plus `max_tokens`.
    ShortestFirst,
    /// Like `FirstCome`, but a request gives its slot to a waiting one after each time slice.
    RoundRobin,
}

#[derive(Clone, Copy, Debug)]
pub struct Ranking {
    pub policy: Policy,
    /// Waiting this long is worth one level of priority.
    pub ageing_us: u64,
    pub time_slice_us: u64,
}

impl Ranking {
    /// The rank of a request that has not waited.
    pub fn initial(&self, priority: i32, tokens: usize) -> i128 {
        let level = i128::from(self.ageing_us);
        // Rises with the size but stays below one level, so that size never outweighs priority or starves a job.
        let size =
            if self.policy == Policy::ShortestFirst { level * tokens as i128 / (tokens as i128 + 512) } else { 0 };
        level * i128::from(priority) + size
    }

    pub fn slice_is_over(&self, running_us: u64) -> bool {
        self.policy == Policy::RoundRobin && running_us >= self.time_slice_us
    }
}
