-- The frame-time graph and the memory slider.
local g = love.graphics

local Panel = {}
Panel.__index = Panel

local GRAPH = { x = 16, y = 606, frames = 280, pixels_per_ms = 4, most_ms = 23 }
local ENGINE_COLOUR, GAME_COLOUR, TEXT_COLOUR = { 0.95, 0.6, 0.2 }, { 0.35, 0.6, 0.9 }, { 0.92, 0.92, 0.92 }
local MIB = 2 ^ 20
Panel.SLIDER = { x = 620, y = 528, width = 356 }

function Panel.new(engine)
  local stats = engine:stats()
  -- The slider ends at room for all weights and a few thousand tokens of KV for each speaker.
  local most_bytes = 2 * tonumber(stats.weight_bytes + stats.scratch_bytes) + 128 * MIB
  local panel = setmetatable({ engine = engine, stats = stats, frames = {}, most_bytes = most_bytes }, Panel)
  panel:drag(Panel.SLIDER.x + Panel.SLIDER.width)
  return panel
end

function Panel:record(engine_seconds, work_seconds)
  table.insert(self.frames, { 1000 * engine_seconds, 1000 * work_seconds })
  if #self.frames > GRAPH.frames then table.remove(self.frames, 1) end
  self.stats = self.engine:stats()
end

function Panel.is_on_slider(x, y)
  return x >= Panel.SLIDER.x - 10 and math.abs(y - Panel.SLIDER.y) <= 14
end

function Panel:drag(x)
  -- Twice the minimum leaves room for a request that is longer than those under way.
  local least_bytes = 2 * tonumber(self.stats.minimum_budget_bytes)
  local share = math.min(1, (x - Panel.SLIDER.x) / Panel.SLIDER.width)
  self.budget_bytes = math.floor(math.max(least_bytes, share * self.most_bytes))
  self.engine:set_budget(self.budget_bytes)
end

function Panel:used_bytes()
  return tonumber(self.stats.vram_budget_bytes > 0 and self.stats.vram_bytes or self.stats.ram_bytes)
end

function Panel:draw_graph()
  for part, colour in ipairs({ GAME_COLOUR, ENGINE_COLOUR }) do
    g.setColor(colour)
    for index, frame in ipairs(self.frames) do
      local height = math.min(frame[3 - part], GRAPH.most_ms) * GRAPH.pixels_per_ms
      g.rectangle("fill", GRAPH.x + 2 * index - 2, GRAPH.y - height, 2, height)
    end
  end
  local line = math.floor(GRAPH.y - 1000 / 60 * GRAPH.pixels_per_ms)
  g.setColor(TEXT_COLOUR)
  g.rectangle("fill", GRAPH.x, line, 2 * GRAPH.frames, 1)
  g.print("16.7 ms", GRAPH.x, line - 16)
  g.print({
    TEXT_COLOUR, ("%d frames/s     "):format(love.timer.getFPS()),
    ENGINE_COLOUR, ("engine, p99 %.1f ms     "):format(tonumber(self.stats.step_us_p99) / 1000),
    GAME_COLOUR, "game and drawing",
  }, GRAPH.x, 490)
end

function Panel:draw_slider()
  local slider, stats, scale = Panel.SLIDER, self.stats, Panel.SLIDER.width / self.most_bytes
  g.setColor(0.3, 0.3, 0.34)
  g.rectangle("fill", slider.x, slider.y - 5, slider.width, 10)
  g.setColor(ENGINE_COLOUR)
  g.rectangle("fill", slider.x, slider.y - 5, self:used_bytes() * scale, 10)
  g.setColor(TEXT_COLOUR)
  g.circle("fill", slider.x + self.budget_bytes * scale, slider.y, 9)
  local used, budget = self:used_bytes() / MIB, self.budget_bytes / MIB
  g.print(("Memory: %.0f MiB used of a budget of %.0f"):format(used, budget), slider.x, 490)
  local resident = tonumber(stats.vram_budget_bytes > 0 and stats.layers_in_vram or stats.layers_in_ram)
  local layers = tonumber(stats.layers_in_vram + stats.layers_in_ram + stats.layers_in_file)
  local speaking = tonumber(stats.requests_decoding)
  g.print(("%d of %d layers resident; %d speaking"):format(resident, layers, speaking), slider.x, 550)
  g.setColor(0.65, 0.65, 0.7)
  g.print("Arrows walk. Enter talks to the nearest villager.", slider.x, 590)
end

function Panel:draw()
  g.setColor(0.11, 0.11, 0.14)
  g.rectangle("fill", 0, 480, 1000, 140)
  self:draw_graph()
  self:draw_slider()
end

return Panel
