#nullable enable
using System.Collections.Generic;
using System.Threading;

namespace LibEngine
{
    /// <summary>
    /// The thread that hands an engine's events to their replies. It refers to the engine only through unfinished
    /// replies, so an idle engine can be collected.
    /// </summary>
    internal sealed unsafe class Dispatcher
    {
        readonly ulong engine;
        readonly Thread thread;

        /// <summary>Locked from a submission until its reply is listed, as its first event may come sooner.</summary>
        public Dictionary<ulong, Reply> Replies { get; } = new Dictionary<ulong, Reply>();

        public Dispatcher(ulong engine)
        {
            this.engine = engine;
            thread = new Thread(Run) { IsBackground = true, Name = "engine-events" };
            thread.Start();
        }

        public void Join() => thread.Join();

        void Run()
        {
            try
            {
                while (true)
                {
                    EngineException.Check(Native.engine_wait(engine, ulong.MaxValue, out _, out var error), error);
                    Deliver();
                }
            }
            catch (EngineException)
            {
                lock (Replies)
                {
                    foreach (var reply in Replies.Values)
                        reply.End(null, new EngineException(ErrorCode.Cancelled, "the engine was closed"));
                    Replies.Clear();
                }
            }
        }

        void Deliver()
        {
            while (true)
            {
                EngineException.Check(Native.engine_poll_event(engine, out var raw, out var error), error);
                if (raw == null) return;
                try { lock (Replies) Deliver(*raw); }
                finally { Native.engine_free(raw); }
            }
        }

        void Deliver(in EngineEvent raw)
        {
            var reply = Replies[raw.id];
            if (raw.completion == null)
            {
                var call = raw.call == null ? null : new StreamedCall(*raw.call);
                reply.Add(new Piece(Copy.Text(raw.text, raw.text_len), raw.is_reasoning != 0, (int)raw.reply, call));
                return;
            }
            Replies.Remove(raw.id);
            var code = (ErrorCode)raw.completion->status;
            var failure = code == 0 ? null : new EngineException(code, Copy.Text(raw.completion->error));
            reply.End(new Completion(*raw.completion), failure);
        }
    }
}
