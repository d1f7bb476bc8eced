# Writes the linker's list of what libtycho.so exports. Run as a script, with HEADERS, OBJECTS, NM, VERSION and OUTPUT.
#
# TYCHO_0 has the functions of the public headers. The Lua module needs more, and can neither carry a copy of the core
# (a host that also uses the C API would have two allocators and two tapes) nor live inside it (C programs would need
# LuaJIT). So just what its objects refer to goes under a private name, which no other release has.
foreach(header ${HEADERS})
  file(READ ${header} text)
  string(REGEX MATCHALL "\n[a-z][a-z0-9_ ]*[ *]ty_[a-z0-9_]+\\(" declarations "${text}")
  list(FILTER declarations EXCLUDE REGEX "^\n(static|typedef) ")
  list(TRANSFORM declarations REPLACE "^.*[ *](ty_[a-z0-9_]+)\\($" "\\1")
  list(APPEND public ${declarations})
endforeach()

execute_process(COMMAND ${NM} --undefined-only ${OBJECTS} OUTPUT_VARIABLE wanted RESULT_VARIABLE failed)
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE own)
if(failed)
  message(FATAL_ERROR "${NM} could not list the symbols of the Lua binding")
endif()
string(REGEX MATCHALL " ty_[a-z0-9_]+" private "${wanted}")
string(REGEX MATCHALL " ty_[a-z0-9_]+" own "${own}")
list(TRANSFORM private STRIP)
list(TRANSFORM own STRIP)
list(REMOVE_DUPLICATES private)
list(REMOVE_ITEM private ${public} ${own})
list(SORT private)

list(JOIN public ";\n    " public)
list(JOIN private ";\n    " private)
file(WRITE ${OUTPUT}.new "TYCHO_0 {\n  global:\n    ${public};\n  local: *;\n};\n"
                         "TYCHO_PRIVATE_${VERSION} {\n  global:\n    ${private};\n};\n")
# An unchanged list keeps its date, so the library is not linked again.
execute_process(COMMAND ${CMAKE_COMMAND} -E copy_if_different ${OUTPUT}.new ${OUTPUT})
