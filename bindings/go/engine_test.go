// Run by scripts/test-hosts, with SmolLM2-135M and what transformers gives for it.
package libengine

import (
	"context"
	"encoding/json"
	"errors"
	"iter"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
)

var (
	model     = WithModel(os.Getenv("LIBENGINE_TEST_MODEL"))
	engine    *Engine
	reference struct {
		Messages     []map[string]string
		PromptTokens []uint32 `json:"prompt_tokens"`
		Tokens       []uint32
		Text         string
		Logprobs     []float64
	}
	endless = []RequestOption{WithPrompt("Once upon a time"), WithIgnoreEOS(true)}
)

func TestMain(m *testing.M) {
	check(json.Unmarshal(must(os.ReadFile(os.Getenv("LIBENGINE_TEST_REFERENCE"))), &reference))
	engine = must(New(context.Background(), model))
	defer engine.Close()
	m.Run()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func failure[T any](_ T, err error) error { return err }

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func question(more ...RequestOption) []RequestOption {
	return append([]RequestOption{WithMessages(reference.Messages), WithTemperature(0)}, more...)
}

func collect(stream iter.Seq2[string, error]) (pieces []string, err error) {
	for text, err := range stream {
		if err != nil {
			return pieces, err
		}
		pieces = append(pieces, text)
	}
	return pieces, nil
}

func TestACompletionMatchesTransformers(t *testing.T) {
	done := must(engine.Generate(t.Context(), question(WithLogprobs(true))...))
	same(t, done.Text, reference.Text)
	same(t, done.Tokens, reference.Tokens)
	same(t, done.PromptTokens, reference.PromptTokens)
	same(t, done.Finish.String(), "end_token")
	for i, theirs := range reference.Logprobs {
		same(t, math.Abs(float64(done.Logprobs[i])-theirs) < 0.1, true)
	}
}

func TestGoroutinesEachStreamTheirOwnReply(t *testing.T) {
	var words []string
	for _, token := range reference.Tokens {
		words = append(words, must(engine.Detokenize([]uint32{token}, false)))
	}
	var group sync.WaitGroup
	for i := range 100 {
		group.Add(1)
		go func() {
			defer group.Done()
			count := 1 + i%3
			same(t, must(collect(engine.Stream(t.Context(), question(WithMaxTokens(uint64(count)))...))), words[:count])
			must(engine.Stats())
		}()
	}
	group.Wait()
}

func TestAContextCancels(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reply := must(engine.Submit(ctx, append(endless, WithStream(true))...))
	var streamed string
	var last error
	for piece, err := range reply.Pieces() {
		cancel()
		streamed, last = streamed+piece.Text, err
	}
	is(t, last, context.Canceled)
	done, err := reply.Wait()
	is(t, err, context.Canceled)
	same(t, done.Text, streamed)
	is(t, failure(New(ctx, model)), context.Canceled)
}

func TestLeavingALoopCancelsAndFreesTheSession(t *testing.T) {
	session := must(engine.NewSession())
	defer session.Close()
	for range session.Stream(t.Context(), question(WithIgnoreEOS(true))...) {
		break
	}
	same(t, must(session.Generate(t.Context(), question()...)).Text, reference.Text)
}

func TestDialogueIsInterruptedEditedAndSavedTogether(t *testing.T) {
	ctx, path := t.Context(), filepath.Join(t.TempDir(), "村 é")
	mara := must(engine.NewSession(WithSystemMessage("Be rude."), WithTemperature(0), WithMaxTokens(3)))
	reply := must(mara.Submit(ctx, WithUserMessage("Who goes there?"), WithMaxTokens(500), WithIgnoreEOS(true)))
	check(mara.Interrupt("A fr🐉"))
	same(t, must(reply.Wait()).Finish, FinishCancelled)
	same(t, must(mara.Message(-1)).Text, "A fr🐉")
	check(mara.SetSystemMessage("Be kind."))
	check(mara.SetStateMessage("It is dusk."))
	check(mara.AddMessage(RoleUser, "Boo."))
	check(mara.EditMessage(-1, "Bah."))
	check(mara.RemoveMessages(1, 2))
	history := []map[string]string{{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Bah."}}
	whole := must(engine.Generate(ctx,
		WithMessages(history), WithStateMessage("It is dusk."), WithTemperature(0), WithMaxTokens(3)))
	same(t, must(mara.Generate(ctx)).Tokens, whole.Tokens)
	is(t, failure(mara.Message(3)), ErrInvalidArgument)

	other := must(engine.NewSession())
	check(other.SetMessages(history))
	restored := must(engine.RestoreSessions(ctx, must(engine.SaveSessions(ctx, []*Session{mara, other}, true))))
	check(engine.SaveSessionsFile(ctx, []*Session{other}, path, false))
	restored = append(restored, must(engine.RestoreSessionsFile(ctx, path))...)
	for i, count := range []uint64{3, 2, 2} {
		same(t, must(restored[i].Status()).MessageCount, count)
	}
	same(t, must(restored[0].Generate(ctx, WithRegenerate(true))).Tokens, whole.Tokens)
	for _, each := range append(restored, mara, other) {
		check(each.Close())
	}
}

func TestSessionsForkRewindAndRestore(t *testing.T) {
	session, path := must(engine.NewSession()), filepath.Join(t.TempDir(), "模型 é")
	must(session.Generate(t.Context(), question()...))
	check(session.SaveFile(path, false))
	restored := must(engine.RestoreSession(must(session.Save(true))))
	for _, other := range []*Session{must(session.Fork()), restored, must(engine.RestoreSessionFile(path)), session} {
		same(t, strings.Contains(string(must(other.Info()).Messages), reference.Text), true)
		check(other.Rewind(0))
		same(t, must(other.Info()).Turns, 0)
		check(other.Close())
	}
	same(t, must(engine.Stats()).Sessions, 0)
}

func TestTextAndListsCrossWhole(t *testing.T) {
	for _, text := range []string{"", "a\x00b 🐉 안녕"} {
		same(t, must(engine.Detokenize(must(engine.Tokenize(text, false, false)), false)), text)
	}
	done := must(engine.Generate(t.Context(), WithTokens(reference.PromptTokens), WithTemperature(0), WithStop("🐉", "Paris")))
	same(t, done.Text, "The capital of France is ")
	same(t, len(must(engine.Generate(t.Context(), WithPrompt("ferry"), WithPooling(PoolingMean))).Embedding), 576)
}

// The scores are transformers', from tests/fixtures/minilm.json.
func TestARerankerScoresDocuments(t *testing.T) {
	reranker := must(New(t.Context(), WithModel(os.Getenv("LIBENGINE_TEST_RERANKER"))))
	defer reranker.Close()
	documents := WithDocuments("Mara lost a silver ring at the spring fair.", "The miller owes the innkeeper twelve coins.")
	scores := must(reranker.Generate(t.Context(), WithPrompt("Who is in debt?"), documents, WithTruncate(true))).Relevance
	same(t, []int{len(scores), int(10 * scores[0]), int(10 * scores[1])}, []int{2, -111, -65})
}

func TestConstraintsToolsAndScoresCross(t *testing.T) {
	schema := `{"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"],
		"additionalProperties": false}`
	var parsed map[string]string
	check(json.Unmarshal([]byte(must(engine.Generate(t.Context(), question(WithJSONSchema(schema))...)).Text), &parsed))
	same(t, parsed, map[string]string{"city": "Paris"})
	tools := WithTools(`[{"type": "function", "function": {"name": "visit", "parameters": ` + schema + `}}]`)
	same(t, must(engine.Generate(t.Context(), question(tools, WithToolName("visit"))...)).ToolNames, []string{"visit"})
	calling := must(engine.Submit(t.Context(), question(tools, WithToolName("visit"), WithStreamToolCalls(true))...))
	arguments := ""
	for piece := range calling.Pieces() {
		same(t, piece.Call.Name, "visit")
		arguments += piece.Text
	}
	same(t, must(calling.Wait()).ToolArguments, []string{arguments})
	scores := must(engine.Generate(t.Context(), question(WithContinuations("The", "Xyzzy"))...)).Scores
	same(t, math.Abs(float64(scores[0])-reference.Logprobs[0]) < 0.1 && scores[1] < scores[0], true)
}

func TestAMismatchCrossesAndAStructIsNoSchema(t *testing.T) {
	twice := `{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": true, "maxContains": 1}`
	done := must(engine.Generate(t.Context(), question(WithJSONSchema(twice))...))
	same(t, done.Finish == FinishSchemaMismatch && strings.HasPrefix(done.SchemaError, "json_schema: "), true)
	type terse struct {
		Name string `json:"name,omitempty"`
	}
	for _, value := range []any{struct{ Name string }{}, terse{}, &terse{}} {
		_, err := engine.Generate(t.Context(), question(WithJSONSchema(value))...)
		same(t, err != nil && strings.Contains(err.Error(), "not a JSON Schema"), true)
	}
}

func TestBannedPhrasesAndStopTokensCross(t *testing.T) {
	text := must(engine.Generate(t.Context(), question(WithBannedPhrases("rome", "PARIS"), WithMaxTokens(12))...)).Text
	same(t, strings.HasPrefix(text, "The capital of France is ") && !strings.Contains(text, "Paris"), true)
	stopping := question(WithStopTokenIds(reference.Tokens[1:2]), WithMaxReasoningTokens(0))
	same(t, must(engine.Generate(t.Context(), stopping...)).Text, "The")
}

func TestBiasesAlternativesAndSeveralRepliesCross(t *testing.T) {
	top := must(engine.Generate(t.Context(), question(WithTopLogprobs(3))...)).TopTokens
	for i, token := range reference.Tokens {
		same(t, top[i][0], token)
	}
	ban := WithLogitBias(map[uint32]float32{reference.Tokens[0]: -100})
	same(t, must(engine.Generate(t.Context(), question(ban, WithMaxTokens(1))...)).Tokens, top[0][1:2])
	reply := must(engine.Submit(t.Context(), append(endless, WithN(3), WithMaxTokens(6), WithStream(true))...))
	texts := make([]string, 3)
	for piece := range reply.Pieces() {
		texts[piece.Reply] += piece.Text
	}
	done := must(reply.Wait())
	same(t, texts, []string{done.Text, done.Others[0].Text, done.Others[1].Text})
}

func TestFailuresCarryTheirKind(t *testing.T) {
	cut := []byte("GGUF\x03\x00\x00\x00")
	is(t, failure(collect(engine.Stream(t.Context(), WithMessages([]int{7})))), ErrInvalidArgument)
	is(t, failure(engine.Submit(t.Context(), WithMessages(func() {}))), ErrInvalidArgument)
	is(t, failure(New(t.Context(), WithModel("no-such-model"))), ErrIO)
	is(t, failure(New(t.Context(), WithModelBytes(cut))), ErrBadFile)
	is(t, failure(engine.LoadAdapterBytes(cut)), ErrBadFile)
	is(t, engine.SetBudget(Unset, 1), ErrOutOfMemory)
}

func TestTheModelIsDescribed(t *testing.T) {
	info := must(engine.Info())
	same(t, []any{info.Architecture, info.Layers, info.HasChatTemplate}, []any{"llama", uint64(30), true})
	same(t, must(PlanFor(model, WithSlots(3))).Slots, 3)
}

func TestAHostCanStepAndClosingEndsWhatIsLeft(t *testing.T) {
	stepped := must(New(t.Context(), model, WithBackgroundDutyPercent(0)))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reply := must(stepped.Submit(ctx, question()...))
	same(t, must(reply.Status()).State, StatePending)
	for must(stepped.Step(WholePass)) > 0 {
	}
	<-reply.Done()
	cancel() // A context that ends after its request takes nothing away.
	for range 64 {
		same(t, must(reply.Wait()).Text, reference.Text)
		var streamed string
		for piece, err := range reply.Pieces() {
			streamed += must(piece, err).Text
		}
		same(t, streamed, reference.Text)
	}
	unfinished := must(stepped.Submit(t.Context(), endless...))
	check(stepped.Close())
	is(t, failure(unfinished.Wait()), ErrClosed)
	is(t, failure(stepped.Submit(t.Context(), endless...)), ErrInvalidArgument)
}
