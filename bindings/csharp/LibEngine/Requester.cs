#nullable enable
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

        private protected abstract Reply Queue(Request request, bool stream, CancellationToken cancellation);
    }
}
