import { Engine } from "libengine";

const engine = await Engine.create({ model: process.argv[2] });
const request = { userMessage: "What is the capital of France?", maxTokens: 64, temperature: 0 };
for await (const text of engine.stream(request)) process.stdout.write(text);
console.log();
