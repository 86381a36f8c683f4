#nullable enable
using System;
using System.Runtime.InteropServices;

namespace LibEngine
{
    /// <summary>
    /// Owns an engine, and the model's bytes or stream for as long as it may read them. Calls need no reference count:
    /// the library refuses a handle that has been destroyed, and waits for calls under way.
    /// </summary>
    internal sealed class EngineHandle : SafeHandle
    {
        readonly Pins pins = new Pins();
        // These last as long as the engine, even if the model is read once.
        readonly Pins logPins = new Pins();
        bool readsOnce;

        EngineHandle() : base(IntPtr.Zero, ownsHandle: true) { }

        public ulong Value => (ulong)handle;

        public override bool IsInvalid => handle == IntPtr.Zero;

        public static unsafe EngineHandle StartLoading(Options options)
        {
            if (Native.engine_abi_version() < Native.AbiVersion)
                throw new EngineException(ErrorCode.Version, $"libengine {Engine.Version} is older than this assembly");
            var owner = new EngineHandle();
            try
            {
                var raw = owner.pins.Options(options);
                owner.logPins.AddLogger(options, ref raw);
                owner.readsOnce = raw.model_read_once != 0;
                raw.background_duty_percent = options.BackgroundDutyPercent ?? 100;
                EngineException.Check(Native.engine_create_async(&raw, out ulong engine, out var error), error);
                owner.SetHandle((IntPtr)engine);
#if UNITY_EDITOR
                UnityEditorReload.Watch(engine);
#endif
                return owner;
            }
            catch
            {
                owner.pins.Dispose();
                owner.logPins.Dispose();
                throw;
            }
        }

        public unsafe bool IsReady(out float loaded)
        {
            int status = Native.engine_load_progress(Value, out loaded, out uint ready, out var error);
            EngineException.Check(status, error, pins.Reader?.Failure);
            if (ready != 0 && readsOnce) pins.Dispose();
            return ready != 0;
        }

        protected override unsafe bool ReleaseHandle()
        {
            int status = Native.engine_destroy(Value, out var error);
            if (status != 0) Native.engine_free(error);
            pins.Dispose();
            logPins.Dispose();
            return status == 0;
        }
    }
}
