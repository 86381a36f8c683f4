// A worker thread that is terminated runs no more JavaScript, so Node itself must call the library to free its engines.
//
// Node ends a worker in two stages. First it turns the event loop until the worker's calls on the thread pool have
// returned; koffi then answers each callback with 0. Next it runs the cleanup hooks, and a callback waits for good.
// So in a worker the library may call JavaScript only within a call on the pool.
import { isMainThread } from "node:worker_threads";
import koffi from "koffi";
import { call, callInto, callIntoOnPool, library, type Address } from "./native.js";

const ADD_HOOK = "int napi_add_env_cleanup_hook(void *env, void *hook, void *argument)";
// koffi aborts the process if its thread is terminated within a look-up, so none is left for the time of a load.
const addHook = isMainThread ? undefined : koffi.load(null).func(ADD_HOOK);
const release = library.symbol("engine_release");

/** Room for a handle, which is released as this thread ends. These 8 bytes are never freed. */
function releasedAtEnd(): Address {
  const handle = koffi.alloc("uint64_t", 1);
  koffi.encode(handle, "uint64_t", 0);
  addHook?.(koffi.node.env, release, handle);
  return handle;
}

type Creator = "engine_create_async" | "engine_workers_create" | "engine_log_create";

/** Creates something that ends with this thread unless it is closed before. Gives the handle. */
export function createOwned(name: Creator, ...inputs: unknown[]): number {
  // The main thread's end is the end of the process.
  if (isMainThread) return call<[number]>(name, ...inputs)[0];
  // The hook comes first, as the thread may be terminated within the call.
  const handle = releasedAtEnd();
  callInto(handle, name, ...inputs);
  return koffi.decode(handle, "uint64_t");
}

/** The same for a worker's engine whose load calls JavaScript. It gives the handle once the load has ended. */
export async function createOwnedOnPool(options: unknown): Promise<number> {
  const handle = releasedAtEnd();
  await callIntoOnPool(handle, "engine_create", options);
  return koffi.decode(handle, "uint64_t");
}
