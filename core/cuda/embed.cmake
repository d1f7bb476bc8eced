# Writes FILES to OUTPUT as the C array ty_cuda_files: name, text, name, text, ..., NULL.
set(entries "")
foreach(path ${FILES})
  get_filename_component(name ${path} NAME)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "    \"${name}\", \"${escaped}\",\n")
endforeach()
file(WRITE ${OUTPUT} "const char *const ty_cuda_files[] = {\n${entries}    0};\n")
