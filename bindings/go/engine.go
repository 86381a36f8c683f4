// Package libengine runs local language models inside your program. All of it is safe from many goroutines.
package libengine

// // With --static, pkg-config adds the system's libraries that libengine.a needs. The link stays dynamic by default.
// #cgo linux pkg-config: --static libengine
// #cgo !linux pkg-config: libengine
// #include <libengine.h>
import "C"

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	// Unset leaves a budget as it is.
	Unset uint64 = C.ENGINE_UNSET
	// WholePass is the budget for a step of one whole pass.
	WholePass time.Duration = 1<<63 - 1

	loadPoll = 5 * time.Millisecond
)

// Engine is a loaded model. It steps on a thread of its own, unless it has WithBackgroundDutyPercent(0).
type Engine struct {
	requester
	handle      C.EngineHandle
	stepsItself atomic.Bool
	destroy     func()
	dispatched  sync.WaitGroup
	// Held from a submission until its reply is listed, as its first event may come sooner.
	mutex   sync.Mutex
	replies map[uint64]*Reply
}

// Version gives the library's release.
func Version() string { return C.GoString(C.engine_version()) }

// PlanFor tells what an engine would need, without reading the weights.
func PlanFor(options ...Option) (Plan, error) {
	var in inputs
	defer in.release()
	settings, raw := in.options(options), C.EnginePlan{size: C.sizeof_EnginePlan}
	err := in.try(func(e errorOut) C.EngineStatus { return C.engine_plan(settings, &raw, e) })
	return readPlan(&raw), in.reader.withCause(err)
}

// GPUs lists the machine's GPUs. Give one's Device and Index to WithDevice and WithDeviceIndex.
func GPUs() ([]GPU, error) {
	var listed []GPU
	for {
		var raw *C.EngineGpu
		err := try(func(e errorOut) C.EngineStatus { return C.engine_gpu(C.uint64_t(len(listed)), &raw, e) })
		if err != nil || raw == nil {
			return listed, err
		}
		listed = append(listed, takeStruct(raw, readGPU))
	}
}

// New loads a model. The context covers only the load. Close the engine to free it.
func New(ctx context.Context, options ...Option) (*Engine, error) {
	if C.engine_abi_version() < C.ENGINE_ABI_VERSION {
		return nil, &Error{ErrVersion, fmt.Sprintf("libengine %s is older than the header of this build", Version())}
	}
	in := new(inputs)
	raw := in.options(append([]Option{WithBackgroundDutyPercent(100)}, options...))
	var handle C.EngineHandle
	if err := in.try(func(e errorOut) C.EngineStatus { return C.engine_create_async(raw, &handle, e) }); err != nil {
		in.release()
		return nil, err
	}
	engine := &Engine{handle: handle, replies: map[uint64]*Reply{}}
	engine.stepsItself.Store(raw.background_duty_percent != 0)
	engine.requester = requester{engine: engine}
	engine.destroy = sync.OnceFunc(func() {
		C.engine_destroy(handle, nil)
		in.release()
	})
	if err := in.reader.withCause(engine.awaitLoad(ctx)); err != nil {
		engine.destroy()
		return nil, err
	}
	if raw.model_read_once != 0 {
		in.releaseModel()
	}
	engine.dispatched.Add(1)
	go engine.dispatch()
	return engine, nil
}

func (engine *Engine) awaitLoad(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(loadPoll):
		}
		var isReady C.uint32_t
		err := try(func(e errorOut) C.EngineStatus { return C.engine_load_progress(engine.handle, nil, &isReady, e) })
		if err != nil || isReady != 0 {
			return err
		}
	}
}

// Close frees the model and ends its threads. Unfinished requests end with ErrClosed.
func (engine *Engine) Close() error {
	engine.destroy()
	engine.dispatched.Wait()
	return nil
}

// Step works for this long, or for a WholePass, and gives the number of unfinished requests.
func (engine *Engine) Step(budget time.Duration) (int, error) {
	budgetUs, unfinished := microseconds(budget), C.uint64_t(0)
	if budget == WholePass {
		budgetUs = C.ENGINE_WHOLE_PASS
	}
	err := try(func(e errorOut) C.EngineStatus { return C.engine_step(engine.handle, budgetUs, &unfinished, e) })
	return int(unfinished), err
}

// Flush starts every request submitted so far, without waiting for a fuller batch.
func (engine *Engine) Flush() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_flush(engine.handle, e) })
}

// Stats gives the statistics as of the last step.
func (engine *Engine) Stats() (Stats, error) {
	raw := C.EngineStats{size: C.sizeof_EngineStats}
	err := try(func(e errorOut) C.EngineStatus { return C.engine_stats(engine.handle, &raw, e) })
	return readStats(&raw), err
}

// Info describes the model and the device.
func (engine *Engine) Info() (Info, error) {
	var raw *C.EngineInfo
	err := try(func(e errorOut) C.EngineStatus { return C.engine_info(engine.handle, &raw, e) })
	return takeStruct(raw, readInfo), err
}

// Tokenize turns text into ids. Never set parseSpecial for users' text.
func (engine *Engine) Tokenize(text string, addStart, parseSpecial bool) ([]uint32, error) {
	var tokens *C.uint32_t
	var count C.uint64_t
	pointer, length := cText(text)
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_tokenize(engine.handle, pointer, length, flag(addStart), flag(parseSpecial), &tokens, &count, e)
	})
	return takeItems[uint32](unsafe.Pointer(tokens), count), err
}

// Detokenize turns ids into text.
func (engine *Engine) Detokenize(tokens []uint32, showSpecial bool) (string, error) {
	var text *C.char
	var length C.uint64_t
	ids, count := (*C.uint32_t)(address(tokens)), C.uint64_t(len(tokens))
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_detokenize(engine.handle, ids, count, flag(showSpecial), &text, &length, e)
	})
	return takeText(text, length), err
}

// LoadAdapter loads a LoRA adapter from a PEFT folder or a GGUF file, and gives the id for WithAdapter.
func (engine *Engine) LoadAdapter(path string) (uint64, error) {
	var id C.EngineAdapterId
	pointer, length := cText(path)
	err := try(func(e errorOut) C.EngineStatus { return C.engine_adapter_load(engine.handle, pointer, length, &id, e) })
	return uint64(id), err
}

// LoadAdapterBytes does the same from the bytes of a GGUF file.
func (engine *Engine) LoadAdapterBytes(data []byte) (uint64, error) {
	var id C.EngineAdapterId
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_adapter_load_bytes(engine.handle, address(data), C.uint64_t(len(data)), &id, e)
	})
	return uint64(id), err
}

// UnloadAdapter frees an adapter once its requests have ended.
func (engine *Engine) UnloadAdapter(id uint64) error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_adapter_unload(engine.handle, C.uint64_t(id), e) })
}

// StartTrace starts to record steps, ops and transfers.
func (engine *Engine) StartTrace() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_trace_start(engine.handle, e) })
}

// StopTrace gives the record as JSON that Perfetto opens.
func (engine *Engine) StopTrace() (string, error) {
	var text *C.char
	var length C.uint64_t
	err := try(func(e errorOut) C.EngineStatus { return C.engine_trace_stop(engine.handle, &text, &length, e) })
	return takeText(text, length), err
}
