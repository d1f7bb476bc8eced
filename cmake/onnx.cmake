# ONNX files are read and written by protobuf-c, from code that it generates for lua/binding/onnx.proto.
pkg_check_modules(PROTOBUF_C QUIET IMPORTED_TARGET libprotobuf-c)
find_program(PROTOC_C protoc-c)
if(PROTOBUF_C_FOUND AND PROTOC_C)
  set(generated ${PROJECT_BINARY_DIR}/protobuf)
  file(MAKE_DIRECTORY ${generated})
  add_custom_command(
    OUTPUT ${generated}/onnx.pb-c.c ${generated}/onnx.pb-c.h
    COMMAND ${PROTOC_C} --c_out=${generated} -I${PROJECT_SOURCE_DIR}/lua/binding onnx.proto
    DEPENDS ${PROJECT_SOURCE_DIR}/lua/binding/onnx.proto)
  target_sources(binding PRIVATE ${generated}/onnx.pb-c.c)
  target_include_directories(binding SYSTEM PRIVATE ${generated})
  target_compile_definitions(binding PRIVATE TY_HAVE_PROTOBUF)
  target_link_libraries(binding PUBLIC PkgConfig::PROTOBUF_C)
endif()
