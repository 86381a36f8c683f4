// Pausing, threads, the duty and shared workers, as the system sees them.
#include "process.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

// The threads that prepare and that follow grammars.
enum { THREADS_OF_AN_ENGINE = 2, NOBODY = 65534 };

// Gives the ids of up to 16 threads whose names start so.
static int threads_named(const char *start, pid_t *ids) {
    DIR *listing = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; count < 16 && (entry = readdir(listing));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        if (fgets(name, sizeof name, file) && !strncmp(name, start, strlen(start))) ids[count++] = atoi(entry->d_name);
        fclose(file);
    }
    closedir(listing);
    return count;
}

static cpu_set_t cpus_of(pid_t thread) {
    cpu_set_t set;
    CHECK(!sched_getaffinity(thread, sizeof set, &set));
    return set;
}

static uint32_t last_cpu(void) {
    cpu_set_t set = cpus_of(0);
    uint32_t cpu = CPU_SETSIZE - 1;
    while (!CPU_ISSET(cpu, &set)) cpu--;
    return cpu;
}

// A thread names and places itself as it starts, so this waits for that.
static int are_placed(const char *name, int count, cpu_set_t cpus, int nice) {
    for (int tries = 0; tries < 20000; tries++, sleep_ms(1)) {
        pid_t ids[16];
        int found = threads_named(name, ids), placed = 0;
        for (int i = 0; i < found; i++) {
            cpu_set_t own = cpus_of(ids[i]);
            placed += CPU_EQUAL(&own, &cpus) && getpriority(PRIO_PROCESS, (id_t)ids[i]) == nice;
        }
        if (found == count && placed == count) return 1;
    }
    return 0;
}

static EngineHandle create_on(EngineWorkersHandle workers) {
    EngineOptions options = tiny_options();
    options.threads = ENGINE_UNSET;
    options.workers = workers;
    return create(options);
}

static long times_that_all_threads_have_slept(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

static void a_paused_engine_sleeps_past_a_deadline(void) {
    EngineOptions options = tiny_options();
    options.background_duty_percent = 100;
    EngineHandle engine = create(options);
    OK(engine_pause(engine, &error));
    submit(engine, token_request(8, 8));
    EngineRequest hurried = token_request(500, 500);
    hurried.deadline_us = 1000;
    submit(engine, hurried);
    sleep_ms(100);
    long time = cpu_time_us(CLOCK_PROCESS_CPUTIME_ID), sleeps = times_that_all_threads_have_slept();
    uint32_t has_events;
    OK(engine_wait(engine, 300000, &has_events, &error));
    CHECK(!has_events && cpu_time_us(CLOCK_PROCESS_CPUTIME_ID) - time < 10000);
    CHECK(times_that_all_threads_have_slept() - sleeps < 20);

    // Nor does a loop of whole-pass steps spin.
    OK(engine_set_background_duty(engine, 0, &error));
    sleeps = times_that_all_threads_have_slept();
    for (int step = 0; step < 10; step++) OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    CHECK(times_that_all_threads_have_slept() - sleeps >= 8);
    EngineStats stats = stats_of(engine);
    CHECK(stats.is_paused && stats.paused_us >= 400000 && stats.batches == 0 && stats.requests_completed == 0);

    OK(engine_resume(engine, &error));
    uint32_t first = take_finish(next_completion(engine)), second = take_finish(next_completion(engine));
    CHECK(first != second && (first == ENGINE_FINISH_DEADLINE || second == ENGINE_FINISH_DEADLINE));
    OK(engine_pause(engine, &error));
    submit(engine, token_request(8, 8));
    OK(engine_destroy(engine, &error));
    CHECK(has_threads(1));
}

static long time_of_thread_us(pid_t thread) {
    char path[64];
    long nanoseconds = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/schedstat", thread);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%ld", &nanoseconds) == 1);
    fclose(file);
    return nanoseconds / 1000;
}

static void added_threads_work_and_then_sleep(const EngineCompletion *expected) {
    EngineOptions options = tiny_options();
    options.threads = 1;
    EngineHandle engine = create(options);
    // A game's main thread is often bound to one processor. New workers must not inherit that.
    cpu_set_t all = cpus_of(0), one;
    CPU_ZERO(&one);
    CPU_SET(last_cpu(), &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one));
    OK(engine_set_threads(engine, 3, &error));
    CHECK(!sched_setaffinity(0, sizeof all, &all));
    CHECK(are_placed("engine-work", 2, all, getpriority(PRIO_PROCESS, 0)));

    pid_t third;
    CHECK(threads_named("engine-work-2", &third) == 1);
    for (uint64_t threads = 3; threads >= 2; threads--) {
        OK(engine_set_threads(engine, threads, &error));
        OK(engine_clear_cache(engine, &error));
        sleep_ms(200);
        long before = time_of_thread_us(third);
        CHECK(take_same(run(engine, token_request(200, 8)), expected) && stats_of(engine).threads == threads);
        sleep_ms(100);
        CHECK((time_of_thread_us(third) > before) == (threads == 3));
    }
    OK(engine_destroy(engine, &error));
    CHECK(has_threads(1));
}

static void workers_end_with_their_last_owner(const EngineCompletion *expected) {
    for (int last = 0; last < 3; last++) {
        EngineWorkersHandle workers;
        OK(engine_workers_create(4, NULL, 0, ENGINE_WORKER_PRIORITY_NORMAL, &workers, &error));
        EngineHandle engines[] = {create_on(workers), create_on(workers)};
        CHECK(has_threads(1 + 3 + 2 * THREADS_OF_AN_ENGINE));
        for (int turn = 1; turn <= 3; turn++) {
            CHECK(are_placed("engine-work", 3, cpus_of(0), getpriority(PRIO_PROCESS, 0)));
            int owner = (last + turn) % 3;
            if (owner == 2) {
                OK(engine_workers_destroy(workers, &error));
            } else {
                CHECK(take_same(run(engines[owner], token_request(200, 8)), expected));
                OK(engine_destroy(engines[owner], &error));
            }
        }
        CHECK(has_threads(1));
    }
}

static void workers_and_stepping_threads_are_placed_and_the_hosts_are_not(void) {
    cpu_set_t before = cpus_of(0), one;
    int nice = getpriority(PRIO_PROCESS, 0);
    uint32_t cpu = last_cpu();
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    for (int is_lowest = 0; is_lowest < 2; is_lowest++) {
        EngineWorkersHandle workers;
        uint32_t priority = is_lowest ? ENGINE_WORKER_PRIORITY_LOWEST : ENGINE_WORKER_PRIORITY_LOW;
        int wanted = is_lowest ? 19 : nice > 10 ? nice : 10;
        OK(engine_workers_create(3, &cpu, 1, priority, &workers, &error));
        EngineHandle engine = create_on(workers);
        OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
        OK(engine_set_background_duty(engine, 50, &error));
        CHECK(are_placed("engine-work", 2, one, wanted) && are_placed("engine-step", 1, one, wanted));
        cpu_set_t after = cpus_of(0);
        CHECK(CPU_EQUAL(&before, &after) && getpriority(PRIO_PROCESS, 0) == nice);
        OK(engine_workers_destroy(workers, &error));
        OK(engine_destroy(engine, &error));
        CHECK(has_threads(1));
    }
}

static void mistakes_and_refusals_are_named(void) {
    EngineWorkersHandle workers;
    uint32_t cpus[] = {last_cpu(), 5000};
    FAILS(engine_workers_create(1, cpus, 2, 0, &workers, &error), INVALID_ARGUMENT, "processor 5000 does not exist");
    FAILS(engine_workers_create(2, cpus + 1, 1, 0, &workers, &error), INVALID_ARGUMENT, "processor 5000");
    FAILS(engine_workers_create(2, NULL, 1, 0, &workers, &error), INVALID_ARGUMENT, "cpus is NULL");
    FAILS(engine_workers_create(2, NULL, 0, 9, &workers, &error), INVALID_ARGUMENT, "priority is 9");
    FAILS(engine_workers_create(0, NULL, 0, 0, &workers, &error), INVALID_ARGUMENT, "threads is 0");
    FAILS(engine_workers_create(2, NULL, 0, 0, NULL, &error), INVALID_ARGUMENT, "workers");

    OK(engine_workers_create(ENGINE_UNSET, cpus, 1, 0, &workers, &error));
    EngineHandle engine = create_on(workers);
    FAILS(engine_set_threads(engine, 2, &error), INVALID_ARGUMENT, "created for 1");
    FAILS(engine_set_background_duty(engine, 101, &error), INVALID_ARGUMENT, "duty is 101");
    FAILS(engine_workers_destroy(engine, &error), INVALID_ARGUMENT, "not a set of workers");
    FAILS(engine_destroy(workers, &error), INVALID_ARGUMENT, "not an engine");
    OK(engine_destroy(engine, &error));
    OK(engine_workers_destroy(workers, &error));
    FAILS(engine_workers_destroy(workers, &error), INVALID_ARGUMENT, "destroyed");

    OK(engine_workers_create(2, NULL, 0, 0, &workers, &error));
    engine = create_on(workers);
    engine_release(NULL);
    for (int again = 0; again < 2; again++) {
        engine_release(&engine);
        engine_release(&workers);
    }
    FAILS(engine_flush(engine, &error), INVALID_ARGUMENT, "destroyed");
    EngineOptions options = tiny_options();
    options.workers = workers;
    FAILS(engine_create(&options, &engine, &error), INVALID_ARGUMENT, "not a set of workers");
    CHECK(has_threads(1));

    // As an ordinary user's process, which a child of root's becomes by giving up its rights.
    if (fork() == 0) {
        CHECK(!setrlimit(RLIMIT_NICE, &(struct rlimit){0, 0}) && (getuid() != 0 || !setuid(NOBODY)));
        FAILS(engine_workers_create(2, NULL, 0, ENGINE_WORKER_PRIORITY_HIGH, &workers, &error), UNSUPPORTED, "CAP_SYS_NICE");
        _Exit(0);
    }
    CHECK(wait_for_child() == 0);
}

// Steps are measured in the thread's own time, which other programs cannot lengthen.
static void *step_within_a_budget(void *engine_pointer) {
    EngineHandle engine = *(EngineHandle *)engine_pointer;
    uint64_t steps = 0, overruns = 0;
    submit(engine, token_request(1000, 20));
    for (uint64_t unfinished = 1; unfinished; steps++) {
        OK(engine_set_threads(engine, 1 + steps % 2, &error));
        long start = cpu_time_us(CLOCK_THREAD_CPUTIME_ID);
        OK(engine_step(engine, 500, &unfinished, &error));
        overruns += cpu_time_us(CLOCK_THREAD_CPUTIME_ID) - start > 500 + 1000;
    }
    CHECK(overruns <= 1 + steps / 10 && take_finish(next_completion(engine)) == ENGINE_FINISH_MAX_TOKENS);
    return NULL;
}

static void engines_that_share_workers_keep_their_budgets(void) {
    EngineWorkersHandle workers;
    OK(engine_workers_create(2, NULL, 0, ENGINE_WORKER_PRIORITY_NORMAL, &workers, &error));
    EngineHandle engines[] = {create_on(workers), create_on(workers)};
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, step_within_a_budget, &engines[1]));
    step_within_a_budget(&engines[0]);
    pthread_join(other, NULL);
    for (int i = 0; i < 2; i++) OK(engine_destroy(engines[i], &error));
    OK(engine_workers_destroy(workers, &error));
}

int main(void) {
    EngineHandle engine = create(tiny_options());
    const EngineCompletion *expected = run(engine, token_request(200, 8));
    OK(engine_destroy(engine, &error));
    a_paused_engine_sleeps_past_a_deadline();
    added_threads_work_and_then_sleep(expected);
    workers_end_with_their_last_owner(expected);
    workers_and_stepping_threads_are_placed_and_the_hosts_are_not();
    mistakes_and_refusals_are_named();
    engines_that_share_workers_keep_their_budgets();
}
