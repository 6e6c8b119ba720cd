/*
 * Holds this step's tasks while their job is at its grant, by freezing them.
 *
 * A lower memory limit cannot do that: at a limit, system calls fail or the kernel kills. It would also take away
 * the job's page cache. So a thread looks at what the job holds, more often the nearer that is to its grant.
 */
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

/* In a millisecond. This is about as fast as a core can clear huge pages. */
#define FASTEST_GROWTH_PER_CPU (8 * MIB)
/* The agent waits for longer than this before it hands on what it has taken from a grant. */
#define LONGEST_BETWEEN_LOOKS 250
#define BETWEEN_LOOKS_WHILE_HELD 50
/* And a millisecond more for each cgroup that has to be read. */
#define BETWEEN_REFRESHES 5
/* On a slow machine, where memory grows slowly too, looking takes no more than this share of a CPU. */
#define LOOKING_SHARE 25
/* Into a hold. Most are over before the first, and srun's messages time out after MessageTimeout. */
#define LAUNCHERS_RUN_FROM SECOND
#define LAUNCHERS_RUN_UNTIL ((uint64_t)(MOST(slurm_conf.msg_timeout, 10) - 1) * SECOND)
#define LAUNCH_TAKES (32 * MIB)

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
static bool frozen, throttled, launchers_run;
static uint64_t frozen_at, launchers_stop_at, usual_look_us;
/* What the job held when it was frozen, or was last seen to grow though frozen, and when that was. */
static uint64_t grown_to, grown_at;

static void set_frozen(bool value)
{
	if (cgroups.v1 ? write_text(cgroups.freezer, "freezer.state", value ? "FROZEN" : "THAWED")
		       : write_number(cgroups.freezer, "cgroup.freeze", value))
		frozen = value;
	frozen_at = now_ms();
}

bool is_frozen(void)
{
	return read_number(cgroups.freezer, cgroups.v1 ? "freezer.self_freezing" : "cgroup.freeze", "\n");
}

static void let_launchers_run(bool value)
{
	if (value && !launchers_run) {
		launchers_stop_at = job->held + MOST(job->margin, LAUNCH_TAKES);
		thaw_launchers();
	} else if (!value) {
		return_launchers();
	}
	launchers_run = value;
}

/* Undoes all but the freezing itself. */
static void ease_hold(void)
{
	release_brake(limits->soft);
	let_launchers_run(false);
}

static void hold(void)
{
	bool has_grown = !frozen || job->held > grown_to + MIB;

	if (!frozen) {
		set_frozen(true);
	} else if (!is_frozen()) {
		/* Slurm thaws a job to signal it, and on v1 a frozen task cannot die. So it runs until it grows. */
		ease_hold();
		if (has_grown)
			set_frozen(true);
	} else if (has_grown) {
		apply_brake();
	} else {
		let_launchers_run(since(frozen_at) > LAUNCHERS_RUN_FROM && since(frozen_at) < LAUNCHERS_RUN_UNTIL);
	}
	/* It may be something that only passes for srun. */
	if (launchers_run && job->held > launchers_stop_at) {
		let_launchers_run(false);
		frozen_at -= LEAST(frozen_at - 1, LAUNCHERS_RUN_UNTIL);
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

/* The job's own threads must not keep this one waiting. Where real time is refused, the highest priority must do. */
static void take_priority(void)
{
	static bool taken;

	if (!taken && pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){.sched_priority = 1}))
		setpriority(PRIO_PROCESS, (id_t)syscall(SYS_gettid), -20);
	taken = true;
}

static uint64_t cpu_time_us(void)
{
	struct timespec used;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
	return (uint64_t)used.tv_sec * 1000000 + (uint64_t)used.tv_nsec / 1000;
}

static void measure(void)
{
	static uint64_t refresh_at;
	uint64_t granted = grant_of(job)->granted, before_us = cpu_time_us();
	struct use use = use_of(cgroups.job);
	uint64_t cost_us = cpu_time_us() - before_us;

	/* Some kernels count CPU time only in ticks. */
	usual_look_us = (15 * usual_look_us + cost_us) / 16;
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

	if (!limits || (gate->is_open && !job->booking))
		return MINUTE;
	if (gate->missing_tasks > 0 && !gate->is_open && since(started_at) < TASKS_ARRIVE_WITHIN)
		return 1 + since(started_at) / 4;
	take_priority();
	measure();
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
	ease_hold();
	throttle_beyond(granted - LEAST(job->held, granted));
	if (frozen)
		set_frozen(false);
	gate->is_open = true;
	wait = granted >= job->request ? LONGEST_BETWEEN_LOOKS
				       : (granted - LEAST(job->held + job->margin, granted)) / job->cpus / FASTEST_GROWTH_PER_CPU;
	return MOST(1, LEAST(wait, LONGEST_BETWEEN_LOOKS));
}

static uint64_t look_sparingly(void)
{
	uint64_t wait = look();

	return MOST(wait, LEAST(usual_look_us * LOOKING_SHARE / 1000, LONGEST_BETWEEN_LOOKS));
}

/* Under contain_spank the later hooks run in clones, whose threads would be lost. */
bool prepare_hold(struct job *own, uint32_t tasks)
{
	void *shared = mmap(NULL, sizeof(*gate), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (shared == MAP_FAILED)
		return false;
	job = own;
	gate = shared;
	gate->missing_tasks = (int)tasks;
	gate->is_open = !job->booking && may_run(job);
	start_thread(&thread, look_sparingly);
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
	for (useconds_t wait_us = 200; !gate->is_open; wait_us = LEAST(2 * wait_us, 100000))
		usleep(wait_us);
}

void stop_hold(void)
{
	stop_thread(&thread);
	if (limits)
		ease_hold();
}
