// As much of Unity as the package and its sample use, since the editor cannot be installed in CI.
using System;
using System.Collections.Concurrent;

namespace UnityEngine
{
    public class MonoBehaviour { }

    public static class Application
    {
        public static string streamingAssetsPath { get; set; }
    }

    public static class Debug
    {
        public static ConcurrentQueue<string> Console { get; } = new ConcurrentQueue<string>();

        public static void Log(object message) => Console.Enqueue($"{message}");

        public static void LogWarning(object message) => Console.Enqueue($"Warning: {message}");
    }
}

namespace UnityEditor
{
    [AttributeUsage(AttributeTargets.Method)]
    public class InitializeOnLoadMethodAttribute : Attribute { }

    public static class AssemblyReloadEvents
    {
        public delegate void AssemblyReloadCallback();

        public static event AssemblyReloadCallback beforeAssemblyReload;

        public static void BeginReload() => beforeAssemblyReload?.Invoke();
    }
}
