// A worker thread for lifetime.test.js, which never closes its engine.
import { readFileSync } from "node:fs";
import { parentPort, workerData as ending } from "node:worker_threads";
import { Engine, Workers } from "libengine";
import { model } from "./tiny.js";

function waitForTermination() {
  parentPort.postMessage("ready");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
}

const engine = await Engine.create({
  modelBytes: readFileSync(model),
  workers: new Workers({ threads: 3 }),
  ...(ending === "is terminated in a load" ? { onProgress: waitForTermination } : { logger: { info() {}, warn() {} } }),
});
await engine.generate({ prompt: "Hi", maxTokens: 1 });
if (ending === "throws") throw new Error("planned");
if (ending === "is terminated amid calls") {
  parentPort.postMessage("ready");
  for (;;) engine.stats();
}
if (ending === "is terminated in a reply") {
  engine.submit({ prompt: "Hi", ignoreEos: true, n: 64 });
  waitForTermination();
}
