// Runs on SmolLM2-135M. The expected ids and text are transformers', from tests/fixtures/smollm2.json.
#undef NDEBUG
#include <cassert>
#include <cmath>
#include <cstdlib>
#include <libengine.hpp>
#include <thread>
#include <type_traits>

using namespace libengine;
using namespace std::chrono_literals;

static_assert(!std::is_copy_constructible_v<Engine> && std::is_nothrow_move_constructible_v<Engine>);
static_assert(!std::is_copy_constructible_v<Session> && std::is_nothrow_move_constructible_v<Session>);

static const std::string ANSWER = "The capital of France is Paris.";
static const std::vector<uint32_t> ANSWER_TOKENS = {504, 3575, 282, 4649, 314, 7042, 30};

static Request question() {
    Request request("What is the capital of France?");
    request.temperature = 0;
    return request;
}

static Owned<EngineCompletion> finish(Engine &engine) {
    while (engine.step() > 0) {}
    return engine.poll_completed();
}

template <class Call>
static bool refuses(EngineStatus status, const char *cause, Call call) {
    try {
        call();
    } catch (const Error &error) {
        return error.status == status && std::string(error.what()).find(cause) != std::string::npos;
    }
    return false;
}

static void streams_and_tokenizes(Engine &engine) {
    Request request = question();
    request.stream = 1;
    EngineRequestId id = engine.submit(request);
    assert(finish(engine)->text == ANSWER && engine.status(id).state == ENGINE_STATE_COMPLETED);
    std::string streamed;
    while (auto piece = engine.poll_text()) streamed += piece->id == id ? piece->text : "?";
    assert(streamed == ANSWER && !engine.wait(0us) && !engine.poll_completed());
    assert(engine.tokenize(ANSWER) == ANSWER_TOKENS && engine.detokenize(ANSWER_TOKENS) == ANSWER);
    assert(engine.tokenize({}).empty() && engine.detokenize({}).empty());
    assert(engine.cached_tokens(request).first > 0);
    engine.clear_cache();
    assert(engine.cached_tokens(request).first == 0);
}

// Nothing is polled until both have ended, and the first one's completion still comes before the second one's text.
static void events_come_in_order(Engine &engine) {
    Request brief = question(), twice = question();
    brief.stream = twice.stream = 1;
    brief.max_tokens = 1;
    twice.n = 2;
    EngineRequestId brief_id = engine.submit(brief);
    while (engine.step() > 0) {}
    EngineRequestId twice_id = engine.submit(twice);
    while (engine.step() > 0) {}

    Owned<EngineEvent> event = engine.poll_event();
    assert(event->id == brief_id && event->text == std::string("The") && !event->completion && !event->call);
    event = engine.poll_event();
    assert(event->id == brief_id && event->text_len == 0 && event->completion->finish == ENGINE_FINISH_MAX_TOKENS);
    std::vector<std::string> streamed(2);
    for (event = engine.poll_event(); !event->completion; event = engine.poll_event()) {
        assert(event->id == twice_id);
        streamed.at(event->reply) += event->text;
    }
    assert(streamed[0] == ANSWER && streamed[1] == ANSWER);
    assert(event->id == twice_id && event->completion->next->text == ANSWER && !engine.poll_event());
}

static void sessions_close_with_their_scope(Engine &engine) {
    {
        Session session = engine.session();
        session.submit(question());
        assert(finish(engine)->text == ANSWER);
        Session restored = engine.restore_session(session.save());
        session = restored.fork();
        restored.rewind(0);
        assert(session.info()->turns == 1 && restored.info()->turns == 0 && engine.stats().sessions == 2);
    }
    assert(engine.stats().sessions == 0);
}

static void dialogue_is_interrupted_edited_and_saved_together(Engine &engine) {
    Session mara = engine.session(), other = engine.session();
    Request settings;
    settings.temperature = 0;
    mara.configure(settings);
    mara.submit(Request("Who goes there?"));
    mara.interrupt("A fr");
    assert(finish(engine)->finish == ENGINE_FINISH_CANCELLED && mara.message(-1)->text == std::string("A fr"));
    mara.set_system_message("Be kind.");
    mara.set_state_message({});
    mara.add_message(ENGINE_ROLE_USER, "Boo.");
    mara.answer_open_calls("No call is open, so this is not added.");
    mara.edit_message(-1, "What is the capital of France?");
    mara.remove_messages(0, 3);
    other.set_messages(mara.info()->messages_json);

    engine.submit_save({mara.id(), other.id()}, true);
    Owned<EngineCompletion> save = finish(engine);
    engine.submit_restore(save->saved, save->saved_len);
    std::vector<Session> restored = engine.take_sessions(*finish(engine));
    assert(restored.size() == 2 && restored[1].status().message_count == 1);
    restored[0].submit(Request());
    assert(finish(engine)->text == ANSWER);
    engine.submit_restore_file("no-such-save");
    assert(finish(engine)->status == ENGINE_ERROR_IO);
}

static void refusals_throw(Engine &engine) {
    assert(refuses(ENGINE_ERROR_IO, "no-such-model", [] { Engine missing(Options("no-such-model")); }));
    assert(refuses(ENGINE_ERROR_INVALID_ARGUMENT, "exactly one", [&] { engine.submit(Request()); }));
    assert(refuses(ENGINE_ERROR_IO, "no-such-adapter", [&] { engine.load_adapter("no-such-adapter"); }));
    assert(refuses(ENGINE_ERROR_OUT_OF_MEMORY, "budget", [&] { engine.set_budget(ENGINE_UNSET, 1); }));
    engine.cancel(engine.submit(question()));
    assert(finish(engine)->finish == ENGINE_FINISH_CANCELLED);
}

// The scores are transformers', from tests/fixtures/minilm.json.
static void a_reranker_scores_documents() {
    Engine reranker(Options(std::getenv("LIBENGINE_TEST_RERANKER")));
    const char *documents[] = {"Mara lost a silver ring at the spring fair.",
                               "The miller owes the innkeeper twelve coins."};
    Request request;
    request.prompt = "Who is in debt?";
    request.documents = documents;
    request.document_count = 2;
    reranker.submit(request);
    Owned<EngineCompletion> done = finish(reranker);
    assert(done->relevance_count == 2);
    assert(std::abs(done->relevance[0] + 11.195) < 0.01 && std::abs(done->relevance[1] + 6.546) < 0.01);
}

int main(int argc, char **argv) {
    Options options(argv[argc - 1]);
    std::optional<Engine> engine = Engine::load_async(options);
    while (!engine->load_progress().is_ready) std::this_thread::sleep_for(5ms);
    streams_and_tokenizes(*engine);
    events_come_in_order(*engine);
    sessions_close_with_their_scope(*engine);
    dialogue_is_interrupted_edited_and_saved_together(*engine);
    refusals_throw(*engine);
    a_reranker_scores_documents();

    Owned<EngineInfo> info = engine->info();
    Session outliving = engine->session();
    EngineHandle handle = engine->handle();
    engine.reset();
    assert(engine_flush(handle, nullptr) == ENGINE_ERROR_INVALID_ARGUMENT);
    assert(info->layers == 30 && plan(options).layers == 30);
}
