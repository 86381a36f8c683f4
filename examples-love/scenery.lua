-- Draws the village.
local g = love.graphics

local scenery = {}
local BUBBLE_WIDTH = 224
local DAYLIGHT = { 1, 1.1, 0.8, 0.5 }
local COATS = { { 0.75, 0.3, 0.25 }, { 0.3, 0.4, 0.7 }, { 0.6, 0.35, 0.65 }, { 0.85, 0.6, 0.2 }, { 0.2, 0.55, 0.55 } }

local function house(x, y)
  g.setColor(0.88, 0.82, 0.68)
  g.rectangle("fill", x - 20, y - 18, 40, 26)
  g.setColor(0.55, 0.3, 0.22)
  g.polygon("fill", x - 26, y - 18, x + 26, y - 18, x, y - 38)
  g.rectangle("fill", x - 5, y - 8, 10, 16)
end

local function pine(x, y)
  g.setColor(0.17, 0.36, 0.24)
  g.polygon("fill", x - 12, y, x + 12, y, x, y - 26)
  g.polygon("fill", x - 9, y - 14, x + 9, y - 14, x, y - 36)
end

local function figure(x, y, coat)
  g.setColor(coat)
  g.rectangle("fill", x - 8, y - 10, 16, 22, 5)
  g.setColor(0.96, 0.8, 0.65)
  g.circle("fill", x, y - 16, 7)
end

local function bubble(text, centre, x, bottom, colour)
  local font = g.getFont()
  local _, lines = font:getWrap(text, BUBBLE_WIDTH - 12)
  local height = #lines * font:getHeight() + 8
  local left, top = math.floor(centre - BUBBLE_WIDTH / 2), math.floor(bottom - height)
  g.setColor(colour)
  g.rectangle("fill", left, top, BUBBLE_WIDTH, height, 6)
  g.polygon("fill", x - 5, bottom, x + 5, bottom, x, bottom + 6)
  g.setColor(0.12, 0.12, 0.15)
  g.printf(text, left + 6, top + 4, BUBBLE_WIDTH - 12)
end

-- `typed` is what the player is writing, if anything.
function scenery.draw(village, typed)
  local light = DAYLIGHT[village.time_of_day]
  g.clear(0.42 * light, 0.6 * light, 0.36)
  for _, person in ipairs(village.people) do
    g.setColor(0.72, 0.65, 0.48)
    g.rectangle("fill", person.home_x - 132, person.y + 6, 264, 24)
    house(person.home_x - 82, person.y - 2)
    pine(person.home_x + 92, person.y + 4)
  end
  g.setColor(0.33, 0.55, 0.75)
  g.rectangle("fill", 0, 458, 1000, 22)
  g.setColor(1, 1, 1)
  g.print(village.notice .. "    Tab: time passes    F5: save    F9: load", 8, 462)
  local nearest, player = village:nearest(), village.player
  for _, person in ipairs(village.people) do
    figure(person.x, person.y, COATS[person.index % #COATS + 1])
    g.setColor(person == nearest and { 0.6, 0.1, 0.05 } or { 0.15, 0.12, 0.08 })
    g.printf(person.name .. ", " .. person.trade, math.floor(person.x) - 80, person.y + 13, 160, "center")
    if person.text ~= "" then
      local colour = person.is_answering and { 1, 0.92, 0.6 } or { 0.98, 0.98, 0.95 }
      bubble(person.text, person.home_x, person.x, person.y - 32, colour)
    end
  end
  figure(player.x, player.y, { 0.1, 0.1, 0.12 })
  if typed then bubble(typed .. "_", player.x, player.x, player.y - 32, { 0.8, 0.92, 1 }) end
end

return scenery
