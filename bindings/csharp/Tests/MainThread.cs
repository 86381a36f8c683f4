using System.Collections.Concurrent;

/// <summary>A synchronization context of one thread, as a game has.</summary>
sealed class MainThread : SynchronizationContext
{
    readonly BlockingCollection<Action> posted = [];

    public override void Post(SendOrPostCallback work, object? state) => posted.Add(() => work(state));

    public static Task Run(Func<Task> test) => Task.Factory.StartNew(() =>
    {
        var context = new MainThread();
        SetSynchronizationContext(context);
        var run = test();
        while (!run.IsCompleted)
            if (context.posted.TryTake(out var work, 10)) work();
        return run;
    }, TaskCreationOptions.LongRunning).Unwrap();
}
