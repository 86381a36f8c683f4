using System;
using System.IO;
using System.Threading;
using System.Threading.Tasks;
using LibEngine;
using UnityEngine;

/// <summary>Add this to a game object, and put a model in StreamingAssets.</summary>
public class Villager : MonoBehaviour
{
    public string model = "model.gguf";

    readonly CancellationTokenSource lifetime = new CancellationTokenSource();
    Task<Engine> loading;
    Engine engine;

    async void Start()
    {
        string path = Path.Combine(Application.streamingAssetsPath, model);
        var options = new Options { Model = path, BackgroundDutyPercent = 0, Threads = 2 };
        try
        {
            loading = Engine.CreateAsync(options, cancellationToken: lifetime.Token);
            engine = await loading;
            var request = new Request { UserMessage = "Greet a traveller.", MaxTokens = 24 };
            Debug.Log((await engine.GenerateAsync(request, lifetime.Token)).Text);
        }
        catch (Exception) when (lifetime.IsCancellationRequested)
        {
            // The object was destroyed, or play mode has ended.
        }
    }

    void Update() => engine?.Step(TimeSpan.FromMilliseconds(4));

    void OnDestroy()
    {
        lifetime.Cancel();
        // Start may never resume, so the engine is taken from the task. A load that is cancelled ends soon.
        try { loading?.Result.Dispose(); }
        catch (AggregateException) { /* A load that was cancelled or has failed leaves nothing behind. */ }
    }
}
