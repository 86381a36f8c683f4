// Loads the library and calls it.
import { constants } from "node:os";
import { promisify } from "node:util";
import koffi from "koffi";
import { findFile } from "./files.js";
import { ABI_VERSION, CHOICES, FUNCTIONS } from "./generated.js";
import { newOutput, readOutput, structs, type Address, type Raw, type Struct, type StructName } from "./memory.js";
import type { ErrorCode } from "./types.js";

export type { Address, StructName };
export type FunctionName = keyof typeof FUNCTIONS;

export const UNSET = 2n ** 64n - 1n;

const file = process.platform === "win32" ? "engine.dll" : `libengine${koffi.extension}`;
const path = findFile(file, "LIBENGINE_LIBRARY");

function load() {
  try {
    return koffi.load(path);
  } catch (cause) {
    throw new Error(`libengine cannot load ${path}: ${(cause as Error).message}`, { cause });
  }
}

/** @internal */
export const library = load();
// koffi unloads its libraries as Node ends, even under an open engine's threads. A second reference stays.
if (process.platform === "win32") koffi.load("kernel32.dll").func("void *LoadLibraryW(str16)")(path);
else koffi.load(null).func("void *dlopen(const char *, int)")(path, constants.dlopen.RTLD_NOW);
if (library.func("uint32_t engine_abi_version()")() < ABI_VERSION) {
  throw new Error(`${path} is older than this package, which needs ABI version ${ABI_VERSION}`);
}

function structOf(input: string): Struct | undefined {
  return structs[input.replace("inout ", "") as StructName];
}

/** @internal */
export const functions = Object.fromEntries(
  Object.entries(FUNCTIONS).map(([name, [result, inputs, outputs]]) => {
    const parameters = [...inputs.map((input) => (structOf(input) ? "void *" : input)), ...outputs.map(() => "void *")];
    return [name, library.func(name, result, parameters)];
  }),
) as Record<FunctionName, ReturnType<typeof library.func>>;

/** A newer library may give a value that has no name here. */
export function choiceName(group: string, value: number): string {
  return Object.keys(CHOICES[group]).find((name) => CHOICES[group][name] === value) ?? String(value);
}

/** A refused call or a failed request. `code` tells its kind, such as "queue_full". */
export class EngineError extends Error {
  override readonly name = "EngineError";
  readonly code: ErrorCode;

  constructor(status: number, message: string) {
    super(message);
    this.code = choiceName("ERROR", status) as ErrorCode;
  }
}

const RANGES: Record<string, [number, bigint | number]> = {
  uint64_t: [0, UNSET],
  int64_t: [Number.MIN_SAFE_INTEGER, Number.MAX_SAFE_INTEGER],
  uint32_t: [0, 2 ** 32 - 1],
  int32_t: [-(2 ** 31), 2 ** 31 - 1],
};

/** koffi would wrap or round a number that its type cannot hold. */
export function fitting(name: string, type: string, value: unknown): unknown {
  if (typeof value !== "number" && typeof value !== "bigint") throw new TypeError(`${name} must be a number`);
  const range = RANGES[type];
  if (range && !(Number.isInteger(Number(value)) && value >= range[0] && value <= range[1])) {
    throw new RangeError(`${name} cannot be ${value}`);
  }
  return value;
}

/** One call's arguments as koffi takes them. It keeps what they point to reachable until the call is concluded. */
class Invocation {
  readonly args: unknown[];
  readonly #inputs: unknown[];
  readonly #inputTypes: readonly string[];
  readonly #outputTypes: readonly string[];
  readonly #outputs: Buffer[];

  /** With `into`, the first output is written at that address. */
  constructor(name: FunctionName, inputs: unknown[], into?: Address) {
    [, this.#inputTypes, this.#outputTypes] = FUNCTIONS[name];
    this.#inputs = inputs;
    this.#outputs = this.#outputTypes.map(newOutput);
    const packed = this.#inputTypes.map((type, index) => {
      if (type in RANGES) return fitting(`an argument of ${name}`, type, inputs[index]);
      return structOf(type)?.pack(inputs[index] as Raw) ?? inputs[index];
    });
    this.args = [...packed, ...this.#outputs];
    if (into) this.args[packed.length] = into;
  }

  /** Gives the function's outputs, or throws its error. */
  conclude<Outputs>(status: unknown): Outputs {
    const outputs = this.#outputTypes.map((type, index) => readOutput(type, this.#outputs[index]));
    const error = outputs.pop();
    if (status !== 0) {
      const message = koffi.decode.string(error);
      functions.engine_free(error);
      throw new EngineError(status as number, message);
    }
    this.#inputTypes.forEach((type, index) => {
      if (!type.startsWith("inout ")) return;
      Object.assign(this.#inputs[index] as Raw, structOf(type)?.unpack(this.args[index] as Buffer));
    });
    return outputs as Outputs;
  }
}

/** For calls that return at once. Gives the function's outputs, or throws its error. */
export function call<Outputs = []>(name: FunctionName, ...inputs: unknown[]): Outputs {
  const invocation = new Invocation(name, inputs);
  return invocation.conclude(functions[name](...invocation.args));
}

/** The same for a function with one output, which it writes at this address. */
export function callInto(output: Address, name: FunctionName, ...inputs: unknown[]): void {
  const invocation = new Invocation(name, inputs, output);
  invocation.conclude(functions[name](...invocation.args));
}

// koffi throws once 256 calls are queued, and Node has four threads for them and for its own files.
const MOST_CALLS = 2;
let calls = 0;
const queued: (() => void)[] = [];

/** For calls that may block, which run on Node's thread pool. */
export async function callAsync<Outputs = []>(name: FunctionName, ...inputs: unknown[]): Promise<Outputs> {
  if (calls < MOST_CALLS) calls++;
  else await new Promise<void>((resolve) => queued.push(resolve));
  try {
    return await callOnPool(name, ...inputs);
  } finally {
    const next = queued.shift();
    if (next) next();
    else calls--;
  }
}

/** The same without queueing, for the one long call that each busy engine has. */
export async function callOnPool<Outputs = []>(name: FunctionName, ...inputs: unknown[]): Promise<Outputs> {
  const invocation = new Invocation(name, inputs);
  return invocation.conclude(await promisify(functions[name].async)(...invocation.args));
}

/** `callInto` on Node's thread pool. */
export async function callIntoOnPool(output: Address, name: FunctionName, ...inputs: unknown[]): Promise<void> {
  const invocation = new Invocation(name, inputs, output);
  invocation.conclude(await promisify(functions[name].async)(...invocation.args));
}
