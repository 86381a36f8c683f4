//! What the engine has done and what it holds.
//!
//! The [`Meter`] lies in the mailbox and keeps plain counts. Rates and percentiles are worked out when it is read.

use serde::Serialize;

use super::completion::Finish;

/// Counts run from creation. Percentiles are within 2% of the true value, and never below it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[repr(C)]
pub struct Stats {
    /// Set by the caller to `sizeof(EngineStats)`.
    #[serde(skip)]
    pub size: u64,

    /// Requests that have not had a slot yet.
    pub requests_pending: u64,
    pub requests_prefilling: u64,
    pub requests_decoding: u64,
    pub requests_preempted: u64,
    /// Requests that have ended, for any reason.
    pub requests_completed: u64,
    /// Of those, the ones cancelled or past their deadline.
    pub requests_cancelled: u64,
    pub requests_failed: u64,
    /// Requests that have not ended and have no slot.
    pub queue_length: u64,
    pub queue_capacity: u64,
    pub slots_used: u64,
    pub slots: u64,
    pub sessions: u64,
    pub preemptions: u64,

    /// Passes through the model.
    pub batches: u64,
    /// Requests in a pass.
    pub mean_batch_size: f64,
    /// How many requests of the mean length so far fit at once without moving a layer off the device.
    pub recommended_batch_size: u64,
    pub max_batch_size: u64,
    /// Prompt tokens computed, not taken from the cache.
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
    /// Rates count only time spent on passes; a mixed pass is shared out by rows.
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,

    pub first_token_us_mean: u64,
    pub first_token_us_p50: u64,
    pub first_token_us_p99: u64,
    pub between_tokens_us_mean: u64,
    pub between_tokens_us_p50: u64,
    pub between_tokens_us_p99: u64,
    /// Steps that had work to do.
    pub steps: u64,
    pub step_us_p50: u64,
    pub step_us_p99: u64,
    pub step_us_max: u64,

    pub page_bytes: u64,
    /// Pages held by requests, sessions and pins.
    pub pages_in_use: u64,
    /// Pages kept on the device only for the prefix cache.
    pub pages_cached: u64,
    /// Cached pages moved from VRAM to RAM.
    pub pages_in_ram: u64,
    pub pages_swapped_out: u64,
    pub pages_swapped_in: u64,
    /// Ended requests that took tokens from the prefix cache, and those that took none.
    pub prefix_hits: u64,
    pub prefix_misses: u64,
    /// The share of prompt tokens that came from the cache.
    pub prefix_hit_rate: f64,
    pub prefix_cached_tokens: u64,
    /// Cached pages dropped for their room.
    pub prefix_evictions: u64,
    pub prefix_bytes: u64,

    /// 0 on the CPU.
    pub vram_budget_bytes: u64,
    pub vram_bytes: u64,
    pub ram_budget_bytes: u64,
    pub ram_bytes: u64,
    /// 1 from a change of budget or of layer settings until memory has been rearranged and given back.
    pub memory_pending: u64,
    /// The smallest budget that the device's memory (VRAM, or RAM on the CPU) can be set to now.
    pub minimum_budget_bytes: u64,
    /// The parts of the device's memory.
    pub weight_bytes: u64,
    pub kv_bytes: u64,
    pub scratch_bytes: u64,
    pub adapter_bytes: u64,
    pub layers_in_vram: u64,
    pub layers_in_ram: u64,
    pub layers_in_file: u64,
    pub layer_bytes_in_vram: u64,
    pub layer_bytes_in_ram: u64,
    pub layer_bytes_in_file: u64,
    /// Layers that a pass found resident, and those that it had to fetch.
    pub layer_hits: u64,
    pub layer_misses: u64,
    pub layer_promotions: u64,
    pub layer_evictions: u64,
    /// Weights and pages moved between tiers, and weights read from the file after loading.
    pub bytes_moved: u64,
    /// Time that steps spent on such moves instead of on passes.
    pub stalled_us: u64,
    /// Buffers taken from the device or the system, given back, and refused.
    pub buffers_allocated: u64,
    pub buffers_freed: u64,
    pub allocation_failures: u64,
    /// Page copies waiting, and done.
    pub copies_queued: u64,
    pub copies_done: u64,
    /// Weights that passes copied from RAM to the GPU, and the time that the GPU waited for them.
    pub bytes_streamed: u64,
    pub stream_stalled_us: u64,
    /// Uploads that found a pinned staging buffer in the pool, and those that had to allocate one.
    pub staging_reuses: u64,
    pub staging_allocations: u64,
    /// Matrix products that the CPU ran for the GPU, from layers in RAM.
    pub cpu_products: u64,

    /// Tokens that a grammar left no choice about, and that needed no pass of their own.
    pub forced_tokens: u64,
    /// Requests whose grammar was found compiled, and those that had it compiled.
    pub grammar_cache_hits: u64,
    pub grammar_cache_misses: u64,
    /// Guesses that passes checked, those that were right, and their share.
    pub draft_tokens: u64,
    pub draft_tokens_accepted: u64,
    pub draft_acceptance_rate: f64,
    /// Passes through the draft model.
    pub draft_passes: u64,
    /// Set aside for its weights, scratch and KV, and part of `scratch_bytes`; 0 while the budget has no room for it.
    pub draft_model_bytes: u64,

    /// Flag, set from a pause until the engine is resumed.
    pub is_paused: u64,
    /// The time for which the engine has been paused. No deadline or timing counts it.
    pub paused_us: u64,
    /// The CPU threads in use, counting the one that steps.
    pub threads: u64,
    /// 0 while the host steps.
    pub background_duty_percent: u64,
}

/// Counts of durations, in 64 buckets to each doubling.
pub struct Histogram {
    buckets: Vec<u64>,
    count: u64,
    sum_us: u64,
    max_us: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: vec![0; 64 * 28], count: 0, sum_us: 0, max_us: 0 }
    }
}

impl Histogram {
    pub fn record(&mut self, us: u64) {
        let capped = us.min(u32::MAX.into());
        let shift = (capped | 64).ilog2() - 6;
        self.buckets[(u64::from(shift) * 64 + (capped >> shift)) as usize] += 1;
        self.count += 1;
        self.sum_us += us;
        self.max_us = self.max_us.max(us);
    }

    fn percentile(&self, percent: u64) -> u64 {
        let wanted = (self.count * percent).div_ceil(100);
        let mut seen = 0;
        let bucket = self.buckets.iter().position(|count| {
            seen += count;
            seen >= wanted
        });
        let bucket = bucket.unwrap_or(0) as u64;
        let shift = (bucket / 64).saturating_sub(1);
        (((bucket - shift * 64 + 1) << shift) - 1).min(self.max_us)
    }

    fn mean(&self) -> u64 {
        self.sum_us / self.count.max(1)
    }
}

#[derive(Default)]
pub struct Meter {
    /// The fields that are plain counts, or that each step sets.
    pub stats: Stats,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub steps: Histogram,
    requests_in_batches: u64,
    /// Generated tokens other than the first of each reply.
    decode_tokens: u64,
    prefill_seconds: f64,
    decode_seconds: f64,
}

impl Meter {
    pub fn count_finish(&mut self, finish: &Finish) {
        self.stats.requests_completed += 1;
        self.stats.requests_cancelled += u64::from(matches!(finish, Finish::Cancelled | Finish::Deadline));
        self.stats.requests_failed += u64::from(matches!(finish, Finish::Failed(_)));
    }

    /// Tokens that came together share the wait since the reply's last one.
    pub fn count_tokens(&mut self, count: usize, is_first: bool, waited_us: u64) {
        self.stats.generated_tokens += count as u64;
        if is_first {
            self.first_token.record(waited_us);
        } else {
            self.decode_tokens += count as u64;
            for _ in 0..count {
                self.between_tokens.record(waited_us / count as u64);
            }
        }
    }

    pub fn count_pass(&mut self, requests: usize, prefill_rows: usize, decode_rows: usize, seconds: f64) {
        self.stats.batches += 1;
        self.stats.prefill_tokens += prefill_rows as u64;
        self.requests_in_batches += requests as u64;
        let prefill_share = prefill_rows as f64 / (prefill_rows + decode_rows) as f64;
        self.prefill_seconds += seconds * prefill_share;
        self.decode_seconds += seconds * (1.0 - prefill_share);
    }

    pub fn read(&self) -> Stats {
        let ratio = |count: u64, per: f64| if per > 0.0 { count as f64 / per } else { 0.0 };
        let mut stats = self.stats;
        stats.mean_batch_size = ratio(self.requests_in_batches, stats.batches as f64);
        stats.prefill_tokens_per_second = ratio(stats.prefill_tokens, self.prefill_seconds);
        stats.decode_tokens_per_second = ratio(self.decode_tokens, self.decode_seconds);
        stats.draft_acceptance_rate = ratio(stats.draft_tokens_accepted, stats.draft_tokens as f64);
        stats.prefix_hit_rate =
            ratio(stats.prefix_cached_tokens, (stats.prefix_cached_tokens + stats.prefill_tokens) as f64);
        stats.first_token_us_mean = self.first_token.mean();
        stats.first_token_us_p50 = self.first_token.percentile(50);
        stats.first_token_us_p99 = self.first_token.percentile(99);
        stats.between_tokens_us_mean = self.between_tokens.mean();
        stats.between_tokens_us_p50 = self.between_tokens.percentile(50);
        stats.between_tokens_us_p99 = self.between_tokens.percentile(99);
        stats.steps = self.steps.count;
        stats.step_us_p50 = self.steps.percentile(50);
        stats.step_us_p99 = self.steps.percentile(99);
        stats.step_us_max = self.steps.max_us;
        stats
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_at_most_two_percent_above_the_sorted_value() {
        for scale in [1, 7, 2000, 3_000_000] {
            let mut histogram = Histogram::default();
            for value in 1..=1000 {
                histogram.record(value * scale);
            }
            for percent in [1, 50, 99, 100] {
                let got = histogram.percentile(percent);
                let exact = percent * 10 * scale;
                assert!((exact..=exact + exact / 50).contains(&got), "{got} for {exact}");
            }
        }
    }
}
