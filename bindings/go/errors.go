package libengine

// #include <libengine.h>
import "C"

import "unsafe"

// Error is a refused call or a failed request. Test its kind with errors.Is(err, ErrQueueFull).
type Error struct {
	Code    ErrorCode
	Message string
}

// ErrClosed ends the requests that are unfinished when their engine is closed.
var ErrClosed = &Error{ErrCancelled, "the engine was closed"}

func (err *Error) Error() string { return err.Message }

// Unwrap gives the code.
func (err *Error) Unwrap() error { return err.Code }

func (value ErrorCode) Error() string { return value.String() }

type errorOut = **C.char

func try(call func(errorOut) C.EngineStatus) error {
	var message *C.char
	status := call(&message)
	if status == C.ENGINE_OK {
		return nil
	}
	defer C.engine_free(unsafe.Pointer(message))
	return &Error{ErrorCode(status), C.GoString(message)}
}
