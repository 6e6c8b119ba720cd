/*
 * Lends memory: Slurm books slurmfit's figure, and the node lets the job use what its owner asked for.
 *
 * The site raises MinRAMSpace to the node's size, so Slurm's own limits hold nobody. This plugin then sets each
 * job's true limits as its steps start. See docs/lending.md.
 *
 * plugstack.conf:  required DIR/slurmfit_lend.so [min_ram_space=MIB]
 */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>

#include "plugin.h"

SPANK_PLUGIN(slurmfit_lend, 1)

#define SLURM_MIN_RAM_MIB 30
#define SECONDS_PAST_LIMIT 5
#define HIGHEST_SCORE 1000

static bool active, lent;
static atomic_bool launched;
static struct loan loan;
static struct limits job_limits, step_limits;
static uint64_t all_jobs_bytes, oom_score_adj;
static pid_t first_task;

/* A step that names no memory has the job's figure for each node or CPU. Any other figure is its owner's own. */
static uint64_t as_requested(uint64_t mib)
{
	return lent && mib % loan.booked_mib == 0 ? mib / loan.booked_mib * loan.requested_mib : mib;
}

/*
 * The kernel kills the process with the highest  use + oom_score_adj / 1000 x node.  This makes that
 * node + use - booking  for a process with a loan, so one that is above its job's booking comes first.
 * An unchanged job scores its use, which is at most  node - booking,  since both were booked on the node.
 */
static uint64_t score_for(uint64_t booked_mib, uint64_t node_mib)
{
	return booked_mib < node_mib ? HIGHEST_SCORE - HIGHEST_SCORE * booked_mib / node_mib : 1;
}

/* The kernel sees only processes, and a job may be above its booking though each of them is small. */
static void rescore(void)
{
	static bool was_above;
	bool above = job_use() > loan.job_mib * MIB;

	if (above || was_above)
		score_processes(above ? HIGHEST_SCORE : oom_score_adj);
	was_above = above;
}

static void report_kills(void)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static enum verdict { NO_KILL, AT_OWN_LIMIT, EVICTED } reported;
	struct kills kills;
	enum verdict verdict;

	if (!launched || !loan.marked_lent)
		return;
	pthread_mutex_lock(&mutex);
	kills = count_kills();
	verdict = !kills.all ? NO_KILL : kills.all <= kills.at_own_limit ? AT_OWN_LIMIT : EVICTED;
	if (verdict > reported) {
		report_kill(loan, verdict == AT_OWN_LIMIT);
		reported = verdict;
	}
	pthread_mutex_unlock(&mutex);
}

static void each_second(void)
{
	static int refusals;

	if (!launched)
		return;
	/* A step that fails or hangs as it starts has had Slurm raise the job's limit, and never reaches our hook. */
	refusals = job_limit_is_above(job_limits) && !limit_job(job_limits) && errno == EBUSY ? refusals + 1 : 0;
	/* v2 kills a job that has grown past its limit meanwhile. v1 only refuses the limit. */
	if (refusals == SECONDS_PAST_LIMIT && first_task > 0) {
		slurm_error("slurmfit: job %u holds more than its memory limit, so this step is killed", loan.job_id);
		kill(first_task, SIGKILL);
	}
	if (lent)
		rescore();
	report_kills();
}

int slurm_spank_init(spank_t spank, int count, char **arguments)
{
	unsigned long long min_ram_mib = SLURM_MIN_RAM_MIB;
	uint64_t step_mib = 0, node_mib;
	struct settings settings;
	struct node node;

	if (spank_context() == S_CTX_SLURMD)
		start_announcing();
	if (spank_context() != S_CTX_REMOTE)
		return ESPANK_SUCCESS;
	for (int index = 0; index < count; index++)
		sscanf(arguments[index], "min_ram_space=%llu", &min_ram_mib);
	settings = read_settings();
	if (!(active = settings.constrains_ram && settings.min_ram_mib > min_ram_mib))
		return ESPANK_SUCCESS;

	spank_get_item(spank, S_JOB_ID, &loan.job_id);
	spank_get_item(spank, S_JOB_UID, &loan.user_id);
	spank_get_item(spank, S_JOB_ALLOC_MEM, &loan.job_mib);
	spank_get_item(spank, S_STEP_ALLOC_MEM, &step_mib);
	node = read_node();
	find_loan(&loan, can_lend(settings, node));
	if ((lent = loan.booked_mib)) {
		node_mib = node.real_mib - node.reserved_mib;
		all_jobs_bytes = (uint64_t)((double)node_mib * MIB * (settings.allowed_ram > 1 ? settings.allowed_ram : 1));
		oom_score_adj = score_for(loan.job_mib, node_mib);
	}
	settings.min_ram_mib = min_ram_mib;
	job_limits = limits_for(as_requested(loan.job_mib), settings, node);
	step_limits = limits_for(as_requested(step_mib), settings, node);
	prepare_cgroups();
	start_ticker(each_second);
	return ESPANK_SUCCESS;
}

/* In the task, after Slurm has reset the score. Once root has set it, the user cannot lower it. */
int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	if (lent && !write_number("/proc/self", "oom_score_adj", oom_score_adj)) {
		slurm_error("slurmfit: cannot set oom_score_adj: %m");
		return ESPANK_ERROR;
	}
	return ESPANK_SUCCESS;
}

/* After Slurm has written its limits, and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int count, char **arguments)
{
	if (!active || launched)
		return ESPANK_SUCCESS;
	if (!find_cgroups() || !limit_step(step_limits) || (!limit_job(job_limits) && errno != EBUSY)) {
		slurm_error("slurmfit: cannot set the memory limits of job %u: %m", loan.job_id);
		return ESPANK_ERROR;
	}
	if (lent && !limit_all_jobs(all_jobs_bytes))
		slurm_info("slurmfit: cannot limit the node's jobs to its RealMemory: %m");
	spank_get_item(spank, S_TASK_PID, &first_task);
	launched = true;
	return ESPANK_SUCCESS;
}

/* Before the task's end is sent to srun or to the controller. */
int slurm_spank_task_exit(spank_t spank, int count, char **arguments)
{
	pid_t task;

	if (active && !spank_get_item(spank, S_TASK_PID, &task) && task == first_task)
		first_task = 0;
	report_kills();
	return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int count, char **arguments)
{
	stop_ticker();
	return ESPANK_SUCCESS;
}

int slurm_spank_slurmd_exit(spank_t spank, int count, char **arguments)
{
	stop_ticker();
	return ESPANK_SUCCESS;
}
