std = "min"
max_line_length = 120
globals = { "slurm_job_submit" }
read_globals = { "slurm" }
files["tests"] = { globals = { "slurm" } }
