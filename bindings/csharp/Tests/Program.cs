// Run by scripts/test-hosts on .NET and on Mono, with SmolLM2-135M and what transformers gives for it.
using LibEngine;
using static Harness;

await ParseTests.Run();
await ToolTests.Run();
await HostTests.Run();

string model = Environment.GetEnvironmentVariable("LIBENGINE_TEST_MODEL")!;
var reference = Reference.Read(Environment.GetEnvironmentVariable("LIBENGINE_TEST_REFERENCE")!);
string answer = reference.Text;
using var engine = await Engine.CreateAsync(new Options { Model = model });

Request Question(Action<Request>? change = null)
{
    var request = new Request { Messages = reference.Chat, Temperature = 0 };
    change?.Invoke(request);
    return request;
}
var endless = new Request { Prompt = "Once upon a time", IgnoreEos = true };

await Test("a completion matches transformers", async () =>
{
    var done = await engine.GenerateAsync(Question(request => request.Logprobs = true));
    Check(done.Text == answer && done.Finish == Finish.EndToken);
    Check(done.Tokens.SequenceEqual(reference.Tokens));
    Check(done.PromptTokens.SequenceEqual(reference.PromptTokens));
    Check(reference.Logprobs.Select((theirs, i) => Math.Abs(done.Logprobs[i] - theirs)).Max() < 0.1);
});

await Test("tasks each stream their own reply", async () =>
{
    var words = reference.Tokens.Select(token => engine.Detokenize([token])).ToArray();
    await Task.WhenAll(Enumerable.Range(1, 7).Select(count => Task.Run(async () =>
    {
        var pieces = await Collect(engine.Stream(Question(request => request.MaxTokens = (ulong)count)));
        Check(pieces.SequenceEqual(words.Take(count)));
    })));
    Check((await Collect(engine.Submit(Question()))).Single() == answer);
});

await Test("a token cancels", async () =>
{
    using var source = new CancellationTokenSource();
    await Throws<OperationCanceledException>(async () =>
    {
        await foreach (string _ in engine.Stream(endless, source.Token)) source.Cancel();
    });
    await Throws<OperationCanceledException>(() => Engine.CreateAsync(new Options { Model = model }, null, source.Token));
    var reply = engine.Submit(endless);
    reply.Cancel();
    Check((await reply.Completion).Finish == Finish.Cancelled);
});

await Test("leaving a loop cancels and frees the session", async () =>
{
    using var session = engine.CreateSession();
    await foreach (string _ in session.Stream(Question(request => request.IgnoreEos = true))) break;
    Check((await session.GenerateAsync(Question())).Text == answer);
});

await Test("dialogue is interrupted, edited and saved together", async () =>
{
    using var mara = engine.CreateSession(new Request { SystemMessage = "Be rude.", Temperature = 0, MaxTokens = 3 });
    var reply = mara.Stream(new Request { UserMessage = "Who goes there?", MaxTokens = 500, IgnoreEos = true });
    mara.Interrupt("A fr🐉");
    Check((await reply.Completion).Finish == Finish.Cancelled && mara.Message(-1).Text == "A fr🐉");
    mara.SetSystemMessage("Be kind.");
    mara.SetStateMessage("It is dusk.");
    mara.AddMessage(Role.User, "Boo.");
    mara.EditMessage(-1, "Bah.");
    mara.RemoveMessages(1, 2);
    string history = """[{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Bah."}]""";
    var whole = await engine.GenerateAsync(
        new Request { MessagesJson = history, StateMessage = "It is dusk.", Temperature = 0, MaxTokens = 3 });
    Check((await mara.GenerateAsync(new Request())).Tokens.SequenceEqual(whole.Tokens));

    using var other = engine.CreateSession();
    other.SetMessages(history);
    byte[] saved = await engine.SaveSessionsAsync(new[] { mara, other }, withKv: true);
    await engine.SaveSessionsAsync(new[] { other }, "村 é");
    var restored = (await engine.RestoreSessionsAsync(saved)).Concat(await engine.RestoreSessionsAsync("村 é")).ToList();
    File.Delete("村 é");
    Check(restored.Select(each => each.Status().MessageCount).SequenceEqual(new ulong[] { 3, 2, 2 }));
    Check((await restored[0].GenerateAsync(new Request { Regenerate = true })).Tokens.SequenceEqual(whole.Tokens));
    restored.ForEach(each => each.Dispose());
});

await Test("sessions fork, rewind and restore", async () =>
{
    var session = engine.CreateSession();
    await session.GenerateAsync(Question());
    session.SaveFile("模型 é");
    foreach (var copy in new[] { session.Fork(), engine.RestoreSession(session.Save(true)), engine.RestoreSession("模型 é"), session })
    {
        Check(copy.Info().MessagesJson.Contains(answer));
        copy.Rewind(0);
        Check(copy.Info().Turns == 0);
        copy.Dispose();
    }
    File.Delete("模型 é");
    Check(engine.Stats().Sessions == 0);
});

await Test("text and lists cross whole", async () =>
{
    foreach (string text in new[] { "", "a\0b 🐉 안녕" }) Check(engine.Detokenize(engine.Tokenize(text)) == text);
    var request = new Request { Tokens = reference.PromptTokens, Temperature = 0, Stop = ["🐉", "Paris"] };
    Check((await engine.GenerateAsync(request)).Text == "The capital of France is ");
    Check((await engine.GenerateAsync(new Request { Prompt = "ferry", Pooling = Pooling.Mean })).Embedding.Length == 576);
    Check(engine.Info() is { Architecture: "llama", Layers: 30, HasChatTemplate: true });
    Check(Engine.PlanFor(new Options { Model = model, Slots = 3 }).Slots == 3);
});

// scripts/test-hosts gives the machine a card that is too old.
await Test("GPUs are listed and chosen", async () =>
{
    Gpu gpu = Engine.Gpus()[0];
    Check(gpu is { Device: Device.Cuda, Index: 0, Kind: GpuKind.Discrete } && gpu.UnusableReason.Contains("6.1"));
    var options = new Options { Model = model, Device = gpu.Device, DeviceIndex = 3 };
    Check((await Throws<EngineException>(() => Engine.CreateAsync(options))).Message.Contains("no CUDA device 3"));
});

// The scores are transformers', from tests/fixtures/minilm.json.
await Test("a reranker scores documents", async () =>
{
    var options = new Options { Model = Environment.GetEnvironmentVariable("LIBENGINE_TEST_RERANKER")! };
    using var reranker = await Engine.CreateAsync(options);
    var request = new Request { Prompt = "Who is in debt?", Truncate = true };
    request.Documents = ["Mara lost a silver ring at the spring fair.", "The miller owes the innkeeper twelve coins."];
    var done = await reranker.GenerateAsync(request);
    Check(done.Relevance.Select(score => Math.Round(score, 1)).SequenceEqual([-11.2, -6.5]));
    Check(reranker.Info().ModelKind == ModelKind.Reranker);
});

await Test("constraints, tools and scores cross", async () =>
{
    const string Schema = """
        {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"],
         "additionalProperties": false}
        """;
    var done = await engine.GenerateAsync(Question(request => request.JsonSchema = Schema));
    Check(done.Text == """{"city": "Paris"}""");
    const string Twice = """
        {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": true, "maxContains": 1}
        """;
    done = await engine.GenerateAsync(Question(request => request.JsonSchema = Twice));
    Check(done.Finish == Finish.SchemaMismatch && done.SchemaError.StartsWith("json_schema: "));
    string tools = $$"""[{"type": "function", "function": {"name": "visit", "parameters": {{Schema}} } }]""";
    done = await engine.GenerateAsync(Question(request => (request.ToolsJson, request.ToolName) = (tools, "visit")));
    Check(done.ToolNames is ["visit"] && done.ToolArguments[0].Contains("Paris"));
    var calling = engine.Submit(
        Question(request => (request.ToolsJson, request.ToolName, request.StreamToolCalls) = (tools, "visit", true)));
    string arguments = "";
    await foreach (var piece in calling.Pieces()) arguments += piece.Call is { Index: 0, Name: "visit" } ? piece.Text : "?";
    Check(arguments == (await calling.Completion).ToolArguments[0]);
    await foreach (string text in calling) Check(text == "");
    done = await engine.GenerateAsync(Question(request => request.Continuations = ["Xyzzy", "The"]));
    Check(Math.Abs(done.Scores[1] - reference.Logprobs[0]) < 0.1);
});

await Test("banned phrases and stop tokens cross", async () =>
{
    var filtering = Question(request => request.BannedPhrases = ["rome", "PARIS"]);
    filtering.MaxTokens = 12;
    string text = (await engine.GenerateAsync(filtering)).Text;
    Check(text.StartsWith("The capital of France is ") && !text.Contains("Paris"));
    var stopping = Question(request => request.StopTokenIds = [reference.Tokens[1]]);
    stopping.MaxReasoningTokens = 0;
    Check((await engine.GenerateAsync(stopping)).Text == "The");
});

await Test("biases, alternatives and several replies cross", async () =>
{
    uint[][] top = (await engine.GenerateAsync(Question(request => request.TopLogprobs = 3))).TopTokens;
    Check(top.Select(row => row[0]).SequenceEqual(reference.Tokens));
    var ban = new Dictionary<uint, float> { [top[0][0]] = float.NegativeInfinity };
    var done = await engine.GenerateAsync(Question(request => (request.LogitBias, request.MaxTokens) = (ban, 1)));
    Check(done.Tokens.Single() == top[0][1]);
    var reply = engine.Stream(new Request { Prompt = "Once", N = 3, MaxTokens = 6, IgnoreEos = true });
    string[] texts = ["", "", ""];
    await foreach (var piece in reply.Pieces()) texts[piece.Reply] += piece.Text;
    done = await reply.Completion;
    Check(done.Others.Prepend(done).Select(each => each.Text).SequenceEqual(texts));
});

await Test("failures carry their kind", async () =>
{
    byte[] cut = "GGUF\u0003\0\0\0"u8.ToArray();
    await Fails(ErrorCode.InvalidArgument, () => Collect(engine.Stream(new Request { MessagesJson = "[7]" })));
    await Fails(ErrorCode.Io, () => Engine.CreateAsync(new Options { Model = "no-such-model" }));
    await Fails(ErrorCode.BadFile, () => Engine.CreateAsync(new Options { ModelBytes = cut }));
    await Fails(ErrorCode.BadFile, () => Task.Run(() => engine.LoadAdapter(cut)));
    await Fails(ErrorCode.OutOfMemory, () => Task.Run(() => engine.SetBudget(ramBytes: 1)));
});

await Test("a host can step, and disposing ends what is left", async () =>
{
    var stepped = await Engine.CreateAsync(new Options { Model = model, BackgroundDutyPercent = 0 });
    var reply = stepped.Submit(Question());
    Check(reply.Status().State == State.Pending);
    while (stepped.Step(2000) > 0) { }
    Check((await reply.Completion).Text == answer);
    var unfinished = stepped.Submit(endless);
    stepped.Dispose();
    await Fails(ErrorCode.Cancelled, () => unfinished.Completion);
});

string gguf = Tiny.Path;
var tinyRequest = new Request { Tokens = [1, 50, 60], MaxTokens = 8, IgnoreEos = true, Seed = 1, Logprobs = true };
async Task<bool> IsTinyAnswer(Task<Completion> completion)
{
    using var alone = await Engine.CreateAsync(new Options { Model = gguf, Threads = 1 });
    return (await completion).Logprobs.SequenceEqual((await alone.GenerateAsync(tinyRequest)).Logprobs);
}

await Test("a paused engine waits and still cancels, and takes other threads and another duty", async () =>
{
    using var paused = await Engine.CreateAsync(new Options { Model = gguf, Threads = 1, BackgroundDutyPercent = 0 });
    paused.Pause();
    var reply = paused.Submit(tinyRequest);
    Check(paused.Step() == 1);
    paused.SetThreads(3);
    paused.SetBackgroundDuty(100);
    var unwanted = paused.Submit(tinyRequest);
    unwanted.Cancel();
    Check((await unwanted.Completion).Finish == Finish.Cancelled);
    Check(paused.Stats().IsPaused && paused.Stats().Batches == 0);
    paused.Resume();
    Check(await IsTinyAnswer(reply.Completion) && paused.Stats().Threads == 3);
});

await Test("engines share workers that are disposed first, and read from streams", async () =>
{
    var workers = new Workers(3, priority: WorkerPriority.Low);
    using var file = File.OpenRead(gguf);
    using var lasting = await Engine.CreateAsync(new Options { ModelStream = file, Workers = workers });
    var closed = File.OpenRead(gguf);
    using var once = await Engine.CreateAsync(new Options { ModelStream = closed, ModelReadOnce = true, Workers = workers });
    closed.Dispose();
    workers.Dispose();
    GC.Collect();
    lasting.EvictLayers(0, 2, Tier.File);
    Check(await IsTinyAnswer(lasting.GenerateAsync(tinyRequest)) && await IsTinyAnswer(once.GenerateAsync(tinyRequest)));
    Check(lasting.Stats().LayersInFile == 2 && once.Stats().Threads == 3);
    await Fails(ErrorCode.InvalidArgument, () => Engine.CreateAsync(new Options { Model = gguf, Workers = workers }));

    using var writeOnly = new FileStream(
        Path.GetTempFileName(), FileMode.Open, FileAccess.Write, FileShare.None, 1, FileOptions.DeleteOnClose);
    var options = new Options { ModelStream = writeOnly, ModelByteCount = 100 };
    var failure = await Throws<EngineException>(() => Engine.CreateAsync(options));
    Check(failure.Code == ErrorCode.Io && failure.InnerException is NotSupportedException);
});

await Test("a forgotten engine is destroyed", async () =>
{
    static int Threads() => Directory.GetDirectories("/proc/self/task").Count(task =>
    {
        try { return File.ReadAllText($"{task}/comm").StartsWith("engine-"); }
        catch (IOException) { return false; }
    });
    int before = Threads();
    await Task.Run(async () => Check(await Engine.CreateAsync(new Options { Model = model }) != null && Threads() > before));
    for (int tries = 0; Threads() > before; tries++, await Task.Delay(100))
    {
        Check(tries < 3000);
        GC.Collect();
    }
});
