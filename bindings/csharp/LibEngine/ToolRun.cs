#nullable enable
using System.Collections.Generic;

namespace LibEngine
{
    /// <summary>How RunToolsAsync ended.</summary>
    public sealed class ToolRun
    {
        internal ToolRun(Completion completion, IReadOnlyList<ToolResult> calls) =>
            (Completion, Calls) = (completion, calls);

        /// <summary>The last reply, which made no call.</summary>
        public Completion Completion { get; }

        /// <summary>The calls of the replies before it, in order.</summary>
        public IReadOnlyList<ToolResult> Calls { get; }
    }

    /// <summary>A call and what came of it.</summary>
    public sealed class ToolResult
    {
        internal ToolResult(ToolCall call, bool hasRun, object? value, string text) =>
            (Call, HasRun, Value, Text) = (call, hasRun, value, text);

        public ToolCall Call { get; }

        /// <summary>False if the arguments were refused. Text then says why.</summary>
        public bool HasRun { get; }

        /// <summary>What the function returned.</summary>
        public object? Value { get; }

        /// <summary>What the model was told: a string as it is, and any other value as JSON.</summary>
        public string Text { get; }
    }
}
