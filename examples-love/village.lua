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
local PLAYER_PRIORITY, REST_SECONDS, WALK_SPEED, REPLY_TOKENS, TURNS_KEPT = -10, 2, 220, 28, 6

function Village.new(engine)
  local village = setmetatable({ engine = engine, people = {}, player = { x = 500, y = 330 }, clock = 0 }, Village)
  for index, person in ipairs(PEOPLE) do
    local column, row = (index - 1) % 4, math.floor((index - 1) / 4)
    village.people[index] = {
      index = index, name = person[1], trade = person[2], session = engine:session(), turns = 0, text = "",
      home_x = 130 + 246 * column, y = 116 + 150 * row, x = 0, rest = 0, replies = 0,
    }
  end
  return village
end

function Village:ask(person, words, priority)
  local request = {
    session = person.session, user_message = words, priority = priority, max_tokens = REPLY_TOKENS, temperature = 0.5,
    seed = 100 * person.index + person.replies, -- The same playthrough on every run, however the frames fall.
  }
  if person.turns == 0 then
    request.system_message = ("%s You are %s, the %s."):format(WORLD, person.name, person.trade)
  end
  local said = ""
  person.request = self.engine:submit(request, function(piece)
    said = said .. piece:gsub("%s+", " ")
    person.text, person.is_answering = said, priority == PLAYER_PRIORITY
  end, function(done)
    person.request, person.rest, person.is_answering = nil, REST_SECONDS, priority == PLAYER_PRIORITY
    if done.finish == libengine.FINISH_FAILED then
      person.text, self.failure = ffi.string(done.error), ffi.string(done.error)
    elseif done.finish ~= libengine.FINISH_CANCELLED then
      person.turns, person.replies = person.turns + 1, person.replies + 1
      if done.finish == libengine.FINISH_MAX_TOKENS then person.text = said .. "..." end
    end
    -- Small talk starts afresh, so that a long game needs no more memory than a short one.
    if person.turns == TURNS_KEPT then
      self.engine:forget(person.session)
      person.turns = 0
    end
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

-- The nearest villager breaks off and answers first.
function Village:say(words)
  local person = self:nearest()
  person.heard = words
  if person.request then self.engine:cancel(person.request) end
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
    if not person.request and person.heard then
      self:ask(person, person.heard, PLAYER_PRIORITY)
      person.heard = nil
    elseif not person.request and person.rest <= 0 then
      self:ask(person, TOPICS[(person.index + person.replies) % #TOPICS + 1], 0)
    end
  end
end

return Village
