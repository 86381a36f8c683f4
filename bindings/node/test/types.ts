// Only compiled: what the types must infer, allow and refuse.
import { tool, type Engine, type ToolCall } from "libengine";
import { z } from "zod";

declare const engine: Engine;
const order = z.object({ count: z.int(), note: z.string().transform((note) => note.length) });

export const parsed: { count: number; note: number } = await engine.parse(order, {});
// @ts-expect-error The schema has no such property.
export const price = (await engine.parse(order, {})).price;

const buy = tool({ name: "buy", parameters: order, run: ({ count, note }) => count * note });
// @ts-expect-error The count is a number.
tool({ name: "sell", parameters: order, run: ({ count }) => count.toUpperCase() });
await engine.runTools({ tools: [buy, tool({ name: "wave", run: () => {} })] });

// Without a declared type, their roles and kinds are plain strings.
const messages = [{ role: "user", content: "Hi" }];
const tools = [{ type: "function", function: { name: "buy", parameters: order } }];
export const calls: ToolCall[] = (await engine.generate({ messages, tools })).toolCalls;
await engine.generate({ messages: { messages: [{ role: "assistant", tool_calls: calls }], enable_thinking: false } });
engine.session().setMessages((await engine.session().info()).messages);
// @ts-expect-error A message's text is its `content`.
await engine.generate({ messages: [{ role: "user", text: "Hi" }] });
