// Requests from submission to completion.
#include "check.h"

#include <math.h>

static EngineHandle engine;

static void describes_the_model(void) {
    const EngineInfo *info;
    OK(engine_info(engine, &info, &error));
    CHECK(engine_abi_version() == ENGINE_ABI_VERSION && strchr(engine_version(), '.'));
    CHECK(info->size == sizeof *info && !strcmp(info->architecture, "llama") && !strcmp(info->weight_type, "BF16"));
    CHECK(info->vocabulary == 336 && info->context_tokens == 8192 && info->has_chat_template);
    CHECK(info->end_tokens[info->end_token_count - 1] == 2 && strlen(info->fingerprint) == 64);
    CHECK(strlen(info->arithmetic_id) == 16);
    CHECK(info->device == ENGINE_DEVICE_CPU && strstr(info->device_name, "2 threads") && *info->device_reason);
    engine_free(info);
}

static void scores_a_prompt_as_transformers_does(void) {
    FILE *file = fopen("reference.txt", "r");
    uint32_t tokens[330];
    float expected[329], total_error = 0;
    for (int i = 0; i < 330; i++) CHECK(fscanf(file, "%u", &tokens[i]) == 1);
    for (int i = 0; i < 329; i++) CHECK(fscanf(file, "%f", &expected[i]) == 1);
    fclose(file);
    EngineRequest request = blank_request(3);
    request.tokens = tokens;
    request.token_count = 330;
    request.logprobs = request.prompt_logprobs = 1;
    const EngineCompletion *done = run(engine, request);
    CHECK(done->finish == ENGINE_FINISH_MAX_TOKENS && done->status == ENGINE_OK && !done->error);
    CHECK(done->prompt_token_count == 330 && !memcmp(done->prompt_tokens, tokens, sizeof tokens));
    CHECK(done->prompt_logprob_count == 329 && done->logprob_count == 3 && done->logprobs[2] < 0);
    for (int i = 0; i < 329; i++) total_error += fabsf(done->prompt_logprobs[i] - expected[i]);
    CHECK(total_error / 329 < 0.02f);
    CHECK(done->queued_us <= done->first_token_us && done->first_token_us <= done->total_us && done->total_us > 0);
    engine_free(done);
}

static void tokenizes_and_detokenizes(void) {
    const char text[] = "h\xc3\xa9\0llo<|im_end|>", *back;
    for (uint32_t special = 0; special < 2; special++) {
        const uint32_t *tokens;
        uint64_t count, len;
        OK(engine_tokenize(engine, text, sizeof text - 1, 0, special, &tokens, &count, &error));
        CHECK((tokens[count - 1] == 2) == special);
        OK(engine_detokenize(engine, tokens, count, 1, &back, &len, &error));
        CHECK(len == sizeof text - 1 && !memcmp(back, text, sizeof text));
        engine_free(back);
        engine_free(tokens);
    }
}

static void every_form_of_one_chat_gives_one_prompt(void) {
    EngineRequest plain = blank_request(8), json = blank_request(8);
    plain.system_message = "Be brief.";
    plain.user_message = "Say \"hi\" and more";
    plain.user_message_len = 8;
    json.messages_json = "[{\"role\":\"system\",\"content\":\"Be brief.\"},"
                         "{\"role\":\"user\",\"content\":\"Say \\\"hi\\\"\"}]";
    EngineRequest raw = text_request("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSay \"hi\"<|im_end|>\n"
                                     "<|im_start|>assistant\n", 8);
    raw.parse_special = 1;
    const EngineCompletion *expected = run(engine, raw);
    for (int i = 0; i < 2; i++) {
        const EngineCompletion *done = run(engine, i ? plain : json);
        CHECK(done->prompt_token_count == expected->prompt_token_count && take_same(done, expected));
    }
    engine_free(expected);
}

static void streamed_pieces_add_up_under_the_smallest_steps(void) {
    EngineRequest request = token_request(40, 30);
    const EngineCompletion *expected = run(engine, request);
    request.stream = 1;
    EngineRequestId id = submit(engine, request), from;
    char text[1024];
    uint64_t len = 0, piece_len, steps = 0;
    for (uint64_t unfinished = 1; unfinished; steps++) OK(engine_step(engine, 0, &unfinished, &error));
    const char *piece;
    for (; OK(engine_poll_text(engine, &from, &piece, &piece_len, NULL, &error)), piece; len += piece_len) {
        CHECK(from == id && piece[piece_len] == 0);
        memcpy(text + len, piece, piece_len);
        engine_free(piece);
    }
    CHECK(steps > 30 && len > 0 && len == expected->text_len && !memcmp(text, expected->text, len));
    CHECK(take_same(next_completion(engine), expected));

    const char *stops[] = {"never said", expected->text};
    uint64_t lens[] = {ENGINE_NUL_TERMINATED, expected->text_len};
    request = token_request(40, 60);
    request.stop = stops;
    request.stop_lens = lens;
    request.stop_count = 2;
    const EngineCompletion *stopped = run(engine, request);
    CHECK(stopped->text_len == 0 && take_finish(stopped) == ENGINE_FINISH_STOP_STRING);
    engine_free(expected);
}

static void seeds_and_filters_reach_the_sampler(void) {
    EngineRequest request = token_request(5, 24);
    const EngineCompletion *greedy = run(engine, request);
    request.temperature = 2;
    request.seed = 7;
    const EngineCompletion *drawn = run(engine, request);
    CHECK(take_same(run(engine, request), drawn) && !take_same(run(engine, request), greedy));
    EngineRequest narrow[] = {request, request, request};
    narrow[0].top_k = 1;
    narrow[1].top_p = 0;
    narrow[2].min_p = 1;
    for (int i = 0; i < 3; i++) CHECK(take_same(run(engine, narrow[i]), greedy));
    request.seed = 8;
    CHECK(!take_same(run(engine, request), drawn));
    engine_free(greedy);
    engine_free(drawn);
}

static EngineRequestStatus status_of(EngineHandle engine, EngineRequestId id) {
    EngineRequestStatus status = {.size = sizeof status};
    OK(engine_request_status(engine, id, &status, &error));
    return status;
}

static void follows_preempts_and_cancels(void) {
    EngineOptions options = tiny_options();
    options.slots = options.max_queue = 1;
    options.chunk_tokens = 16;
    EngineHandle engine = create(options);
    EngineRequest request = token_request(32, 100);
    EngineRequestId first = submit(engine, request);
    CHECK(status_of(engine, first).state == ENGINE_STATE_PENDING);
    OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    EngineRequestStatus status = status_of(engine, first);
    CHECK(status.state == ENGINE_STATE_PREFILL && status.prompt_tokens == 32 && status.prompt_tokens_done == 16);
    OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    status = status_of(engine, first);
    CHECK(status.state == ENGINE_STATE_DECODE && status.generated_tokens == 1);

    request.priority = -1;
    EngineRequestId urgent = submit(engine, request);
    FAILS(engine_submit(engine, &request, NULL, &error), QUEUE_FULL, "full");
    OK(engine_step(engine, ENGINE_WHOLE_PASS, NULL, &error));
    CHECK(status_of(engine, first).state == ENGINE_STATE_PREEMPTED);
    OK(engine_cancel(engine, urgent, &error));
    CHECK(take_finish(next_completion(engine)) == ENGINE_FINISH_CANCELLED);
    CHECK(status_of(engine, urgent).state == ENGINE_STATE_COMPLETED);
    const EngineCompletion *done = next_completion(engine);
    CHECK(done->preemptions == 1 && take_finish(done) == ENGINE_FINISH_MAX_TOKENS);

    request.deadline_us = 0;
    CHECK(take_finish(run(engine, request)) == ENGINE_FINISH_DEADLINE);
    OK(engine_destroy(engine, &error));
}

static void a_collector_holds_requests_until_a_flush(void) {
    EngineOptions options = tiny_options();
    options.batch_preset = ENGINE_BATCH_LATENCY;
    options.batch_timeout_us = 3600000000;
    EngineHandle engine = create(options);
    EngineRequestId id = submit(engine, token_request(4, 2));
    OK(engine_step(engine, 1000, NULL, &error));
    CHECK(status_of(engine, id).state == ENGINE_STATE_PENDING && stats_of(engine).max_batch_size == 32);
    OK(engine_flush(engine, &error));
    CHECK(take_finish(next_completion(engine)) == ENGINE_FINISH_MAX_TOKENS);
    OK(engine_destroy(engine, &error));
}

static void traces_steps(void) {
    const char *json;
    uint64_t len;
    OK(engine_trace_start(engine, &error));
    engine_free(run(engine, token_request(4, 2)));
    OK(engine_trace_stop(engine, &json, &len, &error));
    CHECK(strlen(json) == len && strstr(json, "traceEvents") && strstr(json, "\"step\""));
    engine_free(json);
}

int main(void) {
    engine = create(tiny_options());
    describes_the_model();
    scores_a_prompt_as_transformers_does();
    tokenizes_and_detokenizes();
    every_form_of_one_chat_gives_one_prompt();
    streamed_pieces_add_up_under_the_smallest_steps();
    seeds_and_filters_reach_the_sampler();
    follows_preempts_and_cancels();
    a_collector_holds_requests_until_a_flush();
    traces_steps();
    const EngineCompletion *done = run(engine, token_request(4, 2));
    OK(engine_destroy(engine, &error));
    CHECK(done->prompt_tokens[0] == 10);  // A result outlives its engine.
    engine_free(done);
}
