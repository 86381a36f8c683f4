using System.Diagnostics;
using LibEngine;
using static Harness;

/// <summary>Durations, logs and callbacks, as .NET and Mono have them.</summary>
static class HostTests
{
    sealed class Reporter(Action<float> report) : IProgress<float>
    {
        public void Report(float value) => report(value);
    }

    public static async Task Run()
    {
        await Test("durations are TimeSpans", async () =>
        {
            Check(new Options { TimeSlice = TimeSpan.FromSeconds(2) } is { TimeSliceUs: 2_000_000, Ageing: null });
            Check(new Request { DeadlineUs = ulong.MaxValue }.Deadline == TimeSpan.MaxValue);
            await Refuses<ArgumentOutOfRangeException>("Deadline", () =>
                _ = new Request { Deadline = TimeSpan.FromSeconds(-1) });
            using var engine = await Engine.CreateAsync(new Options { Model = Tiny.Path, BackgroundDutyPercent = 0 });
            var reply = engine.Submit(new Request { Prompt = "a", IgnoreEos = true, Deadline = TimeSpan.FromTicks(10) });
            while (engine.Step(TimeSpan.FromMilliseconds(1)) > 0) { }
            var done = await reply.Completion;
            Check(done.Finish == Finish.Deadline && done.TotalUs > 0 && done.Total.Ticks == (long)done.TotalUs * 10);
        });

        await Test("logs reach the trace source, and a log that throws does no harm", async () =>
        {
            var written = new StringWriter();
            Engine.Log.Listeners.Add(new TextWriterTraceListener(written));
            (await Tiny.Load()).Dispose();
            Check(!written.ToString().Contains("running "));
            Engine.Log.Switch.Level = SourceLevels.Information;
            (await Tiny.Load()).Dispose();
            Check(written.ToString().Contains("LibEngine Information: 0 : running "), written.ToString());
            Engine.Log.Listeners.Clear();
            using var engine =
                await Engine.CreateAsync(new Options { Model = Tiny.Path, OnLog = (_, _) => throw new IOException() });
        });

        // Mono stops each thread that has run managed code with a signal, and waits for ever if the thread blocks it.
        await Test("the collector can stop a thread of the library that has called back", async () =>
        {
            using var file = File.OpenRead(Tiny.Path);
            using var engine = await Engine.CreateAsync(new Options { ModelStream = file });
            engine.EvictLayers(0, 2, Tier.File);
            await engine.GenerateAsync(new Request { Prompt = "a", MaxTokens = 8, IgnoreEos = true });
            Check(engine.Stats().LayersInFile == 2);
            GC.Collect();
        });

        await Test("logs and progress come in the caller's context", () => MainThread.Run(async () =>
        {
            var threads = new HashSet<int> { Environment.CurrentManagedThreadId };
            var (logged, loaded) = (false, 0f);
            void OnLog(LogLevel level, string message)
            {
                threads.Add(Environment.CurrentManagedThreadId);
                logged |= level == LogLevel.Info && message.StartsWith("running ");
            }
            void OnProgress(float share)
            {
                threads.Add(Environment.CurrentManagedThreadId);
                loaded = share;
            }
            using var engine =
                await Engine.CreateAsync(new Options { Model = Tiny.Path, OnLog = OnLog }, new Reporter(OnProgress));
            await Task.Yield();
            Check(logged && loaded == 1 && threads.Count == 1);
        }));
    }
}
