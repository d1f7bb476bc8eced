local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local ty = require("tycho")

local data = ty.data

local function utf16(text, big_endian)
  return (
    text:gsub("[\194\195]?.", function(character)
      local code = #character == 1 and character or string.char(character:byte() % 4 * 64 + character:byte(2) % 64)
      return big_endian and "\0" .. code or code .. "\0"
    end)
  )
end

describe("CSV", function()
  local path = shell.folder() .. "/table.csv"

  -- The columns as { name, values... }, with "NaN" for NaN.
  local function read_back(options)
    local columns, names = data.read_csv(path, options)
    local list = {}
    for i, name in ipairs(names) do
      list[i] = { name }
      for row, value in ipairs(ty.is_tensor(columns[name]) and columns[name]:totable() or columns[name]) do
        list[i][row + 1] = value ~= value and "NaN" or value
      end
    end
    return list
  end
  local function read(content, options)
    shell.write(path, content)
    return read_back(options)
  end
  local function refuses(content, options, ...)
    expect.error(function()
      read(content, options)
    end, path, ...)
  end

  describe("reading", function()
    public_data.it("gives the records of csv-spectrum", function()
      for _, name in ipairs(public_data.list("csv", "^(.*)%.csv$")) do
        local stem, records = public_data.path("csv/" .. name), {}
        for field, values in pairs((data.read_csv(stem .. ".csv", { types = "text" }))) do
          for row, value in ipairs(values) do
            records[row] = records[row] or {}
            records[row][field] = value
          end
        end
        assert.same(require("cjson").decode(shell.read(stem .. ".json")), records, name)
        assert.is_table(data.read_csv(stem .. ".csv"))
      end
    end)

    local clean = 'name,size,cost\nZoë,1.5,1200\n"a, b",-2.25,\nCy,3,7\n'
    local wanted = { { "name", "Zoë", "a, b", "Cy" }, { "size", 1.5, -2.25, 3 }, { "cost", 1200, "NaN", 7 } }
    local semicolons = "name;size;cost\nZoë;1,5;1200\na, b;-2,25;\nCy;3;7\n"
    for title, content in pairs({
      ["the clean file"] = clean,
      ["a byte-order mark"] = "\239\187\191" .. clean,
      ["UTF-16"] = "\255\254" .. utf16(clean),
      ["big-endian UTF-16"] = "\254\255" .. utf16(clean, true),
      ["quotes around every value"] = 'name,size,cost\n"Zoë","1.5","1200"\n"a, b","-2.25",NULL\n"Cy","3","7"\n',
      ["CRLF"] = clean:gsub("\n", "\r\n"),
      ["CR"] = clean:gsub("\n", "\r"),
      ["no last line end"] = clean:sub(1, -2),
      ["tabs"] = semicolons:gsub(";", "\t"):gsub(",(%d)", ".%1"),
      ["semicolons and decimal commas"] = semicolons,
      ["quoted decimal commas"] = clean:gsub("(-?%d)%.(%d+)", '"%1,%2"'),
      ["thousands after a comma"] = clean:gsub("1200", '"1,200"'),
      ["thousands after a point"] = semicolons:gsub("1200", "1.200"),
      ["thousands after a space"] = semicolons:gsub("1200", "1\194\160200,00"),
      ["a line that names the delimiter"] = "sep=;\n" .. semicolons,
      ["quotes everywhere"] = '"name","size","cost"\n"Zoë","1.5"," 1200 "\n"a, b","-2.25",""\n"Cy","3","7"\n',
      ["stray spaces"] = ' name , size,cost \nZoë , 1.5\t,1200\n "a, b" ,-2.25, \nCy,\194\1603,7 \n',
      ["blank rows"] = "\n,,\n" .. clean:gsub("\n", '\n\n , ,\n"","",""\n'),
      ["a delimiter after each row"] = clean:gsub("\n", ",\n"),
      ["a delimiter after each data row"] = clean:gsub("(%d,?)\n", "%1,\n"),
      ["a title"] = "Sizes\n" .. clean,
      ["a title from a spreadsheet"] = "Sizes;;\nExported;2024;\n;;\n" .. semicolons,
      ["a title with commas"] = "Sizes, by name\n" .. clean,
      ["a title as wide as the table"] = "Sizes, costs, names\n\n" .. clean,
      ["comments"] = "# one, two, three\n# four\n" .. clean,
      ["a word for the empty cell"] = clean:gsub(",\n", ",N/A\n"),
      ["a typographic minus"] = clean:gsub("-", "−"),
    }) do
      it("gives the same table for " .. title, function()
        assert.same(wanted, read(content))
      end)
    end

    it("tells one column of decimal commas from two of whole numbers", function()
      assert.same({ { "x", 1.5, 2, 3.25 } }, read("x\n1,5\n2\n3,25\n"))
      assert.same({ { "x", 1, 3 }, { "y", 5, 25 } }, read("x,y\n1,5\n3,25\n"))
      assert.same({ { "x", 1, 3 }, { "y", "NaN", "NaN" } }, read("x,y\n1,\n3,\n"))
      assert.same({ { "x", 1.5, 2 } }, read("A title\n\nx\n1,5\n2\n"))
      assert.same({ { "x", 1.234 } }, read("x\n1.234\n"))
    end)

    it("splits at commas whatever the text holds", function()
      assert.same({ { "a", "x;y;z", "p|q" }, { "b", "u;v", "r" } }, read("a,b\nx;y;z,u;v\np|q,r\n"))
      assert.same({ { "a", "x;y", "z", "w" } }, read("a\nx;y\nz\nw\n"))
    end)

    it("reads numbers to the nearest double", function()
      local texts = { "0.1", "1e22", "1e23", "4.9e-324", "0.30000000000000004", "123456789012345678901234.5", "-.5" }
      for _ = 1, 2000 do
        texts[#texts + 1] = ("%." .. math.random(17) .. "g"):format((math.random() - 0.5) * 10 ^ math.random(-30, 14))
      end
      local column = read("x\n" .. table.concat(texts, "\n") .. "\n-Inf\nnan\n1e999")[1]
      for i, text in ipairs(texts) do
        assert.equal(tonumber(text), column[i + 1], text)
      end
      assert.same({ -math.huge, "NaN", math.huge }, { unpack(column, #texts + 2) })
    end)

    it("keeps as text what is not a number in every row, and identifiers that a double would change", function()
      local got = read("a,b,c,d\n1,9007199254740993,NA,0x10\nx,5,NA,1e\n")
      assert.same({ { "a", "1", "x" }, { "b", "9007199254740993", "5" } }, { got[1], got[2] })
      assert.same({ { "c", "NA", "NA" }, { "d", "0x10", "1e" } }, { got[3], got[4] })
    end)

    it("reads rows that span its buffer", function()
      local long = ('é""\r\n,'):rep(100000)
      local rows = ('7,"a""b"\r\n'):rep(60000)
      shell.write(path, "n,text\r\n" .. rows .. '1,"' .. long .. '"\r\n' .. rows)
      local columns = data.read_csv(path)
      assert.equal(7 * 120000 + 1, columns.n:sum():item())
      assert.is_true(table.concat(columns.text) == ('a"b'):rep(60000) .. long:gsub('""', '"') .. ('a"b'):rep(60000))
      refuses(shell.read(path) .. "1\n", nil, "line 220003, column 2")
    end)

    it("says where a file is ambiguous, and reads it with the option that the error names", function()
      for _, case in ipairs({
        { "a;b\nx;1.234\n", "line 2, column 2", "decimal", ",", { "b", 1234 } },
        { 'a,b\nx,"1,234"\n', "line 2, column 2", "decimal", ".", { "b", 1234 } },
        { "a;b\nx;1,5\ny;2.5\n", "line 3, column 2", "types", "text", { "b", "1,5", "2.5" } },
        { "a;b,c\nx;y,z\n", "line 2, column 1", "delimiter", ";", { "b,c", "y,z" } },
        { "1,2\n3,4\n", "line 1, column 1", "header", false, { "column2", 2, 4 } },
        { "Ann,NA\nBo,4\n", "line 1, column 1", "header", false, { "column2", "NaN", 4 } },
        { "5,Ann\n", "line 1, column 1", "header", false, { "column2", "Ann" } },
        { "Sizes, 2024\na,b\n1,2\n3,4\n", "line 2, column 1", "skip", 1, { "b", 2, 4 } },
        { "a,b\n1,2\n3\n", "line 3, column 2", "ragged", "pad", { "b", 2, "NaN" } },
        { "a,b\n1,2\n# note\n3,4\n", "line 3, column 2", "ragged", "skip", { "b", 2, 4 } },
        { "a,b\n1,2\n3,4,5\n", "line 3, column 3", "ragged", "skip", { "b", 2 } },
        { "a,b\nx,y,z\nu,v,w\n", "line 2, column 3", "skip", 1, { "y", "v" } },
        { "a,a\n1,2\n", "line 1, column 2", "names", { "a", "b" }, { "b", 2 } },
        { 'a,b\n1,"x\n2,y\n', "line 2, column 2", "quote", false, { "b", '"x', "y" } },
        { 'a,b\n1,2\n3,"x" y\n', "line 3, column 2", "quote", false, { "b", "2", '"x" y' } },
        { "a,b\n\195\169,\233\n", "byte 8", "encoding", "latin1", { "b", "é" } },
        { "a,b\nx,\233\n", "byte 7", "encoding", "windows-1251", { "b", "й" } },
        { utf16("a,b\nx,é\n"), "zero bytes", "encoding", "UTF-16LE", { "b", "é" } },
        { "5.1,3,setosa\n4.9,2,virginica\n", "line 1", "header", false, { "column2", 3, 2 } },
        { "Tom,2000\nRex,3500\n", "line 1", "header", false, { "column2", 2000, 3500 } },
        { "Tom,2001,2005\nRex,1999,2003\n", "line 1", "header", false, { "column2", 2001, 1999 } },
        { "?,3,x\n4.9,2,y\n", "line 1", "header", false, { "column2", 3, 2 } },
        { "2024-01-31,Oslo\n2024-02-01,Rome\n", "line 1", "header", false, { "column2", "Oslo", "Rome" } },
        { "ham,Hello\nspam,Win\nham,Bye\n", "line 1", "header", false, { "column2", "Hello", "Win", "Bye" } },
        { "Pets\nTom,3\nRex,4\n", "line 2", "header", false, { "column2", 3, 4 } },
        { "id,400,410\n7,1,2\n", "line 1", "header", true, { "400", 1 } },
        { "Pets,all\n\nname,kind\nTom,cat\n", "line 3", "skip", 2, { "kind", "cat" } },
        { "name,kind\n\nTom,cat\nRex,dog\n", "line 3", "skip", 0, { "kind", "cat", "dog" } },
        { "tags\na|b\nc|d\ne|f\n", "line 2", "skip", 1, { "b", "d", "f" } },
      }) do
        refuses(case[1], nil, case[2], case[3])
        assert.same(case[5], read(case[1], { [case[3]] = case[4] })[2])
      end
    end)

    it("tells a title from a header above text alone, and takes years for names", function()
      local pets = "name,kind\nTom,cat\nRex,dog\n"
      for _, title in ipairs({ "", "Pets\n", "Pets, all\n\n", "Pets,2024\n\n", "Pets,\n,\n", "# a,b\n\n" }) do
        assert.same({ "kind", "cat", "dog" }, read(title .. pets)[2], title)
      end
      assert.same({ "kind", "cat", "dog" }, read((pets:gsub("\n", "\n\n")))[2])
      assert.same({ "kind", "cat", "cat" }, read("name,kind\n\nTom,cat\nRex,cat\n")[2])
      assert.same({ "2019", 5.3, 60 }, read("People, in millions\n\nland,2019,2020\nNO,5.3,5.4\nIT,60,59\n")[2])
    end)

    it("keeps codes with leading zeros as text", function()
      local got = read("zip,x,n\n01234,00.5,0\n20095,01,10\n")
      assert.same({ { "zip", "01234", "20095" }, { "x", 0.5, 1 }, { "n", 0, 10 } }, got)
      assert.same({ 1234, 0.5, 0 }, data.CsvDataset(path):get(1):totable())
    end)

    it("takes options for the columns", function()
      local content = "zip  n\tx\n  01234 -999 ?\n00001 2 3  \n"
      local options = { delimiter = " ", missing = { "-999", "?" }, types = { zip = "text" } }
      assert.same({ { "zip", "01234", "00001" }, { "n", "NaN", 2 }, { "x", "NaN", 3 } }, read(content, options))
      assert.same({ { "b", 2 }, { "column1", 0 } }, read(",a,b\n0,1,2\n", { columns = { "b", "column1" } }))
      refuses("size\n1\n", { columns = { "sise" } }, 'did you mean "size"')
      refuses("a\n1\n2 kg\n", { types = "number" }, "line 3, column 1", "2 kg")
    end)

    it("names the cause for a file that is empty, foreign or too large", function()
      refuses("", nil, "empty")
      refuses("\n,,\n", nil, "empty")
      refuses("PK\3\4\20\0", nil, "xlsx")
      refuses("\137PNG\r\n\26\n\0\0\0\r", nil, "not a text file")
      refuses("\255\254" .. utf16("a,b\n1,2"):sub(1, -2), nil, "cut short")
      refuses(("a,"):rep(2 ^ 18 + 1), nil, "too large", "262144 columns")
      refuses('a\n"' .. ("x"):rep(2 ^ 26), { delimiter = "," }, "line 2", "too large")
      expect.error(function()
        data.read_csv(path .. ".absent")
      end, path .. ".absent", "No such file")
    end)
  end)

  describe("writing", function()
    it("writes short numbers, and quotes only where it must", function()
      local columns = { x = ty.tensor({ 0.1, 0 / 0 }), n = ty.tensor({ 1, 9007199254740993LL }, { dtype = "int64" }) }
      columns.text, columns.ok = { 'say "hi"', "plain" }, { true, false }
      data.write_csv(path, columns, { "text", "x", "n", "ok" })
      assert.equal('text,x,n,ok\n"say ""hi""",0.1,1,1\nplain,,9007199254740993,0\n', shell.read(path))
    end)

    it("keeps a spreadsheet from running text", function()
      data.write_csv(path, { ["=name"] = { "=1+2", "+x", "-x", "@x", "\t=x", " =x", "x;=y" }, n = ty.full({ 7 }, -1) })
      local lines = { "'=name,n", "'=1+2", "'+x", "'-x", "'@x", '"\'\t=x"', "' =x", '"x;=y"' }
      assert.equal(lines[1] .. "\n" .. table.concat(lines, ",-1\n", 2) .. ",-1\n", shell.read(path))
    end)

    it("is undone by reading", function()
      local text = { "=1", "'=1", "'a", " b ", "two\r\nlines", "", "é\194\160", "a;b\tc|d" }
      local numbers = { 1.234, 1e-300, 1 / 3, -math.huge, 2 ^ 53, 0 / 0, 1e300, 100 }
      for _, options in ipairs({ {}, { delimiter = "\t" }, { delimiter = ";" }, { decimal = ",", bom = true } }) do
        local floats = ty.full({ 8 }, 1.234):masked_fill(ty.arange(0, 8):eq(5), 0 / 0)
        data.write_csv(path, { text = text, x = numbers, y = floats }, options)
        local got = read_back()
        assert.same({ "text", unpack(text) }, got[1])
        assert.same({ "x", 1.234, 1e-300, 1 / 3, -math.huge, 2 ^ 53, "NaN", 1e300, 100 }, got[2])
        assert.equal(1.234, got[3][2])
      end
    end)

    it("keeps text that looks like numbers text", function()
      for _, codes in ipairs({ { "007", "7", "1e3" }, { "1", "", "2.5" }, { "12" } }) do
        data.write_csv(path, { code = codes })
        assert.same({ { "code", unpack(codes) } }, read_back())
        data.write_csv(path, { code = codes, n = ty.ones(#codes) })
        assert.same({ "code", unpack(codes) }, read_back()[1])
      end
    end)

    it("keeps a number a number when it is whole and beyond 2^53", function()
      data.write_csv(path, { x = { 12345678901234568, 2 } })
      assert.same({ { "x", 12345678901234568, 2 } }, read_back())
    end)

    it("leaves the earlier file when a column is wrong", function()
      shell.write(path, "earlier")
      for message, columns in pairs({ ["has 1 rows"] = { a = { 1, 2 }, b = { 1 } }, ["row 2"] = { a = { 1, {} } } }) do
        expect.error(function()
          data.write_csv(path, columns)
        end, message)
      end
      assert.equal("earlier", shell.read(path))
    end)
  end)

  describe("data.categories", function()
    it("numbers sorted levels from 1, or uses those given", function()
      local codes, levels = data.categories({ "dog", "cat", "dog" })
      assert.same({ "int64", { 2, 1, 2 }, { "cat", "dog" } }, { codes.dtype, codes:totable(), levels })
      codes, levels = data.categories(ty.tensor({ 10, 9, 0 }))
      assert.same({ { 3, 2, 1 }, { 0, 9, 10 } }, { codes:totable(), levels })
      assert.same({ 2 }, data.categories({ "a" }, { "b", "a" }):totable())
    end)

    it("names the row of an unknown or missing value", function()
      expect.error(function()
        data.categories({ "a", "c" }, { "a", "b" })
      end, "row 2", '"c"')
      expect.error(function()
        data.categories(ty.tensor({ 1, 0 / 0 }))
      end, "row 2", "NaN")
    end)
  end)

  describe("data.CsvDataset", function()
    it("gives features with a label or a target", function()
      shell.write(path, "a;kind;b\n1;y;2\n3;x;4\n")
      local set = data.CsvDataset(path, { label = "kind" })
      local x, y = data.Loader(set, { batch_size = 2 }):iter()()
      assert.same({ { { 1, 2 }, { 3, 4 } }, { 2, 1 }, { "x", "y" } }, { x:totable(), y:totable(), set.classes })
      x, y = data.CsvDataset(path, { features = { "b" }, target = "a" }):get(2)
      assert.same({ { 4 }, { 3 }, "float32" }, { x:totable(), y:totable(), y.dtype })
      expect.error(function()
        data.CsvDataset(path)
      end, path, '"kind" holds text')
    end)

    it("leaves out the row numbers of pandas and R, unless they are asked for", function()
      for _, content in ipairs({ ",a,y\n0,5,1\n1,6,2\n", '"","a","y"\n"1",5,1\n"2",6,2\n' }) do
        shell.write(path, content)
        assert.same({ 6 }, data.CsvDataset(path, { label = "y" }):get(2):totable())
        assert.same({ "column1", "a" }, data.CsvDataset(path, { features = { "column1", "a" } }).features)
      end
      shell.write(path, "column1,a\n0,5\n1,6\n")
      assert.same({ 1, 6 }, data.CsvDataset(path):get(2):totable())
      shell.write(path, "0,5\n1,6\n")
      assert.same({ 1, 6 }, data.CsvDataset(path, { header = false }):get(2):totable())
    end)
  end)
end)
