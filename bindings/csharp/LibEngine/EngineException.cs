#nullable enable
using System;

namespace LibEngine
{
    /// <summary>A refused call or a failed request.</summary>
    public sealed class EngineException : Exception
    {
        public ErrorCode Code { get; }

        public EngineException(ErrorCode code, string message, Exception? cause = null) : base(message, cause) =>
            Code = code;

        internal static unsafe void Check(int status, byte* error, Exception? cause = null)
        {
            if (status == 0) return;
            string message = Copy.Text(error);
            Native.engine_free(error);
            throw new EngineException((ErrorCode)status, message, cause);
        }
    }
}
