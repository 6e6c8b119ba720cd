-- For `slurmfit doctor`: loads a job_submit.lua as slurmctld does, gives it one job, and prints what happened.
-- Asked for `updates`, it gives it those of one uid instead, and for `floors` the least job in each partition.
-- Writing, running programs and C modules get a stand-in, so that the trial changes nothing.
-- luacheck: globals slurm io os package
local path, version, c_path, question = ...
local subjects = { select(5, ...) }
local stdout, open = io.stdout, io.open
local module, calls, guessed = "", 0, false

local stand_in = {}
local function use_stand_in()
  guessed = true
  return stand_in
end
setmetatable(stand_in, {
  __call = use_stand_in,
  __index = function(_, key) return type(key) == "string" and use_stand_in() or nil end,
})

os.execute, os.exit, os.remove, os.rename, os.tmpname = stand_in, stand_in, stand_in, stand_in, stand_in
io.popen, io.output, package.loadlib = stand_in, stand_in, stand_in
function io.open(name, mode)
  if (mode or ""):find("[wa+]") then
    return use_stand_in()
  end
  local file, problem, code = open(name, mode)
  -- slurmctld's user may be able to read what we cannot.
  guessed = guessed or code == 13
  return file, problem, code
end

-- Distributions keep modules in more places than Lua's own defaults.
package.path = package.path .. (";/usr/share/lua/V/?.lua;/usr/share/lua/V/?/init.lua"):gsub("V", version)
package.cpath = package.cpath .. ";" .. c_path
local searchers = package.searchers or package.loaders
searchers[4], searchers[3] = nil, function(name)
  for pattern in package.cpath:gmatch("[^;]+") do
    if open((pattern:gsub("%?", (name:gsub("%.", "/"))))) then
      return use_stand_in
    end
  end
end

local function module_at(level)
  return debug.getinfo(level, "S").source:match("^@(.*slurmfit%.lua)$")
end

-- The module opens one stream for each job that it is given.
package.loaded.socket = setmetatable({ gettime = os.time }, { __index = stand_in })
package.loaded["socket.unix"] = setmetatable({
  stream = function()
    if not module_at(3) then
      return use_stand_in()
    end
    calls = calls + 1
  end,
}, { __index = stand_in, __call = use_stand_in })

local NO_VAL16, NO_VAL = 65534, 4294967294
slurm = setmetatable(
  { SUCCESS = 0, ERROR = -1, FAILURE = -1, NO_VAL16 = NO_VAL16, NO_VAL = NO_VAL, NO_VAL64 = 2 ^ 64,
    jobs = {}, reservations = {} },
  { __index = function(_, key) return key:find("^log_") and function() end or key:find("^%u") and 1 or stand_in end }
)
local job = {
  name = "trial", user_name = "nobody", user_id = 65534, group_id = 65534, work_dir = "/", environment = {},
  script = "#!/bin/sh\ntrue\n", min_cpus = 1, min_nodes = 1, min_mem_per_node = 1024, pn_min_memory = 1024,
  time_limit = 10, num_tasks = NO_VAL, cpus_per_task = NO_VAL16, shared = NO_VAL16,
}

-- Those that the epilog and the guardian make, to another user's job.
local function try_updates()
  local updates = { time_limit = 120, min_mem_per_node = 8192, comment = "note", begin_time = os.time() + 5 }
  job.job_id, job.job_state, job.restart_cnt, job.time_min = 1, 0, 1, 0
  job.partition, job.account, job.qos = "trial", "trial", "normal"
  local refused = {}
  for field, value in pairs(updates) do
    local update = {
      user_id = job.user_id, time_limit = NO_VAL, time_min = NO_VAL, begin_time = 0, requeue = NO_VAL16,
      pn_min_memory = field == "min_mem_per_node" and value or slurm.NO_VAL64,
    }
    update[field] = value
    local ran, answer = pcall(slurm_job_modify, update, job, {}, tonumber(subjects[1]))
    if not ran or (guessed and (answer or 0) ~= 0) then
      return "unknown", "it depends on what a trial cannot give it"
    elseif (answer or 0) ~= 0 then
      refused[#refused + 1] = field
    end
  end
  table.sort(refused)
  return #refused > 0 and "refuses" or "accepts", table.concat(refused, ", ")
end

-- The MiB and the minutes to which a job of 1 MiB and 1 minute is raised.
local function try_floors()
  local floors = {}
  for index, name in ipairs(subjects) do
    local least = { partition = name, min_mem_per_node = 1, pn_min_memory = 1, time_limit = 1 }
    pcall(slurm_job_submit, setmetatable(least, { __index = job }), { [name] = { name = name } }, job.user_id)
    local function figure(field)
      return type(least[field]) == "number" and least[field] < NO_VAL and least[field] or 1
    end
    local mib = math.max(figure("min_mem_per_node"), figure("pn_min_memory"))
    floors[index] = ("%.0f %.0f"):format(mib, figure("time_limit"))
  end
  return "floors", table.concat(floors, ",")
end

local function trial()
  local chunk, problem = loadfile(path)
  if not chunk then
    return "broken", problem
  end
  local loaded, result = pcall(chunk)
  if not loaded then
    return (guessed or tostring(result):find("Permission denied")) and "unknown" or "broken", result
  elseif (tonumber(result) or 0) ~= 0 then
    return guessed and "unknown" or "broken", "it returns " .. result
  end
  for _, name in ipairs({ "slurm_job_submit", "slurm_job_modify" }) do
    if type(rawget(_G, name)) ~= "function" then
      return guessed and "unknown" or "broken", "it does not define " .. name
    end
  end
  if question ~= "" then
    return ({ updates = try_updates, floors = try_floors })[question]()
  end
  local attached = module_at(slurm_job_submit)
  local ran, answer = pcall(slurm_job_submit, job, {}, job.user_id)
  if calls > 0 or attached then
    return calls > 1 and "repeated" or "called"
  elseif not ran or (answer or 0) ~= 0 then
    return (module ~= "" or guessed) and "unknown" or "not called", "it does not accept a trial job"
  end
  return "not called"
end

debug.sethook(function() module = module_at(3) or module end, "c")
local outcome, detail = trial()
stdout:write("\0", outcome, "\0", module, "\0", tostring(detail or ""))
stdout:flush()
