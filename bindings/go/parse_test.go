package libengine

import (
	"context"
	"errors"
	"testing"
)

type capital struct {
	City string `json:"city" enum:"Paris"`
}

var errTooFar = errors.New("Paris is too far")

type farCapital capital

func (*farCapital) Validate() error { return errTooFar }

// No grammar enforces maxContains, so every reply is a mismatch.
type impossible []int

func (impossible) JSONSchema() string {
	return `{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": true, "maxContains": 1}`
}

func as[E error](t *testing.T, err error) (found E) {
	t.Helper()
	if !errors.As(err, &found) {
		t.Fatalf("got %v, want a %T", err, found)
	}
	return found
}

func TestParseGivesAValue(t *testing.T) {
	same(t, must(Parse[capital](t.Context(), engine, question()...)), capital{"Paris"})
	session := must(engine.NewSession(WithTools([]Tool{{Name: "wave"}}), WithToolChoice(ToolChoiceRequired)))
	defer session.Close()
	same(t, must(Parse[*capital](t.Context(), session, question()...)), &capital{"Paris"})
	same(t, must(session.Message(-1)).Text, `{"city": "Paris"}`)
}

func TestParseSaysWhyAReplyIsNoValue(t *testing.T) {
	ctx := t.Context()
	err := failure(Parse[capital](ctx, engine, question(WithMaxTokens(2))...))
	is(t, err, ErrCut)
	same(t, as[*ReplyError](t, err).Completion.Finish, FinishMaxTokens)

	err = failure(Parse[impossible](ctx, engine, question()...))
	is(t, err, ErrSchemaMismatch)
	same(t, as[*ReplyError](t, err).Completion.Text, "[1, 1]")

	is(t, failure(Parse[farCapital](ctx, engine, question()...)), errTooFar)
	is(t, failure(Parse[*farCapital](ctx, engine, question()...)), errTooFar)
	is(t, failure(Parse[int](ctx, engine, question(WithJSONSchema(`{"const": "one"}`))...)), ErrInvalidValue)
	is(t, failure(Parse[func()](ctx, engine, question()...)), ErrInvalidArgument)

	ended, cancel := context.WithCancel(ctx)
	cancel()
	is(t, failure(Parse[capital](ended, engine, question()...)), context.Canceled)
}
