import { blank, decode } from "./marshal.js";
import { call, EngineError } from "./native.js";
import type { Engine } from "./engine.js";
import type { Completion, RequestStatus, StreamedCall } from "./types.js";

export interface Piece {
  text: string;
  isReasoning: boolean;
  /** Which of a request's `n` replies it belongs to. */
  reply: number;
  /** With `streamToolCalls`: the call whose JSON arguments the text is part of. */
  call?: StreamedCall;
}

/** A request under way. `for await` gives the answer's text; leaving the loop early cancels the request. */
export class Reply implements AsyncIterable<string> {
  readonly id: number;
  /** Rejects if the request fails, if its signal aborts it, or if the engine is closed first. */
  readonly completion: Promise<Completion>;
  readonly #engine: Engine;
  readonly #pieces: Piece[] = [];
  readonly #readers: (() => void)[] = [];
  #hasEnded = false;
  #settle!: (outcome: Completion | Error) => void;

  /** @internal */
  constructor(engine: Engine, id: number, signal?: AbortSignal) {
    this.id = id;
    this.#engine = engine;
    const cancel = () => this.cancel();
    signal?.addEventListener("abort", cancel);
    this.completion = new Promise((resolve, reject) => {
      this.#settle = (outcome) => {
        signal?.removeEventListener("abort", cancel);
        if (outcome instanceof Error) reject(outcome);
        else if (signal?.aborted && outcome.finish === "cancelled") reject(signal.reason);
        else resolve(outcome);
      };
    });
    // One who only iterates gets the error there.
    this.completion.catch(() => {});
  }

  status(): RequestStatus {
    const raw = blank("EngineRequestStatus");
    call("engine_request_status", this.#engine.handle, this.id, raw);
    return decode("EngineRequestStatus", raw);
  }

  /** The request completes as "cancelled", with its text so far. */
  cancel(): void {
    try {
      call("engine_cancel", this.#engine.handle, this.id);
    } catch (error) {
      // A closed engine has ended it already.
      if (!(error instanceof EngineError)) throw error;
    }
  }

  /** The text as it comes, of all `n` replies, with the reasoning if `streamReasoning` is set. */
  async *pieces(): AsyncGenerator<Piece> {
    try {
      for (let next = 0; next < this.#pieces.length || !this.#hasEnded;) {
        if (next < this.#pieces.length) yield this.#pieces[next++];
        else await new Promise<void>((resolve) => this.#readers.push(resolve));
      }
      await this.completion;
    } finally {
      // Waiting for the end leaves a session free for its next turn.
      if (!this.#hasEnded) this.cancel();
      await this.completion.catch(() => {});
    }
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<string> {
    for await (const piece of this.pieces()) if (!piece.isReasoning && !piece.call && !piece.reply) yield piece.text;
  }

  /** @internal */
  add(piece: Piece): void {
    this.#pieces.push(piece);
    this.#wake();
  }

  /** @internal */
  end(outcome: Completion | Error): void {
    // Without `stream`, the text is one piece.
    if (!(outcome instanceof Error) && outcome.text && this.#pieces.every((piece) => piece.call)) {
      this.#pieces.push({ text: outcome.text, isReasoning: false, reply: 0 });
    }
    this.#hasEnded = true;
    this.#settle(outcome);
    this.#wake();
  }

  #wake(): void {
    for (const resume of this.#readers.splice(0)) resume();
  }
}
