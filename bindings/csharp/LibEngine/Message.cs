#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;

namespace LibEngine
{
    // Messages that the host makes, and lists of them as JSON. The rest is generated from the header.
    public sealed partial class Message
    {
        // A message from a history goes back as it came, with any fields that only its template knows.
        readonly Dictionary<string, object?>? original;

        /// <param name="role">Who speaks.</param>
        /// <param name="text">What is said, or a call's result.</param>
        /// <param name="toolCalls">The calls of an assistant's message.</param>
        /// <param name="toolCallId">The call that a tool's message answers.</param>
        /// <param name="reasoning">What the assistant thought before its text.</param>
        public Message(Role role, string text, IEnumerable<ToolCall>? toolCalls = null, string? toolCallId = null,
            string reasoning = "")
        {
            (Role, Text, ToolCallId, Reasoning) = (role, text, toolCallId, reasoning);
            ToolCallsJson = JsonWriter.Write((toolCalls ?? Array.Empty<ToolCall>()).Select(call => call.ToJson()));
        }

        Message(Dictionary<string, object?> json) : this(
            RoleOf(json.GetValueOrDefault("role")),
            TextOf(json.GetValueOrDefault("content")),
            ToolCall.ListFrom(json.GetValueOrDefault("tool_calls")),
            json.GetValueOrDefault("tool_call_id") as string,
            TextOf(json.GetValueOrDefault("reasoning_content"))) => original = json;

        public IReadOnlyList<ToolCall> ToolCalls => ToolCall.ListFrom(ToolCallsJson);

        /// <summary>
        /// The call that a tool's message answers. SessionInfo.Messages has it; Session.Message does not.
        /// </summary>
        public string? ToolCallId { get; }

        internal static Message[] ListFrom(string json) => ((List<object?>)JsonReader.Read(json)!)
            .Select(message => new Message((Dictionary<string, object?>)message!)).ToArray();

        internal static string ToJson(IEnumerable<Message> messages) =>
            JsonWriter.Write(messages.Select(message => message?.ToJson()));

        static Role RoleOf(object? name) => name switch
        {
            "system" or "developer" => Role.System,
            "assistant" => Role.Assistant,
            "tool" => Role.Tool,
            _ => Role.User,
        };

        static string TextOf(object? content) => content switch
        {
            List<object?> parts => string.Concat(parts.Select(TextOf)),
            Dictionary<string, object?> part => TextOf(part.GetValueOrDefault("text")),
            _ => content as string ?? "",
        };

        Dictionary<string, object?> ToJson()
        {
            if (original != null) return original;
            var json = new Dictionary<string, object?> { ["role"] = Role.ToString().ToLowerInvariant() };
            json["content"] = Text;
            if (!string.IsNullOrEmpty(Reasoning)) json["reasoning_content"] = Reasoning;
            if (ToolCalls.Count > 0) json["tool_calls"] = new RawJson(ToolCallsJson);
            if (ToolCallId != null) json["tool_call_id"] = ToolCallId;
            return json;
        }
    }

    public sealed partial class SessionInfo
    {
        Message[]? messages;

        /// <summary>Every message, replies included.</summary>
        public IReadOnlyList<Message> Messages => messages ??= Message.ListFrom(MessagesJson);
    }
}
