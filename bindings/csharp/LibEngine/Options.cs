#nullable enable
using System;
using System.IO;

namespace LibEngine
{
    // The settings that are objects. The others are generated from the header.
    public sealed partial class Options
    {
        /// <summary>Threads that other engines may share. Unset: the engine starts its own.</summary>
        public Workers? Workers { get; set; }

        /// <summary>
        /// A stream that can seek and holds one GGUF file from its start, in place of Model. It stays yours: keep it
        /// open, and leave it alone, until the engine is disposed or, with ModelReadOnce, until it has loaded.
        /// </summary>
        public Stream? ModelStream { get; set; }

        /// <summary>
        /// Takes the log messages, in the synchronization context that created the engine. Without a context it is
        /// called on any thread, and must not step or dispose of the engine. Unset: Engine.Log, or Unity's console.
        /// </summary>
        public Action<LogLevel, string>? OnLog { get; set; }
    }
}
