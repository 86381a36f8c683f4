// Functions as tools: how one is declared to the model, and how one call of it is answered.
import type { ToolCall, ToolDefinition } from "./chat.js";
import { describeIssues, toJsonSchema, validateJson, type Schema } from "./schema.js";

export interface Tool<Arguments = unknown> {
  name: string;
  /** Tells the model what the tool is for. */
  description?: string;
  /** The schema of an object. Unset: the tool takes no arguments. */
  parameters?: Schema<Arguments>;
  /** The model gets a string as it is, and any other result as JSON. The signal is the request's. */
  run(args: Arguments, context: { signal?: AbortSignal }): unknown;
}

/** A call that the model made, and what came of it. */
export interface CallResult {
  id: string;
  name: string;
  /** As the function got them, or as the model wrote them if they were refused. */
  arguments: unknown;
  /** What the function gave. */
  result?: unknown;
  /** Why the function was not run, as the model was told. */
  refusal?: string;
}

const NO_PARAMETERS = { type: "object", properties: {}, additionalProperties: false };

/** Gives `run` the type of its arguments, from `parameters`. */
export function tool<Arguments = Record<string, never>>(declared: Tool<Arguments>): Tool<Arguments> {
  return declared;
}

export function define({ name, description, parameters, run }: Tool): ToolDefinition {
  if (typeof run !== "function") throw new TypeError(`the tool ${name} needs a function as run`);
  const schema = parameters ? toJsonSchema(`the parameters of ${name}`, parameters) : NO_PARAMETERS;
  return { type: "function", function: { name, description, parameters: schema } };
}

export function refuse(call: CallResult, why: string): void {
  call.refusal = `The arguments are not valid: ${why}`;
}

/** Gives a call with checked arguments, or with a refusal. */
export async function check({ id, function: called }: ToolCall, { parameters }: Tool): Promise<CallResult> {
  const call: CallResult = { id, name: called.name, arguments: JSON.parse(called.arguments) };
  if (!parameters) return call;
  const verdict = await validateJson(parameters, called.arguments);
  if (verdict.issues) refuse(call, describeIssues(verdict.issues));
  else call.arguments = verdict.value;
  return call;
}

export function resultText({ refusal, result }: CallResult): string {
  return refusal ?? (typeof result === "string" ? result : (JSON.stringify(result) ?? "null"));
}
