package libengine

// #include <libengine.h>
// extern int64_t libengineReadModel(void *, uint64_t, void *, uint64_t);
import "C"

import (
	"fmt"
	"io"
	"runtime/cgo"
	"sync/atomic"
	"unsafe"
)

// WithModelReader reads a GGUF file of this size from anywhere, such as an encrypted archive. ReadAt is called one call
// at a time until the engine is closed or, with WithModelReadOnce, until New returns.
func WithModelReader(from io.ReaderAt, size int64) Option {
	return func(raw *C.EngineOptions, in *inputs) {
		if in.reader != nil || size < 0 {
			in.fail(&Error{ErrInvalidArgument, "give one model reader, with a size that is not negative"})
			return
		}
		in.reader = &modelReader{from: from}
		in.reader.handle = cgo.NewHandle(in.reader)
		raw.on_read = C.EngineReadCallback(C.libengineReadModel)
		raw.read_user_data = pin(in, []cgo.Handle{in.reader.handle})
		raw.model_byte_count = C.uint64_t(size)
	}
}

type modelReader struct {
	from    io.ReaderAt
	handle  cgo.Handle
	failure atomic.Pointer[error]
}

// withCause joins the reader's own error to that of a failed load.
func (reader *modelReader) withCause(err error) error {
	if err == nil || reader == nil || reader.failure.Load() == nil {
		return err
	}
	return fmt.Errorf("%w: %w", err, *reader.failure.Load())
}

//export libengineReadModel
func libengineReadModel(userData unsafe.Pointer, offset C.uint64_t, buffer unsafe.Pointer, count C.uint64_t) (result C.int64_t) {
	reader := (*cgo.Handle)(userData).Value().(*modelReader)
	fail := func(err error) C.int64_t {
		reader.failure.Store(&err)
		return -1
	}
	// A panic must not unwind through the library.
	defer func() {
		if cause := recover(); cause != nil {
			result = fail(fmt.Errorf("the reader panicked: %v", cause))
		}
	}()
	read, err := reader.from.ReadAt(unsafe.Slice((*byte)(buffer), count), int64(offset))
	if err != nil && err != io.EOF {
		return fail(err)
	}
	return C.int64_t(read)
}
