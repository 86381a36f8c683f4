import js from "@eslint/js";
import ts from "typescript-eslint";

const globals = ["AbortController", "AbortSignal", "Buffer", "URL", "console", "fetch", "performance", "process"];

export default [
  { ignores: ["**/dist"] },
  js.configs.recommended,
  ...ts.configs.recommended,
  { languageOptions: { globals: Object.fromEntries(globals.map((name) => [name, "readonly"])) } },
];
