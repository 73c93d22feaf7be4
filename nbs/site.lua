-- Quarto filter: shows each exported definition once, as its source, and repairs the links that nbdev generates.
-- pyproject.toml disables the nbdev processors that would add signatures and remove `export` cells.

local page_path = pandoc.path.make_relative(quarto.doc.input_file, quarto.project.directory)

-- Return the source of each cell by ID. Quarto renders a copy in _proc/, from which nbdev has removed the directives.
local function read_cell_sources()
  local file = assert(io.open(pandoc.path.join({ quarto.project.directory, "..", "nbs", page_path })))
  local sources = {}
  for _, cell in ipairs(quarto.json.decode(file:read("a")).cells) do
    sources[cell.id] = table.concat(cell.source) .. "\n"
  end
  file:close()
  return sources
end

local cell_sources = read_cell_sources()

-- Return the names of the top-level functions, classes and variables in `source`.
local function list_defined_names(source)
  local names = pandoc.List()
  for line in source:gmatch("[^\n]+") do
    local name = line:match("^def ([%w_]+)") or line:match("^class ([%w_]+)") or line:match("^type ([%w_]+) =")
      or line:match("^([%a_][%w_]*) = ") or line:match("^([%a_][%w_]*): .- = ")
    if name then names:insert(name) end
  end
  return names
end

-- Add an anchor for each exported name. Remove cells of imports, and collapse the book's `export` cells.
function Div(cell)
  local source = cell.classes:includes("cell") and cell_sources[cell.identifier:gsub("^cell%-", "")]
  if not source then return end
  if source:match("^#| default_exp") then return {} end
  local directive = source:match("^#| (export%a?)\n")
  if not directive then return end
  local names = list_defined_names(source)
  if directive ~= "exports" and #names == 0 then return {} end
  local anchors = table.concat(names:map(function(name) return ('<span id="%s"></span>'):format(name:lower()) end))
  if directive == "exports" or page_path:match("^reference") then return { pandoc.RawBlock("html", anchors), cell } end
  local summary = ("<summary>Supporting code: <code>%s</code></summary>"):format(table.concat(names, ", "))
  return { pandoc.RawBlock("html", anchors .. "<details>" .. summary), cell, pandoc.RawBlock("html", "</details>") }
end

function Link(link)
  if #link.content ~= 1 or link.content[1].t ~= "Code" then return end
  local page, anchor = link.target:match("^[./]+(.*%.html)#([%w_]+)")  -- a method has the anchor of its class
  if not page then return end
  -- A lower-case word such as `fit` or `names` often means something other than the function of that name.
  if link.content[1].text:match("^%l+$") then return link.content end
  link.target = ("%s/%s#%s"):format(quarto.project.offset, page, anchor)
  return link
end
