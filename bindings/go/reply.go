package libengine

// #include <libengine.h>
import "C"

import (
	"context"
	"iter"
)

// Piece is part of a reply, in whole UTF-8.
type Piece struct {
	Text        string
	IsReasoning bool
	// Which of the replies of a request with WithN it belongs to.
	Reply int
	// With WithStreamToolCalls: the call whose JSON arguments the text is part of, or else nil.
	Call *StreamedCall
}

// isAnswer tells whether the piece is part of the first reply's Text.
func (piece Piece) isAnswer() bool {
	return !piece.IsReasoning && piece.Call == nil && piece.Reply == 0
}

// A link is filled, and then its channel is closed. Slow readers thus never hold up the dispatcher.
type link struct {
	filled chan struct{}
	piece  Piece
	next   *link
}

// Reply is a request under way.
type Reply struct {
	ID           uint64
	engine       *Engine
	ctx          context.Context
	stopWatching func() bool
	first, last  *link
	hasText      bool
	done         chan struct{}
	completion   Completion
	err          error
}

func newReply(ctx context.Context, engine *Engine, id uint64) *Reply {
	first := &link{filled: make(chan struct{})}
	reply := &Reply{ID: id, engine: engine, ctx: ctx, first: first, last: first, done: make(chan struct{})}
	reply.stopWatching = context.AfterFunc(ctx, reply.Cancel)
	return reply
}

// Done is closed when the request has ended.
func (reply *Reply) Done() <-chan struct{} { return reply.done }

// Cancel makes the request complete as FinishCancelled, with its text so far.
func (reply *Reply) Cancel() { C.engine_cancel(reply.engine.handle, C.uint64_t(reply.ID), nil) }

// Status tells how far the request has come.
func (reply *Reply) Status() (RequestStatus, error) {
	raw := C.EngineRequestStatus{size: C.sizeof_EngineRequestStatus}
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_request_status(reply.engine.handle, C.uint64_t(reply.ID), &raw, e)
	})
	return readRequestStatus(&raw), err
}

// Wait gives the completion. If the context cancelled the request, its error comes with the text so far.
func (reply *Reply) Wait() (Completion, error) {
	if !reply.await(reply.done) {
		return Completion{}, reply.ctx.Err()
	}
	return reply.completion, reply.err
}

// Pieces yields the text as it comes; an error comes last. Leaving the loop early cancels the request.
func (reply *Reply) Pieces() iter.Seq2[Piece, error] {
	return func(yield func(Piece, error) bool) {
		for at := reply.first; ; at = at.next {
			if !reply.await(at.filled) {
				yield(Piece{}, reply.ctx.Err())
				return
			}
			if at.next == nil {
				break
			}
			if !yield(at.piece, nil) {
				if reply.Cancel(); reply.engine.stepsItself.Load() {
					<-reply.done
				}
				return
			}
		}
		if _, err := reply.Wait(); err != nil {
			yield(Piece{}, err)
		}
	}
}

// await tells whether the channel is closed by the time that the wait is given up.
func (reply *Reply) await(ready <-chan struct{}) bool {
	select {
	case <-ready:
	case <-reply.ctx.Done():
		// The request's end frees a session for its next turn, but never comes if the host has stopped stepping.
		if reply.engine.stepsItself.Load() {
			<-ready
		}
	}
	// When both are closed, the select above picks either.
	select {
	case <-ready:
		return true
	default:
		return false
	}
}

func (reply *Reply) add(piece Piece) {
	at := reply.last
	at.piece, at.next = piece, &link{filled: make(chan struct{})}
	reply.last = at.next
	reply.hasText = reply.hasText || piece.Call == nil
	close(at.filled)
}

func (reply *Reply) end(completion Completion, err error) {
	reply.stopWatching()
	if err == nil && completion.Finish == FinishCancelled {
		err = reply.ctx.Err()
	}
	if !reply.hasText && completion.Text != "" { // Without WithStream, the text is one piece.
		reply.add(Piece{Text: completion.Text})
	}
	reply.completion, reply.err = completion, err
	close(reply.last.filled)
	close(reply.done)
}
