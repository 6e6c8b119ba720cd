/*
 * Lets srun run on for the first seconds of a hold, by moving it to slurmstepd's cgroup.
 *
 * An srun that was frozen while it started a step would find its connections closed and its credentials expired.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plugin.h"

struct moved {
	struct moved *next;
	pid_t process;
	char cgroup[PATH_MAX];
};

static struct moved *moved;
static char outside[PATH_MAX];

static bool find_freezer(pid_t process, char *path)
{
	char mount[PATH_MAX];

	return find_cgroup(process, cgroups.v1 ? "freezer" : NULL, path, mount);
}

static bool is_srun(pid_t process)
{
	char link[32], path[PATH_MAX] = "", *name;
	struct stat program;

	snprintf(link, sizeof(link), "/proc/%d/exe", process);
	return readlink(link, path, sizeof(path) - 1) > 0 && (name = strrchr(path, '/')) && !strcmp(name, "/srun") &&
	       !stat(link, &program) && (!program.st_uid || program.st_uid == slurm_conf.slurm_user_id);
}

static void move_out(pid_t process)
{
	struct moved *srun;

	if (!is_srun(process) || !(srun = calloc(1, sizeof(*srun))))
		return;
	srun->process = process;
	srun->next = moved;
	moved = srun;
	if (find_freezer(process, srun->cgroup))
		write_number(outside, "cgroup.procs", (uint64_t)process);
}

void thaw_launchers(void)
{
	if (find_freezer(getpid(), outside))
		for_each_process(move_out);
}

void return_launchers(void)
{
	char now[PATH_MAX];

	for (struct moved *srun; (srun = moved); free(srun)) {
		moved = srun->next;
		/* Otherwise it has ended, and its id may be another's. */
		if (find_freezer(srun->process, now) && !strcmp(now, outside))
			write_number(srun->cgroup, "cgroup.procs", (uint64_t)srun->process);
	}
}
