package libengine

// #include <libengine.h>
import "C"

func withText(text string, call func(*C.char, C.uint64_t, errorOut) C.EngineStatus) error {
	pointer, length := cText(text)
	return try(func(e errorOut) C.EngineStatus { return call(pointer, length, e) })
}

// Interrupt keeps the latest turn with shown as its reply, and cancels the turn if it still runs.
func (s *Session) Interrupt(shown string) error {
	return withText(shown, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_interrupt(s.engine.handle, s.session, text, length, e)
	})
}

// SetSystemMessage replaces the system message.
func (s *Session) SetSystemMessage(message string) error {
	return withText(message, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_set_system_message(s.engine.handle, s.session, text, length, e)
	})
}

// SetStateMessage sets what the model is told at the end of each later prompt, such as the time of day.
func (s *Session) SetStateMessage(message string) error {
	return withText(message, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_set_state_message(s.engine.handle, s.session, text, length, e)
	})
}

// AddMessage adds a scripted line, something overheard or a call's result, with no reply.
func (s *Session) AddMessage(role Role, message string) error {
	return withText(message, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_add_message(s.engine.handle, s.session, C.uint32_t(role), text, length, e)
	})
}

// AnswerOpenCalls gives this result to each of the last reply's calls that has none, if there are any.
func (s *Session) AnswerOpenCalls(result string) error {
	return withText(result, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_answer_open_calls(s.engine.handle, s.session, text, length, e)
	})
}

// Message gives one message. Index 0 is the first, which is any system message, and -1 the last.
func (s *Session) Message(index int64) (Message, error) {
	var raw *C.EngineMessage
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_session_message(s.engine.handle, s.session, C.int64_t(index), &raw, e)
	})
	return takeStruct(raw, readMessage), err
}

// EditMessage changes a message's text.
func (s *Session) EditMessage(index int64, message string) error {
	return withText(message, func(text *C.char, length C.uint64_t, e errorOut) C.EngineStatus {
		return C.engine_session_edit_message(s.engine.handle, s.session, C.int64_t(index), text, length, e)
	})
}

// RemoveMessages removes count messages from the index first on.
func (s *Session) RemoveMessages(first int64, count uint64) error {
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_session_remove_messages(s.engine.handle, s.session, C.int64_t(first), C.uint64_t(count), e)
	})
}

// SetMessages replaces the history with a []ChatMessage, or with JSON text or any value in the OpenAI shape.
func (s *Session) SetMessages(messages any) error {
	var in inputs
	defer in.Unpin()
	text, length := in.json(messages)
	return in.try(func(e errorOut) C.EngineStatus {
		return C.engine_session_set_messages(s.engine.handle, s.session, text, length, e)
	})
}
