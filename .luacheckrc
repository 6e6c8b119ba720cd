std = "min"
max_line_length = 120
globals = { "slurm_job_submit", "slurm_job_modify" }
read_globals = { "slurm" }
files["tests"] = { globals = { "slurm" } }
