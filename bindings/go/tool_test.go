// The small model seldom calls a tool of its own accord, so these tests force its hand.
package libengine

import (
	"context"
	"errors"
	"strings"
	"testing"
)

// tour has one tool, visit, which runs the function.
func tour[Arguments, Result any](function func(context.Context, Arguments) (Result, error)) ToolLoop {
	return ToolLoop{Tools: []Tool{NewTool("visit", "Visits a city.", function)}}
}

func sunny(context.Context, capital) (string, error) { return "sunny", nil }

func neverRun[Arguments any](t *testing.T) ToolLoop {
	return tour(func(context.Context, Arguments) (string, error) {
		t.Error("the function was run")
		return "", nil
	})
}

// biased changes the logit of each text's first token.
func biased(byText map[string]float32) RequestOption {
	byToken := map[uint32]float32{}
	for text, bias := range byText {
		byToken[must(engine.Tokenize(text, false, false))[0]] = bias
	}
	return WithLogitBias(byToken)
}

func banning(text string) RequestOption { return biased(map[string]float32{text: -99}) }

// oneCall makes the first reply a call. The bias against the start of a call makes the second an answer.
func oneCall(more ...RequestOption) []RequestOption {
	return append(question(WithToolName("visit"), WithMaxTokens(48), WithStop("."), banning("<")), more...)
}

// twoCalls makes the first reply two calls, as one has fewer than 40 tokens.
func twoCalls(more ...RequestOption) []RequestOption {
	return append(question(WithToolChoice(ToolChoiceRequired), WithMinTokens(40), WithMaxTokens(99)), more...)
}

func newSession(t *testing.T) *Session {
	session := must(engine.NewSession())
	t.Cleanup(func() { session.Close() })
	return session
}

// endsWithResults checks that each call in the history has its result, and that the session takes another turn.
func endsWithResults(t *testing.T, session *Session, want ...string) {
	t.Helper()
	var called, answered, results []string
	for _, message := range must(session.History()) {
		for _, call := range message.ToolCalls {
			called = append(called, call.ID)
		}
		if message.Role == RoleTool {
			answered, results = append(answered, message.ToolCallID), append(results, message.Content)
		}
	}
	same(t, answered, called)
	same(t, results, want)
	must(session.Generate(t.Context(), WithUserMessage("Go on."), WithMaxTokens(1)))
}

func TestAToolGetsTypedArgumentsAndTheModelItsResult(t *testing.T) {
	loop := tour(func(_ context.Context, to capital) (map[string]string, error) {
		return map[string]string{to.City: "<sunny>"}, nil
	})
	var streamed string
	loop.OnText = func(text string) { streamed += text }
	run := must(engine.RunTools(t.Context(), loop, oneCall()...))
	call := ToolCall{run.Results[0].Call.ID, "visit", []byte(`{"city": "Paris"}`)}
	same(t, run.Results, []ToolResult{{Call: call, Text: `{"Paris":"<sunny>"}`}})
	same(t, streamed != "" && streamed == run.Completion.Text, true)
	same(t, must(engine.Stats()).Sessions, 0)

	// The same chat, put together by hand, gives the same prompt.
	byHand := must(engine.Generate(t.Context(), WithTools(loop.Tools), WithMaxTokens(0), WithChat(
		ChatMessage{Role: RoleUser, Content: "What is the capital of France?"},
		ChatMessage{Role: RoleAssistant, ToolCalls: []ToolCall{call}},
		ChatMessage{Role: RoleTool, ToolCallID: call.ID, Content: `{"Paris":"<sunny>"}`},
	)))
	same(t, run.Completion.PromptTokens, byHand.PromptTokens)
}

func TestTemplateVariablesLastForEveryRound(t *testing.T) {
	template := `{{ greeting }}{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}`
	greeted := load(t, model, WithChatTemplate(template))
	chat := WithMessages(`{"messages": [{"role": "user", "content": "Go!"}], "greeting": "Ahoy"}`)
	run := must(greeted.RunTools(t.Context(), tour(sunny), oneCall(chat)...))
	prompt := must(greeted.Detokenize(run.Completion.PromptTokens, false))
	same(t, []int{strings.Count(prompt, "Ahoy"), strings.Count(prompt, "Go!"), strings.Count(prompt, "sunny")}, []int{1, 1, 1})
}

func TestInvalidArgumentsGoBackToTheModel(t *testing.T) {
	session := newSession(t)
	run := must(engine.RunTools(t.Context(), neverRun[farCapital](t), oneCall(WithSession(session.ID()))...))
	is(t, run.Results[0].Invalid, errTooFar)
	endsWithResults(t, session, "The call was not run: Paris is too far")

	run = must(engine.RunTools(t.Context(), neverRun[struct{ Ones impossible }](t), oneCall()...))
	is(t, run.Results[0].Invalid, ErrSchemaMismatch)
}

func TestARecursiveTypeIsAToolsArguments(t *testing.T) {
	type route struct{ Next *route }
	loop := tour(func(_ context.Context, taken route) (route, error) { return taken, nil })
	// Left to itself, the model nests for ever.
	run := must(engine.RunTools(t.Context(), loop, oneCall(biased(map[string]float32{"<": -99, " null": 99, "null": 99}))...))
	same(t, run.Results[0].Text, `{"Next":null}`)
}

func TestAFunctionsErrorEndsTheLoopAndIsNotShown(t *testing.T) {
	session, cause := newSession(t), errors.New("the password is swordfish")
	outcomes := []error{nil, cause}
	run, err := session.RunTools(t.Context(), tour(func(context.Context, capital) (string, error) {
		outcome := outcomes[0]
		outcomes = outcomes[1:]
		return "sunny", outcome
	}), twoCalls()...)
	same(t, err == cause, true)
	same(t, len(run.Results), 1)
	endsWithResults(t, session, "sunny", noResult)
}

func TestAFunctionsPanicReachesTheCaller(t *testing.T) {
	session := newSession(t)
	defer func() {
		same(t, recover(), "lost")
		endsWithResults(t, session, noResult)
	}()
	session.RunTools(t.Context(), tour(func(context.Context, capital) (string, error) { panic("lost") }), oneCall()...)
}

func TestAResultThatIsNotJSONIsAnError(t *testing.T) {
	loop := tour(func(context.Context, capital) (chan int, error) { return nil, nil })
	mentions(t, failure(engine.RunTools(t.Context(), loop, oneCall()...)), "the result of visit cannot be written")
}

func TestCancellingBetweenCallsLeavesNoneOpen(t *testing.T) {
	session := newSession(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	is(t, failure(session.RunTools(ctx, tour(func(context.Context, capital) (string, error) {
		cancel()
		return "sunny", nil
	}), twoCalls()...)), context.Canceled)
	endsWithResults(t, session, "sunny", noResult)
}

func TestCancellingDuringAReplyKeepsTheEarlierRounds(t *testing.T) {
	session, loop := newSession(t), tour(sunny)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	loop.OnText = func(string) { cancel() }
	run, err := session.RunTools(ctx, loop, question(WithToolName("visit"), WithRegex("a{5000}"), banning("<"))...)
	is(t, err, context.Canceled)
	same(t, run.Completion.Finish, FinishCancelled)
	endsWithResults(t, session, "sunny")
}

func TestTheCallsOfACutReplyAreNotRun(t *testing.T) {
	session := newSession(t)
	err := failure(session.RunTools(t.Context(), neverRun[capital](t), twoCalls(WithMaxTokens(40))...))
	is(t, err, ErrCut)
	same(t, as[*ReplyError](t, err).Completion.ToolNames, []string{"visit"})
	endsWithResults(t, session, noResult)
}

func TestACutReplyWithNoTextIsAnError(t *testing.T) {
	session := newSession(t)
	err := failure(session.RunTools(t.Context(), neverRun[capital](t), oneCall(WithMaxTokens(3))...))
	is(t, err, ErrCut)
	cut := as[*ReplyError](t, err).Completion
	same(t, cut.Text == "" && len(cut.ToolNames) == 0, true)
	endsWithResults(t, session)
}

func TestTheLoopRefusesAPin(t *testing.T) {
	err := failure(engine.RunTools(t.Context(), neverRun[capital](t), oneCall(WithPin(true))...))
	is(t, err, ErrInvalidArgument)
	mentions(t, err, "leave WithPin out")
}

func TestTheRoundsAreLimited(t *testing.T) {
	session, loop := newSession(t), tour(sunny)
	loop.MaxRounds = 1
	same(t, len(must(engine.RunTools(t.Context(), loop, oneCall()...)).Results), 1)
	loop.MaxRounds = 2
	// The only answer that the constraint allows is banned, so each reply is a call.
	_, err := session.RunTools(t.Context(), loop, question(WithChoices("~"), banning("~"), WithParallelToolCalls(false))...)
	same(t, len(as[*RoundsError](t, err).Run.Results), 2)
	endsWithResults(t, session, "sunny", "sunny", noResult)
}

func TestToolsThatCannotRunAreRefused(t *testing.T) {
	underived := neverRun[struct{ C chan int }](t)
	for cause, loop := range map[string]ToolLoop{
		"at least one tool":    {},
		"cannot be negative":   {Tools: tour(sunny).Tools, MaxRounds: -1},
		"wave has no function": {Tools: []Tool{{Name: "wave"}}},
		"field C":              underived,
		"object":               neverRun[string](t),
	} {
		err := failure(engine.RunTools(t.Context(), loop, question()...))
		is(t, err, ErrInvalidArgument)
		mentions(t, err, cause)
	}
	mentions(t, failure(engine.RunTools(t.Context(), tour(sunny), question(WithTools("[]"))...)), "leave WithTools out")
	mentions(t, failure(engine.Generate(t.Context(), question(WithTools(underived.Tools))...)), "field C")
}
