// A worker thread for lifetime.test.js, which checks loads through a reader. They take another path in a worker.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { parentPort } from "node:worker_threads";
import { Engine } from "libengine";
import { model } from "./tiny.js";

const bytes = readFileSync(model);
const readAll = (offset, length) => bytes.subarray(offset, offset + length);
const load = (read, settings) => Engine.create({ modelReader: { byteCount: bytes.length, read }, ...settings });

const shares = [];
const engine = await load(readAll, { onProgress: (share) => shares.push(share) });
assert.ok(shares[0] < 1 && shares.at(-1) === 1, shares.join());
await engine.generate({ prompt: "Hi", maxTokens: 1 });

const cause = new Error("planned");
const fail = () => {
  throw cause;
};
await assert.rejects(load(fail), { code: "io", cause });
await assert.rejects(load(readAll, { onProgress: fail }), cause);

const stop = new AbortController();
let reads = 0;
const abort = (offset) => {
  reads++;
  stop.abort();
  return readAll(offset, 1);
};
await assert.rejects(load(abort, { signal: stop.signal }), { name: "AbortError" });
assert.equal(reads, 1);

await load(() => {
  parentPort.postMessage("ready");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
});
