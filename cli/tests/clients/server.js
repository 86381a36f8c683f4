// The server that scripts/test-server has started, with Granite 4.0 350M.

import assert from "node:assert/strict";
import { createOpenAI } from "@ai-sdk/openai";

assert.ok(process.env.LIBENGINE_URL, "LIBENGINE_URL is not set; run these tests with scripts/test-server");

export const baseURL = `${process.env.LIBENGINE_URL}/v1`;
export const provider = createOpenAI({ baseURL, apiKey: "unused" });
/** Settings for every call of the AI SDK. */
export const settings = { temperature: 0, maxRetries: 0, telemetry: { isEnabled: false } };
