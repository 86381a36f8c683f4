// Downloads are the work of `engine-cli fetch`, which knows what a hub name is and which files a model needs.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { findFile } from "./files.js";
import { CHOICES } from "./generated.js";
import { chooseLogger, type Logger } from "./log.js";
import { EngineError } from "./native.js";

export interface DownloadProgress {
  file: string;
  bytes: number;
  /** 0 if the hub does not tell. */
  totalBytes: number;
}

export interface FetchSettings {
  /** Cancels the work. A download that is cut off goes on where it stopped the next time. */
  signal?: AbortSignal;
  /** Gets the progress of each file that is downloaded. Unset: a terminal gets a progress bar. */
  onDownload?: (progress: DownloadProgress) => void;
  /** Unset: Node's debug log, which `NODE_DEBUG=libengine` turns on. */
  logger?: Logger;
}

interface Outcome {
  path?: string;
  error?: string;
}

type Line = Outcome | { note: string } | { file: string; bytes: number; total_bytes: number };

async function follow(output: Readable, { onDownload, logger }: FetchSettings): Promise<Outcome> {
  let outcome: Outcome = {};
  for await (const text of createInterface(output)) {
    const line: Line = JSON.parse(text);
    if ("note" in line) logger?.info(line.note);
    else if ("file" in line) onDownload?.({ file: line.file, bytes: line.bytes, totalBytes: line.total_bytes });
    else outcome = line;
  }
  return outcome;
}

async function runFetch(name: string, settings: FetchSettings): Promise<string> {
  const program = findFile(process.platform === "win32" ? "engine-cli.exe" : "engine-cli", "LIBENGINE_CLI");
  // It draws its bar only if standard error is a terminal.
  const bar = settings.onDownload ? "ignore" : "inherit";
  const child = spawn(program, ["fetch", "--json", "--", name], {
    stdio: ["ignore", "pipe", bar],
    signal: settings.signal,
    windowsHide: true,
  });
  try {
    const [{ path, error }, [status, signal]] = await Promise.all([
      follow(child.stdout, settings),
      once(child, "close"),
    ]);
    if (path !== undefined) return path;
    throw new EngineError(CHOICES.ERROR.io, error ?? `${program} ended with ${signal ?? status} as it fetched ${name}`);
  } finally {
    child.kill();
  }
}

/** Gives the path of a hub name's copy in Hugging Face's cache, downloading it if need be. A path stays as it is. */
export async function fetchModel(name: string, { signal, onDownload, logger }: FetchSettings = {}): Promise<string> {
  if (typeof name !== "string") throw new TypeError("a model's name must be a string");
  signal?.throwIfAborted();
  if (!name.includes("/") || existsSync(name)) return name;
  try {
    return await runFetch(name, { signal, onDownload, logger: chooseLogger(logger) });
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  }
}
