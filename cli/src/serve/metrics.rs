//! Prometheus metrics: the engine's statistics, and what only the server sees.

use std::fmt::Write;
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use engine::Completion;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts, Registry, TEXT_FORMAT, TextEncoder};

use super::Server;

/// The statistics that only grow; all others are gauges.
const COUNTERS: &str = "requests_completed requests_cancelled requests_failed preemptions batches prefill_tokens \
    generated_tokens steps pages_swapped_out pages_swapped_in prefix_hits prefix_misses prefix_cached_tokens \
    prefix_evictions layer_hits layer_misses layer_promotions layer_evictions bytes_moved stalled_us buffers_allocated \
    buffers_freed allocation_failures copies_done bytes_streamed stream_stalled_us staging_reuses staging_allocations \
    cpu_products forced_tokens grammar_cache_hits grammar_cache_misses draft_tokens draft_tokens_accepted draft_passes";

pub struct Metrics {
    registry: Registry,
    responses: IntCounterVec,
    queued: Histogram,
    first_token: Histogram,
    duration: Histogram,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("engine".into()), None)?;
        let register = |metric: Box<dyn Collector>| registry.register(metric);
        let histogram = |name, help| {
            let buckets = prometheus::exponential_buckets(0.001, 2.0, 20)?;
            let histogram = Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets))?;
            register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let responses = IntCounterVec::new(Opts::new("http_responses_total", "Responses begun"), &["route", "status"])?;
        register(Box::new(responses.clone()))?;
        Ok(Self {
            responses,
            queued: histogram("request_queued_seconds", "From submission to a slot")?,
            first_token: histogram("request_first_token_seconds", "From submission to the first token")?,
            duration: histogram("request_duration_seconds", "From submission to the end")?,
            registry,
        })
    }

    pub fn count_completion(&self, completion: &Completion) {
        let timings = completion.timings;
        let seconds = |us: u64| us as f64 / 1e6;
        if completion.finish.is_complete() {
            self.queued.observe(seconds(timings.queued_us));
            self.duration.observe(seconds(timings.total_us));
        }
        if !completion.tokens.is_empty() {
            self.first_token.observe(seconds(timings.first_token_us));
        }
    }
}

/// By route and not by path, so that clients cannot add series.
pub async fn count_response(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    server.metrics.responses.with_label_values(&[route, response.status().as_str()]).inc();
    response
}

pub async fn report(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let mut text = TextEncoder.encode_to_string(&server.metrics.registry.gather()).expect("the metrics are valid");
    let stats = serde_json::json!(server.dispatch.engine.stats());
    for (field, value) in stats.as_object().into_iter().flatten() {
        let (kind, suffix) =
            if COUNTERS.split(' ').any(|name| name == field) { ("counter", "_total") } else { ("gauge", "") };
        let words = field.split('_').map(|word| if word == "us" { "seconds" } else { word });
        let name = words.collect::<Vec<_>>().join("_");
        let value = value.as_f64().unwrap_or(f64::NAN) / if name == *field { 1.0 } else { 1e6 };
        let _ = writeln!(text, "# TYPE engine_{name}{suffix} {kind}\nengine_{name}{suffix} {value}");
    }
    ([(header::CONTENT_TYPE, TEXT_FORMAT)], text)
}
