#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;

namespace LibEngine
{
    /// <summary>
    /// One run of RunToolsAsync. No await here has ConfigureAwait(false), as the host's functions must run in its
    /// synchronization context.
    /// </summary>
    internal sealed class ToolLoop
    {
        const string NoResult = "The call was not completed.";

        readonly Session session;
        readonly Tool[] tools;
        readonly Action<string>? onText;
        readonly CancellationToken cancellation;
        readonly List<ToolResult> results = new();

        public ToolLoop(
            Session session, IEnumerable<Tool> tools, Action<string>? onText, CancellationToken cancellation)
        {
            (this.session, this.onText, this.cancellation) = (session, onText, cancellation);
            this.tools = tools.ToArray();
            if (Array.Find(this.tools, tool => tool.Function == null) is Tool bare)
                throw new ArgumentException($"the tool {bare.Name} has no function to run");
        }

        public async Task<ToolRun> RunAsync(Request request, int maxRounds)
        {
            if (maxRounds < 1) throw new ArgumentOutOfRangeException(nameof(maxRounds), "it must be at least 1");
            if (request.Tools != null || request.ToolsJson != null)
                throw new ArgumentException("the request has tools of its own; give them all to RunToolsAsync");
            if (request.Pin == true) throw new ArgumentException("RunToolsAsync makes several requests; leave Pin out");
            request = request.Clone();
            request.Tools = tools;
            var reply = Submit(request);
            try
            {
                for (int round = 1; ; round++)
                {
                    if (onText != null) await foreach (string text in reply) onText(text);
                    var completion = await reply.Completion;
                    // The library leaves out a call that is cut short, and then nothing may be left.
                    if (completion.Text == "") ReplyException.ThrowIfCut(completion, results);
                    if (completion.ToolCalls.Count == 0) return new ToolRun(completion, results);
                    if (round > maxRounds)
                    {
                        string why = $"the model still calls tools after {maxRounds} replies with calls; raise maxRounds";
                        throw new ReplyException(ReplyFault.TooManyRounds, why, completion, results);
                    }
                    ReplyException.ThrowIfCut(completion, results);
                    foreach (var call in completion.ToolCalls)
                    {
                        cancellation.ThrowIfCancellationRequested();
                        var result = await AnswerAsync(call, completion);
                        session.AddMessage(Role.Tool, result.Text);
                        results.Add(result);
                    }
                    request.AfterToolResults = true;
                    reply = Submit(request);
                }
            }
            catch
            {
                CloseOpenCalls();
                throw;
            }
        }

        static ToolResult Refusal(ToolCall call, string why) =>
            new ToolResult(call, hasRun: false, null, $"The call was not run, as arguments were invalid: {why}");

        Reply Submit(Request request) =>
            onText == null ? session.Submit(request, cancellation) : session.Stream(request, cancellation);

        async Task<ToolResult> AnswerAsync(ToolCall call, Completion completion)
        {
            // The library reports only the first call that does not fit, so none of the others can be trusted.
            if (completion.Finish == Finish.SchemaMismatch) return Refusal(call, completion.SchemaError);
            var function = tools.First(tool => tool.Name == call.Name).Function!;
            object?[] arguments;
            try { arguments = (object?[])function.Parameters.Parse(call.ArgumentsJson)!; }
            catch (FormatException misfit) { return Refusal(call, misfit.Message); }
            object? value = await function.CallAsync(arguments, cancellation);
            return new ToolResult(call, hasRun: true, value, value as string ?? JsonWriter.Write(value));
        }

        /// <summary>
        /// Only the session knows whether it kept a reply that was being cancelled, and so which are open.
        /// </summary>
        void CloseOpenCalls()
        {
            try
            {
                session.AnswerOpenCalls(NoResult);
            }
            catch (EngineException)
            {
                // The session may be closed, or busy with another's turn.
            }
        }
    }
}
