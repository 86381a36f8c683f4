// Forks while other threads are inside the library. A child that hangs is ended by its alarm.
#include "process.h"

#include <pthread.h>
#include <stdatomic.h>

enum { PATIENCE_SECONDS = 120 };

static EngineHandle inherited;
static atomic_int is_over;

static void destroy_inherited(void) { OK(engine_destroy(inherited, &error)); }

// It uses the template engine, the tokenizer and a grammar, which have statics of their own.
static const EngineCompletion *reply_of_a_new_engine(void) {
    EngineOptions options = tiny_options();
    options.chat_template = "{{ messages | length }} {{ messages[0].content }}";
    EngineHandle engine = create(options);
    EngineRequest request = blank_request(2);
    request.user_message = "hello";
    request.regex = "[a-z]+";
    request.ignore_eos = 0;
    const EngineCompletion *done = run(engine, request);
    CHECK(!done->error && done->token_count == 2);
    OK(engine_destroy(engine, &error));
    return done;
}

static void check_inherited_refuses(void) {
    EngineRequest request = token_request(4, 4);
    EngineStats stats = {.size = sizeof stats};
    const EngineCompletion *done;
    EngineSessionId session;
    FAILS(engine_submit(inherited, &request, NULL, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_step(inherited, ENGINE_WHOLE_PASS, NULL, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_wait(inherited, ENGINE_FOREVER, NULL, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_poll_completed(inherited, &done, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_stats(inherited, &stats, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_session_create(inherited, &session, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_pause(inherited, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_set_threads(inherited, 3, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_set_background_duty(inherited, 100, &error), INVALID_ARGUMENT, "fork");
    FAILS(engine_load_progress(inherited, NULL, NULL, &error), INVALID_ARGUMENT, "fork");
}

static int is_child(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) alarm(PATIENCE_SECONDS);
    return !child;
}

static void *reply_once(void *unused) {
    engine_free(reply_of_a_new_engine());
    return unused;
}

// Each round is a process that has never used the library, and forks a little later in its first load.
static void forks_during_the_first_use(void) {
    for (long round = 0; round < 30; round++) {
        if (is_child()) {
            pthread_t thread;
            CHECK(!pthread_create(&thread, NULL, reply_once, NULL));
            EngineOptions options = tiny_options();
            OK(engine_create_async(&options, &inherited, &error));
            usleep((useconds_t)(round * round * 10));
            if (is_child()) {
                atexit(destroy_inherited);
                check_inherited_refuses();
                reply_once(NULL);
                exit(0);
            }
            CHECK(wait_for_child() == 0);
            pthread_join(thread, NULL);
            destroy_inherited();
            _Exit(0);
        }
        CHECK(wait_for_child() == 0);
    }
}

static void destroy_inherited_in_child(void) {
    alarm(PATIENCE_SECONDS);
    check_inherited_refuses();
    destroy_inherited();
}

static void use_inherited(void) { stats_of(inherited); }

// Registered before the library's, the host's handlers run between those.
static void the_hosts_fork_handlers_may_call_the_library(void) {
    if (is_child()) {
        pthread_atfork(use_inherited, use_inherited, destroy_inherited_in_child);
        inherited = create(tiny_options());
        if (is_child()) {
            reply_once(NULL);
            _Exit(0);
        }
        CHECK(wait_for_child() == 0);
        CHECK(take_finish(run(inherited, token_request(4, 4))) == ENGINE_FINISH_MAX_TOKENS);
        _Exit(0);
    }
    CHECK(wait_for_child() == 0);
}

// It spends much of its time in the tables of handles and of loans.
static void *borrow_and_free(void *unused) {
    while (!is_over) FAILS(engine_flush(0, &error), INVALID_ARGUMENT, "handle");
    return unused;
}

static void *generate(void *expected) {
    while (!is_over) CHECK(take_same(run(inherited, token_request(40, 8)), expected));
    return NULL;
}

static void *create_and_destroy(void *unused) {
    while (!is_over) reply_once(NULL);
    return unused;
}

static void forks_beside_busy_threads(void) {
    inherited = create(tiny_options());
    const EngineCompletion *generated = run(inherited, token_request(40, 8)), *expected = reply_of_a_new_engine();
    void *(*works[])(void *) = {borrow_and_free, generate, create_and_destroy};
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, works[i], (void *)generated));
    for (int round = 0; round < 200; round++) {
        if (is_child()) {
            check_inherited_refuses();
            destroy_inherited();
            if (round % 8 == 0) CHECK(take_same(reply_of_a_new_engine(), expected));
            engine_free(expected);
            _Exit(0);
        }
        CHECK(wait_for_child() == 0);
    }
    is_over = 1;
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    destroy_inherited();
}

// The child has none of the workers' threads, whether or not an engine of its parent's still holds them.
static void inherited_workers_refuse(void) {
    EngineOptions options = tiny_options();
    OK(engine_workers_create(2, NULL, 0, ENGINE_WORKER_PRIORITY_NORMAL, &options.workers, &error));
    for (int has_engine = 0; has_engine < 2; has_engine++) {
        if (has_engine) inherited = create(options);
        if (is_child()) {
            EngineHandle engine;
            FAILS(engine_create(&options, &engine, &error), INVALID_ARGUMENT, "fork");
            FAILS(engine_create_async(&options, &engine, &error), INVALID_ARGUMENT, "fork");
            OK(engine_workers_destroy(options.workers, &error));
            OK(engine_workers_create(2, NULL, 0, ENGINE_WORKER_PRIORITY_NORMAL, &options.workers, &error));
            CHECK(take_finish(run(create(options), token_request(40, 4))) == ENGINE_FINISH_MAX_TOKENS);
            _Exit(0);
        }
        CHECK(wait_for_child() == 0);
    }
    OK(engine_workers_destroy(options.workers, &error));
    destroy_inherited();
}

int main(void) {
    forks_during_the_first_use();
    the_hosts_fork_handlers_may_call_the_library();
    forks_beside_busy_threads();
    inherited_workers_refuse();
}
