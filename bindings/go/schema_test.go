package libengine

import (
	"bytes"
	"encoding/json"
	"math/big"
	"net/netip"
	"strings"
	"testing"
	"time"
)

func hasSchema[T any](t *testing.T, want string) {
	t.Helper()
	var compact bytes.Buffer
	check(json.Compact(&compact, []byte(want)))
	same(t, string(must(SchemaFor[T]())), compact.String())
}

func hasNoSchema[T any](t *testing.T, cause string) {
	t.Helper()
	_, err := SchemaFor[T]()
	is(t, err, ErrInvalidArgument)
	mentions(t, err, cause)
}

func mentions(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

type mood string

func (mood) JSONSchema() string { return `{"enum": ["calm", "cross"]}` }

func TestASchemaHasTheFieldsInOrderWithTheirTags(t *testing.T) {
	type villager struct {
		Name   string   `json:"name" description:"<first>" minLength:"1" maxLength:"9" pattern:"^[A-Z]"`
		Age    uint8    `json:"age,omitempty" maximum:"99"`
		Trades []string `json:"trades,omitzero" enum:"smith, miller" minItems:"1" maxItems:"2"`
		Luck   *float64 `enum:"0.5,1"`
		Mood   mood     `json:"mood" description:"Today's"`
		Secret string   `json:"-"`
		hidden string
	}
	hasSchema[*villager](t, `{"type": "object", "properties": {
		"name": {"description": "<first>", "type": "string", "minLength": 1, "maxLength": 9, "pattern": "^[A-Z]"},
		"age": {"type": "integer", "minimum": 0, "maximum": 99},
		"trades": {"type": "array", "items": {"type": "string", "enum": ["smith", "miller"]}, "minItems": 1, "maxItems": 2},
		"Luck": {"anyOf": [{"type": "number", "enum": [0.5, 1]}, {"type": "null"}]},
		"mood": {"description": "Today's", "anyOf": [{"enum": ["calm", "cross"]}]}},
		"required": ["name", "Luck", "mood"], "additionalProperties": false}`)
}

func TestEachKindOfTypeHasItsSchema(t *testing.T) {
	hasSchema[struct{}](t, `{"type": "object", "properties": {}, "additionalProperties": false}`)
	hasSchema[int16](t, `{"type": "integer", "minimum": -32768, "maximum": 32767}`)
	hasSchema[uint32](t, `{"type": "integer", "minimum": 0, "maximum": 4294967295}`)
	hasSchema[[2]bool](t, `{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}`)
	hasSchema[map[string]any](t, `{"type": "object", "additionalProperties": {}}`)
	hasSchema[time.Time](t, `{"type": "string", "format": "date-time"}`)
	hasSchema[netip.Addr](t, `{"type": "string"}`)
	hasSchema[json.Number](t, `{"type": "number"}`)
	hasSchema[json.RawMessage](t, `{}`)
}

type tree struct {
	Children []tree `json:"children" maxItems:"1"`
}

func TestATypeThatContainsItselfIsReferredTo(t *testing.T) {
	body := func(reference string) string {
		return `{"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "` + reference +
			`"}, "maxItems": 1}}, "required": ["children"], "additionalProperties": false}`
	}
	hasSchema[tree](t, body("#"))
	hasSchema[struct{ A, B tree }](t, `{"type": "object",
		"properties": {"A": {"$ref": "#/$defs/type1"}, "B": {"$ref": "#/$defs/type1"}},
		"required": ["A", "B"], "additionalProperties": false, "$defs": {"type1": `+body("#/$defs/type1")+`}}`)
}

type (
	left  struct{ Shadowed, Tied, Deep int }
	Right struct {
		Tagged int `json:"Tied"`
		*Right
	}
	named struct{ Inner int }
	Level int
)

// encoding/json itself tells which keys there are, and in what order.
func TestEmbeddedFieldsAreThoseOfEncodingJSON(t *testing.T) {
	type outer struct {
		First int
		left
		*Right
		named `json:"named"`
		Level
		Shadowed int
		Dash     int `json:"-,"`
		Odd      int `json:"o'd"`
	}
	written := json.NewDecoder(bytes.NewReader(must(json.Marshal(outer{Right: &Right{}}))))
	must(written.Token())
	var keys []string
	for written.More() {
		keys = append(keys, must(written.Token()).(string))
		check(written.Decode(new(any)))
	}
	var derived struct{ Required []string }
	check(json.Unmarshal(must(SchemaFor[outer]()), &derived))
	same(t, derived.Required, keys)
	same(t, len(keys), 8)
}

func TestWhatASchemaCannotExpressIsRefused(t *testing.T) {
	type other struct{ Deep int }
	hasNoSchema[struct{ Inner struct{ C chan int } }](t, "field Inner: field C: encoding/json cannot read the type chan int")
	hasNoSchema[[]error](t, "cannot read the type error")
	hasNoSchema[map[float64]int](t, "key is a float64")
	hasNoSchema[big.Int](t, "its own UnmarshalJSON")
	hasNoSchema[struct{ *left }](t, "not exported")
	hasNoSchema[struct {
		left
		other
	}](t, `the JSON name "Deep"`)
	hasNoSchema[struct {
		N int `json:",string"`
	}](t, `option "string"`)
	hasNoSchema[struct {
		N int `maxLength:"3"`
	}](t, "maxLength needs a plain string")
	hasNoSchema[struct {
		N int `enum:"1,two"`
	}](t, `"two" is not a number`)
}

// Whatever the grammar lets a random model write, encoding/json must read.
func TestRandomRepliesToADerivedSchemaAreRead(t *testing.T) {
	type sample struct {
		Small  int8
		Big    int64
		Count  uint64
		When   time.Time
		Bytes  []byte `maxLength:"8"`
		Pair   [2]*bool
		Tree   tree
		Mood   mood
		ByID   map[int]bool
		Chance float32 `minimum:"0" maximum:"1"`
	}
	random := load(t, WithModel(gguf), WithThreads(1))
	whole := 0
	for seed := range uint64(16) {
		// The bias on "}" lets the map end.
		closing := WithLogitBias(map[uint32]float32{3 + '}': 3})
		_, err := Parse[sample](t.Context(), random, WithPrompt("a"), WithSeed(seed), WithTemperature(20), closing)
		if err == nil {
			whole++
		} else {
			is(t, err, ErrCut)
		}
	}
	same(t, whole >= 8, true)
}
