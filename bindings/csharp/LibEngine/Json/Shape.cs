#nullable enable
using System;
using System.Collections.Generic;

namespace LibEngine
{
    /// <summary>How a type appears in JSON: its schema, and the way from what JsonReader gives to a value.</summary>
    internal sealed class Shape
    {
        public Shape(Dictionary<string, object?> schema, Reader read) => (Schema, Read) = (schema, read);

        /// <summary>Throws a FormatException that names `path` if the JSON gives no value of the type.</summary>
        public delegate object? Reader(object? json, string path);

        public Dictionary<string, object?> Schema { get; }

        public Reader Read { get; }

        public static FormatException Misfit(string path, string why, Exception? cause = null) =>
            new FormatException(path.Length == 0 ? why : $"at {path}: {why}", cause);

        public static T Expect<T>(object? json, string path, string kind) =>
            json is T value ? value : throw Misfit(path, $"{JsonWriter.Write(json)} is not {kind}");

        public static Dictionary<string, object?> SchemaOf(string type) => new() { ["type"] = type };

        public object? Parse(string json) => Read(JsonReader.Read(json), "");

        public Shape OrNull() => new Shape(
            new() { ["anyOf"] = new[] { Schema, SchemaOf("null") } },
            (json, path) => json == null ? null : Read(json, path));
    }
}
