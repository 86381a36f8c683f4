#nullable enable
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.Threading;
using System.Threading.Tasks;
using static LibEngine.Native;

namespace LibEngine
{
    /// <summary>
    /// A loaded model, safe from any thread. It steps on a thread of its own, unless BackgroundDutyPercent is 0.
    /// </summary>
    public sealed partial class Engine : Requester, IDisposable
    {
        const int LoadPollMilliseconds = 5;

        readonly EngineHandle owner;
        readonly Dispatcher dispatcher;

        Engine(EngineHandle owner) => (this.owner, dispatcher) = (owner, new Dispatcher(owner.Value));

        public static unsafe string Version => Copy.Text(engine_version());

#if !UNITY_5_3_OR_NEWER
        /// <summary>
        /// Takes the log messages of engines without OnLog. Its switch lets only warnings pass at first.
        /// </summary>
        public static TraceSource Log { get; } = new TraceSource("LibEngine", SourceLevels.Warning);
#endif

        public bool IsClosed => owner.IsClosed;

        internal ulong Handle => owner.Value;

        /// <summary>
        /// Loads a model. The task does not need the caller's context to end, so a host may block on it.
        /// </summary>
        public static async Task<Engine> CreateAsync(
            Options options, IProgress<float>? progress = null, CancellationToken cancellationToken = default)
        {
            var report = progress == null ? null : CallerContext.Bind<float>(progress.Report);
            var owner = EngineHandle.StartLoading(options);
            try
            {
                while (true)
                {
                    await Task.Delay(LoadPollMilliseconds, cancellationToken).ConfigureAwait(false);
                    bool isReady = owner.IsReady(out float loaded);
                    report?.Invoke(loaded);
                    if (isReady) return new Engine(owner);
                }
            }
            catch
            {
                owner.Dispose();
                throw;
            }
        }

        /// <summary>What an engine would need, without reading the weights.</summary>
        public static unsafe Plan PlanFor(Options options)
        {
            using var pins = new Pins();
            var (settings, raw) = (pins.Options(options), new EnginePlan { size = (ulong)sizeof(EnginePlan) });
            pins.AddLogger(options, ref settings);
            EngineException.Check(engine_plan(&settings, &raw, out var error), error, pins.Reader?.Failure);
            return new Plan(raw);
        }

        /// <summary>The machine's GPUs. Give one's Device and Index as the options Device and DeviceIndex.</summary>
        public static unsafe IReadOnlyList<Gpu> Gpus()
        {
            var listed = new List<Gpu>();
            while (true)
            {
                EngineException.Check(engine_gpu((ulong)listed.Count, out var raw, out var error), error);
                if (raw == null) return listed;
                try { listed.Add(new Gpu(*raw)); }
                finally { engine_free(raw); }
            }
        }

        /// <summary>Frees the model and ends its threads. Unfinished requests fail.</summary>
        public void Dispose()
        {
            owner.Dispose();
            dispatcher.Join();
        }

        /// <summary>Works for this long, or for one whole pass, and gives the number of unfinished requests.</summary>
        public unsafe ulong Step(ulong budgetUs = ulong.MaxValue)
        {
            Check(engine_step(Handle, budgetUs, out ulong unfinished, out var error), error);
            return unfinished;
        }

        /// <summary>Works for this long, and gives the number of unfinished requests.</summary>
        public ulong Step(TimeSpan budget) => Step(Microseconds.From(budget, nameof(budget)));

        /// <summary>Starts every request submitted so far, without waiting for a fuller batch.</summary>
        public unsafe void Flush() => Check(engine_flush(Handle, out var error), error);

        /// <summary>Stops computing, and stops the clock that deadlines go by. Every other call still works.</summary>
        public unsafe void Pause() => Check(engine_pause(Handle, out var error), error);

        public unsafe void Resume() => Check(engine_resume(Handle, out var error), error);

        /// <summary>Changes the CPU threads while requests run, which changes no reply.</summary>
        public unsafe void SetThreads(ulong threads) => Check(engine_set_threads(Handle, threads, out var error), error);

        /// <summary>
        /// Changes the share of the time that the engine works on its own thread. With 0 you call Step.
        /// </summary>
        public unsafe void SetBackgroundDuty(uint percent) =>
            Check(engine_set_background_duty(Handle, percent, out var error), error);

        public unsafe Stats Stats()
        {
            var raw = new EngineStats { size = (ulong)sizeof(EngineStats) };
            Check(engine_stats(Handle, &raw, out var error), error);
            return new Stats(raw);
        }

        public unsafe Info Info()
        {
            Check(engine_info(Handle, out var raw, out var error), error);
            try { return new Info(*raw); }
            finally { engine_free(raw); }
        }

        public unsafe uint[] Tokenize(string text, bool addStart = false, bool parseSpecial = false)
        {
            using var pins = new Pins();
            int status = engine_tokenize(Handle, pins.Text(text, out ulong length), length, addStart ? 1u : 0u,
                parseSpecial ? 1u : 0u, out var tokens, out ulong count, out var error);
            Check(status, error);
            return Copy.TakeItems(tokens, count);
        }

        public unsafe string Detokenize(uint[] tokens, bool showSpecial = false)
        {
            using var pins = new Pins();
            int status = engine_detokenize(Handle, pins.Items(tokens, out ulong count), count, showSpecial ? 1u : 0u,
                out var text, out ulong length, out var error);
            Check(status, error);
            return Copy.TakeText(text, length);
        }

        /// <summary>Opens a conversation, which keeps its history and its KV between turns.</summary>
        public unsafe Session CreateSession()
        {
            Check(engine_session_create(Handle, out ulong id, out var error), error);
            return new Session(this, id);
        }

        /// <summary>The same, with settings for Session.Configure.</summary>
        public Session CreateSession(Request settings)
        {
            var session = CreateSession();
            try { session.Configure(settings); }
            catch
            {
                session.Dispose();
                throw;
            }
            return session;
        }

        public unsafe Session RestoreSession(byte[] saved)
        {
            using var pins = new Pins();
            var data = pins.Items(saved, out ulong n);
            Check(engine_session_restore(Handle, data, n, out ulong id, out var error), error);
            return new Session(this, id);
        }

        public unsafe Session RestoreSession(string path)
        {
            using var pins = new Pins();
            var data = pins.Text(path, out ulong n);
            Check(engine_session_restore_file(Handle, data, n, out ulong id, out var error), error);
            return new Session(this, id);
        }

        /// <summary>Loads a LoRA adapter from a PEFT folder or a GGUF file, and gives the id for a request.</summary>
        public unsafe ulong LoadAdapter(string path)
        {
            using var pins = new Pins();
            var data = pins.Text(path, out ulong n);
            Check(engine_adapter_load(Handle, data, n, out ulong id, out var error), error);
            return id;
        }

        public unsafe ulong LoadAdapter(byte[] gguf)
        {
            using var pins = new Pins();
            var data = pins.Items(gguf, out ulong n);
            Check(engine_adapter_load_bytes(Handle, data, n, out ulong id, out var error), error);
            return id;
        }

        public unsafe void UnloadAdapter(ulong id) => Check(engine_adapter_unload(Handle, id, out var error), error);

        /// <summary>How many of a request's prompt tokens would come from the cache now, and how many it has.</summary>
        public unsafe (ulong Cached, ulong Total) CachedTokens(Request request)
        {
            using var pins = new Pins();
            var raw = pins.Request(request);
            Check(engine_cached_tokens(Handle, &raw, out ulong cached, out ulong total, out var error), error);
            return (cached, total);
        }

        public unsafe void Unpin(ulong requestId) => Check(engine_unpin(Handle, requestId, out var error), error);

        public unsafe void ClearCache() => Check(engine_clear_cache(Handle, out var error), error);

        /// <summary>Changes the memory budgets while requests run.</summary>
        public unsafe void SetBudget(ulong vramBytes = ulong.MaxValue, ulong ramBytes = ulong.MaxValue) =>
            Check(engine_set_budget(Handle, vramBytes, ramBytes, out var error), error);

        public unsafe void SetLayerPriority(ulong firstLayer, ulong layerCount, int priority) =>
            Check(engine_set_layer_priority(Handle, firstLayer, layerCount, priority, out var error), error);

        public unsafe void EvictLayers(ulong firstLayer, ulong layerCount, Tier tier) =>
            Check(engine_evict_layers(Handle, firstLayer, layerCount, (uint)tier, out var error), error);

        public unsafe void StartTrace() => Check(engine_trace_start(Handle, out var error), error);

        /// <summary>Gives the record as JSON that Perfetto opens.</summary>
        public unsafe string StopTrace()
        {
            Check(engine_trace_stop(Handle, out var json, out ulong length, out var error), error);
            return Copy.TakeText(json, length);
        }

        /// <summary>Follows each call, and so keeps the finalizer from destroying the engine under it.</summary>
        internal unsafe void Check(int status, byte* error)
        {
            GC.KeepAlive(owner);
            EngineException.Check(status, error);
        }

        private protected override Reply Queue(Request request, bool stream, CancellationToken cancellation) =>
            Queue(request, stream, session: 0, cancellation);

        private protected override Session SessionFor(Request request, out bool isTemporary)
        {
            isTemporary = request.Session is null or 0;
            return isTemporary ? CreateSession() : new Session(this, request.Session!.Value);
        }

        internal unsafe Reply Queue(Request request, bool stream, ulong session, CancellationToken cancellation)
        {
            cancellation.ThrowIfCancellationRequested();
            using var pins = new Pins();
            var raw = pins.Request(request);
            if (stream) raw.stream = 1;
            if (session != 0) raw.session = session;
            lock (dispatcher.Replies)
            {
                Check(engine_submit(Handle, &raw, out ulong id, out var error), error);
                return Follow(id, cancellation);
            }
        }

        /// <summary>The dispatcher's replies have been locked since before the submission.</summary>
        Reply Follow(ulong id, CancellationToken cancellation) =>
            dispatcher.Replies[id] = new Reply(this, id, cancellation);
    }
}
