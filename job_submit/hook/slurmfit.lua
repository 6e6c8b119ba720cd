-- slurmfit's job_submit module, for Lua 5.1 to 5.4. `slurmfit hook install` writes it; edits here are lost.
--
-- slurmctld runs this under its locks, so nothing may wait past the deadline, and nothing may raise an error:
-- newer Slurm rejects the job if it does.

local SOCKET = "@SOCKET@"
local DEADLINE_S = tonumber("@DEADLINE_S@")

local PROTOCOL = 1
local MAX_REPLY_BYTES = 1024
local MAX_TEXT_BYTES = 255
local MAX_SCRIPT_BYTES = 65536
-- After this many late answers in a row, the server is left alone for a while, longer each time.
local LATE_LIMIT, FIRST_REST_S, LONGEST_REST_S = 2, 2, 30
local NO_VAL16, NO_VAL, INFINITE = 65534, 4294967294, 4294967295
local LARGEST_LIMIT = 2147483647

-- Bits in a reservation's flags.
local MAINT, ALL_NODES = 1, 524288
local NOT_MEMORY_WORDS = { "bind", "member" }
local WORKFLOW_WORDS = {
  "nextflow", "snakemake", "toil", "cromwell", "parsl", "dask", "batchtools", "easybuild", "maestro",
}

local M = {}
local gettime, new_stream
local calls, late, rest_s, rest_from, rest_until = 0, 0, FIRST_REST_S, 0, 0
local complained_at

local function complain(problem)
  local now = os.time()
  if not complained_at or math.abs(now - complained_at) >= 60 then
    complained_at = now
    slurm.log_info("slurmfit: jobs go in unchanged: %s", (tostring(problem):match("[^\n]*")))
  end
end

local function load_transport()
  local socket, unix = require("socket"), require("socket.unix")
  -- Before LuaSocket 3, socket.unix was itself the constructor.
  gettime, new_stream = socket.gettime, type(unix) == "table" and unix.stream or unix
end

-- Describing the job. Only these facts leave slurmctld: never the script or the environment.

local function escape(character)
  return string.format("\\u%04x", character:byte())
end

local function text(value)
  if type(value) ~= "string" then
    return ""
  end
  return (value:sub(1, MAX_TEXT_BYTES):gsub('[%c"\\\128-\255]', escape))
end

local function count(value, unset)
  return type(value) == "number" and value >= 0 and value < unset and value or -1
end

-- The protocol's numbers end below 2^32. A larger size must not read as unset, which would take the default.
local function size(value)
  return type(value) == "number" and math.min(value, NO_VAL) or -1
end

local function is_set(value)
  return value ~= nil and value ~= ""
end

local function holds_any(haystack, words)
  for index = 1, #words do
    if haystack:find(words[index], 1, true) then
      return true
    end
  end
  return false
end

-- The script without its comments, and its directives, which are comments to the shell.
local function code_and_directives(script)
  local directives = {}
  local code = script:gsub("\n[ \t]*#([^\n]*)", function(comment)
    if comment:find("^SBATCH") then
      directives[#directives + 1] = comment:gsub("%s#.*", "")
    end
    return ""
  end)
  code = code:gsub("[ \t]#[^\n]*", function(comment)
    -- Between quotes a # starts no comment. The closing quote would then be in this text.
    local _, double_quotes = comment:gsub('"', "")
    return (double_quotes % 2 == 1 or (comment .. " "):find("'[%s;|&)]")) and comment or ""
  end)
  return code, table.concat(directives, " ")
end

-- Such as --mem=4G, --memory-limit and --localmem, but not --mem-bind or --members.
local function has_memory_option(code)
  for option in code:gmatch("%-%-[%w_-]+") do
    if option:find("mem", 1, true) and not holds_any(option, NOT_MEMORY_WORDS) then
      return true
    end
  end
  return false
end

local function note_script(script, traits)
  local function note(trait, present)
    if present then
      traits[#traits + 1] = trait
    end
  end
  -- What a longer script holds is unknown, so it is taken to depend on both limits.
  local is_long = #script > MAX_SCRIPT_BYTES
  script = script:sub(1, MAX_SCRIPT_BYTES)
  local code, directives = code_and_directives(script)
  local function holds(word)
    return code:find(word, 1, true)
  end
  -- Slurm sets RLIMIT_RSS to the booking after every plugin has run, and Dask stops a worker that comes near it.
  local reads_booking = is_long or holds("SLURM_MEM_PER_") or holds("dask")
  note("script_memory", reads_booking or holds("-Xmx") or (holds("mem") and has_memory_option(code)))
  note("uses_booking", reads_booking or (holds("srun") and (code:find("%-%-mem[%s=]") or holds("--mem-per-"))))
  note("signal", holds("--signal") or directives:find("--signal", 1, true))
  note("deadline", holds("--deadline") or directives:find("--deadline", 1, true))
  note("reads_end_time", is_long or holds("SLURM_JOB_END_TIME"))
  note("own_frequency", holds("--cpu-freq") or holds("SLURM_CPU_FREQ_REQ="))
  script = script:lower()
  if script:find("slurmfit", 1, true) and script:find("\n#[ \t]*slurmfit[ \t=:]+off") then
    traits[#traits + 1] = "opt_out"
  end
  if holds_any(script, WORKFLOW_WORDS) then
    traits[#traits + 1] = "workflow"
  end
end

local function note_environment(environment, traits)
  if (environment.SLURMFIT or ""):lower() == "off" then
    traits[#traits + 1] = "opt_out"
  end
  if is_set(environment.SBATCH_SIGNAL) then
    traits[#traits + 1] = "signal"
  end
  -- A job inherits both variables from the job that submitted it. That frequency is ours, not the owner's.
  local frequency = environment.SLURM_CPU_FREQ_REQ
  if is_set(frequency) and frequency ~= environment.SLURMFIT_CPU_FREQ then
    traits[#traits + 1] = "own_frequency"
  end
  if ((environment.JAVA_TOOL_OPTIONS or "") .. (environment._JAVA_OPTIONS or "")):find("-Xmx", 1, true) then
    traits[#traits + 1] = "script_memory"
  end
end

-- From Slurm 23.11, -c N also appears in these lists, as cpu:N or cpu=N.
local function names_gres(tres)
  return is_set(tres) and ("," .. tres):gsub(",cpu[:=]%d+", "") ~= ""
end

local function traits_of(job)
  local traits = {}
  local function note(trait, present)
    if present then
      traits[#traits + 1] = trait
    end
  end
  local script = job.script
  if is_set(script) then
    note_script(script, traits)
    local environment = job.environment
    if environment then
      note_environment(environment, traits)
    end
  end
  local gres = names_gres(job.tres_per_node) or names_gres(job.tres_per_job) or names_gres(job.tres_per_task)
    or names_gres(job.tres_per_socket)
  note("interactive", not is_set(script))
  note("heterogeneous", count(job.het_job_offset, NO_VAL) >= 0)
  note("reservation", is_set(job.reservation))
  note("exclusive", job.shared == 0)
  note("own_frequency", count(job.cpu_freq_max, NO_VAL) > 0 or count(job.cpu_freq_gov, NO_VAL) > 0)
  note("memory_per_gpu", is_set(job.mem_per_tres))
  note("ondemand", (job.work_dir or ""):find("ondemand/data", 1, true))
  note("recurring", job.cron_job == true or job.cron_job == 1)
  note("gres", gres)
  note("constrained", gres or is_set(job.features) or is_set(job.req_nodes) or is_set(job.exc_nodes))
  return table.concat(traits, " ")
end

-- The server's own list can be a minute old.
local function next_maintenance()
  local now, first = os.time(), -1
  for _, reservation in pairs(slurm.reservations or {}) do
    local flags, start = reservation.flags or 0, reservation.start_time or 0
    local takes_nodes = flags % (2 * MAINT) >= MAINT or flags % (2 * ALL_NODES) >= ALL_NODES
    if takes_nodes and start > now and (first < 0 or start < first) then
      first = start
    end
  end
  return first
end

-- Numbers are floats under Lua 5.4, hence %.0f. -1 is unset.
local REQUEST = '{"protocol":%d,"id":"%s","user":"%s","account":"%s","default_account":"%s","partition":"%s",'
  .. '"qos":"%s","default_qos":"%s","name":"%s","comment":"%s","array":"%s","traits":"%s","nodes":%.0f,"cpus":%.0f,'
  .. '"tasks":%.0f,"mib_per_node":%.0f,"mib_per_cpu":%.0f,"minutes":%.0f,"min_minutes":%.0f,"requeue":%.0f,'
  .. '"maintenance_at":%.0f}\n'

local function describe(job, id)
  local minutes = job.time_limit
  return REQUEST:format(
    PROTOCOL, id, text(job.user_name), text(job.account), text(job.default_account), text(job.partition),
    text(job.qos), text(job.default_qos), text(job.name), text(job.comment), text(job.array_inx), traits_of(job),
    count(job.min_nodes, NO_VAL), count(job.min_cpus, NO_VAL), count(job.num_tasks, NO_VAL),
    size(job.min_mem_per_node), size(job.min_mem_per_cpu),
    minutes == INFINITE and 0 or count(minutes, NO_VAL), count(job.time_min, NO_VAL), count(job.requeue, NO_VAL16),
    next_maintenance()
  )
end

-- Asking the server. A connection serves one request, so a late answer can never reach another job.

local function converse(stream, request, deadline)
  local function allow_what_is_left()
    stream:settimeout(math.max(0, math.min(deadline - gettime(), DEADLINE_S)), "t")
  end
  allow_what_is_left()
  local done, problem = stream:connect(SOCKET)
  if done then
    allow_what_is_left()
    done, problem = stream:send(request)
  end
  if not done then
    return nil, problem
  end
  allow_what_is_left()
  local _, ending, reply = stream:receive(MAX_REPLY_BYTES)
  if ending ~= "closed" then
    return nil, ending or "the reply is too long"
  end
  return reply
end

local function ask(request)
  local stream = assert(new_stream())
  local ran, reply, problem = pcall(converse, stream, request, gettime() + DEADLINE_S)
  stream:close()
  if problem == "timeout" then
    late = late + 1
    if late >= LATE_LIMIT then
      rest_from = gettime()
      rest_until, rest_s = rest_from + rest_s, math.min(2 * rest_s, LONGEST_REST_S)
    end
  else
    late, rest_s = 0, FIRST_REST_S
  end
  if not (ran and reply) then
    error("no answer from " .. SOCKET .. ": " .. tostring(problem or reply), 0)
  end
  return reply
end

-- Changing the job. Slurm checks none of these values, and reads 0 as the whole node.

local function limit(digits)
  local value = tonumber(digits)
  assert(digits == "" or (value >= 1 and value <= LARGEST_LIMIT), "the reply has a limit out of range")
  return value
end

local function parse(reply, id, job)
  local reply_id, mib, form, minutes, marker, notice = reply:match("^(%S+) m(%d*)([nc]?) t(%d*) ([%w:%-]*) ([ -~]*)\n$")
  assert(reply_id == id, "the reply is not an answer to this request")
  local change = { mib = limit(mib), minutes = limit(minutes), marker = marker, notice = notice }
  if change.mib then
    change.field = ({ n = "min_mem_per_node", c = "min_mem_per_cpu" })[form]
    local other = form == "n" and job.min_mem_per_cpu or form == "c" and job.min_mem_per_node
    assert(change.field and not other, "the reply changes the form of the memory request")
  end
  assert(not change.minutes or change.minutes >= count(job.time_min, NO_VAL), "the reply goes below --time-min")
  -- The guardian undoes a change from the marker alone, so the two must agree.
  local rest, mhz = marker:match("^(.+):f([1-9]%d?%d?%d?%d?)%-%d+%-%d+$")
  marker, change.khz = rest or marker, mhz and mhz .. "000"
  local planned = marker:match(":p%d+%-(%d+)")
  local expected = "^slurmfit:%x+:%x+" .. (change.mib and ":m%d+" .. form .. "%-" .. mib or "")
    .. (change.minutes and ":t%d+%-" .. minutes or "") .. (planned and ":p%d+%-" .. planned or "")
    .. (marker:match(":l%d+[nc]") or "") .. (change.mib and marker:match(":lent") or "") .. "$"
  assert(marker:find(expected) or (marker == "" and mib .. minutes == ""), "the reply's marker does not match it")
  change.planned = limit(planned or "")
  assert(not planned or count(job.time_min, NO_VAL) <= 0, "the reply replaces the owner's --time-min")
  return change
end

local function apply(change, job)
  local comment, minutes, min_minutes = job.admin_comment, job.time_limit, job.time_min
  -- Memory goes last, because an unset memory request cannot be written back.
  local written, problem = pcall(function()
    job.admin_comment = is_set(comment) and comment .. " " .. change.marker or change.marker
    if change.minutes then
      job.time_limit = change.minutes
    end
    if change.planned then
      job.time_min = change.planned
    end
    -- Not cpu_freq_max, which every step inherits and nobody can change. The task prolog can unset a variable.
    if change.khz then
      job.environment.SLURMFIT_CPU_FREQ = change.khz
      job.environment.SLURM_CPU_FREQ_REQ = change.khz
    end
    if change.mib then
      job[change.field] = change.mib
    end
  end)
  if not written then
    pcall(function() job.time_limit = minutes end)
    pcall(function() job.time_min = min_minutes end)
    job.admin_comment = comment or ""
    error(problem, 0)
  end
  if change.notice ~= "" then
    slurm.log_user("%s", change.notice)
  end
end

local function adjust(job)
  -- A site's hook may copy users' text into AdminComment. The guardian must never take that for a marker.
  local comment = job.admin_comment
  if comment and comment:find("slurmfit:", 1, true) then
    job.admin_comment = comment:gsub("slurmfit:", "slurmfit_")
  end
  if not gettime then
    load_transport()
  end
  local now = gettime()
  if now >= rest_from and now < rest_until then
    return
  end
  calls = calls + 1
  local id = string.format("%.0f-%d", now * 1e6, calls % 1000)
  local change = parse(ask(describe(job, id)), id, job)
  if change.marker ~= "" then
    apply(change, job)
  end
end

-- Fits one job's request. Never raises an error, and returns slurm.SUCCESS.
function M.adjust(job_desc)
  local done, problem = pcall(adjust, job_desc)
  if not done then
    pcall(complain, problem)
  end
  return slurm.SUCCESS
end

-- Runs adjust after the slurm_job_submit that is already defined, on the jobs which that accepts.
function M.attach()
  local site_submit = slurm_job_submit
  slurm_job_submit = function(job_desc, part_list, submit_uid)
    local result = slurm.SUCCESS
    if site_submit then
      result = site_submit(job_desc, part_list, submit_uid)
    end
    if result == slurm.SUCCESS or result == nil then
      M.adjust(job_desc)
    end
    return result
  end
end

return M
