import { blank, choice, decode, encodeRequest, json, takeBytes, takeStruct, text } from "./marshal.js";
import { call, callAsync, type Address, type FunctionName } from "./native.js";
import { Requester, type RequestSettings } from "./requester.js";
import { runTools, type ToolRun, type ToolSettings } from "./tool-loop.js";
import type { ChatMessage } from "./chat.js";
import type { Engine } from "./engine.js";
import type { Reply } from "./reply.js";
import type { Message, Request, Role, SessionInfo, SessionStatus } from "./types.js";

// The call fails if the engine has been closed, which has closed the session too.
const forgotten = new FinalizationRegistry<[engine: number, session: number]>((ids) => {
  callAsync("engine_session_close", ...ids).catch(() => {});
});

/** A conversation. Each request is its next turn, so send only what is new. */
export class Session extends Requester {
  readonly id: number;
  readonly #engine: Engine;
  #closing?: Promise<unknown>;

  /** @internal */
  constructor(engine: Engine, [id]: [number]) {
    super();
    this.#engine = engine;
    this.id = id;
    forgotten.register(this, [engine.handle, id], this);
  }

  submit(request: RequestSettings): Reply {
    return this.#engine.submit({ ...request, session: this.id });
  }

  runTools(request: ToolSettings): Promise<ToolRun> {
    return runTools(this, request);
  }

  /** Sets the tools and settings that turns take unless they give their own, and any system or state message. */
  configure(settings: Request): void {
    this.#callNow("engine_session_configure", encodeRequest(settings));
  }

  /** Keeps the latest turn with this as its reply, and cancels the turn if it still runs. */
  interrupt(shown: string): void {
    this.#callNow("engine_session_interrupt", ...text("shown", shown));
  }

  setSystemMessage(message: string): void {
    this.#callNow("engine_session_set_system_message", ...text("message", message));
  }

  /** Sets what the model is told at the end of each later prompt, such as the time of day. */
  setStateMessage(message: string): void {
    this.#callNow("engine_session_set_state_message", ...text("message", message));
  }

  /** Adds a scripted line, something overheard or a call's result, with no reply. */
  addMessage(role: Role, message: string): void {
    this.#callNow("engine_session_add_message", choice("role", "ROLE", role), ...text("message", message));
  }

  /** Gives this result to each of the last reply's calls that has none, if there are any. */
  answerOpenCalls(result: string): void {
    this.#callNow("engine_session_answer_open_calls", ...text("result", result));
  }

  /** Index 0 is the first, which is any system message, and -1 the last. */
  message(index: number): Message {
    return takeStruct("EngineMessage", ...this.#callNow<[Address]>("engine_session_message", index));
  }

  editMessage(index: number, message: string): void {
    this.#callNow("engine_session_edit_message", index, ...text("message", message));
  }

  removeMessages(first: number, count = 1): void {
    this.#callNow("engine_session_remove_messages", first, count);
  }

  /** Replaces the history with a list such as the `messages` that `info` gives. */
  setMessages(messages: readonly ChatMessage[] | string): void {
    this.#callNow("engine_session_set_messages", ...json("messages", messages));
  }

  status(): SessionStatus {
    const raw = blank("EngineSessionStatus");
    this.#callNow("engine_session_status", raw);
    return decode("EngineSessionStatus", raw);
  }

  async info(): Promise<SessionInfo> {
    return takeStruct("EngineSessionInfo", ...(await this.#call<[Address]>("engine_session_info")));
  }

  async fork(): Promise<Session> {
    return new Session(this.#engine, await this.#call("engine_session_fork"));
  }

  /** Keeps only the first so many turns. */
  async rewind(turns: number): Promise<void> {
    await this.#call("engine_session_rewind", turns);
  }

  async save({ withKv = false } = {}): Promise<Uint8Array> {
    return takeBytes(await this.#call("engine_session_save", Number(withKv)));
  }

  async saveFile(path: string, { withKv = false } = {}): Promise<void> {
    await this.#call("engine_session_save_file", Number(withKv), ...text("path", path));
  }

  /** Forgets the conversation. Without it, that happens when the session is garbage collected. */
  async close(): Promise<void> {
    forgotten.unregister(this);
    if (!this.#engine.isClosed) await (this.#closing ??= this.#call("engine_session_close"));
  }

  /** For calls that never wait for a step. */
  #callNow<Outputs>(name: FunctionName, ...inputs: unknown[]): Outputs {
    return call(name, this.#engine.handle, this.id, ...inputs);
  }

  #call<Outputs>(name: FunctionName, ...inputs: unknown[]): Promise<Outputs> {
    return callAsync(name, this.#engine.handle, this.id, ...inputs);
  }
}
