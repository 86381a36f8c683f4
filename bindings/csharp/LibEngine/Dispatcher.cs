#nullable enable
using System.Collections.Generic;
using System.Linq;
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
                    foreach (var reply in Replies.Values.Distinct())
                        reply.End(null, new EngineException(ErrorCode.Cancelled, "the engine was closed"));
                    Replies.Clear();
                }
            }
        }

        void Deliver()
        {
            // Completions are taken first: all their text is queued by then.
            var outcomes = new List<(Completion Completion, EngineException? Failure)>();
            while (true)
            {
                EngineException.Check(Native.engine_poll_completed(engine, out var raw, out var error), error);
                if (raw == null) break;
                var code = (ErrorCode)raw->status;
                var failure = code == 0 ? null : new EngineException(code, Copy.Text(raw->error));
                outcomes.Add((new Completion(*raw), failure));
                Native.engine_free(raw);
            }
            while (true)
            {
                int status = Native.engine_poll_piece(
                    engine, out ulong id, out var text, out ulong length, out uint isReasoning, out var rawCall,
                    out var error);
                EngineException.Check(status, error);
                if (text == null) break;
                string piece = Copy.TakeText(text, length);
                var call = rawCall == null ? null : new StreamedCall(*rawCall);
                Native.engine_free(rawCall);
                lock (Replies) Replies[id].Add(new Piece(piece, isReasoning != 0, (int)(id - Replies[id].Id), call));
            }
            foreach (var (completion, failure) in outcomes)
            {
                lock (Replies)
                {
                    var reply = Replies[completion.Id];
                    for (ulong id = reply.Id; Replies.GetValueOrDefault(id) == reply; id++) Replies.Remove(id);
                    reply.End(completion, failure);
                }
            }
        }
    }
}
