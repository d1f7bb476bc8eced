# Embeds the kernels' sources in the library, which compiles them at run time.
file(GLOB cuda_kernel_files CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*)
set(cuda_embedded ${CMAKE_CURRENT_BINARY_DIR}/cuda_kernel_files.c)
add_custom_command(
  OUTPUT ${cuda_embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_LIST_DIR}/kernels -DOUTPUT=${cuda_embedded} -P
          ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${cuda_kernel_files} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding CUDA kernels")
target_sources(tycho PRIVATE ${cuda_embedded})
