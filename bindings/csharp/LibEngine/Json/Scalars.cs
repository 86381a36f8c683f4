#nullable enable
using System;
using System.Collections.Generic;
using System.Globalization;
using System.Linq;

namespace LibEngine
{
    /// <summary>The shapes of types that have no parts.</summary>
    internal static class Scalars
    {
        static readonly CultureInfo Invariant = CultureInfo.InvariantCulture;

        public static Shape? ShapeOf(Type type)
        {
            if (type.IsEnum) return Choice(type);
            if (type == typeof(Guid)) return Text(text => Guid.Parse(text), "uuid");
            if (type == typeof(DateTimeOffset)) return Text(text => DateTimeOffset.Parse(text, Invariant), "date-time");
            return Type.GetTypeCode(type) switch
            {
                TypeCode.String => Text(text => text),
                TypeCode.DateTime => Text(text => DateTimeOffset.Parse(text, Invariant).UtcDateTime, "date-time"),
                TypeCode.Boolean => new Shape(
                    Shape.SchemaOf("boolean"), (json, path) => Shape.Expect<bool>(json, path, "true or false")),
                TypeCode.SByte => Integer(type, sbyte.MinValue, sbyte.MaxValue),
                TypeCode.Byte => Integer(type, byte.MinValue, byte.MaxValue),
                TypeCode.Int16 => Integer(type, short.MinValue, short.MaxValue),
                TypeCode.UInt16 => Integer(type, ushort.MinValue, ushort.MaxValue),
                TypeCode.Int32 => Integer(type, int.MinValue, int.MaxValue),
                TypeCode.UInt32 => Integer(type, uint.MinValue, uint.MaxValue),
                // The library keeps numbers without bounds within 64 bits.
                TypeCode.Int64 => Integer(type, null, null),
                TypeCode.UInt64 => Integer(type, 0, null),
                TypeCode.Single =>
                    Number(Shape.SchemaOf("number"), type, text => Finite(float.Parse(text, Invariant))),
                TypeCode.Double =>
                    Number(Shape.SchemaOf("number"), type, text => Finite(double.Parse(text, Invariant))),
                TypeCode.Decimal => Number(Shape.SchemaOf("number"), type, text => Exact(text)),
                _ => null,
            };
        }

        static Shape Choice(Type type)
        {
            string[] names = Enum.GetNames(type);
            return new Shape(new() { ["type"] = "string", ["enum"] = names }, (json, path) =>
                json is string name && names.Contains(name)
                    ? Enum.Parse(type, name)
                    : throw Shape.Misfit(path, $"{JsonWriter.Write(json)} is not one of {string.Join(", ", names)}"));
        }

        static Shape Text(Func<string, object> parse, string? format = null)
        {
            var schema = Shape.SchemaOf("string");
            if (format != null) schema["format"] = format;
            return new Shape(schema, (json, path) =>
                Converted(Shape.Expect<string>(json, path, "a string"), parse, path, $"a {format}"));
        }

        static Shape Integer(Type type, long? minimum, long? maximum)
        {
            var schema = Shape.SchemaOf("integer");
            if (minimum != null) schema["minimum"] = minimum;
            if (maximum != null) schema["maximum"] = maximum;
            // JSON Schema counts 3.0 and 1e2 as integers.
            return Number(schema, type, text =>
                Exact(text) % 1 == 0 ? Convert.ChangeType(Exact(text), type, Invariant) : throw new FormatException());
        }

        static Shape Number(Dictionary<string, object?> schema, Type type, Func<string, object> parse) =>
            new Shape(schema, (json, path) =>
                Converted(Shape.Expect<RawJson>(json, path, "a number").Text, parse, path, $"a valid {type.Name}"));

        static decimal Exact(string text) => decimal.Parse(text, NumberStyles.Float, Invariant);

        // Mono throws for a number that is too large, where .NET gives infinity.
        static object Finite(IConvertible number) =>
            double.IsFinite(number.ToDouble(Invariant)) ? number : throw new OverflowException();

        static object Converted(string text, Func<string, object> parse, string path, string kind)
        {
            try { return parse(text); }
            catch (Exception cause) when (cause is FormatException or OverflowException or ArgumentException)
            {
                throw Shape.Misfit(path, $"{text} is not {kind}", cause);
            }
        }
    }
}
