// Without it the compiler drops the calls of TraceEvent.
#define TRACE
#nullable enable
using System;
using System.Diagnostics;
using System.Runtime.InteropServices;

namespace LibEngine
{
    /// <summary>Takes an engine's log messages. No exception gets past it into native code.</summary>
    internal sealed unsafe class Logger
    {
        [UnmanagedFunctionPointer(CallingConvention.Cdecl)]
        delegate void LogCallback(IntPtr userData, uint level, byte* message, ulong length);

        // The field keeps the delegate, and so its address, alive.
        static readonly LogCallback callback = Log;

        readonly Action<(LogLevel Level, string Message)> write;

        public Logger(Action<LogLevel, string>? onLog)
        {
            write = entry => (onLog ?? WriteToHost)(entry.Level, entry.Message);
            if (onLog != null) write = CallerContext.Bind(write);
        }

        /// <summary>It takes the address of a GCHandle of a logger.</summary>
        public static IntPtr Callback { get; } = Marshal.GetFunctionPointerForDelegate(callback);

#if UNITY_5_3_OR_NEWER
        static void WriteToHost(LogLevel level, string message)
        {
            if (level == LogLevel.Warning) UnityEngine.Debug.LogWarning($"LibEngine: {message}");
            else UnityEngine.Debug.Log($"LibEngine: {message}");
        }
#else
        static void WriteToHost(LogLevel level, string message) => Engine.Log.TraceEvent(
            level == LogLevel.Warning ? TraceEventType.Warning : TraceEventType.Information, 0, message);
#endif

        [MonoPInvokeCallback(typeof(LogCallback))]
        static void Log(IntPtr userData, uint level, byte* message, ulong length)
        {
            try
            {
                ((Logger)GCHandle.FromIntPtr(userData).Target).write(((LogLevel)level, Copy.Text(message, length)));
            }
            catch (Exception)
            {
                // A log that fails has nowhere to say so, and must not end the process.
            }
        }
    }
}
