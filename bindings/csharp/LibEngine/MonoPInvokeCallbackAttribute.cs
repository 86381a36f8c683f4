#nullable enable
using System;

namespace LibEngine
{
    /// <summary>Unity's IL2CPP makes a method callable from native code if it has an attribute of this name.</summary>
    [AttributeUsage(AttributeTargets.Method)]
    internal sealed class MonoPInvokeCallbackAttribute : Attribute
    {
        public MonoPInvokeCallbackAttribute(Type callback) { }
    }
}
