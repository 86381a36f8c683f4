-- Plays the game through its own input handlers, checks what happens, and saves a screenshot. It waits for events and
-- never for times, so it passes on a slow machine too.
local Panel = require("panel")

local function await(condition)
  while not condition() do coroutine.yield() end
end

local function drag_slider(panel, share)
  local slider = Panel.SLIDER
  love.mousepressed(slider.x + share * slider.width, slider.y, 1)
  love.mousereleased()
  coroutine.yield()
  await(function() return panel.stats.memory_pending == 0 end)
end

local function all_have_spoken(village, replies)
  for _, person in ipairs(village.people) do
    if person.replies < replies then return false end
    assert(person.text ~= "", person.name .. " said nothing")
  end
  return true
end

local function save_screenshot(path)
  local is_saved = false
  love.graphics.captureScreenshot(function(image)
    local file = assert(io.open(path, "wb"))
    file:write(image:encode("png"):getString())
    is_saved = file:close()
  end)
  await(function() return is_saved end)
end

return function(village, panel, screenshot)
  await(function() return all_have_spoken(village, 1) end)

  await(function() return panel.stats.requests_decoding > 0 end)
  village:walk(0.5, -1, 0.25)
  local listener = village:nearest()
  await(function() return listener.request and listener.shown ~= "" end)
  local shown = listener.shown
  love.keypressed("return")
  love.textinput("Is the road north safe?")
  love.keypressed("return")
  await(function() return listener.is_answering and not listener.request end)
  assert(village.engine:message(listener.session, -3) == shown, "the interrupted reply was not kept as it was shown")
  print(("%s answers the player: %s"):format(listener.name, listener.text))
  local answer = village.engine:message(listener.session, -1)
  love.keypressed("f5")
  local generated = panel.stats.generated_tokens
  await(function() return panel.stats.generated_tokens > generated + 150 end)
  print(("%d frames a second; steps took %d us at p99"):format(love.timer.getFPS(), tonumber(panel.stats.step_us_p99)))
  save_screenshot(screenshot)

  await(function() return village.notice ~= "Saving..." end)
  love.keypressed("tab")
  love.keypressed("f9")
  await(function() return village.notice ~= "Loading..." end)
  os.remove(screenshot .. ".save")
  assert(village.notice == "Loaded.", village.notice)
  assert(village.engine:message(listener.session, -1) == answer, "the save did not keep the last answer")
  print("the village is saved and loaded")

  local before = panel:used_bytes()
  drag_slider(panel, 0.8 * before / panel.most_bytes)
  assert(panel:used_bytes() <= panel.budget_bytes and panel.budget_bytes < before, "the slider gave no memory back")
  generated = panel.stats.generated_tokens
  await(function() return panel.stats.generated_tokens > generated end)
  print(("the talk goes on in %d MiB, down from %d"):format(panel:used_bytes() / 2 ^ 20, before / 2 ^ 20))
  love.event.quit(0)
end
