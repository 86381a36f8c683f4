#nullable enable
using System;
using System.Collections.Generic;
using System.Runtime.CompilerServices;
using System.Threading;
using System.Threading.Tasks;

namespace LibEngine
{
    /// <summary>Part of a reply.</summary>
    public readonly struct Piece
    {
        public string Text { get; }
        public bool IsReasoning { get; }
        /// <summary>Which of a request's N replies it belongs to.</summary>
        public int Reply { get; }
        /// <summary>With StreamToolCalls: the call whose JSON arguments the text is part of, or else null.</summary>
        public StreamedCall? Call { get; }

        internal Piece(string text, bool isReasoning, int reply, StreamedCall? call = null) =>
            (Text, IsReasoning, Reply, Call) = (text, isReasoning, reply, call);
    }

    /// <summary>A request under way. `await foreach` gives the answer's text; leaving it early cancels.</summary>
    public sealed class Reply : IAsyncEnumerable<string>
    {
        // The host's code must never run on the dispatcher's thread.
        const TaskCreationOptions Elsewhere = TaskCreationOptions.RunContinuationsAsynchronously;

        sealed class Link
        {
            public readonly TaskCompletionSource<Link?> Next = new TaskCompletionSource<Link?>(Elsewhere);
            public Piece Piece;
        }

        readonly Engine engine;
        readonly CancellationToken cancellation;
        readonly CancellationTokenRegistration registration;
        readonly TaskCompletionSource<Completion> outcome = new TaskCompletionSource<Completion>(Elsewhere);
        readonly Link first = new Link();
        Link last;
        bool hasText;

        internal Reply(Engine engine, ulong id, CancellationToken cancellation)
        {
            (this.engine, Id, this.cancellation, last) = (engine, id, cancellation, first);
            registration = cancellation.Register(Cancel);
        }

        public ulong Id { get; }

        /// <summary>Faults if the request fails, and is cancelled if its token cancels it.</summary>
        public Task<Completion> Completion => outcome.Task;

        public unsafe RequestStatus Status()
        {
            var raw = new EngineRequestStatus { size = (ulong)sizeof(EngineRequestStatus) };
            engine.Check(Native.engine_request_status(engine.Handle, Id, &raw, out var error), error);
            return new RequestStatus(raw);
        }

        /// <summary>The request completes as cancelled, with its text so far.</summary>
        public unsafe void Cancel()
        {
            // A closed engine has ended it already.
            if (Native.engine_cancel(engine.Handle, Id, out var error) != 0) Native.engine_free(error);
        }

        /// <summary>The text as it comes, of all N replies, with the reasoning if StreamReasoning is set.</summary>
        public async IAsyncEnumerable<Piece> Pieces(
            [EnumeratorCancellation] CancellationToken cancellationToken = default)
        {
            using var watch = cancellationToken.Register(Cancel);
            try
            {
                for (Link? link = first; (link = await link.Next.Task.ConfigureAwait(false)) != null;)
                    yield return link.Piece;
                cancellationToken.ThrowIfCancellationRequested();
                await Completion.ConfigureAwait(false);
            }
            finally
            {
                // Waiting for the end leaves a session free for its next turn.
                if (!Completion.IsCompleted) Cancel();
                await Task.WhenAny(Completion).ConfigureAwait(false);
            }
        }

        public async IAsyncEnumerator<string> GetAsyncEnumerator(CancellationToken cancellationToken = default)
        {
            await foreach (var piece in Pieces(cancellationToken).ConfigureAwait(false))
                if (!piece.IsReasoning && piece.Call == null && piece.Reply == 0) yield return piece.Text;
        }

        internal void Add(Piece piece)
        {
            var link = new Link { Piece = piece };
            last.Next.SetResult(link);
            last = link;
            hasText |= piece.Call == null;
        }

        internal void End(Completion? completion, Exception? failure)
        {
            registration.Dispose();
            // Without Stream, the text is one piece.
            if (!hasText && completion?.Text.Length > 0) Add(new Piece(completion.Text, false, 0));
            if (failure != null) outcome.SetException(failure);
            else if (completion!.Finish == Finish.Cancelled && cancellation.IsCancellationRequested)
                outcome.TrySetCanceled(cancellation);
            else outcome.SetResult(completion);
            last.Next.SetResult(null);
        }
    }
}
