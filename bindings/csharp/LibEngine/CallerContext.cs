#nullable enable
using System;
using System.Threading;

namespace LibEngine
{
    internal static class CallerContext
    {
        /// <summary>
        /// Gives an action that runs this one in the present synchronization context, if there is one.
        /// </summary>
        public static Action<T> Bind<T>(Action<T> action)
        {
            var context = SynchronizationContext.Current;
            return context == null ? action : value => context.Post(_ => action(value), null);
        }
    }
}
