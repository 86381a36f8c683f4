import { debuglog } from "node:util";
import koffi from "koffi";
import { CHOICES } from "./generated.js";
import type { Address } from "./native.js";

/** Takes the library's messages. `console` is one, and so are the loggers of pino and winston. */
export interface Logger {
  info(message: string): void;
  warn(message: string): void;
}

const CALLBACK = koffi.pointer(koffi.proto("void", ["void *", "uint32_t", "void *", "uint64_t"]));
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

/** A callback for `on_log`. Unregister it once its engine is destroyed. */
export function registerLogger(logger: Logger): Address {
  const log = (_: unknown, level: number, text: Address, length: number) => {
    const message = koffi.decode.string(text, length);
    // The library's thread waits for this callback, so the logger runs after it.
    process.nextTick(() => (level === CHOICES.LOG.warning ? logger.warn(message) : logger.info(message)));
  };
  return koffi.register(log, CALLBACK);
}
