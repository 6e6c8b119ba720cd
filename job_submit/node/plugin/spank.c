/*
 * Lends memory: Slurm books slurmfit's figure, and the node lets the job use what its owner asked for.
 *
 * As each step of a job with a loan starts, this plugin lifts Slurm's own limits (lift.c) and sets those of the
 * owner's request. See docs/nodes.md.
 *
 *   in slurmstepd   enters the job in the node's ledger (ledger.c), holds it at its grant (grants.c, hold.c,
 *                   brake.c, launchers.c) and stops its clock meanwhile (pause.c)
 *   in slurmd       says that the node lends (announce.c), and closes it while a job waits (closing.c)
 *   in srun         fits a step's memory into the booking (steps.c)
 *
 * plugstack.conf:  optional DIR/slurmfit_lend.so [min_ram_space=MIB]
 */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plugin.h"

SPANK_PLUGIN(slurmfit_lend, 1)

#define SLURM_MIN_RAM_MIB 30
#define SECONDS_PAST_LIMIT 5
/* The nodes of a large job ask about it over this many milliseconds for each of them. */
#define SPREAD_PER_NODE 2
#define LONGEST_SPREAD (2 * SECOND)

/* `lifted` says that Slurm's limits hold nobody, so that this step's are ours to set. */
static bool active, lifted, unwatched;
static atomic_bool launched;
static struct thread ticker;
/* `job` is the job's place in the ledger, or else `unlisted`. */
static struct job unlisted, *job = &unlisted;
static struct settings settings;
static uint64_t job_mib, step_mib;
static struct limits job_limits, step_limits;
static pid_t first_task;
static uint32_t step_id;

static void set_limits_from(uint64_t new_job_mib, uint64_t new_step_mib)
{
	job_limits = limits_for(new_job_mib, settings);
	step_limits = limits_for(step_mib = new_step_mib, settings);
}

/*
 * A job whose memory was lowered as it ran has that figure as its request, and no loan.
 *
 * --mem-update lowers only a borrower's booking. Slurm takes that figure from the booking and from the use at one
 * moment, which a pause may have kept low, so it can be less than the job would have had without the loan.
 */
static void shrink_to(uint64_t mib)
{
	if (job == &unlisted || !lock_ledger(true))
		return;
	if (job->least_booked_mib && mib >= job->least_booked_mib) {
		job->requested_mib = as_requested(job, job->job_mib);
		job->booked_mib = mib;
		job->per_cpu = false;
	} else {
		job->booked_mib = 0;
		job->request = LEAST(job->request, mib * MIB);
	}
	job->job_mib = mib;
	job->booking = LEAST(job->booking, mib * MIB);
	ledger->changes++;
	unlock_ledger();
}

#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
/* No hook tells of a shrink, and a handle lasts only as long as its hook. */
static struct handle handle;

static void follow_shrink(void)
{
	uint64_t mib = 0;

	if (spank_get_item((spank_t)&handle, S_JOB_ALLOC_MEM, &mib) || !mib || mib == job_mib)
		return;
	shrink_to(job_mib = mib);
	mib = as_requested(job, mib);
	set_limits_from(mib, step_mib ? LEAST(step_mib, mib) : mib);
	if (lifted)
		limit_step(step_limits);
}
#endif

static void report_kills(void)
{
	if (launched && job->marked_lent && !job->marked_over && count_kills()) {
		mark_over(job);
		job->marked_over = true;
	}
}

static uint64_t each_second(void)
{
	static int refusals;

	if (!launched)
		return SECOND;
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	follow_shrink();
#endif
	/* A step that fails or hangs as it starts has had Slurm raise the job's limit, and never reaches our hook. */
	refusals = lifted && job_limit_is_above(job_limits) && !limit_job(job_limits) && errno == EBUSY ? refusals + 1 : 0;
	/* v2 kills a job that has grown past its limit meanwhile. v1 only refuses the limit. */
	if (refusals == SECONDS_PAST_LIMIT && first_task > 0) {
		slurm_error("slurmfit: job %s holds more than its memory limit, so this step is killed", job->name);
		kill(first_task, SIGKILL);
	}
	report_kills();
	if (job == &unlisted)
		return SECOND;
	if (!job->session && step_id != SLURM_EXTERN_CONT && first_task > 0)
		job->session = (uint64_t)MOST(getsid(first_task), 0);
	/* slurmd does this while it lives. */
	if (job->waiting_since && since(ledger->slurmd_at) > 2 * SECOND)
		update_ledger();
	if (take_charge_of(job))
		keep_clock(job);
	return SECOND;
}

/* Only a job's first step on the node asks the controller. */
static void find_job(spank_t spank)
{
	uint32_t job_id = 0, user_id = 0, nodes = 1;
	struct job *place;

	spank_get_item(spank, S_JOB_ID, &job_id);
	spank_get_item(spank, S_JOB_UID, &user_id);
	spank_get_item(spank, S_JOB_NNODES, &nodes);
	unlisted = (struct job){.job_id = job_id, .user_id = user_id, .job_mib = job_mib};
	if (!open_ledger())
		return;
	if (!(place = join_ledger(&unlisted))) {
		/* A batch step counts no nodes. */
		usleep((useconds_t)(1000 * random_below(LEAST((MOST(nodes, 1) - 1) * SPREAD_PER_NODE, LONGEST_SPREAD))));
		read_job(&unlisted, settings);
		if (!can_lend(settings) || !(place = join_ledger(&unlisted)))
			return;
	}
	job = place;
	if (step_id == SLURM_BATCH_SCRIPT || step_id == SLURM_EXTERN_CONT)
		job->ends_with_steps = true;
	if (job_mib && job_mib < job->job_mib)
		shrink_to(job_mib);
}

int slurm_spank_init(spank_t spank, int count, char **arguments)
{
	unsigned long long min_ram_mib = SLURM_MIN_RAM_MIB;
	uint64_t booked_step_mib = 0;
	uint32_t tasks = 0;

	if (spank_context() == S_CTX_SLURMD)
		start_announcing();
	if (spank_context() != S_CTX_REMOTE)
		return ESPANK_SUCCESS;
	for (int index = 0; index < count; index++)
		sscanf(arguments[index], "min_ram_space=%llu", &min_ram_mib);
	settings = read_settings();
	if (!settings.constrains_ram)
		return ESPANK_SUCCESS;

#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	handle = *(struct handle *)spank;
#endif
	spank_get_item(spank, S_JOB_ALLOC_MEM, &job_mib);
	spank_get_item(spank, S_STEP_ALLOC_MEM, &booked_step_mib);
	spank_get_item(spank, S_JOB_STEPID, &step_id);
	find_job(spank);
	if ((lifted = has_no_limits(settings)))
		settings.min_ram_mib = min_ram_mib;
	/* Also once a shrink has ended the loan, since the job's steps share a cgroup. */
	if (job->requested_mib)
		lifted |= lift_slurms_limits();
	if (!(active = lifted || job != &unlisted))
		return ESPANK_SUCCESS;
	set_limits_from(as_requested(job, job_mib), requested_for_step(spank, job, booked_step_mib));
	if (step_id != SLURM_EXTERN_CONT)
		spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	if ((unwatched = job != &unlisted && !prepare_hold(job, tasks))) {
		slurm_error("slurmfit: cannot watch the memory of job %s: %m", job->name);
		return ESPANK_ERROR;
	}
	start_thread(&ticker, each_second);
	return ESPANK_SUCCESS;
}

int slurm_spank_init_post_opt(spank_t spank, int count, char **arguments)
{
	if (spank_context() == S_CTX_LOCAL)
		scale_srun_request();
	return ESPANK_SUCCESS;
}

int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	if (job != &unlisted)
		job = memcpy(&unlisted, job, sizeof(*job));
	close_ledger();
	return ESPANK_SUCCESS;
}

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	if (active)
		show_request(spank, job, step_mib);
	wait_at_gate();
	return ESPANK_SUCCESS;
}

/* Slurm ignores an error from an optional plugin, and the task would run with no limit. */
static int refuse_task(void)
{
	if (first_task > 0)
		kill(first_task, SIGKILL);
	return ESPANK_ERROR;
}

/* After Slurm has written its limits, and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int count, char **arguments)
{
	struct stat cgroup;

	if (!active || launched)
		return ESPANK_SUCCESS;
	spank_get_item(spank, S_TASK_PID, &first_task);
	if (unwatched)
		return refuse_task();
	if (!find_cgroups() || stat(cgroups.job, &cgroup)) {
		slurm_error("slurmfit: cannot find the cgroups of job %s: %m", job->name);
		return refuse_task();
	}
	/* First, since a job that has a limit of its own and is not in the ledger is taken to be older than the plugin. */
	job->cgroup_inode = cgroup.st_ino;
	if (lifted && (!limit_step(step_limits) || (!limit_job(job_limits) && errno != EBUSY))) {
		slurm_error("slurmfit: cannot set the memory limits of job %s: %m", job->name);
		return refuse_task();
	}
	if (job != &unlisted)
		start_hold(&step_limits);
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
	stop_thread(&ticker);
	if (job != &unlisted) {
		stop_hold();
		leave_ledger(job);
	}
	return ESPANK_SUCCESS;
}

int slurm_spank_slurmd_exit(spank_t spank, int count, char **arguments)
{
	stop_announcing();
	return ESPANK_SUCCESS;
}
