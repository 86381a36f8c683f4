#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Reflection;
using System.Runtime.CompilerServices;
using System.Threading;
using System.Threading.Tasks;

namespace LibEngine
{
    /// <summary>Calls a tool's delegate by reflection.</summary>
    internal sealed class ToolFunction
    {
        readonly Delegate function;
        readonly ParameterInfo[] parameters;
        readonly MethodInfo? getAwaiter;

        public ToolFunction(Delegate function, string name)
        {
            this.function = function;
            var method = function.Method;
            if (method.ReturnType == typeof(void) && method.IsDefined(typeof(AsyncStateMachineAttribute)))
                throw new ArgumentException($"{name} is async void, so its end cannot be awaited; return a Task");
            // The delegate of an extension method holds the first argument itself.
            int held = method.IsStatic && function.Target != null ? 1 : 0;
            parameters = method.GetParameters().Skip(held).ToArray();
            Parameters = ShapeBuilder.ForParameters(parameters.Where(each => !IsToken(each)), name);
            // This finds Task and ValueTask, and also the awaitable types of game engines.
            getAwaiter = method.ReturnType.GetMethod("GetAwaiter", Type.EmptyTypes);
        }

        /// <summary>Its value is the model's arguments, for CallAsync.</summary>
        public Shape Parameters { get; }

        public async Task<object?> CallAsync(object?[] modelArguments, CancellationToken cancellation)
        {
            var given = new Queue<object?>(modelArguments);
            var arguments = Array.ConvertAll(parameters, each => IsToken(each) ? cancellation : given.Dequeue());
            object? result = Member.Unwrapped(() => function.DynamicInvoke(arguments));
            if (getAwaiter == null || result == null) return result;

            object awaiter = Member.Unwrapped(() => getAwaiter.Invoke(result, null))!;
            object? Ask(string method) =>
                Member.Unwrapped(() => getAwaiter.ReturnType.GetMethod(method).Invoke(awaiter, null));
            if (Ask("get_IsCompleted") is false)
            {
                var ended = new TaskCompletionSource<bool>();
                ((INotifyCompletion)awaiter).OnCompleted(() => ended.SetResult(true));
                // Awaiting a plain Task here also keeps Unity's linker from stripping its awaiter.
                await (Task)ended.Task;
            }
            return Ask("GetResult");
        }

        static bool IsToken(ParameterInfo parameter) => parameter.ParameterType == typeof(CancellationToken);
    }
}
