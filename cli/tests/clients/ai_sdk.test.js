// Vercel's AI SDK, as its documentation uses it. Calling the provider itself gives a model of /v1/responses.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { provider, settings } from "./server.js";

const question = { role: "user", content: "What is the capital of France?" };
const tools = {
  get_weather: tool({
    description: "Gets the weather in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: () => "Hail",
  }),
};

test("the default model answers, and reads its own answer in the next turn", async () => {
  const model = provider("granite");
  const first = await generateText({ ...settings, model, messages: [question] });
  assert.match(first.text, /Paris/);

  // By default the SDK sends a reference in place of the answer.
  const messages = [question, ...first.response.messages, { role: "user", content: "And of Italy?" }];
  const second = await generateText({ ...settings, model, messages });
  const providerOptions = { openai: { store: false } };
  const spelledOut = await generateText({ ...settings, model, messages, providerOptions });
  assert.match(second.text, /Rome/);
  assert.equal(second.usage.inputTokens, spelledOut.usage.inputTokens);
});

test("the default model fills a zod schema", async () => {
  const output = Output.object({ schema: z.object({ city: z.enum(["Rome", "Paris"]) }) });
  const result = await generateText({ ...settings, model: provider("granite"), messages: [question], output });
  assert.deepEqual(result.output, { city: "Paris" });
});

for (const [name, model] of Object.entries({ default: provider("granite"), chat: provider.chat("granite") })) {
  test(`the ${name} model streams a call, and then an answer from its result`, async () => {
    const prompt = "What is the weather in Rome?";
    const result = streamText({ ...settings, model, prompt, tools, stopWhen: stepCountIs(2), maxOutputTokens: 32 });
    const parts = await Array.fromAsync(result.fullStream);
    const ofType = (type) => parts.filter((part) => part.type === type);
    assert.deepEqual(ofType("error"), []);
    const deltas = ofType("tool-input-delta").map((part) => part.delta);
    assert.deepEqual(JSON.parse(deltas.join("")), { city: "Rome" });
    assert.match(await result.text, /hail/i);
  });
}
