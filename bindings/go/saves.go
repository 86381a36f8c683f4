package libengine

// #include <libengine.h>
import "C"

import "context"

// SaveSessions saves them together, as they are now, while requests go on.
func (engine *Engine) SaveSessions(ctx context.Context, sessions []*Session, withKV bool) ([]byte, error) {
	completion, err := engine.save(ctx, sessions, withKV, nil, 0)
	return completion.Saved, err
}

// SaveSessionsFile does the same into a file, which is replaced whole or not at all.
func (engine *Engine) SaveSessionsFile(ctx context.Context, sessions []*Session, path string, withKV bool) error {
	pointer, length := cText(path)
	_, err := engine.save(ctx, sessions, withKV, pointer, length)
	return err
}

// RestoreSessions opens all sessions of a save, in the order that they were saved in.
func (engine *Engine) RestoreSessions(ctx context.Context, saved []byte) ([]*Session, error) {
	return engine.restore(ctx, func(id *C.EngineRequestId, e errorOut) C.EngineStatus {
		return C.engine_submit_restore(engine.handle, (*C.uint8_t)(address(saved)), C.uint64_t(len(saved)), id, e)
	})
}

// RestoreSessionsFile does the same from a file.
func (engine *Engine) RestoreSessionsFile(ctx context.Context, path string) ([]*Session, error) {
	pointer, length := cText(path)
	return engine.restore(ctx, func(id *C.EngineRequestId, e errorOut) C.EngineStatus {
		return C.engine_submit_restore_file(engine.handle, pointer, length, id, e)
	})
}

func (engine *Engine) save(
	ctx context.Context, sessions []*Session, withKV bool, path *C.char, pathLength C.uint64_t,
) (Completion, error) {
	ids := make([]C.EngineSessionId, len(sessions))
	for i, session := range sessions {
		ids[i] = session.session
	}
	return engine.transfer(ctx, func(id *C.EngineRequestId, e errorOut) C.EngineStatus {
		first := (*C.EngineSessionId)(address(ids))
		return C.engine_submit_save(engine.handle, first, C.uint64_t(len(ids)), flag(withKV), path, pathLength, id, e)
	})
}

func (engine *Engine) restore(ctx context.Context, submit submitter) (sessions []*Session, err error) {
	completion, err := engine.transfer(ctx, submit)
	for _, id := range completion.Sessions {
		sessions = append(sessions, &Session{requester{engine, C.EngineSessionId(id)}})
	}
	return sessions, err
}

func (engine *Engine) transfer(ctx context.Context, submit submitter) (Completion, error) {
	reply, err := engine.follow(ctx, submit)
	if err != nil {
		return Completion{}, err
	}
	// Cancelling a transfer ends it without a step, so this wait is never given up, and no session is lost.
	<-reply.Done()
	return reply.Wait()
}
