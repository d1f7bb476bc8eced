# Writes the files of FOLDER to OUTPUT as the C array ty_cuda_files: name, text, name, text, ..., NULL.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*)
set(entries "")
foreach(name ${names})
  file(READ ${FOLDER}/${name} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "    \"${name}\", \"${escaped}\",\n")
endforeach()
file(WRITE ${OUTPUT} "const char *const ty_cuda_files[] = {\n${entries}    0};\n")
