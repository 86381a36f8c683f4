#nullable enable
using System;
using System.IO;
using System.Runtime.InteropServices;

namespace LibEngine
{
    /// <summary>Gives the library a model from a stream. No exception gets past it into native code.</summary>
    internal sealed unsafe class ModelReader
    {
        [UnmanagedFunctionPointer(CallingConvention.Cdecl)]
        delegate long ReadCallback(IntPtr userData, ulong offset, byte* buffer, ulong count);

        // The field keeps the delegate, and so its address, alive.
        static readonly ReadCallback callback = Read;

        readonly Stream stream;

        public ModelReader(Stream stream) => this.stream = stream;

        /// <summary>It takes the address of a GCHandle of a reader.</summary>
        public static IntPtr Callback { get; } = Marshal.GetFunctionPointerForDelegate(callback);

        /// <summary>The stream's last exception.</summary>
        public Exception? Failure { get; private set; }

        [MonoPInvokeCallback(typeof(ReadCallback))]
        static long Read(IntPtr userData, ulong offset, byte* buffer, ulong count)
        {
            var reader = (ModelReader)GCHandle.FromIntPtr(userData).Target;
            try
            {
                if (reader.stream.Position != (long)offset) reader.stream.Position = (long)offset;
                return reader.stream.Read(new Span<byte>(buffer, (int)Math.Min(count, int.MaxValue)));
            }
            catch (Exception failure)
            {
                reader.Failure = failure;
                return -1;
            }
        }
    }
}
