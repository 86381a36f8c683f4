#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Runtime.InteropServices;
using System.Text;

namespace LibEngine
{
    /// <summary>Holds still what the library is given pointers to.</summary>
    internal sealed unsafe class Pins : IDisposable
    {
        readonly List<GCHandle> handles = new List<GCHandle>();

        /// <summary>That of the options' ModelStream, if they have one.</summary>
        public ModelReader? Reader { get; private set; }

        public T* Items<T>(T[] items, out ulong count) where T : unmanaged
        {
            var handle = GCHandle.Alloc(items, GCHandleType.Pinned);
            handles.Add(handle);
            count = (ulong)items.Length;
            return (T*)handle.AddrOfPinnedObject();
        }

        public byte* Text(string text, out ulong length) => Items(Encoding.UTF8.GetBytes(text), out length);

        public byte** Texts(string[] texts, out ulong* lengths, out ulong count)
        {
            var (pointers, byteCounts) = (new IntPtr[texts.Length], new ulong[texts.Length]);
            for (int i = 0; i < texts.Length; i++) pointers[i] = (IntPtr)Text(texts[i], out byteCounts[i]);
            lengths = Items(byteCounts, out count);
            return (byte**)Items(pointers, out count);
        }

        public uint* Biases(IReadOnlyDictionary<uint, float> biases, out float* values, out ulong count)
        {
            var pairs = biases.ToArray();
            values = Items(Array.ConvertAll(pairs, pair => pair.Value), out count);
            return Items(Array.ConvertAll(pairs, pair => pair.Key), out count);
        }

        public EngineOptions Options(Options options)
        {
            EngineOptions raw;
            EngineException.Check(Native.engine_options_init(&raw, (ulong)sizeof(EngineOptions), out var error), error);
            options.Write(ref raw, this);
            if (options.Workers != null)
            {
                Keep(options.Workers);
                raw.workers = options.Workers.Value;
            }
            if (options.ModelStream != null)
            {
                if (!options.ModelStream.CanSeek) throw new ArgumentException("ModelStream must be able to seek");
                Reader = new ModelReader(options.ModelStream);
                raw.on_read = ModelReader.Callback;
                raw.read_user_data = (void*)Keep(Reader);
                raw.model_byte_count = options.ModelByteCount ?? (ulong)options.ModelStream.Length;
            }
            return raw;
        }

        public void AddLogger(Options options, ref EngineOptions raw)
        {
            raw.on_log = Logger.Callback;
            raw.user_data = (void*)Keep(new Logger(options.OnLog));
        }

        IntPtr Keep(object target)
        {
            var handle = GCHandle.Alloc(target);
            handles.Add(handle);
            return GCHandle.ToIntPtr(handle);
        }

        public EngineRequest Request(Request request)
        {
            EngineRequest raw;
            EngineException.Check(Native.engine_request_init(&raw, (ulong)sizeof(EngineRequest), out var error), error);
            request.WithJson().Write(ref raw, this);
            return raw;
        }

        public void Dispose()
        {
            handles.ForEach(handle => handle.Free());
            handles.Clear();
            Reader = null;
        }
    }
}
