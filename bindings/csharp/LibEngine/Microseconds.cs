#nullable enable
using System;

namespace LibEngine
{
    /// <summary>Converts between the library's times and TimeSpan.</summary>
    internal static class Microseconds
    {
        const long Ticks = TimeSpan.TicksPerMillisecond / 1000;

        public static TimeSpan ToSpan(ulong us) =>
            us > long.MaxValue / Ticks ? TimeSpan.MaxValue : TimeSpan.FromTicks((long)us * Ticks);

        public static TimeSpan? ToSpan(ulong? us) => us == null ? null : ToSpan(us.Value);

        public static ulong From(TimeSpan span, string name) => span < TimeSpan.Zero
            ? throw new ArgumentOutOfRangeException(name, span, "a duration cannot be negative")
            : (ulong)(span.Ticks / Ticks);

        public static ulong? From(TimeSpan? span, string name) => span == null ? null : From(span.Value, name);
    }
}
