-- slurmfit's job_submit module, for Lua 5.1 to 5.4. `slurmfit hook install` writes it; edits here are lost.
--
-- slurmctld runs this under its locks, so nothing may wait past the deadline, and nothing may raise an error:
-- newer Slurm rejects the job if it does.

local SOCKET = "@SOCKET@"
local DEADLINE_S = tonumber("@DEADLINE_S@")

local PROTOCOL = 2
local MAX_REPLY_BYTES = 1024
local MAX_TEXT_BYTES, MAX_COMMAND_BYTES = 255, 1024
local MAX_SCRIPT_BYTES = 65536
-- After this many late answers in a row, the server is left alone for a while, longer each time.
local LATE_LIMIT, FIRST_REST_S, LONGEST_REST_S = 2, 2, 30
local NO_VAL16, NO_VAL, INFINITE = 65534, 4294967294, 4294967295
local LARGEST_LIMIT = 2147483647
-- The prime's square is exact in a float.
local DIGEST_PRIME, LONGEST_WORD = 67108859, 32
local WRAP_HEADER = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\n"

-- The epilog is told a job's standard input, and nothing else that we can write unnoticed on every release.
local INPUT_WITH_MEMORY_CAP = "/dev/./null"
local MOST_RESERVATIONS = 100

local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

-- The bits of mail_type for TIME_LIMIT_90, _80 and _50 start here. And the bit of bitflags for --stepmgr.
local LIMIT_MAILS, OWN_STEP_MANAGER = 2 ^ 5, 2 ^ 41
local NOT_MEMORY_WORDS = { "bind", "member" }
local PROGRAMS, NOTHING = {}, {}
for kind, names in pairs({
  -- These choose a heap or a cache from what their cgroup allows, and then run slowly or do less, without failing.
  memory = [[java scala groovy gatk picard nextflow spark-submit pyspark hadoop dotnet node nodejs duckdb clickhouse
    clickhouse-local mongod elasticsearch ray canu cellranger spaceranger]],
  session = [[batchspawner-singleuser jupyterhub-singleuser jupyter-lab jupyter-notebook jupyter-server rserver rsession
    code-server openvscode-server vncserver xvnc xpra sshd ttyd tensorboard pvserver]],
  steps = "srun mpirun mpiexec",
  trap = "trap",
  scancel = "scancel",
}) do
  for name in names:gmatch("%S+") do
    PROGRAMS[name] = kind
  end
end
local SESSION_COMMANDS = {
  jupyter = set_of("lab notebook server console"), code = set_of("tunnel serve-web"), marimo = set_of("edit"),
  streamlit = set_of("run"), sleep = set_of("infinity"),
}
-- Variables that hold a program's options, and those that are a memory figure themselves.
local OPTION_VARIABLES = {
  "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JDK_JAVA_OPTIONS", "JAVA_OPTS", "JVM_OPTS", "NXF_OPTS", "NODE_OPTIONS",
}
local MEMORY_VARIABLES = {
  "GOMEMLIMIT", "R_MAX_VSIZE", "GAUSS_MDEF", "JULIA_HEAP_SIZE_HINT", "DOTNET_GCHeapHardLimit", "SPARK_DRIVER_MEMORY",
}
local WORKFLOW_WORDS = {
  "nextflow", "snakemake", "toil", "cromwell", "parsl", "dask", "batchtools", "easybuild", "maestro",
}

local M = {}
local gettime, new_stream
local calls, late, rest_s, rest_from, rest_until = 0, 0, FIRST_REST_S, 0, 0
local complained_at
-- Whether the site has time_min_as_soft_limit, as the server last said. Until then it may have.
local time_min_is_soft = true
-- Whether the server has offered a loan since this was loaded, which it never does in shadow mode.
local lends = false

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

-- Describing the job. Only these facts leave slurmctld: never a script's text or the environment. A --wrap's command
-- does, since accounting has it too.

local function escape(character)
  return string.format("\\u%04x", character:byte())
end

local function text(value, longest)
  if type(value) ~= "string" then
    return ""
  end
  return (value:sub(1, longest or MAX_TEXT_BYTES):gsub('[%c"\\\128-\255]', escape))
end

local function count(value, unset)
  return type(value) == "number" and value >= 0 and value < unset and value or -1
end

-- The protocol's numbers end below 2^32. A larger size must not read as unset, which would take the default.
local function size(value)
  return type(value) == "number" and math.min(value, NO_VAL) or -1
end

-- Lua 5.1 has no operators for bits.
local function has_bits(value, lowest, width)
  return type(value) == "number" and value % (lowest * 2 ^ width) >= lowest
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

-- Such as 3g, 1.5gb or 500m, alone or straight after a short option.
local function is_size(word)
  local digits, unit = word:match("^%-?%a?(%d[%d.]*)([mgt])i?b?$")
  return digits and (unit ~= "m" or #digits >= 3)
end

-- Such as --mem, --maxMemory, -Xmx7g, --max-ram and MEM_GB=, but not --mem-bind or --members.
local function names_memory(word)
  return (word:find("mem", 1, true) and not holds_any(word, NOT_MEMORY_WORDS))
    or word:find("^%-xm[sx]") or word:find("heap", 1, true) or word:find("%f[%a]ram%f[%A]")
    or holds_any(word, { "maxram", "sortram", "old-space" })
end

-- Of a set of words, less those with digits, which differ from run to run.
local function digest_of(words)
  local sum, byte = 0, string.byte
  for word in pairs(words) do
    if #word <= LONGEST_WORD and not word:find("%d") then
      local hash = 0
      for index = 1, #word do
        hash = (hash * 131 + byte(word, index)) % DIGEST_PRIME
      end
      sum = (sum + hash * hash) % DIGEST_PRIME
    end
  end
  return sum
end

-- What the words of some commands show, and the words. A path counts by its last part.
local function kinds_of_words(code)
  local found, seen, before = {}, {}, ""
  for word, after in code:lower():gmatch("([%w_.-]+)([=/]?)") do
    if after == "=" then
      found.memory = found.memory or names_memory(word)
    elseif after == "" then
      found.session = found.session or (SESSION_COMMANDS[before] or NOTHING)[word]
      seen[word], before = true, word
    end
  end
  for word in pairs(seen) do
    local kind, first = PROGRAMS[word], word:byte()
    -- A minus or a digit.
    if first == 45 or (first >= 48 and first <= 57) then
      kind = (is_size(word) or first == 45 and names_memory(word)) and "memory"
    end
    found[kind or "other"] = true
  end
  return found, seen
end

-- A handler for more than the shell's own EXIT or ERR. The --signal that it waits for may be on the command line.
local function catches_signal(code)
  for line in code:gmatch("%f[%w]trap[ \t]([^\n]*)") do
    local signals = line:match("^.*['\"](.*)") or line:match("%S+(.*)") or ""
    for signal in signals:match("[^;&|]*"):upper():gmatch("%w+") do
      if signal ~= "EXIT" and signal ~= "ERR" and signal ~= "0" then
        return true
      end
    end
  end
  return code:find("SIGUSR", 1, true)
end

-- Returns the script's digest.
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
  local words, seen = kinds_of_words(code)
  note("script_memory", is_long or words.memory or holds_any(code, { "SLURM_MEM_PER_", "dask", "/sys/fs/cgroup" }))
  note("signal", holds("--signal") or directives:find("--signal", 1, true) or catches_signal(code))
  note("deadline", holds("--deadline") or directives:find("--deadline", 1, true))
  note("reads_end_time", is_long or holds("SLURM_JOB_END_TIME"))
  note("own_frequency", holds("--cpu-freq") or holds("SLURM_CPU_FREQ_REQ="))
  note("interactive", words.session)
  -- After a step has failed, only the script's exit status tells the epilog that the job was cancelled.
  note("unclear_ending", words.scancel or (words.trap and words.steps))
  script = script:lower()
  if script:find("slurmfit", 1, true) and script:find("\n#[ \t]*slurmfit[ \t=:]+off") then
    traits[#traits + 1] = "opt_out"
  end
  if holds_any(script, WORKFLOW_WORDS) then
    traits[#traits + 1] = "workflow"
  end
  return digest_of(seen)
end

local function has_memory_figure(environment)
  for _, name in ipairs(OPTION_VARIABLES) do
    local options = environment[name]
    if is_set(options) and kinds_of_words(options:sub(1, MAX_SCRIPT_BYTES)).memory then
      return true
    end
  end
  for _, name in ipairs(MEMORY_VARIABLES) do
    if is_set(environment[name]) then
      return true
    end
  end
  return false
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
  if has_memory_figure(environment) then
    traits[#traits + 1] = "script_memory"
  end
end

-- From Slurm 23.11, -c N also appears in these lists, as cpu:N or cpu=N.
local function names_gres(tres)
  return is_set(tres) and ("," .. tres):gsub(",cpu[:=]%d+", "") ~= ""
end

-- Returns the job's traits, and what it runs.
local function traits_of(job, traits)
  local function note(trait, present)
    if present then
      traits[#traits + 1] = trait
    end
  end
  local script, runs = job.script, { digest = 0 }
  if is_set(script) then
    runs.digest = note_script(script, traits)
    if script:sub(1, #WRAP_HEADER) == WRAP_HEADER then
      runs.wrap = script:sub(#WRAP_HEADER + 1)
    else
      runs.path = ((job.argv or NOTHING)[0] or ""):sub(-MAX_TEXT_BYTES)
    end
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
  note("limit_mail", has_bits(job.mail_type, LIMIT_MAILS, 3))
  note("unclear_ending", has_bits(job.bitflags, OWN_STEP_MANAGER, 1) or (job.std_in or "/dev/null") ~= "/dev/null")
  note("gres", gres)
  note("constrained", gres or is_set(job.features) or is_set(job.req_nodes) or is_set(job.exc_nodes))
  return table.concat(traits, " "), runs
end

-- The server's own list can be a minute old.
local function reservation_starts()
  local now, starts = os.time(), {}
  for _, reservation in pairs(slurm.reservations or {}) do
    local start = reservation.start_time or 0
    if start > now then
      starts[#starts + 1] = string.format("%.0f", start)
    end
  end
  table.sort(starts)
  return table.concat(starts, ",", 1, math.min(#starts, MOST_RESERVATIONS))
end

-- Numbers are floats under Lua 5.4, hence %.0f. -1 is unset.
local REQUEST = '{"protocol":%d,"id":"%s","user":"%s","account":"%s","default_account":"%s","partition":"%s",'
  .. '"qos":"%s","default_qos":"%s","name":"%s","comment":"%s","array":"%s","traits":"%s","nodes":%.0f,"cpus":%.0f,'
  .. '"tasks":%.0f,"mib_per_node":%.0f,"mib_per_cpu":%.0f,"minutes":%.0f,"min_minutes":%.0f,"requeue":%.0f,'
  .. '"wrap":"%s","script_path":"%s","script":%.0f,"reservations":[%s]}\n'

local function describe(job, id, traits, runs)
  local minutes = job.time_limit
  return REQUEST:format(
    PROTOCOL, id, text(job.user_name), text(job.account), text(job.default_account), text(job.partition),
    text(job.qos), text(job.default_qos), text(job.name), text(job.comment), text(job.array_inx), traits,
    count(job.min_nodes, NO_VAL), count(job.min_cpus, NO_VAL), count(job.num_tasks, NO_VAL),
    size(job.min_mem_per_node), size(job.min_mem_per_cpu),
    minutes == INFINITE and 0 or count(minutes, NO_VAL), count(job.time_min, NO_VAL), count(job.requeue, NO_VAL16),
    text(runs.wrap, MAX_COMMAND_BYTES), text(runs.path), runs.digest, reservation_starts()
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

local REPLY = "^(%S+) m(%d*)([nc]?) t(%d*)d?(%d*)(s?) ([%w:%-]*) ([ -~]*)\n$"

local function parse(reply, id, job)
  local reply_id, mib, form, minutes, default, soft, marker, notice = reply:match(REPLY)
  assert(reply_id == id, "the reply is not an answer to this request")
  local change = {
    mib = limit(mib), minutes = limit(minutes), default_minutes = limit(default), soft = soft ~= "",
    marker = marker, notice = notice,
  }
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
    .. (marker:match(":l%d+[nc]") or "") .. (marker:match(":lent") or "") .. "$"
  assert(marker:find(expected) or (marker == "" and mib .. minutes == ""), "the reply's marker does not match it")
  local has_time_min, asked = count(job.time_min, NO_VAL) > 0, tonumber(marker:match(":t(%d+)") or "")
  assert(not (planned and has_time_min), "the reply replaces the owner's --time-min")
  assert(not planned or job.time_limit < NO_VAL or change.default_minutes, "the reply plans a job with no limit")
  change.min_minutes = limit(planned or "")
  local asked_mib = tonumber(marker:match(":m(%d+)") or "")
  local may_lower = marker:find(":l%d") or asked_mib == 0 or asked_mib and asked_mib > change.mib
  change.may_cap_memory = may_lower and not marker:find(":lent")
  -- We cannot see a --deadline. Slurm judges one by time_min, and then gives as much of the limit as fits.
  if asked and asked > 0 and change.minutes > asked and not has_time_min then
    change.min_minutes = asked
  end
  return change
end

-- Some sites keep a JSON object or list in AdminComment, which must stay one.
local function with_word(comment, word)
  local opening, inside, closing = (comment or ""):match("^%s*([{%[])(.*)([}%]])%s*$")
  if not opening then
    return is_set(comment) and comment .. " " .. word or word
  end
  local entry = (opening == "{" and '"slurmfit":"' or '"') .. word .. '"'
  return opening .. inside .. (inside:find("%S") and "," or "") .. entry .. closing
end

local function apply(change, job)
  local comment, minutes, min_minutes = job.admin_comment, job.time_limit, job.time_min
  -- Memory goes last, because an unset memory request cannot be written back.
  local written, problem = pcall(function()
    job.admin_comment = with_word(comment, change.marker)
    if change.minutes then
      job.time_limit = change.minutes
    end
    if change.min_minutes then
      job.time_min = change.min_minutes
    end
    -- Not cpu_freq_max, which every step inherits and nobody can change. The task prolog can unset a variable.
    if change.khz then
      job.environment.SLURMFIT_CPU_FREQ = change.khz
      job.environment.SLURM_CPU_FREQ_REQ = change.khz
    end
    if change.may_cap_memory then
      job.std_in = INPUT_WITH_MEMORY_CAP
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

-- Under time_min_as_soft_limit, backfilling a job that has a time_min and no limit hangs slurmctld.
local function pair_time_min(job, default_minutes)
  local min_minutes = count(job.time_min, NO_VAL)
  if job.time_limit == NO_VAL and min_minutes > 0 and min_minutes <= (default_minutes or 0) then
    job.time_limit = default_minutes
  elseif time_min_is_soft and job.time_limit >= NO_VAL then
    -- A requeue unsets an unlimited limit. And Slurm sets an unset time_min itself if the job has a --deadline.
    job.time_min = 0
  end
end

-- Returns the time limit that Slurm would give the job, if it has none and the server knows.
local function ask_and_apply(job, traits, runs)
  if not gettime then
    load_transport()
  end
  local now = gettime()
  assert(now < rest_from or now >= rest_until, "the server was late, and is left alone for a while")
  calls = calls + 1
  local id = string.format("%.0f-%d", now * 1e6, calls % 1000)
  local change = parse(ask(describe(job, id, traits, runs)), id, job)
  time_min_is_soft = change.soft
  lends = lends or change.marker:find(":lent")
  -- A marker with no part after the family changes nothing. That job's decision is found by its owner and its time.
  if change.marker:find("^slurmfit:%x+:%x+:") then
    apply(change, job)
  end
  return change.default_minutes
end

local function adjust(job, site_traits)
  -- A site's hook may copy users' text into AdminComment. The guardian must never take that for a marker.
  local comment = job.admin_comment
  if comment and comment:find("slurmfit:", 1, true) then
    job.admin_comment = comment:gsub("slurmfit:", "slurmfit_")
  end
  local traits, runs = traits_of(job, site_traits)
  local answered, result = pcall(ask_and_apply, job, traits, runs)
  if answered then
    return result
  end
  -- One missed reply must not forfeit a whole array. The guardian can ask again, but cannot see what we do.
  if lends and is_set(job.array_inx) and not traits:find("opt_out", 1, true) then
    local may_spread = job.min_nodes == NO_VAL and count(job.num_tasks, NO_VAL) > 1
    local mib = job.min_mem_per_cpu or job.min_mem_per_node
    traits = traits .. (may_spread and " spans_nodes" or "") .. (mib == 0 and " whole_node_memory" or "")
    local note = ("slurmfit:unanswered:%.0f%s,%s"):format(
      size(mib or 0), job.min_mem_per_cpu and "c" or "n", (traits:gsub(" ", ","))
    )
    job.admin_comment = with_word(job.admin_comment, note)
  end
  error(result, 0)
end

local function limits_of(job)
  return job.min_mem_per_node or job.min_mem_per_cpu, job.time_limit
end

-- What the site's script has raised is a floor. What it has only filled in is a default, like those of a partition.
local function raised_by_site(job, asked_mib, asked_minutes)
  local traits, mib, minutes = {}, limits_of(job)
  if asked_mib and asked_mib > 0 and (mib or 0) > asked_mib then
    traits[1] = "site_memory"
  end
  if asked_minutes and minutes > asked_minutes then
    traits[#traits + 1] = "site_time"
  end
  return traits
end

local function fit(job_desc, asked_mib, asked_minutes)
  local done, result = pcall(function() return adjust(job_desc, raised_by_site(job_desc, asked_mib, asked_minutes)) end)
  if not done then
    pcall(complain, result)
  end
  pcall(pair_time_min, job_desc, done and result or nil)
  return slurm.SUCCESS
end

-- Fits one job's request. Never raises an error, and returns slurm.SUCCESS.
function M.adjust(job_desc)
  return fit(job_desc)
end

-- Following `scontrol update`. The server is not asked.

-- Slurm applies one update to each task in turn, and would refuse it for a running task once we have added memory.
local function all_tasks_wait(job)
  local array = job.array_job_id or 0
  for _, other in pairs(array > 0 and slurm.jobs or { job }) do
    if (other.array_job_id or 0) == array and other.job_state % 256 ~= 0 then
      return false
    end
  end
  return true
end

-- A cap stands on a rerun, so an owner who turns requeueing off gets the request back before the job can start.
local function give_back(update, job)
  local parts = (job.admin_comment or ""):match("slurmfit:%x+:%x+([%w:%-]*)")
  if not (parts and all_tasks_wait(job)) then
    return
  end
  local minutes, capped_minutes = parts:match(":t(%d+)%-(%d+)")
  if tonumber(capped_minutes or "") == job.time_limit and update.time_limit == NO_VAL then
    update.time_limit = math.max(job.time_limit, tonumber(minutes))
  end
  local mib, form, capped_mib = (parts:find(":lent") and "" or parts):match(":m(%d+)([nc])%-(%d+)")
  local field = form == "c" and "min_mem_per_cpu" or "min_mem_per_node"
  if mib and tonumber(capped_mib) == job[field] and not (update.min_mem_per_node or update.min_mem_per_cpu) then
    update[field] = mib == "0" and 0 or math.max(job[field], tonumber(mib))
  end
end

local function follow_update(update, job)
  if update.requeue == 0 or count(update.mail_type, NO_VAL16) > 0 and has_bits(update.mail_type, LIMIT_MAILS, 3) then
    give_back(update, job)
  end
  local minutes = update.time_limit == NO_VAL and job.time_limit or update.time_limit
  if time_min_is_soft and minutes >= NO_VAL and (count(update.time_min, NO_VAL) > 0 or job.time_min > 0) then
    update.time_min = 0
  end
end

-- Runs ours after the functions that are already defined, on the jobs and updates which those accept.
function M.attach()
  local site_submit, site_modify = slurm_job_submit, slurm_job_modify
  slurm_job_submit = function(job_desc, part_list, submit_uid)
    local result, asked_mib, asked_minutes = slurm.SUCCESS, limits_of(job_desc)
    if site_submit then
      result = site_submit(job_desc, part_list, submit_uid)
    end
    if result == slurm.SUCCESS or result == nil then
      fit(job_desc, asked_mib, asked_minutes)
    end
    return result
  end
  slurm_job_modify = site_modify and function(job_desc, job_rec, part_list, modify_uid)
    local result = site_modify(job_desc, job_rec, part_list, modify_uid)
    if result == slurm.SUCCESS or result == nil then
      pcall(follow_update, job_desc, job_rec)
    end
    return result
  end
end

return M
