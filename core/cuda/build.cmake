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
