// Encoders and rerankers. `relevance.txt` has what transformers gives for the documents below.
#include "check.h"

#include <math.h>

static EngineHandle load(const char *model, uint32_t kind, uint32_t pooling, uint64_t embedding_length) {
    EngineOptions options = tiny_options();
    options.model = model;
    EngineHandle engine = create(options);
    const EngineInfo *info;
    OK(engine_info(engine, &info, &error));
    CHECK(info->model_kind == kind && info->pooling == pooling && info->embedding_length == embedding_length);
    engine_free(info);
    return engine;
}

// The squared length of an embedding.
static float squares(EngineHandle engine, EngineRequest request, uint32_t pooling, uint32_t normalize) {
    request.pooling = pooling;
    request.normalize = normalize;
    const EngineCompletion *done = run(engine, request);
    CHECK(done->embedding_count > 0 && done->relevance_count == 0);
    float sum = 0;
    for (uint64_t i = 0; i < done->embedding_count; i++) sum += done->embedding[i] * done->embedding[i];
    engine_free(done);
    return sum;
}

static void the_models_files_give_the_defaults(void) {
    EngineRequest request = text_request("A wolf.", 0);
    const uint32_t unset = request.normalize;
    EngineHandle encoder = load("bert-odd", ENGINE_MODEL_KIND_ENCODER, ENGINE_POOLING_FIRST, 78);
    float own = squares(encoder, request, ENGINE_POOLING_MODEL, unset);
    CHECK(own > 10 && own == squares(encoder, request, ENGINE_POOLING_FIRST, 0));
    CHECK(fabsf(squares(encoder, request, ENGINE_POOLING_MODEL, 1) - 1) < 1e-4f);
    FAILS(engine_submit(encoder, &request, NULL, &error), UNSUPPORTED, "cannot generate");

    EngineRequest too_long = token_request(300, 0);
    too_long.pooling = ENGINE_POOLING_MODEL;
    CHECK(take_finish(run(encoder, too_long)) == ENGINE_FINISH_FAILED);
    too_long.truncate = 1;
    CHECK(take_finish(run(encoder, too_long)) == ENGINE_FINISH_MAX_TOKENS);
    OK(engine_destroy(encoder, &error));

    EngineHandle decoder = load("llama", ENGINE_MODEL_KIND_DECODER, ENGINE_POOLING_LAST, 64);
    CHECK(fabsf(squares(decoder, request, ENGINE_POOLING_MEAN, unset) - 1) < 1e-4f);
    OK(engine_destroy(decoder, &error));
}

static void a_reranker_scores_documents(void) {
    EngineHandle reranker = load("bert-reranker", ENGINE_MODEL_KIND_RERANKER, ENGINE_POOLING_FIRST, 64);
    const char *documents[] = {"A wolf crosses the mill road. This part is past the length.", ""};
    const uint64_t lens[] = {29, 0};
    EngineRequest request = text_request("Who crosses the road?", 0);
    request.documents = documents;
    request.document_lens = lens;
    request.document_count = 2;
    const EngineCompletion *done = run(reranker, request);
    FILE *file = fopen("relevance.txt", "r");
    float expected[2];
    CHECK(file && fscanf(file, "%f %f", &expected[0], &expected[1]) == 2 && !fclose(file));
    CHECK(done->relevance_count == 2 && done->embedding_count == 0);
    for (int i = 0; i < 2; i++) CHECK(fabsf(done->relevance[i] - expected[i]) < 2e-4f);
    engine_free(done);
    request.document_count = 1025;
    FAILS(engine_submit(reranker, &request, NULL, &error), INVALID_ARGUMENT, "documents");
    OK(engine_destroy(reranker, &error));
}

int main(void) {
    the_models_files_give_the_defaults();
    a_reranker_scores_documents();
}
