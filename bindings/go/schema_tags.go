package libengine

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// A keyword is a struct tag that narrows a schema of one of these types.
type keyword struct {
	name  string
	types []string
	set   func(target *schema, text string) error
}

var keywords = []keyword{
	{"enum", []string{"string", "integer", "number"}, setEnum},
	{"minimum", []string{"integer", "number"}, func(s *schema, text string) error { return setNumber(&s.Minimum, text) }},
	{"maximum", []string{"integer", "number"}, func(s *schema, text string) error { return setNumber(&s.Maximum, text) }},
	{"minLength", []string{"string"}, func(s *schema, text string) error { return setNumber(&s.MinLength, text) }},
	{"maxLength", []string{"string"}, func(s *schema, text string) error { return setNumber(&s.MaxLength, text) }},
	{"pattern", []string{"string"}, func(s *schema, text string) error { s.Pattern = text; return nil }},
	{"format", []string{"string"}, func(s *schema, text string) error { s.Format = text; return nil }},
	{"minItems", []string{"array"}, func(s *schema, text string) error { return setNumber(&s.MinItems, text) }},
	{"maxItems", []string{"array"}, func(s *schema, text string) error { return setNumber(&s.MaxItems, text) }},
}

// withTags adds a field's tags to the schema of its type.
func withTags(derived *schema, tags reflect.StructTag) (*schema, error) {
	for _, keyword := range keywords {
		text, isGiven := tags.Lookup(keyword.name)
		if !isGiven {
			continue
		}
		target := keyword.target(derived)
		if target == nil {
			return nil, fmt.Errorf("the tag %s needs a plain %s", keyword.name, strings.Join(keyword.types, " or "))
		}
		if err := keyword.set(target, text); err != nil {
			return nil, fmt.Errorf("the tag %s: %w", keyword.name, err)
		}
	}
	if description := tags.Get("description"); description != "" {
		if derived.provided != nil {
			derived = &schema{AnyOf: []*schema{derived}}
		}
		derived.Description = description
	}
	return derived, nil
}

// target looks through pointers and lists for the schema that the keyword applies to. It is nil if there is none.
func (k keyword) target(s *schema) *schema {
	for s != nil && !slices.Contains(k.types, s.Type) {
		if s.AnyOf != nil {
			s = s.AnyOf[0]
		} else {
			s = s.Items
		}
	}
	return s
}

func setNumber(number *json.Number, text string) error {
	if json.Unmarshal([]byte(text), number) != nil || string(*number) != text {
		return fmt.Errorf("%q is not a number", text)
	}
	return nil
}

func setEnum(target *schema, list string) error {
	for text := range strings.SplitSeq(list, ",") {
		text = strings.TrimSpace(text)
		if target.Type == "string" {
			target.Enum = append(target.Enum, text)
			continue
		}
		var number json.Number
		if err := setNumber(&number, text); err != nil {
			return err
		}
		target.Enum = append(target.Enum, number)
	}
	return nil
}
