// A program for ending.test.js. It starts a load, and on a message from its parent ends the thread that loads.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { isMainThread, parentPort, Worker } from "node:worker_threads";
import koffi from "koffi";
import { Engine } from "libengine";
import { model } from "./tiny.js";

const HOLD_US = 1_500_000;
const [work, ending] = process.argv.slice(2);
const bytes = readFileSync(model);
const modelReader = { byteCount: bytes.length, read: (offset, length) => bytes.subarray(offset, offset + length) };
const start = {
  "a load with a reader": () => Engine.create({ modelReader }),
  "a load with a logger": () => Engine.create({ model, logger: { info() {}, warn() {} } }),
}[work];

const threadCount = () => readdirSync("/proc/self/task").length;
const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

async function runOnMainThread() {
  void start();
  await once(process, "message");
  block(HOLD_US / 1000);
  process.exit();
}

async function runInWorker() {
  const system = koffi.load(null);
  const addHook = system.func("int napi_add_env_cleanup_hook(void *env, void *hook, uintptr_t argument)");
  const usleep = system.symbol("usleep");
  void start();
  await once(parentPort, "message");
  // The last hook runs first. This one widens the gap between the event loop's last turn and the engine's release.
  addHook(koffi.node.env, usleep, HOLD_US);
  if (ending === "its worker exits") process.exit();
  parentPort.postMessage("ready");
  block(Infinity);
}

async function superviseWorker() {
  const before = threadCount();
  const worker = new Worker(new URL(import.meta.url), { argv: [work, ending] });
  worker.on("message", () => (ending === "its worker is terminated" ? worker.terminate() : process.exit()));
  process.once("message", (message) => worker.postMessage(message));
  await once(worker, "exit");
  for (let tries = 0; threadCount() > before; tries++) {
    assert.ok(tries < 3000, "the engine's threads have outlived their worker");
    await sleep(10);
  }
}

if (!isMainThread) await runInWorker();
else if (ending === "the process exits") await runOnMainThread();
else await superviseWorker();
