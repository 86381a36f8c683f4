package libengine

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"time"
)

// A SchemaProvider is a type that gives its own JSON Schema, in place of the derived one.
type SchemaProvider interface{ JSONSchema() string }

// SchemaFor derives the schema of the JSON that encoding/json reads into a T.
//
// Properties are in the order of their fields. Each is required unless its json tag has omitempty or omitzero, and a
// pointer may be null. These tags add the keyword of the same name: description, enum (with commas between the values),
// minimum, maximum, minLength, maxLength, pattern, format, minItems and maxItems.
func SchemaFor[T any]() (json.RawMessage, error) {
	root := reflect.TypeFor[T]()
	for root.Kind() == reflect.Pointer && root.Name() == "" { // The whole value is never null.
		root = root.Elem()
	}
	d := deriver{open: map[reflect.Type]bool{}, references: map[reflect.Type]string{}, root: root}
	derived, err := d.derive(root)
	if err != nil {
		return nil, &Error{ErrInvalidArgument, fmt.Sprintf("%v has no JSON Schema: %v", root, err)}
	}
	derived.Definitions = d.definitions
	return marshal(derived)
}

type schema struct {
	Description          string         `json:"description,omitempty"`
	Reference            string         `json:"$ref,omitempty"`
	AnyOf                []*schema      `json:"anyOf,omitempty"`
	Type                 string         `json:"type,omitempty"`
	Enum                 []any          `json:"enum,omitempty"`
	Minimum              json.Number    `json:"minimum,omitempty"`
	Maximum              json.Number    `json:"maximum,omitempty"`
	MinLength            json.Number    `json:"minLength,omitempty"`
	MaxLength            json.Number    `json:"maxLength,omitempty"`
	Pattern              string         `json:"pattern,omitempty"`
	Format               string         `json:"format,omitempty"`
	Items                *schema        `json:"items,omitempty"`
	MinItems             json.Number    `json:"minItems,omitempty"`
	MaxItems             json.Number    `json:"maxItems,omitempty"`
	Properties           orderedSchemas `json:"properties,omitzero"`
	Required             []string       `json:"required,omitempty"`
	PropertyNames        *schema        `json:"propertyNames,omitempty"`
	AdditionalProperties any            `json:"additionalProperties,omitempty"`
	Definitions          orderedSchemas `json:"$defs,omitzero"`
	// From a SchemaProvider. It is written in place of all the above.
	provided json.RawMessage
}

func (s *schema) MarshalJSON() ([]byte, error) {
	if s.provided != nil {
		return s.provided, nil
	}
	type keywords schema
	return marshal((*keywords)(s))
}

// orderedSchemas is a JSON object that keeps its order, which a map would not.
type orderedSchemas []namedSchema

type namedSchema struct {
	name   string
	schema *schema
}

func (members orderedSchemas) MarshalJSON() ([]byte, error) {
	var written [][]byte
	for _, member := range members {
		name, nameErr := marshal(member.name)
		value, valueErr := marshal(member.schema)
		if err := errors.Join(nameErr, valueErr); err != nil {
			return nil, err
		}
		written = append(written, fmt.Appendf(nil, "%s:%s", name, value))
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(written, []byte(","))), nil
}

const base64Pattern = `^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$`

// A deriver writes types in place, but for those that contain themselves, which need a reference.
type deriver struct {
	root reflect.Type
	// The named types that are being derived, around the present one.
	open        map[reflect.Type]bool
	references  map[reflect.Type]string
	definitions orderedSchemas
}

func (d *deriver) derive(t reflect.Type) (*schema, error) {
	if t.Name() == "" {
		return d.deriveInPlace(t)
	}
	if d.open[t] && t == d.root {
		return &schema{Reference: "#"}, nil
	}
	if d.open[t] && d.references[t] == "" {
		// Numbered, as types of two packages may share a name, and a generic type's name is not fit for a URI.
		d.references[t] = fmt.Sprintf("type%d", len(d.references)+1)
	}
	if d.references[t] == "" {
		d.open[t] = true
		derived, err := d.deriveInPlace(t)
		delete(d.open, t)
		if err != nil || d.references[t] == "" {
			return derived, err
		}
		d.definitions = append(d.definitions, namedSchema{d.references[t], derived})
	}
	return &schema{Reference: "#/$defs/" + d.references[t]}, nil
}

func implements[Interface any](t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[Interface]())
}

func (d *deriver) deriveInPlace(t reflect.Type) (*schema, error) {
	switch {
	case implements[SchemaProvider](t):
		provided := []byte(reflect.New(t).Interface().(SchemaProvider).JSONSchema())
		if !json.Valid(provided) {
			return nil, fmt.Errorf("the JSONSchema method of %v does not give JSON", t)
		}
		return &schema{provided: provided}, nil
	case t == reflect.TypeFor[time.Time]():
		return &schema{Type: "string", Format: "date-time"}, nil
	case t == reflect.TypeFor[json.Number]():
		return &schema{Type: "number"}, nil
	case t == reflect.TypeFor[json.RawMessage](), t.Kind() == reflect.Interface && t.NumMethod() == 0:
		return &schema{}, nil
	case implements[json.Unmarshaler](t):
		return nil, fmt.Errorf("%v has its own UnmarshalJSON; give it the method JSONSchema() string too", t)
	case implements[encoding.TextUnmarshaler](t):
		return &schema{Type: "string"}, nil
	case reflect.Zero(t).CanInt(), reflect.Zero(t).CanUint():
		return integerSchema(t), nil
	}
	switch t.Kind() {
	case reflect.Bool:
		return &schema{Type: "boolean"}, nil
	case reflect.Float32, reflect.Float64:
		return &schema{Type: "number"}, nil
	case reflect.String:
		return &schema{Type: "string"}, nil
	case reflect.Pointer:
		value, err := d.derive(t.Elem())
		return &schema{AnyOf: []*schema{value, {Type: "null"}}}, err
	case reflect.Slice, reflect.Array:
		return d.deriveList(t)
	case reflect.Map:
		return d.deriveMap(t)
	case reflect.Struct:
		return d.deriveStruct(t)
	}
	return nil, fmt.Errorf("encoding/json cannot read the type %v", t)
}

// integerSchema leaves out the bounds of 64 bits, which would only lengthen a tool's description in the prompt.
func integerSchema(t reflect.Type) *schema {
	derived, bits := &schema{Type: "integer"}, t.Bits()
	if reflect.Zero(t).CanUint() {
		derived.Minimum = "0"
		if bits < 64 {
			derived.Maximum = jsonInteger(1<<bits - 1)
		}
	} else if bits < 64 {
		derived.Minimum = jsonInteger(-1 << (bits - 1))
		derived.Maximum = jsonInteger(1<<(bits-1) - 1)
	}
	return derived
}

func jsonInteger(value int64) json.Number { return json.Number(strconv.FormatInt(value, 10)) }

func (d *deriver) deriveList(t reflect.Type) (*schema, error) {
	items, err := d.derive(t.Elem())
	if err != nil {
		return nil, err
	}
	if t.Kind() == reflect.Array {
		length := jsonInteger(int64(t.Len()))
		return &schema{Type: "array", Items: items, MinItems: length, MaxItems: length}, nil
	}
	// A list of a named type of byte, such as an enum, is also read from an array.
	if t.Elem() == reflect.TypeFor[byte]() {
		return &schema{Type: "string", Pattern: base64Pattern}, nil
	}
	return &schema{Type: "array", Items: items}, nil
}

func (d *deriver) deriveMap(t reflect.Type) (*schema, error) {
	values, err := d.derive(t.Elem())
	derived := &schema{Type: "object", AdditionalProperties: values}
	switch key := t.Key(); {
	case key.Kind() == reflect.String, implements[encoding.TextUnmarshaler](key):
	case reflect.Zero(key).CanInt():
		derived.PropertyNames = &schema{Pattern: `^(0|-?[1-9][0-9]{0,17})$`}
	case reflect.Zero(key).CanUint():
		derived.PropertyNames = &schema{Pattern: `^(0|[1-9][0-9]{0,17})$`}
	default:
		return nil, fmt.Errorf("encoding/json cannot read a map whose key is a %v", key)
	}
	return derived, err
}

func (d *deriver) deriveStruct(t reflect.Type) (*schema, error) {
	fields, err := jsonFields(t)
	if err != nil {
		return nil, err
	}
	derived := &schema{Type: "object", Properties: orderedSchemas{}, AdditionalProperties: false}
	for _, field := range fields {
		property, err := d.deriveField(field)
		if err != nil {
			return nil, fmt.Errorf("field %s: %w", field.Name, err)
		}
		derived.Properties = append(derived.Properties, namedSchema{field.key, property})
		if !field.has("omitempty") && !field.has("omitzero") {
			derived.Required = append(derived.Required, field.key)
		}
	}
	return derived, nil
}

func (d *deriver) deriveField(field jsonField) (*schema, error) {
	if field.has("string") {
		return nil, errors.New(`the json tag's option "string" is not supported`)
	}
	derived, err := d.derive(field.Type)
	if err != nil {
		return nil, err
	}
	return withTags(derived, field.Tag)
}
