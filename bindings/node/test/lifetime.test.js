// What a program leaves open is freed all the same.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { Worker } from "node:worker_threads";
import { Engine } from "libengine";
import { model } from "./tiny.js";

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");
const threadCount = () => readdirSync("/proc/self/task").length;

async function eventually(isDone, failure) {
  for (let tries = 0; !isDone(); tries++) {
    assert.ok(tries < 3000, failure);
    await sleep(10);
  }
}

test("sessions that are dropped are closed, and others are not", async (context) => {
  const engine = await Engine.create({ model, threads: 1 });
  context.after(() => engine.close());
  const kept = engine.session();
  await engine.session().fork();
  await eventually(() => {
    collectGarbage();
    return engine.stats().sessions === 1;
  }, "a dropped session is still open");
  assert.equal(kept.status().turns, 0);
});

for (const ending of ["returns", "throws", "is terminated in a reply", "is terminated in a load"]) {
  test(`an engine's threads end with a worker that ${ending}`, async () => {
    const before = threadCount();
    const worker = new Worker(new URL("worker.js", import.meta.url), { workerData: ending });
    const errors = [];
    worker.on("error", (error) => errors.push(error.message));
    const ended = new Promise((resolve) => worker.on("exit", resolve));
    if (ending.startsWith("is terminated")) {
      await once(worker, "message");
      await worker.terminate();
    }
    await ended;
    assert.deepEqual(errors, ending === "throws" ? ["planned"] : []);
    await eventually(() => threadCount() <= before, "the engine's threads have outlived their worker");
  });
}

test("a worker loads through a reader, and can be terminated within a read", async () => {
  const before = threadCount();
  const worker = new Worker(new URL("reader-worker.js", import.meta.url));
  await once(worker, "message");
  await worker.terminate();
  await eventually(() => threadCount() <= before, "the engine's threads have outlived their worker");
});

// Each round is likely to land within koffi.
test("a worker can be terminated amid calls", async () => {
  for (let round = 0; round < 20; round++) {
    const worker = new Worker(new URL("worker.js", import.meta.url), { workerData: "is terminated amid calls" });
    await once(worker, "message");
    await sleep(5);
    await worker.terminate();
  }
});
