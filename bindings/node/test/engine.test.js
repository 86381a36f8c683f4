// Run by scripts/test-hosts on the installed tarball, with SmolLM2-135M and what transformers gives for it.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFileSync, rmSync } from "node:fs";
import { after, test } from "node:test";
import { setImmediate as turn } from "node:timers/promises";
import { promisify } from "node:util";
import { Engine, EngineError, plan } from "libengine";

const model = process.env.LIBENGINE_TEST_MODEL;
const reference = JSON.parse(readFileSync(process.env.LIBENGINE_TEST_REFERENCE, "utf8"));
const question = { messages: reference.messages, temperature: 0 };
const endless = { prompt: "Once upon a time", ignoreEos: true };
const engine = await Engine.create({ model });
after(() => engine.close());

async function collect(reply) {
  const pieces = [];
  for await (const text of reply) pieces.push(text);
  return pieces;
}

test("a completion matches transformers", async () => {
  const done = await engine.generate({ ...question, logprobs: true, seed: 2n ** 63n });
  assert.deepEqual([done.text, done.tokens, done.finish], [reference.text, reference.tokens, "end_token"]);
  assert.deepEqual(done.promptTokens, reference.prompt_tokens);
  reference.logprobs.forEach((theirs, index) => assert.ok(Math.abs(done.logprobs[index] - theirs) < 0.1));
});

test("streams each get their own reply", async () => {
  const words = await Promise.all(reference.tokens.map((token) => engine.detokenize([token])));
  const counts = [1, 2, 3, 4, 5, 6, 7];
  const streamed = await Promise.all(counts.map((maxTokens) => collect(engine.stream({ ...question, maxTokens }))));
  assert.deepEqual(
    streamed,
    counts.map((count) => words.slice(0, count)),
  );
  assert.deepEqual(await collect(engine.submit(question)), [reference.text]);
});

test("the event loop turns while a reply runs, and a signal ends it", async () => {
  const controller = new AbortController();
  const reply = engine.stream({ ...endless, signal: controller.signal });
  while (reply.status().generatedTokens < 3) await turn();
  controller.abort(new Error("enough"));
  await assert.rejects(collect(reply), /enough/);
  await assert.rejects(engine.generate({ ...question, signal: controller.signal }), /enough/);
  const cancelled = engine.submit(endless);
  cancelled.cancel();
  assert.equal((await cancelled.completion).finish, "cancelled");
});

test("leaving a loop cancels and frees the session", async () => {
  const session = engine.session();
  for await (const text of session.stream({ ...question, ignoreEos: true })) if (text) break;
  assert.equal((await session.generate(question)).text, reference.text);
  await session.close();
});

test("sessions fork, rewind and restore", async () => {
  const session = engine.session();
  await session.generate(question);
  await session.saveFile("模型 é");
  const saved = await session.save({ withKv: true });
  for (const copy of [
    await session.fork(),
    await engine.restoreSession(saved),
    await engine.restoreSession("模型 é"),
  ]) {
    assert.deepEqual((await copy.info()).messages, [
      ...reference.messages,
      { role: "assistant", content: reference.text },
    ]);
    await copy.rewind(0);
    assert.equal((await copy.info()).turns, 0);
    await copy.close();
  }
  rmSync("模型 é");
  await session.close();
  assert.equal(engine.stats().sessions, 0);
});

test("dialogue is interrupted, edited and saved together", async () => {
  const mara = engine.session({ systemMessage: "Be rude.", temperature: 0, maxTokens: 3 });
  const reply = mara.stream({ userMessage: "Who goes there?", maxTokens: 500, ignoreEos: true });
  mara.interrupt("A fr🐉");
  assert.deepEqual([(await reply.completion).finish, mara.message(-1).text], ["cancelled", "A fr🐉"]);
  mara.setSystemMessage("Be kind.");
  mara.setStateMessage("It is dusk.");
  mara.addMessage("user", "Boo.");
  mara.editMessage(-1, "Bah.");
  mara.removeMessages(1, 2);
  const messages = [
    { role: "system", content: "Be kind." },
    { role: "user", content: "Bah." },
  ];
  const whole = await engine.generate({ messages, stateMessage: "It is dusk.", temperature: 0, maxTokens: 3 });
  assert.deepEqual((await mara.generate({})).tokens, whole.tokens);
  assert.throws(() => mara.message(3), /no message 3/);

  const other = engine.session();
  other.setMessages(messages);
  const saved = await engine.saveSessions([mara, other], { withKv: true });
  await engine.saveSessions([other], { path: "村 é" });
  const restored = [...(await engine.restoreSessions(saved)), ...(await engine.restoreSessions("村 é"))];
  rmSync("村 é");
  assert.ok(restored.every((each) => typeof each.id === "number"));
  assert.deepEqual(
    restored.map((each) => each.status().messageCount),
    [3, 2, 2],
  );
  assert.deepEqual((await restored[0].generate({ regenerate: true })).tokens, whole.tokens);
  assert.deepEqual(await engine.restoreSessions(await engine.saveSessions([])), []);
  await Promise.all([mara, other, ...restored].map((each) => each.close()));
});

test("text and lists cross whole, however many calls wait", async () => {
  const texts = ["", "a\0b 🐉 안녕", ...Array.from({ length: 600 }, (_, index) => `${index}`)];
  assert.deepEqual(await Promise.all(texts.map(async (text) => engine.detokenize(await engine.tokenize(text)))), texts);
  for (const stop of ["Paris", ["🐉", "Paris"]]) {
    const done = await engine.generate({ tokens: reference.prompt_tokens, temperature: 0, stop });
    assert.deepEqual([done.text, done.finish], ["The capital of France is ", "stop_string"]);
  }
  const { embedding } = await engine.generate({ prompt: "ferry", pooling: "mean" });
  assert.ok(embedding.length === 576 && Math.abs(Math.hypot(...embedding) - 1) < 1e-4);
});

// The scores are transformers', from tests/fixtures/minilm.json.
test("a reranker scores documents", async (context) => {
  const reranker = await Engine.create({ model: process.env.LIBENGINE_TEST_RERANKER });
  context.after(() => reranker.close());
  const documents = ["Mara lost a silver ring at the spring fair.", "The miller owes the innkeeper twelve coins."];
  const { relevance } = await reranker.generate({ prompt: "Who is in debt?", documents, truncate: true });
  assert.equal(relevance.map((score) => score.toFixed(1)).join(), "-11.2,-6.5");
});

test("constraints, tools and scores cross", async () => {
  const properties = { city: { enum: ["Paris"] } };
  const jsonSchema = { type: "object", properties, required: ["city"], additionalProperties: false };
  assert.deepEqual(JSON.parse((await engine.generate({ ...question, jsonSchema })).text), { city: "Paris" });
  const tools = [{ type: "function", function: { name: "visit", parameters: jsonSchema } }];
  const done = await engine.generate({ ...question, tools, toolChoice: "required", parallelToolCalls: false });
  assert.equal(done.toolCalls[0].function.name, "visit");
  assert.deepEqual([done.toolNames, JSON.parse(done.toolArguments[0])], [["visit"], { city: "Paris" }]);
  const calling = engine.submit({ ...question, tools, toolName: "visit", streamToolCalls: true });
  let streamed = "";
  for await (const piece of calling.pieces()) streamed += piece.call.name === "visit" ? piece.text : "?";
  assert.deepEqual((await calling.completion).toolArguments, [streamed]);
  for await (const text of calling) assert.fail(text);
  const { scores } = await engine.generate({ ...question, continuations: ["No", reference.text] });
  assert.ok(Math.abs(scores[1] - reference.logprobs.slice(0, -1).reduce((sum, more) => sum + more)) < 0.2);
});

test("a mismatch crosses, and a library's schema object is converted or refused", async () => {
  const twice = { type: "array", items: { const: 1 }, minItems: 2, maxItems: 2, contains: true, maxContains: 1 };
  const done = await engine.generate({ ...question, jsonSchema: twice });
  assert.deepEqual([done.finish, done.schemaError.startsWith("json_schema: ")], ["schema_mismatch", true]);
  const standard = { "~standard": { vendor: "any", jsonSchema: { input: () => ({ const: 7 }) } } };
  assert.equal((await engine.generate({ ...question, jsonSchema: standard })).text, "7");
  const older = { _def: { typeName: "ZodObject" } };
  await assert.rejects(engine.generate({ ...question, jsonSchema: older }), /such as zod/);
});

test("banned phrases and stop tokens cross", async () => {
  const { text } = await engine.generate({ ...question, maxTokens: 12, bannedPhrases: ["rome", "PARIS"] });
  assert.ok(text.startsWith("The capital of France is ") && !text.includes("Paris"), text);
  const stopped = await engine.generate({ ...question, stopTokenIds: [reference.tokens[1]], maxReasoningTokens: 0 });
  assert.equal(stopped.text, "The");
});

test("biases, alternatives and several replies cross", async () => {
  const { topTokens } = await engine.generate({ ...question, topLogprobs: 3, speculation: "lookup" });
  assert.deepEqual(
    topTokens.map((row) => row.length === 3 && row[0]),
    reference.tokens,
  );
  const biased = await engine.generate({ ...question, maxTokens: 1, logitBias: { [reference.tokens[0]]: -Infinity } });
  assert.deepEqual(biased.tokens, [topTokens[0][1]]);
  const reply = engine.stream({ prompt: "Once", n: 3, seed: 1, maxTokens: 6, ignoreEos: true });
  const texts = ["", "", ""];
  for await (const piece of reply.pieces()) texts[piece.reply] += piece.text;
  const done = await reply.completion;
  assert.deepEqual(
    [done, ...done.others].map(({ text }) => text),
    texts,
  );
  assert.equal((await collect(reply)).join(""), texts[0]);
});

test("bad settings are named", () => {
  for (const [type, setting] of [
    [TypeError, { maxToken: 1 }],
    [TypeError, { systemMessage: 7 }],
    [RangeError, { maxTokens: 1.5 }],
    [RangeError, { maxTokens: -1 }],
    [RangeError, { tokens: [-1] }],
    [RangeError, { pooling: "median" }],
    [EngineError, { temperature: -2 }],
  ]) {
    const isRight = (error) => error instanceof type && error.message.includes(Object.keys(setting)[0]);
    assert.throws(() => engine.submit({ prompt: "Hi", ...setting }), isRight);
  }
});

test("failures carry their kind", async () => {
  const cut = new Uint8Array([71, 71, 85, 70, 3, 0, 0, 0]);
  await assert.rejects(collect(engine.stream({ messages: [{ role: 7 }] })), { code: "invalid_argument" });
  await assert.rejects(Engine.create({ model: "no-such-model" }), { code: "io" });
  await assert.rejects(Engine.create({ modelBytes: cut }), { code: "bad_file" });
  await assert.rejects(engine.loadAdapter(cut), { code: "bad_file" });
  await assert.rejects(engine.setBudget({ ramBytes: 1 }), { code: "out_of_memory" });
  await assert.rejects(Engine.create({ model, signal: AbortSignal.timeout(0) }), { name: "TimeoutError" });
});

test("the model is described", async () => {
  const info = await engine.info();
  assert.deepEqual([info.architecture, info.layers, info.hasChatTemplate], ["llama", 30, true]);
  assert.equal((await plan({ model, slots: 3, hostLayers: "cpu" })).slots, 3);
});

test("closing ends what is left", async () => {
  const shares = [];
  const second = await Engine.create({ model, onProgress: (share) => shares.push(share) });
  const unfinished = second.submit(endless);
  await second.close();
  await assert.rejects(unfinished.completion, /closed/);
  assert.equal(shares.at(-1), 1);
});

test("a program exits by itself when idle, and on demand in the middle of a reply", async () => {
  for (const ending of [
    "await e.generate({ prompt: 'Hi', maxTokens: 1 })",
    `e.submit(${JSON.stringify(endless)}); process.exit()`,
  ]) {
    const code = `import { Engine } from "libengine"; const e = await Engine.create({ model: process.argv[1] }); ${ending}`;
    const ended = await promisify(execFile)(process.execPath, ["--input-type=module", "-e", code, model], {
      timeout: 300_000,
    });
    assert.equal(ended.stdout + ended.stderr, "");
  }
});
