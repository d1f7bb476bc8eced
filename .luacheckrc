std = "luajit"
max_line_length = 120
self = false
exclude_files = { "build*/", "dist/" }
files["lua/tycho/meta"] = { unused = false, unused_args = false, ignore = { "241" } }
files["spec"] = { std = "+busted" }
