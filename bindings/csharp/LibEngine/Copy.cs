#nullable enable
using System;
using System.Collections.Generic;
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

        public static T[][] Rows<T>(T* items, ulong count, ulong width) where T : unmanaged
        {
            var rows = new T[width == 0 ? 0 : count][];
            for (uint i = 0; i < rows.Length; i++) rows[i] = Items(items + i * width, width);
            return rows;
        }

        public static string[] Texts(byte** texts, ulong count) =>
            Array.ConvertAll(Items((IntPtr*)texts, count), text => Text((byte*)text));

        public static Completion[] Others(EngineCompletion* next)
        {
            var others = new List<Completion>();
            for (; next != null; next = next->next)
            {
                var alone = *next;
                alone.next = null;
                others.Add(new Completion(alone));
            }
            return others.ToArray();
        }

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
