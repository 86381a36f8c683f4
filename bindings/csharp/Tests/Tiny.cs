using LibEngine;

/// <summary>
/// The model of bindings/tiny_gguf.py. Its weights are random, so schemas and biases decide its replies.
/// </summary>
static class Tiny
{
    public const uint EndToken = 2;

    // As short as a template with tools can be, as each byte is a token.
    const string Template = """
        {{ mood }}{% if tools %}{{ tools | map(attribute="function.name") | join(" ") }}{% endif %}
        {% for message in messages %}{{ message.role }}: {{ message.content }}
        {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
        {% endfor %}assistant:
        """;

    public static string Path => Environment.GetEnvironmentVariable("LIBENGINE_TEST_GGUF")!;

    public static Task<Engine> Load() =>
        Engine.CreateAsync(new Options { Model = Path, Threads = 1, ChatTemplate = Template });

    public static uint TokenOf(char letter) => 3u + letter;
}
