// Checked values, functions as tools, and durations.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setImmediate } from "node:timers";
import { Engine, MaxRoundsError, ReplyError, tool } from "libengine";
import { z } from "zod";
import { END_TOKEN, model, tokenOf } from "./tiny.js";

// It is short, since each byte is a token and the context has 512.
const chatTemplate = `{{ place }}{% for t in tools or [] %}{{ t.function.name }} {% endfor %}
{%- for m in messages %}{{ m.role }}: {{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};{% endfor %}assistant: `;
const engine = await Engine.create({ model, chatTemplate, threads: 1 });
after(() => engine.close());

// A reply ends as soon as its grammar lets it.
const brief = { userMessage: "Go.", seed: 1, logitBias: { [END_TOKEN]: 1000 } };
const oneCall = { ...brief, toolName: "rest" };
// One call has about 70 tokens.
const twoCalls = { ...brief, toolChoice: "required", minTokens: 90 };
const NO_RESULT = "The call was not completed.";

const hours = z.object({ hours: z.literal(8) });
const rest = (run, parameters = hours) => [tool({ name: "rest", parameters, run })];
const refusing = () => assert.fail("the function was run");
// Only the library's check at the end can find that no value fits.
const twice = z.array(z.literal(1)).length(2).meta({ contains: true, maxContains: 1 });

function open(context) {
  const session = engine.session();
  context.after(() => session.close());
  return session;
}

/** Gives what the model was told of its calls, once the session has shown that it takes another turn. */
async function results(session) {
  assert.equal((await session.generate({ ...brief, toolChoice: "none" })).finish, "end_token");
  const { messages } = await session.info();
  const answers = messages.filter(({ role }) => role === "tool");
  assert.deepEqual(
    answers.map((answer) => answer.tool_call_id),
    messages.flatMap((message) => message.tool_calls ?? []).map(({ id }) => id),
  );
  return answers.map(({ content }) => content);
}

test("parse gives the schema's output, on an engine and in a session", async (context) => {
  const schema = z.object({ name: z.literal("Mara").transform((name) => name.length) });
  assert.deepEqual(await engine.parse(schema, brief), { name: 4 });
  const session = open(context);
  assert.equal(await session.parse(z.literal(7), brief), 7);
  assert.equal(session.message(-1).text, "7");
});

test("a session's tools do not take the place of the answer that parse asks for", async (context) => {
  const session = open(context);
  session.configure({ tools: [{ type: "function", function: { name: "rest" } }] });
  const eager = { ...brief, logitBias: { [END_TOKEN]: 1000, [tokenOf("<")]: 500 } };
  assert.equal(await session.parse(z.literal(7), eager), 7);
  assert.deepEqual((await session.generate({ ...eager, jsonSchema: { const: 7 } })).toolNames, ["rest"]);
});

test("an object has only its listed properties, unless its schema asks for others", async () => {
  const more = { ...brief, logitBias: { [tokenOf(",")]: 1000 }, maxTokens: 20 };
  const one = { a: z.literal(1) };
  assert.deepEqual(await engine.parse(z.object({ b: z.object(one) }), more), { b: { a: 1 } });
  await assert.rejects(engine.parse(z.looseObject(one), more), { reason: "cut" });
});

test("parse says why a reply gives no value", async () => {
  const failure = (schema, settings) => engine.parse(schema, { ...brief, ...settings }).catch((error) => error);
  // Its start is a whole number, so only the finish tells.
  const cut = await failure(z.literal(1234), { maxTokens: 2 });
  assert.ok(cut instanceof ReplyError);
  assert.deepEqual([cut.reason, cut.completion.text, cut.completion.finish], ["cut", "12", "max_tokens"]);
  const mismatch = await failure(twice);
  assert.deepEqual([mismatch.reason, mismatch.completion.text], ["mismatch", "[1, 1]"]);
  const invalid = await failure(z.object({ hours: z.literal(8).refine(async () => false, "too long") }));
  assert.deepEqual([invalid.reason, invalid.issues[0].path], ["invalid", ["hours"]]);
  assert.match(invalid.message, /hours: too long/);
  assert.match((await failure({ type: "object" })).message, /must be a schema of zod/);
});

test("a tool gets checked arguments, and the model its result", async () => {
  const inMinutes = hours.transform((given) => ({ minutes: 60 * given.hours }));
  const tools = rest(async ({ minutes }) => ({ slept: minutes }), inMinutes);
  const { completion, calls } = await engine.runTools({ ...oneCall, tools });
  assert.deepEqual(calls, [{ id: calls[0].id, name: "rest", arguments: { minutes: 480 }, result: { slept: 480 } }]);
  assert.deepEqual([completion.finish, completion.toolCalls], ["end_token", []]);
  const prompt = await engine.detokenize(completion.promptTokens);
  assert.match(prompt, /user:.Go\.;assistant:.<tool_call>.*\{"slept":480\}/s);
  assert.equal(prompt.split("Go.").length, 2);
  assert.equal(engine.stats().sessions, 0);
});

test("a chat's variables last through the rounds, and a forced choice does not", async () => {
  const messages = { messages: [{ role: "user", content: "Go." }], place: "Alderford" };
  const tools = [tool({ name: "wave", run: () => {} })];
  const request = { ...brief, userMessage: undefined, messages, toolChoice: "required" };
  const { completion, calls } = await engine.runTools({ ...request, tools });
  assert.deepEqual([calls.length, calls[0].arguments], [1, {}]);
  assert.match(await engine.detokenize(completion.promptTokens), /Alderford.*null/s);
});

test("calls run one after another, and text is streamed", async (context) => {
  const session = open(context);
  const events = [];
  const tools = rest(async () => {
    events.push("start");
    await session.info();
    return `as ${events.push("end")}`;
  });
  let text = "";
  const { completion } = await session.runTools({ ...twoCalls, tools, onText: (more) => (text += more) });
  assert.deepEqual(events, ["start", "end", "start", "end"]);
  assert.ok(text && text === completion.text);
  session.removeMessages(-1);
  assert.deepEqual(await results(session), ["as 2", "as 4"]);
});

test("arguments that are not valid go back to the model", async (context) => {
  for (const [parameters, why] of [
    [hours.refine(() => false, "it is noon"), /it is noon/],
    [z.object({ twice }), /twice/],
  ]) {
    const session = open(context);
    const { calls } = await session.runTools({ ...oneCall, tools: rest(refusing, parameters) });
    assert.match(calls[0].refusal, why);
    assert.deepEqual(await results(session), [calls[0].refusal]);
  }
});

test("a function's exception reaches the caller, and not the model", async (context) => {
  const session = open(context);
  const secret = new Error("the vault is open");
  let count = 0;
  const tools = rest(() => (count++ ? Promise.reject(secret) : "done"));
  await assert.rejects(session.runTools({ ...twoCalls, tools }), (error) => error === secret);
  assert.deepEqual(await results(session), ["done", NO_RESULT]);
});

test("the calls of a reply that was cut are not run", async (context) => {
  const session = open(context);
  const running = session.runTools({ ...twoCalls, maxTokens: 90, tools: rest(refusing) });
  await assert.rejects(running, { name: "ReplyError", reason: "cut", calls: [] });
  assert.deepEqual(await results(session), [NO_RESULT]);
});

test("a call that is cut short, and settings that a run cannot keep, are errors", async (context) => {
  const request = { ...brief, tools: rest(() => "zzz"), toolName: "rest" };
  await assert.rejects(open(context).runTools({ ...request, maxTokens: 3 }), { reason: "cut" });
  await assert.rejects(open(context).runTools({ ...request, pin: true }), /leave pin out/);
  await assert.rejects(open(context).runTools({ ...request, session: 1 }), /leave session out/);
});

test("the rounds run out", async (context) => {
  const session = open(context);
  // The only answer is one that the model shuns, so each reply is a call.
  const logitBias = { ...brief.logitBias, [tokenOf("x")]: -1000 };
  const request = { ...brief, regex: "x", logitBias, maxRounds: 2, tools: rest(() => "zzz") };
  const error = await session.runTools(request).catch((error) => error);
  assert.ok(error instanceof MaxRoundsError, error);
  assert.deepEqual([error.calls.length, error.completion.toolNames], [2, ["rest"]]);
  assert.deepEqual(await results(session), ["zzz", "zzz", NO_RESULT]);
  await assert.rejects(session.runTools({ ...brief, maxRounds: 0, tools: [] }), RangeError);
});

test("a signal ends the loop in a function that never returns, and in a reply", async (context) => {
  const inCall = new AbortController();
  const stuck = rest(() => new Promise(() => inCall.abort(new Error("enough"))));
  const first = open(context);
  await assert.rejects(first.runTools({ ...twoCalls, tools: stuck, signal: inCall.signal }), /enough/);
  assert.deepEqual(await results(first), [NO_RESULT, NO_RESULT]);

  const inReply = new AbortController();
  const second = open(context);
  const abortNextReply = () => {
    engine.pause();
    setImmediate(() => inReply.abort(new Error("enough")));
    return "done";
  };
  const running = second.runTools({ ...oneCall, tools: rest(abortNextReply), signal: inReply.signal });
  await assert.rejects(running, /enough/).finally(() => engine.resume());
  assert.deepEqual(await results(second), ["done"]);
});

test("durations are in milliseconds too", async () => {
  const late = await engine.generate({ prompt: "Hi", ignoreEos: true, deadlineMs: 0.001 });
  assert.equal(late.finish, "deadline");
  const done = await engine.generate({ prompt: "Hi", maxTokens: 1, deadlineMs: 600_000 });
  assert.ok(done.totalUs > 0 && done.totalMs === done.totalUs / 1000);
  assert.ok(engine.stats().stepMsMax > 0);
  assert.throws(() => engine.submit({ prompt: "Hi", deadlineMs: 1, deadlineUs: 1 }), /either deadlineMs or deadlineUs/);
  assert.throws(() => engine.submit({ prompt: "Hi", deadlineMs: -1 }), /deadlineMs cannot be -1/);
});
