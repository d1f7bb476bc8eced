find_package(ZLIB REQUIRED)
target_link_libraries(tycho PRIVATE ZLIB::ZLIB)

foreach(codec JPEG PNG)
  find_package(${codec})
  if(${codec}_FOUND)
    target_link_libraries(tycho PRIVATE ${codec}::${codec})
    target_compile_definitions(tycho PRIVATE TY_HAVE_${codec})
  endif()
endforeach()

set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/pixels.c PROPERTIES COMPILE_OPTIONS "-O3")
