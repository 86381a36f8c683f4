using System.ComponentModel;
using System.Globalization;
using System.Runtime.Serialization;
using LibEngine;
using static Harness;

static class ParseTests
{
    enum Mood { Calm, Angry }

    [Description("Someone.")]
    record Person(
        [Description("In full."), Limit(MaxLength = 4)] string Name, [Limit(Minimum = 1)] byte? Age, Mood Mood = Mood.Angry);

    record Tree(bool IsLeaf, [Limit(MaxLength = 2)] List<Tree> Children, Tree? Graft);

    record Extremes(ulong Large, long Small, decimal Exact, double Tiny, int Whole, Guid Id, DateTimeOffset When);

    record Even(int Number)
    {
        public int Number { get; } = Number % 2 == 0 ? Number : throw new ArgumentException("it is odd");
    }

    record Lazy(Func<int> Later);

    record Misplaced([Limit(Maximum = 3)] string Word);

    record Endless<T>(Endless<T[]> Next);

    struct Point
    {
        public float X { get; set; }
        [DataMember(Name = "höhe")] public float Y { get; set; }
    }

    sealed class Route
    {
        public IReadOnlyList<Point> Stops = [];
        public string? Note { get; init; } = "unset";
        public int Count => Stops.Count;
        [IgnoreDataMember] public object? Cache { get; set; }
    }

    public static async Task Run()
    {
        using var engine = await Tiny.Load();
        static Request Saying(string json) => new() { UserMessage = "Hi", JsonSchema = $$"""{"const": {{json}}}""" };
        Task<T> Read<T>(string json) => engine.ParseAsync<T>(Saying(json));
        async Task Invalid<T>(string json, string why)
        {
            var error = await Throws<ReplyException>(() => Read<T>(json));
            Check(error.Fault == ReplyFault.Invalid && error.Message.Contains(why), $"{error.Message} names {why}");
        }

        await Test("a type gives its schema", async () =>
        {
            Same(TypeSchema.For<Person>(), """
                {"type": "object", "properties": {"Name": {"type": "string", "maxLength": 4, "description": "In full."},
                "Age": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 255}, {"type": "null"}]},
                "Mood": {"type": "string", "enum": ["Calm", "Angry"]}}, "required": ["Name", "Age"],
                "additionalProperties": false, "description": "Someone."}
                """.Replace('\n', ' '));
            await Refuses<NotSupportedException>("Lazy.Later", () => TypeSchema.For<Lazy>());
            await Refuses<NotSupportedException>("Misplaced.Word: Maximum", () => TypeSchema.For<Misplaced>());
            await Refuses<NotSupportedException>("nested", () => TypeSchema.For<Endless<int>>());
            await Refuses<NotSupportedException>("Dictionary with string keys", () => TypeSchema.For<HashSet<int>>());
            await Refuses<NotSupportedException>("System.Object", () => TypeSchema.For<object>());
        });

        await Test("random replies become values of the type", async () =>
        {
            using var session = engine.CreateSession();
            var closing = new Dictionary<uint, float> { [Tiny.TokenOf(']')] = 100, [Tiny.TokenOf('n')] = 100 };
            var tree =
                await session.ParseAsync<Tree>(new Request { UserMessage = "Hi", LogitBias = closing, Seed = 1 });
            Check(tree is { Children.Count: 0, Graft: null } && session.Status().Turns == 1);
            var request = new Request { UserMessage = "Hi" };
            for (request.Seed = 0; request.Seed < 10; request.Seed++)
                Check(await engine.ParseAsync<Person>(request) is { Name.Length: <= 8, Age: null or >= 1 });
            Check(request.JsonSchema == null);
        });

        await Test("a session's tools do not take the place of the answer", async () =>
        {
            using var session = engine.CreateSession(new Request { Tools = [new Tool("wave", "", () => 1)] });
            var request = Saying("7");
            request.LogitBias = new Dictionary<uint, float> { [Tiny.TokenOf('<')] = 100, [Tiny.EndToken] = 100 };
            request.ParallelToolCalls = false;
            Check(await session.ParseAsync<int>(request) == 7);
            Check((await session.GenerateAsync(request)).ToolCalls.Count == 1);
        });

        await Test("classes, structs and recursive records are read", async () =>
        {
            var route = await Read<Route>("""{"Stops": [{"X": 1.5, "höhe": -2}], "Note": null}""");
            Check(route is { Stops: [{ X: 1.5f, Y: -2 }], Note: null });
            const string Leaf = """{"IsLeaf": true, "Children": [], "Graft": null}""";
            var tree = await Read<Tree>($$"""{"IsLeaf": false, "Children": [{{Leaf}}], "Graft": {{Leaf}}}""");
            Check(tree is { IsLeaf: false, Children: [{ IsLeaf: true }], Graft.IsLeaf: true });
            Check(await Read<Person>("""{"Name": "Al", "Age": null}""") == new Person("Al", null, Mood.Angry));
            Check(await Read<Mood>("\"Calm\"") == Mood.Calm && await Read<int?>("null") == null);
        });

        await Test("odd keys, any text and large numbers are read exactly, in any culture", () =>
        {
            var commas = (CultureInfo)CultureInfo.InvariantCulture.Clone();
            (commas.NumberFormat.NumberDecimalSeparator, commas.NumberFormat.NumberGroupSeparator) = (",", ".");
            CultureInfo.CurrentCulture = commas;
            static T Arguments<T>(string json) => new ToolCall("", "", json).Arguments<T>();

            var map = Arguments<Dictionary<string, int>>("""{"__type": 0, "": 1, "a b": 2, "item": 3, "<é🐉:": 4}""");
            Check(map.Count == 5
                && new[] { "__type", "", "a b", "item", "<é🐉:" }.Select(key => map[key]).SequenceEqual([0, 1, 2, 3, 4]));
            string[] texts = Arguments<string[]>("[\"\", \" \", \"안녕\uffff\", " + """ "\u0000\r\n\ud83d\udc09{\"__type\""]""");
            Check(texts.SequenceEqual(["", " ", "안녕\uffff", "\0\r\n🐉{\"__type\""]));
            var id = Guid.NewGuid();
            var when = new DateTimeOffset(2024, 2, 29, 12, 0, 0, TimeSpan.FromHours(2));
            Check(new Extremes(ulong.MaxValue, long.MinValue, 0.12345678901234567890m, 1.5e-299, 300, id, when) == Arguments<Extremes>($$"""
                {"Large": 18446744073709551615, "Small": -9223372036854775808, "Exact": 0.12345678901234567890,
                 "Tiny": 1.5e-299, "Whole": 3.0e2, "Id": "{{id}}", "When": "2024-02-29T12:00:00+02:00"}
                """));
            return Refuses<FormatException>("1e299 is not a valid Single", () => Arguments<float[]>("[1e299]"));
        });

        await Test("a reply that is cut, mismatched or invalid is an error with its completion", async () =>
        {
            var cut = await Throws<ReplyException>(() =>
                engine.ParseAsync<Person>(new Request { UserMessage = "Hi", MaxTokens = 3 }));
            Check(cut is { Fault: ReplyFault.Cut, Completion: { Finish: Finish.MaxTokens, Text: "{\"N" } });
            const string Twice = """
                {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": true, "maxContains": 1}
                """;
            var mismatch = await Throws<ReplyException>(() =>
                engine.ParseAsync<int[]>(new Request { UserMessage = "Hi", JsonSchema = Twice }));
            Check(mismatch is { Fault: ReplyFault.SchemaMismatch, Completion.Text: "[1, 1]" }
                && mismatch.Message.StartsWith("json_schema: "));
            var odd = await Throws<ReplyException>(() => Read<Even[]>("""[{"Number": 2}, {"Number": 3}]"""));
            Check(odd is { Fault: ReplyFault.Invalid, InnerException: ArgumentException }
                && odd.Message.EndsWith("at /1: it is odd"));
            await Invalid<Person>("""{"Name": "Al"}""", "Age is missing");
            await Invalid<Person>("""{"Name": null, "Age": 1}""", "at /Name: null is not a string");
            await Invalid<byte>("256", "256 is not a valid Byte");
            await Invalid<int>("1.5", "1.5 is not a valid Int32");
            await Invalid<Mood>("\"1\"", "one of Calm, Angry");
            await Throws<OperationCanceledException>(() =>
                engine.ParseAsync<int>(Saying("1"), new CancellationToken(true)));
        });
    }
}
