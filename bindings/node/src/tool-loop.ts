// Replies and their calls in turn, on a session, which keeps the history.
import { EngineError } from "./native.js";
import { ReplyError, wasCut } from "./parse.js";
import type { Reply } from "./reply.js";
import type { RequestSettings } from "./requester.js";
import type { Session } from "./session.js";
import { check, define, refuse, resultText, type CallResult, type Tool } from "./tools.js";
import type { Completion } from "./types.js";

const NO_RESULT = "The call was not completed.";

export interface ToolSettings extends Omit<RequestSettings, "tools" | "session" | "n"> {
  tools: readonly Tool[];
  /** The most replies that may have calls. Unset: 8. */
  maxRounds?: number;
  /** Gets the text of each reply as it comes. */
  onText?: (text: string) => void;
}

export interface ToolRun {
  /** The reply that had no calls. */
  completion: Completion;
  calls: CallResult[];
}

/** The model has made more calls after `maxRounds` replies with calls. Those were not run. */
export class MaxRoundsError extends Error {
  override readonly name = "MaxRoundsError";
  /** The last reply. */
  readonly completion: Completion;
  readonly calls: CallResult[];

  /** @internal */
  constructor(maxRounds: number, { completion, calls }: ToolRun) {
    super(`the model has called tools in ${maxRounds} replies without an answer; raise maxRounds to allow more`);
    this.completion = completion;
    this.calls = calls;
  }
}

/** A function that does not heed the signal is left to end on its own. */
function unlessAborted(work: () => unknown, signal?: AbortSignal): Promise<unknown> {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal?.reason);
    signal?.addEventListener("abort", abort);
    Promise.resolve()
      .then(work)
      .then(resolve, reject)
      .finally(() => signal?.removeEventListener("abort", abort));
  });
}

/** Answers the calls that an error has left open, since many templates take no turn after a call without a result. */
async function abandonCalls(session: Session, reply: Reply): Promise<void> {
  await reply.completion.catch(() => {});
  try {
    session.answerOpenCalls(NO_RESULT);
  } catch (error) {
    // The session may be closed, or busy with another's turn.
    if (!(error instanceof EngineError)) throw error;
  }
}

class ToolLoop {
  readonly calls: CallResult[] = [];
  readonly #session: Session;
  readonly #settings: ToolSettings & { maxRounds: number };

  constructor(session: Session, settings: ToolSettings & { maxRounds: number }) {
    this.#session = session;
    this.#settings = settings;
  }

  /** One reply, and the results of its calls. Those of a reply beyond `maxRounds` are not run. */
  async round(request: RequestSettings, round: number): Promise<Completion> {
    const { onText, maxRounds } = this.#settings;
    const reply = onText ? this.#session.stream(request) : this.#session.submit(request);
    try {
      for await (const text of reply) onText?.(text);
      const completion = await reply.completion;
      // The library leaves out a call that is cut short, and then nothing may be left.
      const isAnswer = !completion.toolCalls.length && (completion.text || !wasCut(completion));
      if (isAnswer) return completion;
      if (wasCut(completion)) throw new ReplyError("cut", completion, { calls: this.calls });
      if (round > maxRounds) throw new MaxRoundsError(maxRounds, { completion, calls: this.calls });
      await this.#answer(completion);
      return completion;
    } catch (error) {
      await abandonCalls(this.#session, reply);
      throw error;
    }
  }

  async #answer(completion: Completion): Promise<void> {
    const { signal } = this.#settings;
    const calls = await Promise.all(completion.toolCalls.map((call) => check(call, this.#tool(call.function.name))));
    for (const call of calls) {
      // The library tells only of a reply's first mismatch, so none of its calls is known to fit.
      if (completion.schemaError) refuse(call, completion.schemaError);
      const run = () => this.#tool(call.name).run(call.arguments, { signal });
      if (!call.refusal) call.result = await unlessAborted(run, signal);
      this.#session.addMessage("tool", resultText(call));
      this.calls.push(call);
    }
  }

  #tool(name: string): Tool {
    const found = this.#settings.tools.find((tool) => tool.name === name);
    if (!found) throw new TypeError(`the model has called ${name}, which is not among the tools of runTools`);
    return found;
  }
}

export async function runTools(session: Session, settings: ToolSettings): Promise<ToolRun> {
  const { tools, maxRounds = 8, onText, ...rest } = settings;
  if (!Array.isArray(tools)) throw new TypeError("tools must be an array");
  if (rest.pin) throw new TypeError("runTools makes several requests, so leave pin out");
  if ("session" in rest) throw new TypeError("leave session out, and call runTools on the session");
  if (!(maxRounds >= 1)) throw new RangeError(`maxRounds cannot be ${maxRounds}; it is at least 1`);
  const loop = new ToolLoop(session, { tools, onText, maxRounds, signal: rest.signal });
  const first = { ...rest, tools: tools.map(define) };
  for (let round = 1; ; round++) {
    const completion = await loop.round(round === 1 ? first : { ...first, afterToolResults: true }, round);
    if (!completion.toolCalls.length) return { completion, calls: loop.calls };
  }
}
