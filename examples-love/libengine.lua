-- libengine for LuaJIT. It reads the installed header, so every function, field and constant is there under its C name.
local ffi = require("ffi")

local libengine = {}
local C

local LIBRARY = { Windows = "bin/engine.dll", OSX = "lib/libengine.dylib" }

-- `prefix` is the folder that holds include/ and lib/.
function libengine.open(prefix)
  local file = assert(io.open(prefix .. "/include/libengine.h", "rb"))
  local header = file:read("*a"):gsub("\r", ""):gsub("//[^\n]*", "")
  file:close()
  for name, value in header:gmatch("#define ENGINE_(%S+) (%S+)") do
    libengine[name] = value == "UINT64_MAX" and ffi.cast("uint64_t", -1) or tonumber(value)
  end
  ffi.cdef((header:gsub("#ifdef __cplusplus.-#endif", ""):gsub("#[^\n]*", "")))
  C = ffi.load(prefix .. "/" .. (LIBRARY[ffi.os] or "lib/libengine.so"))
end

local message = ffi.new("const char *[1]")

local function check(status)
  if status == libengine.OK then return end
  local text = ffi.string(message[0])
  C.engine_free(message[0])
  error(text, 3)
end

-- Gives the struct, and what must outlive its use. A list of strings is a table.
local function with_defaults(name, init, settings)
  local struct, kept = ffi.new(name), { settings }
  check(init(struct, ffi.sizeof(struct), message))
  for field, value in pairs(settings) do
    if type(value) == "table" then
      struct[field:gsub("s$", "") .. "_count"] = #value
      value = ffi.new("const char *[?]", #value, value)
      kept[#kept + 1] = value
    end
    struct[field] = value
    if type(value) == "string" then struct[field .. "_len"] = #value end
  end
  return struct, kept
end

local Engine = {}
Engine.__index = Engine

-- Returns at once; follow it with `progress`.
function libengine.load(settings)
  local handle = ffi.new("EngineHandle[1]")
  local options, kept = with_defaults("EngineOptions", C.engine_options_init, settings)
  check(C.engine_create_async(options, handle, message))
  return setmetatable({ handle = handle[0], listeners = {}, kept = kept }, Engine)
end

-- The share that is loaded, and whether the engine can be used.
function Engine:progress()
  local loaded, is_ready = ffi.new("float[1]"), ffi.new("uint32_t[1]")
  check(C.engine_load_progress(self.handle, loaded, is_ready, message))
  return loaded[0], is_ready[0] ~= 0
end

function Engine:destroy() check(C.engine_destroy(self.handle, message)) end

-- A conversation whose turns take these settings.
function Engine:session(settings)
  local session = ffi.new("EngineSessionId[1]")
  check(C.engine_session_create(self.handle, session, message))
  local request, kept = with_defaults("EngineRequest", C.engine_request_init, settings)
  self.kept.request = kept
  check(C.engine_session_configure(self.handle, session[0], request, message))
  return session[0]
end

function Engine:close(session) check(C.engine_session_close(self.handle, session, message)) end

-- Keeps the session's latest turn with `shown` as its reply.
function Engine:interrupt(session, shown)
  check(C.engine_session_interrupt(self.handle, session, shown, #shown, message))
end

function Engine:set_state(session, text)
  check(C.engine_session_set_state_message(self.handle, session, text, #text, message))
end

function Engine:state(session)
  local info = ffi.new("const EngineSessionInfo *[1]")
  check(C.engine_session_info(self.handle, session, info, message))
  local text = ffi.string(info[0].state_message, info[0].state_message_len)
  C.engine_free(info[0])
  return text
end

-- The text of a message; -1 is the last.
function Engine:message(session, index)
  local found = ffi.new("const EngineMessage *[1]")
  check(C.engine_session_message(self.handle, session, index, found, message))
  local text = ffi.string(found[0].text, found[0].text_len)
  C.engine_free(found[0])
  return text
end

local function listen(engine, id, listener)
  engine.listeners[tonumber(id[0])] = listener
  return tonumber(id[0])
end

-- `update` calls `on_text(piece)` and at last `on_end(completion)`, which must not keep its argument.
function Engine:submit(settings, on_text, on_end)
  local id = ffi.new("EngineRequestId[1]")
  local request, kept = with_defaults("EngineRequest", C.engine_request_init, settings)
  request.stream = 1
  check(C.engine_submit(self.handle, request, id, message))
  return listen(self, id, { on_text = on_text, on_end = on_end, kept = kept })
end

-- Saves a list of sessions with their KV, while the game goes on.
function Engine:save(sessions, path, on_end)
  local id, list = ffi.new("EngineRequestId[1]"), ffi.new("EngineSessionId[?]", #sessions, sessions)
  check(C.engine_submit_save(self.handle, list, #sessions, 1, path, #path, id, message))
  return listen(self, id, { on_end = on_end })
end

-- The completion has the `sessions`, from index 0.
function Engine:restore(path, on_end)
  local id = ffi.new("EngineRequestId[1]")
  check(C.engine_submit_restore_file(self.handle, path, #path, id, message))
  return listen(self, id, { on_end = on_end })
end

function Engine:cancel(id) check(C.engine_cancel(self.handle, id, message)) end

local function deliver(engine, event)
  local id = tonumber(event.id)
  local listener = engine.listeners[id]
  if event.completion == nil then
    listener.on_text(ffi.string(event.text, event.text_len))
  else
    engine.listeners[id] = nil
    listener.on_end(event.completion)
  end
end

-- Works for at most this long, then calls the listeners.
function Engine:update(budget_us)
  check(C.engine_step(self.handle, budget_us, nil, message))
  local polled = ffi.new("const EngineEvent *[1]")
  while true do
    check(C.engine_poll_event(self.handle, polled, message))
    if polled[0] == nil then return end
    -- The finalizer frees it only if a listener raises an error.
    local event = ffi.gc(polled[0], C.engine_free)
    deliver(self, event)
    C.engine_free(ffi.gc(event, nil))
  end
end

function Engine:stats()
  local stats = ffi.new("EngineStats", { size = ffi.sizeof("EngineStats") })
  check(C.engine_stats(self.handle, stats, message))
  return stats
end

-- Sets the budget of the device's memory: VRAM if there is a GPU, and otherwise RAM.
function Engine:set_budget(bytes)
  local vram, ram = libengine.UNSET, bytes
  if self:stats().vram_budget_bytes > 0 then vram, ram = ram, vram end
  check(C.engine_set_budget(self.handle, vram, ram, message))
end

return libengine
