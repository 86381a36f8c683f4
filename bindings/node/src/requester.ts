import type { Reply } from "./reply.js";
import type { Completion, Request } from "./types.js";

export interface RequestSettings extends Request {
  /** Cancels the request, which then rejects with the signal's reason. */
  signal?: AbortSignal;
}

/** What engines and sessions share. */
export abstract class Requester implements AsyncDisposable {
  /** Queues a request and returns at once. */
  abstract submit(request: RequestSettings): Reply;

  abstract close(): Promise<void>;

  /** Runs a request to its end. */
  async generate(request: RequestSettings): Promise<Completion> {
    return this.submit(request).completion;
  }

  /** Queues a request whose text comes piece by piece. */
  stream(request: RequestSettings): Reply {
    return this.submit({ ...request, stream: true });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
