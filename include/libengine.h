// libengine: runs local language models inside your program. MIT OR Apache-2.0. Generated from src/ffi by cbindgen.
//
//     EngineOptions options;
//     engine_options_init(&options, sizeof options, NULL);
//     options.model = "path/to/model.gguf";
//     EngineHandle engine;
//     const char *error;
//     if (engine_create(&options, &engine, &error)) { puts(error); engine_free(error); return 1; }
//
//     EngineRequest request;
//     engine_request_init(&request, sizeof request, NULL);
//     request.user_message = "Name three rivers.";
//     if (engine_submit(engine, &request, NULL, &error)) { puts(error); engine_free(error); return 1; }
//
//     const EngineCompletion *done = NULL;
//     while (!done) {
//         engine_step(engine, 2000, NULL, NULL);  // at most about 2 ms of this frame
//         engine_poll_completed(engine, &done, NULL);
//     }
//     puts(done->error ? done->error : done->text);
//     engine_free(done);
//     engine_destroy(engine, NULL);
//
// Arguments   Handle, inputs, outputs, then `error`. Inputs other than `model_bytes` are copied before the call
//             returns. Outputs are written only on success, and may be NULL unless you must free or close what they
//             receive. A flag is 0 or not 0.
// Errors      A call returns ENGINE_OK or an ENGINE_ERROR_ status. On failure, unless `error` is NULL, `*error` gets a
//             message. A refused call changes nothing. After ENGINE_ERROR_DEVICE or ENGINE_ERROR_INTERNAL from a step,
//             every request has completed as failed; poll them, then destroy the engine.
// Ownership   Each pointer that an output receives, error messages included, is yours until you give it to
//             engine_free. It outlives its engine. Pointers inside a struct are freed with the struct.
// Text        UTF-8, paths included, as a pointer and a length in bytes. The length ENGINE_NUL_TERMINATED, which is
//             the default in structs, reads a C string. Text from the library also ends in a NUL, which is not counted.
// Threads     Every function may be called from any thread, at the same time as any other; only steps may not overlap
//             each other. A call waits for a running step only if it says "between steps".
// Callbacks   They must not throw or longjmp. They may call anything but engine_step, engine_wait and engine_destroy.
//             `on_read` may not make calls that wait for a step either.
// Signals     The library's threads block every signal but those that report their own faults, or that Mono's
//             collector uses.
// Fork        In a forked child, the parent's engines give ENGINE_ERROR_INVALID_ARGUMENT, and engine_destroy leaves them
//             alone. So it is with workers. New engines work there, on the CPU if the parent has used a GPU.
// Versions    Structs begin with their size and grow only at the end. Nothing is read or written past that size. Fields
//             that an older program lacks take their defaults. A newer program gets ENGINE_ERROR_VERSION if it sets a
//             field that this library lacks; in a result, `size` tells it how many bytes were filled.

#ifndef LIBENGINE_H
#define LIBENGINE_H

#include <stdint.h>

// Rises whenever this header gains something. A library runs programs built for its own version or an earlier one.
#define ENGINE_ABI_VERSION 2

// Leaves a `uint64_t` setting to the engine.
#define ENGINE_UNSET UINT64_MAX

// Leave a `uint32_t` or a `float` setting to the engine.
#define ENGINE_UNSET_32 UINT32_MAX

#define ENGINE_UNSET_FLOAT -1e30

// The length of text that ends at its first NUL.
#define ENGINE_NUL_TERMINATED UINT64_MAX

#define ENGINE_ROLE_SYSTEM 0

#define ENGINE_ROLE_USER 1

#define ENGINE_ROLE_ASSISTANT 2

// The result of a call.
#define ENGINE_ROLE_TOOL 3

// CUDA when it works, then a Vulkan GPU that works and is faster than the CPU, and otherwise the CPU. engine_info
// tells which, and why.
#define ENGINE_DEVICE_AUTO 0

#define ENGINE_DEVICE_CPU 1

#define ENGINE_DEVICE_CUDA 2

#define ENGINE_DEVICE_VULKAN 3

// Weights stay as the file has them.
#define ENGINE_QUANTIZE_NONE 0

#define ENGINE_QUANTIZE_Q8_0 1

#define ENGINE_QUANTIZE_Q4_0 2

#define ENGINE_KV_F16 0

// About half the memory, at a small cost in accuracy.
#define ENGINE_KV_Q8 1

#define ENGINE_POLICY_FIRST_COME 0

// By prompt length plus `max_tokens`.
#define ENGINE_POLICY_SHORTEST_FIRST 1

// A request gives its slot to a waiting one after each time slice.
#define ENGINE_POLICY_ROUND_ROBIN 2

// No request waits for others.
#define ENGINE_BATCH_IMMEDIATE 0

// Waits up to 50 ms for 32 requests; at most 64 in a pass.
#define ENGINE_BATCH_BALANCED 1

// Waits up to 10 ms for 8 requests; at most 32 in a pass.
#define ENGINE_BATCH_LATENCY 2

// Waits up to 100 ms for 32 requests; at most 64 in a pass.
#define ENGINE_BATCH_THROUGHPUT 3

// Speculation changes the speed, and never a reply.
#define ENGINE_SPECULATE_OFF 0

// Guesses that a reply goes on as its last tokens did earlier in the prompt or the reply.
#define ENGINE_SPECULATE_LOOKUP 1

// Also asks `draft_model`.
#define ENGINE_SPECULATE_DRAFT 2

// Whichever of the other two has been faster. All three give the same replies.
#define ENGINE_HOST_LAYERS_MEASURED 0

// Layers in RAM are copied to the GPU in every pass.
#define ENGINE_HOST_LAYERS_STREAM 1

// The CPU multiplies by them, in passes of up to 16 rows without adapters or experts.
#define ENGINE_HOST_LAYERS_CPU 2

#define ENGINE_LOG_WARNING 0

#define ENGINE_LOG_INFO 1

// The request is for a reply.
#define ENGINE_POOLING_NONE 0

// The mean of the final hidden states of all tokens.
#define ENGINE_POOLING_MEAN 1

// The final hidden state of the last token.
#define ENGINE_POOLING_LAST 2

// The final hidden state of the first token, such as `[CLS]`. Only for an encoder.
#define ENGINE_POOLING_FIRST 3

// The one of those three that the model's files name; see EngineInfo.
#define ENGINE_POOLING_MODEL 4

// The reply is text, calls, or text and then calls.
#define ENGINE_TOOL_CHOICE_AUTO 0

// The model is not told of the tools.
#define ENGINE_TOOL_CHOICE_NONE 1

#define ENGINE_TOOL_CHOICE_REQUIRED 2

// The budget for a step of one whole pass: at least a token for each running reply, and a chunk of prompt.
#define ENGINE_WHOLE_PASS UINT64_MAX

// The timeout that never runs out.
#define ENGINE_FOREVER UINT64_MAX

// Has not had a slot yet.
#define ENGINE_STATE_PENDING 0

#define ENGINE_STATE_PREFILL 1

#define ENGINE_STATE_DECODE 2

// Has given up its slot, and will go on where it left off.
#define ENGINE_STATE_PREEMPTED 3

#define ENGINE_STATE_COMPLETED 4

// As any new thread has it.
#define ENGINE_WORKER_PRIORITY_NORMAL 0

#define ENGINE_WORKER_PRIORITY_LOW 1

#define ENGINE_WORKER_PRIORITY_LOWEST 2

// On Linux this needs the capability CAP_SYS_NICE, or a raised RLIMIT_NICE.
#define ENGINE_WORKER_PRIORITY_HIGH 3

#define ENGINE_FINISH_END_TOKEN 0

#define ENGINE_FINISH_STOP_STRING 1

#define ENGINE_FINISH_MAX_TOKENS 2

// The context has no room for another token.
#define ENGINE_FINISH_CONTEXT_FULL 3

#define ENGINE_FINISH_CANCELLED 4

#define ENGINE_FINISH_DEADLINE 5

// The completion's `status` and `error` say why.
#define ENGINE_FINISH_FAILED 6

// A save or a restore has succeeded.
#define ENGINE_FINISH_DONE 7

// It ended with an end token, but its answer or a call does not fit its schema. `schema_error` says why.
#define ENGINE_FINISH_SCHEMA_MISMATCH 8

// It writes text, scores continuations, and gives embeddings.
#define ENGINE_MODEL_KIND_DECODER 0

// It only gives embeddings.
#define ENGINE_MODEL_KIND_ENCODER 1

// It only scores documents against a query.
#define ENGINE_MODEL_KIND_RERANKER 2

// It has memory of its own, which the VRAM budget covers.
#define ENGINE_GPU_KIND_DISCRETE 0

// Its memory is RAM, which the RAM budget covers.
#define ENGINE_GPU_KIND_INTEGRATED 1

// A program on the CPU that acts as a GPU. It is used only if it is asked for.
#define ENGINE_GPU_KIND_SOFTWARE 2

// The save had no KV, or the session is not from a save.
#define ENGINE_RESTORED_KV_NOT_SAVED 0

#define ENGINE_RESTORED_KV_USED 1

// The save is from another model, or another file of this one.
#define ENGINE_RESTORED_KV_OTHER_MODEL 2

// The save is from another device, release, KV type or quantizing on load.
#define ENGINE_RESTORED_KV_OTHER_ARITHMETIC 3

// The budget had no room for it.
#define ENGINE_RESTORED_KV_NO_ROOM 4

// VRAM, or RAM on the CPU.
#define ENGINE_TIER_DEVICE 0

// RAM beside a GPU.
#define ENGINE_TIER_RAM 1

// The model's file, from which each pass reads the layer again.
#define ENGINE_TIER_FILE 2

// ENGINE_OK or an ENGINE_ERROR_ value. The numbers never change.
typedef int32_t EngineStatus;

// An engine. It is never 0, and never reused: a destroyed one gives ENGINE_ERROR_INVALID_ARGUMENT.
typedef uint64_t EngineHandle;

// Counts up from 1 in each engine.
typedef uint64_t EngineSessionId;

// One of a session's messages.
typedef struct EngineMessage {
    uint64_t size;
    // An ENGINE_ROLE_ value.
    uint64_t role;
    const char *text;
    uint64_t text_len;
    // What a reply thought before its text.
    const char *reasoning;
    uint64_t reasoning_len;
    // A reply's calls, as a list in the OpenAI shape.
    const char *tool_calls_json;
    uint64_t tool_calls_json_len;
} EngineMessage;

// Gets an ENGINE_LOG_ level and a message that lasts only for the call. It is called on any thread, and on several
// at once, until engine_destroy returns.
typedef void (*EngineLogCallback)(void *user_data, uint32_t level, const char *message, uint64_t message_len);

// Gets the share that is loaded, from 0 to 1, on the thread that called engine_create. Return 0 to go on, or anything
// else to cancel.
typedef uint32_t (*EngineProgressCallback)(void *user_data, float loaded);

// Threads that engines share. It is never 0, and never reused.
typedef uint64_t EngineWorkersHandle;

// Fills `buffer` with up to `byte_count` bytes of the model from `offset`. Return how many, which may be fewer, or a
// negative number of your own to fail. It is called on any thread, one call at a time for each engine, until
// engine_destroy returns or, with `model_read_once`, until the load ends. Calls that wait for a step refuse it.
typedef int64_t (*EngineReadCallback)(void *read_user_data, uint64_t offset, void *buffer, uint64_t byte_count);

// Begin with engine_options_init; only `model`, or a buffer or a reader in its place, has no default.
typedef struct EngineOptions {
    uint64_t size;
    // A model folder, a GGUF file, or any part of a split one. Its files stay open. One that is replaced by a rename
    // goes on working; one that is overwritten gives ENGINE_ERROR_BAD_FILE when it is next read.
    const char *model;
    uint64_t model_len;
    // An ENGINE_DEVICE_ value.
    uint32_t device;
    // An ENGINE_QUANTIZE_ value, for weights that the file holds as floats.
    uint32_t quantize;
    // An ENGINE_KV_ value.
    uint32_t kv_type;
    // An ENGINE_POLICY_ value: who goes first within a priority.
    uint32_t policy;
    // An ENGINE_BATCH_ value.
    uint32_t batch_preset;
    // From 1 to 100: the engine steps on its own thread for this share of the time. 0, the default: you step.
    uint32_t background_duty_percent;
    // CPU threads, counting the one that steps. Unset: one per fast core, or all that the shared workers have.
    uint64_t threads;
    // The most tokens in a prompt and its reply. Unset: the model's own. Memory is taken only as it is used.
    uint64_t context_tokens;
    // Requests that run at once. Unset: 64.
    uint64_t slots;
    // Requests that may wait for a slot. Unset: 16,384.
    uint64_t max_queue;
    // The most prompt tokens in a pass. Unset: the fewest at which the device reaches full speed.
    uint64_t chunk_tokens;
    // The wait that is worth one level of priority. Unset: 5 s.
    uint64_t ageing_us;
    // A request's turn under ENGINE_POLICY_ROUND_ROBIN. Unset: 250 ms.
    uint64_t time_slice_us;
    // Requests to wait for, the longest wait, and the most requests in a pass. Unset: as `batch_preset` has them.
    uint64_t min_batch;
    uint64_t batch_timeout_us;
    uint64_t max_batch;
    // Covers weights, KV and scratch. Unset: four fifths of what is free.
    uint64_t vram_budget_bytes;
    // The same on the CPU. Beside a GPU it bounds what moves out of VRAM, and unset is half of what is free.
    uint64_t ram_budget_bytes;
    // How far memory grows only to keep finished requests' KV. Unset: 16,384 tokens, and at most 1 GiB.
    uint64_t prefix_cache_bytes;
    // Forces a CPU instruction set, such as "avx2". NULL: the fastest.
    const char *instruction_set;
    uint64_t instruction_set_len;
    // A `CUcontext` of yours to work in, which must outlive the engine. NULL: the device's primary context.
    void *cuda_context;
    // NULL: nothing is logged.
    EngineLogCallback on_log;
    EngineProgressCallback on_progress;
    // Passed to `on_log` and `on_progress`.
    void *user_data;
    // A GGUF file in memory, at any alignment. The engine packs its own copy of the weights, and reads this one again
    // for layers that do not fit. Keep it unchanged for as long as the engine lives, unless `model_read_once` is set.
    const void *model_bytes;
    // Where a GGUF file starts within the file `model`, such as a game's archive. Any alignment will do.
    uint64_t model_offset;
    // The length of the GGUF file in memory, in a reader, or at `model_offset`. Unset: up to the file's end.
    uint64_t model_byte_count;
    // Jinja source to use in place of the model's own chat template. NULL: the model's.
    const char *chat_template;
    uint64_t chat_template_len;
    // An ENGINE_SPECULATE_ value, for requests that do not choose. Unset: by `draft_model`, or else by lookup.
    uint64_t speculation;
    // A smaller model with the same tokenizer. It takes its memory from the budget, and is always resident.
    const char *draft_model;
    uint64_t draft_model_len;
    // From 1 to 31 guesses for each reply in a pass. Unset: as many as pay, which may be none.
    uint64_t draft_tokens;
    // An ENGINE_HOST_LAYERS_ value: how a GPU uses the layers that are in RAM.
    uint64_t host_layers;
    // From engine_workers_create: threads that other engines may share. 0, the default: the engine starts its own.
    EngineWorkersHandle workers;
    // Reads a GGUF file of `model_byte_count` bytes that only you can, such as one in a compressed or encrypted archive.
    EngineReadCallback on_read;
    // Passed to `on_read`.
    void *read_user_data;
    // Flag: the model is read only until the load ends, and its buffer or reader can then be freed. Every weight stays
    // on the device in exchange: the minimum budget covers them all, and layers cannot be evicted.
    uint64_t model_read_once;
    // With CUDA or Vulkan as the device: the `index` of a GPU from engine_gpu. Unset: CUDA's first, or Vulkan's best.
    uint64_t device_index;
} EngineOptions;

// What a model needs on the device that the options choose. Bytes are of VRAM, or of RAM on the CPU or an integrated GPU.
typedef struct EnginePlan {
    // Set by the caller to `sizeof(EnginePlan)`.
    uint64_t size;
    // 1 if the device is a GPU with its own memory.
    uint64_t uses_vram;
    uint64_t context_tokens;
    uint64_t slots;
    uint64_t layers;
    // Embeddings, final norm and output head, which are always resident.
    uint64_t core_bytes;
    // All layers together.
    uint64_t layer_bytes;
    // With all that a draft model takes.
    uint64_t scratch_bytes;
    // KV with every slot's context full.
    uint64_t kv_bytes;
    // The sum of those four.
    uint64_t total_bytes;
    // The smallest budget that runs one short request, without a draft model.
    uint64_t minimum_bytes;
    // The budget given, or the default one.
    uint64_t budget_bytes;
    // Layers that stay resident under it with little KV, and with every slot's context full.
    uint64_t layers_fit_idle;
    uint64_t layers_fit_full;
} EnginePlan;

// Names the work of an engine_plan_async.
typedef uint64_t EnginePlanHandle;

// Counts up from 1 in each engine.
typedef uint64_t EngineAdapterId;

// Begin with engine_request_init, then set exactly one of `user_message`, `messages_json`, `prompt` and `tokens`.
// A session's turn may have none, and the character then speaks unprompted.
// Control tokens that are spelled out in a message stay plain text.
typedef struct EngineRequest {
    uint64_t size;
    // A chat of one message, as plain text that needs no escaping.
    const char *user_message;
    uint64_t user_message_len;
    // Optional; begins the chat. In a session it replaces the one before, so it need be sent only once.
    const char *system_message;
    uint64_t system_message_len;
    // A chat in the OpenAI shape: `[{"role": "user", "content": "Hi"}]`. Or an object with that list as `messages`,
    // which may have OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`; other fields go to the template.
    const char *messages_json;
    uint64_t messages_json_len;
    // Raw text to continue, after the model's start token if it has one.
    const char *prompt;
    uint64_t prompt_len;
    // Ids, used as given.
    const uint32_t *tokens;
    uint64_t token_count;
    // Makes this the session's next turn, so send only what is new. 0: none.
    EngineSessionId session;
    // Unset: up to an end token or a full context. 0 only computes the prompt.
    uint64_t max_tokens;
    // Unset, these four and `repetition_penalty` take the model's own value, if its files give one.
    // 0 takes the most likely token; otherwise the default is 1.
    float temperature;
    // 0 keeps every token.
    uint32_t top_k;
    // 1 keeps every token.
    float top_p;
    // 0 keeps every token.
    float min_p;
    // The same request and seed give the same reply, whatever else runs. Unset: a different seed each time.
    uint64_t seed;
    // Up to 64 strings of up to 1,024 bytes, which end the reply and are left out of its text. They may spell
    // control tokens.
    const char *const *stop;
    // Their lengths; NULL if all are C strings.
    const uint64_t *stop_lens;
    uint64_t stop_count;
    // Ends the request this long after it is submitted. Unset: never.
    uint64_t deadline_us;
    // Lower runs first, and may take the slot of a higher one. Default 0.
    int32_t priority;
    // Flag: also delivers the reply piece by piece, through engine_poll_event.
    uint32_t stream;
    // Flag: goes on past end tokens.
    uint32_t ignore_eos;
    // Flags: fill the completion's fields of the same names.
    uint32_t logprobs;
    uint32_t prompt_logprobs;
    // Flag: reads control tokens that are spelled out in `prompt` as control tokens. Never set it for users' text.
    uint32_t parse_special;
    // Flag: a chat that outgrows the context loses its oldest turns, and keeps its system message.
    uint32_t drop_old_turns;
    // Flag: keeps the prompt's KV on the device until engine_unpin.
    uint32_t pin;
    // From engine_adapter_load. 0: none.
    EngineAdapterId adapter;
    // The default, 1, applies the adapter as it was trained, and 0 not at all.
    float adapter_scale;
    // Flag: delivers a chat reply's reasoning piece by piece too.
    uint32_t stream_reasoning;
    // An ENGINE_POOLING_ value. With one, the request gives the prompt's embedding and no reply.
    uint32_t pooling;
    // Flag: scales the embedding to length 1. Unset, it is done unless an encoder's files say otherwise.
    uint32_t normalize;
    // Divides the positive logits of recent tokens, the prompt's included, and multiplies the negative ones.
    float repetition_penalty;
    // Taken from the logit of each token that the reply has used: once, and for each use.
    float presence_penalty;
    float frequency_penalty;
    // Every penalty looks at this many of the latest tokens. Default 1,024; at most 4,096.
    uint32_t penalty_window;
    // DRY: a token that would lengthen a repeat of n >= `dry_allowed_length` tokens loses
    // `dry_multiplier` times `dry_base` to the power n - `dry_allowed_length`. Defaults 0, 1.75 and 2.
    float dry_multiplier;
    float dry_base;
    uint32_t dry_allowed_length;
    // Up to 20: fills the completion's `top_tokens`, `top_logprobs` and `logprobs`.
    uint32_t top_logprobs;
    // A list like `stop`. A repeat cannot span a token that contains one. NULL: a line end, `:`, `"` and `*`.
    const char *const *dry_breakers;
    const uint64_t *dry_breaker_lens;
    uint64_t dry_breaker_count;
    // Up to 1,024 tokens, and what is added to their logits. -INFINITY bans one.
    const uint32_t *bias_tokens;
    const float *bias_values;
    uint64_t bias_count;
    // No end token comes before the reply has this many, unless its grammar allows nothing else.
    uint64_t min_tokens;
    // Up to 128 replies, which share the prompt's KV and come in one completion. Reply i has the seed `seed` + i.
    uint64_t n;
    // At most one of these five holds the answer to a form; each may have 256 KiB. Only a reply that ends with
    // ENGINE_FINISH_END_TOKEN is whole. One that is invalid or unsupported arrives as a failed completion.
    const char *json_schema;
    uint64_t json_schema_len;
    const char *regex;
    uint64_t regex_len;
    const char *lark;
    uint64_t lark_len;
    const char *gbnf;
    uint64_t gbnf_len;
    // A list like `stop`.
    const char *const *choices;
    const uint64_t *choice_lens;
    uint64_t choice_count;
    // A list like `stop`, of up to 256 texts to score after the prompt in place of a reply. A session stays as it was.
    const char *const *continuations;
    const uint64_t *continuation_lens;
    uint64_t continuation_count;
    // Functions that a chat's reply may call, in the OpenAI shape:
    // `[{"type": "function", "function": {"name": "wave", "description": "...", "parameters": {...}}}]`.
    const char *tools_json;
    uint64_t tools_json_len;
    // Makes the reply one call of this tool.
    const char *tool_name;
    uint64_t tool_name_len;
    // An ENGINE_TOOL_CHOICE_ value.
    uint32_t tool_choice;
    // Flag, set by default: one reply may make several calls.
    uint32_t parallel_tool_calls;
    // An ENGINE_SPECULATE_ value. Unset: the engine's.
    uint64_t speculation;
    // A list like `stop`, of up to 16,384 words or phrases that no reply has as whole words, in any case. Each line of
    // a string is a phrase of up to 256 bytes, so one string may be a whole file.
    const char *const *banned_phrases;
    const uint64_t *banned_phrase_lens;
    uint64_t banned_phrase_count;
    // Up to 64 tokens that end the reply as a stop string does, and add no text.
    const uint32_t *stop_token_ids;
    uint64_t stop_token_id_count;
    // Closes a chat reply's reasoning after this many tokens, so that the answer begins. Unset: no limit.
    uint64_t max_reasoning_tokens;
    // A list like `stop`, of up to 1,024 texts that a reranker scores against `prompt`, which is their query.
    const char *const *documents;
    const uint64_t *document_lens;
    uint64_t document_count;
    // Flag: cuts a text to embed, or a query and document, to the context. Otherwise one that is too long fails.
    uint64_t truncate;
    // Told to the model at the end of this prompt only, in place of the session's. It never becomes a message.
    const char *state_message;
    uint64_t state_message_len;
    // The words that a chat's reply begins with. A session keeps them, but they are not part of the completion's text.
    const char *reply_start;
    uint64_t reply_start_len;
    // Flag: the reply goes on from the chat's last message, which is the assistant's.
    uint32_t continue_final_message;
    // Flag: the reply takes the place of the session's last one. With the same seed it is the same reply.
    uint32_t regenerate;
    // The date that the chat template sees, in seconds since 1970. Unset: the session's, or else the clock's.
    uint64_t unix_time;
    // Flag: delivers the names and the arguments of tool calls as they are written.
    uint64_t stream_tool_calls;
    // Flag: the session's request is sent again, for the reply to its calls' results. Its messages, `system_message`,
    // `reply_start`, `continue_final_message` and `regenerate` are ignored, and no call is forced. All else holds,
    // including the template's variables. It fails unless a tool's result follows the session's last reply.
    uint64_t after_tool_results;
} EngineRequest;

// Counts up from 1 in each engine.
typedef uint64_t EngineRequestId;

// The counts are 0 once the request has completed.
typedef struct EngineRequestStatus {
    // Set by the caller to `sizeof(EngineRequestStatus)`.
    uint64_t size;
    // An ENGINE_STATE_ value.
    uint64_t state;
    // 0 until the prompt is tokenized.
    uint64_t prompt_tokens;
    uint64_t prompt_tokens_done;
    uint64_t generated_tokens;
} EngineRequestStatus;

// A tool call that is being written. One that the reply's end cuts short is not in the completion.
typedef struct EngineStreamedCall {
    uint64_t size;
    // Its place among the reply's calls.
    uint64_t index;
    const char *id;
    uint64_t id_len;
    // The tool's name.
    const char *name;
    uint64_t name_len;
} EngineStreamedCall;

// How a request ended. Only `error` and `next` are ever NULL.
typedef struct EngineCompletion {
    uint64_t size;
    EngineRequestId id;
    // An ENGINE_FINISH_ value.
    uint32_t finish;
    // ENGINE_OK and NULL, unless the request failed.
    EngineStatus status;
    const char *error;
    uint64_t error_len;
    // The whole reply, without its reasoning, a stop string or end token.
    const char *text;
    uint64_t text_len;
    // The generated ids, with those of a stop string or end token.
    const uint32_t *tokens;
    uint64_t token_count;
    // All that the model saw before the reply, a session's history included.
    const uint32_t *prompt_tokens;
    uint64_t prompt_token_count;
    // If asked for: each token's natural log probability, before penalties, constraints and temperature.
    const float *logprobs;
    uint64_t logprob_count;
    // The same for the prompt, from its second token on.
    const float *prompt_logprobs;
    uint64_t prompt_logprob_count;
    // Prompt tokens that came from the cache.
    uint64_t cached_tokens;
    // Messages that `drop_old_turns` left out: the first so many after the system message.
    uint64_t dropped_messages;
    uint64_t preemptions;
    // From submission to its first slot, to its first token (0 if it made none), and to its end.
    uint64_t queued_us;
    uint64_t first_token_us;
    uint64_t total_us;
    // What a chat reply thought before its answer, such as the text within `<think>` and `</think>`.
    const char *reasoning;
    uint64_t reasoning_len;
    // For a request with `pooling` that ended with ENGINE_FINISH_MAX_TOKENS.
    const float *embedding;
    uint64_t embedding_count;
    // If asked for: the `top_count` likeliest tokens at each of the `token_count` positions, in order.
    const uint32_t *top_tokens;
    const float *top_logprobs;
    uint64_t top_count;
    // The reply's whole calls, which are not part of `text`, as a list in the OpenAI shape.
    const char *tool_calls_json;
    uint64_t tool_calls_json_len;
    // The same as C strings: each call's name, and its arguments as a JSON object.
    const char *const *tool_names;
    const char *const *tool_arguments;
    uint64_t tool_call_count;
    // For each continuation, the sum of its tokens' log probabilities and their number. The request then ends with
    // ENGINE_FINISH_MAX_TOKENS.
    const float *scores;
    const uint32_t *score_token_counts;
    uint64_t score_count;
    // The next of a request's `n` replies. It is freed with the first.
    const struct EngineCompletion *next;
    // For each document, the reranker's logit, which is higher for a better match. The request then ends with
    // ENGINE_FINISH_MAX_TOKENS, and `prompt_tokens` holds every pair of query and document, one after another.
    const float *relevance;
    uint64_t relevance_count;
    // The bytes of a save that was given no path.
    const uint8_t *saved;
    uint64_t saved_len;
    // The sessions that a restore has opened.
    const EngineSessionId *sessions;
    uint64_t session_count;
    // If the request has both `prompt_logprobs` and `top_logprobs`: that many of the likeliest tokens for each of
    // `prompt_logprobs`, one run after another.
    const uint32_t *prompt_top_tokens;
    const float *prompt_top_logprobs;
    uint64_t prompt_top_count;
    // Why the answer does not fit `json_schema`, or a call its tool's parameters. Empty if all fit.
    const char *schema_error;
    uint64_t schema_error_len;
} EngineCompletion;

// A piece of a request's text, or its completion.
typedef struct EngineEvent {
    uint64_t size;
    // As engine_submit gave it.
    EngineRequestId id;
    // Which of the request's `n` replies a piece belongs to.
    uint64_t reply;
    // Whole UTF-8, and never part of a stop string. Empty beside a completion.
    const char *text;
    uint64_t text_len;
    // Flag: the text is reasoning, which comes before the answer and only with `stream_reasoning`.
    uint64_t is_reasoning;
    // With `stream_tool_calls`: the call whose JSON arguments the text is part of, and otherwise NULL. The text of a
    // call's first piece may be empty.
    const struct EngineStreamedCall *call;
    // NULL in a piece. Otherwise this is the request's last event.
    const struct EngineCompletion *completion;
} EngineEvent;

// Counts run from creation. Percentiles are within 2% of the true value, and never below it.
typedef struct EngineStats {
    // Set by the caller to `sizeof(EngineStats)`.
    uint64_t size;
    // Requests that have not had a slot yet.
    uint64_t requests_pending;
    uint64_t requests_prefilling;
    uint64_t requests_decoding;
    uint64_t requests_preempted;
    // Requests that have ended, for any reason.
    uint64_t requests_completed;
    // Of those, the ones cancelled or past their deadline.
    uint64_t requests_cancelled;
    uint64_t requests_failed;
    // Requests that have not ended and have no slot.
    uint64_t queue_length;
    uint64_t queue_capacity;
    uint64_t slots_used;
    uint64_t slots;
    uint64_t sessions;
    uint64_t preemptions;
    // Passes through the model.
    uint64_t batches;
    // Requests in a pass.
    double mean_batch_size;
    // How many requests of the mean length so far fit at once without moving a layer off the device.
    uint64_t recommended_batch_size;
    uint64_t max_batch_size;
    // Prompt tokens computed, not taken from the cache.
    uint64_t prefill_tokens;
    uint64_t generated_tokens;
    // Rates count only time spent on passes; a mixed pass is shared out by rows.
    double prefill_tokens_per_second;
    double decode_tokens_per_second;
    uint64_t first_token_us_mean;
    uint64_t first_token_us_p50;
    uint64_t first_token_us_p99;
    uint64_t between_tokens_us_mean;
    uint64_t between_tokens_us_p50;
    uint64_t between_tokens_us_p99;
    // Steps that had work to do.
    uint64_t steps;
    uint64_t step_us_p50;
    uint64_t step_us_p99;
    uint64_t step_us_max;
    uint64_t page_bytes;
    // Pages held by requests, sessions and pins.
    uint64_t pages_in_use;
    // Pages kept on the device only for the prefix cache.
    uint64_t pages_cached;
    // Cached pages moved from VRAM to RAM.
    uint64_t pages_in_ram;
    uint64_t pages_swapped_out;
    uint64_t pages_swapped_in;
    // Ended requests that took tokens from the prefix cache, and those that took none.
    uint64_t prefix_hits;
    uint64_t prefix_misses;
    // The share of prompt tokens that came from the cache.
    double prefix_hit_rate;
    uint64_t prefix_cached_tokens;
    // Cached pages dropped for their room.
    uint64_t prefix_evictions;
    uint64_t prefix_bytes;
    // 0 on the CPU.
    uint64_t vram_budget_bytes;
    uint64_t vram_bytes;
    uint64_t ram_budget_bytes;
    uint64_t ram_bytes;
    // 1 from a change of budget or of layer settings until memory has been rearranged and given back.
    uint64_t memory_pending;
    // The smallest budget that the device's memory (VRAM, or RAM on the CPU) can be set to now.
    uint64_t minimum_budget_bytes;
    // The parts of the device's memory.
    uint64_t weight_bytes;
    uint64_t kv_bytes;
    uint64_t scratch_bytes;
    uint64_t adapter_bytes;
    uint64_t layers_in_vram;
    uint64_t layers_in_ram;
    uint64_t layers_in_file;
    uint64_t layer_bytes_in_vram;
    uint64_t layer_bytes_in_ram;
    uint64_t layer_bytes_in_file;
    // Layers that a pass found resident, and those that it had to fetch.
    uint64_t layer_hits;
    uint64_t layer_misses;
    uint64_t layer_promotions;
    uint64_t layer_evictions;
    // Weights and pages moved between tiers, and weights read from the file after loading.
    uint64_t bytes_moved;
    // Time that steps spent on such moves instead of on passes.
    uint64_t stalled_us;
    // Buffers taken from the device or the system, given back, and refused.
    uint64_t buffers_allocated;
    uint64_t buffers_freed;
    uint64_t allocation_failures;
    // Page copies waiting, and done.
    uint64_t copies_queued;
    uint64_t copies_done;
    // Weights that passes copied from RAM to the GPU, and the time that the GPU waited for them.
    uint64_t bytes_streamed;
    uint64_t stream_stalled_us;
    // Uploads that found a pinned staging buffer in the pool, and those that had to allocate one.
    uint64_t staging_reuses;
    uint64_t staging_allocations;
    // Matrix products that the CPU ran for the GPU, from layers in RAM.
    uint64_t cpu_products;
    // Tokens that a grammar left no choice about, and that needed no pass of their own.
    uint64_t forced_tokens;
    // Requests whose grammar was found compiled, and those that had it compiled.
    uint64_t grammar_cache_hits;
    uint64_t grammar_cache_misses;
    // Guesses that passes checked, those that were right, and their share.
    uint64_t draft_tokens;
    uint64_t draft_tokens_accepted;
    double draft_acceptance_rate;
    // Passes through the draft model.
    uint64_t draft_passes;
    // Set aside for its weights, scratch and KV, and part of `scratch_bytes`; 0 while the budget has no room for it.
    uint64_t draft_model_bytes;
    // Flag, set from a pause until the engine is resumed.
    uint64_t is_paused;
    // The time for which the engine has been paused. No deadline or timing counts it.
    uint64_t paused_us;
    // The CPU threads in use, counting the one that steps.
    uint64_t threads;
    // 0 while the host steps.
    uint64_t background_duty_percent;
} EngineStats;

// The model and its device. Each text is a C string.
typedef struct EngineInfo {
    uint64_t size;
    const char *model_name;
    // Such as "llama".
    const char *architecture;
    // What most weights are held in, such as "Q8_0".
    const char *weight_type;
    // In hex. It tells models apart, whatever their path and however they are quantized on load.
    const char *fingerprint;
    uint64_t parameters;
    uint64_t layers;
    // Token ids are below this.
    uint64_t vocabulary;
    // The model's own limit, and this engine's.
    uint64_t model_context_tokens;
    uint64_t context_tokens;
    // The ids that end a reply.
    const uint32_t *end_tokens;
    uint64_t end_token_count;
    // Flag. Without a template, a model takes only `prompt` and `tokens`.
    uint32_t has_chat_template;
    // ENGINE_DEVICE_CPU, ENGINE_DEVICE_CUDA or ENGINE_DEVICE_VULKAN.
    uint32_t device;
    const char *device_name;
    // Why this device was chosen.
    const char *device_reason;
    // An ENGINE_MODEL_KIND_ value.
    uint32_t model_kind;
    // The ENGINE_POOLING_ value that ENGINE_POOLING_MODEL stands for. Where the model's files name none, it is the
    // last token for a decoder and the mean for an encoder.
    uint32_t pooling;
    // The floats in an embedding.
    uint64_t embedding_length;
    // Sixteen hex digits that stand for the model, its weights in memory, the KV type and how the device computes.
    // Engines with the same id give the same bits for the same request and settings. It is the same on every CPU.
    const char *arithmetic_id;
} EngineInfo;

// A GPU as one driver offers it. An NVIDIA card is offered by CUDA and by Vulkan. Each text is a C string.
typedef struct EngineGpu {
    uint64_t size;
    const char *name;
    // ENGINE_DEVICE_CUDA or ENGINE_DEVICE_VULKAN. To choose this GPU, give it as the option `device`.
    uint32_t device;
    // An ENGINE_GPU_KIND_ value.
    uint32_t kind;
    // To choose this GPU, give it as the option `device_index`.
    uint64_t index;
    // All of its memory, used or not.
    uint64_t memory_bytes;
    // Why it cannot be used, or an empty text. One that seems usable can still fail its self-test.
    const char *unusable_reason;
} EngineGpu;

// Messages that wait to be polled. It is never 0, and never reused.
typedef uint64_t EngineLogHandle;

// A session's completed turns.
typedef struct EngineSessionInfo {
    uint64_t size;
    uint64_t turns;
    // The last turn's prompt and reply.
    const uint32_t *tokens;
    uint64_t token_count;
    // Every message, replies included; `[]` in a session of raw text.
    const char *messages_json;
    uint64_t messages_json_len;
    const char *state_message;
    uint64_t state_message_len;
} EngineSessionInfo;

// What can be told of a session without copying it.
typedef struct EngineSessionStatus {
    // Set by the caller to `sizeof(EngineSessionStatus)`.
    uint64_t size;
    uint64_t turns;
    // With the system message.
    uint64_t message_count;
    // The date that its chat template sees, in seconds since 1970: when it was first created.
    uint64_t unix_time;
    // Flag: it has a turn that has not ended.
    uint32_t is_busy;
    // An ENGINE_RESTORED_KV_ value. Whatever KV is missing, the next turn computes.
    uint32_t restored_kv;
    // The tokens whose KV came from the save.
    uint64_t restored_tokens;
} EngineSessionStatus;

#define ENGINE_OK 0

// An option, request, pointer or handle is not valid.
#define ENGINE_ERROR_INVALID_ARGUMENT 1

// A file could not be opened, read or written.
#define ENGINE_ERROR_IO 2

// A model or saved session is truncated or damaged.
#define ENGINE_ERROR_BAD_FILE 3

// The input is valid, but needs something that this build lacks.
#define ENGINE_ERROR_UNSUPPORTED 4

// A budget, the device or the system has no room.
#define ENGINE_ERROR_OUT_OF_MEMORY 5

// The device is missing or has failed.
#define ENGINE_ERROR_DEVICE 6

// The progress callback cancelled the load.
#define ENGINE_ERROR_CANCELLED 7

// Submit again after some requests have completed.
#define ENGINE_ERROR_QUEUE_FULL 8

// The call cannot be made now: a step, a load, a session's turn or a callback is under way.
#define ENGINE_ERROR_BUSY 9

// No request, pin or session has this id.
#define ENGINE_ERROR_NOT_FOUND 10

// A bug in the library.
#define ENGINE_ERROR_INTERNAL 11

// The program uses something from a newer header than the library's.
#define ENGINE_ERROR_VERSION 12

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The ENGINE_ABI_VERSION that the library was built with.
uint32_t engine_abi_version(void);

// The release, such as "0.1.0". It is static, and need not be freed.
const char *engine_version(void);

// Frees anything that the library has handed out. NULL, or any other address that is not on loan, is ignored.
void engine_free(const void *pointer);

// Gives one message; free it with engine_free. Index 0 is the first, which is any system message, and -1 the last.
EngineStatus engine_session_message(EngineHandle engine,
                                    EngineSessionId session,
                                    int64_t index,
                                    const struct EngineMessage **message,
                                    const char **error);

// Replaces the system message. A turn that runs keeps the old one.
EngineStatus engine_session_set_system_message(EngineHandle engine,
                                               EngineSessionId session,
                                               const char *text,
                                               uint64_t text_len,
                                               const char **error);

// Sets what the model is told at the end of each later prompt, such as the time of day; empty text for nothing. It
// never becomes a message, so changing it recomputes only the last exchange.
EngineStatus engine_session_set_state_message(EngineHandle engine,
                                              EngineSessionId session,
                                              const char *text,
                                              uint64_t text_len,
                                              const char **error);

// Adds a message with no reply: a scripted line as ENGINE_ROLE_ASSISTANT, or something overheard as ENGINE_ROLE_USER.
// While a turn runs, it will follow that turn's reply. As ENGINE_ROLE_TOOL it is the result of the first of the last
// reply's calls that has none yet.
EngineStatus engine_session_add_message(EngineHandle engine,
                                        EngineSessionId session,
                                        uint32_t role,
                                        const char *text,
                                        uint64_t text_len,
                                        const char **error);

// Gives `text` as the result of each of the last reply's calls that has none. Call it when a tool loop ends early,
// since many templates take no turn after a call without a result. If no call is open, it succeeds and changes nothing.
// ENGINE_ERROR_BUSY: a turn has not ended.
EngineStatus engine_session_answer_open_calls(EngineHandle engine,
                                              EngineSessionId session,
                                              const char *text,
                                              uint64_t text_len,
                                              const char **error);

// Changes a message's text. ENGINE_ERROR_BUSY: a turn has not ended.
EngineStatus engine_session_edit_message(EngineHandle engine,
                                         EngineSessionId session,
                                         int64_t index,
                                         const char *text,
                                         uint64_t text_len,
                                         const char **error);

// Removes `count` messages from the index `first` on. ENGINE_ERROR_BUSY: a turn has not ended.
EngineStatus engine_session_remove_messages(EngineHandle engine,
                                            EngineSessionId session,
                                            int64_t first,
                                            uint64_t count,
                                            const char **error);

// Replaces the whole history with a list such as engine_session_info gives. ENGINE_ERROR_BUSY: a turn has not ended.
EngineStatus engine_session_set_messages(EngineHandle engine,
                                         EngineSessionId session,
                                         const char *messages_json,
                                         uint64_t messages_json_len,
                                         const char **error);

// Sets every default. Pass `sizeof(EngineOptions)`.
EngineStatus engine_options_init(struct EngineOptions *options, uint64_t size, const char **error);

// Loads a model, and blocks until it is ready. After a failure nothing is left allocated.
EngineStatus engine_create(const struct EngineOptions *options, EngineHandle *engine, const char **error);

// Returns at once, and loads on another thread. Until engine_load_progress says that it is ready, the engine gives
// ENGINE_ERROR_BUSY; engine_destroy cancels the load. `on_progress` must be NULL.
EngineStatus engine_create_async(const struct EngineOptions *options, EngineHandle *engine, const char **error);

// Gives the share that is loaded, from 0 to 1, and whether the engine can be used. If the load has failed, this and
// every other call give its error; the engine must still be destroyed.
EngineStatus engine_load_progress(EngineHandle engine, float *loaded, uint32_t *is_ready, const char **error);

// Ends the engine's threads and frees its memory; unfinished requests are dropped, but a save to a file is finished
// first. It wakes calls that other threads have in the engine, and waits for them to return. Destroy every engine
// before you unload the library.
EngineStatus engine_destroy(EngineHandle engine, const char **error);

// Destroys the engine, the workers or the log that `*handle` names, and ignores any other value. It has the shape of a
// runtime's cleanup hook, which can be registered before the handle is known.
void engine_release(const uint64_t *handle);

// Tells what engine_create would need with these options, without reading the weights. Set `plan->size` first.
EngineStatus engine_plan(const struct EngineOptions *options, struct EnginePlan *plan, const char **error);

// Returns at once, and does engine_plan's work on another thread. Call engine_plan_poll until that has ended.
// Until then, keep `model_bytes`, the read callback with its data, and the library itself.
EngineStatus engine_plan_async(const struct EngineOptions *options, EnginePlanHandle *planning, const char **error);

// Tells whether the work has ended. If so it fills `plan` or gives the work's error, and the handle is spent. Set
// `plan->size` first.
EngineStatus engine_plan_poll(EnginePlanHandle planning,
                              struct EnginePlan *plan,
                              uint32_t *is_ready,
                              const char **error);

// Sets every default. Pass `sizeof(EngineRequest)`.
EngineStatus engine_request_init(struct EngineRequest *request, uint64_t size, const char **error);

// Queues a request. After ENGINE_OK exactly one completion follows. Text is tokenized on another thread, so a
// prompt that is too long, or a chat that is malformed, arrives as a failed completion.
//
// ENGINE_ERROR_QUEUE_FULL: try again later. ENGINE_ERROR_BUSY: the session's last turn has not ended.
EngineStatus engine_submit(EngineHandle engine,
                           const struct EngineRequest *request,
                           EngineRequestId *id,
                           const char **error);

// Works for `budget_us` microseconds plus at most one small tile, or less if nothing is ready, and gives the number of
// requests that have not ended. 0 is the smallest slice that makes progress. ENGINE_WHOLE_PASS also waits for
// requests that are being tokenized or collected, so a loop of such steps never spins. On a GPU, a budget is the
// card's time: the call returns at once, and a thread of the engine's runs as many passes as fit.
//
// While the engine is paused a step computes nothing, and ENGINE_WHOLE_PASS sleeps for up to 10 ms.
//
// ENGINE_ERROR_BUSY: another step is running. An engine with a background duty refuses steps.
EngineStatus engine_step(EngineHandle engine, uint64_t budget_us, uint64_t *unfinished, const char **error);

// Sleeps until there is text or a completion to poll, the time runs out, or the engine is destroyed. It does no work:
// use it when the engine, or another thread of yours, steps.
EngineStatus engine_wait(EngineHandle engine, uint64_t timeout_us, uint32_t *has_events, const char **error);

// The request completes as cancelled within a step, with its text so far. For one that has ended this does nothing.
// The id of reply i of a request for `n`, from i = 1 on, cancels that reply alone.
EngineStatus engine_cancel(EngineHandle engine, EngineRequestId id, const char **error);

// Starts every request submitted so far, without waiting for a fuller batch.
EngineStatus engine_flush(EngineHandle engine, const char **error);

// Tells how far a request, or one of its replies, has come, as of the last step. Set `status->size` first.
EngineStatus engine_request_status(EngineHandle engine,
                                   EngineRequestId id,
                                   struct EngineRequestStatus *status,
                                   const char **error);

// Stops computing, and stops the clock that deadlines and timings go by. It returns at once; a step or a background
// slice that is running stops at its end. Every other call still works, and steps still end cancelled requests and
// give memory back. Pausing a paused engine does nothing.
EngineStatus engine_pause(EngineHandle engine, const char **error);

// Goes on where engine_pause stopped. Resuming an engine that is not paused does nothing.
EngineStatus engine_resume(EngineHandle engine, const char **error);

// Changes the option `threads` from the next step on, which changes no reply. On the CPU, each thread beyond those that
// the engine was created with takes its scratch from the budget, and joins in after the running pass.
//
// ENGINE_ERROR_OUT_OF_MEMORY: the budget has no room for that scratch, or the system refuses a thread.
EngineStatus engine_set_threads(EngineHandle engine, uint64_t threads, const char **error);

// Changes the option `background_duty_percent`. From 1 to 100 the engine steps on its own thread and refuses your
// steps, and with 0 you step again.
EngineStatus engine_set_background_duty(EngineHandle engine, uint32_t percent, const char **error);

// Starts threads for up to 64 engines to share through the option `workers`. `threads` counts the thread that steps,
// so one less is started; ENGINE_UNSET is one for each of `cpus`, or else for each core. `cpus` lists the logical
// processors that they may run on, and may be empty. `priority` is an ENGINE_WORKER_PRIORITY_ value. Both also apply
// to those engines' own stepping threads, and never to a thread of yours.
//
// ENGINE_ERROR_UNSUPPORTED: the system does not grant the priority, or cannot bind threads to processors.
EngineStatus engine_workers_create(uint64_t threads,
                                   const uint32_t *cpus,
                                   uint64_t cpu_count,
                                   uint32_t priority,
                                   EngineWorkersHandle *workers,
                                   const char **error);

// Gives up the handle. Engines that use the workers go on, and the threads end with the last of them. Destroy all
// workers before you unload the library.
EngineStatus engine_workers_destroy(EngineWorkersHandle workers, const char **error);

// Takes the next piece of text or completion of any request, in the order that they came, or gives NULL if there is
// none. So a completion comes after all of its request's text. Free the event with engine_free.
EngineStatus engine_poll_event(EngineHandle engine, const struct EngineEvent **event, const char **error);

// Takes the oldest completion, or gives NULL if there is none. Free it with engine_free.
EngineStatus engine_poll_completed(EngineHandle engine, const struct EngineCompletion **completion, const char **error);

// Takes the next piece of text from any request with `stream` set, or gives NULL if there is none. Free it with
// engine_free. A piece is whole UTF-8 and never part of a stop string. A request's pieces add up to its completion's
// text, and all are queued before the completion is. Those of its reasoning come first, and only with
// `stream_reasoning`. Reply i of a request for `n` has its id plus i, which no other request gets. It discards the
// pieces of `stream_tool_calls`.
EngineStatus engine_poll_text(EngineHandle engine,
                              EngineRequestId *id,
                              const char **text,
                              uint64_t *text_len,
                              uint32_t *is_reasoning,
                              const char **error);

// Gives the statistics as of the last step. Set `stats->size` first.
EngineStatus engine_stats(EngineHandle engine, struct EngineStats *stats, const char **error);

// Describes the model and the device. Free the result with engine_free.
EngineStatus engine_info(EngineHandle engine, const struct EngineInfo **info, const char **error);

// Turns up to 8 MiB of text into ids, on the calling thread. Free them with engine_free. `add_start` begins with the
// model's start token, if it has one; `parse_special` is as in EngineRequest.
EngineStatus engine_tokenize(EngineHandle engine,
                             const char *text,
                             uint64_t text_len,
                             uint32_t add_start,
                             uint32_t parse_special,
                             const uint32_t **tokens,
                             uint64_t *token_count,
                             const char **error);

// Turns ids into text; free it with engine_free. `show_special` spells out control tokens. Bytes that are not UTF-8
// become U+FFFD.
EngineStatus engine_detokenize(EngineHandle engine,
                               const uint32_t *tokens,
                               uint64_t token_count,
                               uint32_t show_special,
                               const char **text,
                               uint64_t *text_len,
                               const char **error);

// Starts to record steps, ops and transfers, keeping the latest 262,144. On a GPU each op is then waited for, which
// is slower. Runs between steps.
EngineStatus engine_trace_start(EngineHandle engine, const char **error);

// Gives the record as JSON that ui.perfetto.dev opens; free it with engine_free. Runs between steps.
EngineStatus engine_trace_stop(EngineHandle engine, const char **json, uint64_t *json_len, const char **error);

// Describes one of the machine's GPUs, counted from 0, or gives NULL if there are no more. Free the result with
// engine_free. It loads the drivers, which can take some tenths of a second, and a missing one is no error.
EngineStatus engine_gpu(uint64_t position, const struct EngineGpu **gpu, const char **error);

// Creates a log, which keeps its last 1024 messages until they are polled. For an engine to write to it, set `on_log`
// to engine_log_write and `user_data` to the address of the log's handle.
EngineStatus engine_log_create(EngineLogHandle *log, const char **error);

// An EngineLogCallback that adds the message to the log whose handle `user_data` points to. If that log has been
// destroyed, the message is dropped.
void engine_log_write(void *user_data, uint32_t level, const char *message, uint64_t message_len);

// Takes the oldest message and its ENGINE_LOG_ level, or gives NULL if there is none. Free it with engine_free.
EngineStatus engine_log_poll(EngineLogHandle log,
                             uint32_t *level,
                             const char **message,
                             uint64_t *message_len,
                             const char **error);

// Frees a log, with the messages that it still has.
EngineStatus engine_log_destroy(EngineLogHandle log, const char **error);

// Gives the completed turns as bytes for a saved game; free them with engine_free. Without `with_kv` they are few,
// and the first turn after restoring recomputes the history. It blocks, and copies the KV between steps.
EngineStatus engine_session_save(EngineHandle engine,
                                 EngineSessionId session,
                                 uint32_t with_kv,
                                 const uint8_t **bytes,
                                 uint64_t *byte_count,
                                 const char **error);

// The same, into a file that is replaced whole or not at all.
EngineStatus engine_session_save_file(EngineHandle engine,
                                      EngineSessionId session,
                                      uint32_t with_kv,
                                      const char *path,
                                      uint64_t path_len,
                                      const char **error);

// Opens a session from saved bytes. A chat opens under any model, and engine_session_status tells whether its KV
// could be used. Runs between steps.
//
// ENGINE_ERROR_BAD_FILE: the bytes are damaged. ENGINE_ERROR_INVALID_ARGUMENT: they hold several sessions, or raw
// text in the tokens of another vocabulary.
EngineStatus engine_session_restore(EngineHandle engine,
                                    const uint8_t *bytes,
                                    uint64_t byte_count,
                                    EngineSessionId *session,
                                    const char **error);

// The same, from a file.
EngineStatus engine_session_restore_file(EngineHandle engine,
                                         const char *path,
                                         uint64_t path_len,
                                         EngineSessionId *session,
                                         const char **error);

// Saves the sessions as they are now, with what they share written once, and returns at once. A thread of the
// engine's does the work between steps. It ends as a request does, with ENGINE_FINISH_DONE, and can be cancelled.
// With a `path` the file is replaced whole or not at all; with NULL the completion has the bytes as `saved`.
EngineStatus engine_submit_save(EngineHandle engine,
                                const EngineSessionId *sessions,
                                uint64_t session_count,
                                uint32_t with_kv,
                                const char *path,
                                uint64_t path_len,
                                EngineRequestId *id,
                                const char **error);

// Opens every session of a save, whose bytes it copies. Steps put their KV into the cache, each within its budget.
// The completion, with ENGINE_FINISH_DONE, has the `sessions` in the order that they were saved in.
EngineStatus engine_submit_restore(EngineHandle engine,
                                   const uint8_t *bytes,
                                   uint64_t byte_count,
                                   EngineRequestId *id,
                                   const char **error);

// The same, from a file, which a thread of the engine's reads.
EngineStatus engine_submit_restore_file(EngineHandle engine,
                                        const char *path,
                                        uint64_t path_len,
                                        EngineRequestId *id,
                                        const char **error);

// Opens a conversation, which keeps its history and its KV between turns, and takes one request at a time. A turn
// that fails leaves no trace in it, and one that is cancelled leaves only its system message.
EngineStatus engine_session_create(EngineHandle engine, EngineSessionId *session, const char **error);

// Opens a second session with the same completed turns, which shares their KV. Runs between steps.
EngineStatus engine_session_fork(EngineHandle engine,
                                 EngineSessionId original,
                                 EngineSessionId *session,
                                 const char **error);

// Makes the request's tools and settings the session's, in place of any before. Each later turn takes them for the
// fields that it leaves at their defaults, and saves keep them. The request has no prompt, but its `system_message`
// and `state_message`, if it has them, are set too.
EngineStatus engine_session_configure(EngineHandle engine,
                                      EngineSessionId session,
                                      const struct EngineRequest *settings,
                                      const char **error);

// Keeps the session's latest turn with `shown` as its reply: the part that the player has seen or heard. If the turn
// still runs, it completes as cancelled. The result is the same however far the engine has got, even if the turn has
// ended, and the next turn may be submitted at once.
EngineStatus engine_session_interrupt(EngineHandle engine,
                                      EngineSessionId session,
                                      const char *shown,
                                      uint64_t shown_len,
                                      const char **error);

// Keeps only the first `turns` turns. Runs between steps. ENGINE_ERROR_BUSY: a turn has not ended.
EngineStatus engine_session_rewind(EngineHandle engine, EngineSessionId session, uint64_t turns, const char **error);

// Forgets a session; a request that it has goes on. Runs between steps. engine_destroy closes all sessions.
EngineStatus engine_session_close(EngineHandle engine, EngineSessionId session, const char **error);

// Gives a copy of the history; free it with engine_free.
EngineStatus engine_session_info(EngineHandle engine,
                                 EngineSessionId session,
                                 const struct EngineSessionInfo **info,
                                 const char **error);

// Set `status->size` first.
EngineStatus engine_session_status(EngineHandle engine,
                                   EngineSessionId session,
                                   struct EngineSessionStatus *status,
                                   const char **error);

// Reads a LoRA adapter from a PEFT folder or a GGUF file, on this thread while steps go on, and adds it between steps.
// Requests may name it at once; the next steps move it to the device. Its files are not needed afterwards.
//
// ENGINE_ERROR_OUT_OF_MEMORY: the budget has no room for it.
EngineStatus engine_adapter_load(EngineHandle engine,
                                 const char *path,
                                 uint64_t path_len,
                                 EngineAdapterId *adapter,
                                 const char **error);

// The same, from the bytes of a GGUF file.
EngineStatus engine_adapter_load_bytes(EngineHandle engine,
                                       const void *bytes,
                                       uint64_t byte_count,
                                       EngineAdapterId *adapter,
                                       const char **error);

// Requests that were submitted with it go on, and a step frees its memory once they have ended. Runs between steps.
EngineStatus engine_adapter_unload(EngineHandle engine, EngineAdapterId adapter, const char **error);

// Tells how many of a request's prompt tokens would come from the cache now, and how many it has, without submitting
// it. It blocks while it tokenizes, and runs between steps.
EngineStatus engine_cached_tokens(EngineHandle engine,
                                  const struct EngineRequest *request,
                                  uint64_t *cached_tokens,
                                  uint64_t *prompt_tokens,
                                  const char **error);

// Releases the prompt that a completed request with `pin` holds. Runs between steps.
EngineStatus engine_unpin(EngineHandle engine, EngineRequestId id, const char **error);

// Drops all cached KV that no request, session or pin holds. Runs between steps.
EngineStatus engine_clear_cache(EngineHandle engine, const char **error);

// Changes the budgets while requests run; ENGINE_UNSET leaves one as it is. Memory moves over the next steps, so keep
// stepping until the stats' `memory_pending` is 0. Replies may slow down, but do not change.
//
// ENGINE_ERROR_OUT_OF_MEMORY: the budget is below the stats' `minimum_budget_bytes`.
EngineStatus engine_set_budget(EngineHandle engine, uint64_t vram_bytes, uint64_t ram_bytes, const char **error);

// When not all layers fit, those with a lower number stay on the device. All start at 0. Runs between steps.
EngineStatus engine_set_layer_priority(EngineHandle engine,
                                       uint64_t first_layer,
                                       uint64_t layer_count,
                                       int32_t priority,
                                       const char **error);

// Keeps layers in an ENGINE_TIER_ or a slower one, whatever room there is; ENGINE_TIER_DEVICE lets them return.
// They move over the next steps, as after engine_set_budget. Runs between steps.
EngineStatus engine_evict_layers(EngineHandle engine,
                                 uint64_t first_layer,
                                 uint64_t layer_count,
                                 uint32_t tier,
                                 const char **error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LIBENGINE_H */
