// Vercel's AI SDK, as its documentation uses it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { generateText } from "ai";
import { provider, settings } from "./server.js";

const prompt = "What is the capital of France?";

test("the chat model answers", async () => {
  const { text } = await generateText({ ...settings, model: provider.chat("granite"), prompt });
  assert.match(text, /Paris/);
});
