#nullable enable
using System;
using System.Collections.Generic;
using System.Threading;
using System.Threading.Tasks;

namespace LibEngine
{
    /// <summary>What engines and sessions share.</summary>
    public abstract class Requester
    {
        private protected Requester() { }

        /// <summary>Queues a request and returns at once.</summary>
        public Reply Submit(Request request, CancellationToken cancellationToken = default) =>
            Queue(request, stream: false, cancellationToken);

        /// <summary>Runs a request to its end.</summary>
        public async Task<Completion> GenerateAsync(Request request, CancellationToken cancellationToken = default) =>
            await Submit(request, cancellationToken).Completion.ConfigureAwait(false);

        /// <summary>Queues a request whose text comes piece by piece.</summary>
        public Reply Stream(Request request, CancellationToken cancellationToken = default) =>
            Queue(request, stream: true, cancellationToken);

        /// <summary>
        /// Holds the answer to the schema of T, or to the request's own JsonSchema, and gives it as a T. A reply that
        /// is cut or invalid is a ReplyException.
        /// </summary>
        public async Task<T> ParseAsync<T>(Request request, CancellationToken cancellationToken = default)
        {
            CheckIsOneReply(request);
            var shape = ShapeBuilder.ForType(typeof(T));
            request = request.Clone();
            request.JsonSchema ??= JsonWriter.Write(shape.Schema);
            // A session's tools would let the model make a call in place of the answer.
            if (request.ToolName == null) request.ToolChoice ??= ToolChoice.None;
            // The constructors and setters of T are the host's code, so they run in its context.
            var completion = await GenerateAsync(request, cancellationToken);
            ReplyException.ThrowIfCut(completion);
            if (completion.Finish == Finish.SchemaMismatch)
                throw new ReplyException(ReplyFault.SchemaMismatch, completion.SchemaError, completion);
            if (completion.ToolCalls.Count > 0)
                throw new ReplyException(ReplyFault.Invalid, "the reply is a tool call, not an answer", completion);
            try { return (T)shape.Parse(completion.Text)!; }
            catch (FormatException misfit)
            {
                string why = $"the answer is no valid {typeof(T).Name}: {misfit.Message}";
                throw new ReplyException(ReplyFault.Invalid, why, completion, cause: misfit.InnerException);
            }
        }

        /// <summary>
        /// Runs the functions that the model calls and gives it their results, until a reply makes no call. The
        /// functions and onText run in the caller's synchronization context, and what they throw ends the run.
        /// </summary>
        /// <param name="request">The first turn. A forced ToolChoice or ToolName holds for the first reply only.</param>
        /// <param name="tools">Tools that were made from functions.</param>
        /// <param name="onText">Takes the text of each reply as it comes.</param>
        /// <param name="maxRounds">After this many replies with calls, the run ends in a ReplyException.</param>
        /// <param name="cancellationToken">Stops a reply, or the next call. Functions that take a token get it.</param>
        public async Task<ToolRun> RunToolsAsync(Request request, IEnumerable<Tool> tools,
            Action<string>? onText = null, int maxRounds = 8, CancellationToken cancellationToken = default)
        {
            CheckIsOneReply(request);
            var session = SessionFor(request, out bool isTemporary);
            using (isTemporary ? session : null)
                return await new ToolLoop(session, tools, onText, cancellationToken).RunAsync(request, maxRounds);
        }

        private protected abstract Reply Queue(Request request, bool stream, CancellationToken cancellation);

        /// <summary>The session that keeps the history of a run of tools.</summary>
        private protected abstract Session SessionFor(Request request, out bool isTemporary);

        static void CheckIsOneReply(Request request)
        {
            if (request.N > 1) throw new ArgumentException($"N is {request.N}, but this call takes one reply");
        }
    }
}
