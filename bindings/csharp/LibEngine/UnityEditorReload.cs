#if UNITY_EDITOR
#nullable enable
using System.Collections.Concurrent;
using UnityEditor;

namespace LibEngine
{
    /// <summary>
    /// Destroys the engines that are still open when Unity's editor reloads its scripts. The reload would otherwise
    /// wait for ever for their dispatchers, which sleep in native code.
    /// </summary>
    internal static class UnityEditorReload
    {
        // Handles are never reused, so those of destroyed engines can stay.
        static readonly ConcurrentQueue<ulong> engines = new();

        public static void Watch(ulong engine) => engines.Enqueue(engine);

        [InitializeOnLoadMethod]
        static void Subscribe() => AssemblyReloadEvents.beforeAssemblyReload += DestroyEngines;

        static unsafe void DestroyEngines()
        {
            while (engines.TryDequeue(out ulong engine))
                if (Native.engine_destroy(engine, out var error) != 0) Native.engine_free(error);
        }
    }
}
#endif
