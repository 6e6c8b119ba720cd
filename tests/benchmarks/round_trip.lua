-- Times the module's adjust() on varied jobs, against two sockets in turn. Prints each one's times in microseconds.
local modules, count, families, gap_s = { dofile(arg[1]), dofile(arg[2]) }, tonumber(arg[3]), tonumber(arg[4]), tonumber(arg[5])
local socket = require("socket")
local NO_VAL = 4294967294
local failures, changed = 0, 0
slurm = { SUCCESS = 0, log_user = function() changed = changed + 1 end, log_info = function() failures = failures + 1 end }
-- The module logs a failure only once a minute.
local clock = 0
rawset(os, "time", function() clock = clock + 60 return clock end)

local function word(number)
  return (tostring(number):gsub("%d", function(digit) return string.char(107 + digit) end))
end

local SCRIPT = "#!/bin/bash\n#SBATCH --mem=8G\n#SBATCH --time=4:00:00\nmodule load gcc\ncd /scratch/work\n./run in.dat > out\n"
local times = { {}, {} }
math.randomseed(1)
for call = 1, 2 * count do
  -- In blocks, so that both see the same machine, and neither finds its caches cleared by the other.
  local side, family = math.floor((call - 1) / 500) % 2 + 1, math.random(0, families - 1)
  local job = {
    user_name = "user" .. family % 1000, name = word(family) .. "_" .. call, script = SCRIPT, environment = {},
    min_cpus = 2 ^ (family % 5), min_mem_per_node = 1024 * 2 ^ (family % 7) + math.random(0, 9),
    time_limit = math.random(200, 280), time_min = NO_VAL, min_nodes = NO_VAL, num_tasks = NO_VAL, het_job_offset = NO_VAL,
  }
  if gap_s > 0 then
    socket.sleep(gap_s)
  end
  local failed_before, started = failures, socket.gettime()
  modules[side].adjust(job)
  local took_s = socket.gettime() - started
  -- An open breaker returns at once, which must not count as a fast answer.
  table.insert(times[side], (failures == failed_before and took_s or 1) * 1e6)
end
print(table.concat(times[1], " "))
print(table.concat(times[2], " "))
print(failures, changed)
