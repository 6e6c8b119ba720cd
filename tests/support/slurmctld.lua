-- What slurmctld gives a hook. Returns a function that submits a job and prints what became of it.
local said

slurm = {
  SUCCESS = 0,
  ERROR = 1,
  log_user = function(...) said.notice = string.format(...) end,
  log_info = function(...) if said then said.log = string.format(...) end end,
}

return function(fields)
  said = {}
  local job = setmetatable({}, {
    __index = fields,
    __newindex = function(_, key, value)
      assert(value ~= nil and key ~= "pn_min_memory" and key ~= fields.unwritable, "cannot write " .. key)
      fields[key] = value
    end,
  })
  said.result = slurm_job_submit(job, {}, 1000)
  for _, key in ipairs({ "min_mem_per_node", "min_mem_per_cpu", "time_limit", "admin_comment" }) do
    said[key] = fields[key]
  end
  said.cpu_freq = (fields.environment or {}).SLURM_CPU_FREQ_REQ
  said.time_min = fields.time_min < 4294967294 and fields.time_min or nil
  for key, value in pairs(said) do
    io.write(key, "=", type(value) == "number" and string.format("%.0f", value) or value, "\31")
  end
  io.write("\30")
end
