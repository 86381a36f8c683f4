import { takeBytes, takeStruct, text } from "./marshal.js";
import { callAsync, type Address, type FunctionName } from "./native.js";
import { Requester, type RequestSettings } from "./requester.js";
import type { Engine } from "./engine.js";
import type { Reply } from "./reply.js";
import type { SessionInfo } from "./types.js";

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
  }

  submit(request: RequestSettings): Reply {
    return this.#engine.submit({ ...request, session: this.id });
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

  async close(): Promise<void> {
    if (!this.#engine.isClosed) await (this.#closing ??= this.#call("engine_session_close"));
  }

  #call<Outputs>(name: FunctionName, ...inputs: unknown[]): Promise<Outputs> {
    return callAsync(name, this.#engine.handle, this.id, ...inputs);
  }
}
