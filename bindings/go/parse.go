package libengine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
)

// A Generator is an *Engine or a *Session.
type Generator interface {
	Generate(ctx context.Context, options ...RequestOption) (Completion, error)
}

// A Validator is a type with rules beyond its schema. Parse and RunTools call Validate on the whole value.
type Validator interface{ Validate() error }

// The kinds of ReplyError.
var (
	ErrCut            = errors.New("the reply was cut short")
	ErrSchemaMismatch = errors.New("the reply does not fit its schema")
	ErrInvalidValue   = errors.New("the reply is not a valid value")
)

// ReplyError is a reply that has ended, but cannot be used. errors.Is finds both its Kind and its Cause.
type ReplyError struct {
	// ErrCut, ErrSchemaMismatch or ErrInvalidValue.
	Kind error
	// With ErrInvalidValue, the error of encoding/json or of Validate.
	Cause      error
	Completion Completion
}

func (err *ReplyError) Error() string { return fmt.Sprintf("%v: %v", err.Kind, err.Cause) }

// Unwrap gives the kind and the cause.
func (err *ReplyError) Unwrap() []error { return []error{err.Kind, err.Cause} }

// Parse holds a reply to the schema that SchemaFor derives, and gives it as a T. A reply that is cut short or invalid
// is a *ReplyError. The model does not see the schema, so say in the prompt what you want.
func Parse[T any](ctx context.Context, from Generator, options ...RequestOption) (T, error) {
	var none T
	schema, err := SchemaFor[T]()
	if err != nil {
		return none, err
	}
	// A session's tools would let the reply be a call in place of a value.
	defaults := []RequestOption{WithJSONSchema(schema), WithToolChoice(ToolChoiceNone)}
	completion, err := from.Generate(ctx, append(defaults, options...)...)
	switch {
	case err != nil:
		return none, err
	case completion.isCut():
		return none, cutError(completion)
	case completion.Finish == FinishSchemaMismatch:
		return none, &ReplyError{ErrSchemaMismatch, errors.New(completion.SchemaError), completion}
	}
	value, err := decode[T]([]byte(completion.Text))
	if err != nil {
		return none, &ReplyError{ErrInvalidValue, err, completion}
	}
	return value, nil
}

func (completion Completion) isCut() bool {
	return completion.Finish != FinishEndToken && completion.Finish != FinishSchemaMismatch
}

func cutError(completion Completion) error {
	return &ReplyError{ErrCut, fmt.Errorf("it ended with %v", completion.Finish), completion}
}

func decode[T any](text []byte) (T, error) {
	var value T
	if err := json.Unmarshal(text, &value); err != nil {
		return value, err
	}
	for _, receiver := range []any{&value, value} { // The second is for a T that is itself a pointer.
		if validator, ok := receiver.(Validator); ok {
			err := validator.Validate()
			return value, err
		}
	}
	return value, nil
}
