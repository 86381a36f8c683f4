// Hub names, against a hub on loopback that has the tiny model, and logs.
import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { Engine, fetchModel, plan } from "libengine";
import { model, runModule } from "./tiny.js";

const weights = readFileSync(model);
const listing = { sha: "a".repeat(40), siblings: [{ rfilename: "tiny-F32.gguf" }] };
const asked = [];
const hub = createServer(({ url, headers }, response) => {
  asked.push(url);
  if (url.includes("/missing/")) response.writeHead(404).end();
  else if (url.startsWith("/api/")) response.end(JSON.stringify(listing));
  else if (url.includes("/stalled/") && !headers.range) hub.emit("stalled", response);
  else response.end(weights);
});
await once(hub.listen(0, "127.0.0.1"), "listening");
const cache = mkdtempSync("hub-");
const endpoint = `http://127.0.0.1:${hub.address().port}`;
Object.assign(process.env, { HF_ENDPOINT: endpoint, HF_HOME: cache, HF_HUB_CACHE: cache, NO_PROXY: "127.0.0.1" });
delete process.env.HF_TOKEN;
delete process.env.HF_HUB_OFFLINE;
after(() => {
  hub.close();
  hub.closeAllConnections();
  rmSync(cache, { recursive: true });
});

function recorder() {
  const lines = [];
  return { lines, info: (line) => lines.push(`info: ${line}`), warn: (line) => lines.push(`warn: ${line}`) };
}

test("a hub name is downloaded once, with its progress and its notes", async () => {
  const [progress, logger] = [[], recorder()];
  const engine = await Engine.create({ model: "mock/tiny:F32", onDownload: (now) => progress.push(now), logger });
  await engine.close();
  assert.deepEqual(progress.at(-1), { file: "tiny-F32.gguf", bytes: weights.length, totalBytes: weights.length });
  assert.ok(logger.lines.includes("info: downloading tiny-F32.gguf"), logger.lines.join());
  asked.length = 0;
  assert.ok(readFileSync(await fetchModel("mock/tiny:F32")).equals(weights));
  assert.equal((await plan({ model: "mock/tiny:F32", draftModel: "mock/tiny/tiny-F32.gguf" })).layers, 4);
  assert.deepEqual(asked, []);
});

test("what cannot be fetched is an error, and a path is never sent to the hub", async () => {
  await assert.rejects(Engine.create({ model: "mock/missing" }), { code: "io", message: /mock\/missing.*404/ });
  asked.length = 0;
  await assert.rejects(Engine.create({ model: "./mock/none.gguf" }), { code: "io", message: /none\.gguf/ });
  await assert.rejects(Engine.create({ model: "mock/other:F32", slot: 1 }), TypeError);
  assert.deepEqual(asked, []);
});

test("a signal ends a download's process", async () => {
  const stop = new AbortController();
  const loading = Engine.create({ model: "mock/stalled:F32", signal: stop.signal });
  const [response] = await once(hub, "stalled");
  stop.abort(new Error("enough"));
  await Promise.all([assert.rejects(loading, /enough/), once(response, "close")]);
});

test("the library's messages reach the logger at their level", async () => {
  const logger = recorder();
  const { minimumBytes } = await plan({ model, device: "cpu" });
  const engine = await Engine.create({ model, draftModel: model, device: "cpu", ramBudgetBytes: minimumBytes, logger });
  await engine.close();
  assert.match(logger.lines.join("\n"), /^info: running .*\nwarn: .*does not fit the budget/);
  await assert.rejects(Engine.create({ model, logger: console.log }), /logger must have/);
});

test("without a logger, only NODE_DEBUG prints", async () => {
  const source = (repo) => `import { Engine } from "libengine"; await Engine.create({ model: "mock/${repo}:F32" });`;
  assert.deepEqual({ ...(await runModule(source("quiet"))) }, { stdout: "", stderr: "" });
  const { stderr } = await runModule(source("loud"), { env: { ...process.env, NODE_DEBUG: "libengine" } });
  assert.match(stderr, /LIBENGINE \d+: downloading tiny-F32.gguf\n(.*\n)*LIBENGINE \d+: running /);
});
