#nullable enable
using System;
using System.Collections.Generic;
using System.Threading;
using static LibEngine.Native;

namespace LibEngine
{
    /// <summary>A conversation. Each request is its next turn, so send only what is new.</summary>
    public sealed unsafe class Session : Requester, IDisposable
    {
        readonly Engine engine;

        internal Session(Engine engine, ulong id) => (this.engine, Id) = (engine, id);

        public ulong Id { get; }

        /// <summary>
        /// Sets the tools and settings that turns take unless they give their own, and any system or state message.
        /// </summary>
        public void Configure(Request settings)
        {
            using var pins = new Pins();
            var raw = pins.Request(settings);
            engine.Check(engine_session_configure(engine.Handle, Id, &raw, out var error), error);
        }

        /// <summary>Keeps the latest turn with this as its reply, and cancels the turn if it still runs.</summary>
        public void Interrupt(string shown) => Change(engine_session_interrupt, shown);

        public void SetSystemMessage(string message) => Change(engine_session_set_system_message, message);

        /// <summary>Sets what the model is told at the end of each later prompt, such as the time of day.</summary>
        public void SetStateMessage(string message) => Change(engine_session_set_state_message, message);

        /// <summary>Replaces the history with a list such as Info gives.</summary>
        public void SetMessages(string messagesJson) => Change(engine_session_set_messages, messagesJson);

        /// <summary>Replaces the history.</summary>
        public void SetMessages(IEnumerable<Message> messages) => SetMessages(LibEngine.Message.ToJson(messages));

        /// <summary>Adds a scripted line, something overheard or a call's result, with no reply.</summary>
        public void AddMessage(Role role, string message)
        {
            using var pins = new Pins();
            var text = pins.Text(message, out ulong n);
            engine.Check(engine_session_add_message(engine.Handle, Id, (uint)role, text, n, out var error), error);
        }

        /// <summary>Gives this result to each of the last reply's calls that has none, if there are any.</summary>
        public void AnswerOpenCalls(string result) => Change(engine_session_answer_open_calls, result);

        /// <summary>Index 0 is the first, which is any system message, and -1 the last.</summary>
        public Message Message(long index)
        {
            engine.Check(engine_session_message(engine.Handle, Id, index, out var raw, out var error), error);
            try { return new Message(*raw); }
            finally { engine_free(raw); }
        }

        public void EditMessage(long index, string message)
        {
            using var pins = new Pins();
            var text = pins.Text(message, out ulong n);
            engine.Check(engine_session_edit_message(engine.Handle, Id, index, text, n, out var error), error);
        }

        public void RemoveMessages(long first, ulong count = 1) =>
            engine.Check(engine_session_remove_messages(engine.Handle, Id, first, count, out var error), error);

        public SessionStatus Status()
        {
            var raw = new EngineSessionStatus { size = (ulong)sizeof(EngineSessionStatus) };
            engine.Check(engine_session_status(engine.Handle, Id, &raw, out var error), error);
            return new SessionStatus(raw);
        }

        public SessionInfo Info()
        {
            engine.Check(engine_session_info(engine.Handle, Id, out var raw, out var error), error);
            try { return new SessionInfo(*raw); }
            finally { engine_free(raw); }
        }

        public Session Fork()
        {
            engine.Check(engine_session_fork(engine.Handle, Id, out ulong id, out var error), error);
            return new Session(engine, id);
        }

        /// <summary>Keeps only the first so many turns.</summary>
        public void Rewind(ulong turns) =>
            engine.Check(engine_session_rewind(engine.Handle, Id, turns, out var error), error);

        public byte[] Save(bool withKv = false)
        {
            uint flag = withKv ? 1u : 0u;
            engine.Check(engine_session_save(engine.Handle, Id, flag, out var bytes, out ulong n, out var error), error);
            return Copy.TakeItems(bytes, n);
        }

        public void SaveFile(string path, bool withKv = false)
        {
            using var pins = new Pins();
            var text = pins.Text(path, out ulong n);
            engine.Check(engine_session_save_file(engine.Handle, Id, withKv ? 1u : 0u, text, n, out var error), error);
        }

        /// <summary>Forgets the session; a request that it has goes on.</summary>
        public void Dispose()
        {
            // It fails only if the session or its engine is gone already.
            if (engine_session_close(engine.Handle, Id, out var error) != 0) engine_free(error);
        }

        delegate int TextCall(ulong engine, ulong session, byte* text, ulong length, out byte* error);

        void Change(TextCall call, string text)
        {
            using var pins = new Pins();
            engine.Check(call(engine.Handle, Id, pins.Text(text, out ulong length), length, out var error), error);
        }

        private protected override Reply Queue(Request request, bool stream, CancellationToken cancellation) =>
            engine.Queue(request, stream, Id, cancellation);

        private protected override Session SessionFor(Request request, out bool isTemporary)
        {
            isTemporary = false;
            return this;
        }
    }
}
