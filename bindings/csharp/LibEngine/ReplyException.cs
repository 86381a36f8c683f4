#nullable enable
using System;
using System.Collections.Generic;

namespace LibEngine
{
    public enum ReplyFault
    {
        /// <summary>It ended before its end token. The completion's Finish says how.</summary>
        Cut,
        /// <summary>It does not fit its schema.</summary>
        SchemaMismatch,
        /// <summary>No value of the type can be made from it.</summary>
        Invalid,
        /// <summary>After maxRounds replies with calls, the next has calls too. Those were not run.</summary>
        TooManyRounds,
    }

    /// <summary>The request ran, but ParseAsync or RunToolsAsync cannot use its reply.</summary>
    public sealed class ReplyException : Exception
    {
        internal ReplyException(ReplyFault fault, string message, Completion completion,
            IReadOnlyList<ToolResult>? calls = null, Exception? cause = null) : base(message, cause) =>
            (Fault, Completion, Calls) = (fault, completion, calls ?? Array.Empty<ToolResult>());

        public ReplyFault Fault { get; }

        public Completion Completion { get; }

        /// <summary>The calls that RunToolsAsync has made.</summary>
        public IReadOnlyList<ToolResult> Calls { get; }

        internal static void ThrowIfCut(Completion completion, IReadOnlyList<ToolResult>? calls = null)
        {
            if (completion.Finish is Finish.EndToken or Finish.SchemaMismatch) return;
            throw new ReplyException(ReplyFault.Cut, $"the reply was cut by {completion.Finish}", completion, calls);
        }
    }
}
