#nullable enable
using System;
using System.Threading;
using static LibEngine.Native;

namespace LibEngine
{
    /// <summary>A conversation. Each request is its next turn, so send only what is new.</summary>
    public sealed unsafe class Session : Requester, IDisposable
    {
        readonly Engine engine;

        internal Session(Engine engine, ulong id) => (this.engine, Id) = (engine, id);

        public ulong Id { get; }

        public SessionInfo Info()
        {
            engine.Check(engine_session_info(engine.Handle, Id, out var raw, out var error), error);
            try { return new SessionInfo(*raw); }
            finally { engine_free(raw); }
        }

        public Session Fork()
        {
            engine.Check(engine_session_fork(engine.Handle, Id, out ulong id, out var error), error);
            return new Session(engine, id);
        }

        /// <summary>Keeps only the first so many turns.</summary>
        public void Rewind(ulong turns) =>
            engine.Check(engine_session_rewind(engine.Handle, Id, turns, out var error), error);

        public byte[] Save(bool withKv = false)
        {
            uint flag = withKv ? 1u : 0u;
            engine.Check(engine_session_save(engine.Handle, Id, flag, out var bytes, out ulong n, out var error), error);
            return Copy.TakeItems(bytes, n);
        }

        public void SaveFile(string path, bool withKv = false)
        {
            using var pins = new Pins();
            var text = pins.Text(path, out ulong n);
            engine.Check(engine_session_save_file(engine.Handle, Id, withKv ? 1u : 0u, text, n, out var error), error);
        }

        /// <summary>Forgets the session; a request that it has goes on.</summary>
        public void Dispose()
        {
            // It fails only if the session or its engine is gone already.
            if (engine_session_close(engine.Handle, Id, out var error) != 0) engine_free(error);
        }

        private protected override Reply Queue(Request request, bool stream, CancellationToken cancellation) =>
            engine.Queue(request, stream, Id, cancellation);
    }
}
