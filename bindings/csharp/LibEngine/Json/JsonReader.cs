#nullable enable
using System;
using System.Collections.Generic;
using System.Runtime.Serialization.Json;
using System.Text;
using System.Text.RegularExpressions;
using System.Xml;

namespace LibEngine
{
    /// <summary>
    /// Reads JSON that the library has written or checked, with the only reader in .NET Standard 2.1, which presents it
    /// as XML. Values come as null, bool, string, RawJson for a number, List and Dictionary.
    /// </summary>
    internal static class JsonReader
    {
        static readonly Regex TypeHint = new Regex("\\{\\s*\"__type\"");

        public static object? Read(string json)
        {
            // The reader keeps an object's first key for itself if that is __type, so it gets one to keep.
            json = TypeHint.Replace(json, "{\"__type\": \"\", \"__type\"");
            // XML lacks these two characters, and they pass only as escapes.
            json = json.Replace("\ufffe", "\\ufffe").Replace("\uffff", "\\uffff");
            try
            {
                byte[] bytes = Encoding.UTF8.GetBytes(json);
                using var reader = JsonReaderWriterFactory.CreateJsonReader(bytes, XmlDictionaryReaderQuotas.Max);
                return reader.Read() ? ReadValue(reader) : throw new FormatException("the text is empty");
            }
            catch (XmlException cause)
            {
                throw new FormatException($"the text is not JSON: {cause.Message}", cause);
            }
        }

        /// <summary>Goes from a value's start tag to its end tag.</summary>
        static object? ReadValue(XmlReader reader)
        {
            switch (reader.GetAttribute("type"))
            {
                case "object":
                    var members = new Dictionary<string, object?>();
                    while (MoveToChild(reader)) members[KeyOf(reader)] = ReadValue(reader);
                    return members;
                case "array":
                    var items = new List<object?>();
                    while (MoveToChild(reader)) items.Add(ReadValue(reader));
                    return items;
                case "string": return ReadText(reader);
                case "number": return new RawJson(ReadText(reader));
                case "boolean": return ReadText(reader) == "true";
                default:
                    ReadText(reader);
                    return null;
            }
        }

        /// <summary>A key that is no XML name comes as an attribute, in a namespace.</summary>
        static string KeyOf(XmlReader reader) =>
            reader.NamespaceURI.Length == 0 ? reader.LocalName : reader.GetAttribute("item");

        static bool MoveToChild(XmlReader reader) => reader.Read() && reader.NodeType != XmlNodeType.EndElement;

        static string ReadText(XmlReader reader)
        {
            var text = new StringBuilder();
            while (MoveToChild(reader)) text.Append(reader.Value);
            return text.ToString();
        }
    }
}
