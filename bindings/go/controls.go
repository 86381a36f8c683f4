package libengine

// #include <libengine.h>
import "C"

import "sync"

// Pause stops computing, and stops the clock that deadlines go by. Every other call still works.
func (engine *Engine) Pause() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_pause(engine.handle, e) })
}

// Resume goes on where Pause stopped.
func (engine *Engine) Resume() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_resume(engine.handle, e) })
}

// SetThreads changes the CPU threads while requests run, which changes no reply.
func (engine *Engine) SetThreads(threads uint64) error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_set_threads(engine.handle, C.uint64_t(threads), e) })
}

// SetBackgroundDuty changes the share of the time that the engine works on its own thread. With 0 you call Step.
func (engine *Engine) SetBackgroundDuty(percent uint32) error {
	engine.mutex.Lock()
	defer engine.mutex.Unlock()
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_set_background_duty(engine.handle, C.uint32_t(percent), e)
	})
	if err == nil {
		engine.stepsItself.Store(percent != 0)
	}
	return err
}

// WorkerSettings are those of NewWorkers. Each may be left out.
type WorkerSettings struct {
	// Counts the thread that steps. 0: one for each of CPUs, or else for each core.
	Threads uint64
	// The logical processors that the workers may run on.
	CPUs     []uint32
	Priority WorkerPriority
}

// Workers are threads for several engines to compute on: give WithWorkers to each.
type Workers struct {
	handle  C.EngineWorkersHandle
	closing sync.Once
}

// NewWorkers starts the threads. Close the workers to free them.
func NewWorkers(settings WorkerSettings) (*Workers, error) {
	threads := C.uint64_t(settings.Threads)
	if threads == 0 {
		threads = C.ENGINE_UNSET
	}
	cpus, count := (*C.uint32_t)(address(settings.CPUs)), C.uint64_t(len(settings.CPUs))
	var handle C.EngineWorkersHandle
	err := try(func(e errorOut) C.EngineStatus {
		return C.engine_workers_create(threads, cpus, count, C.uint32_t(settings.Priority), &handle, e)
	})
	if err != nil {
		return nil, err
	}
	return &Workers{handle: handle}, nil
}

// Close lets the threads end with the last engine that uses them.
func (workers *Workers) Close() error {
	workers.closing.Do(func() { C.engine_workers_destroy(workers.handle, nil) })
	return nil
}

// WithWorkers makes the engine compute on shared threads.
func WithWorkers(workers *Workers) Option {
	return func(raw *C.EngineOptions, _ *inputs) { raw.workers = workers.handle }
}
