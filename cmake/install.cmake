# What `cmake --install` puts in place. Every path inside is relative, so the result can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(TYCHO_INSTALL_LUADIR share/lua/5.1 CACHE STRING "Where Lua modules go")
set(TYCHO_INSTALL_LUA_LIBDIR lib/lua/5.1 CACHE STRING "Where compiled Lua modules go")
option(TYCHO_INSTALL_C_FILES "Install the header and the CMake and pkg-config files" ON)

get_filename_component(native_folder ${TYCHO_INSTALL_LUA_LIBDIR}/tycho ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH native_to_library ${native_folder} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(native PROPERTIES INSTALL_RPATH "$ORIGIN/${native_to_library}")

install(TARGETS tycho EXPORT tycho LIBRARY INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS native LIBRARY DESTINATION ${TYCHO_INSTALL_LUA_LIBDIR}/tycho)
install(DIRECTORY lua/tycho DESTINATION ${TYCHO_INSTALL_LUADIR} PATTERN meta/interface.lua EXCLUDE)
install(PROGRAMS lua/bin/tycho TYPE BIN)

# Editors' annotations of the operators, which only the built library can list.
find_program(LUAJIT_PROGRAM luajit REQUIRED)
set(annotations ${PROJECT_BINARY_DIR}/interface.lua)
install(CODE "execute_process(COMMAND \"${LUAJIT_PROGRAM}\" \"${PROJECT_SOURCE_DIR}/tool/lib/annotations.lua\"
                                      \"${PROJECT_SOURCE_DIR}\" \"${PROJECT_BINARY_DIR}\" \"${annotations}\")")
install(FILES ${annotations} DESTINATION ${TYCHO_INSTALL_LUADIR}/tycho/meta OPTIONAL)

if(TYCHO_INSTALL_C_FILES)
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tycho)
  write_basic_package_version_file(tycho-config-version.cmake COMPATIBILITY AnyNewerVersion)
  file(RELATIVE_PATH pkgconfig_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/tycho.pc.in tycho.pc @ONLY)

  install(DIRECTORY core/include/ TYPE INCLUDE)
  install(EXPORT tycho NAMESPACE tycho:: FILE tycho-config.cmake DESTINATION ${package_folder})
  install(FILES ${PROJECT_BINARY_DIR}/tycho-config-version.cmake DESTINATION ${package_folder})
  install(FILES ${PROJECT_BINARY_DIR}/tycho.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
