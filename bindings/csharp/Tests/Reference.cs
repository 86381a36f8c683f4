using System.Runtime.Serialization;
using System.Runtime.Serialization.Json;
using LibEngine;

/// <summary>A case of tests/fixtures/smollm2.json: a chat, and what transformers gives for it.</summary>
[DataContract]
sealed class Reference
{
    [DataMember(Name = "messages")] public Line[] Messages { get; set; } = [];
    [DataMember(Name = "text")] public string Text { get; set; } = "";
    [DataMember(Name = "tokens")] public uint[] Tokens { get; set; } = [];
    [DataMember(Name = "prompt_tokens")] public uint[] PromptTokens { get; set; } = [];
    [DataMember(Name = "logprobs")] public float[] Logprobs { get; set; } = [];

    public Message[] Chat => [.. Messages.Select(line => new Message(Enum.Parse<Role>(line.Role, true), line.Content))];

    public static Reference Read(string path)
    {
        using var file = File.OpenRead(path);
        return (Reference)new DataContractJsonSerializer(typeof(Reference)).ReadObject(file);
    }

    [DataContract]
    public sealed class Line
    {
        [DataMember(Name = "role")] public string Role { get; set; } = "";
        [DataMember(Name = "content")] public string Content { get; set; } = "";
    }
}
