#nullable enable
using System;
using System.Collections;
using System.Collections.Generic;
using System.Globalization;
using System.Linq;
using System.Text.RegularExpressions;

namespace LibEngine
{
    /// <summary>Text that is JSON already. Numbers are kept so, and lose no digits.</summary>
    internal sealed class RawJson
    {
        public RawJson(string text) => Text = text;

        public string Text { get; }
    }

    /// <summary>
    /// Writes any value as JSON for a model to read. .NET Standard's own writer would show it escapes in place of
    /// slashes and emoji.
    /// </summary>
    internal static class JsonWriter
    {
        // The library reads no deeper.
        const int MaxDepth = 127;

        static readonly Regex NeedsEscape = new Regex("[\"\\\\\u0000-\u001f]");

        public static string Write(object? value) => Write(value, 0);

        static string Write(object? value, int depth)
        {
            if (depth > MaxDepth)
                throw new ArgumentException($"a {value?.GetType()} holds itself, or is too deep to write as JSON");
            return value switch
            {
                null => "null",
                RawJson raw => raw.Text,
                bool flag => flag ? "true" : "false",
                string or char or Enum or Guid or Uri or TimeSpan => Quote(value.ToString()),
                DateTime or DateTimeOffset => Quote(Format(value, "o")),
                float number => float.IsFinite(number) ? Format(number, "R") : "null",
                double number => double.IsFinite(number) ? Format(number, "R") : "null",
                IConvertible number => number.ToString(CultureInfo.InvariantCulture),
                IDictionary map => WriteObject(Entries(map), depth),
                IEnumerable items => WriteArray(items, depth),
                _ => WriteByTypeName(value, depth),
            };
        }

        /// <summary>
        /// For types whose public properties do not hold their values. .NET Standard lacks most of them.
        /// </summary>
        static string WriteByTypeName(object value, int depth)
        {
            return value.GetType().FullName switch
            {
                "System.Int128" or "System.UInt128" or "System.Numerics.BigInteger" => Format(value, "D"),
                "System.IntPtr" => Format((long)(IntPtr)value, "D"),
                "System.UIntPtr" => Format((ulong)(UIntPtr)value, "D"),
                "System.Half" => Write(float.Parse(Format(value, "R"), CultureInfo.InvariantCulture), depth),
                "System.Text.Json.JsonElement" or "System.Text.Json.JsonDocument" =>
                    throw new ArgumentException($"a {value.GetType()} cannot be written as JSON; give it as a string"),
                _ => WriteObject(Member.ValuesOf(value), depth),
            };
        }

        static string WriteObject(IEnumerable<(string Key, object? Value)> members, int depth) =>
            "{" + string.Join(", ", members.Select(each => $"{Quote(each.Key)}: {Write(each.Value, depth + 1)}")) + "}";

        static string WriteArray(IEnumerable items, int depth) =>
            "[" + string.Join(", ", items.Cast<object?>().Select(item => Write(item, depth + 1))) + "]";

        static IEnumerable<(string Key, object? Value)> Entries(IDictionary map)
        {
            foreach (DictionaryEntry entry in map)
                yield return (Convert.ToString(entry.Key, CultureInfo.InvariantCulture), entry.Value);
        }

        static string Format(object value, string format) =>
            ((IFormattable)value).ToString(format, CultureInfo.InvariantCulture);

        static string Quote(string text) => '"' + NeedsEscape.Replace(text, match => Escape(match.Value[0])) + '"';

        static string Escape(char character) => character switch
        {
            '"' or '\\' => $"\\{character}",
            '\n' => "\\n",
            '\t' => "\\t",
            _ => $"\\u{(int)character:x4}",
        };
    }
}
