// A character who remembers. An encoder turns each fact into a vector once. For each question, the facts with the
// nearest vectors go into the character's prompt, after a reranker has chosen among them if there is one.
//
//   recall CHAT_MODEL EMBEDDING_MODEL [RERANKER]
#define _POSIX_C_SOURCE 200809L
#include "frame_loop.h"

#define COUNT(list) (sizeof(list) / sizeof *(list))
enum { FRAME_BUDGET_US = 4000, CANDIDATES = 4 };

static const char *const FACTS[] = {
    "The player paid me three silver coins for the room above the stable.",
    "A wolf was seen near the mill road on the night of the storm.",
    "The miller owes me twelve coins for last winter's ale.",
    "My sister Edda keeps bees on the hill behind the chapel.",
    "The ferry does not run after dark, since the old ferryman lost his lantern.",
    "The player is looking for a stolen sword with a green hilt.",
    "The blacksmith broke his arm and cannot shoe horses until spring.",
    "A stranger in a red cloak asked me the way to the salt marshes.",
};
static const char *const QUESTIONS[] = {
    "Are there dangerous animals around here?",
    "Where can I get some honey?",
    "Is there a boat tonight?",
};

static EngineHandle load(const char *model) {
    EngineOptions options;
    check(engine_options_init(&options, sizeof options, &error));
    options.model = model;
    EngineHandle engine;
    check(engine_create(&options, &engine, &error));
    return engine;
}

static EngineRequest new_request(void) {
    EngineRequest request;
    check(engine_request_init(&request, sizeof request, &error));
    return request;
}

// Runs frames until the engine has a completion. A game would draw between the steps.
static const EngineCompletion *next_completion(EngineHandle engine) {
    const EngineCompletion *done;
    while (check(engine_poll_completed(engine, &done, &error)), !done)
        check(engine_step(engine, FRAME_BUDGET_US, NULL, &error));
    error = done->error;
    check(done->status);
    return done;
}

static EngineRequestId submit_embedding(EngineHandle encoder, const char *text) {
    EngineRequest request = new_request();
    request.prompt = text;
    request.pooling = ENGINE_POOLING_MODEL;
    request.normalize = 1;  // So that a dot product is a cosine.
    request.truncate = 1;
    EngineRequestId id;
    check(engine_submit(encoder, &request, &id, &error));
    return id;
}

static size_t index_of_largest(const float *scores, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (scores[i] > scores[best]) best = i;
    return best;
}

// Fills `nearest` with the facts whose vectors are closest to the question's, the closest first.
static void find_nearest(EngineHandle encoder, const EngineCompletion *const *memories, const char *question,
                         const char *nearest[CANDIDATES]) {
    submit_embedding(encoder, question);
    const EngineCompletion *asked = next_completion(encoder);
    float cosines[COUNT(FACTS)] = {0};
    for (size_t fact = 0; fact < COUNT(FACTS); fact++)
        for (uint64_t i = 0; i < asked->embedding_count; i++)
            cosines[fact] += asked->embedding[i] * memories[fact]->embedding[i];
    engine_free(asked);
    for (size_t place = 0; place < CANDIDATES; place++) {
        size_t fact = index_of_largest(cosines, COUNT(FACTS));
        nearest[place] = FACTS[fact];
        cosines[fact] = -2;  // Below every cosine.
    }
}

// A reranker reads the question together with each fact. That is slower than comparing vectors, and often more exact.
static const char *rerank(EngineHandle reranker, const char *question, const char *const facts[CANDIDATES]) {
    EngineRequest request = new_request();
    request.prompt = question;
    request.documents = facts;
    request.document_count = CANDIDATES;
    request.truncate = 1;
    check(engine_submit(reranker, &request, NULL, &error));
    const EngineCompletion *done = next_completion(reranker);
    const char *best = facts[index_of_largest(done->relevance, done->relevance_count)];
    engine_free(done);
    return best;
}

static void answer(EngineHandle chat, const char *question, const char *fact) {
    char system[512];
    snprintf(system, sizeof system, "You are Hilde, an innkeeper. Answer in one sentence. You remember: %s", fact);
    EngineRequest request = new_request();
    request.system_message = system;
    request.user_message = question;
    request.max_tokens = 40;
    request.temperature = 0;
    check(engine_submit(chat, &request, NULL, &error));
    const EngineCompletion *done = next_completion(chat);
    printf("Hilde: %s\n\n", done->text);
    engine_free(done);
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) return fprintf(stderr, "usage: %s CHAT_MODEL EMBEDDING_MODEL [RERANKER]\n", argv[0]), 2;
    EngineHandle chat = load(argv[1]), encoder = load(argv[2]), reranker = argc == 4 ? load(argv[3]) : 0;

    // The facts are submitted together, so that they share passes. Their ids count up from the first.
    const EngineCompletion *memories[COUNT(FACTS)];
    EngineRequestId first = submit_embedding(encoder, FACTS[0]);
    for (size_t fact = 1; fact < COUNT(FACTS); fact++) submit_embedding(encoder, FACTS[fact]);
    for (size_t fact = 0; fact < COUNT(FACTS); fact++) {
        const EngineCompletion *done = next_completion(encoder);
        memories[done->id - first] = done;
    }

    for (size_t i = 0; i < COUNT(QUESTIONS); i++) {
        uint64_t start_us = now_us();
        const char *nearest[CANDIDATES];
        find_nearest(encoder, memories, QUESTIONS[i], nearest);
        const char *fact = reranker ? rerank(reranker, QUESTIONS[i], nearest) : nearest[0];
        printf("Player: %s\n(recalled in %.1f ms: %s)\n", QUESTIONS[i], (double)(now_us() - start_us) / 1e3, fact);
        answer(chat, QUESTIONS[i], fact);
    }

    for (size_t fact = 0; fact < COUNT(FACTS); fact++) engine_free(memories[fact]);
    if (reranker) check(engine_destroy(reranker, &error));
    check(engine_destroy(encoder, &error));
    check(engine_destroy(chat, &error));
}
