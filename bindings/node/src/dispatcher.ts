import koffi from "koffi";
import { CHOICES } from "./generated.js";
import { decode, take, takeText } from "./marshal.js";
import { call, callOnPool, EngineError, structs, type Address } from "./native.js";
import type { Reply } from "./reply.js";
import type { Completion, StreamedCall } from "./types.js";

// A wait holds one of Node's pool threads, and `process.exit` waits for those.
const WAIT_US = 100_000;

function takeCall(address: Address): StreamedCall {
  return take(address, () => decode("EngineStreamedCall", koffi.decode(address, structs.EngineStreamedCall)));
}

/** Hands an engine's events to their replies. It waits only while there are some, so an idle process can exit. */
export class Dispatcher {
  readonly #handle: number;
  readonly #replies = new Map<number, Reply>();
  #isRunning = false;

  constructor(handle: number) {
    this.#handle = handle;
  }

  follow(reply: Reply, n: number): void {
    for (let index = 0; index < n; index++) this.#replies.set(reply.id + index, reply);
    if (!this.#isRunning) void this.#run();
  }

  async #run(): Promise<void> {
    this.#isRunning = true;
    try {
      while (this.#replies.size) {
        await callOnPool("engine_wait", this.#handle, WAIT_US);
        this.#deliver();
      }
    } catch (error) {
      const closed = new EngineError(CHOICES.ERROR.cancelled, "the engine was closed");
      for (const reply of this.#replies.values()) reply.end(error instanceof EngineError ? closed : (error as Error));
      this.#replies.clear();
    }
    this.#isRunning = false;
  }

  #deliver(): void {
    // Completions are taken first: all their text is queued by then.
    const outcomes = new Map<number, Completion | Error>();
    for (;;) {
      const [address] = call<[Address | null]>("engine_poll_completed", this.#handle);
      if (!address) break;
      take(address, () => {
        const raw = koffi.decode(address, structs.EngineCompletion);
        const failure = raw.status && new EngineError(raw.status, koffi.decode.string(raw.error, raw.error_len));
        outcomes.set(raw.id, failure || decode("EngineCompletion", raw));
      });
    }
    for (;;) {
      type Polled = [id: number, text: Address | null, length: number, isReasoning: number, call: Address | null];
      const [id, address, length, isReasoning, callAddress] = call<Polled>("engine_poll_piece", this.#handle);
      if (!address) break;
      const text = takeText([address, length]);
      const ofCall = callAddress ? { call: takeCall(callAddress) } : {};
      const reply = this.#replies.get(id);
      reply?.add({ text, isReasoning: isReasoning !== 0, reply: id - reply.id, ...ofCall });
    }
    for (const [id, outcome] of outcomes) {
      const reply = this.#replies.get(id);
      reply?.end(outcome);
      for (let listed = id; reply && this.#replies.get(listed) === reply; listed++) this.#replies.delete(listed);
    }
  }
}
