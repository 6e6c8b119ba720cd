/*
 * The memory cgroups of this step, of its job, and of all jobs.
 *
 *   v1:  ALL_JOBS/uid_N/JOB/step_N/task_N      v2:  ALL_JOBS/JOB/step_N/user/task_N
 */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "plugin.h"

/* Files in /dev/shm that take less than this share of the node are ignored, as Slurm ignores them. */
#define NEGLIGIBLE_SHARE 50

struct cgroups cgroups;

static bool lists(const char *names, const char *name)
{
	char all[260], one[40];

	snprintf(all, sizeof(all), ",%s,", names);
	snprintf(one, sizeof(one), ",%s,", name);
	return strstr(all, one);
}

/* Where a thread is in the hierarchy of a v1 controller, or of v2 for NULL, and where that hierarchy is mounted. */
bool find_cgroup(pid_t thread, const char *v1_controller, char *path, char *mount)
{
	char line[2 * PATH_MAX], own[PATH_MAX] = "", root[PATH_MAX], names[256], type[32], *rest;
	bool found = false;
	FILE *file;

	snprintf(line, sizeof(line), "/proc/%d/cgroup", thread);
	if (!(file = fopen(line, "re")))
		return false;
	while (!found && fgets(line, sizeof(line), file))
		found = v1_controller ? sscanf(line, "%*d:%255[^:]:%4095[^\n]", names, own) == 2 && lists(names, v1_controller)
				      : sscanf(line, "0::%4095[^\n]", own) == 1;
	fclose(file);
	if (!found || !(file = fopen("/proc/self/mountinfo", "re")))
		return false;
	for (found = false; !found && fgets(line, sizeof(line), file);) {
		if (sscanf(line, "%*s %*s %*s %4095s %4095s", root, mount) != 2 || !(rest = strstr(line, " - ")) ||
		    sscanf(rest, " - %31s %*s %255s", type, names) != 2)
			continue;
		/* A container may have only a part of the hierarchy mounted. */
		size_t hidden = strcmp(root, "/") ? strlen(root) : 0;

		found = (v1_controller ? !strcmp(type, "cgroup") && lists(names, v1_controller) : !strcmp(type, "cgroup2")) &&
			!strncmp(own, root, hidden) && snprintf(path, PATH_MAX, "%s%s", mount, own + hidden) < PATH_MAX;
	}
	fclose(file);
	return found;
}

/* Ends the path after its step's directory, and gives the start of that directory's name. */
static char *cut_at_step(char *path)
{
	char *name = NULL;

	for (char *next = path; (next = strstr(next, "/step_")); next++)
		name = next;
	if (name)
		*strchrnul(name + 1, '/') = '\0';
	return name;
}

/* On v1, slurmstepd is in its step's memory cgroup, and in the freezer of its job. */
bool find_cgroups(void)
{
	char own[PATH_MAX], mount[PATH_MAX], freezer[PATH_MAX], *name;

	cgroups.v1 = find_cgroup(getpid(), "memory", own, mount);
	if ((!cgroups.v1 && !find_cgroup(getpid(), NULL, own, mount)) || !(name = cut_at_step(own)))
		return false;
	snprintf(cgroups.job, PATH_MAX, "%.*s", (int)(name - own), own);
	snprintf(cgroups.step, PATH_MAX, "%.*s%s", PATH_MAX - 8, own, cgroups.v1 ? "" : "/user");
	if (!cgroups.v1)
		strcpy(cgroups.freezer, cgroups.step);
	else if (find_cgroup(getpid(), "freezer", freezer, mount))
		snprintf(cgroups.freezer, PATH_MAX, "%.*s%.63s", PATH_MAX - 64, freezer, name);
	*name = '\0';
	for (int level = cgroups.v1 ? 2 : 1; level; level--)
		*strrchr(own, '/') = '\0';
	if (ledger && strcmp(ledger->all_jobs, own)) {
		ledger->v1 = cgroups.v1;
		strcpy(ledger->all_jobs, own);
	}
	return true;
}

static const char *hard_limit_name(bool v1)
{
	return v1 ? "memory.limit_in_bytes" : "memory.max";
}

static bool limit(const char *directory, struct limits limits)
{
	bool v1 = cgroups.v1;

	if (!write_number(directory, hard_limit_name(v1), limits.hard))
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
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	struct sysinfo node;

	/* A lower memsw makes v1 refuse what Slurm writes to shrink a running job, and with no swap it limits nothing. */
	if (cgroups.v1 && !sysinfo(&node) && !node.totalswap)
		limits.with_swap = 0;
#endif
	return limit(cgroups.step, limits);
}

bool limit_job(struct limits limits)
{
	/* Once the job's memsw is lower, v1 refuses the limit that Slurm writes for the next step, and the node drains. */
	if (cgroups.v1)
		limits.with_swap = 0;
	return limit(cgroups.job, limits);
}

bool job_limit_is_above(struct limits limits)
{
	return read_number(cgroups.job, hard_limit_name(cgroups.v1), "\n") > limits.hard;
}

/* Without the page cache and the entries of files, which the kernel takes back when it needs to. */
struct use use_of(const char *directory)
{
	bool v1 = ledger->v1;
	char text[8192];
	uint64_t anonymous, files, kernel;
	struct use use;

	read_text(directory, "memory.stat", text, sizeof(text));
	use.charged = read_number(directory, v1 ? "memory.usage_in_bytes" : "memory.current", "\n");
	use.shared = number_after(text, v1 ? "\ntotal_shmem " : "\nshmem ");
	anonymous = number_after(text, v1 ? "\ntotal_rss " : "\nanon ");
	files = number_after(text, v1 ? "\ntotal_cache " : "\nfile ");
	kernel = v1 ? read_number(directory, "memory.kmem.usage_in_bytes", "\n") : number_after(text, "\nslab_reclaimable ");
	/* memory.stat can be two seconds old, and the charge never is. So what it does not explain counts as held. */
	use.held = use.shared + MOST(anonymous, use.charged - LEAST(files + kernel, use.charged));
	return use;
}

static glob_t matching(const char *directory, const char *pattern)
{
	char path[2 * PATH_MAX];
	glob_t found = {0};

	snprintf(path, sizeof(path), "%s%s", directory, pattern);
	glob(path, GLOB_BRACE | GLOB_NOSORT | GLOB_ONLYDIR, NULL, &found);
	return found;
}

/*
 * The kernel can stop telling a job's memory.stat of changes in a cgroup below it, until that cgroup's own is read.
 * Gives how many there are in this step.
 */
size_t refresh_statistics(void)
{
	glob_t found = matching(cgroups.step, cgroups.v1 ? "{/task_*,}" : "{/task_*,,/..}");
	size_t count = found.gl_pathc;

	for (size_t index = 0; index < count; index++)
		read_number(found.gl_pathv[index], "memory.stat", "\n");
	globfree(&found);
	return count;
}

static bool is_in_ledger(const char *directory)
{
	unsigned long long job_id = 0;
	struct stat status;

	/* A job that is starting has yet to note its cgroup. If that has no id in its name, it counts twice meanwhile. */
	sscanf(strrchr(directory, '/'), "/job_%llu", &job_id);
	for (uint64_t place = stat(directory, &status) ? 0 : ledger->places_used; place--;) {
		const struct job *job = ledger->jobs + place;

		if (job->job_id && (job->cgroup_inode ? job->cgroup_inode == status.st_ino : job->job_id == job_id))
			return true;
	}
	return false;
}

/* The limit of a job that began before the plugin did. */
static uint64_t earlier_jobs_limit(const char *directory)
{
	uint64_t bytes = read_number(directory, hard_limit_name(ledger->v1), "\n");
	glob_t steps = matching(directory, "/step_*");

	bytes = steps.gl_pathc && bytes < ledger->real_mib * MIB ? bytes : 0;
	globfree(&steps);
	return bytes;
}

/* What no job in the ledger accounts for: the files that ended jobs left in memory, and jobs older than the plugin. */
uint64_t unclaimed_bytes(void)
{
	glob_t jobs = matching(ledger->all_jobs, ledger->v1 ? "/uid_*/job_*" : "/{job_*,s[0-9A-Z]*}");
	uint64_t left = use_of(ledger->all_jobs).shared, claimed = 0, earlier = 0, limit;

	for (size_t index = 0; index < jobs.gl_pathc; index++) {
		limit = 0;
		if ((is_in_ledger(jobs.gl_pathv[index]) || (limit = earlier_jobs_limit(jobs.gl_pathv[index]))) && left)
			claimed += use_of(jobs.gl_pathv[index]).shared;
		earlier += limit;
	}
	globfree(&jobs);
	left -= LEAST(left, claimed);
	return earlier + (left > node_bytes() / NEGLIGIBLE_SHARE ? left : 0);
}

/* Of this step's processes. v1 counts a kill only in the cgroup that held the process. */
uint64_t count_kills(void)
{
	glob_t found = matching(cgroups.step, "{,/task_*}");
	uint64_t kills = 0;

	for (size_t index = 0; index < found.gl_pathc; index++)
		kills += read_number(found.gl_pathv[index], cgroups.v1 ? "memory.oom_control" : "memory.events", "\noom_kill ");
	globfree(&found);
	return kills;
}

void for_each_process(void (*visit)(pid_t))
{
	glob_t found = matching(cgroups.step, "{,/task_*}");

	for (size_t index = 0; index < found.gl_pathc; index++)
		for_each_id(found.gl_pathv[index], "cgroup.procs", visit);
	globfree(&found);
}
