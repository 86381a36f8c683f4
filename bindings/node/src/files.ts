// Finds the library and `engine-cli`, which the system must read from real files, wherever this code has been moved.
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

// A bundle in CommonJS has no `import.meta`.
const ownFile = import.meta.url ? fileURLToPath(import.meta.url) : __filename;
const ASAR = /\.asar(?=[\\/])/;

/** The folder of this code, and then that of the installed package, which differs if this code is in a bundle. */
function folders(): string[] {
  try {
    return [dirname(ownFile), dirname(createRequire(ownFile).resolve("libengine"))];
  } catch {
    return [dirname(ownFile)];
  }
}

/** Gives the path in an environment variable, or else that of one of the package's files. */
export function findFile(name: string, variable: string): string {
  const chosen = process.env[variable];
  if (chosen) return chosen;
  // Electron keeps the files that it leaves out of an archive in a folder beside it.
  const paths = [...new Set(folders())].map((folder) => join(folder, name).replace(ASAR, ".asar.unpacked"));
  const found = paths.find((path) => existsSync(path));
  if (found) return found;
  const remedy = ASAR.test(ownFile)
    ? `It cannot be used from inside an asar archive: unpack it, as with asarUnpack: ["**/${name}"]`
    : `In a bundle, mark libengine as external or put ${name} from its dist folder beside the bundle`;
  throw new Error(`libengine cannot find ${paths.join(" or ")}. ${remedy}, or set ${variable} to its path.`);
}
