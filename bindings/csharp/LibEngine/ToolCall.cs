#nullable enable
using System.Collections.Generic;
using System.Linq;

namespace LibEngine
{
    /// <summary>A call that a reply has made.</summary>
    public sealed class ToolCall
    {
        public ToolCall(string id, string name, string argumentsJson) =>
            (Id, Name, ArgumentsJson) = (id, name, argumentsJson);

        public string Id { get; }

        public string Name { get; }

        /// <summary>A JSON object.</summary>
        public string ArgumentsJson { get; }

        /// <summary>Reads the arguments into a type with a member for each, or throws a FormatException.</summary>
        public T Arguments<T>() => (T)ShapeBuilder.ForType(typeof(T)).Parse(ArgumentsJson)!;

        internal static ToolCall[] ListFrom(string json) => ListFrom(json.Length == 0 ? null : JsonReader.Read(json));

        internal static ToolCall[] ListFrom(object? json) =>
            (json as List<object?> ?? new()).OfType<Dictionary<string, object?>>().Select(From).ToArray();

        internal Dictionary<string, object?> ToJson() => new()
        {
            ["id"] = Id,
            ["type"] = "function",
            ["function"] = new Dictionary<string, object?> { ["name"] = Name, ["arguments"] = ArgumentsJson },
        };

        // A history that the host has set may have a call without an id or a wrapper, or its arguments as an object.
        static ToolCall From(Dictionary<string, object?> call)
        {
            var function = call.GetValueOrDefault("function") as Dictionary<string, object?> ?? call;
            object arguments = function.GetValueOrDefault("arguments") ?? "{}";
            return new ToolCall(
                call.GetValueOrDefault("id") as string ?? "",
                function.GetValueOrDefault("name") as string ?? "",
                arguments as string ?? JsonWriter.Write(arguments));
        }
    }

    public sealed partial class Completion
    {
        ToolCall[]? toolCalls;

        /// <summary>The reply's whole calls, which are not part of Text.</summary>
        public IReadOnlyList<ToolCall> ToolCalls => toolCalls ??= ToolCall.ListFrom(ToolCallsJson);
    }
}
