// Messages, tools and calls. They are in the OpenAI shape, so their keys keep that spelling.
import type { Role } from "./types.js";

/** Offers these words, and takes any string: TypeScript widens the words in a list that has no declared type. */
type Suggested<Words extends string> = Words | (string & {});

/** A JSON schema, or a `Schema` that can give one. */
export type JsonSchema = object;

export interface ToolCall {
  id: string;
  type: "function";
  function: {
    name: string;
    /** A JSON object, as text. */
    arguments: string;
  };
}

export interface TextPart {
  type: Suggested<"text">;
  text: string;
}

export interface ChatMessage {
  role: Suggested<Role | "developer">;
  /** Only an assistant's message may lack it. */
  content?: string | readonly TextPart[] | null;
  name?: string;
  reasoning_content?: string;
  tool_calls?: readonly (Omit<ToolCall, "type"> & { type?: Suggested<"function"> })[];
  /** In a tool's message: the call that it answers. */
  tool_call_id?: string;
}

export interface ToolDefinition {
  type: Suggested<"function">;
  function: { name: string; description?: string; parameters?: JsonSchema; strict?: boolean };
}

/** Messages with their tools, and with variables for the chat template such as `enable_thinking`. */
export interface Chat {
  messages: readonly ChatMessage[];
  tools?: readonly ToolDefinition[];
  tool_choice?: Suggested<"auto" | "none" | "required"> | ToolDefinition;
  parallel_tool_calls?: boolean;
  [variable: string]: unknown;
}
