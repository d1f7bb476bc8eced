function love.conf(settings)
  local has_window = arg[#arg] ~= "--headless"
  settings.window.title, settings.window.width, settings.window.height = "Cart and pole", 720, 360
  settings.modules.window, settings.modules.graphics, settings.modules.mouse =
    has_window, has_window, has_window
  settings.modules.audio, settings.modules.joystick = false, false
end
