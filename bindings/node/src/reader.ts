import koffi from "koffi";
import { bytes, type Raw } from "./marshal.js";
import { callbackType } from "./memory.js";
import { EngineError, fitting, type Address } from "./native.js";

/** A GGUF file that only you can read, such as one in an encrypted archive. */
export interface ModelReader {
  byteCount: number;
  /** Gives up to `length` bytes from `offset`. It runs on the event loop, and only during the load. */
  read(offset: number, length: number): Uint8Array;
}

const CALLBACK = callbackType("int64_t", ["void *", "uint64_t", "void *", "uint64_t"]);

/**
 * Runs a load that reads from any reader, and that must have ended when `load` settles. Each read waits for the event
 * loop, so a later one could hold up a step for as long as a script runs, or for good as the process exits.
 */
export async function reading<T>(
  { modelReader: reader, signal }: { modelReader?: ModelReader; signal?: AbortSignal },
  raw: Raw,
  load: () => Promise<T>,
): Promise<T> {
  if (!reader) return load();
  raw.model_byte_count = fitting("modelReader.byteCount", "uint64_t", reader.byteCount);
  raw.model_read_once = 1;
  let cause: unknown;
  const read = (_: unknown, offset: number, buffer: Address, length: number) => {
    if (signal?.aborted) return -1;
    try {
      // The reader never sees the library's memory, which lasts only for this call.
      const [data, count] = bytes("what modelReader.read gives", reader.read(offset, length));
      if (count > 0 && count <= length) koffi.encode(buffer, "uint8_t", data, count);
      return count;
    } catch (error) {
      cause = error;
      return -1;
    }
  };
  const callback = koffi.register(read, CALLBACK);
  raw.on_read = callback;
  try {
    return await load();
  } catch (error) {
    signal?.throwIfAborted();
    if (error instanceof EngineError && cause !== undefined) error.cause = cause;
    throw error;
  } finally {
    koffi.unregister(callback);
  }
}
