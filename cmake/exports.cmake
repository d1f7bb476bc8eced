# libtycho.so exports only what list_exports.cmake lists.
file(GLOB public_headers CONFIGURE_DEPENDS core/include/tycho/*.h)
set(exports ${PROJECT_BINARY_DIR}/exports.map)
add_custom_command(
  OUTPUT ${exports}
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${public_headers}" "-DOBJECTS=$<TARGET_OBJECTS:binding>" -DNM=${CMAKE_NM}
          -DVERSION=${PROJECT_VERSION} -DOUTPUT=${exports} -P ${CMAKE_CURRENT_LIST_DIR}/list_exports.cmake
  DEPENDS binding $<TARGET_OBJECTS:binding> ${public_headers} ${CMAKE_CURRENT_LIST_DIR}/list_exports.cmake
  COMMENT "Listing the exported symbols"
  VERBATIM)
target_sources(tycho PRIVATE ${exports})
target_link_options(tycho PRIVATE -Wl,--version-script=${exports})
set_property(TARGET tycho APPEND PROPERTY LINK_DEPENDS ${exports})

# The same objects with everything exported, for the specs and tools that call the core's insides. Not installed.
get_target_property(borrowed_objects tycho SOURCES)
list(FILTER borrowed_objects INCLUDE REGEX "TARGET_OBJECTS")
get_target_property(core_libraries tycho LINK_LIBRARIES)
add_library(tycho_testing SHARED $<TARGET_OBJECTS:tycho> ${borrowed_objects})
add_dependencies(tycho_testing tycho)
target_link_libraries(tycho_testing PRIVATE ${core_libraries})
target_link_options(tycho_testing PRIVATE -Wl,-Bsymbolic-functions -Wl,-z,nodelete)
