// Constraints, tools, scores, several replies, samplers and speculation.
#include "check.h"

#include <math.h>

static void says(EngineHandle engine, EngineRequest request, const char *text) {
    const EngineCompletion *done = run(engine, request);
    CHECK(done->finish == ENGINE_FINISH_END_TOKEN && !strcmp(done->text, text));
    engine_free(done);
}

static void each_constraint_holds(EngineHandle engine) {
    const EngineRequest plain = text_request("Well?", 50);
    EngineRequest schema = plain, regex = plain, lark = plain, gbnf = plain, choices = plain;
    schema.json_schema = "{\"const\": {\"a\": [1, 2]}}";
    says(engine, schema, "{\"a\": [1, 2]}");
    schema.json_schema = "{\"const\": [1, 1], \"uniqueItems\": true}";
    const EngineCompletion *unfit = run(engine, schema);
    CHECK(unfit->finish == ENGINE_FINISH_SCHEMA_MISMATCH && strstr(unfit->schema_error, "unique"));
    engine_free(unfit);
    regex.regex = "x{3}, and no more";
    regex.regex_len = 4;
    says(engine, regex, "xxx");
    lark.lark = "start: \"lark\"";
    says(engine, lark, "lark");
    gbnf.gbnf = "root ::= \"gbnf\"";
    says(engine, gbnf, "gbnf");
    choices.choices = (const char *[]){"only this"};
    choices.choice_lens = (const uint64_t[]){4};
    choices.choice_count = 1;
    says(engine, choices, "only");

    gbnf.gbnf = "root ::= absent";
    const EngineCompletion *done = run(engine, gbnf);
    CHECK(done->status == ENGINE_ERROR_INVALID_ARGUMENT && strstr(done->error, "absent"));
    engine_free(done);
    gbnf.regex = "a";
    FAILS(engine_submit(engine, &gbnf, NULL, &error), INVALID_ARGUMENT, "not both");
    choices.choice_count = 0;
    FAILS(engine_submit(engine, &choices, NULL, &error), INVALID_ARGUMENT, "choices");
}

static void a_call_comes_back_parsed(EngineHandle engine) {
    EngineRequest request = blank_request(200);
    request.user_message = "Go.";
    request.tool_name = "go";
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "tools_json");
    request.tools_json = "[{\"type\": \"function\", \"function\": {\"name\": \"go\", \"parameters\": "
                         "{\"properties\": {\"to\": {\"const\": \"inn\"}}, \"required\": [\"to\"]}}}]";
    const EngineCompletion *done = run(engine, request);
    CHECK(done->tool_call_count == 1 && !done->text_len && strstr(done->tool_calls_json, "\"name\":\"go\""));
    CHECK(!strcmp(done->tool_names[0], "go") && !strcmp(done->tool_arguments[0], "{\"to\": \"inn\"}"));
    engine_free(done);

    request.stream_tool_calls = 1;
    EngineRequestId id;
    OK(engine_submit(engine, &request, &id, &error));
    for (uint64_t unfinished = 1; unfinished;) OK(engine_step(engine, ENGINE_WHOLE_PASS, &unfinished, &error));
    char arguments[64] = "", call_id[64] = "";
    const EngineEvent *event;
    while (OK(engine_poll_event(engine, &event, &error)), !event->completion) {
        CHECK(event->id == id && event->call && event->call->index == 0 && !strcmp(event->call->name, "go"));
        strcpy(call_id, event->call->id);
        strcat(arguments, event->text);
        engine_free(event);
    }
    CHECK(event->id == id && !event->call && !event->text_len);
    CHECK(!strcmp(arguments, event->completion->tool_arguments[0]));
    CHECK(call_id[0] && strstr(event->completion->tool_calls_json, call_id));
    engine_free(event);
    OK(engine_poll_event(engine, &event, &error));
    CHECK(!event);

    const char *piece;
    engine_free(run(engine, request));
    OK(engine_poll_text(engine, NULL, &piece, NULL, NULL, &error));
    CHECK(!piece);
}

static void the_likeliest_token_scores_best(EngineHandle engine) {
    EngineRequest request = text_request("Well?", 1);
    request.regex = "[xyz]";
    request.logprobs = 1;
    const EngineCompletion *picked = run(engine, request);
    request = text_request("Well?", 1);
    request.continuations = (const char *[]){"x", "y", "z", "xyz"};
    request.continuation_count = 4;
    const EngineCompletion *done = run(engine, request);
    CHECK(done->score_count == 4 && done->score_token_counts[3] == 3 && done->scores[3] < done->scores[0]);
    CHECK(done->scores[picked->text[0] - 'x'] == picked->logprobs[0]);
    for (int i = 0; i < 3; i++) CHECK(done->scores[i] <= picked->logprobs[0]);
    engine_free(picked);
    engine_free(done);
}

static void replies_come_in_a_chain(EngineHandle engine) {
    EngineRequest request = token_request(9, 12);
    request.temperature = 1;
    request.seed = 5;
    request.n = 3;
    const EngineCompletion *first = run(engine, request);
    CHECK(first->next && first->next->next && !first->next->next->next);
    request.seed = 7;
    request.n = 1;
    CHECK(take_same(run(engine, request), first->next->next) && !take_same(run(engine, request), first));
    engine_free(first);
}

static void samplers_apply(EngineHandle engine) {
    EngineRequest request = token_request(9, 40);
    request.top_logprobs = 2;
    request.prompt_logprobs = 1;
    const EngineCompletion *plain = run(engine, request);
    CHECK(plain->prompt_top_count == 2 * 8 && plain->prompt_top_logprobs[2 * 7] >= plain->prompt_logprobs[7]);
    CHECK(plain->top_count == 2 && plain->top_tokens[2 * 39] == plain->tokens[39]);
    CHECK(plain->top_logprobs[0] == plain->logprobs[0]);
    request.bias_tokens = plain->tokens;
    request.bias_values = (const float[]){-INFINITY};
    request.bias_count = 1;
    request.presence_penalty = 100;
    const EngineCompletion *done = run(engine, request);
    CHECK(done->tokens[0] == plain->top_tokens[1]);
    for (int i = 0; i < 40; i++)
        for (int j = 0; j < i; j++) CHECK(done->tokens[i] != done->tokens[j]);
    engine_free(done);
    engine_free(plain);
}

static void a_filter_and_a_stop_token_apply(EngineHandle engine) {
    EngineRequest request = text_request("Well?", 50);
    request.regex = "damn|heck|drat|darn";
    request.max_reasoning_tokens = 0;
    request.banned_phrases = (const char *[]){"\xEF\xBB\xBF" "DAMN\r\n\r\nheck\r\n", "drat it", "darn"};
    request.banned_phrase_lens = (const uint64_t[]){ENGINE_NUL_TERMINATED, 4, 4};
    request.banned_phrase_count = 2;
    says(engine, request, "darn");
    request.banned_phrase_count = 3;
    const EngineCompletion *done = run(engine, request);
    CHECK(done->status == ENGINE_ERROR_INVALID_ARGUMENT && strstr(done->error, "banned_phrases") && !done->text_len);
    engine_free(done);
    request.banned_phrases = NULL;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "banned_phrases is NULL");

    request = token_request(9, 5);
    const EngineCompletion *plain = run(engine, request);
    request.stop_token_ids = plain->tokens;
    request.stop_token_id_count = 1;
    done = run(engine, request);
    CHECK(done->finish == ENGINE_FINISH_STOP_STRING && done->token_count == 1 && !done->text_len);
    engine_free(done);
    engine_free(plain);
}

static void a_draft_model_changes_nothing(EngineHandle plain) {
    EngineOptions options = tiny_options();
    options.draft_model = "llama";
    options.draft_tokens = 4;
    EngineHandle engine = create(options);
    EngineRequest request = token_request(9, 21);
    const EngineCompletion *expected = run(plain, request);
    CHECK(take_same(run(engine, request), expected) && stats_of(engine).draft_tokens_accepted == 16);
    request.speculation = ENGINE_SPECULATE_OFF;
    CHECK(take_same(run(engine, request), expected) && stats_of(engine).draft_tokens == 16);
    request.speculation = 9;
    FAILS(engine_submit(engine, &request, NULL, &error), INVALID_ARGUMENT, "ENGINE_SPECULATE_");
    engine_free(expected);
    OK(engine_destroy(engine, &error));
}

int main(void) {
    EngineHandle engine = create(tiny_options());
    each_constraint_holds(engine);
    a_call_comes_back_parsed(engine);
    the_likeliest_token_scores_best(engine);
    replies_come_in_a_chain(engine);
    samplers_apply(engine);
    a_filter_and_a_stop_token_apply(engine);
    a_draft_model_changes_nothing(engine);
    OK(engine_destroy(engine, &error));
}
