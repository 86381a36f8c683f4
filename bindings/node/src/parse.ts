import type { Requester, RequestSettings } from "./requester.js";
import { describeIssues, toJsonSchema, validateJson, type Issue, type Schema } from "./schema.js";
import type { CallResult } from "./tools.js";
import type { Completion } from "./types.js";

export type ParseSettings = Omit<RequestSettings, "jsonSchema" | "regex" | "choices" | "lark" | "gbnf">;

/** The reply was cut short, it breaks the JSON schema, or the schema's own checks refuse it. */
export type ReplyFault = "cut" | "mismatch" | "invalid";

/** A reply that cannot be used. */
export class ReplyError extends Error {
  override readonly name = "ReplyError";
  readonly reason: ReplyFault;
  readonly completion: Completion;
  /** What the schema found, if the reason is "invalid". */
  readonly issues: readonly Issue[];
  /** From `runTools`: the calls of earlier replies. */
  readonly calls: CallResult[];

  /** @internal */
  constructor(
    reason: ReplyFault,
    completion: Completion,
    details: { issues?: readonly Issue[]; calls?: CallResult[] },
  ) {
    const { issues = [], calls = [] } = details;
    const messages = {
      cut: `the reply was cut short: its finish is "${completion.finish}"`,
      mismatch: `the reply does not fit its schema: ${completion.schemaError}`,
      invalid: `the reply is not valid: ${describeIssues(issues)}`,
    };
    super(messages[reason]);
    this.reason = reason;
    this.completion = completion;
    this.issues = issues;
    this.calls = calls;
  }
}

export function wasCut({ finish }: Completion): boolean {
  return finish !== "end_token" && finish !== "schema_mismatch";
}

export async function parse<Value>(
  requester: Requester,
  schema: Schema<Value>,
  request: ParseSettings,
): Promise<Value> {
  // A session's tools would let the model make a call in place of the answer.
  const jsonSchema = toJsonSchema("the schema", schema);
  const completion = await requester.generate({ toolChoice: "none", ...request, jsonSchema });
  if (wasCut(completion)) throw new ReplyError("cut", completion, {});
  if (completion.schemaError) throw new ReplyError("mismatch", completion, {});
  const verdict = await validateJson(schema, completion.text);
  if (verdict.issues) throw new ReplyError("invalid", completion, { issues: verdict.issues });
  return verdict.value;
}
