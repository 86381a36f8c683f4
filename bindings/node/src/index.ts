export { Engine, gpus, plan, version, type LoadSettings, type ModelSettings, type SaveSettings } from "./engine.js";
export { EngineError } from "./native.js";
export type { ModelReader } from "./reader.js";
export type { Piece, Reply } from "./reply.js";
export type { RequestSettings } from "./requester.js";
export type { Session } from "./session.js";
export type * from "./types.js";
export { Workers, type WorkerSettings } from "./workers.js";
