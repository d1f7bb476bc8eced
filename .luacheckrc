std = "luajit"
max_code_line_length = 120
max_string_line_length = 120
max_comment_line_length = false -- an annotation cannot be wrapped
self = false
exclude_files = { "build*/", "dist/" }
files["lua/tycho/meta"] = { unused = false, unused_args = false, ignore = { "241" } }
files["spec"] = { std = "+busted" }
files["examples/love"] = { globals = { "love" } }
files["examples/neovim"] = { globals = { "vim" } }
files["examples/nginx"] = { globals = { "ngx" } }
