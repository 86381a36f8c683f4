// Converts between JavaScript's values and the C structs, by the generated tables.
import koffi from "koffi";
import { CHOICES, FIELDS, type Field } from "./generated.js";
import { addressesOf, copyInto, structs, type Raw } from "./memory.js";
import { call, choiceName, fitting, functions } from "./native.js";
import type { Address, FunctionName, StructName } from "./native.js";
import type { Schema } from "./schema.js";

export type { Raw };

export function text(name: string, value: unknown): [Uint8Array, number] {
  if (typeof value !== "string") throw new TypeError(`${name} must be a string`);
  // The NUL gives empty text an address.
  const bytes = Buffer.from(`${value}\0`);
  return [bytes, bytes.length - 1];
}

/** Writes a schema object that can convert itself, as zod's can, where a schema belongs. The library refuses others. */
function convertSchema(this: Raw, key: string, value: unknown): unknown {
  const converter = (this[key] as Partial<Schema> | null | undefined)?.["~standard"]?.jsonSchema;
  return converter && (key === "" || key === "parameters") ? converter.input({ target: "draft-2020-12" }) : value;
}

/** A string is taken to be JSON already. */
export function json(name: string, value: unknown): [Uint8Array, number] {
  return text(name, typeof value === "string" ? value : JSON.stringify(value, convertSchema));
}

const ARRAYS = { uint32_t: Uint32Array, float: Float32Array };
const RESULT_ARRAYS = { ...ARRAYS, uint64_t: BigUint64Array };

export function items(name: string, type: string, values: unknown): [ArrayBufferView, number] {
  const list = values as ArrayLike<number>;
  if (typeof list !== "object" || typeof list?.length !== "number") throw new TypeError(`${name} must be an array`);
  const array = new ARRAYS[type as keyof typeof ARRAYS](list.length + 1);
  for (let index = 0; index < list.length; index++)
    array[index] = Number(fitting(`an item of ${name}`, type, list[index]));
  return [array, list.length];
}

export function bytes(name: string, value: unknown): [Uint8Array, number] {
  if (!(value instanceof Uint8Array)) throw new TypeError(`${name} must be a Uint8Array`);
  return [value, value.length];
}

export function choice(name: string, group: string, value: unknown): number {
  const known = CHOICES[group];
  if (Object.hasOwn(known, String(value))) return known[String(value)];
  throw new RangeError(`${name} is ${JSON.stringify(value)}; use one of ${Object.keys(known).join(", ")}`);
}

function microseconds(name: string, value: unknown): number {
  if (typeof value !== "number") throw new TypeError(`${name} must be a number`);
  const rounded = Math.ceil(value * 1000);
  if (value < 0 || !Number.isSafeInteger(rounded)) throw new RangeError(`${name} cannot be ${value}`);
  return rounded;
}

function write(raw: Raw, name: string, [kind, member, count, detail]: Field, value: unknown): void {
  if (kind === "number" || kind === "address") raw[member] = fitting(name, detail, value);
  else if (kind === "milliseconds") raw[member] = microseconds(name, value);
  else if (kind === "flag") raw[member] = value ? 1 : 0;
  else if (kind === "choice") raw[member] = choice(name, detail, value);
  else if (kind === "array") [raw[member], raw[count]] = items(name, detail, value);
  else if (kind === "bytes") [raw[member], raw[count]] = bytes(name, value);
  else if (kind === "biases") {
    const pairs = value instanceof Map ? [...value] : Object.entries(value as object);
    const [tokens, biases] = [pairs.map(([token]) => Number(token)), pairs.map(([, bias]) => bias)];
    [raw[member], raw[count]] = items(name, "uint32_t", tokens);
    [raw.bias_values] = items(name, "float", biases);
  } else if (kind === "texts") {
    const texts = [value].flat().map((string) => text(name, string));
    raw[member] = addressesOf(texts.map(([encoded]) => encoded));
    raw[detail] = BigUint64Array.from(texts, ([, length]) => BigInt(length));
    raw[count] = texts.length;
  } else {
    [raw[member], raw[count]] = kind === "json" ? json(name, value) : text(name, value);
  }
}

function encoder(struct: StructName, init: FunctionName): (settings: object) => Raw {
  const defaults = {};
  call(init, defaults, structs[struct].size);
  return (settings) => {
    const unknown = Object.keys(settings).find((name) => !Object.hasOwn(FIELDS[struct], name));
    if (unknown !== undefined) throw new TypeError(`"${unknown}" is not one of the settings in ${struct.slice(6)}`);
    const raw = { ...defaults };
    for (const [name, field] of Object.entries(FIELDS[struct])) {
      const value = (settings as Raw)[name];
      if (value === undefined || value === null) continue;
      const [kind, , , inMicroseconds] = field;
      if (kind === "milliseconds" && (settings as Raw)[inMicroseconds] != null) {
        throw new TypeError(`give either ${name} or ${inMicroseconds}`);
      }
      write(raw, name, field, value);
    }
    return raw;
  };
}

export const encodeOptions = encoder("EngineOptions", "engine_options_init");
export const encodeRequest = encoder("EngineRequest", "engine_request_init");

function readItems(address: unknown, type: string, count: number): unknown[] {
  return [...copyInto(new RESULT_ARRAYS[type as keyof typeof RESULT_ARRAYS](count), address)];
}

function readBytes(address: unknown, count: number): Uint8Array {
  return copyInto(new Uint8Array(count), address);
}

function readTexts(address: unknown, count: number): string[] {
  return readItems(address, "uint64_t", count).map((text) => koffi.decode.string(text));
}

function readRows(address: unknown, type: string, rows: number, width: number): unknown[][] {
  const all = readItems(address, type, rows * width);
  return Array.from({ length: width && rows }, (_, row) => all.slice(row * width, (row + 1) * width));
}

function readOthers(address: unknown): unknown[] {
  if (!address) return [];
  const raw = structs.EngineCompletion.readAt(address);
  return [decode("EngineCompletion", { ...raw, next: null }), ...readOthers(raw.next)];
}

function read(raw: Raw, [kind, member, count, detail]: Field): unknown {
  const value = raw[member];
  if (kind === "number") return Number(value);
  if (kind === "milliseconds") return Number(value) / 1000;
  if (kind === "flag") return value !== 0;
  if (kind === "choice") return choiceName(detail, value as number);
  if (kind === "array") return readItems(value, detail, raw[count] as number).map(Number);
  if (kind === "bytes") return readBytes(value, raw[count] as number);
  if (kind === "table") return readRows(value, detail, raw.token_count as number, raw[count] as number);
  if (kind === "texts") return readTexts(value, raw[count] as number);
  if (kind === "others") return readOthers(value);
  const string = count ? koffi.decode.string(value, raw[count] as number) : koffi.decode.string(value);
  return kind === "json" ? JSON.parse(string) : string;
}

export function decode<T>(struct: StructName, raw: Raw): T {
  return Object.fromEntries(Object.entries(FIELDS[struct]).map(([name, field]) => [name, read(raw, field)])) as T;
}

/** A struct for the library to fill. */
export function blank(struct: StructName): Raw {
  return { size: structs[struct].size };
}

/** Copies a result, and frees it. */
export function take<T>(address: Address, copy: () => T): T {
  try {
    return copy();
  } finally {
    functions.engine_free(address);
  }
}

export function takeStruct<T>(struct: StructName, address: Address): T {
  return take(address, () => decode<T>(struct, structs[struct].readAt(address)));
}

export function takeText([address, length]: [Address, number]): string {
  return take(address, () => koffi.decode.string(address, length));
}

export function takeTokens([address, count]: [Address, number]): number[] {
  return take(address, () => readItems(address, "uint32_t", count) as number[]);
}

export function takeBytes([address, count]: [Address, number]): Uint8Array {
  return take(address, () => readBytes(address, count));
}
