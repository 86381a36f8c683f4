package libengine

// #include <libengine.h>
import "C"

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"time"
	"unsafe"
)

// An Option is a setting of an engine. Those left out keep the library's defaults.
type Option func(*C.EngineOptions, *inputs)

// A RequestOption is a setting of a request. Those left out keep the library's defaults.
type RequestOption func(*C.EngineRequest, *inputs)

// inputs pins what a C struct points to, and keeps the first error.
type inputs struct {
	runtime.Pinner
	reader *modelReader
	log    logTarget
	err    error
}

// release lets go of all of an engine's inputs.
func (in *inputs) release() {
	in.releaseModel()
	in.log.release()
}

// releaseModel is for an engine that no longer reads its model.
func (in *inputs) releaseModel() {
	in.Unpin()
	if in.reader != nil {
		in.reader.handle.Delete()
		in.reader = nil
	}
}

func (in *inputs) options(options []Option) *C.EngineOptions {
	raw := new(C.EngineOptions)
	in.fail(try(func(e errorOut) C.EngineStatus { return C.engine_options_init(raw, C.sizeof_EngineOptions, e) }))
	for _, option := range options {
		option(raw, in)
	}
	return raw
}

func (in *inputs) request(options []RequestOption) *C.EngineRequest {
	raw := new(C.EngineRequest)
	in.fail(try(func(e errorOut) C.EngineStatus { return C.engine_request_init(raw, C.sizeof_EngineRequest, e) }))
	for _, option := range options {
		option(raw, in)
	}
	return raw
}

func (in *inputs) fail(err error) {
	if in.err == nil {
		in.err = err
	}
}

// try makes a call, unless its inputs were refused.
func (in *inputs) try(call func(errorOut) C.EngineStatus) error {
	if in.err != nil {
		return in.err
	}
	return try(call)
}

// address is never nil, which the library would read as "not set".
func address[T any](items []T) unsafe.Pointer {
	if len(items) == 0 {
		return unsafe.Pointer(new(T))
	}
	return unsafe.Pointer(&items[0])
}

func pin[T any](in *inputs, items []T) unsafe.Pointer {
	pointer := address(items)
	in.Pin(pointer)
	return pointer
}

func cText(text string) (*C.char, C.uint64_t) {
	return (*C.char)(address([]byte(text))), C.uint64_t(len(text))
}

func (in *inputs) text(text string) (*C.char, C.uint64_t) {
	pointer, length := cText(text)
	in.Pin(pointer)
	return pointer, length
}

func (in *inputs) bytes(data []byte) (unsafe.Pointer, C.uint64_t) {
	return pin(in, data), C.uint64_t(len(data))
}

// marshal is json.Marshal without its escapes for HTML, which a model would read as they are written.
func marshal(value any) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSuffix(text.Bytes(), []byte("\n")), err
}

func (in *inputs) json(value any) (*C.char, C.uint64_t) {
	if text, isText := value.(string); isText {
		return in.text(text)
	}
	encoded, err := marshal(value)
	if err != nil {
		in.fail(&Error{ErrInvalidArgument, fmt.Sprintf("a setting cannot be written as JSON: %v", err)})
	}
	return in.text(string(encoded))
}

// schema refuses a struct that is written as {}, which the library would take for a schema that allows anything.
func (in *inputs) schema(value any) (*C.char, C.uint64_t) {
	text, length := in.json(value)
	if reflect.Indirect(reflect.ValueOf(value)).Kind() == reflect.Struct && copyText(text, length) == "{}" {
		in.fail(&Error{ErrInvalidArgument, fmt.Sprintf("json_schema: a %T is not a JSON Schema; use Parse or SchemaFor", value)})
	}
	return text, length
}

func (in *inputs) texts(texts []string) (**C.char, *C.uint64_t, C.uint64_t) {
	pointers, lengths := make([]*C.char, len(texts)), make([]C.uint64_t, len(texts))
	for i, text := range texts {
		pointers[i], lengths[i] = in.text(text)
	}
	return (**C.char)(pin(in, pointers)), (*C.uint64_t)(pin(in, lengths)), C.uint64_t(len(texts))
}

func (in *inputs) biases(biases map[uint32]float32) (*C.uint32_t, *C.float, C.uint64_t) {
	var tokens []uint32
	var values []float32
	for token, value := range biases {
		tokens, values = append(tokens, token), append(values, value)
	}
	return (*C.uint32_t)(pin(in, tokens)), (*C.float)(pin(in, values)), C.uint64_t(len(biases))
}

type number interface {
	~uint64 | ~uint32 | ~int32 | ~float32 | ~float64
}

func set[To, From number](member *To, value From) { *member = To(value) }

func flag(value bool) C.uint32_t {
	if value {
		return 1
	}
	return 0
}

// microseconds takes a negative duration, such as the time until a moment that has passed, as 0.
func microseconds(duration time.Duration) C.uint64_t {
	return C.uint64_t(max(duration.Microseconds(), 0))
}

func duration(microseconds uint64) time.Duration {
	return time.Duration(microseconds) * time.Microsecond
}

func nameOf[T ~uint32](value T, names map[T]string) string {
	if name, ok := names[value]; ok {
		return name
	}
	return strconv.Itoa(int(value))
}

func copyText(text *C.char, length C.uint64_t) string {
	return string(unsafe.Slice((*byte)(unsafe.Pointer(text)), length))
}

func copyItems[T any](items unsafe.Pointer, count C.uint64_t) []T {
	return slices.Clone(unsafe.Slice((*T)(items), count))
}

func copyRows[T any](items unsafe.Pointer, rows, width C.uint64_t) [][]T {
	return slices.Collect(slices.Chunk(copyItems[T](items, rows*width), max(int(width), 1)))
}

func copyTexts(texts **C.char, count C.uint64_t) (copies []string) {
	for _, text := range unsafe.Slice(texts, count) {
		copies = append(copies, C.GoString(text))
	}
	return copies
}

func readOthers(next *C.EngineCompletion) (others []Completion) {
	for ; next != nil; next = next.next {
		alone := *next
		alone.next = nil
		others = append(others, readCompletion(&alone))
	}
	return others
}

// takeText copies text from the library, and frees it.
func takeText(text *C.char, length C.uint64_t) string {
	defer C.engine_free(unsafe.Pointer(text))
	return copyText(text, length)
}

func takeItems[T any](items unsafe.Pointer, count C.uint64_t) []T {
	defer C.engine_free(items)
	return copyItems[T](items, count)
}

func takeStruct[Raw, T any](raw *Raw, read func(*Raw) T) (result T) {
	if raw != nil {
		defer C.engine_free(unsafe.Pointer(raw))
		result = read(raw)
	}
	return result
}
