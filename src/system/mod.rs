//! The machine and the process that the library is a guest in: spare RAM and cores, threads, signals and forks.

mod address_space;
mod cgroup;
mod cores;
mod drivers;
mod fork;
#[cfg(unix)]
mod library_statics;
mod placement;
mod ram;
mod relay;
mod signals;
mod threads;

pub(crate) use address_space::{Claim, RESERVE_BYTES, claim_address_space};
pub(crate) use cgroup::{Until, container_room_bytes};
pub use cores::default_threads;
pub(crate) use drivers::load_driver;
pub use fork::Process;
pub(crate) use fork::{FirstUser, ForkSafe};
pub(crate) use placement::Placement;
pub use placement::WorkerPriority;
pub use ram::available_ram_bytes;
pub(crate) use signals::BlockedSignals;
#[cfg(feature = "internals")]
pub use threads::THREAD_PREFIX;
pub use threads::{BackgroundTask, on_large_stack, on_stack, spawn, spawn_worker};
pub(crate) use threads::{is_own_thread, safe_sleep_time};
