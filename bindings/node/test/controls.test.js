// Pausing, threads, shared workers and readers. Run by scripts/test-hosts, on the model of bindings/tiny_gguf.py.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Engine, gpus, plan, Workers } from "libengine";

const model = process.env.LIBENGINE_TEST_GGUF;
const bytes = readFileSync(model);
const request = { tokens: [1, 50, 60], maxTokens: 8, ignoreEos: true, seed: 1, logprobs: true };
const answer = async (engine) => (await engine.generate(request)).logprobs;
const first = await Engine.create({ model, threads: 1 });
const expected = await answer(first);
await first.close();

async function create(context, settings) {
  const engine = await Engine.create(settings);
  context.after(() => engine.close());
  return engine;
}

test("a paused engine waits, and still cancels", async (context) => {
  const engine = await create(context, { model, threads: 1 });
  engine.pause();
  const reply = engine.submit(request);
  const unwanted = engine.submit(request);
  unwanted.cancel();
  assert.equal((await unwanted.completion).finish, "cancelled");
  assert.equal(await Promise.race([reply.completion, sleep(250, "waiting")]), "waiting");
  assert.deepEqual([engine.stats().isPaused, engine.stats().batches], [true, 0]);
  engine.setThreads(3);
  engine.setBackgroundDuty(50);
  engine.resume();
  assert.deepEqual((await reply.completion).logprobs, expected);
  const { isPaused, threads, backgroundDutyPercent } = engine.stats();
  assert.deepEqual([isPaused, threads, backgroundDutyPercent], [false, 3, 50]);
  assert.throws(() => engine.setBackgroundDuty(0), RangeError);
});

test("engines share workers that are closed first", async (context) => {
  const workers = new Workers({ threads: 3, priority: "low" });
  const engines = [await create(context, { model, workers }), await create(context, { model, workers })];
  workers.close();
  workers.close();
  assert.deepEqual(await Promise.all(engines.map(answer)), [expected, expected]);
  assert.equal(engines[0].stats().threads, 3);
  await assert.rejects(Engine.create({ model, workers }), /destroyed/);
  assert.throws(() => new Workers({ cpus: [5000] }), /processor 5000/);
});

test("a model loads through a reader, which is not called afterwards", async (context) => {
  let isLoading = true;
  const read = (offset, length) => {
    assert.ok(isLoading);
    return bytes.subarray(offset, offset + Math.min(length, 10_000));
  };
  const modelReader = { byteCount: bytes.length, read };
  assert.equal((await plan({ modelReader })).layers, 4);
  const engine = await create(context, { modelReader });
  isLoading = false;
  await assert.rejects(engine.evictLayers(0, 1, "file"), /model_read_once/);
  assert.deepEqual(await answer(engine), expected);
});

test("a reader's fault ends the load, and so does a signal", async () => {
  const load = (read, signal) => Engine.create({ modelReader: { byteCount: bytes.length, read }, signal });
  const cause = new Error("the disc is out");
  const unplugged = () => {
    throw cause;
  };
  await assert.rejects(load(unplugged), { code: "io", cause });
  await assert.rejects(
    load(() => bytes),
    /but was asked for/,
  );
  const stop = new AbortController();
  const slow = (offset) => {
    stop.abort();
    return bytes.subarray(offset, offset + 1);
  };
  await assert.rejects(load(slow, stop.signal), { name: "AbortError" });
});

// scripts/test-hosts gives the machine a card that is too old.
test("GPUs are listed and chosen", async () => {
  const [{ device, index, kind, unusableReason }] = await gpus();
  assert.deepEqual([device, index, kind], ["cuda", 0, "discrete"]);
  assert.match(unusableReason, /6\.1/);
  await assert.rejects(Engine.create({ model, device, deviceIndex: 3 }), /no CUDA device 3/);
});
