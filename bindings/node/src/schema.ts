// The parts of Standard Schema and Standard JSON Schema that are used here, so that no validator is a dependency.

export interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type Verdict<Value> = { readonly value: Value; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

/** A schema that checks a value and can give its JSON schema, as those of zod do from 4.2 on. */
export interface Schema<Value = unknown> {
  readonly "~standard": {
    readonly validate: (value: unknown) => Verdict<Value> | Promise<Verdict<Value>>;
    readonly jsonSchema: { readonly input: (options: { readonly target: string }) => Record<string, unknown> };
  };
}

/** zod's objects drop the properties that they do not list, so their schemas allow any, and a model may write many. */
function closeObject(_: string, part: Record<string, unknown> | null): unknown {
  return part?.type === "object" && part.properties ? { additionalProperties: false, ...part } : part;
}

/** The JSON schema of what the model must write, which is the value before any default or transform. */
export function toJsonSchema(name: string, schema: Schema): object {
  const standard = schema?.["~standard"];
  if (!standard?.validate || !standard.jsonSchema) {
    throw new TypeError(`${name} must be a schema of zod 4.2 or later, or another Standard JSON Schema that validates`);
  }
  const json = JSON.stringify(standard.jsonSchema.input({ target: "draft-2020-12" }));
  // The objects in an `allOf` must allow each other's properties.
  return JSON.parse(json, json.includes('"allOf":') ? undefined : closeObject);
}

export async function validateJson<Value>(schema: Schema<Value>, json: string): Promise<Verdict<Value>> {
  let value: unknown;
  try {
    value = JSON.parse(json);
  } catch (error) {
    return { issues: [{ message: (error as SyntaxError).message }] };
  }
  return schema["~standard"].validate(value);
}

function describeIssue({ message, path = [] }: Issue): string {
  const keys = path.map((part) => String(typeof part === "object" ? part.key : part));
  return keys.length ? `${keys.join(".")}: ${message}` : message;
}

export function describeIssues(issues: readonly Issue[]): string {
  return issues.map(describeIssue).join("; ");
}
