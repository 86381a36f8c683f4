// The model of bindings/tiny_gguf.py. Its weights are random, so tests steer it with grammars and biases.
import { execFile } from "node:child_process";
import { promisify } from "node:util";

export const model = process.env.LIBENGINE_TEST_GGUF;
export const END_TOKEN = 2;
export const tokenOf = (letter) => 3 + letter.charCodeAt(0);

/** Runs Node in a process of its own, and gives `stdout` and `stderr`. */
export function runNode(args, options = {}) {
  return promisify(execFile)(process.execPath, args, { timeout: 300_000, ...options });
}

/** The same for the source of a module, which finds the model's path in `process.argv[1]`. */
export function runModule(source, options) {
  return runNode(["--input-type=module", "-e", source, model], options);
}
