// Runs three chats at once from its own loop, and shows each piece of each reply as it comes.
#include <libengine.h>
#include <stdio.h>
#include <stdlib.h>

static const char *error;
static void check(EngineStatus status) {
    if (status == ENGINE_OK) return;
    fprintf(stderr, "%s\n", error);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
    EngineOptions options;
    check(engine_options_init(&options, sizeof options, &error));
    options.model = argv[1];
    EngineHandle engine;
    check(engine_create(&options, &engine, &error));

    const char *questions[] = {"What is the capital of France?", "What do bees make?", "Who wrote Hamlet?"};
    for (int i = 0; i < 3; i++) {
        EngineRequest request;
        check(engine_request_init(&request, sizeof request, &error));
        request.user_message = questions[i];
        request.max_tokens = 48;
        request.temperature = 0;
        request.stream = 1;
        check(engine_submit(engine, &request, NULL, &error));  // Ids count from 1.
    }
    char answers[3][1024] = {0};
    for (uint64_t unfinished = 3; unfinished > 0; fflush(stdout)) {
        check(engine_step(engine, 4000, &unfinished, &error));  // 4 ms; a game would draw its frame next.
        for (const EngineEvent *event; check(engine_poll_event(engine, &event, &error)), event; engine_free(event)) {
            const EngineCompletion *done = event->completion;
            if (done) snprintf(answers[done->id - 1], sizeof *answers, "%s", done->error ? done->error : done->text);
            else printf("\033[3%dm%s\033[0m", (int)event->id, event->text);  // A colour for each chat.
        }
    }
    for (int i = 0; i < 3; i++) printf("\n\nQ: %s\nA: %s", questions[i], answers[i]);

    EngineStats stats = {.size = sizeof stats};
    check(engine_stats(engine, &stats, &error));
    printf("\n\n%.0f tokens/s; the longest step took %.1f ms\n", stats.decode_tokens_per_second, stats.step_us_max / 1e3);
    check(engine_destroy(engine, &error));
}
