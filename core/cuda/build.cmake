# Embeds the kernels' sources in the library, which compiles them at run time.
file(GLOB cuda_kernel_files CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*)
list(APPEND cuda_kernel_files ${CMAKE_CURRENT_LIST_DIR}/../tensor/block_formats.h
     ${CMAKE_CURRENT_LIST_DIR}/../tensor/blocks.h ${CMAKE_CURRENT_LIST_DIR}/../backend/special.h
     ${CMAKE_CURRENT_LIST_DIR}/../backend/draws.h)
set(cuda_embedded ${CMAKE_CURRENT_BINARY_DIR}/cuda_kernel_files.c)
add_custom_command(
  OUTPUT ${cuda_embedded}
  COMMAND ${CMAKE_COMMAND} "-DFILES=${cuda_kernel_files}" -DOUTPUT=${cuda_embedded} -P
          ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${cuda_kernel_files} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding CUDA kernels"
  VERBATIM)
target_sources(tycho PRIVATE ${cuda_embedded})

# A program that the library starts, and so looks for beside itself.
get_target_property(own_sources tycho SOURCES)
list(FILTER own_sources EXCLUDE REGEX "nvrtc_program\\.c$")
set_property(TARGET tycho PROPERTY SOURCES ${own_sources})
add_executable(tycho-nvrtc ${CMAKE_CURRENT_LIST_DIR}/nvrtc_program.c)
target_include_directories(tycho-nvrtc PRIVATE ${PROJECT_SOURCE_DIR}/core)
target_link_libraries(tycho-nvrtc PRIVATE ${CMAKE_DL_LIBS})
include(GNUInstallDirs)
install(TARGETS tycho-nvrtc RUNTIME DESTINATION ${CMAKE_INSTALL_LIBDIR})
