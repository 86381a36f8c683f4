export { Engine, plan, version, type LoadSettings, type SaveSettings } from "./engine.js";
export { EngineError } from "./native.js";
export type { Piece, Reply } from "./reply.js";
export type { RequestSettings } from "./requester.js";
export type { Session } from "./session.js";
export type * from "./types.js";
