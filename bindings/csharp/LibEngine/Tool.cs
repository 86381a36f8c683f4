#nullable enable
using System;
using System.Collections.Generic;

namespace LibEngine
{
    /// <summary>Something that a reply may call.</summary>
    public sealed class Tool
    {
        /// <summary>A tool whose calls you act on yourself, with the JSON schema of its arguments.</summary>
        public Tool(string name, string description, string parametersJson) =>
            (Name, Description, ParametersJson) = (name, description, parametersJson);

        /// <summary>
        /// A function for RunToolsAsync, whose parameters give the schema. It may be async, and may take a
        /// CancellationToken.
        /// </summary>
        public Tool(string name, string description, Delegate function)
        {
            Function = new ToolFunction(function ?? throw new ArgumentNullException(nameof(function)), name);
            (Name, Description, ParametersJson) = (name, description, JsonWriter.Write(Function.Parameters.Schema));
        }

        public string Name { get; }

        public string Description { get; }

        public string ParametersJson { get; }

        internal ToolFunction? Function { get; }

        internal Dictionary<string, object?> ToJson() => new()
        {
            ["type"] = "function",
            ["function"] = new Dictionary<string, object?>
            {
                ["name"] = Name,
                ["description"] = Description,
                ["parameters"] = new RawJson(ParametersJson),
            },
        };
    }
}
