#nullable enable
using System;
using System.Runtime.InteropServices;
using System.Text;

namespace LibEngine
{
    /// <summary>Copies the library's results. Those that take one also free it.</summary>
    internal static unsafe class Copy
    {
        public static string Text(byte* text) => Marshal.PtrToStringUTF8((IntPtr)text);

        public static string Text(byte* text, ulong length) => Encoding.UTF8.GetString(text, checked((int)length));

        public static T[] Items<T>(T* items, ulong count) where T : unmanaged =>
            new ReadOnlySpan<T>(items, checked((int)count)).ToArray();

        public static string TakeText(byte* text, ulong length)
        {
            try { return Text(text, length); }
            finally { Native.engine_free(text); }
        }

        public static T[] TakeItems<T>(T* items, ulong count) where T : unmanaged
        {
            try { return Items(items, count); }
            finally { Native.engine_free(items); }
        }
    }
}
