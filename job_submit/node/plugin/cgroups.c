/*
 * The memory cgroups of this step, of its job, and of all jobs.
 *
 *   v1:  ALL_JOBS/uid_N/JOB/step_N/task_N      v2:  ALL_JOBS/JOB/step_N/user/task_N
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "plugin.h"

static bool v1;
static char step[PATH_MAX], job[PATH_MAX];
/* On v1, these count the times that a cgroup, or one above it, ran out of memory. */
static int step_events = -1, user_events = -1;
static int64_t own_limit_events;

static int open_in(const char *directory, const char *name, int flags)
{
	char path[2 * PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", directory, name);
	return open(path, flags | O_CLOEXEC);
}

static bool write_text(const char *directory, const char *name, const char *text)
{
	int file = open_in(directory, name, O_WRONLY);
	bool written = file >= 0 && write(file, text, strlen(text)) >= 0;
	int cause = errno;

	if (file >= 0)
		close(file);
	errno = cause;
	return written;
}

bool write_number(const char *directory, const char *name, uint64_t value)
{
	char text[32];

	snprintf(text, sizeof(text), "%" PRIu64, value);
	return write_text(directory, name, text);
}

/* The number after `key` in a file, or 0. A key starts with a newline, which also matches the file's start. */
static uint64_t read_number(const char *directory, const char *name, const char *key)
{
	char text[4096] = "\n", *found;
	int file = open_in(directory, name, O_RDONLY);

	if (file < 0)
		return 0;
	found = read(file, text + 1, sizeof(text) - 2) > 0 ? strstr(text, key) : NULL;
	close(file);
	return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

/* Where this process is in the hierarchy that has the memory controller, as a path in the file system. */
static bool find_own_cgroup(char *path)
{
	char line[2 * PATH_MAX], own[PATH_MAX] = "", root[PATH_MAX], mount[PATH_MAX], names[256], type[32], *rest;
	FILE *file;

	if (!(file = fopen("/proc/self/cgroup", "re")))
		return false;
	while (!v1 && fgets(line, sizeof(line), file))
		if (sscanf(line, "0::%4095[^\n]", own) != 1 && sscanf(line, "%*d:%255[^:]", names) == 1 && strstr(names, "memory"))
			v1 = sscanf(line, "%*d:%*[^:]:%4095[^\n]", own) == 1;
	fclose(file);
	if (!(file = fopen("/proc/self/mountinfo", "re")))
		return false;
	while (!*path && fgets(line, sizeof(line), file)) {
		if (sscanf(line, "%*s %*s %*s %4095s %4095s", root, mount) != 2 || !(rest = strstr(line, " - ")) ||
		    sscanf(rest, " - %31s %*s %255s", type, names) != 2)
			continue;
		/* A container may have only a part of the hierarchy mounted. */
		size_t hidden = strcmp(root, "/") ? strlen(root) : 0;

		if ((v1 ? !strcmp(type, "cgroup") && strstr(names, "memory") : !strcmp(type, "cgroup2")) &&
		    !strncmp(own, root, hidden) && snprintf(path, PATH_MAX, "%s%s", mount, own + hidden) >= PATH_MAX)
			*path = '\0';
	}
	fclose(file);
	return *path;
}

static void subscribe(int events, const char *directory, const char *control_name, const char *subscriptions_name)
{
	char text[32];
	int control = open_in(directory, control_name, O_RDONLY);

	if (control < 0)
		return;
	snprintf(text, sizeof(text), "%d %d", events, control);
	write_text(directory, subscriptions_name, text);
	close(control);
}

/* Under contain_spank the later hooks run in clones, whose descriptors would be lost. */
void prepare_cgroups(void)
{
	step_events = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	user_events = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

bool find_cgroups(void)
{
	char own[PATH_MAX] = "", *name = NULL;

	if (find_own_cgroup(own))
		for (char *next = own; (next = strstr(next, "/step_")); next++)
			name = next;
	if (!name)
		return false;
	snprintf(job, sizeof(job), "%.*s", (int)(name - own), own);
	snprintf(step, sizeof(step), "%.*s%s", (int)(strchrnul(name + 1, '/') - own), own, v1 ? "" : "/user");
	if (v1) {
		subscribe(user_events, job, "../memory.oom_control", "../cgroup.event_control");
		subscribe(step_events, step, "memory.oom_control", "cgroup.event_control");
	} else {
		own_limit_events = (int64_t)read_number(job, "memory.events", "\noom ");
	}
	return true;
}

static const char *hard_limit_name(void)
{
	return v1 ? "memory.limit_in_bytes" : "memory.max";
}

static bool limit(const char *directory, struct limits limits)
{
	if (!write_number(directory, hard_limit_name(), limits.hard))
		return false;
	/* Not every kernel has these files. */
	write_number(directory, v1 ? "memory.soft_limit_in_bytes" : "memory.high", limits.soft);
	if (limits.with_swap)
		write_number(directory, v1 ? "memory.memsw.limit_in_bytes" : "memory.swap.max",
			     limits.with_swap - (v1 ? 0 : limits.hard));
	return true;
}

bool limit_step(struct limits limits)
{
	return limit(step, limits);
}

bool limit_job(struct limits limits)
{
	/* Once the job's memsw is lower, v1 refuses the limit that Slurm writes for the next step, and the node drains. */
	if (v1)
		limits.with_swap = 0;
	return limit(job, limits);
}

bool job_limit_is_above(struct limits limits)
{
	return read_number(job, hard_limit_name(), "\n") > limits.hard;
}

bool limit_all_jobs(uint64_t bytes)
{
	return write_number(job, v1 ? "../../memory.limit_in_bytes" : "../memory.max", bytes);
}

/* In bytes, and without the page cache, which the kernel takes back before it kills. */
uint64_t job_use(void)
{
	return read_number(job, "memory.stat", v1 ? "\ntotal_rss " : "\nanon ") +
	       read_number(job, "memory.stat", v1 ? "\ntotal_shmem " : "\nshmem ");
}

static glob_t step_and_tasks(void)
{
	char pattern[PATH_MAX + 16];
	glob_t found = {0};

	snprintf(pattern, sizeof(pattern), "%s{,/task_*}", step);
	glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &found);
	return found;
}

void score_processes(uint64_t oom_score_adj)
{
	glob_t cgroups = step_and_tasks();
	char directory[32];
	FILE *processes;
	int pid;

	for (size_t index = 0; index < cgroups.gl_pathc; index++) {
		if (!(processes = fdopen(open_in(cgroups.gl_pathv[index], "cgroup.procs", O_RDONLY), "r")))
			continue;
		while (fscanf(processes, "%d", &pid) == 1) {
			snprintf(directory, sizeof(directory), "/proc/%d", pid);
			if (pid != getpid())
				write_number(directory, "oom_score_adj", oom_score_adj);
		}
		fclose(processes);
	}
	globfree(&cgroups);
}

static int64_t take_events(int events)
{
	eventfd_t count;

	return eventfd_read(events, &count) ? 0 : (int64_t)count;
}

static struct kills count_kills_v1(void)
{
	struct kills kills = {0};
	glob_t cgroups = step_and_tasks();

	/* A kill is counted only in the cgroup that held the process. */
	for (size_t index = 0; index < cgroups.gl_pathc; index++)
		kills.all += read_number(cgroups.gl_pathv[index], "memory.oom_control", "\noom_kill ");
	globfree(&cgroups);
	/* The kernel tells parents first, so in this order a full node is never taken for the job's own limit. */
	own_limit_events += take_events(step_events);
	own_limit_events -= take_events(user_events);
	kills.at_own_limit = own_limit_events > 0 ? (uint64_t)own_limit_events : 0;
	return kills;
}

/* This step's kills, and how often it or its job has reached a limit of its own with nothing left to reclaim. */
struct kills count_kills(void)
{
	struct kills kills;

	if (v1)
		return count_kills_v1();
	/* Under OOMKillStep, one event kills all of the step's processes. */
	if (!(kills.all = read_number(step, "memory.events", "\noom_group_kill ")))
		kills.all = read_number(step, "memory.events", "\noom_kill ");
	kills.at_own_limit = read_number(job, "memory.events", "\noom ") - (uint64_t)own_limit_events;
	return kills;
}
