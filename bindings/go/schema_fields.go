package libengine

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// A jsonField is a field that encoding/json fills, perhaps of an embedded struct.
type jsonField struct {
	reflect.StructField
	key     string
	options []string
	// Of the fields with one key, the lowest rank wins: the least deeply embedded, and then the one named by its tag.
	rank int
}

func (field jsonField) has(option string) bool { return slices.Contains(field.options, option) }

// encoding/json ignores a name with any other character.
var validKey = regexp.MustCompile(`^[\pL\p{Nd}!#$%&()*+\-./:;<=>?@\[\]^_{|}~ ]+$`)

// jsonFields lists a struct's fields in order. Where encoding/json would silently drop two that clash, it is an error.
func jsonFields(t reflect.Type) ([]jsonField, error) {
	all, err := flatten(t, nil)
	if err != nil {
		return nil, err
	}
	var visible []jsonField
	for _, field := range all {
		hides := func(other jsonField) bool { return other.key == field.key && other.rank < field.rank }
		if slices.ContainsFunc(all, hides) {
			continue
		}
		if slices.ContainsFunc(visible, func(other jsonField) bool { return other.key == field.key }) {
			return nil, fmt.Errorf("two fields of %v have the JSON name %q", t, field.key)
		}
		visible = append(visible, field)
	}
	return visible, nil
}

// flatten puts the fields of embedded structs in their place. outer holds the structs that t is embedded in.
func flatten(t reflect.Type, outer []reflect.Type) ([]jsonField, error) {
	if slices.Contains(outer, t) {
		return nil, nil
	}
	var fields []jsonField
	for i := range t.NumField() {
		field := t.Field(i)
		inner, tag := field.Type, field.Tag.Get("json")
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		isEmbeddedStruct := field.Anonymous && inner.Kind() == reflect.Struct
		if tag == "-" || !field.IsExported() && !isEmbeddedStruct {
			continue
		}
		if !field.IsExported() && field.Type.Kind() == reflect.Pointer {
			return nil, fmt.Errorf("encoding/json cannot fill the embedded %v, as its type is not exported", field.Type)
		}
		parts, rank := strings.Split(tag, ","), 2*len(outer)
		switch {
		case validKey.MatchString(parts[0]):
			fields = append(fields, jsonField{field, parts[0], parts[1:], rank})
		case !isEmbeddedStruct:
			fields = append(fields, jsonField{field, field.Name, parts[1:], rank + 1})
		default:
			embedded, err := flatten(inner, append(outer, t))
			if err != nil {
				return nil, err
			}
			fields = append(fields, embedded...)
		}
	}
	return fields, nil
}
