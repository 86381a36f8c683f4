// The installed package: its types' comments, and its files once a bundler has moved its code.
import assert from "node:assert/strict";
import { copyFileSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { after, test } from "node:test";
import { build } from "esbuild";
import { model, runNode } from "./tiny.js";

const dist = resolve("node_modules/libengine/dist");
const contents = `import { Engine } from "libengine";
  Engine.create({ model: process.argv[2] }).then(async (engine) => console.log((await engine.info()).layers));`;
// It has koffi, which is a native addon and cannot be bundled, but not libengine.
const elsewhere = mkdtempSync(join(tmpdir(), "bundle-"));
mkdirSync(join(elsewhere, "node_modules"));
symlinkSync(resolve("node_modules/koffi"), join(elsewhere, "node_modules/koffi"));
after(() => rmSync(elsewhere, { recursive: true }));

/** Writes the bundle, and gives what it prints. */
async function runBundle(outfile) {
  const format = outfile.endsWith(".cjs") ? "cjs" : "esm";
  const stdin = { contents, resolveDir: resolve(".") };
  await build({ stdin, outfile, format, bundle: true, platform: "node", external: ["koffi"], logLevel: "error" });
  return (await runNode([outfile, model])).stdout;
}

async function needsLibraryAt(bundle, path, remedy) {
  await assert.rejects(runBundle(bundle), ({ stderr }) => {
    assert.match(stderr, remedy);
    return stderr.includes(`cannot find ${path}`);
  });
  mkdirSync(dirname(path), { recursive: true });
  copyFileSync(join(dist, "libengine.so"), path);
  assert.equal(await runBundle(bundle), "4\n");
}

test("a bundle finds the library in the installed package", async () => {
  assert.equal(await runBundle("bundles/app.mjs"), "4\n");
  assert.equal(await runBundle("bundles/app.cjs"), "4\n");
});

test("a bundle without the package says where the library goes", async () => {
  await needsLibraryAt(join(elsewhere, "app.mjs"), join(elsewhere, "libengine.so"), /Error: .*beside the bundle/);
});

// Electron shows an archive to its scripts as a folder of this name.
test("code in an asar archive looks among the unpacked files", async () => {
  const unpacked = join(elsewhere, "app.asar.unpacked/out/libengine.so");
  await needsLibraryAt(join(elsewhere, "app.asar/out/app.cjs"), unpacked, /Error: .*asarUnpack/);
});

test("the types' comments have the binding's names and defaults", () => {
  const types = readFileSync(join(dist, "types.d.ts"), "utf8");
  const ofOpenAi = /OpenAI's `tools`, `tool_choice` and\s+(\* )?`parallel_tool_calls`/;
  assert.deepEqual(
    types.replace(ofOpenAi, "").match(/ENGINE_\w+|engine_\w+|Engine[A-Z]\w+|NULL|Flag|`\w+_\w+`/g),
    null,
  );
  assert.match(types, /Unset: 100\. \*\/\s+backgroundDutyPercent\?/);
  assert.match(types, /unless `modelReadOnce` is set/);
});
