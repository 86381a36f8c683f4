#nullable enable
using System;
using System.Runtime.InteropServices;

namespace LibEngine
{
    /// <summary>
    /// Threads for several engines to compute on: give it to each as Options.Workers. Once it is disposed, the threads
    /// end with the last engine that uses them.
    /// </summary>
    public sealed class Workers : SafeHandle
    {
        /// <param name="threads">Counts the thread that steps. Unset: one for each of cpus, or else for each core.</param>
        /// <param name="cpus">The logical processors that the workers may run on.</param>
        /// <param name="priority">How the system ranks them against the program's other threads.</param>
        public unsafe Workers(ulong? threads = null, uint[]? cpus = null, WorkerPriority priority = WorkerPriority.Normal)
            : base(IntPtr.Zero, ownsHandle: true)
        {
            using var pins = new Pins();
            var list = pins.Items(cpus ?? Array.Empty<uint>(), out ulong count);
            int status = Native.engine_workers_create(
                threads ?? ulong.MaxValue, list, count, (uint)priority, out ulong workers, out var error);
            EngineException.Check(status, error);
            SetHandle((IntPtr)workers);
        }

        public override bool IsInvalid => handle == IntPtr.Zero;

        internal ulong Value => (ulong)handle;

        protected override unsafe bool ReleaseHandle()
        {
            int status = Native.engine_workers_destroy(Value, out var error);
            if (status != 0) Native.engine_free(error);
            return status == 0;
        }
    }
}
