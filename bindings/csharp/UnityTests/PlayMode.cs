// Plays the sample as Unity would, and ends play mode at different moments. Its arguments are a model and a tiny one.
using System;
using System.Collections.Concurrent;
using System.IO;
using System.Linq;
using System.Reflection;
using System.Threading;
using System.Threading.Tasks;
using LibEngine;
using UnityEditor;
using UnityEngine;

/// <summary>What is posted runs in the next frame, so once play mode has ended it never runs.</summary>
sealed class PlayMode : SynchronizationContext
{
    const BindingFlags Private = BindingFlags.NonPublic | BindingFlags.Instance;

    readonly ConcurrentQueue<Action> posted = new ConcurrentQueue<Action>();
    readonly Villager villager;

    PlayMode(string model)
    {
        SetSynchronizationContext(this);
        Application.streamingAssetsPath = Path.GetDirectoryName(model);
        villager = new Villager { model = Path.GetFileName(model) };
        Tell("Start");
    }

    Task<Engine> Loading => (Task<Engine>)typeof(Villager).GetField("loading", Private).GetValue(villager);

    public override void Post(SendOrPostCallback work, object state) => posted.Enqueue(() => work(state));

    static void Main(string[] arguments)
    {
        var (model, tiny) = (arguments[0], arguments[1]);

        var play = new PlayMode(model);
        play.Tell("OnDestroy");
        Check(play.Loading.IsCanceled && Eventually(NoEngineRuns), "ending play mode cancels the load");

        play = new PlayMode(tiny);
        play.Loading.Wait();
        play.Tell("OnDestroy");
        Check(play.Loading.Result.IsClosed && Eventually(NoEngineRuns), "an engine that Start never got is disposed");

        play = new PlayMode(model);
        Check(play.RunsUntil(() => Debug.Console.Any(line => !line.Contains("LibEngine: "))), "the villager speaks");
        Check(Debug.Console.Any(line => line.StartsWith("LibEngine: running ")), "logs reach the console");
        var reaction = new Guard().React(play.Loading.Result, CancellationToken.None);
        Check(play.RunsUntil(() => reaction.IsCompleted) && reaction.IsCompletedSuccessfully, "docs/unity.md's guard decides");
        play.Tell("OnDestroy");
        Check(play.Loading.Result.IsClosed && Eventually(NoEngineRuns), "its engine is disposed");

        InitializeEditor();
        var forgotten = Engine.CreateAsync(new Options { Model = tiny }).Result;
        Check(!NoEngineRuns(), "an open engine has threads");
        AssemblyReloadEvents.BeginReload();
        Check(Eventually(NoEngineRuns), "a reload of the scripts ends them");
        GC.KeepAlive(forgotten);
    }

    static void InitializeEditor()
    {
        var methods = typeof(Engine).Assembly.GetTypes()
            .SelectMany(type => type.GetMethods(BindingFlags.NonPublic | BindingFlags.Static));
        foreach (var method in methods.Where(each => each.IsDefined(typeof(InitializeOnLoadMethodAttribute))))
            method.Invoke(null, null);
    }

    static bool NoEngineRuns() => Directory.GetDirectories("/proc/self/task").All(task =>
    {
        try { return !File.ReadAllText($"{task}/comm").StartsWith("engine-"); }
        catch (IOException) { return true; }
    });

    static bool Eventually(Func<bool> condition) => SpinWait.SpinUntil(condition, TimeSpan.FromMinutes(10));

    static void Check(bool holds, string claim) =>
        Console.WriteLine(holds ? $"ok: {claim}" : throw new InvalidOperationException($"not true: {claim}"));

    bool RunsUntil(Func<bool> condition) => Eventually(() =>
    {
        Tell("Update");
        while (posted.TryDequeue(out var work)) work();
        return condition();
    });

    void Tell(string message) => typeof(Villager).GetMethod(message, Private).Invoke(villager, null);
}
