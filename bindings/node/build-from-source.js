// Builds the library and engine-cli into `dist`. npm runs it when the package is installed from a git URL.
import { spawnSync } from "node:child_process";
import { copyFileSync, mkdirSync } from "node:fs";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("../..", import.meta.url));
const dist = fileURLToPath(new URL("dist", import.meta.url));
const BUILD = "build --release --locked -p engine -p engine-cli --message-format=json-render-diagnostics";
const PRODUCTS = [/^(libengine\.(so|dylib)|engine\.dll)$/, /^engine-cli(\.exe)?$/];

function fail(message) {
  console.error(`libengine: ${message}`);
  process.exit(1);
}

/** Gives the path of every file that cargo reports. */
function build() {
  const options = { cwd: root, stdio: ["ignore", "pipe", "inherit"], encoding: "utf8", maxBuffer: Infinity };
  const { error, status, stdout } = spawnSync("cargo", BUILD.split(" "), options);
  if (error?.code === "ENOENT") {
    fail(
      "an install from git builds the library, and cargo is not on the PATH. " +
        "Install Rust (https://rustup.rs) and a C compiler, or install the built npm tarball.",
    );
  }
  if (status !== 0) fail(`cargo could not build the library${error ? `: ${error.message}` : ""}`);
  const messages = stdout.split("\n").filter((line) => line.startsWith("{"));
  return messages.flatMap((line) => JSON.parse(line).filenames ?? []);
}

const built = build();
mkdirSync(dist, { recursive: true });
for (const product of PRODUCTS) {
  const path = built.find((each) => product.test(basename(each)));
  if (!path) fail(`cargo has built no file that matches ${product}`);
  copyFileSync(path, join(dist, basename(path)));
}
