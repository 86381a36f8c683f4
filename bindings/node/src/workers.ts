import { createOwned } from "./cleanup.js";
import * as marshal from "./marshal.js";
import { call, UNSET } from "./native.js";
import type { WorkerPriority } from "./types.js";

export interface WorkerSettings {
  /** Counts the thread that steps. Unset: one for each of `cpus`, or else for each core. */
  threads?: number;
  /** The logical processors that the workers may run on. */
  cpus?: ArrayLike<number>;
  priority?: WorkerPriority;
}

const forgotten = new FinalizationRegistry<number>((handle) => call("engine_workers_destroy", handle));

/** Threads of the library's for several engines to compute on: give it to each as `workers`. */
export class Workers {
  /** @internal */
  readonly handle: number;

  constructor({ threads, cpus = [], priority = "normal" }: WorkerSettings = {}) {
    const level = marshal.choice("priority", "WORKER_PRIORITY", priority);
    const list = marshal.items("cpus", "uint32_t", cpus);
    this.handle = createOwned("engine_workers_create", threads ?? UNSET, ...list, level);
    forgotten.register(this, this.handle, this);
  }

  /** Engines that use the workers go on, and the threads end with the last of them. */
  close(): void {
    if (forgotten.unregister(this)) call("engine_workers_destroy", this.handle);
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
