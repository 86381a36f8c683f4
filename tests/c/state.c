// Sessions, the prefix cache, budgets and layers.
#include "check.h"

#include <sched.h>

static EngineHandle engine;

static EngineRequest turn(EngineSessionId session, const char *words) {
    EngineRequest request = blank_request(12);
    request.session = session;
    request.user_message = words;
    return request;
}

static uint64_t turns_of(EngineSessionId session) {
    const EngineSessionInfo *info;
    OK(engine_session_info(engine, session, &info, &error));
    uint64_t turns = info->turns;
    CHECK(strstr(info->messages_json, "first") && strlen(info->messages_json) == info->messages_json_len);
    CHECK(info->token_count > 12 && info->tokens[0] == 1);
    engine_free(info);
    return turns;
}

static void forked_rewound_and_restored_sessions_go_on_alike(void) {
    const char *path = "saved \xe6\xa8\xa1\xe5\x9e\x8b.bin";
    EngineSessionId sessions[4];
    OK(engine_session_create(engine, &sessions[0], &error));
    EngineRequest first = turn(sessions[0], "The first turn is long enough to fill more than one page of the cache, "
                                            "so that there is something to save beside the history of its messages.");
    submit(engine, first);
    FAILS(engine_submit(engine, &first, NULL, &error), BUSY, "has not ended");
    engine_free(next_completion(engine));

    const uint8_t *bytes;
    uint64_t count;
    OK(engine_session_fork(engine, sessions[0], &sessions[1], &error));
    OK(engine_session_save(engine, sessions[0], 1, &bytes, &count, &error));
    OK(engine_session_save_file(engine, sessions[0], 0, path, ENGINE_NUL_TERMINATED, &error));
    const EngineCompletion *expected = run(engine, turn(sessions[0], "And then?"));
    CHECK(expected->cached_tokens > 0 && turns_of(sessions[0]) == 2);
    OK(engine_session_rewind(engine, sessions[0], 1, &error));
    OK(engine_session_restore(engine, bytes, count, &sessions[2], &error));
    OK(engine_session_restore_file(engine, path, strlen(path), &sessions[3], &error));
    for (int i = 0; i < 4; i++) {
        CHECK(turns_of(sessions[i]) == 1 && take_same(run(engine, turn(sessions[i], "And then?")), expected));
        OK(engine_session_close(engine, sessions[i], &error));
    }
    FAILS(engine_session_close(engine, sessions[0], &error), NOT_FOUND, "no session");
    FAILS(engine_session_restore(engine, bytes, count - 1, &sessions[0], &error), BAD_FILE, "damaged");
    FAILS(engine_session_restore_file(engine, "absent", 6, &sessions[0], &error), IO, "absent");

    EngineOptions options = tiny_options();
    options.model = "mistral";
    EngineHandle other = create(options);
    EngineSessionStatus status = {.size = sizeof status};
    OK(engine_session_restore(other, bytes, count, &sessions[0], &error));
    OK(engine_session_status(other, sessions[0], &status, &error));
    CHECK(status.turns == 1 && status.message_count == 2 && status.restored_kv == ENGINE_RESTORED_KV_OTHER_MODEL);
    OK(engine_destroy(other, &error));
    engine_free(bytes);
    engine_free(expected);
}

static int holds(EngineSessionId session, int64_t index, uint32_t role, const char *text) {
    const EngineMessage *message;
    OK(engine_session_message(engine, session, index, &message, &error));
    int is_it = message->role == role && message->text_len == strlen(text) && !strcmp(message->text, text);
    engine_free(message);
    return is_it;
}

static void dialogue_is_interrupted_edited_and_saved_together(void) {
    EngineSessionId pair[2];
    EngineRequest settings = blank_request(7), unprompted;
    settings.system_message = "Be brief.";
    OK(engine_session_create(engine, &pair[0], &error));
    OK(engine_session_configure(engine, pair[0], &settings, &error));
    submit(engine, turn(pair[0], "Who goes there? Speak up, or I shall have to call the watch and the dogs."));
    OK(engine_session_interrupt(engine, pair[0], "A friend", 4, &error));
    engine_free(next_completion(engine));
    CHECK(holds(pair[0], 0, ENGINE_ROLE_SYSTEM, "Be brief.") && holds(pair[0], -1, ENGINE_ROLE_ASSISTANT, "A fr"));
    OK(engine_session_set_system_message(engine, pair[0], "Be kind.", ENGINE_NUL_TERMINATED, &error));
    OK(engine_session_set_state_message(engine, pair[0], "Dusk.", ENGINE_NUL_TERMINATED, &error));
    OK(engine_session_add_message(engine, pair[0], ENGINE_ROLE_USER, "Boo.", ENGINE_NUL_TERMINATED, &error));
    OK(engine_session_edit_message(engine, pair[0], -1, "Bah.", ENGINE_NUL_TERMINATED, &error));
    OK(engine_session_remove_messages(engine, pair[0], 2, 1, &error));
    CHECK(holds(pair[0], 2, ENGINE_ROLE_USER, "Bah."));
    FAILS(engine_session_add_message(engine, pair[0], 9, "", 0, &error), INVALID_ARGUMENT, "ENGINE_ROLE_");
    FAILS(engine_session_edit_message(engine, pair[0], 3, "", 0, &error), INVALID_ARGUMENT, "no message 3");
    FAILS(engine_session_interrupt(engine, pair[0], "\xff", 1, &error), INVALID_ARGUMENT, "UTF-8");
    OK(engine_request_init(&unprompted, sizeof unprompted, &error));
    unprompted.session = pair[0];
    const EngineCompletion *expected = run(engine, unprompted);
    CHECK(expected->token_count == 7);

    OK(engine_session_create(engine, &pair[1], &error));
    OK(engine_session_set_messages(engine, pair[1], "[{\"role\": \"user\", \"content\": \"Hi\"}]", 35, &error));
    OK(engine_submit_save(engine, pair, 2, 1, NULL, 0, NULL, &error));
    const EngineCompletion *save = next_completion(engine);
    for (int i = 0; i < 2; i++) OK(engine_session_close(engine, pair[i], &error));
    OK(engine_clear_cache(engine, &error));
    OK(engine_submit_restore(engine, save->saved, save->saved_len, NULL, &error));
    engine_free(save);
    const EngineCompletion *restore = next_completion(engine);
    CHECK(restore->finish == ENGINE_FINISH_DONE && restore->session_count == 2);
    CHECK(holds(restore->sessions[1], 0, ENGINE_ROLE_USER, "Hi"));
    unprompted.session = restore->sessions[0];
    unprompted.regenerate = 1;
    const EngineCompletion *again = run(engine, unprompted);
    CHECK(again->cached_tokens >= 64 && take_same(again, expected));
    for (int i = 0; i < 2; i++) OK(engine_session_close(engine, restore->sessions[i], &error));
    engine_free(restore);
    OK(engine_submit_restore_file(engine, "absent", 6, NULL, &error));
    restore = next_completion(engine);
    CHECK(restore->status == ENGINE_ERROR_IO && restore->session_count == 0);
    engine_free(restore);
    engine_free(expected);
}

static void a_request_is_sent_again_after_its_calls_results(void) {
    EngineSessionId session;
    OK(engine_session_create(engine, &session, &error));
    EngineRequest request = turn(session, "Go.");
    request.tools_json = "[{\"type\": \"function\", \"function\": {\"name\": \"go\"}}]";
    request.tool_name = "go";
    request.max_tokens = 200;
    engine_free(run(engine, request));
    for (int i = 0; i < 2; i++) OK(engine_session_answer_open_calls(engine, session, "Stopped.", 8, &error));
    request.after_tool_results = 1;
    request.max_tokens = 4;
    engine_free(run(engine, request));
    CHECK(holds(session, 2, ENGINE_ROLE_TOOL, "Stopped.") && holds(session, -2, ENGINE_ROLE_TOOL, "Stopped."));
    OK(engine_session_close(engine, session, &error));
    FAILS(engine_session_answer_open_calls(engine, session, "", 0, &error), NOT_FOUND, "no session");
    request.session = 0;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "after_tool_results needs a session");
}

static void a_pin_outlasts_clearing(void) {
    EngineRequest prefix = token_request(256, 0), longer = token_request(300, 1);
    prefix.pin = 1;
    EngineRequestId id = submit(engine, prefix);
    engine_free(next_completion(engine));
    uint64_t cached, all;
    OK(engine_clear_cache(engine, &error));
    OK(engine_cached_tokens(engine, &longer, &cached, &all, &error));
    CHECK(cached == 256 && all == 300);
    OK(engine_unpin(engine, id, &error));
    FAILS(engine_unpin(engine, id, &error), NOT_FOUND, "no pin");
    OK(engine_clear_cache(engine, &error));
    OK(engine_cached_tokens(engine, &longer, &cached, NULL, &error));
    CHECK(cached == 0);
}

static EngineStats settled_stats(void) {
    while (stats_of(engine).memory_pending) OK(engine_step(engine, 1000, NULL, &error));
    return stats_of(engine);
}

static void budgets_and_layers_move_memory_and_not_replies(void) {
    EngineOptions options = tiny_options();
    EnginePlan plan = {.size = sizeof plan};
    OK(engine_plan(&options, &plan, &error));
    EngineStats before = settled_stats();
    CHECK(plan.size == sizeof plan && !plan.uses_vram && plan.layers == before.layers_in_ram);
    CHECK(plan.core_bytes + plan.layer_bytes == before.weight_bytes);
    const EngineCompletion *expected = run(engine, token_request(8, 8));

    OK(engine_set_layer_priority(engine, 0, 1, -1, &error));
    OK(engine_evict_layers(engine, 1, plan.layers - 1, ENGINE_TIER_FILE, &error));
    CHECK(settled_stats().layers_in_file == plan.layers - 1 && take_same(run(engine, token_request(8, 8)), expected));
    OK(engine_evict_layers(engine, 0, plan.layers, ENGINE_TIER_DEVICE, &error));
    CHECK(settled_stats().layers_in_file == 0);
    FAILS(engine_evict_layers(engine, 0, 1, 3, &error), INVALID_ARGUMENT, "ENGINE_TIER_");
    FAILS(engine_set_layer_priority(engine, 1, UINT64_MAX, 0, &error), INVALID_ARGUMENT, "no layer");

    FAILS(engine_set_budget(engine, ENGINE_UNSET, plan.minimum_bytes - 1, &error), OUT_OF_MEMORY, "minimum");
    OK(engine_set_budget(engine, ENGINE_UNSET, plan.minimum_bytes, &error));
    CHECK(settled_stats().ram_bytes <= plan.minimum_bytes && take_same(run(engine, token_request(8, 8)), expected));
    engine_free(expected);
}

static EngineStatus plan_on_another_thread(EngineOptions options, EnginePlan *plan) {
    EnginePlanHandle planning;
    OK(engine_plan_async(&options, &planning, &error));
    uint32_t is_ready = 0;
    EngineStatus status = ENGINE_OK;
    while (status == ENGINE_OK && !is_ready) {
        sched_yield();
        status = engine_plan_poll(planning, plan, &is_ready, NULL);
    }
    FAILS(engine_plan_poll(planning, plan, &is_ready, &error), INVALID_ARGUMENT, "not of a plan");
    return status;
}

static void a_plan_is_the_same_from_another_thread(void) {
    EngineOptions options = tiny_options();
    options.ram_budget_bytes = 1 << 28;
    EnginePlan expected = {.size = sizeof expected};
    EnginePlan plan = {.size = sizeof plan};
    OK(engine_plan(&options, &expected, &error));
    CHECK(plan_on_another_thread(options, &plan) == ENGINE_OK && !memcmp(&plan, &expected, sizeof plan));
    options.model = "missing";
    EngineStatus status = engine_plan(&options, &expected, NULL);
    CHECK(status != ENGINE_OK && plan_on_another_thread(options, &plan) == status);
}

static void a_log_keeps_its_last_messages_until_they_are_polled(void) {
    EngineLogHandle log;
    OK(engine_log_create(&log, &error));
    EngineOptions options = tiny_options();
    options.on_log = engine_log_write;
    options.user_data = &log;
    OK(engine_destroy(create(options), &error));
    const char *message;
    uint32_t level;
    OK(engine_log_poll(log, &level, &message, NULL, &error));
    CHECK(message && level == ENGINE_LOG_INFO && strstr(message, "CPU"));
    engine_free(message);

    for (int number = 0; number < 2000; number++) {
        char text[16];
        engine_log_write(&log, ENGINE_LOG_WARNING, text, (uint64_t)sprintf(text, "%d", number));
    }
    int expected = 2000 - 1024;
    for (; OK(engine_log_poll(log, &level, &message, NULL, &error)), message; expected++) {
        CHECK(atoi(message) == expected && level == ENGINE_LOG_WARNING);
        engine_free(message);
    }
    CHECK(expected == 2000);

    OK(engine_log_destroy(log, &error));
    engine_log_write(&log, ENGINE_LOG_INFO, "dropped", ENGINE_NUL_TERMINATED);
    FAILS(engine_log_poll(log, NULL, &message, NULL, &error), INVALID_ARGUMENT, "not a log");
    OK(engine_log_create(&log, &error));
    engine_release(&log);
    FAILS(engine_log_destroy(log, &error), INVALID_ARGUMENT, "not a log");
}

int main(void) {
    a_plan_is_the_same_from_another_thread();
    a_log_keeps_its_last_messages_until_they_are_polled();
    engine = create(tiny_options());
    forked_rewound_and_restored_sessions_go_on_alike();
    dialogue_is_interrupted_edited_and_saved_together();
    a_request_is_sent_again_after_its_calls_results();
    a_pin_outlasts_clearing();
    budgets_and_layers_move_memory_and_not_replies();
    OK(engine_destroy(engine, &error));
}
