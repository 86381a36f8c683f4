package libengine

import (
	"encoding/json"
	"fmt"
	"strings"
)

// ChatMessage is a message for WithChat and SetMessages. As JSON it has the OpenAI shape.
type ChatMessage struct {
	Role    Role
	Content string
	// What the assistant thought before its content.
	Reasoning string
	// The assistant's calls.
	ToolCalls []ToolCall
	// With RoleTool: the ID of the call that this is the result of, and its tool's name.
	ToolCallID string
	Name       string
}

// ToolCall is a reply's call of a tool. As JSON it has the OpenAI shape.
type ToolCall struct {
	ID   string
	Name string
	// A JSON object.
	Arguments json.RawMessage
}

// WithChat is WithMessages for typed messages.
func WithChat(messages ...ChatMessage) RequestOption {
	return WithMessages(append([]ChatMessage{}, messages...))
}

// History gives a copy of all messages.
func (s *Session) History() ([]ChatMessage, error) {
	info, err := s.Info()
	if err != nil {
		return nil, err
	}
	var messages []ChatMessage
	err = json.Unmarshal(info.Messages, &messages)
	return messages, err
}

// ChatMessage gives the reply as the assistant's message, to go on with in a chat that has no session.
func (completion Completion) ChatMessage() ChatMessage {
	return ChatMessage{
		Role: RoleAssistant, Content: completion.Text, Reasoning: completion.Reasoning, ToolCalls: completion.Calls(),
	}
}

// Calls gives ToolCalls as typed values.
func (completion Completion) Calls() []ToolCall { return readCalls(completion.ToolCalls) }

// Calls gives ToolCalls as typed values.
func (message Message) Calls() []ToolCall { return readCalls(message.ToolCalls) }

func readCalls(list json.RawMessage) (calls []ToolCall) {
	if json.Unmarshal(list, &calls) != nil || len(calls) == 0 {
		return nil
	}
	return calls
}

type openAIMessage struct {
	Role       string      `json:"role"`
	Content    textOrParts `json:"content"`
	Reasoning  string      `json:"reasoning_content,omitempty"`
	ToolCalls  []ToolCall  `json:"tool_calls,omitempty"`
	ToolCallID string      `json:"tool_call_id,omitempty"`
	Name       string      `json:"name,omitempty"`
}

// MarshalJSON writes the OpenAI shape.
func (m ChatMessage) MarshalJSON() ([]byte, error) {
	return marshal(openAIMessage{m.Role.String(), textOrParts(m.Content), m.Reasoning, m.ToolCalls, m.ToolCallID, m.Name})
}

var rolesByName = map[string]Role{
	"system": RoleSystem, "developer": RoleSystem, "user": RoleUser, "assistant": RoleAssistant, "tool": RoleTool,
}

// UnmarshalJSON reads the OpenAI shape. A developer's message becomes a system message.
func (m *ChatMessage) UnmarshalJSON(text []byte) error {
	var read openAIMessage
	if err := json.Unmarshal(text, &read); err != nil {
		return err
	}
	role, isKnown := rolesByName[read.Role]
	if !isKnown {
		return fmt.Errorf("a message cannot have the role %q", read.Role)
	}
	*m = ChatMessage{role, string(read.Content), read.Reasoning, read.ToolCalls, read.ToolCallID, read.Name}
	return nil
}

// textOrParts is read from a string, or from a list of parts that have text.
type textOrParts string

func (content *textOrParts) UnmarshalJSON(text []byte) error {
	var parts []struct{ Text string }
	if json.Unmarshal(text, &parts) != nil {
		return json.Unmarshal(text, (*string)(content))
	}
	var texts []string
	for _, part := range parts {
		texts = append(texts, part.Text)
	}
	*content = textOrParts(strings.Join(texts, ""))
	return nil
}

type openAICall struct {
	ID       string `json:"id,omitempty"`
	Type     string `json:"type"`
	Function struct {
		Name string `json:"name"`
		// A string that holds JSON or, from some clients, the object itself.
		Arguments json.RawMessage `json:"arguments"`
	} `json:"function"`
}

// MarshalJSON writes the OpenAI shape.
func (call ToolCall) MarshalJSON() (text []byte, err error) {
	written := openAICall{ID: call.ID, Type: "function"}
	written.Function.Name = call.Name
	if written.Function.Arguments, err = marshal(string(call.Arguments)); err != nil {
		return nil, err
	}
	return marshal(written)
}

// UnmarshalJSON reads the OpenAI shape.
func (call *ToolCall) UnmarshalJSON(text []byte) error {
	var read openAICall
	if err := json.Unmarshal(text, &read); err != nil {
		return err
	}
	*call = ToolCall{read.ID, read.Function.Name, read.Function.Arguments}
	var quoted string
	if json.Unmarshal(call.Arguments, &quoted) == nil {
		call.Arguments = json.RawMessage(quoted)
	}
	return nil
}
