// Typed messages, durations and logs.
package libengine

import (
	"bytes"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestAHistoryIsReadAndWrittenAsTypedMessages(t *testing.T) {
	session := newSession(t)
	check(session.SetMessages(`[{"role": "developer", "content": "Be kind."},
		{"role": "user", "content": [{"type": "text", "text": "Go "}, {"type": "text", "text": "on."}]},
		{"role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [
			{"id": "a", "type": "function", "function": {"name": "rest", "arguments": "{\"hours\":1}"}},
			{"id": "b", "type": "function", "function": {"name": "rest", "arguments": {"hours":2}}}]},
		{"role": "tool", "tool_call_id": "a", "content": "Done."}]`))
	calls := []ToolCall{{"a", "rest", []byte(`{"hours":1}`)}, {"b", "rest", []byte(`{"hours":2}`)}}
	want := []ChatMessage{
		{Role: RoleSystem, Content: "Be kind."},
		{Role: RoleUser, Content: "Go on."},
		{Role: RoleAssistant, Reasoning: "Hm.", ToolCalls: calls},
		{Role: RoleTool, ToolCallID: "a", Content: "Done."},
	}
	same(t, must(session.History()), want)
	same(t, must(session.Message(2)).Calls(), calls)
	check(session.SetMessages(want))
	same(t, must(session.History()), want)

	done := must(engine.Generate(t.Context(), question()...))
	same(t, done.ChatMessage(), ChatMessage{Role: RoleAssistant, Content: reference.Text})
}

func TestDurationsCross(t *testing.T) {
	timed := load(t, WithModel(gguf), WithThreads(1), WithMinBatch(2), WithBatchTimeout(30*time.Millisecond))
	done := must(timed.Generate(t.Context(), append(tinyRequest, WithDeadline(time.Hour))...))
	same(t, done.Finish, FinishMaxTokens)
	same(t, done.QueuedTime() >= 30*time.Millisecond, true)
	same(t, done.TotalTime().Microseconds(), int64(done.TotalUs))
	same(t, must(timed.Generate(t.Context(), append(tinyRequest, WithDeadline(-time.Second))...)).Finish, FinishDeadline)
}

type panickingWriter struct{}

func (panickingWriter) Write([]byte) (int, error) { panic("the log is full") }

func TestMessagesReachTheLogger(t *testing.T) {
	var logged bytes.Buffer
	// The logger must outlive the load, even when the model's bytes need not.
	logging := load(t, WithModelBytes(must(os.ReadFile(gguf))), WithModelReadOnce(true),
		WithLogger(slog.New(slog.NewTextHandler(&logged, nil))))
	runtime.GC()
	session := newSession(t)
	check(session.Configure(WithStopTokenIds([]uint32{5})))
	must(logging.RestoreSession(must(session.Save(false))))
	check(logging.Close())
	for _, want := range []string{`level=INFO msg="running `, `level=WARN msg="the saved settings`} {
		if !strings.Contains(logged.String(), want) {
			t.Errorf("the log lacks %q:\n%s", want, &logged)
		}
	}
	load(t, WithModel(gguf), WithLogger(slog.New(slog.NewTextHandler(panickingWriter{}, nil))))
	load(t, WithModel(gguf), WithLogger(nil))
}
