/*
 * Lifts Slurm's own memory limits for one step of a job with a loan, since the step's start would write them over it.
 *
 * task/cgroup keeps the figures that it takes from cgroup.conf, so it is made to take them again from a file of ours.
 * Nothing else changes. Other jobs, and a node on which the plugin does not load, have the limits that Slurm gives.
 */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define PATH LEDGER_DIRECTORY "/cgroup.conf"
/* 64 TiB. */
#define LIFTED "ConstrainRAMSpace=yes\nMinRAMSpace=67108864\n"

/* Slurm exports these, but the public headers do not declare them. */
extern char slurm_cgroup_conf[] __attribute__((weak));
extern int cgroup_conf_init(void) __attribute__((weak));
extern void cgroup_conf_destroy(void) __attribute__((weak));

static int (*take_figures)(void);
static const ElfW(Sym) *conf_symbol;

/* In slurmd. Another slurmd's steps may be reading the file. */
void write_lifted_limits(void)
{
	char draft[] = PATH ".XXXXXX";
	int file = mkstemp(draft);

	if (file < 0)
		return;
	if (write(file, LIFTED, strlen(LIFTED)) != (ssize_t)strlen(LIFTED) || rename(draft, PATH))
		unlink(draft);
	close(file);
}

bool can_lift(void)
{
	void *task_cgroup = take_figures ? NULL : dlopen("task_cgroup.so", RTLD_LAZY | RTLD_NOLOAD);
	Dl_info unused;

	if (task_cgroup && dladdr1(slurm_cgroup_conf, &unused, (void **)&conf_symbol, RTLD_DL_SYMENT) && conf_symbol)
		take_figures = dlsym(task_cgroup, "task_cgroup_memory_init");
	return take_figures && cgroup_conf_init && cgroup_conf_destroy && !access(PATH, R_OK);
}

/* In slurmstepd, before Slurm makes the step's cgroups. */
bool lift_slurms_limits(void)
{
	if (!can_lift())
		return false;

	char sites[conf_symbol->st_size], *slurm_conf_path = getenv("SLURM_CONF");

	memcpy(sites, slurm_cgroup_conf, sizeof(sites));
	/* So that the site's texts are not freed. */
	memset(slurm_cgroup_conf, 0, sizeof(sites));
	cgroup_conf_destroy();
	setenv("SLURM_CONF", PATH, 1);
	cgroup_conf_init();
	take_figures();
	memcpy(slurm_cgroup_conf, sites, sizeof(sites));
	return !(slurm_conf_path ? setenv("SLURM_CONF", slurm_conf_path, 1) : unsetenv("SLURM_CONF"));
}
