// Characters choose typed actions in a frame loop. Each action is a tool, so a reply is always a call that the game
// can carry out: a known action, with arguments that are in range.
#define _POSIX_C_SOURCE 200809L
#include "frame_loop.h"

#include <inttypes.h>
#include <libengine.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define COUNT(items) ((int)(sizeof(items) / sizeof *(items)))
#define JSON(...) #__VA_ARGS__

enum { FRAME_US = 16667, ENGINE_US = 10000, TURNS = 3 };

static const char ACTIONS[] = JSON([
    {"type": "function", "function": {"name": "walk", "description": "Walk to a place.", "parameters": {
        "properties": {"to": {"type": "string", "enum": ["forge", "inn", "mill", "river"]}}, "required": ["to"]}}},
    {"type": "function", "function": {"name": "pay", "description": "Pay coins to someone.", "parameters": {
        "properties": {"coins": {"type": "integer", "minimum": 1, "maximum": 5},
                       "to": {"type": "string", "enum": ["Bram", "Mara", "Osric", "Ysolde"]}},
        "required": ["coins", "to"]}}},
    {"type": "function", "function": {"name": "rest", "description": "Rest for some hours.", "parameters": {
        "properties": {"hours": {"type": "integer", "minimum": 1, "maximum": 8}}, "required": ["hours"]}}}
]);
static const char *const NEWS[TURNS] = {"Someone shouts for help down at the river.", "You owe Ysolde three coins.",
                                        "It is late, and you are very tired."};

typedef struct {
    const char *name;
    char place[16];
    int coins, hours_rested, turn;
    EngineRequestId request;
} Character;

static Character characters[] = {{.name = "Bram", .place = "inn", .coins = 15},
                                 {.name = "Mara", .place = "forge", .coins = 20},
                                 {.name = "Osric", .place = "mill", .coins = 30},
                                 {.name = "Ysolde", .place = "inn", .coins = 25}};
static EngineHandle engine;

static void think(Character *who) {
    char situation[256];
    snprintf(situation, sizeof situation, "You are %s, at the %s with %d coins. %s What do you do?", who->name,
             who->place, who->coins, NEWS[who->turn]);
    EngineRequest request;
    check(engine_request_init(&request, sizeof request, &error));
    request.system_message = "You play a villager in a game.";  // With the tools, a prefix that all characters share.
    request.user_message = situation;
    request.tools_json = ACTIONS;  // Compiled once, and then found in the cache.
    request.tool_choice = ENGINE_TOOL_CHOICE_REQUIRED;
    request.parallel_tool_calls = 0;
    request.temperature = 0.5f;
    request.seed = (uint64_t)((who - characters) * TURNS + who->turn);
    request.max_tokens = 512;
    check(engine_submit(engine, &request, &who->request, &error));
}

// The arguments are JSON that fits the action's schema. A game would use its own JSON reader here.
static void read_argument(const char *arguments, const char *quoted_name, char value[16]) {
    sscanf(strstr(arguments, quoted_name) + strlen(quoted_name), "%*[: \"]%15[A-Za-z0-9]", value);
}

static void act(Character *who, const char *action, const char *arguments) {
    char name[16], number[16];
    if (!strcmp(action, "walk")) {
        read_argument(arguments, "\"to\"", who->place);
        printf("%s walks to the %s\n", who->name, who->place);
    } else if (!strcmp(action, "pay")) {
        read_argument(arguments, "\"to\"", name);
        read_argument(arguments, "\"coins\"", number);
        who->coins -= atoi(number);
        for (int i = 0; i < COUNT(characters); i++)
            if (!strcmp(characters[i].name, name)) characters[i].coins += atoi(number);
        printf("%s pays %s %s coins\n", who->name, name, number);
    } else {
        read_argument(arguments, "\"hours\"", number);
        who->hours_rested += atoi(number);
        printf("%s rests for %s hours\n", who->name, number);
    }
}

// Returns whether the character has another turn.
static int take_turn(const EngineCompletion *done, unsigned frame) {
    Character *who = characters;
    while (who->request != done->id) who++;
    if (done->tool_call_count) {
        printf("frame %4u  ", frame);
        act(who, done->tool_names[0], done->tool_arguments[0]);
    } else {
        printf("%s does nothing: %s\n", who->name, done->error ? done->error : "the reply was cut short");
    }
    if (++who->turn == TURNS) return 0;
    think(who);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
    EngineOptions options;
    check(engine_options_init(&options, sizeof options, &error));
    options.model = argv[1];
    options.quantize = ENGINE_QUANTIZE_Q8_0;
    check(engine_create(&options, &engine, &error));
    for (int i = 0; i < COUNT(characters); i++) think(&characters[i]);

    unsigned frame = 0;
    for (uint64_t unfinished = 1; unfinished > 0; frame++) {
        uint64_t start_us = now_us();
        check(engine_step(engine, ENGINE_US, &unfinished, &error));
        for (const EngineCompletion *done; check(engine_poll_completed(engine, &done, &error)), done; engine_free(done))
            unfinished += (uint64_t)take_turn(done, frame);
        uint64_t used_us = now_us() - start_us;  // The rest of the frame is the game's.
        if (used_us < FRAME_US) nanosleep(&(struct timespec){.tv_nsec = (long)(FRAME_US - used_us) * 1000}, NULL);
    }

    EngineStats stats = {.size = sizeof stats};
    check(engine_stats(engine, &stats, &error));
    printf("%u frames; %" PRIu64 " failed; the grammar wrote %" PRIu64 " of %" PRIu64 " tokens\n", frame,
           stats.requests_failed, stats.forced_tokens, stats.generated_tokens);
    check(engine_destroy(engine, &error));
}
