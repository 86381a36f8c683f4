package libengine

// #include <libengine.h>
// extern void libengineLog(void *, uint32_t, char *, uint64_t);
import "C"

import (
	"log/slog"
	"runtime"
	"runtime/cgo"
	"unsafe"
)

// WithLogger sends the engine's messages, such as which device it chose and why, to a logger. Without one, or with nil,
// nothing is logged. The handler runs on the engine's threads, and must not step, close or wait for the engine.
func WithLogger(logger *slog.Logger) Option {
	return func(raw *C.EngineOptions, in *inputs) {
		in.log.release()
		raw.on_log, raw.user_data = nil, nil
		if logger != nil {
			raw.on_log, raw.user_data = C.EngineLogCallback(C.libengineLog), in.log.hold(logger)
		}
	}
}

// A logTarget has a pinner of its own, as it outlives the inputs of an engine that reads its model once.
type logTarget struct {
	pinner runtime.Pinner
	handle *cgo.Handle
}

func (target *logTarget) hold(logger *slog.Logger) unsafe.Pointer {
	handle := cgo.NewHandle(logger)
	target.handle = &handle
	target.pinner.Pin(target.handle)
	return unsafe.Pointer(target.handle)
}

func (target *logTarget) release() {
	if target.handle != nil {
		target.handle.Delete()
		target.pinner.Unpin()
		target.handle = nil
	}
}

//export libengineLog
func libengineLog(userData unsafe.Pointer, level C.uint32_t, message *C.char, length C.uint64_t) {
	// A handler's panic must not unwind through the library, and there is no caller to give it to.
	defer func() { _ = recover() }()
	logger := (*cgo.Handle)(userData).Value().(*slog.Logger)
	if LogLevel(level) == LogWarning {
		logger.Warn(copyText(message, length))
	} else {
		logger.Info(copyText(message, length))
	}
}
