import { createInterface } from "node:readline";
import { Engine } from "libengine";

const engine = await Engine.create({ model: process.argv[2], quantize: "q8_0", speculation: "off" });

async function run(tokens, maxTokens) {
  const reply = engine.stream({ tokens, maxTokens, temperature: 0, ignoreEos: true });
  for await (const text of reply) void text;
  return (await reply.completion).tokens.length;
}

for await (const line of createInterface(process.stdin)) {
  const [count, length, maxTokens, ...tokens] = line.split(" ").map(Number);
  const made = await Promise.all(Array.from({ length: count }, () => run(tokens.splice(0, length), maxTokens)));
  console.log(String(made.reduce((sum, more) => sum + more)));
}
