// A thread or a process may end just as the library needs its JavaScript.
import assert from "node:assert/strict";
import { execFileSync, fork } from "node:child_process";
import { once } from "node:events";
import { constants, mkdtempSync, rmSync } from "node:fs";
import { open } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { runModule } from "./tiny.js";

const WORKS = ["a load with a reader", "a load with a logger"];
const ENDINGS = ["its worker is terminated", "its worker exits", "its worker's process exits", "the process exits"];

/** Waits until the child has opened the pipe, whose reads then block until the result is closed. */
async function holdPipe(path, child) {
  for (;;) {
    try {
      return await open(path, constants.O_WRONLY | constants.O_NONBLOCK);
    } catch (error) {
      if (error.code !== "ENXIO" || child.exitCode !== null || child.killed) throw error;
      await sleep(10);
    }
  }
}

// The CUDA driver is a named pipe here, which stops a load between the model's header and its weights. It goes on once
// its thread has begun to end. The pauses make a fault show, and sound code passes whatever their lengths.
async function endMidway(context, work, ending) {
  const folder = mkdtempSync(join(tmpdir(), "libengine-"));
  context.after(() => rmSync(folder, { recursive: true }));
  const driver = join(folder, "libcuda.so.1");
  execFileSync("mkfifo", [driver]);
  const child = fork(new URL("ending.js", import.meta.url), [work, ending], {
    env: { ...process.env, LD_LIBRARY_PATH: folder },
    silent: true,
    timeout: 120_000,
    killSignal: "SIGKILL",
  });
  const outcome = Promise.all([once(child, "exit"), text(child.stdout), text(child.stderr)]);
  const pipe = await holdPipe(driver, child);
  rmSync(driver);
  child.send("end");
  await sleep(500);
  await pipe.close();
  const [[code, signal], stdout, stderr] = await outcome;
  assert.deepEqual({ code, signal, printed: stdout + stderr }, { code: 0, signal: null, printed: "" });
}

for (const work of WORKS) {
  for (const ending of ENDINGS) test(`${work} ends when ${ending}`, (context) => endMidway(context, work, ending));
}

for (const call of ["plan", "Engine.create"]) {
  test(`the process can exit within a read of ${call}`, async () => {
    const source = `import { Engine, plan } from "libengine";
      await ${call}({ modelReader: { byteCount: 1000, read: () => process.exit() } });`;
    assert.deepEqual(await runModule(source, { killSignal: "SIGKILL" }), { stdout: "", stderr: "" });
  });
}
