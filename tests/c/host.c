// Hosts with threads and callbacks of their own.
#include "check.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static EngineHandle engine;
static const EngineCompletion *solo;

static pthread_t start(void *(*work)(void *)) {
    pthread_attr_t small_stack;
    pthread_t thread;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 128 << 10);
    CHECK(pthread_create(&thread, &small_stack, work, NULL) == 0);
    pthread_attr_destroy(&small_stack);
    return thread;
}

static void *submit_fifty(void *unused) {
    for (int i = 0; i < 50; i++) submit(engine, text_request("hello", 6));
    return unused;
}

static void two_threads_submit_while_a_third_steps(void) {
    pthread_t threads[] = {start(submit_fifty), start(submit_fifty)};
    char seen[102] = {0};
    for (int i = 0; i < 100; i++) {
        const EngineCompletion *done = next_completion(engine);
        CHECK(done->id < sizeof seen && !seen[done->id]++ && take_same(done, solo));
    }
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

static atomic_int entered;

static void *wait_until_destroyed(void *unused) {
    entered++;
    while (engine_wait(engine, ENGINE_FOREVER, NULL, NULL) == ENGINE_OK) {}
    return unused;
}

static void *step_until_destroyed(void *unused) {
    EngineStatus status;
    while ((status = engine_step(engine, ENGINE_WHOLE_PASS, NULL, NULL)) != ENGINE_ERROR_INVALID_ARGUMENT) {
        CHECK(status == ENGINE_OK || status == ENGINE_ERROR_BUSY);
        if (status == ENGINE_ERROR_BUSY) atomic_fetch_or(&entered, 2);
    }
    return unused;
}

// The collector holds the request for an hour, so one stepper is inside its step when the other is refused.
static void destroying_wakes_steps_and_waits(void) {
    EngineOptions options = tiny_options();
    options.min_batch = 2;
    options.batch_timeout_us = 3600000000;
    engine = create(options);
    submit(engine, token_request(4, 1));
    pthread_t threads[] = {start(wait_until_destroyed), start(step_until_destroyed), start(step_until_destroyed)};
    while (entered != 3) sched_yield();
    OK(engine_destroy(engine, &error));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);

    engine = create(tiny_options());
    submit(engine, token_request(1000, 5000));
    pthread_t computing = start(step_until_destroyed);
    while (stats_of(engine).batches == 0) sched_yield();
    OK(engine_destroy(engine, &error));
    pthread_join(computing, NULL);
}

static void loads_and_steps_in_the_background(void) {
    EngineOptions options = tiny_options();
    options.background_duty_percent = 50;
    EngineHandle background;
    OK(engine_create_async(&options, &background, &error));
    float loaded;
    for (uint32_t is_ready = 0; !is_ready; sched_yield()) OK(engine_load_progress(background, &loaded, &is_ready, &error));
    CHECK(loaded == 1);
    uint32_t has_events;
    OK(engine_wait(background, 100, &has_events, &error));
    CHECK(!has_events);
    submit(background, text_request("hello", 6));
    OK(engine_wait(background, ENGINE_FOREVER, &has_events, &error));
    CHECK(has_events && take_same(next_completion(background), solo));
    FAILS(engine_step(background, 0, NULL, &error), INVALID_ARGUMENT, "own thread");
    OK(engine_destroy(background, &error));

    OK(engine_create_async(&options, &background, &error));
    OK(engine_destroy(background, &error));

    options.model = "absent";
    OK(engine_create_async(&options, &background, &error));
    while (engine_load_progress(background, NULL, NULL, NULL) == ENGINE_OK) sched_yield();
    FAILS(engine_flush(background, &error), IO, "absent");
    OK(engine_destroy(background, &error));
}

typedef struct {
    float loaded, cancel_at;
    int messages;
} Seen;

static uint32_t on_progress(void *user_data, float loaded) {
    Seen *seen = user_data;
    CHECK(loaded >= seen->loaded && loaded <= 1);
    seen->loaded = loaded;
    return loaded >= seen->cancel_at;
}

static void on_log(void *user_data, uint32_t level, const char *message, uint64_t len) {
    ((Seen *)user_data)->messages++;
    CHECK(level == ENGINE_LOG_INFO && strlen(message) == len && strstr(message, "CPU"));
    CHECK(stats_of(engine).slots == 64);
    FAILS(engine_destroy(engine, &error), BUSY, "callback");
    FAILS(engine_step(engine, 0, NULL, &error), BUSY, "callback");
    FAILS(engine_wait(engine, 0, NULL, &error), BUSY, "callback");
    OK(engine_cancel(engine, submit(engine, text_request("hello", 6)), &error));
    CHECK(take_finish(next_completion(engine)) == ENGINE_FINISH_CANCELLED);
    OK(engine_clear_cache(engine, &error));
}

static void callbacks_report_cancel_and_cannot_destroy(void) {
    Seen seen = {.cancel_at = 2};
    EngineOptions options = tiny_options();
    options.on_progress = on_progress;
    options.on_log = on_log;
    options.user_data = &seen;
    OK(engine_destroy(create(options), &error));
    CHECK(seen.loaded == 1 && seen.messages == 1);
    EngineHandle never;
    seen = (Seen){.cancel_at = 0.3f};
    FAILS(engine_create(&options, &never, &error), CANCELLED, "cancel");
    CHECK(seen.loaded < 1);
    FAILS(engine_create_async(&options, &never, &error), INVALID_ARGUMENT, "on_progress");
}

// Its thread has a small stack, and its chat nests as deeply as a chat may.
static void *use_an_engine_of_its_own(void *unused) {
    EngineHandle own = create(tiny_options());
    char chat[256] = "[{\"role\":\"user\",\"content\":\"hello\",\"extra\":";
    for (int i = 0; i < 120; i++) strcat(chat, i < 60 ? "[" : "]");
    EngineRequest deep = blank_request(2);
    deep.messages_json = strcat(chat, "}]");
    OK(engine_session_create(own, &deep.session, &error));
    CHECK(take_finish(run(own, deep)) == ENGINE_FINISH_MAX_TOKENS);
    const uint8_t *saved;
    uint64_t count;
    OK(engine_session_save(own, deep.session, 1, &saved, &count, &error));
    OK(engine_session_restore(own, saved, count, &deep.session, &error));
    engine_free(saved);
    CHECK(take_finish(run(own, deep)) == ENGINE_FINISH_MAX_TOKENS);
    for (int i = 0; i < 20; i++) CHECK(take_same(run(own, text_request("hello", 6)), solo));
    OK(engine_destroy(own, &error));
    return unused;
}

static void two_engines_work_at_once_on_small_stacks(void) {
    pthread_t threads[] = {start(use_an_engine_of_its_own), start(use_an_engine_of_its_own)};
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

int main(void) {
    engine = create(tiny_options());
    solo = run(engine, text_request("hello", 6));
    two_threads_submit_while_a_third_steps();
    two_engines_work_at_once_on_small_stacks();
    loads_and_steps_in_the_background();
    callbacks_report_cancel_and_cannot_destroy();
    OK(engine_destroy(engine, &error));
    destroying_wakes_steps_and_waits();
    engine_free(solo);
}
