// The driver calls that the library makes. A stream's work is put off until something waits for it, so a missing wait
// gives a wrong result every time. Misuse ends the process with a message.
#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "card.h"
#include "controls.h"
#include "driver_api.h"
#include "executor.h"
#include "faults.h"
#include "memory.h"

using namespace stand_in;

struct CUctx_st {};

struct CUmod_st {
    std::string_view image;
};

struct CUstream_st {
    std::deque<std::function<void()>> work;
    uint64_t finished = 0;
    uint64_t free_at = 0;  // By the virtual clock.
};

struct CUevent_st {
    CUstream stream = nullptr;
    uint64_t position = 0, reached_at = 0;
    bool blocks = false;

    bool pending() const { return stream && stream->finished < position; }
};

struct CUgraphNode_st {
    const Kernel *kernel;
    Index3 grid;
    std::vector<char> arguments;
    // How it depends on the node before it.
    enum { NOT_YET, WHOLLY, STARTS_EARLY } edge = NOT_YET;
};

struct CUgraph_st {
    std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
    CUgraph source;
    std::deque<CUgraphNode_st> nodes;
};

namespace {

constexpr int LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5;

std::mutex mutex;
Settings settings;
std::condition_variable settings_changed;
Counters counters;
Card card;
bool initialized;
CUctx_st primary, host_context;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local uint64_t thread_calls;
Memory device_memory(true), pinned_memory(false);
std::set<CUmodule> modules;
std::set<CUstream> streams;
std::set<CUevent> events;
std::set<CUgraph> graphs;
std::set<CUgraphExec> executables;

bool exists(CUcontext context) { return context == &host_context || (context == &primary && counters.context_references); }

// NO_CAPTURE is for what the driver calls "potentially unsafe" during a capture: loading, allocating and waiting.
enum Needs { NOTHING, INIT, CONTEXT, NO_CAPTURE };

// A call that is chosen to fail does nothing.
template <class Body> CUresult call(Needs needs, Body body) {
    std::lock_guard lock(mutex);
    if (needs >= INIT && !initialized) violation("a call before cuInit");
    if (needs >= CONTEXT && (contexts.empty() || !exists(contexts.back()))) violation("a call with no current context");
    counters.host_context_calls += needs >= CONTEXT && contexts.back() == &host_context;
    thread_calls++;
    if (settings.is_stub) return CUDA_ERROR_STUB_LIBRARY;
    if (needs == NO_CAPTURE && settings.host_is_capturing && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
        counters.spoiled_captures++;
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    if (++counters.calls >= settings.failing_call && settings.failing_call && counters.calls - settings.failing_call < settings.failing_calls)
        return CUDA_ERROR_UNKNOWN;
    if constexpr (std::is_void_v<decltype(body())>) {
        body();
        return CUDA_SUCCESS;
    } else {
        return body();
    }
}

// For waits and releases, which report a fault of the device but take effect all the same.
template <class Body> CUresult call_regardless(Needs needs, Body body) {
    CUresult result = call(needs, body);
    if (result != CUDA_SUCCESS) {
        std::lock_guard lock(mutex);
        body();
    }
    return result;
}

template <class T> T &checked(const std::set<T *> &live, T *handle) {
    if (!live.count(handle)) violation("a handle is null or destroyed");
    return *handle;
}

template <class T> void create(std::set<T *> &live, T **handle) { live.insert(*handle = new T); }

template <class T> void destroy(std::set<T *> &live, T *handle) {
    delete &checked(live, handle);
    live.erase(handle);
}

// A wait for an event runs another stream from within this one.
void run_until(CUstream_st &stream, uint64_t position) {
    static unsigned depth;
    if (stream.finished >= position) return;
    if (depth++ == 0) device_memory.set_accessible(true);
    for (; stream.finished < position; stream.finished++) {
        stream.work.front()();
        stream.work.pop_front();
    }
    if (--depth == 0) device_memory.set_accessible(false);
}

void run_all(CUstream_st &stream) { run_until(stream, stream.finished + stream.work.size()); }

void wait_while_frozen() {
    std::unique_lock lock(mutex);
    counters.frozen_threads++;
    if (!settings_changed.wait_for(lock, std::chrono::minutes(2), [] { return !settings.is_frozen; }))
        violation("the thread that should thaw the card waits for it");
    counters.frozen_threads--;
}

// A thread that does not block spins.
void wait_until(uint64_t time, bool blocks) {
    counters.waits++;
    if (time <= card.now()) return;
    if (!blocks) counters.spun_nanoseconds += time - card.now();
    card.spend(time - card.now() + (blocks ? WAKE_NANOSECONDS : 0));
}

void require_device(CUdeviceptr address, size_t bytes) {
    if (!device_memory.holds(address, bytes)) violation("%zu bytes at %#llx are not in one allocation", bytes, address);
}

bool is_pinned(const void *address, size_t bytes) { return pinned_memory.holds(uintptr_t(address), bytes); }

uint64_t live_objects() {
    return device_memory.count() + pinned_memory.count() + modules.size() + streams.size() + events.size() + graphs.size() + executables.size();
}

CUresult describe(const CUDA_KERNEL_NODE_PARAMS &launch, CUgraphNode_st &node) {
    const Kernel &kernel = *reinterpret_cast<const Kernel *>(launch.func);
    Index3 grid = {launch.gridDimX, launch.gridDimY, launch.gridDimZ};
    if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) return CUDA_ERROR_INVALID_VALUE;
    if (launch.blockDimX != kernel.threads || launch.blockDimY != 1 || launch.blockDimZ != 1 || launch.sharedMemBytes)
        violation("%s got the wrong block", kernel.name);
    void **extra = launch.extra;
    if (launch.kernelParams || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE ||
        extra[4] != CU_LAUNCH_PARAM_END || *static_cast<size_t *>(extra[3]) != kernel.argument_bytes) {
        violation("%s takes one buffer of %zu bytes", kernel.name, kernel.argument_bytes);
    }
    const char *first = static_cast<const char *>(extra[1]);
    node = {&kernel, grid, std::vector(first, first + kernel.argument_bytes), node.edge};
    return CUDA_SUCCESS;
}

void enqueue_kernel(CUstream stream, const CUgraphNode_st &node, bool in_graph) {
    counters.launches++;
    counters.graph_kernels += in_graph;
    counters.queued_launches++;
    checked(streams, stream).work.push_back([=] {
        if (modules.empty()) violation("%s runs after its module was unloaded", node.kernel->name);
        if (node.edge == node.STARTS_EARLY) {
            device_memory.set_accessible(false);
            run_until_wait(*node.kernel, node.arguments.data());
            device_memory.set_accessible(true);
        }
        run_with_faults(node.kernel->name, device_memory, [&] {
            run_grid(*node.kernel, node.grid, node.arguments.data(), settings.compute_capability < 80);
        });
        counters.queued_launches--;
    });
    uint64_t blocks = uint64_t(node.grid.x) * node.grid.y * node.grid.z;
    if (node.kernel->name == std::string_view("product_staged")) blocks = blocks * settings.staged_percent / 100;
    // A kernel that starts early hides its start behind the one before.
    if (node.edge == node.STARTS_EARLY) stream->free_at -= std::min(stream->free_at, settings.graph_node_nanoseconds);
    stream->free_at = card.run_kernel(stream->free_at, blocks, in_graph, settings);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void stand_in_get(Settings *settings_out, Counters *counters_out) {
    std::lock_guard lock(mutex);
    counters.vram_used_bytes = device_memory.used_bytes();
    counters.live_objects = live_objects();
    counters.pinned_used_bytes = pinned_memory.used_bytes();
    counters.context_depth = contexts.size();
    counters.capture_mode = capture_mode;
    counters.thread_calls = thread_calls;
    counters.busy_nanoseconds = card.busy();
    *settings_out = settings;
    *counters_out = counters;
}

void stand_in_set(const Settings *changed) {
    std::lock_guard lock(mutex);
    settings = changed ? *changed : Settings();
    counters.vram_peak_bytes = device_memory.used_bytes();
    settings_changed.notify_all();
}

// A context such as a host would create for itself. It is always alive.
void *stand_in_host_context() { return &host_context; }

uint64_t stand_in_spend(uint64_t nanoseconds) {
    std::lock_guard lock(mutex);
    card.spend(nanoseconds);
    return card.now();
}

uint64_t stand_in_sleep(uint64_t nanoseconds) {
    std::lock_guard lock(mutex);
    card.sleep(nanoseconds, settings);
    return card.now();
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_UNKNOWN         ? "CUDA_ERROR_UNKNOWN"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                                : nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version) {
    return call(NOTHING, [&] { *version = settings.driver_version; });
}

CUresult cuInit(unsigned flags) {
    return call(NOTHING, [&] {
        initialized = true;
        return flags ? CUDA_ERROR_INVALID_VALUE : settings.devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
    });
}

CUresult cuDeviceGetCount(int *count) {
    return call(INIT, [&] { *count = 1; });
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice) {
    return call(INIT, [&] { *bytes = settings.vram_bytes; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return call(INIT, [&] { *device = ordinal; });
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice) {
    return call(INIT, [&] { snprintf(name, capacity, "Stand-in driver (no GPU)"); });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    return call(INIT, [&] {
        switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = settings.multiprocessors; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = settings.compute_capability / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = settings.compute_capability % 10; break;
        case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = settings.is_integrated; break;
        default: violation("attribute %d is not modelled", attribute);
        }
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    return call(INIT, [&] { *context = &primary, counters.context_references++; });
}

// The last release destroys what the context still holds, which would have leaked had the host shared the context.
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice) {
    return call_regardless(INIT, [&] {
        if (counters.context_references == 0) violation("the primary context is released more often than retained");
        if (--counters.context_references) return;
        counters.leaked_objects += live_objects();
        counters.queued_launches = counters.queued_upload_bytes = 0;
        device_memory.release_all();
        pinned_memory.release_all();
        while (!executables.empty()) destroy(executables, *executables.begin());
        while (!graphs.empty()) destroy(graphs, *graphs.begin());
        while (!events.empty()) destroy(events, *events.begin());
        while (!streams.empty()) destroy(streams, *streams.begin());
        while (!modules.empty()) destroy(modules, *modules.begin());
    });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    return call(INIT, [&] {
        if (!exists(context)) violation("pushing a context that does not exist");
        contexts.push_back(context);
    });
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    return call_regardless(CONTEXT, [&] { *context = contexts.back(), contexts.pop_back(); });
}

// Only a call that restores the default takes effect when it is chosen to fail, as releases do.
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    auto exchange = [&] { std::swap(*mode, capture_mode); };
    return *mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? call_regardless(INIT, exchange) : call(INIT, exchange);
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return call(CONTEXT, [&] { *device = 0; });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    return call(CONTEXT, [&] { *least = LEAST_PRIORITY, *greatest = GREATEST_PRIORITY; });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;
    struct Header {
        uint32_t magic;
        uint16_t version, header_bytes;
        uint64_t content_bytes;
    };
    return call(NO_CAPTURE, [&] {
        auto *header = static_cast<const Header *>(image);
        if (uintptr_t(image) % 8 || header->magic != FATBIN_MAGIC) return CUDA_ERROR_INVALID_IMAGE;
        create(modules, module);
        (*module)->image = {static_cast<const char *>(image), header->header_bytes + header->content_bytes};
        return CUDA_SUCCESS;
    });
}

CUresult cuModuleUnload(CUmodule module) {
    return call_regardless(NO_CAPTURE, [&] { destroy(modules, module); });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return call(CONTEXT, [&] {
        std::string_view image = checked(modules, module).image;
        const Kernel *kernel = find_kernel(name);
        // A fatbin names its source in plain text.
        if (!kernel || image.find(kernel->source) == image.npos) return CUDA_ERROR_NOT_FOUND;
        *function = CUfunction(kernel);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    return call(CONTEXT, [&] {
        *total_bytes = settings.vram_bytes;
        *free_bytes = *total_bytes - std::min(*total_bytes, device_memory.used_bytes());
    });
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    return call(NO_CAPTURE, [&] {
        if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
        uint64_t total = device_memory.used_bytes() + Memory::taken_bytes(bytes);
        if (bytes > settings.vram_bytes || total > settings.vram_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
        counters.allocations++;
        counters.vram_peak_bytes = std::max(counters.vram_peak_bytes, total);
        return (*address = device_memory.allocate(bytes)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

// Frees do not wait, so queued work that still needs the memory faults.
CUresult cuMemFree_v2(CUdeviceptr address) {
    return call_regardless(NO_CAPTURE, [&] { device_memory.release(address); });
}

CUresult cuMemAllocHost_v2(void **address, size_t bytes) {
    return call(NO_CAPTURE, [&] {
        if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
        if (pinned_memory.used_bytes() + bytes > settings.pinned_bytes) return CUresult(settings.pinning_error);
        counters.allocations++;
        return (*address = reinterpret_cast<void *>(pinned_memory.allocate(bytes))) ? CUDA_SUCCESS
                                                                                    : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

CUresult cuMemFreeHost(void *address) {
    return call_regardless(NO_CAPTURE, [&] { pinned_memory.release(uintptr_t(address)); });
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return call(CONTEXT, [&] {
        if (flags != CU_STREAM_NON_BLOCKING || priority != LEAST_PRIORITY)
            violation("a guest's stream must neither block the host's nor outrank it");
        create(streams, stream);
    });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    return call_regardless(CONTEXT, [&] {
        run_all(checked(streams, stream));
        for (CUevent event : events) {
            if (event->stream == stream) event->stream = nullptr;
        }
        destroy(streams, stream);
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call_regardless(NO_CAPTURE, [&] {
        wait_until(checked(streams, stream).free_at, false);
        run_all(*stream);
    });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return call(CONTEXT, [&] {
        if (flags || !checked(events, event).position) violation("waiting for an event that was never recorded");
        // Only the record so far counts; later ones change nothing.
        checked(streams, stream).work.push_back([record = *event] {
            if (streams.count(record.stream)) run_until(*record.stream, record.position);
        });
        card.spend(CALL_NANOSECONDS);
        stream->free_at = std::max(stream->free_at, event->reached_at);
    });
}

// Even pageable memory is read and written late: the driver only says that such copies "might" be synchronous.
static void enqueue_copy(CUstream stream, void *to, const void *from, size_t bytes) {
    checked(streams, stream).work.push_back([=] { memcpy(to, from, bytes); });
    card.spend(CALL_NANOSECONDS);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return call(CONTEXT, [&] {
        require_device(to, bytes);
        counters.bytes_to_device += bytes;
        counters.waits += !is_pinned(from, bytes);
        counters.queued_upload_bytes += bytes;
        enqueue_copy(stream, reinterpret_cast<void *>(to), from, bytes);
        stream->free_at = card.copy_over_link(stream->free_at, bytes, settings);
        stream->work.push_back([=] { counters.queued_upload_bytes -= bytes; });
        if (settings.hasty_uploads) run_all(*stream);
    });
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call(CONTEXT, [&] {
        require_device(from, bytes);
        counters.bytes_to_host += bytes;
        counters.waits += !is_pinned(to, bytes);
        enqueue_copy(stream, to, reinterpret_cast<void *>(from), bytes);
        stream->free_at = card.copy_over_link(stream->free_at, bytes, settings);
    });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call(CONTEXT, [&] {
        require_device(to, bytes);
        require_device(from, bytes);
        if (to < from + bytes && from < to + bytes) violation("a copy overlaps itself");
        enqueue_copy(stream, reinterpret_cast<void *>(to), reinterpret_cast<void *>(from), bytes);
        stream->free_at = card.copy_within(stream->free_at, bytes, settings);
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    return call(CONTEXT, [&] {
        CUgraphNode_st node;
        CUresult result = describe({function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, parameters, extra}, node);
        card.spend(LAUNCH_NANOSECONDS);
        if (result == CUDA_SUCCESS) enqueue_kernel(stream, node, false);
        return result;
    });
}

CUresult cuGraphCreate(CUgraph *graph, unsigned) {
    return call(CONTEXT, [&] { create(graphs, graph); });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return call_regardless(CONTEXT, [&] { destroy(graphs, graph); });
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                                 const CUDA_KERNEL_NODE_PARAMS *launch) {
    return call(CONTEXT, [&] {
        auto &nodes = checked(graphs, graph).nodes;
        if (count && (count != 1 || nodes.empty() || dependencies[0] != &nodes.back()))
            violation("a node depends on another than the one that was added before it");
        CUgraphNode_st &added = *(*node = &nodes.emplace_back());
        if (count || nodes.size() == 1) added.edge = added.WHOLLY;
        return describe(*launch, added);
    });
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    return call(CONTEXT, [&] {
        auto &nodes = checked(graphs, graph).nodes;
        const CUgraphEdgeData expected = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
        if (count != 1 || memcmp(edge, &expected, sizeof expected) || nodes.size() < 2 || *from != &nodes.end()[-2] ||
            *to != &nodes.back() || (*to)->edge != (*to)->NOT_YET)
            violation("only a programmatic edge between the last two nodes is modelled");
        if (settings.compute_capability < 90) violation("on this card a kernel that starts early would not wait");
        if (!settings.takes_early_starts) return CUDA_ERROR_INVALID_VALUE;
        (*to)->edge = (*to)->STARTS_EARLY;
        return CUDA_SUCCESS;
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    return call(CONTEXT, [&] {
        if (flags) violation("only default graphs are modelled");
        for (const CUgraphNode_st &node : checked(graphs, graph).nodes) {
            if (node.edge == node.NOT_YET) violation("a node may run before the one that was added before it");
        }
        create(executables, executable);
        **executable = {graph, checked(graphs, graph).nodes};
        card.spend(graph->nodes.size() * BUILD_NODE_NANOSECONDS);
        counters.graphs_built++;
    });
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *launch) {
    return call(CONTEXT, [&] {
        auto &originals = checked(graphs, checked(executables, executable).source).nodes;
        card.spend(UPDATE_NODE_NANOSECONDS);
        counters.graph_updates++;
        for (size_t index = 0; index < originals.size(); index++) {
            if (&originals[index] == node) return describe(*launch, executable->nodes[index]);
        }
        violation("a node is not of its executable's graph");
    });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return call_regardless(CONTEXT, [&] { destroy(executables, executable); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return call(CONTEXT, [&] {
        card.spend(LAUNCH_NANOSECONDS);
        counters.graph_launches++;
        for (const CUgraphNode_st &node : checked(executables, executable).nodes) enqueue_kernel(stream, node, true);
    });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return call(CONTEXT, [&] {
        if (flags & ~CU_EVENT_BLOCKING_SYNC) violation("only default and blocking events are modelled");
        create(events, event);
        (*event)->blocks = flags;
    });
}

CUresult cuEventDestroy_v2(CUevent event) {
    return call_regardless(CONTEXT, [&] { destroy(events, event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call(CONTEXT, [&] {
        // A mark gives the record a position of its own.
        checked(streams, stream).work.push_back([] {});
        card.spend(CALL_NANOSECONDS);
        checked(events, event).stream = stream;
        event->position = stream->finished + stream->work.size();
        event->reached_at = std::max(stream->free_at, card.now());
    });
}

// The first poll that finds the event reached runs the work before it, and counts as a wait.
CUresult cuEventQuery(CUevent event) {
    return call(NO_CAPTURE, [&] {
        card.spend(CALL_NANOSECONDS);
        counters.spun_nanoseconds += CALL_NANOSECONDS;
        if (checked(events, event).reached_at > card.now()) return CUDA_ERROR_NOT_READY;
        counters.waits += event->pending();
        if (event->pending()) run_until(*event->stream, event->position);
        return CUDA_SUCCESS;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    wait_while_frozen();
    return call_regardless(NO_CAPTURE, [&] {
        uint64_t reached_at = checked(events, event).reached_at;
        wait_until(reached_at, event->blocks);
        if (event->pending()) run_until(*event->stream, event->position);
    });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return call(CONTEXT, [&] {
        if (!checked(events, start).position || !checked(events, end).position)
            violation("timing an event that was never recorded");
        if (start->pending() || end->pending()) return CUDA_ERROR_NOT_READY;
        *milliseconds = int64_t(end->reached_at - start->reached_at) * 1e-6f;
        return CUDA_SUCCESS;
    });
}

}  // extern "C"
