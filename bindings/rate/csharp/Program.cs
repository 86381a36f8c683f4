using LibEngine;

using var engine = await Engine.CreateAsync(
    new Options { Model = args[0], Quantize = Quantize.Q8_0, Speculation = Speculation.Off });

async Task<int> Run(uint[] tokens, uint maxTokens)
{
    var reply = engine.Stream(new Request { Tokens = tokens, MaxTokens = maxTokens, Temperature = 0, IgnoreEos = true });
    await foreach (string text in reply) { }
    return (await reply.Completion).Tokens.Length;
}

while (Console.ReadLine() is string line)
{
    uint[] numbers = Array.ConvertAll(line.Split(' '), uint.Parse);
    int[] made = await Task.WhenAll(numbers[3..].Chunk((int)numbers[1]).Select(tokens => Run(tokens, numbers[2])));
    Console.WriteLine(made.Sum());
}
