function love.conf(game)
  game.window.title = "Alder Ford"
  game.window.width, game.window.height = 1000, 620
  -- main.lua paces the frames, so that they are the same on every display.
  game.window.vsync = 0
  game.modules.audio, game.modules.sound, game.modules.joystick = false, false, false
end
