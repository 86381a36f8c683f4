import { parse, type ParseSettings } from "./parse.js";
import type { Reply } from "./reply.js";
import type { Schema } from "./schema.js";
import type { ToolRun, ToolSettings } from "./tool-loop.js";
import type { Completion, Request } from "./types.js";

export interface RequestSettings extends Request {
  /** Cancels the request, which then rejects with the signal's reason. */
  signal?: AbortSignal;
}

/** What engines and sessions share. */
export abstract class Requester implements AsyncDisposable {
  /** Queues a request and returns at once. */
  abstract submit(request: RequestSettings): Reply;

  /** Runs the tools that the model calls, and gives it their results, until it answers. */
  abstract runTools(request: ToolSettings): Promise<ToolRun>;

  abstract close(): Promise<void>;

  /** Runs a request to its end. */
  async generate(request: RequestSettings): Promise<Completion> {
    return this.submit(request).completion;
  }

  /** Holds the reply to a schema, and gives its checked value. Rejects with a `ReplyError` if there is none. */
  parse<Value>(schema: Schema<Value>, request: ParseSettings): Promise<Value> {
    return parse(this, schema, request);
  }

  /** Queues a request whose text comes piece by piece. */
  stream(request: RequestSettings): Reply {
    return this.submit({ ...request, stream: true });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
