/*
 * Holds this step's tasks while their job is at its grant, by freezing them.
 *
 * A lower memory limit cannot do that: at a limit, system calls fail or the kernel kills. It would also take away
 * the job's page cache. So a thread looks at what the job holds, more often the nearer that is to its grant.
 */
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

/* In a millisecond. This is about as fast as a core can clear huge pages. */
#define FASTEST_GROWTH_PER_CPU (8 * MIB)
/* The agent waits for longer than this before it hands on what it has taken from a grant. */
#define LONGEST_BETWEEN_LOOKS 250
#define BETWEEN_LOOKS_WHILE_HELD 20
/* And a millisecond more for each cgroup that has to be read. */
#define BETWEEN_REFRESHES 5
#define RSS_LIMIT_SET_WITHIN (10 * SECOND)

/* A task that fails as it starts never comes to the gate. */
#define TASKS_ARRIVE_WITHIN (5 * SECOND)

/* Shared with the tasks, which wait at it just before they run. A freeze any sooner can make Slurm's own code fail. */
static struct gate {
	atomic_int missing_tasks;
	atomic_bool is_open;
} *gate;
static uint64_t started_at;
static struct thread thread;
static struct job *job;
static const struct limits *_Atomic limits;
static uint64_t booked_rss, requested_rss, running_ms;
static bool frozen, throttled;
/* What the job held when it was frozen, or was last seen to grow though frozen, and when that was. */
static uint64_t grown_to, grown_at;

static void set_frozen(bool value)
{
	if (cgroups.v1 ? write_text(cgroups.freezer, "freezer.state", value ? "FROZEN" : "THAWED")
		       : write_number(cgroups.freezer, "cgroup.freeze", value))
		frozen = value;
}

static bool is_frozen(void)
{
	return read_number(cgroups.freezer, cgroups.v1 ? "freezer.self_freezing" : "cgroup.freeze", "\n");
}

static void hold(void)
{
	bool has_grown = !frozen || job->held > grown_to + MIB;

	if (!frozen) {
		set_frozen(true);
	} else if (!is_frozen()) {
		/* Slurm thaws a job to signal it, and on v1 a frozen task cannot die. So it runs until it grows. */
		release_brake(limits->soft);
		if (has_grown)
			set_frozen(true);
	} else if (has_grown) {
		apply_brake();
	}
	if (has_grown) {
		grown_to = job->held;
		grown_at = now_ms();
	}
	if (!job->waiting_since)
		job->waiting_since = now_ms();
}

/* On v2 the kernel itself slows a step that outruns the next look. Page cache is not held to the grant by this. */
static void throttle_beyond(uint64_t headroom)
{
	bool needed = grant_of(job)->granted < job->request;

	if (!cgroups.v1 && (needed || throttled)) {
		uint64_t charged = read_number(cgroups.step, "memory.current", "\n");

		write_number(cgroups.step, "memory.high", needed ? LEAST(charged + headroom, limits->soft) : limits->soft);
	}
	throttled = needed;
}

/* Slurm sets this limit after the last hook. Linux ignores it, but programs such as Dask size themselves by it. */
static void unlimit_rss(pid_t process)
{
	struct rlimit limit;

	if (!prlimit(process, RLIMIT_RSS, NULL, &limit) && limit.rlim_max == booked_rss)
		prlimit(process, RLIMIT_RSS, &(struct rlimit){requested_rss, requested_rss}, NULL);
}

/* The job's own threads must not keep this one waiting. Where real time is refused, the highest priority must do. */
static void take_priority(void)
{
	static bool taken;

	if (!taken && pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){.sched_priority = 1}))
		setpriority(PRIO_PROCESS, (id_t)syscall(SYS_gettid), -20);
	taken = true;
}

static void measure(void)
{
	static uint64_t refresh_at;
	uint64_t granted = grant_of(job)->granted;
	struct use use = use_of(cgroups.job);

	/* Memory that takes the place of page cache leaves the charge as it was, so only memory.stat can show it. */
	if (granted < job->request && use.charged + job->margin > granted && now_ms() >= refresh_at) {
		refresh_at = now_ms() + BETWEEN_REFRESHES + refresh_statistics();
		use = use_of(cgroups.job);
	}
	job->held = use.held;
	job->shared = use.shared;
}

static uint64_t look(void)
{
	uint64_t granted, wait;

	if (!limits || (gate->is_open && !job->booking && !booked_rss))
		return MINUTE;
	if (gate->missing_tasks > 0 && !gate->is_open && since(started_at) < TASKS_ARRIVE_WITHIN)
		return 1;
	take_priority();
	measure();
	{static uint64_t last,top; if (job->booking && job->held > grant_of(job)->counted + 2*MIB && job->held>top+4*MIB) {top=job->held; slurm_info("DBG held %d granted %d counted %d frozen %d gap %d", (int)(job->held>>20),(int)(grant_of(job)->granted>>20),(int)(grant_of(job)->counted>>20),frozen,(int)since(last));} last=now_ms();} //DBG
	/* This never waits for the lock, since the job is growing meanwhile. */
	if (!may_run(job) && lock_ledger(false)) {
		take_request(job);
		end_standstill(job);
		unlock_ledger();
	}
	if (!may_run(job)) {
		hold();
		/* The first looks show whether the freezer was enough. */
		return 1 + LEAST(since(grown_at) / 2, BETWEEN_LOOKS_WHILE_HELD);
	}
	/* In this order, and the other way round in pause.c, so that a job that is being suspended stays frozen. */
	job->waiting_since = 0;
	if ((frozen || !gate->is_open) && job->pause)
		return BETWEEN_LOOKS_WHILE_HELD;
	granted = grant_of(job)->granted;
	release_brake(limits->soft);
	throttle_beyond(granted - LEAST(job->held, granted));
	if (frozen)
		set_frozen(false);
	gate->is_open = true;
	wait = granted >= job->request ? LONGEST_BETWEEN_LOOKS
				       : (granted - LEAST(job->held + job->margin, granted)) / job->cpus / FASTEST_GROWTH_PER_CPU;
	if (booked_rss && running_ms < RSS_LIMIT_SET_WITHIN) {
		for_each_process(unlimit_rss);
		wait = LEAST(wait, running_ms / 2);
		running_ms += MOST(1, LEAST(wait, LONGEST_BETWEEN_LOOKS));
	}
	return MOST(1, LEAST(wait, LONGEST_BETWEEN_LOOKS));
}

/* Under contain_spank the later hooks run in clones, whose threads would be lost. */
bool prepare_hold(struct job *own, uint32_t tasks, uint64_t booked_step_mib, uint64_t requested_step_mib)
{
	void *shared = mmap(NULL, sizeof(*gate), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (shared == MAP_FAILED)
		return false;
	job = own;
	gate = shared;
	gate->missing_tasks = (int)tasks;
	gate->is_open = !job->booking && may_run(job);
	booked_rss = booked_step_mib < requested_step_mib ? booked_step_mib * MIB : 0;
	requested_rss = requested_step_mib * MIB;
	start_thread(&thread, look);
	return thread.owner;
}

void start_hold(const struct limits *step_limits)
{
	started_at = now_ms();
	limits = step_limits;
	sem_post(&thread.wake);
}

/* In the task. Slurm takes it for started, so none of Slurm's time-outs ends a job that waits here. */
void wait_at_gate(void)
{
	if (!gate)
		return;
	gate->missing_tasks--;
	while (!gate->is_open)
		usleep(1000);
}

void stop_hold(void)
{
	stop_thread(&thread);
	if (limits)
		release_brake(limits->soft);
}
