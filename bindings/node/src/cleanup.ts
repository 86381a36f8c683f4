// A worker thread that is terminated runs no more JavaScript, so Node itself must call the library to free its engines.
import { isMainThread } from "node:worker_threads";
import koffi from "koffi";
import { call, callInto, library } from "./native.js";

const ADD_HOOK = "int napi_add_env_cleanup_hook(void *env, void *hook, void *argument)";

/** Creates an engine or shared workers, which end with this thread unless they are closed before. Gives the handle. */
export function createOwned(name: "engine_create_async" | "engine_workers_create", ...inputs: unknown[]): number {
  // The main thread's end is the end of the process.
  if (isMainThread) return call<[number]>(name, ...inputs)[0];
  // The hook comes first, as the thread may be terminated within the call. The 8 bytes that it reads are never freed.
  const handle = koffi.alloc("uint64_t", 1);
  koffi.encode(handle, "uint64_t", 0);
  koffi.load(null).func(ADD_HOOK)(koffi.node.env, library.symbol("engine_release"), handle);
  callInto(handle, name, ...inputs);
  return koffi.decode(handle, "uint64_t");
}
