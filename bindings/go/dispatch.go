package libengine

// #include <libengine.h>
import "C"

// dispatch hands events to their replies until the engine is destroyed.
func (engine *Engine) dispatch() {
	defer engine.dispatched.Done()
	for C.engine_wait(engine.handle, C.ENGINE_FOREVER, nil, nil) == C.ENGINE_OK {
		// Completions are taken first: all their text is queued by then.
		var ended []*C.EngineCompletion
		for raw := engine.pollCompleted(); raw != nil; raw = engine.pollCompleted() {
			ended = append(ended, raw)
		}
		hasAllText := engine.deliverText()
		for _, raw := range ended {
			var err error
			if !hasAllText {
				err = ErrClosed
			} else if raw.status != C.ENGINE_OK {
				err = &Error{ErrorCode(raw.status), copyText(raw.error, raw.error_len)}
			}
			completion := takeStruct(raw, readCompletion)
			engine.mutex.Lock()
			reply := engine.replies[completion.ID]
			delete(engine.replies, completion.ID)
			engine.mutex.Unlock()
			reply.end(completion, err)
		}
	}
	engine.mutex.Lock()
	defer engine.mutex.Unlock()
	for _, reply := range engine.replies {
		reply.end(Completion{}, ErrClosed)
	}
	clear(engine.replies)
}

func (engine *Engine) pollCompleted() (raw *C.EngineCompletion) {
	C.engine_poll_completed(engine.handle, &raw, nil)
	return raw
}

// deliverText is false if the engine was destroyed meanwhile.
func (engine *Engine) deliverText() bool {
	for {
		var id, length C.uint64_t
		var text *C.char
		var isReasoning C.uint32_t
		if status := C.engine_poll_text(engine.handle, &id, &text, &length, &isReasoning, nil); text == nil {
			return status == C.ENGINE_OK
		}
		engine.mutex.Lock()
		reply := engine.replies[uint64(id)]
		engine.mutex.Unlock()
		reply.add(Piece{takeText(text, length), isReasoning != 0})
	}
}
