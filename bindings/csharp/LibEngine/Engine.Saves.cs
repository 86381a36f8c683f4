#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using static LibEngine.Native;

namespace LibEngine
{
    public sealed partial class Engine
    {
        /// <summary>Saves them together, as they are now. Gives the bytes, which are empty if they went to a path.</summary>
        public async Task<byte[]> SaveSessionsAsync(IEnumerable<Session> sessions, string? path = null,
            bool withKv = false, CancellationToken cancellationToken = default)
        {
            var reply = SubmitSave(sessions.Select(session => session.Id).ToArray(), path, withKv, cancellationToken);
            return (await reply.Completion.ConfigureAwait(false)).Saved;
        }

        /// <summary>Opens all sessions of a save, in the order that they were saved in.</summary>
        public Task<Session[]> RestoreSessionsAsync(byte[] saved, CancellationToken cancellationToken = default) =>
            Adopt(SubmitRestore(saved, isPath: false, cancellationToken));

        public Task<Session[]> RestoreSessionsAsync(string path, CancellationToken cancellationToken = default) =>
            Adopt(SubmitRestore(System.Text.Encoding.UTF8.GetBytes(path), isPath: true, cancellationToken));

        async Task<Session[]> Adopt(Reply restore) =>
            Array.ConvertAll((await restore.Completion.ConfigureAwait(false)).Sessions, id => new Session(this, id));

        unsafe Reply SubmitSave(ulong[] sessions, string? path, bool withKv, CancellationToken cancellation)
        {
            cancellation.ThrowIfCancellationRequested();
            using var pins = new Pins();
            var ids = pins.Items(sessions, out ulong count);
            ulong length = 0;
            byte* text = path == null ? null : pins.Text(path, out length);
            lock (dispatcher.Replies)
            {
                uint flag = withKv ? 1u : 0u;
                Check(engine_submit_save(Handle, ids, count, flag, text, length, out ulong id, out var error), error);
                return Follow(id, cancellation);
            }
        }

        unsafe Reply SubmitRestore(byte[] source, bool isPath, CancellationToken cancellation)
        {
            cancellation.ThrowIfCancellationRequested();
            using var pins = new Pins();
            var data = pins.Items(source, out ulong count);
            lock (dispatcher.Replies)
            {
                int status = isPath
                    ? engine_submit_restore_file(Handle, data, count, out ulong id, out var error)
                    : engine_submit_restore(Handle, data, count, out id, out error);
                Check(status, error);
                return Follow(id, cancellation);
            }
        }
    }
}
