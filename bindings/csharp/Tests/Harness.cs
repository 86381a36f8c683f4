using System.Runtime.CompilerServices;
using LibEngine;

static class Harness
{
    public static async Task Test(string name, Func<Task> test)
    {
        var run = Task.Run(test);
        if (await Task.WhenAny(run, Task.Delay(TimeSpan.FromMinutes(10))) != run) throw new TimeoutException(name);
        await run;
        Console.WriteLine($"ok: {name}");
    }

    public static void Check(bool holds, [CallerArgumentExpression(nameof(holds))] string claim = "")
    {
        if (!holds) throw new InvalidOperationException($"not true: {claim}");
    }

    public static void Same(string got, string wanted) => Check(got == wanted, $"{got} is {wanted}");

    public static async Task<T> Throws<T>(Func<Task> work) where T : Exception
    {
        try { await work(); }
        catch (T thrown) { return thrown; }
        throw new InvalidOperationException($"no {typeof(T).Name} was thrown");
    }

    public static async Task Refuses<T>(string naming, Action work) where T : Exception
    {
        string message = (await Throws<T>(() => Task.Run(work))).Message;
        Check(message.Contains(naming), $"\"{message}\" names {naming}");
    }

    public static async Task Fails(ErrorCode code, Func<Task> work) =>
        Check((await Throws<EngineException>(work)).Code == code);

    public static async Task<List<string>> Collect(Reply reply)
    {
        var pieces = new List<string>();
        await foreach (string text in reply) pieces.Add(text);
        return pieces;
    }
}
