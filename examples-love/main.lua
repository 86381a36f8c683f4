-- A dozen villagers talk while the game keeps 60 frames a second.
--
--   love examples-love PREFIX MODEL [--tour SCREENSHOT]    PREFIX is where libengine is installed
local utf8 = require("utf8")
local libengine = require("libengine")
local Panel = require("panel")
local scenery = require("scenery")
local Village = require("village")

local FRAME_SECONDS, ENGINE_US = 1 / 60, 6000
local engine, village, panel, typed, is_dragging, tour, screenshot, save_path

function love.load(arguments)
  screenshot = arguments[3] == "--tour" and arguments[4]
  if screenshot then
    -- In place of the error screen, which waits for a person.
    function love.errorhandler(message)
      print(debug.traceback(tostring(message)))
      os.exit(1)
    end
  end
  assert(arguments[2], "usage: love examples-love PREFIX MODEL [--tour SCREENSHOT]")
  save_path = screenshot and screenshot .. ".save" or "village.save"
  libengine.open(arguments[1])
  engine = libengine.load({
    model = arguments[2],
    quantize = libengine.QUANTIZE_Q8_0,
    context_tokens = 512, -- Old small talk is dropped, so that a long game needs no more KV than a short one.
    threads = math.max(1, math.floor(love.system.getProcessorCount() / 2)), -- The rest are the game's.
  })
  love.keyboard.setKeyRepeat(true)
end

local function axis(less, more)
  return (love.keyboard.isDown(more) and 1 or 0) - (love.keyboard.isDown(less) and 1 or 0)
end

-- Gives the time that the engine took.
local function play(seconds)
  village:walk(axis("left", "right"), axis("up", "down"), seconds)
  village:update(seconds)
  local start = love.timer.getTime()
  engine:update(ENGINE_US)
  local engine_seconds = love.timer.getTime() - start
  if tour and coroutine.status(tour) ~= "dead" then
    assert(not village.failure, village.failure)
    assert(coroutine.resume(tour, village, panel, screenshot))
  end
  scenery.draw(village, typed)
  panel:draw()
  return engine_seconds
end

local function show_loading()
  local loaded, is_ready = engine:progress()
  love.graphics.clear()
  love.graphics.print(("Loading the model: %.0f%%"):format(100 * loaded), 420, 300)
  if is_ready then
    village, panel = Village.new(engine), Panel.new(engine)
    tour = screenshot and coroutine.create(require("tour"))
  end
  return 0
end

function love.keypressed(key)
  if key == "return" and village then
    if typed and typed ~= "" then village:say(typed) end
    typed = not typed and "" or nil
  elseif key == "backspace" and typed and typed ~= "" then
    typed = typed:sub(1, utf8.offset(typed, -1) - 1)
  elseif key == "tab" and village then
    village:set_time_of_day(village.time_of_day + 1)
  elseif key == "f5" and village then
    village:save(save_path)
  elseif key == "f9" and village then
    village:load(save_path)
  elseif key == "escape" then
    love.event.quit()
  end
end

function love.textinput(text) typed = typed and typed .. text end

function love.mousemoved(x)
  if is_dragging then panel:drag(x) end
end

function love.mousepressed(x, y)
  is_dragging = panel and Panel.is_on_slider(x, y)
  love.mousemoved(x)
end

function love.mousereleased() is_dragging = false end

function love.run()
  love.load(love.arg.parseGameArguments(arg))
  local due = love.timer.getTime()
  return function()
    local start = love.timer.getTime()
    love.event.pump()
    for name, a, b, c, d, e, f in love.event.poll() do
      if name == "quit" then
        engine:destroy()
        return a or 0
      end
      love.handlers[name](a, b, c, d, e, f)
    end
    local engine_seconds = (village and play or show_loading)(love.timer.step())
    love.graphics.present()
    local now = love.timer.getTime()
    if panel then panel:record(engine_seconds, now - start) end
    due = math.max(due + FRAME_SECONDS, now)
    love.timer.sleep(due - now)
  end
end
