// libengine for C++17: ownership and exceptions over libengine.h, which documents each call. MIT OR Apache-2.0.
#ifndef LIBENGINE_HPP
#define LIBENGINE_HPP

#include <libengine.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace libengine {

// A refused call. A request that fails later has `status` and `error` in its completion.
struct Error : std::runtime_error {
    Error(EngineStatus code, const char *message) : std::runtime_error(message), status(code) {}
    EngineStatus status;
};

struct Free {
    void operator()(const void *pointer) const noexcept { engine_free(pointer); }
};

// A result from the library. It may outlive its engine.
template <class T>
using Owned = std::unique_ptr<const T, Free>;

namespace detail {

template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
    const char *message = nullptr;
    if (EngineStatus status = function(arguments..., &message)) throw Error(status, Owned<char>(message).get());
}

// For a function with one output.
template <class T, class Function, class... Arguments>
T get(Function function, Arguments... arguments) {
    T output{};
    call(function, arguments..., &output);
    return output;
}

// For a function that fills the caller's struct.
template <class T, class Function, class... Arguments>
T filled(Function function, Arguments... arguments) {
    T output{};
    output.size = sizeof output;
    call(function, arguments..., &output);
    return output;
}

// For a function that gives a pointer and a count.
template <class Container, class Function, class... Arguments>
Container copied(Function function, Arguments... arguments) {
    const typename Container::value_type *items = nullptr;
    uint64_t count = 0;
    call(function, arguments..., &items, &count);
    Owned<typename Container::value_type> owner(items);
    return Container(items, items + count);
}

// The library reads NULL as "not set".
inline const char *address(std::string_view text) { return text.data() ? text.data() : ""; }

inline uint64_t microseconds(std::chrono::microseconds time) { return uint64_t((std::max<int64_t>)(time.count(), 0)); }

}  // namespace detail

// A GGUF file that only you can read, such as one in an encrypted archive. `read` fills up to `count` bytes from `offset`
// and returns how many. It is called on any thread, one call at a time, and may throw.
struct ModelReader {
    uint64_t byte_count;
    std::function<uint64_t(uint64_t offset, void *buffer, uint64_t count)> read;
};

namespace detail {

// Keeps a reader at one address for as long as the library calls it, and keeps its exceptions out of the library.
class LentReader {
public:
    explicit LentReader(ModelReader reader) : reader_(std::move(reader)) {}

    EngineOptions lend_to(EngineOptions options) {
        options.on_read = read;
        options.read_user_data = this;
        options.model_byte_count = reader_.byte_count;
        return options;
    }

    // Makes a call that loads. Its Error has any exception of the reader's nested in it.
    template <class Load>
    auto explain(Load load) {
        try {
            return load();
        } catch (const Error &error) {
            std::lock_guard<std::mutex> lock(mutex_);
            if (!failure_ || error.status != ENGINE_ERROR_IO) throw;
            try {
                std::rethrow_exception(failure_);
            } catch (...) {
                std::throw_with_nested(error);
            }
        }
    }

private:
    static int64_t read(void *user_data, uint64_t offset, void *buffer, uint64_t count) noexcept {
        auto *self = static_cast<LentReader *>(user_data);
        try {
            return int64_t(self->reader_.read(offset, buffer, count));
        } catch (...) {
            std::lock_guard<std::mutex> lock(self->mutex_);
            self->failure_ = std::current_exception();
            return -1;
        }
    }

    ModelReader reader_;
    std::mutex mutex_;
    std::exception_ptr failure_;
};

}  // namespace detail

// Threads for several engines to compute on: set `workers` in their options to handle(). They may outlive this object.
class Workers {
public:
    explicit Workers(uint64_t threads = ENGINE_UNSET, const std::vector<uint32_t> &cpus = {},
                     uint32_t priority = ENGINE_WORKER_PRIORITY_NORMAL)
        : handle_(detail::get<EngineWorkersHandle>(engine_workers_create, threads, cpus.data(), cpus.size(), priority)) {}
    Workers(Workers &&other) noexcept : handle_(std::exchange(other.handle_, 0)) {}
    Workers &operator=(Workers other) noexcept {
        std::swap(handle_, other.handle_);
        return *this;
    }
    ~Workers() {
        if (handle_) engine_workers_destroy(handle_, nullptr);
    }

    EngineWorkersHandle handle() const noexcept { return handle_; }

private:
    EngineWorkersHandle handle_;
};

// The C structs with their defaults set. They point to your text, which must last until the call that takes them.
struct Options : EngineOptions {
    explicit Options(const char *model_path = nullptr) {
        detail::call(engine_options_init, this, sizeof(EngineOptions));
        model = model_path;
    }
};

struct Request : EngineRequest {
    explicit Request(const char *message = nullptr) {
        detail::call(engine_request_init, this, sizeof(EngineRequest));
        user_message = message;
    }
};

struct Piece {
    EngineRequestId id;
    std::string text;
    bool is_reasoning;
};

struct Progress {
    float loaded;
    bool is_ready;
};

inline std::string_view version() { return engine_version(); }

// The machine's GPUs. Give one's `device` and `index` as the options `device` and `device_index`.
inline std::vector<Owned<EngineGpu>> gpus() {
    std::vector<Owned<EngineGpu>> listed;
    while (auto gpu = Owned<EngineGpu>(detail::get<const EngineGpu *>(engine_gpu, listed.size())))
        listed.push_back(std::move(gpu));
    return listed;
}

inline EnginePlan plan(const EngineOptions &options) { return detail::filled<EnginePlan>(engine_plan, &options); }

inline EnginePlan plan(const EngineOptions &options, ModelReader reader) {
    detail::LentReader lent(std::move(reader));
    return lent.explain([&] { return plan(lent.lend_to(options)); });
}

// A conversation, closed when it goes out of scope. It may outlive its engine.
class Session {
public:
    Session(Session &&other) noexcept : engine_(other.engine_), id_(std::exchange(other.id_, 0)) {}
    Session &operator=(Session other) noexcept {
        std::swap(engine_, other.engine_);
        std::swap(id_, other.id_);
        return *this;
    }
    ~Session() {
        if (id_) engine_session_close(engine_, id_, nullptr);
    }

    EngineSessionId id() const noexcept { return id_; }
    EngineRequestId submit(EngineRequest request) {
        request.session = id_;
        return detail::get<EngineRequestId>(engine_submit, engine_, &request);
    }
    void configure(const EngineRequest &settings) { detail::call(engine_session_configure, engine_, id_, &settings); }
    void interrupt(std::string_view shown) { change(engine_session_interrupt, shown); }
    void set_system_message(std::string_view text) { change(engine_session_set_system_message, text); }
    void set_state_message(std::string_view text) { change(engine_session_set_state_message, text); }
    void set_messages(std::string_view json) { change(engine_session_set_messages, json); }
    void add_message(uint32_t role, std::string_view text) { change(engine_session_add_message, text, role); }
    void answer_open_calls(std::string_view result) { change(engine_session_answer_open_calls, result); }
    void edit_message(int64_t index, std::string_view text) { change(engine_session_edit_message, text, index); }
    void remove_messages(int64_t first, uint64_t count = 1) {
        detail::call(engine_session_remove_messages, engine_, id_, first, count);
    }
    Owned<EngineMessage> message(int64_t index) const {
        return Owned<EngineMessage>(detail::get<const EngineMessage *>(engine_session_message, engine_, id_, index));
    }
    EngineSessionStatus status() const {
        return detail::filled<EngineSessionStatus>(engine_session_status, engine_, id_);
    }
    Session fork() const { return {engine_, detail::get<EngineSessionId>(engine_session_fork, engine_, id_)}; }
    void rewind(uint64_t turns) { detail::call(engine_session_rewind, engine_, id_, turns); }
    Owned<EngineSessionInfo> info() const {
        return Owned<EngineSessionInfo>(detail::get<const EngineSessionInfo *>(engine_session_info, engine_, id_));
    }
    std::vector<uint8_t> save(bool with_kv = false) const {
        return detail::copied<std::vector<uint8_t>>(engine_session_save, engine_, id_, with_kv);
    }
    void save_file(std::string_view path, bool with_kv = false) const {
        detail::call(engine_session_save_file, engine_, id_, with_kv, detail::address(path), path.size());
    }

private:
    friend class Engine;
    Session(EngineHandle engine, EngineSessionId id) noexcept : engine_(engine), id_(id) {}

    // For a function whose last input is a text.
    template <class Function, class... Arguments>
    void change(Function function, std::string_view text, Arguments... before) {
        detail::call(function, engine_, id_, before..., detail::address(text), text.size());
    }

    EngineHandle engine_;
    EngineSessionId id_;
};

// A loaded model, destroyed when it goes out of scope. Its methods are as safe between threads as the C calls.
class Engine {
public:
    explicit Engine(const EngineOptions &options) : handle_(detail::get<EngineHandle>(engine_create, &options)) {}
    // Returns at once; follow it with load_progress.
    static Engine load_async(const EngineOptions &options) {
        return Engine(detail::get<EngineHandle>(engine_create_async, &options));
    }
    // Both take the model from a reader, which the engine keeps for as long as it lives.
    Engine(const EngineOptions &options, ModelReader reader) : Engine(engine_create, options, std::move(reader)) {}
    static Engine load_async(const EngineOptions &options, ModelReader reader) {
        return Engine(engine_create_async, options, std::move(reader));
    }
    Engine(Engine &&other) noexcept : handle_(std::exchange(other.handle_, 0)), reader_(std::move(other.reader_)) {}
    Engine &operator=(Engine other) noexcept {
        std::swap(handle_, other.handle_);
        std::swap(reader_, other.reader_);
        return *this;
    }
    ~Engine() {
        if (handle_) engine_destroy(handle_, nullptr);
    }

    EngineHandle handle() const noexcept { return handle_; }
    Progress load_progress() const {
        float loaded = 0;
        auto ask = [&] { return detail::get<uint32_t>(engine_load_progress, handle_, &loaded) != 0; };
        bool is_ready = reader_ ? reader_->explain(ask) : ask();
        return {loaded, is_ready};
    }

    EngineRequestId submit(const EngineRequest &request) {
        return detail::get<EngineRequestId>(engine_submit, handle_, &request);
    }
    // Both give the number of unfinished requests. Without a budget, a step is one whole pass.
    uint64_t step() { return detail::get<uint64_t>(engine_step, handle_, ENGINE_WHOLE_PASS); }
    uint64_t step(std::chrono::microseconds budget) {
        return detail::get<uint64_t>(engine_step, handle_, detail::microseconds(budget));
    }
    // Both tell whether there is something to poll.
    bool wait() { return detail::get<uint32_t>(engine_wait, handle_, ENGINE_FOREVER) != 0; }
    bool wait(std::chrono::microseconds timeout) {
        return detail::get<uint32_t>(engine_wait, handle_, detail::microseconds(timeout)) != 0;
    }
    void cancel(EngineRequestId id) { detail::call(engine_cancel, handle_, id); }
    void flush() { detail::call(engine_flush, handle_); }
    void pause() { detail::call(engine_pause, handle_); }
    void resume() { detail::call(engine_resume, handle_); }
    void set_threads(uint64_t threads) { detail::call(engine_set_threads, handle_, threads); }
    void set_background_duty(uint32_t percent) { detail::call(engine_set_background_duty, handle_, percent); }
    EngineRequestStatus status(EngineRequestId id) const {
        return detail::filled<EngineRequestStatus>(engine_request_status, handle_, id);
    }

    // The next piece of text or completion, in order. Null if there is none.
    Owned<EngineEvent> poll_event() {
        return Owned<EngineEvent>(detail::get<const EngineEvent *>(engine_poll_event, handle_));
    }
    // Null if there is none.
    Owned<EngineCompletion> poll_completed() {
        return Owned<EngineCompletion>(detail::get<const EngineCompletion *>(engine_poll_completed, handle_));
    }
    std::optional<Piece> poll_text() {
        EngineRequestId id = 0;
        const char *text = nullptr;
        uint64_t length = 0;
        bool is_reasoning = detail::get<uint32_t>(engine_poll_text, handle_, &id, &text, &length) != 0;
        if (Owned<char> owner{text}) return Piece{id, std::string(text, length), is_reasoning};
        return std::nullopt;
    }

    EngineStats stats() const { return detail::filled<EngineStats>(engine_stats, handle_); }
    Owned<EngineInfo> info() const { return Owned<EngineInfo>(detail::get<const EngineInfo *>(engine_info, handle_)); }
    std::vector<uint32_t> tokenize(std::string_view text, bool add_start = false, bool parse_special = false) const {
        return detail::copied<std::vector<uint32_t>>(engine_tokenize, handle_, detail::address(text), text.size(),
                                                     add_start, parse_special);
    }
    std::string detokenize(const std::vector<uint32_t> &tokens, bool show_special = false) const {
        return detail::copied<std::string>(engine_detokenize, handle_, tokens.data(), tokens.size(), show_special);
    }

    Session session() { return open(engine_session_create); }
    Session restore_session(const std::vector<uint8_t> &saved) {
        return open(engine_session_restore, saved.data(), saved.size());
    }
    Session restore_session_file(std::string_view path) {
        return open(engine_session_restore_file, detail::address(path), path.size());
    }

    // These three end with a completion. Without a path, that of a save has its bytes.
    EngineRequestId submit_save(const std::vector<EngineSessionId> &sessions, bool with_kv = false,
                                std::optional<std::string_view> path = std::nullopt) {
        return detail::get<EngineRequestId>(engine_submit_save, handle_, sessions.data(), sessions.size(), with_kv,
                                            path ? detail::address(*path) : nullptr, path ? path->size() : 0);
    }
    EngineRequestId submit_restore(const uint8_t *saved, uint64_t count) {
        return detail::get<EngineRequestId>(engine_submit_restore, handle_, saved, count);
    }
    EngineRequestId submit_restore_file(std::string_view path) {
        return detail::get<EngineRequestId>(engine_submit_restore_file, handle_, detail::address(path), path.size());
    }
    // Takes over the sessions that a restore has opened. Call it once for each completion.
    std::vector<Session> take_sessions(const EngineCompletion &restored) {
        std::vector<Session> sessions;
        for (uint64_t i = 0; i < restored.session_count; i++) sessions.push_back({handle_, restored.sessions[i]});
        return sessions;
    }

    EngineAdapterId load_adapter(std::string_view path) {
        return detail::get<EngineAdapterId>(engine_adapter_load, handle_, detail::address(path), path.size());
    }
    EngineAdapterId load_adapter_bytes(const void *bytes, uint64_t count) {
        return detail::get<EngineAdapterId>(engine_adapter_load_bytes, handle_, bytes, count);
    }
    void unload_adapter(EngineAdapterId adapter) { detail::call(engine_adapter_unload, handle_, adapter); }

    // How many of the prompt's tokens would come from the cache now, and how many it has.
    std::pair<uint64_t, uint64_t> cached_tokens(const EngineRequest &request) const {
        std::pair<uint64_t, uint64_t> counts;
        detail::call(engine_cached_tokens, handle_, &request, &counts.first, &counts.second);
        return counts;
    }
    void unpin(EngineRequestId id) { detail::call(engine_unpin, handle_, id); }
    void clear_cache() { detail::call(engine_clear_cache, handle_); }
    void set_budget(uint64_t vram_bytes, uint64_t ram_bytes) {
        detail::call(engine_set_budget, handle_, vram_bytes, ram_bytes);
    }
    void set_layer_priority(uint64_t first_layer, uint64_t layer_count, int32_t priority) {
        detail::call(engine_set_layer_priority, handle_, first_layer, layer_count, priority);
    }
    void evict_layers(uint64_t first_layer, uint64_t layer_count, uint32_t tier) {
        detail::call(engine_evict_layers, handle_, first_layer, layer_count, tier);
    }

    void start_trace() { detail::call(engine_trace_start, handle_); }
    std::string stop_trace() { return detail::copied<std::string>(engine_trace_stop, handle_); }

private:
    explicit Engine(EngineHandle handle) noexcept : handle_(handle) {}
    Engine(decltype(&engine_create) create, const EngineOptions &options, ModelReader reader)
        : handle_(0), reader_(std::make_unique<detail::LentReader>(std::move(reader))) {
        EngineOptions lent = reader_->lend_to(options);
        handle_ = reader_->explain([&] { return detail::get<EngineHandle>(create, &lent); });
    }

    template <class Function, class... Arguments>
    Session open(Function function, Arguments... arguments) {
        return {handle_, detail::get<EngineSessionId>(function, handle_, arguments...)};
    }

    EngineHandle handle_;
    std::unique_ptr<detail::LentReader> reader_;
};

}  // namespace libengine

#endif
