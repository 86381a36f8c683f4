// Pausing, threads, shared workers and readers, on the model of bindings/tiny_gguf.py.
package libengine

import (
	"bytes"
	"context"
	"errors"
	"os"
	"runtime"
	"strings"
	"testing"
)

var (
	gguf        = os.Getenv("LIBENGINE_TEST_GGUF")
	tinyRequest = []RequestOption{
		WithTokens([]uint32{1, 50, 60}), WithMaxTokens(8), WithIgnoreEOS(true), WithSeed(1), WithLogprobs(true),
	}
)

func load(t *testing.T, options ...Option) *Engine {
	loaded := must(New(t.Context(), options...))
	t.Cleanup(func() { loaded.Close() })
	return loaded
}

func tinyAnswer(t *testing.T, of *Engine) []float32 {
	return must(of.Generate(t.Context(), tinyRequest...)).Logprobs
}

func expectedAnswer(t *testing.T) []float32 {
	return tinyAnswer(t, load(t, WithModel(gguf), WithThreads(1)))
}

func TestAPausedEngineWaitsAndStillCancels(t *testing.T) {
	paused := load(t, WithModel(gguf), WithThreads(1), WithBackgroundDutyPercent(0))
	check(paused.Pause())
	reply := must(paused.Submit(t.Context(), tinyRequest...))
	same(t, must(paused.Step(WholePass)), 1)
	ctx, cancel := context.WithCancel(t.Context())
	unwanted := must(paused.Submit(ctx, tinyRequest...))
	check(paused.SetThreads(3))
	check(paused.SetBackgroundDuty(100))
	cancel()
	done, err := unwanted.Wait()
	is(t, err, context.Canceled)
	same(t, done.Finish, FinishCancelled)
	stats := must(paused.Stats())
	same(t, []any{stats.IsPaused, stats.Batches}, []any{true, uint64(0)})
	check(paused.Resume())
	same(t, must(reply.Wait()).Logprobs, expectedAnswer(t))
	same(t, must(paused.Stats()).Threads, 3)
	is(t, paused.SetThreads(0), ErrInvalidArgument)
}

func TestEnginesShareWorkersThatAreClosedFirst(t *testing.T) {
	workers := must(NewWorkers(WorkerSettings{Threads: 3, Priority: WorkerPriorityLow}))
	engines := []*Engine{load(t, WithModel(gguf), WithWorkers(workers)), load(t, WithModel(gguf), WithWorkers(workers))}
	workers.Close()
	for _, sharing := range engines {
		same(t, tinyAnswer(t, sharing), expectedAnswer(t))
		same(t, must(sharing.Stats()).Threads, 3)
	}
	is(t, failure(New(t.Context(), WithModel(gguf), WithWorkers(workers))), ErrInvalidArgument)
	is(t, failure(NewWorkers(WorkerSettings{CPUs: []uint32{5000}})), ErrInvalidArgument)
}

func TestAModelLoadsThroughAReader(t *testing.T) {
	data := must(os.ReadFile(gguf))
	reader := WithModelReader(bytes.NewReader(data), int64(len(data)))
	same(t, must(PlanFor(reader)).Layers, 4)
	lasting, once := load(t, reader), load(t, reader, WithModelReadOnce(true))
	runtime.GC()
	check(lasting.EvictLayers(0, 2, TierFile))
	is(t, once.EvictLayers(0, 2, TierFile), ErrInvalidArgument)
	same(t, tinyAnswer(t, lasting), expectedAnswer(t))
	same(t, tinyAnswer(t, once), expectedAnswer(t))
}

type readerFunc func() (int, error)

func (read readerFunc) ReadAt([]byte, int64) (int, error) { return read() }

func TestAReadersErrorOrPanicEndsTheLoad(t *testing.T) {
	cause := errors.New("the disc is out")
	err := failure(New(t.Context(), WithModelReader(readerFunc(func() (int, error) { return 0, cause }), 100)))
	is(t, err, ErrIO)
	is(t, err, cause)
	is(t, failure(New(t.Context(), WithModelReader(readerFunc(func() (int, error) { panic(cause) }), 100))), ErrIO)
}

// scripts/test-hosts gives the machine a card that is too old.
func TestGPUsAreListedAndChosen(t *testing.T) {
	gpu := must(GPUs())[0]
	same(t, []any{gpu.Device, gpu.Index, gpu.Kind}, []any{DeviceCUDA, uint64(0), GPUKindDiscrete})
	same(t, strings.Contains(gpu.UnusableReason, "6.1"), true)
	_, err := New(context.Background(), WithModel(gguf), WithDevice(gpu.Device), WithDeviceIndex(3))
	same(t, err != nil && strings.Contains(err.Error(), "no CUDA device 3"), true)
}
