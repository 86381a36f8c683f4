package libengine

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
)

// Tool is something that a reply may call. Make one with NewTool for RunTools, or fill in the fields for WithTools.
type Tool struct {
	Name        string
	Description string
	// The JSON Schema of an object.
	Parameters json.RawMessage
	// bind checks a call's arguments, and gives the function that is then to be run.
	bind func(arguments []byte) (boundFunction, error)
	// Why Parameters could not be derived.
	err error
}

type boundFunction = func(context.Context) (string, error)

// NewTool makes a tool of a function. Arguments is a struct, whose schema SchemaFor derives; if it has none, the request
// that is given the tool is refused. A Result that is not a string goes to the model as JSON.
func NewTool[Arguments, Result any](
	name, description string, function func(context.Context, Arguments) (Result, error),
) Tool {
	tool := Tool{Name: name, Description: description}
	tool.Parameters, tool.err = SchemaFor[Arguments]()
	if function == nil {
		return tool
	}
	tool.bind = func(text []byte) (boundFunction, error) {
		arguments, err := decode[Arguments](text)
		return func(ctx context.Context) (string, error) {
			result, err := function(ctx, arguments)
			if err != nil {
				return "", err
			}
			return resultText(name, result)
		}, err
	}
	return tool
}

func resultText(tool string, result any) (string, error) {
	if value := reflect.ValueOf(result); value.Kind() == reflect.String {
		return value.String(), nil
	}
	text, err := marshal(result)
	if err != nil {
		return "", &Error{ErrInvalidArgument, fmt.Sprintf("the result of %s cannot be written as JSON: %v", tool, err)}
	}
	return string(text), nil
}

// MarshalJSON writes the tool in the OpenAI shape.
func (tool Tool) MarshalJSON() ([]byte, error) {
	if tool.err != nil {
		return nil, fmt.Errorf("the tool %s: %w", tool.Name, tool.err)
	}
	type function struct {
		Name        string          `json:"name"`
		Description string          `json:"description,omitempty"`
		Parameters  json.RawMessage `json:"parameters,omitempty"`
	}
	// Templates show a tool to the model with its keys in this order.
	return marshal(struct {
		Type     string   `json:"type"`
		Function function `json:"function"`
	}{"function", function{tool.Name, tool.Description, tool.Parameters}})
}
