//! `serve`: OpenAI's HTTP API. The main thread talks to clients, and one other steps the engine.

mod body;
mod chat;
mod completions;
mod dispatch;
mod embeddings;
mod error;
mod generate;
mod guard;
mod idle_fields;
mod logprobs;
mod metrics;
mod reply;
mod rerank;
mod responses;
mod routes;
mod settings;
mod tokenize;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::timeout;

use crate::flags::{AdapterFlags, EngineFlags};
use crate::note;
use dispatch::Dispatch;
use engine_wire::Adapters;
use guard::Guard;
use metrics::Metrics;
use responses::RecentItems;

/// How long a connection may go without sending a request. Clients and proxies give up idle ones sooner.
const IDLE: Duration = Duration::from_secs(120);
/// How long the errors of cancelled requests have to reach their clients.
const FAREWELL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Serve {
    /// The address to listen on; any but a loopback address needs an API key
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    #[command(flatten)]
    guard: Guard,
    /// The largest request body
    #[arg(long, value_name = "BYTES", default_value = "8M", value_parser = crate::flags::bytes)]
    max_body: usize,
    /// Reads control tokens that are spelled in the prompts of /v1/completions, for clients that format chats themselves
    #[arg(long)]
    parse_special: bool,
    /// How long running requests may go on after Ctrl-C or SIGTERM
    #[arg(long, value_name = "N", default_value_t = 30)]
    drain_seconds: u64,
    /// Prints a line of statistics at the end
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    adapters: AdapterFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

struct Server {
    dispatch: Dispatch,
    adapters: Adapters,
    metrics: Metrics,
    max_body_bytes: usize,
    /// The default for the field `parse_special`.
    parses_special: bool,
    recent_items: RecentItems,
    started: u64,
}

impl Server {
    /// Does work that takes as long as a text is, away from the thread that serves every connection.
    async fn tokenizing<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&engine::Engine) -> engine::Result<T> + Send + 'static,
    ) -> error::Result<T> {
        let server = self.clone();
        let working = tokio::task::spawn_blocking(move || work(&server.dispatch.engine));
        Ok(working.await.expect("the engine catches its panics")?)
    }
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        let guard = self.guard.clone().for_address(self.host)?;
        // The one blocking thread tokenizes.
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build()?;
        // A port that is taken is better found before the load than after it.
        let address = SocketAddr::new(self.host, self.port);
        let listener =
            runtime.block_on(TcpListener::bind(address)).with_context(|| format!("cannot listen on {address}"))?;
        let engine = self.engine.load()?;
        let server = Arc::new(Server {
            adapters: self.adapters.load(&engine)?,
            dispatch: Dispatch::new(engine),
            metrics: Metrics::new()?,
            max_body_bytes: self.max_body,
            parses_special: self.parse_special,
            recent_items: RecentItems::default(),
            started: unix_time(),
        });

        let (stop, stops) = mpsc::unbounded_channel();
        runtime.block_on(async { forward_signals(&stop) })?;
        let stepped = server.clone();
        let budget = self.engine.step_budget();
        let stepper = std::thread::spawn(move || {
            let outcome = stepped.dispatch.step_until_closed(budget);
            let _ = stop.send(());
            outcome
        });
        note(format_args!("listening on http://{}", listener.local_addr()?));
        runtime.block_on(self.accept(listener, routes::router(server.clone(), guard), &server.dispatch, stops));
        server.dispatch.close();
        stepper.join().expect("steps catch their panics")?;
        if self.stats {
            writeln!(io::stdout(), "{}", serde_json::json!({"stats": server.dispatch.engine.stats()}))?;
        }
        self.engine.finish_trace(&server.dispatch.engine)
    }

    /// The first stop closes the port. A second, or the end of the drain time, cancels what is still running.
    async fn accept(
        &self,
        mut listener: TcpListener,
        router: axum::Router,
        dispatch: &Dispatch,
        mut stops: UnboundedReceiver<()>,
    ) {
        let connections = GracefulShutdown::new();
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        loop {
            let (socket, _) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut listener) => accepted,
                _ = stops.recv() => break,
            };
            // Tokens are small writes, which must not wait for one another.
            let _ = socket.set_nodelay(true);
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(socket), service)));
        }
        drop(listener);
        note(format_args!("stopping; requests still open: {}", dispatch.engine.unfinished()));
        let mut closed = std::pin::pin!(connections.shutdown());
        tokio::select! {
            () = &mut closed => return,
            _ = timeout(Duration::from_secs(self.drain_seconds), stops.recv()) => dispatch.close(),
        }
        let _ = timeout(FAREWELL, closed).await;
    }
}

fn forward_signals(stop: &mpsc::UnboundedSender<()>) -> io::Result<()> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()?];
    for mut signal in signals {
        let stop = stop.clone();
        tokio::spawn(async move { while signal.recv().await.is_some() && stop.send(()).is_ok() {} });
    }
    Ok(())
}
