package libengine

// #include <libengine.h>
import "C"

import "unsafe"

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
			engine.end(engine.replies[completion.ID], completion, err)
			engine.mutex.Unlock()
		}
	}
	engine.mutex.Lock()
	defer engine.mutex.Unlock()
	for _, reply := range engine.replies {
		engine.end(reply, Completion{}, ErrClosed)
	}
}

// end needs the mutex. A request for several replies is listed under as many ids.
func (engine *Engine) end(reply *Reply, completion Completion, err error) {
	for id := reply.ID; engine.replies[id] == reply; id++ {
		delete(engine.replies, id)
	}
	reply.end(completion, err)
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
		var rawCall *C.EngineStreamedCall
		if status := C.engine_poll_piece(engine.handle, &id, &text, &length, &isReasoning, &rawCall, nil); text == nil {
			return status == C.ENGINE_OK
		}
		engine.mutex.Lock()
		reply := engine.replies[uint64(id)]
		engine.mutex.Unlock()
		reply.add(Piece{takeText(text, length), isReasoning != 0, int(uint64(id) - reply.ID), takeCall(rawCall)})
	}
}

func takeCall(raw *C.EngineStreamedCall) *StreamedCall {
	if raw == nil {
		return nil
	}
	defer C.engine_free(unsafe.Pointer(raw))
	call := readStreamedCall(raw)
	return &call
}
