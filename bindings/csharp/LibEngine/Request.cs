#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;

namespace LibEngine
{
    // The settings that are objects. The others are generated from the header.
    public sealed partial class Request
    {
        /// <summary>A chat, in place of MessagesJson.</summary>
        public IReadOnlyList<Message>? Messages { get; set; }

        /// <summary>Tools that the reply may call, in place of ToolsJson. The calls are left to you.</summary>
        public IReadOnlyList<Tool>? Tools { get; set; }

        /// <summary>Gives a copy that has its messages and tools as the JSON that the library takes.</summary>
        internal Request WithJson()
        {
            if (Messages != null && MessagesJson != null)
                throw new ArgumentException("set Messages or MessagesJson, not both");
            if (Tools != null && ToolsJson != null) throw new ArgumentException("set Tools or ToolsJson, not both");
            var copy = Clone();
            if (Messages != null) copy.MessagesJson = Message.ToJson(Messages);
            if (Tools != null) copy.ToolsJson = JsonWriter.Write(Tools.Select(tool => tool?.ToJson()));
            (copy.Messages, copy.Tools) = (null, null);
            return copy;
        }

        internal Request Clone() => (Request)MemberwiseClone();
    }
}
