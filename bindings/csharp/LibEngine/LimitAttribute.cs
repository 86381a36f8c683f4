#nullable enable
using System;
using System.Collections.Generic;

namespace LibEngine
{
    /// <summary>Narrows what the model may write for a parameter, property or field.</summary>
    [AttributeUsage(AttributeTargets.Parameter | AttributeTargets.Property | AttributeTargets.Field)]
    public sealed class LimitAttribute : Attribute
    {
        // An attribute's settings cannot be nullable, so NaN and -1 stand for unset.
        public double Minimum { get; set; } = double.NaN;

        public double Maximum { get; set; } = double.NaN;

        /// <summary>The fewest characters of a string, or items of a list or dictionary.</summary>
        public int MinLength { get; set; } = -1;

        /// <summary>The most characters of a string, or items of a list or dictionary.</summary>
        public int MaxLength { get; set; } = -1;

        /// <summary>
        /// A regular expression in JavaScript's syntax, which matches anywhere unless it has ^ and $.
        /// </summary>
        public string? Pattern { get; set; }

        internal void AddTo(Dictionary<string, object?> schema, string place)
        {
            string? type = schema.GetValueOrDefault("type") as string;
            bool isNumber = type is "integer" or "number";
            string? counted =
                type switch { "string" => "Length", "array" => "Items", "object" => "Properties", _ => null };
            void Add(string setting, bool applies, string keyword, object value) => schema[keyword] =
                applies ? value : throw new NotSupportedException($"{place}: {setting} does not apply to its type");

            if (double.IsFinite(Minimum)) Add(nameof(Minimum), isNumber, "minimum", Minimum);
            if (double.IsFinite(Maximum)) Add(nameof(Maximum), isNumber, "maximum", Maximum);
            if (MinLength >= 0) Add(nameof(MinLength), counted != null, $"min{counted}", MinLength);
            if (MaxLength >= 0) Add(nameof(MaxLength), counted != null, $"max{counted}", MaxLength);
            if (Pattern != null) Add(nameof(Pattern), type == "string", "pattern", Pattern);
        }
    }
}
