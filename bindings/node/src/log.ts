import { debuglog } from "node:util";
import koffi from "koffi";
import { createOwned } from "./cleanup.js";
import { CHOICES } from "./generated.js";
import { takeText, type Raw } from "./marshal.js";
import { call, library, type Address } from "./native.js";

/** Takes the library's messages. `console` is one, and so are the loggers of pino and winston. */
export interface Logger {
  info(message: string): void;
  warn(message: string): void;
}

const POLL_MS = 100;
const writeToLog = library.symbol("engine_log_write");
const debug = debuglog("libengine");

/** The given logger, or else Node's debug log if `NODE_DEBUG` names libengine. */
export function chooseLogger(logger?: Logger): Logger | undefined {
  if (!logger) {
    const write = (message: string) => debug("%s", message);
    return debug.enabled ? { info: write, warn: write } : undefined;
  }
  if (typeof logger.info !== "function" || typeof logger.warn !== "function") {
    throw new TypeError("logger must have the methods info and warn");
  }
  return logger;
}

const openLogs = new Set<Log>();
// Their timers do not keep the program alive.
process.on("beforeExit", () => openLogs.forEach((log) => log.deliver()));

/** An engine's messages, which the library keeps. It may log at any moment, so it cannot call us (see cleanup.ts). */
export class Log {
  readonly #logger: Logger;
  readonly #handle = createOwned("engine_log_create");
  readonly #handleAddress: Address = koffi.alloc("uint64_t", 1);
  readonly #timer = setInterval(() => this.deliver(), POLL_MS).unref();

  constructor(logger: Logger) {
    this.#logger = logger;
    koffi.encode(this.#handleAddress, "uint64_t", this.#handle);
    openLogs.add(this);
  }

  /** The options that make an engine write here. */
  get options(): Raw {
    return { on_log: writeToLog, user_data: this.#handleAddress };
  }

  deliver(): void {
    for (;;) {
      const [level, text, length] = call<[number, Address | null, number]>("engine_log_poll", this.#handle);
      if (!text) return;
      const message = takeText([text, length]);
      // A logger's exception must not break off our caller's work.
      queueMicrotask(() => this.#logger[level === CHOICES.LOG.warning ? "warn" : "info"](message));
    }
  }

  /** Call it once its engine is destroyed. */
  close(): void {
    this.deliver();
    openLogs.delete(this);
    clearInterval(this.#timer);
    call("engine_log_destroy", this.#handle);
    koffi.free(this.#handleAddress);
  }
}
