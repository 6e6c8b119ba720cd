/*
 * Slows a task that goes on growing after it was frozen.
 *
 * The freezer takes hold only as a system call returns, and one call can take any amount of memory: mmap with
 * MAP_POPULATE, mlock, or fallocate or a large write in /dev/shm.
 *
 * On v2, Linux throttles such a call at memory.high from 5.18, and at cpu.max until 6.18. v1 has no memory.high, so
 * there the task is put on one CPU at the lowest priority, beside a thread that spins at the highest. The weights
 * are 3 and 88761, which leaves a task that grew by 2 GB a second about 70 kB.
 */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

struct slowed {
	struct slowed *next;
	pid_t id;
	int policy;
	struct sched_param priority;
	cpu_set_t cpus;
	char cgroup[PATH_MAX];
};

static bool applied;
static struct slowed *slowed;
static pthread_t spinner;
static atomic_bool spins;
static _Atomic pid_t spinner_id;
static cpu_set_t one_cpu;
/* Priorities count only within one cpu cgroup. This one's own weight is the lowest, so it delays nobody else. */
static char shared_cgroup[PATH_MAX + 32];

static void *spin(void *unused)
{
	spinner_id = (pid_t)syscall(SYS_gettid);
	setpriority(PRIO_PROCESS, (id_t)spinner_id, -20);
	while (spins)
		;
	return unused;
}

static void start_spinner(void)
{
	pthread_attr_t attributes;

	CPU_ZERO(&one_cpu);
	CPU_SET((size_t)sched_getcpu(), &one_cpu);
	pthread_attr_init(&attributes);
	/* Or it would spin in real time, like its parent. */
	pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
	pthread_attr_setschedpolicy(&attributes, SCHED_OTHER);
	pthread_attr_setschedparam(&attributes, &(struct sched_param){0});
	pthread_attr_setaffinity_np(&attributes, sizeof(one_cpu), &one_cpu);
	spinner_id = 0;
	spins = true;
	if (pthread_create(&spinner, &attributes, spin, NULL))
		spins = false;
	pthread_attr_destroy(&attributes);
}

static bool is_running(pid_t id)
{
	char directory[32], text[1024], *name_end;

	snprintf(directory, sizeof(directory), "/proc/%d", id);
	read_text(directory, "stat", text, sizeof(text));
	return (name_end = strrchr(text, ')')) && !strncmp(name_end, ") R", 3);
}

static void slow_thread(pid_t id)
{
	struct slowed *thread;

	for (thread = slowed; thread; thread = thread->next)
		if (thread->id == id)
			return;
	if (!is_running(id) || !(thread = calloc(1, sizeof(*thread))))
		return;
	*thread = (struct slowed){.next = slowed, .id = id, .policy = sched_getscheduler(id)};
	slowed = thread;
	sched_getparam(id, &thread->priority);
	sched_getaffinity(id, sizeof(thread->cpus), &thread->cpus);
	if (!spins)
		start_spinner();
	sched_setscheduler(id, SCHED_IDLE, &(struct sched_param){0});
	sched_setaffinity(id, sizeof(one_cpu), &one_cpu);
}

/* Last, since moving a thread takes the kernel many milliseconds. */
static void share_cgroup(void)
{
	char mount[PATH_MAX];

	while (spins && !spinner_id)
		usleep(100);
	for (struct slowed *thread = slowed; spins && thread; thread = thread->next) {
		if (*thread->cgroup || !find_cgroup(thread->id, "cpu", thread->cgroup, mount))
			continue;
		snprintf(shared_cgroup, sizeof(shared_cgroup), "%s/slurmfit_%d", mount, getpid());
		mkdir(shared_cgroup, 0755);
		write_number(shared_cgroup, "cpu.shares", 2);
		write_number(shared_cgroup, "tasks", (uint64_t)spinner_id);
		write_number(shared_cgroup, "tasks", (uint64_t)thread->id);
	}
}

void apply_brake(void)
{
	if (cgroups.v1) {
		for_each_id(cgroups.freezer, "tasks", slow_thread);
		share_cgroup();
	} else if (!applied) {
		write_text(cgroups.step, "cpu.max", "1000 1000000");
		/* The throttle is at its hardest from a fifth above the figure. */
		write_number(cgroups.step, "memory.high", use_of(cgroups.step).held / 4 * 3);
	}
	applied = true;
}

static void restore_threads(void)
{
	if (atomic_exchange(&spins, false)) {
		/* In the shared cgroup of a busy CPU, it could take seconds to get to its end. */
		if (*shared_cgroup)
			write_number(shared_cgroup, "../tasks", (uint64_t)spinner_id);
		pthread_join(spinner, NULL);
	}
	for (struct slowed *thread; (thread = slowed); free(thread)) {
		slowed = thread->next;
		if (*thread->cgroup)
			write_number(thread->cgroup, "tasks", (uint64_t)thread->id);
		sched_setscheduler(thread->id, thread->policy, &thread->priority);
		sched_setaffinity(thread->id, sizeof(thread->cpus), &thread->cpus);
	}
	rmdir(shared_cgroup);
	*shared_cgroup = '\0';
}

/* On v2, memory.high goes back to `high`. */
void release_brake(uint64_t high)
{
	if (applied && cgroups.v1) {
		restore_threads();
	} else if (applied) {
		write_text(cgroups.step, "cpu.max", "max 100000");
		write_number(cgroups.step, "memory.high", high);
	}
	applied = false;
}
