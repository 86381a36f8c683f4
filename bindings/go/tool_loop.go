package libengine

// #include <libengine.h>
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

const (
	defaultMaxRounds = 8
	// The result of a call that the loop's end has left open. It hides the cause, which is not for the model.
	noResult = "The call was not completed."
)

// ToolLoop holds the settings of RunTools. All but Tools may be left out.
type ToolLoop struct {
	Tools []Tool
	// The most replies whose calls are run; one more with calls is a *RoundsError. 0: 8.
	MaxRounds int
	// Gets the text of each reply as it comes.
	OnText func(text string)
}

// ToolResult is a call, and what the model was told of it.
type ToolResult struct {
	Call ToolCall
	Text string
	// Why the arguments were refused, or nil if the function was run.
	Invalid error
}

// ToolRun is what RunTools has done.
type ToolRun struct {
	// The last reply.
	Completion Completion
	// In the order of their calls.
	Results []ToolResult
}

// RoundsError ends RunTools when the model has used up MaxRounds without giving an answer.
type RoundsError struct {
	MaxRounds int
	Run       ToolRun
}

func (err *RoundsError) Error() string {
	return fmt.Sprintf("the model still called tools after %d rounds; raise MaxRounds to let it go on", err.MaxRounds)
}

// RunTools is Session.RunTools in a session that lasts for this call, or in the one that WithSession names.
func (engine *Engine) RunTools(ctx context.Context, loop ToolLoop, options ...RequestOption) (ToolRun, error) {
	var in inputs
	defer in.Unpin()
	if id := in.request(options).session; id != 0 {
		return (&Session{requester{engine, id}}).RunTools(ctx, loop, options...)
	}
	session, err := engine.NewSession()
	if err != nil {
		return ToolRun{}, err
	}
	defer session.Close()
	return session.RunTools(ctx, loop, options...)
}

// RunTools runs the calls of each reply in order, and gives the model their results, until a reply has no calls.
// The settings hold for every reply, but a forced choice of tool only for the first.
//
// A function's error is returned as it is, and is never shown to the model. Every error comes with the run so far, and
// leaves the session ready for its next turn.
func (s *Session) RunTools(ctx context.Context, loop ToolLoop, options ...RequestOption) (ToolRun, error) {
	var run ToolRun
	if err := loop.check(); err != nil {
		return run, err
	}
	loop.MaxRounds = cmp.Or(loop.MaxRounds, defaultMaxRounds)
	options = append(slices.Clip(options), loop.offerTools)
	for round := 0; ; round++ {
		reply, err := s.Submit(ctx, options...)
		if err != nil {
			return run, err
		}
		if err := s.runRound(ctx, loop, round, reply, &run); err != nil || len(run.Completion.ToolNames) == 0 {
			return run, err
		}
		if round == 0 {
			options = append(options, WithAfterToolResults(true))
		}
	}
}

func (loop ToolLoop) offerTools(raw *C.EngineRequest, in *inputs) {
	if raw.tools_json != nil {
		in.fail(&Error{ErrInvalidArgument, "RunTools offers the tools of its ToolLoop, so leave WithTools out"})
	}
	if raw.pin != 0 {
		in.fail(&Error{ErrInvalidArgument, "RunTools makes several requests, so leave WithPin out"})
	}
	WithTools(loop.Tools)(raw, in)
	if loop.OnText != nil {
		raw.stream = 1
	}
}

func (loop ToolLoop) check() error {
	if len(loop.Tools) == 0 {
		return &Error{ErrInvalidArgument, "RunTools needs at least one tool"}
	}
	if loop.MaxRounds < 0 {
		return &Error{ErrInvalidArgument, fmt.Sprintf("MaxRounds is %d; it cannot be negative", loop.MaxRounds)}
	}
	for _, tool := range loop.Tools {
		if tool.err != nil {
			return fmt.Errorf("the tool %s: %w", tool.Name, tool.err)
		}
		if tool.bind == nil {
			return &Error{ErrInvalidArgument, fmt.Sprintf("the tool %s has no function; give one to NewTool", tool.Name)}
		}
	}
	return nil
}

// runRound follows one reply, and gives each of its calls a result.
func (s *Session) runRound(ctx context.Context, loop ToolLoop, round int, reply *Reply, run *ToolRun) (err error) {
	defer s.settle(reply) // Deferred, since the caller's functions may panic.
	if loop.OnText != nil {
		for piece, err := range reply.Pieces() {
			if err == nil && piece.isAnswer() {
				loop.OnText(piece.Text)
			}
		}
	}
	if run.Completion, err = reply.Wait(); err != nil {
		return err
	}
	calls := run.Completion.Calls()
	// The library leaves out a call that is cut short, and then nothing may be left.
	if (len(calls) > 0 || run.Completion.Text == "") && run.Completion.isCut() {
		return cutError(run.Completion)
	}
	if len(calls) > 0 && round == loop.MaxRounds {
		return &RoundsError{loop.MaxRounds, *run}
	}
	for _, call := range calls {
		if err := ctx.Err(); err != nil {
			return err
		}
		result, err := loop.answer(ctx, call, run.Completion.SchemaError)
		if err != nil {
			return err
		}
		run.Results = append(run.Results, result)
		if err := s.AddMessage(RoleTool, result.Text); err != nil {
			return err
		}
	}
	return nil
}

// settle ends a reply that still runs, and answers its open calls.
func (s *Session) settle(reply *Reply) {
	reply.Cancel()
	_ = s.AnswerOpenCalls(noResult) // The session may be closed, or busy with another's turn.
}

func (loop ToolLoop) answer(ctx context.Context, call ToolCall, schemaError string) (ToolResult, error) {
	function, invalid := loop.bind(call, schemaError)
	if invalid != nil {
		return ToolResult{call, fmt.Sprintf("The call was not run: %v", invalid), invalid}, nil
	}
	text, err := function(ctx)
	return ToolResult{Call: call, Text: text}, err
}

func (loop ToolLoop) bind(call ToolCall, schemaError string) (boundFunction, error) {
	// The library tells only of a reply's first mismatch, so none of its calls is known to fit.
	if schemaError != "" {
		return nil, fmt.Errorf("%w: %s", ErrSchemaMismatch, schemaError)
	}
	for _, tool := range loop.Tools {
		if tool.Name == call.Name {
			return tool.bind(call.Arguments)
		}
	}
	return nil, fmt.Errorf("no tool is named %q", call.Name)
}
