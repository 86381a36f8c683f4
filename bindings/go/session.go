package libengine

// #include <libengine.h>
import "C"

import "unsafe"

// Session is a conversation. Each request is its next turn, so send only what is new.
type Session struct{ requester }

func (engine *Engine) openSession(open func(*C.EngineSessionId, errorOut) C.EngineStatus) (*Session, error) {
	var id C.EngineSessionId
	if err := try(func(e errorOut) C.EngineStatus { return open(&id, e) }); err != nil {
		return nil, err
	}
	return &Session{requester{engine, id}}, nil
}

// NewSession opens a conversation, which keeps its history and its KV between turns. Any settings go to Configure.
func (engine *Engine) NewSession(settings ...RequestOption) (*Session, error) {
	session, err := engine.openSession(func(id *C.EngineSessionId, e errorOut) C.EngineStatus {
		return C.engine_session_create(engine.handle, id, e)
	})
	if err != nil || len(settings) == 0 {
		return session, err
	}
	if err := session.Configure(settings...); err != nil {
		session.Close()
		return nil, err
	}
	return session, nil
}

// RestoreSession opens a session from what Save gave.
func (engine *Engine) RestoreSession(saved []byte) (*Session, error) {
	return engine.openSession(func(id *C.EngineSessionId, e errorOut) C.EngineStatus {
		return C.engine_session_restore(engine.handle, (*C.uint8_t)(address(saved)), C.uint64_t(len(saved)), id, e)
	})
}

// RestoreSessionFile opens a session from the file that SaveFile wrote.
func (engine *Engine) RestoreSessionFile(path string) (*Session, error) {
	pointer, length := cText(path)
	return engine.openSession(func(id *C.EngineSessionId, e errorOut) C.EngineStatus {
		return C.engine_session_restore_file(engine.handle, pointer, length, id, e)
	})
}

// ID is for WithSession.
func (s *Session) ID() uint64 { return uint64(s.session) }

// Configure sets the tools and settings that turns take unless they give their own, and any system or state message.
func (s *Session) Configure(settings ...RequestOption) error {
	var in inputs
	defer in.Unpin()
	raw := in.request(settings)
	return in.try(func(e errorOut) C.EngineStatus { return C.engine_session_configure(s.engine.handle, s.session, raw, e) })
}

// Status tells what can be told without copying the history.
func (s *Session) Status() (SessionStatus, error) {
	raw := C.EngineSessionStatus{size: C.sizeof_EngineSessionStatus}
	err := try(func(e errorOut) C.EngineStatus { return C.engine_session_status(s.engine.handle, s.session, &raw, e) })
	return readSessionStatus(&raw), err
}

// Fork opens a second session with the same completed turns.
func (s *Session) Fork() (*Session, error) {
	return s.engine.openSession(func(id *C.EngineSessionId, e errorOut) C.EngineStatus {
		return C.engine_session_fork(s.engine.handle, s.session, id, e)
	})
}

// Rewind keeps only the first so many turns.
func (s *Session) Rewind(turns uint64) error {
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_session_rewind(s.engine.handle, s.session, C.uint64_t(turns), e)
	})
}

// Info gives a copy of the history.
func (s *Session) Info() (SessionInfo, error) {
	var raw *C.EngineSessionInfo
	err := try(func(e errorOut) C.EngineStatus { return C.engine_session_info(s.engine.handle, s.session, &raw, e) })
	return takeStruct(raw, readSessionInfo), err
}

// Save gives the completed turns as bytes.
func (s *Session) Save(withKV bool) ([]byte, error) {
	var data *C.uint8_t
	var count C.uint64_t
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_session_save(s.engine.handle, s.session, flag(withKV), &data, &count, e)
	})
	return takeItems[byte](unsafe.Pointer(data), count), err
}

// SaveFile does the same into a file, which is replaced whole or not at all.
func (s *Session) SaveFile(path string, withKV bool) error {
	pointer, length := cText(path)
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_session_save_file(s.engine.handle, s.session, flag(withKV), pointer, length, e)
	})
}

// Close forgets the session; a request that it has goes on.
func (s *Session) Close() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_session_close(s.engine.handle, s.session, e) })
}
