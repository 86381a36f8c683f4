using LibEngine;

using var engine = await Engine.CreateAsync(new Options { Model = args[0] });
var request = new Request { UserMessage = "What is the capital of France?", MaxTokens = 64, Temperature = 0 };
await foreach (string text in engine.Stream(request)) Console.Write(text);
Console.WriteLine();
