package libengine

// #include <libengine.h>
import "C"

import (
	"context"
	"iter"
	"slices"
)

// requester is what engines and sessions share.
type requester struct {
	engine  *Engine
	session C.EngineSessionId
}

// Submit queues a request and returns at once. The context's end cancels it.
func (r requester) Submit(ctx context.Context, options ...RequestOption) (*Reply, error) {
	var in inputs
	defer in.Unpin()
	raw, engine := in.request(options), r.engine
	if r.session != 0 {
		raw.session = r.session
	}
	if in.err != nil {
		return nil, in.err
	}
	return engine.follow(ctx, func(id *C.EngineRequestId, e errorOut) C.EngineStatus {
		return C.engine_submit(engine.handle, raw, id, e)
	})
}

type submitter = func(*C.EngineRequestId, errorOut) C.EngineStatus

// follow makes a call that ends with a completion.
func (engine *Engine) follow(ctx context.Context, submit submitter) (*Reply, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	engine.mutex.Lock()
	defer engine.mutex.Unlock()
	var id C.EngineRequestId
	if err := try(func(e errorOut) C.EngineStatus { return submit(&id, e) }); err != nil {
		return nil, err
	}
	reply := newReply(ctx, engine, uint64(id))
	engine.replies[reply.ID] = reply
	return reply, nil
}

// Generate runs a request to its end.
func (r requester) Generate(ctx context.Context, options ...RequestOption) (Completion, error) {
	reply, err := r.Submit(ctx, options...)
	if err != nil {
		return Completion{}, err
	}
	return reply.Wait()
}

// Stream runs a request and yields its answer piece by piece; an error comes last. Leaving the loop early cancels it.
func (r requester) Stream(ctx context.Context, options ...RequestOption) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		reply, err := r.Submit(ctx, append(slices.Clip(options), WithStream(true))...)
		if err != nil {
			yield("", err)
			return
		}
		for piece, err := range reply.Pieces() {
			if piece.isAnswer() && !yield(piece.Text, err) {
				return
			}
		}
	}
}
