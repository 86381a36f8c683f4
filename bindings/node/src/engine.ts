import { setTimeout as sleep } from "node:timers/promises";
import { isMainThread } from "node:worker_threads";
import koffi from "koffi";
import { createOwned, createOwnedOnPool } from "./cleanup.js";
import { Dispatcher } from "./dispatcher.js";
import { fetchModel, type FetchSettings } from "./hub.js";
import { chooseLogger, Log } from "./log.js";
import * as marshal from "./marshal.js";
import { callbackType } from "./memory.js";
import { call, callAsync, functions, UNSET, type Address, type FunctionName } from "./native.js";
import { reading, type ModelReader } from "./reader.js";
import { Reply } from "./reply.js";
import { Requester, type RequestSettings } from "./requester.js";
import { Session } from "./session.js";
import type { ToolRun, ToolSettings } from "./tool-loop.js";
import type { Gpu, Info, Options, Plan, Request, Stats, Tier } from "./types.js";
import type { Workers } from "./workers.js";

const LOAD_POLL_MS = 5;
const PROGRESS_CALLBACK = callbackType("uint32_t", ["void *", "float"]);

export interface ModelSettings extends Options, FetchSettings {
  /** In place of `model`. It implies `modelReadOnce`. */
  modelReader?: ModelReader;
  /** Threads that other engines may share. Unset: the engine starts its own. */
  workers?: Workers;
}

export interface LoadSettings extends ModelSettings {
  /** Gets the share that is loaded, from 0 to 1. */
  onProgress?: (loaded: number) => void;
}

export interface SaveSettings {
  /** A file to replace, whole or not at all. */
  path?: string;
  withKv?: boolean;
  signal?: AbortSignal;
}

export function version(): string {
  return functions.engine_version();
}

/** Downloads the models that are hub names, and gives the settings to `load` as the library takes them. */
async function withOptions<T>(settings: ModelSettings, load: (raw: marshal.Raw) => Promise<T>): Promise<T> {
  const { modelReader, workers, signal, onDownload, logger, ...options } = settings;
  signal?.throwIfAborted();
  // A bad setting is refused before a long download.
  marshal.encodeOptions(options);
  options.model &&= await fetchModel(options.model, { signal, onDownload, logger });
  options.draftModel &&= await fetchModel(options.draftModel, { signal, onDownload, logger });
  const raw = { ...marshal.encodeOptions(options), workers: workers?.handle ?? 0 };
  return reading({ modelReader, signal }, raw, () => load(raw));
}

function checkDuty(percent: number): number {
  if (percent === 0) throw new RangeError("the background duty cannot be 0: a step would block");
  return percent;
}

/** Plans on a thread of the library's, which `process.exit` does not wait for. */
async function planOffPool(options: marshal.Raw, raw: marshal.Raw): Promise<void> {
  const [planning] = call<[number]>("engine_plan_async", options);
  for (;;) {
    await sleep(LOAD_POLL_MS);
    const [isReady] = call<[number]>("engine_plan_poll", planning, raw);
    if (isReady) return;
  }
}

/** What an engine would need, without reading the weights. A hub name is downloaded first. */
export async function plan(settings: ModelSettings): Promise<Plan> {
  const raw = marshal.blank("EnginePlan");
  await withOptions(settings, async (options) => {
    if (settings.modelReader && isMainThread) await planOffPool(options, raw);
    else await callAsync("engine_plan", options, raw);
  });
  return marshal.decode("EnginePlan", raw);
}

/** The machine's GPUs. Give one's `device` and `index` as the settings `device` and `deviceIndex`. */
export async function gpus(): Promise<Gpu[]> {
  const listed: Gpu[] = [];
  for (;;) {
    const [address] = await callAsync<[Address | null]>("engine_gpu", listed.length);
    if (!address) return listed;
    listed.push(marshal.takeStruct("EngineGpu", address));
  }
}

/** An engine in the library, with the model's bytes and its log for as long as it may use them. */
interface Loaded {
  handle: number;
  modelBytes?: Uint8Array;
  log?: Log;
}

/** Runs a whole load as one call on Node's thread pool. */
async function loadOnPool(options: marshal.Raw, { signal, onProgress }: LoadSettings): Promise<number> {
  const thrown: unknown[] = [];
  const report = (_: unknown, loaded: number) => {
    try {
      signal?.throwIfAborted();
      onProgress?.(loaded);
      return 0;
    } catch (error) {
      thrown.push(error);
      return 1;
    }
  };
  const callback = koffi.register(report, PROGRESS_CALLBACK);
  try {
    return await createOwnedOnPool({ ...options, on_progress: callback });
  } catch (error) {
    throw thrown.length ? thrown[0] : error;
  } finally {
    koffi.unregister(callback);
  }
}

async function startLoad(options: marshal.Raw, settings: LoadSettings): Promise<Loaded> {
  const { modelBytes, modelReader, logger } = settings;
  const log = logger && new Log(logger);
  options = { ...options, ...log?.options };
  try {
    // A worker can be called only within a call on the pool (see cleanup.ts). The main thread must not be, as
    // `process.exit` waits for the pool without answering.
    const needsPool = modelReader && !isMainThread;
    const handle = needsPool ? await loadOnPool(options, settings) : createOwned("engine_create_async", options);
    return { handle, modelBytes, log };
  } catch (error) {
    log?.close();
    throw error;
  }
}

async function destroy(loaded: Loaded): Promise<void> {
  await callAsync("engine_destroy", loaded.handle);
  delete loaded.modelBytes;
  loaded.log?.close();
}

const forgotten = new FinalizationRegistry<Loaded>((loaded) => void destroy(loaded));

/** A loaded model. It steps on a thread of its own, and whatever may block runs off the event loop. */
export class Engine extends Requester {
  readonly #loaded: Loaded;
  readonly #dispatcher: Dispatcher;
  #closing?: Promise<void>;

  private constructor(loaded: Loaded) {
    super();
    this.#loaded = loaded;
    this.#dispatcher = new Dispatcher(loaded.handle);
    forgotten.register(this, loaded, this);
  }

  /** Loads a model from a path, a hub name, its bytes or a reader. */
  static async create({ onProgress, ...given }: LoadSettings): Promise<Engine> {
    const backgroundDutyPercent = checkDuty(given.backgroundDutyPercent ?? 100);
    const settings = { ...given, backgroundDutyPercent, logger: chooseLogger(given.logger) };
    const engine = await withOptions(settings, async (options) => {
      const loaded = await startLoad(options, { ...settings, onProgress });
      return new Engine(loaded).#awaitLoad({ signal: settings.signal, onProgress });
    });
    engine.#loaded.log?.deliver();
    if (settings.modelReadOnce) delete engine.#loaded.modelBytes;
    return engine;
  }

  async #awaitLoad({ signal, onProgress }: LoadSettings): Promise<Engine> {
    try {
      for (;;) {
        await sleep(LOAD_POLL_MS);
        signal?.throwIfAborted();
        const [loaded, isReady] = call<[number, number]>("engine_load_progress", this.handle);
        onProgress?.(loaded);
        if (isReady) return this;
      }
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  /** @internal */
  get handle(): number {
    return this.#loaded.handle;
  }

  get isClosed(): boolean {
    return this.#closing !== undefined;
  }

  /** Frees the model and ends its threads. Unfinished requests reject. A process can exit without it. */
  close(): Promise<void> {
    forgotten.unregister(this);
    return (this.#closing ??= destroy(this.#loaded));
  }

  submit({ signal, ...request }: RequestSettings): Reply {
    return this.#follow("engine_submit", [marshal.encodeRequest(request)], signal);
  }

  async runTools(request: ToolSettings): Promise<ToolRun> {
    const session = this.session();
    try {
      return await session.runTools(request);
    } finally {
      // It fails only on an engine that has stopped, which the loop has reported.
      await session.close().catch(() => {});
    }
  }

  /** Makes a call that ends with a completion. */
  #follow(name: FunctionName, inputs: unknown[], signal?: AbortSignal): Reply {
    signal?.throwIfAborted();
    const [id] = call<[number]>(name, this.handle, ...inputs);
    const reply = new Reply(this, id, signal);
    this.#dispatcher.follow(reply);
    return reply;
  }

  /** Starts every request submitted so far, without waiting for a fuller batch. */
  flush(): void {
    call("engine_flush", this.handle);
  }

  /** Stops computing, and stops the clock that deadlines go by. Every other call still works. */
  pause(): void {
    call("engine_pause", this.handle);
  }

  resume(): void {
    call("engine_resume", this.handle);
  }

  /** Changes the CPU threads while requests run, which changes no reply. */
  setThreads(threads: number): void {
    call("engine_set_threads", this.handle, threads);
  }

  /** Changes the share of the time that the engine works, from 1 to 100. */
  setBackgroundDuty(percent: number): void {
    call("engine_set_background_duty", this.handle, checkDuty(percent));
  }

  stats(): Stats {
    const raw = marshal.blank("EngineStats");
    call("engine_stats", this.handle, raw);
    return marshal.decode("EngineStats", raw);
  }

  async info(): Promise<Info> {
    return marshal.takeStruct("EngineInfo", ...(await callAsync<[Address]>("engine_info", this.handle)));
  }

  async tokenize(text: string, { addStart = false, parseSpecial = false } = {}): Promise<number[]> {
    const inputs = [...marshal.text("text", text), Number(addStart), Number(parseSpecial)];
    return marshal.takeTokens(await callAsync("engine_tokenize", this.handle, ...inputs));
  }

  async detokenize(tokens: ArrayLike<number>, { showSpecial = false } = {}): Promise<string> {
    const inputs = [...marshal.items("tokens", "uint32_t", tokens), Number(showSpecial)];
    return marshal.takeText(await callAsync("engine_detokenize", this.handle, ...inputs));
  }

  /** Opens a conversation, which keeps its history and its KV between turns. See `Session.configure`. */
  session(settings?: Request): Session {
    const session = new Session(this, call("engine_session_create", this.handle));
    try {
      if (settings) session.configure(settings);
    } catch (error) {
      session.close().catch(() => {});
      throw error;
    }
    return session;
  }

  /** Saves them together, as they are now. Gives the bytes, which are empty if they went to `path`. */
  async saveSessions(sessions: Iterable<Session>, { path, withKv, signal }: SaveSettings = {}): Promise<Uint8Array> {
    const ids = Array.from(sessions, (session) => BigInt(session.id));
    const file = path === undefined ? [null, 0] : marshal.text("path", path);
    const inputs = [BigUint64Array.from(ids), ids.length, withKv ? 1 : 0, ...file];
    return (await this.#follow("engine_submit_save", inputs, signal).completion).saved;
  }

  /** Opens all sessions of a save, from its bytes or its file, in the order that they were saved in. */
  async restoreSessions(saved: Uint8Array | string, { signal }: { signal?: AbortSignal } = {}): Promise<Session[]> {
    const reply =
      typeof saved === "string"
        ? this.#follow("engine_submit_restore_file", marshal.text("saved", saved), signal)
        : this.#follow("engine_submit_restore", marshal.bytes("saved", saved), signal);
    return (await reply.completion).sessions.map((id) => new Session(this, [id]));
  }

  /** Opens a session from what `save` gave, or from the file that `saveFile` wrote. */
  async restoreSession(saved: Uint8Array | string): Promise<Session> {
    const restored =
      typeof saved === "string"
        ? callAsync<[number]>("engine_session_restore_file", this.handle, ...marshal.text("saved", saved))
        : callAsync<[number]>("engine_session_restore", this.handle, ...marshal.bytes("saved", saved));
    return new Session(this, await restored);
  }

  /** Loads a LoRA adapter from a path, a hub name or a GGUF file's bytes. Gives the id for a request's `adapter`. */
  async loadAdapter(source: Uint8Array | string, settings?: FetchSettings): Promise<number> {
    if (typeof source === "string") source = await fetchModel(source, settings);
    const [adapter] = await (typeof source === "string"
      ? callAsync<[number]>("engine_adapter_load", this.handle, ...marshal.text("source", source))
      : callAsync<[number]>("engine_adapter_load_bytes", this.handle, ...marshal.bytes("source", source)));
    return adapter;
  }

  async unloadAdapter(adapter: number): Promise<void> {
    await callAsync("engine_adapter_unload", this.handle, adapter);
  }

  /** How many of a request's prompt tokens would come from the cache now, and how many it has. */
  async cachedTokens(request: Request): Promise<[cached: number, total: number]> {
    return callAsync("engine_cached_tokens", this.handle, marshal.encodeRequest(request));
  }

  async unpin(requestId: number): Promise<void> {
    await callAsync("engine_unpin", this.handle, requestId);
  }

  async clearCache(): Promise<void> {
    await callAsync("engine_clear_cache", this.handle);
  }

  /** Changes the memory budgets while requests run. */
  async setBudget({ vramBytes, ramBytes }: { vramBytes?: number; ramBytes?: number }): Promise<void> {
    await callAsync("engine_set_budget", this.handle, vramBytes ?? UNSET, ramBytes ?? UNSET);
  }

  async setLayerPriority(firstLayer: number, layerCount: number, priority: number): Promise<void> {
    await callAsync("engine_set_layer_priority", this.handle, firstLayer, layerCount, priority);
  }

  async evictLayers(firstLayer: number, layerCount: number, tier: Tier): Promise<void> {
    await callAsync("engine_evict_layers", this.handle, firstLayer, layerCount, marshal.choice("tier", "TIER", tier));
  }

  async startTrace(): Promise<void> {
    await callAsync("engine_trace_start", this.handle);
  }

  /** Gives the record as JSON that Perfetto opens. */
  async stopTrace(): Promise<string> {
    return marshal.takeText(await callAsync("engine_trace_stop", this.handle));
  }
}
