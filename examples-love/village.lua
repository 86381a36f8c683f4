-- The villagers and the player: who stands where, and who says what.
local ffi = require("ffi")
local libengine = require("libengine")

local Village = {}
Village.__index = Village

-- Every system message starts with this, so its KV is computed once and read once a pass.
local WORLD = "Alder Ford is a village on a cold river. The bridge washed away in spring, so travellers wait at the "
  .. "inn for the ferry. Wolves have been heard in the pinewood, and the harvest is late. Speak as a villager, in one "
  .. "short sentence."
local PEOPLE = {
  { "Mara", "blacksmith" }, { "Osric", "miller" }, { "Ysolde", "innkeeper" }, { "Bram", "ferryman" },
  { "Tilda", "healer" }, { "Corin", "shepherd" }, { "Edda", "weaver" }, { "Hale", "priest" },
  { "Wren", "guard" }, { "Pia", "baker" }, { "Joss", "hunter" }, { "Nell", "beekeeper" },
}
local TOPICS = {
  "Who are you?", "What are you working on today?", "Have you heard the wolves?", "How is the harvest?",
  "What happened to the bridge?",
}
local BANNED = { "damn", "hell", "language model", "AI" }
local TIMES_OF_DAY = { "It is morning.", "It is noon.", "It is dusk.", "It is midnight." }
local PLAYER_PRIORITY, REST_SECONDS, WALK_SPEED, REPLY_TOKENS = -10, 2, 220, 28

function Village.new(engine)
  local village = setmetatable({ engine = engine, people = {}, player = { x = 500, y = 330 }, clock = 0 }, Village)
  for index, person in ipairs(PEOPLE) do
    local column, row = (index - 1) % 4, math.floor((index - 1) / 4)
    local session = engine:session({
      system_message = ("%s You are %s, the %s."):format(WORLD, person[1], person[2]),
      max_tokens = REPLY_TOKENS, temperature = 0.5, banned_phrases = BANNED, drop_old_turns = 1,
    })
    village.people[index] = {
      index = index, name = person[1], trade = person[2], session = session, text = "",
      home_x = 130 + 246 * column, y = 116 + 150 * row, x = 0, rest = 0, replies = 0,
    }
  end
  village:set_time_of_day(1)
  return village
end

-- This recomputes neither the world nor anyone's conversation.
function Village:set_time_of_day(index)
  self.time_of_day = (index - 1) % #TIMES_OF_DAY + 1
  self.notice = TIMES_OF_DAY[self.time_of_day]
  for _, person in ipairs(self.people) do self.engine:set_state(person.session, self.notice) end
end

function Village:ask(person, words, priority)
  local request = {
    session = person.session, user_message = words, priority = priority,
    seed = 100 * person.index + person.replies, -- The same playthrough on every run, however the frames fall.
  }
  local id
  person.shown = ""
  id = self.engine:submit(request, function(piece)
    if person.request ~= id then return end
    person.shown = person.shown .. piece
    person.text, person.is_answering = person.shown:gsub("%s+", " "), priority == PLAYER_PRIORITY
  end, function(done)
    if person.request ~= id then return end
    person.request, person.rest, person.is_answering = nil, REST_SECONDS, priority == PLAYER_PRIORITY
    person.replies = person.replies + 1
    if done.finish == libengine.FINISH_FAILED then
      person.text, self.failure = ffi.string(done.error), ffi.string(done.error)
    elseif done.finish == libengine.FINISH_MAX_TOKENS then
      person.text = person.text .. "..."
    end
  end)
  person.request = id
end

function Village:save(path)
  local sessions = {}
  for index, person in ipairs(self.people) do sessions[index] = person.session end
  self.notice = "Saving..."
  self.engine:save(sessions, path, function(done)
    self.notice = done.finish == libengine.FINISH_DONE and "Saved." or ffi.string(done.error)
  end)
end

-- The villagers talk on until their saved selves are ready.
function Village:load(path)
  self.notice = "Loading..."
  self.engine:restore(path, function(done)
    if done.finish ~= libengine.FINISH_DONE then
      self.notice = ffi.string(done.error)
      return
    end
    for index, person in ipairs(self.people) do
      if person.request then self.engine:cancel(person.request) end
      self.engine:close(person.session)
      person.session, person.request, person.rest = done.sessions[index - 1], nil, REST_SECONDS
      person.text, person.is_answering = "", false
    end
    local state = self.engine:state(self.people[1].session)
    for index, text in ipairs(TIMES_OF_DAY) do
      if text == state then self:set_time_of_day(index) end
    end
    self.notice = "Loaded."
  end)
end

function Village:nearest()
  local best, least = nil, math.huge
  for _, person in ipairs(self.people) do
    local distance = (person.x - self.player.x) ^ 2 + (person.y - self.player.y) ^ 2
    if distance < least then best, least = person, distance end
  end
  return best
end

-- The nearest villager breaks off, remembers only what the bubble has shown, and answers first.
function Village:say(words)
  local person = self:nearest()
  if person.request then self.engine:interrupt(person.session, person.shown) end
  self:ask(person, words, PLAYER_PRIORITY)
end

function Village:walk(dx, dy, seconds)
  self.player.x = math.max(10, math.min(990, self.player.x + dx * WALK_SPEED * seconds))
  self.player.y = math.max(30, math.min(465, self.player.y + dy * WALK_SPEED * seconds))
end

function Village:update(seconds)
  self.clock = self.clock + seconds
  for _, person in ipairs(self.people) do
    person.x = person.home_x + 36 * math.sin(0.3 * self.clock + 2 * person.index)
    person.rest = person.rest - seconds
    if not person.request and person.rest <= 0 then
      self:ask(person, TOPICS[(person.index + person.replies) % #TOPICS + 1], 0)
    end
  end
end

return Village
