// What tests can set and read. testkit/src/stand_in.rs mirrors and explains both structs.
#pragma once
#include <cstdint>
#include <cstdlib>

struct Settings {
    uint64_t vram_bytes = 8ull << 30, pinned_bytes = 8ull << 30;
    uint64_t driver_version = 12090, devices = 1;
    // Another process sets it through the environment.
    uint64_t compute_capability = atoi(getenv("STAND_IN_COMPUTE_CAPABILITY") ?: "86");
    uint64_t multiprocessors = 4, is_integrated = 0;
    uint64_t failing_call = 0, failing_calls = 1;
    uint64_t launch_nanoseconds = 5000, upload_nanoseconds_a_kilobyte = 100, hasty_uploads = 0;
    uint64_t graph_node_nanoseconds = 3000, block_bytes = 16384, memory_nanoseconds_a_megabyte = 2000;
    uint64_t tick_nanoseconds = 1, frame_nanoseconds = 0, render_nanoseconds = 0;
    uint64_t pinning_error = 2, is_stub = 0, host_is_capturing = 0;
    uint64_t staged_percent = 100, takes_early_starts = 1, is_frozen = 0;
};

struct Counters {
    uint64_t calls, launches, waits, allocations, bytes_to_device, bytes_to_host;
    uint64_t graphs_built, graph_launches, graph_updates, host_context_calls;
    uint64_t graph_kernels, busy_nanoseconds, spun_nanoseconds, spoiled_captures, thread_calls;
    uint64_t queued_launches, queued_upload_bytes, vram_used_bytes, vram_peak_bytes, pinned_used_bytes;
    uint64_t live_objects, context_references, context_depth, leaked_objects, capture_mode, frozen_threads;
};

#pragma GCC visibility push(default)
extern "C" {
void stand_in_get(Settings *, Counters *);
// Null restores the defaults.
void stand_in_set(const Settings *);
void *stand_in_host_context();
// Moves the virtual clock on, and returns its time.
uint64_t stand_in_spend(uint64_t nanoseconds);
// The same, up to the next tick.
uint64_t stand_in_sleep(uint64_t nanoseconds);
void stand_in_plant_fault(const char *kernels, uint32_t bits);
// One name on each line. The text lasts until the next call.
const char *stand_in_take_kernels_run();
}
#pragma GCC visibility pop
