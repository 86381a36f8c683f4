// Memory, threads, files and processor time: the engine takes what it was allowed, and gives all of it back.
#include "process.h"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static EngineRequest long_prompt(uint64_t count, uint32_t first) {
    static uint32_t tokens[2000];
    for (uint32_t i = 0; i < count; i++) tokens[i] = 10 + (first + i * 7) % 300;
    EngineRequest request = blank_request(1);
    request.tokens = tokens;
    request.token_count = count;
    return request;
}

static void fifty_engines_leave_nothing_behind(void) {
    long files = open_files(), resident = status_of_process("RssAnon:"), mapped = 0, heap = 0;
    for (int round = 0; round < 50; round++) {
        EngineHandle engine = create(tiny_options());
        for (uint32_t i = 0; round == 0 && i < 32; i++) engine_free(run(engine, long_prompt(500, i)));
        CHECK(round > 0 || status_of_process("RssAnon:") > resident + 4096);
        EngineRequest chat = blank_request(4);
        chat.user_message = "hello";
        engine_free(run(engine, chat));
        OK(engine_destroy(engine, &error));
        CHECK(has_threads(1) && open_files() == files);
        CHECK(round > 0 || status_of_process("RssAnon:") < resident + 2048);
        if (round == 10) mapped = status_of_process("VmData:"), heap = (long)mallinfo2().uordblks;
    }
    CHECK(status_of_process("RssAnon:") < resident + 4096);
    // The C library may yet add a few arenas and stacks; a leak of 1 KB of heap or 1 MB of mapping a round is more.
    CHECK(status_of_process("VmData:") < mapped + 39 * 1024);
    CHECK((long)mallinfo2().uordblks < heap + 39 * 1024);
}

static atomic_int is_loading, messages;

static void count_message(void *user_data, uint32_t level, const char *message, uint64_t len) {
    (void)user_data, (void)level, (void)message, (void)len;
    CHECK(is_loading);
    messages++;
}

static void destroying_at_any_point_of_a_load_leaves_no_thread_or_callback(void) {
    EngineOptions options = tiny_options();
    options.on_log = count_message;
    int files = open_files();
    for (int tenths = 0; tenths <= 10; tenths++) {
        EngineHandle engine;
        is_loading = 1;
        OK(engine_create_async(&options, &engine, &error));
        float loaded = 0;
        uint32_t is_ready = 0;
        while (tenths < 10 ? loaded * 10 < tenths : !is_ready) OK(engine_load_progress(engine, &loaded, &is_ready, &error));
        OK(engine_destroy(engine, &error));
        is_loading = 0;
        CHECK(has_threads(1) && open_files() == files);
    }
    CHECK(messages > 0);
}

static void an_idle_engine_sleeps(void) {
    EngineOptions options = tiny_options();
    options.background_duty_percent = 100;
    EngineHandle engine = create(options);
    submit(engine, token_request(8, 8));
    OK(engine_wait(engine, ENGINE_FOREVER, NULL, &error));
    // The host's, a worker, and one each that prepares, follows grammars and steps.
    CHECK(has_threads(5));
    sleep_ms(100);
    long before = cpu_time_us(CLOCK_PROCESS_CPUTIME_ID);
    sleep_ms(500);
    CHECK(cpu_time_us(CLOCK_PROCESS_CPUTIME_ID) - before < 10000);
    OK(engine_destroy(engine, &error));
}

// On one thread, with all of a 2,000-token prompt in one pass.
static EngineHandle start_a_long_pass(void) {
    EngineOptions options = tiny_options();
    options.threads = 1;
    options.chunk_tokens = 2048;
    EngineHandle engine = create(options);
    submit(engine, long_prompt(2000, 0));
    return engine;
}

// Steps are measured in the thread's own time, which other programs cannot lengthen.
static uint64_t steps_that_keep_the_thread_limit_and_a_budget(long budget_us) {
    EngineHandle engine = start_a_long_pass();
    uint64_t steps = 0, overruns = 0;
    for (uint64_t unfinished = 1; unfinished; steps++) {
        long start = cpu_time_us(CLOCK_THREAD_CPUTIME_ID);
        OK(engine_step(engine, (uint64_t)budget_us, &unfinished, &error));
        overruns += cpu_time_us(CLOCK_THREAD_CPUTIME_ID) - start > budget_us + 1000;
        CHECK(has_threads(3));
    }
    CHECK(stats_of(engine).batches == 1 && overruns <= 1 + steps / 10);
    OK(engine_destroy(engine, &error));
    return steps;
}

static void *step_a_whole_pass(void *engine) {
    OK(engine_step(*(EngineHandle *)engine, ENGINE_WHOLE_PASS, NULL, &error));
    return NULL;
}

// Calls that waited for the step would never return inside its pass. A busy machine may need a few tries to show it.
static void submitting_and_polling_do_not_wait_for_a_step(void) {
    for (int tries = 0, were_inside = 0; !were_inside; CHECK(++tries < 500)) {
        EngineHandle engine = start_a_long_pass();
        pthread_t stepper;
        CHECK(!pthread_create(&stepper, NULL, step_a_whole_pass, &engine));
        EngineRequestStatus status = {.size = sizeof status};
        for (; status.state == ENGINE_STATE_PENDING; sched_yield()) OK(engine_request_status(engine, 1, &status, &error));
        const EngineCompletion *done;
        submit(engine, text_request("hello", 1));
        OK(engine_poll_completed(engine, &done, &error));
        were_inside = stats_of(engine).batches == 0;
        engine_free(done);
        pthread_join(stepper, NULL);
        OK(engine_destroy(engine, &error));
    }
}

int main(void) {
    fifty_engines_leave_nothing_behind();
    destroying_at_any_point_of_a_load_leaves_no_thread_or_callback();
    an_idle_engine_sleeps();
    CHECK(steps_that_keep_the_thread_limit_and_a_budget(4000) < steps_that_keep_the_thread_limit_and_a_budget(100));
    submitting_and_polling_do_not_wait_for_a_step();
}
