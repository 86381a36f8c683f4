package libengine

// #include <libengine.h>
import "C"

import "unsafe"

// dispatch hands events to their replies until the engine is destroyed.
func (engine *Engine) dispatch() {
	defer engine.dispatched.Done()
	for C.engine_wait(engine.handle, C.ENGINE_FOREVER, nil, nil) == C.ENGINE_OK {
		for event := engine.pollEvent(); event != nil; event = engine.pollEvent() {
			engine.deliver(event)
			C.engine_free(unsafe.Pointer(event))
		}
	}
	engine.mutex.Lock()
	defer engine.mutex.Unlock()
	for _, reply := range engine.replies {
		reply.end(Completion{}, ErrClosed)
	}
	clear(engine.replies)
}

func (engine *Engine) pollEvent() (event *C.EngineEvent) {
	C.engine_poll_event(engine.handle, &event, nil)
	return event
}

func (engine *Engine) deliver(event *C.EngineEvent) {
	engine.mutex.Lock()
	reply := engine.replies[uint64(event.id)]
	if event.completion != nil {
		delete(engine.replies, reply.ID)
	}
	engine.mutex.Unlock()

	if event.completion == nil {
		reply.add(readPiece(event))
	} else {
		reply.end(readCompletion(event.completion), failureOf(event.completion))
	}
}

func readPiece(event *C.EngineEvent) Piece {
	piece := Piece{Text: copyText(event.text, event.text_len), IsReasoning: event.is_reasoning != 0, Reply: int(event.reply)}
	if event.call != nil {
		call := readStreamedCall(event.call)
		piece.Call = &call
	}
	return piece
}

func failureOf(completion *C.EngineCompletion) error {
	if completion.status == C.ENGINE_OK {
		return nil
	}
	return &Error{ErrorCode(completion.status), copyText(completion.error, completion.error_len)}
}
