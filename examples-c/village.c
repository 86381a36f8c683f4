// A frame loop with many agents. Villagers share one description of the world, and the engine keeps each one's
// conversation. The player interrupts one of them, the game is saved and loaded, and then night falls.
#define _POSIX_C_SOURCE 200809L
#include "frame_loop.h"

#include <inttypes.h>
#include <libengine.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { FRAME_US = 16667, ENGINE_US = 10000, SLOTS = 6, PLAYER_PRIORITY = -10, WORDS_BEFORE_CUTTING_IN = 4 };

// Every system message starts with this, so its KV is computed once and read once a pass.
static const char WORLD[] =
    "Alder Ford is a village of forty houses where the king's road crosses a cold river. The mill stands upstream and "
    "the chapel on the hill. The bridge washed away in spring, so travellers wait at the inn for the ferry. Wolves "
    "have been heard in the pinewood, the harvest is late, and the tax collector is expected before the first frost.";
static const char *const BANNED[] = {"damn", "hell", "language model", "AI"};

typedef struct {
    const char *name, *trade;
    EngineSessionId session;
    EngineRequestId request;
} Villager;

static Villager villagers[] = {
    {.name = "Mara", .trade = "blacksmith"}, {.name = "Osric", .trade = "miller"},
    {.name = "Ysolde", .trade = "innkeeper"}, {.name = "Bram", .trade = "ferryman"},
    {.name = "Tilda", .trade = "healer"},    {.name = "Corin", .trade = "shepherd"},
    {.name = "Edda", .trade = "weaver"},     {.name = "Hale", .trade = "priest"},
};
enum { VILLAGER_COUNT = sizeof villagers / sizeof *villagers };

static Villager *const beside_player = &villagers[0];
static EngineHandle engine;
static unsigned frame, replies;
// What the player has seen of the nearest villager's reply, until cutting in.
static char bubble[512];
static EngineRequestId interrupted;

static void create_villager(Villager *villager) {
    char system[sizeof WORLD + 128];
    snprintf(system, sizeof system, "%s You are %s, the %s. Answer in one short sentence.", WORLD, villager->name,
             villager->trade);
    check(engine_session_create(engine, &villager->session, &error));
    const char *stop = "\n";
    EngineRequest settings;
    check(engine_request_init(&settings, sizeof settings, &error));
    settings.system_message = system;
    settings.max_tokens = 32;
    settings.temperature = 0.6f;
    settings.seed = villager->session;  // The same playthrough on every run, however the frames fall.
    settings.stop = &stop;
    settings.stop_count = 1;
    settings.banned_phrases = BANNED;
    settings.banned_phrase_count = sizeof BANNED / sizeof *BANNED;
    settings.drop_old_turns = 1;
    check(engine_session_configure(engine, villager->session, &settings, &error));
}

static void speak_to(Villager *villager, const char *words, int32_t priority) {
    EngineRequest request;
    check(engine_request_init(&request, sizeof request, &error));
    request.session = villager->session;
    request.user_message = words;
    request.priority = priority;
    request.stream = villager == beside_player && !interrupted;
    check(engine_submit(engine, &request, &villager->request, &error));
}

// The villager remembers having said only what the bubble shows, and answers the player before all others.
static void cut_in(void) {
    printf("frame %4u  %s (interrupted): %s\n", frame, beside_player->name, bubble);
    interrupted = beside_player->request;
    check(engine_session_interrupt(engine, beside_player->session, bubble, ENGINE_NUL_TERMINATED, &error));
    speak_to(beside_player, "Never mind that. Is the road north safe?", PLAYER_PRIORITY);
}

static void show(const char *piece) {
    static int words;
    if (interrupted) return;
    if (strlen(bubble) + strlen(piece) < sizeof bubble) strcat(bubble, piece);
    if (*piece == ' ' && ++words == WORDS_BEFORE_CUTTING_IN) cut_in();
}

static void hear(const EngineCompletion *done) {
    replies++;
    if (done->id == beside_player->request && !interrupted) cut_in();
    for (int i = 0; i < VILLAGER_COUNT; i++) {
        if (villagers[i].request != done->id) continue;
        int is_answer = &villagers[i] == beside_player && replies <= VILLAGER_COUNT + 1;
        printf("frame %4u  %s%s: %s\n", frame, villagers[i].name, is_answer ? " (to the player)" : "",
               done->error ? done->error : done->text);
    }
}

// Plays frames until all is quiet. Gives the event that completed a save or a restore, if there was one.
static const EngineEvent *play(EngineRequestId transfer) {
    const EngineEvent *transferred = NULL;
    for (uint64_t unfinished = 1, before = 0; unfinished > 0 || before != beside_player->request; frame++) {
        uint64_t start_us = now_us();
        before = beside_player->request;
        // On a GPU the budget is the card's time: the step returns at once, and replies come in a later frame.
        check(engine_step(engine, ENGINE_US, &unfinished, &error));
        for (const EngineEvent *event; check(engine_poll_event(engine, &event, &error)), event;) {
            if (event->id == transfer) {
                transferred = event;
                continue;
            }
            if (event->completion) hear(event->completion);
            else show(event->text);
            engine_free(event);
        }
        uint64_t used_us = now_us() - start_us;  // The rest of the frame is the game's.
        if (used_us < FRAME_US) nanosleep(&(struct timespec){.tv_nsec = (long)(FRAME_US - used_us) * 1000}, NULL);
    }
    if (transferred && transferred->completion->error) {
        fprintf(stderr, "%s\n", transferred->completion->error);
        exit(1);
    }
    return transferred;
}

// Changing the time of day recomputes neither the world nor the conversations.
static void play_scene(const char *time_of_day, const char *event) {
    printf("-- %s %s\n", time_of_day, event);
    for (int i = 0; i < VILLAGER_COUNT; i++) {
        check(engine_session_set_state_message(engine, villagers[i].session, time_of_day, ENGINE_NUL_TERMINATED, &error));
        speak_to(&villagers[i], event, 0);
    }
    play(0);
}

// The frames go on during both. A game would keep the bytes in its own save, or give engine_submit_save a path.
static void save_and_load(void) {
    EngineSessionId sessions[VILLAGER_COUNT];
    for (int i = 0; i < VILLAGER_COUNT; i++) sessions[i] = villagers[i].session;
    EngineRequestId transfer;
    check(engine_submit_save(engine, sessions, VILLAGER_COUNT, 1, NULL, 0, &transfer, &error));
    const EngineEvent *saved = play(transfer);
    const EngineCompletion *save = saved->completion;
    for (int i = 0; i < VILLAGER_COUNT; i++) check(engine_session_close(engine, sessions[i], &error));
    check(engine_clear_cache(engine, &error));

    check(engine_submit_restore(engine, save->saved, save->saved_len, &transfer, &error));
    const EngineEvent *restored = play(transfer);
    for (int i = 0; i < VILLAGER_COUNT; i++) villagers[i].session = restored->completion->sessions[i];
    EngineSessionStatus status = {.size = sizeof status};
    check(engine_session_status(engine, beside_player->session, &status, &error));
    printf("-- Saved %" PRIu64 " bytes and loaded them: %s has %" PRIu64 " turns, and her KV is %s\n", save->saved_len,
           beside_player->name, status.turns, status.restored_kv == ENGINE_RESTORED_KV_USED ? "back" : "recomputed");
    engine_free(saved);
    engine_free(restored);
}

// A game would do this behind its loading screen.
static void load(const char *model) {
    EngineOptions options;
    check(engine_options_init(&options, sizeof options, &error));
    options.model = model;
    options.quantize = ENGINE_QUANTIZE_Q8_0;
    options.slots = SLOTS;
    check(engine_create_async(&options, &engine, &error));
    for (uint32_t is_ready; check(engine_load_progress(engine, NULL, &is_ready, &error)), !is_ready;)
        nanosleep(&(struct timespec){.tv_nsec = FRAME_US * 1000}, NULL);
    const EngineInfo *info;
    check(engine_info(engine, &info, &error));
    printf("Playing on %s, as %s\n", info->device_name, info->device_reason);
    engine_free(info);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
    load(argv[1]);
    for (int i = 0; i < VILLAGER_COUNT; i++) create_villager(&villagers[i]);
    play_scene("It is morning.", "A stranger arrives on the ferry. What do you say?");
    save_and_load();
    play_scene("It is midnight.", "The chapel bell rings. What do you say?");

    EngineStats stats = {.size = sizeof stats};
    check(engine_stats(engine, &stats, &error));
    printf("%u frames; %u replies; steps of %d us took %" PRIu64 " us at p99; %.0f%% of prompts were cached\n",
           frame, replies, ENGINE_US, stats.step_us_p99, 100 * stats.prefix_hit_rate);
    check(engine_destroy(engine, &error));
}
