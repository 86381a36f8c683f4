// Lays out the library's structs, and copies from its memory.
//
// koffi could do both, but it crashes the process if its worker thread is terminated while it reads or builds an object
// or an array, or looks at a type object. So once this package is imported, koffi only gets numbers, strings, bytes
// and the names of types.
import { randomUUID } from "node:crypto";
import koffi from "koffi";
import { MEMBERS } from "./generated.js";

export type StructName = keyof typeof MEMBERS;
export type Address = bigint;
export type Raw = Record<string, unknown>;

interface Scalar {
  size: number;
  read(bytes: Buffer, offset: number): unknown;
  write(bytes: Buffer, offset: number, value: number | bigint): void;
}

const POINTER: Scalar = {
  size: 8,
  read: (bytes, offset) => bytes.readBigUInt64LE(offset) || null,
  write: (bytes, offset, value) => bytes.writeBigUInt64LE(BigInt(value), offset),
};

const SCALARS: Record<string, Scalar> = {
  "void *": POINTER,
  "const char **": POINTER,
  uint64_t: {
    ...POINTER,
    read(bytes, offset) {
      const value = bytes.readBigUInt64LE(offset);
      return value <= Number.MAX_SAFE_INTEGER ? Number(value) : value;
    },
  },
  uint32_t: {
    size: 4,
    read: (bytes, offset) => bytes.readUInt32LE(offset),
    write: (bytes, offset, value) => bytes.writeUInt32LE(Number(value), offset),
  },
  int32_t: {
    size: 4,
    read: (bytes, offset) => bytes.readInt32LE(offset),
    write: (bytes, offset, value) => bytes.writeInt32LE(Number(value), offset),
  },
  float: {
    size: 4,
    read: (bytes, offset) => bytes.readFloatLE(offset),
    write: (bytes, offset, value) => bytes.writeFloatLE(Number(value), offset),
  },
  double: {
    size: 8,
    read: (bytes, offset) => bytes.readDoubleLE(offset),
    write: (bytes, offset, value) => bytes.writeDoubleLE(Number(value), offset),
  },
};

const system = koffi.load(process.platform === "win32" ? "msvcrt.dll" : null);
const memcpy = system.func("void memcpy(void *to, const void *from, size_t count)");

/** Fills an array from the library's memory. */
export function copyInto<T extends ArrayBufferView>(array: T, address: unknown): T {
  if (array.byteLength) memcpy(array, address, array.byteLength);
  return array;
}

/** A C struct. The library's have no padding. */
export class Struct {
  readonly size: number = 0;
  readonly #members: { name: string; offset: number; scalar: Scalar }[] = [];

  constructor(members: Record<string, string>) {
    for (const [name, type] of Object.entries(members)) {
      this.#members.push({ name, offset: this.size, scalar: SCALARS[type] });
      this.size += SCALARS[type].size;
    }
  }

  /** A pointer may be given as an array of bytes or numbers, which must stay reachable while the result is used. */
  pack(raw: Raw): Buffer {
    const bytes = Buffer.alloc(this.size);
    for (const { name, offset, scalar } of this.#members) {
      const value = raw[name] ?? 0;
      scalar.write(bytes, offset, ArrayBuffer.isView(value) ? koffi.address(value) : (value as number | bigint));
    }
    return bytes;
  }

  unpack(bytes: Buffer): Raw {
    const raw: Raw = {};
    for (const { name, offset, scalar } of this.#members) raw[name] = scalar.read(bytes, offset);
    return raw;
  }

  readAt<T = Raw>(address: unknown): T {
    return this.unpack(copyInto(Buffer.alloc(this.size), address)) as T;
  }
}

export const structs = Object.fromEntries(
  Object.entries(MEMBERS).map(([name, members]) => [name, new Struct(members)]),
) as Record<StructName, Struct>;

/** An array of these texts' addresses, which keeps them reachable. It ends in NULL, so an empty one has an address. */
export function addressesOf(texts: Uint8Array[]): BigUint64Array {
  return Object.assign(BigUint64Array.from([...texts.map((text) => koffi.address(text)), 0n]), { texts });
}

/** Room for a function's output of this type. */
export function newOutput(type: string): Buffer {
  return Buffer.alloc(SCALARS[type].size);
}

export function readOutput(type: string, output: Buffer): unknown {
  return SCALARS[type].read(output, 0);
}

/** Gives a name for `koffi.register`. It is unique, as a program may have two copies of this package. */
export function callbackType(result: string, parameters: string[]): string {
  const name = `libengine_${randomUUID().replaceAll("-", "")}`;
  koffi.proto(name, result, parameters);
  return `${name} *`;
}
