using System.ComponentModel;
using System.Numerics;
using LibEngine;
using static Harness;

static class ToolTests
{
    const string Stopped = "The call was not completed.";

    record Unlucky([Limit(Minimum = 13, Maximum = 13)] int Number)
    {
        public int Number { get; } = Number != 13 ? Number : throw new ArgumentException("13 is unlucky");
    }

    /// <summary>
    /// The first reply must call. Later ones say "Done.", or call again if `then` is the start of a call.
    /// </summary>
    static Request Asking(char then = 'D') => new()
    {
        UserMessage = "Go",
        Temperature = 0,
        ToolChoice = ToolChoice.Required,
        ParallelToolCalls = false,
        Choices = ["Done."],
        LogitBias = new Dictionary<uint, float> { [Tiny.TokenOf(then)] = 100, [Tiny.EndToken] = 100 },
    };

    /// <summary>One call of a tool without arguments is too short for MinTokens, so the first reply has two.</summary>
    static Request AskingTwice()
    {
        var request = Asking();
        (request.ParallelToolCalls, request.MinTokens) = (true, 70);
        return request;
    }

    static Tool[] Only(Delegate function) => [new Tool("f", "", function)];

    static string[] ResultsIn(Session session) =>
        [.. session.Info().Messages.Where(message => message.Role == Role.Tool).Select(message => message.Text)];

    static async Task CheckGoesOn(Session session, params string[] results)
    {
        Same(string.Join('|', ResultsIn(session)), string.Join('|', results));
        Check(session.Info().Messages.Sum(message => message.ToolCalls.Count) == results.Length);
        Same((await session.GenerateAsync(new Request { UserMessage = "So?", Choices = ["Yes."] })).Text, "Yes.");
    }

    public static async Task Run()
    {
        using var engine = await Tiny.Load();

        await Test("a function gets typed arguments, and the model its result", async () =>
        {
            static object Rest([Description("How long."), Limit(Minimum = 3, Maximum = 3)] int hours, CancellationToken token) =>
                new { Slept = hours, At = "a/b 🐉\n\"", Spot = new Vector2(1.5f, 2), Dreams = new[] { DayOfWeek.Monday } };
            var tools = Only(Rest);
            Same(tools[0].ParametersJson, """
                {"type": "object", "properties": {"hours": {"type": "integer", "minimum": 3, "maximum": 3,
                "description": "How long."}}, "required": ["hours"], "additionalProperties": false}
                """.Replace('\n', ' '));
            string streamed = "";
            var run = await engine.RunToolsAsync(Asking(), tools, text => streamed += text);
            Check(run is { Completion.Text: "Done.", Calls: [{ HasRun: true, Call.Name: "f" }] }
                && streamed == "Done.");
            Same(run.Calls[0].Text, """{"Slept": 3, "At": "a/b 🐉\n\"", "Spot": {"X": 1.5, "Y": 2}, "Dreams": ["Monday"]}""");
            Check(engine.Detokenize(run.Completion.PromptTokens).Contains("""["Monday"]}"""));
            Check(engine.Stats().Sessions == 0);
        });

        await Test("a result whose properties do not hold its value is a number or an error", async () =>
        {
            async Task<string> Written(object value) =>
                (await engine.RunToolsAsync(Asking(), Only(() => value))).Calls[0].Text;
            const string Large = "170141183460469231731687303715884105727";
            Same(await Written(BigInteger.Parse(Large)), Large);
            Same(await Written(new object[] { (nint)(-1), (nuint)2 }), "[-1, 2]");
            // .NET Standard cannot name the others, and Mono lacks them.
            if (Type.GetType("Mono.Runtime") != null) return;
            static object Parsed(string type, string text) =>
                Type.GetType(type, true)!.GetMethod("Parse", [typeof(string)])!.Invoke(null, [text])!;
            Same(await Written(Parsed("System.Int128", $"-{Large}")), $"-{Large}");
            Same(await Written(Parsed("System.UInt128", Large)), Large);
            object[] halves = [.. new[] { "0.1", "-Infinity", "NaN" }.Select(text => Parsed("System.Half", text))];
            Same(await Written(halves), "[0.1, null, null]");
            object element = Activator.CreateInstance(Type.GetType("System.Text.Json.JsonElement, System.Text.Json")!)!;
            Check((await Throws<ArgumentException>(() => Written(element))).Message.Contains("JsonElement"));
        });

        await Test("functions may be async, and run in order in the caller's context", () => MainThread.Run(async () =>
        {
            int main = Environment.CurrentManagedThreadId, count = 0;
            void CheckThread() => Check(Environment.CurrentManagedThreadId == main);
            async ValueTask<int> Count()
            {
                CheckThread();
                int before = count;
                await Task.Delay(5).ConfigureAwait(false);
                return count = before + 1;
            }
            using var session = engine.CreateSession();
            var run = await session.RunToolsAsync(AskingTwice(), Only(Count), _ => CheckThread());
            Check(run.Calls.Select(call => call.Value).SequenceEqual([1, 2]));
            await CheckGoesOn(session, "1", "2");
            Same((await engine.RunToolsAsync(Asking(), Only(async () => await Task.Yield()))).Calls[0].Text, "null");
            Same((await engine.RunToolsAsync(Asking(), Only(() => Task.FromResult("plain")))).Calls[0].Text, "plain");
        }));

        await Test("arguments that are refused go back to the model", async () =>
        {
            static void Bet(Unlucky on) => Check(false);
            var run = await engine.RunToolsAsync(Asking(), Only(Bet));
            Check(run.Calls is [{ HasRun: false }] && run.Calls[0].Text.EndsWith("at /on: 13 is unlucky"));
            // Only the library's final check knows backreferences.
            static void Echo([Limit(Pattern = @"^(ab)\1$", MaxLength = 3)] string word) => Check(false);
            run = await engine.RunToolsAsync(Asking(), Only(Echo));
            Check(run.Calls is [{ HasRun: false }] && run.Calls[0].Text.Contains("/word"));
        });

        await Test("an exception reaches the caller and not the model, and the session goes on", async () =>
        {
            var secret = new FormatException("secret");
            foreach (var tools in new[] { Only(int () => throw secret), Only(() => Task.FromException(secret)) })
            {
                using var session = engine.CreateSession();
                Check(await Throws<FormatException>(() => session.RunToolsAsync(AskingTwice(), tools)) == secret);
                await CheckGoesOn(session, Stopped, Stopped);
            }
            using var shown = engine.CreateSession();
            Check(await Throws<FormatException>(() =>
                shown.RunToolsAsync(Asking(), Only(() => 1), _ => throw secret)) == secret);
            await CheckGoesOn(shown, "1");
        });

        await Test("a token stops the next call, a function or a reply", async () =>
        {
            async Task Cancelled(Func<CancellationTokenSource, Delegate> function, params string[] results)
            {
                using var source = new CancellationTokenSource();
                using var session = engine.CreateSession();
                await Throws<OperationCanceledException>(() =>
                    session.RunToolsAsync(AskingTwice(), Only(function(source)), cancellationToken: source.Token));
                engine.Resume();
                await CheckGoesOn(session, results);
            }
            await Cancelled(source => () => source.Cancel(), "null", Stopped);
            await Cancelled(source => (CancellationToken token) =>
            {
                source.CancelAfter(1);
                return Task.Delay(Timeout.Infinite, token);
            }, Stopped, Stopped);

            using var source = new CancellationTokenSource();
            using var session = engine.CreateSession();
            engine.Pause();
            var run = session.RunToolsAsync(Asking(), Only(() => 1), cancellationToken: source.Token);
            source.Cancel();
            await Throws<OperationCanceledException>(() => run);
            engine.Resume();
            await CheckGoesOn(session);
        });

        await Test("too many rounds and a cut reply are errors with the calls so far", async () =>
        {
            using var session = engine.CreateSession();
            var error = await Throws<ReplyException>(() =>
                session.RunToolsAsync(Asking('<'), Only(() => 7), maxRounds: 2));
            Check(error is { Fault: ReplyFault.TooManyRounds, Calls.Count: 2, Completion.ToolCalls.Count: 1 });
            await CheckGoesOn(session, "7", "7", Stopped);

            using var cut = engine.CreateSession();
            var request = AskingTwice();
            (request.MaxTokens, request.Session) = (80, cut.Id);
            error = await Throws<ReplyException>(() => engine.RunToolsAsync(request, Only(() => Check(false))));
            Check(error is { Fault: ReplyFault.Cut, Calls.Count: 0 });
            await CheckGoesOn(cut, Stopped);
        });

        await Test("a first call that is cut short, and a pin, are errors", async () =>
        {
            var request = Asking();
            request.MaxTokens = 3;
            var error = await Throws<ReplyException>(() => engine.RunToolsAsync(request, Only(() => Check(false))));
            Check(error is { Fault: ReplyFault.Cut, Completion: { Text: "", ToolCalls.Count: 0 } });
            request = Asking();
            request.Pin = true;
            var refusal = await Throws<ArgumentException>(() => engine.RunToolsAsync(request, Only(() => 1)));
            Check(refusal.Message.Contains("leave Pin out"));
        });

        await Test("later rounds keep the template's variables, and repeat no message", async () =>
        {
            var request = Asking();
            (request.UserMessage, request.ToolName) = (null, "f");
            request.MessagesJson = """{"messages": [{"role": "user", "content": "Onwards"}], "mood": "Merry"}""";
            string prompt = engine.Detokenize((await engine.RunToolsAsync(request, Only(() =>
                1))).Completion.PromptTokens);
            Check(prompt.Contains("Merry") && prompt.Split("Onwards").Length == 2, prompt);
        });

        await Test("tools that cannot run are refused by name", async () =>
        {
            await Refuses<NotSupportedException>("f.file", () => Only((Stream file) => 1));
            await Refuses<ArgumentException>("async void", () => Only(new Action(async () => await Task.Yield())));
            var bare = await Throws<ArgumentException>(() =>
                engine.RunToolsAsync(Asking(), [new Tool("wave", "", "{}")]));
            Check(bare.Message.Contains("wave") && engine.Stats().Sessions == 0);
            var loop = new List<object>();
            loop.Add(loop);
            Check((await Throws<ArgumentException>(() =>
                engine.RunToolsAsync(Asking(), Only(() => loop)))).Message.Contains("itself"));
        });

        await Test("messages, tools and calls have types", async () =>
        {
            var request = Asking();
            request.Tools = [new Tool("wave", "Waves.", """{"properties": {"hand": {"const": 1}}, "required": ["hand"]}""")];
            var call = (await engine.GenerateAsync(request)).ToolCalls.Single();
            Check(call.Name == "wave" && call.Id != "" && call.Arguments<Dictionary<string, int>>()["hand"] == 1);
            using var session = engine.CreateSession();
            session.SetMessages([
                new Message(Role.User, "é\0\\"),
                new Message(Role.Assistant, "", [call]),
                new Message(Role.Tool, "ok", toolCallId: call.Id),
            ]);
            Check(session.Message(0).Text == "é\0\\" && session.Message(1).ToolCalls.Single().Id == call.Id);
            Check(session.Info().Messages[2].ToolCallId == call.Id);

            session.SetMessages("""[{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "Mara"}]""");
            var before = session.Info();
            session.SetMessages(before.Messages);
            Check(before.Messages is [{ Role: Role.User, Text: "Hi" }]
                && session.Info().MessagesJson == before.MessagesJson);
            await Refuses<ArgumentException>("not both", () =>
                engine.Submit(new Request { Messages = [], MessagesJson = "[]" }));
        });
    }
}
