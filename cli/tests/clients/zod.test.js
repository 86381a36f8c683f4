// The schemas that zod 4 and zod 3 write for their common types are accepted, and they parse what the model replies.

import assert from "node:assert/strict";
import { test } from "node:test";
import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";
import { baseURL } from "./server.js";

/** Each type, and what the model is asked for. Some of that does not fit, so the grammar has to mend it. */
function typesOfBoth(z) {
  const tree = z.strictObject({ children: z.array(z.lazy(() => tree)).max(1) });
  const pets = [z.strictObject({ kind: z.literal("cat") }), z.strictObject({ kind: z.literal("dog"), old: z.boolean() })];
  return [
    [z.string().email(), "ann@mill.org"],
    [z.string().uuid(), "a UUID"],
    [z.string().url(), "https://mill.org"],
    [z.string().datetime(), "2024-03-05T09:30:00Z"],
    [z.string().date(), "2023-02-29"],
    [z.string().duration(), "PT2H"],
    [z.string().regex(/^(?=.*\d)(?!.*_)\w{4,8}$/), "secret"],
    [z.string().startsWith("a.").max(6), "b"],
    [z.tuple([z.enum(["red", "green"]), z.literal(7), z.number().int().positive()]), "[blue, 8, -3]"],
    [z.record(z.enum(["a", "b"]), z.boolean().nullable()), '{"a": true}'],
    [z.record(z.string(), z.number().gt(0).lt(1)), '{"a": 0.5}'],
    [z.union([z.number().multipleOf(0.25), z.array(z.number().min(10).multipleOf(7))]), "1.3"],
    [z.strictObject({ a: z.number().optional(), b: z.boolean().default(true) }), '{"a": 1}'],
    [z.discriminatedUnion("kind", pets), "a dog"],
    [tree, "an empty tree"],
  ];
}

async function faultOf(type, schema, wish) {
  const body = {
    messages: [{ role: "user", content: `Write as JSON: ${wish}` }],
    response_format: { type: "json_schema", json_schema: { name: "a", schema } },
    temperature: 0,
    max_tokens: 100,
  };
  const answer = await (await fetch(`${baseURL}/chat/completions`, { method: "POST", body: JSON.stringify(body) })).json();
  const choice = answer.choices?.[0];
  const parses = choice?.finish_reason === "stop" && type.safeParse(JSON.parse(choice.message.content)).success;
  return parses ? [] : [JSON.stringify({ schema, answer: choice ?? answer })];
}

async function assertAllParse(z, types, toSchema) {
  const faults = types.map(([value, wish]) => {
    const type = z.strictObject({ value });
    return faultOf(type, toSchema(type), wish);
  });
  assert.deepEqual((await Promise.all(faults)).flat(), []);
}

test("zod 4 parses the reply for each common type", async () => {
  const own = [
    [z4.iso.time(), "24:00"],
    [z4.iso.datetime({ local: true }), "2024-03-05 09:30"],
    [z4.ipv4(), "10.0.0.300"],
    [z4.hostname(), "mill.org"],
  ];
  await assertAllParse(z4, [...typesOfBoth(z4), ...own], z4.toJSONSchema);
});

test("zod 3 parses the reply for each common type", () => assertAllParse(z3, typesOfBoth(z3), zodToJsonSchema));

test("a zod object in place of its schema is refused", async () => {
  for (const z of [z3, z4]) {
    const type = z.object({ name: z.string() });
    assert.match((await faultOf(type, type, "Ann"))[0], /such as zod/);
  }
});
