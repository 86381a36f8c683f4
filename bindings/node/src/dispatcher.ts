import koffi from "koffi";
import { CHOICES } from "./generated.js";
import { decode, take } from "./marshal.js";
import { structs, type Raw } from "./memory.js";
import { call, callOnPool, EngineError, type Address } from "./native.js";
import type { Piece, Reply } from "./reply.js";
import type { Completion } from "./types.js";

// A wait holds one of Node's pool threads, and `process.exit` waits for those.
const WAIT_US = 100_000;

interface RawEvent {
  id: number;
  reply: number;
  text: Address;
  text_len: number;
  is_reasoning: number;
  call: Address | null;
  completion: Address | null;
}

interface RawCompletion extends Raw {
  status: number;
  error: Address;
  error_len: number;
}

function readPiece(event: RawEvent): Piece {
  const text = koffi.decode.string(event.text, event.text_len);
  const piece: Piece = { text, isReasoning: event.is_reasoning !== 0, reply: event.reply };
  if (event.call) piece.call = decode("EngineStreamedCall", structs.EngineStreamedCall.readAt(event.call));
  return piece;
}

function readOutcome(address: Address): Completion | EngineError {
  const raw = structs.EngineCompletion.readAt<RawCompletion>(address);
  if (raw.status) return new EngineError(raw.status, koffi.decode.string(raw.error, raw.error_len));
  return decode<Completion>("EngineCompletion", raw);
}

/** Hands an engine's events to their replies. It waits only while there are some, so an idle process can exit. */
export class Dispatcher {
  readonly #handle: number;
  readonly #replies = new Map<number, Reply>();
  #isRunning = false;

  constructor(handle: number) {
    this.#handle = handle;
  }

  follow(reply: Reply): void {
    this.#replies.set(reply.id, reply);
    if (!this.#isRunning) void this.#run();
  }

  async #run(): Promise<void> {
    this.#isRunning = true;
    try {
      while (this.#replies.size) {
        await callOnPool("engine_wait", this.#handle, WAIT_US);
        this.#deliverAll();
      }
    } catch (error) {
      const closed = new EngineError(CHOICES.ERROR.cancelled, "the engine was closed");
      for (const reply of this.#replies.values()) reply.end(error instanceof EngineError ? closed : (error as Error));
      this.#replies.clear();
    }
    this.#isRunning = false;
  }

  #deliverAll(): void {
    for (;;) {
      const [address] = call<[Address | null]>("engine_poll_event", this.#handle);
      if (!address) return;
      take(address, () => this.#deliver(structs.EngineEvent.readAt<RawEvent>(address)));
    }
  }

  #deliver(event: RawEvent): void {
    const reply = this.#replies.get(event.id);
    if (event.completion) {
      reply?.end(readOutcome(event.completion));
      this.#replies.delete(event.id);
    } else {
      reply?.add(readPiece(event));
    }
  }
}
