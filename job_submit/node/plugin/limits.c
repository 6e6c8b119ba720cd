/* The limits that cgroup.conf gives for an amount of memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

/* What `scontrol show config` prints. Slurm exports it, but the public headers do not declare it. */
extern void *cgroup_get_conf_list(void);

struct pair {
	char *name, *value;
};

static const char *value_of(void *list, const char *name)
{
	void *iterator = slurm_list_iterator_create(list);
	struct pair *pair;

	while ((pair = slurm_list_next(iterator)) && strcmp(pair->name, name))
		;
	slurm_list_iterator_destroy(iterator);
	return pair && pair->value ? pair->value : "";
}

struct settings read_settings(void)
{
	static int has_task_cgroup = -1, has_proctrack_cgroup;
	struct settings settings = {0};
	void *list;

	/* Only once, because reconfiguring frees the text under our thread. */
	if (has_task_cgroup < 0) {
		has_task_cgroup = slurm_conf.task_plugin && strstr(slurm_conf.task_plugin, "cgroup");
		has_proctrack_cgroup = slurm_conf.proctrack_type && strstr(slurm_conf.proctrack_type, "cgroup");
	}
	if (!has_task_cgroup || !(list = cgroup_get_conf_list()))
		return settings;
	settings.can_freeze = has_proctrack_cgroup;
	snprintf(settings.mount_point, NAME_SIZE, "%s", value_of(list, "CgroupMountpoint"));
	settings.constrains_ram = !strcmp(value_of(list, "ConstrainRAMSpace"), "yes");
	settings.constrains_swap = !strcmp(value_of(list, "ConstrainSwapSpace"), "yes");
	settings.min_ram_mib = strtoull(value_of(list, "MinRAMSpace"), NULL, 10);
	settings.allowed_ram = atof(value_of(list, "AllowedRAMSpace")) / 100;
	settings.allowed_swap = atof(value_of(list, "AllowedSwapSpace")) / 100;
	settings.max_ram = atof(value_of(list, "MaxRAMPercent")) / 100;
	settings.max_swap = atof(value_of(list, "MaxSwapPercent")) / 100;
	slurm_list_destroy(list);
	return settings;
}

bool can_lend(struct settings settings)
{
	return settings.constrains_ram && settings.can_freeze && ledger && ledger->real_mib && can_lift();
}

static double total_bytes(void)
{
	double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);

	return ledger && ledger->real_mib ? (double)ledger->real_mib * MIB : installed;
}

/* A MinRAMSpace of half the node is no site's own floor. An earlier release had it raised, for lending. */
bool has_no_limits(struct settings settings)
{
	return 2 * (double)settings.min_ram_mib * MIB >= total_bytes();
}

static uint64_t within(double bytes, double least, double most)
{
	return (uint64_t)(bytes < least ? least : bytes > most ? most : bytes);
}

/* 0 MiB is the whole node. */
struct limits limits_for(uint64_t mib, struct settings settings)
{
	double total = total_bytes();
	double bytes = mib ? (double)mib * MIB : total, least = (double)settings.min_ram_mib * MIB;
	struct limits limits = {0};

	limits.hard = within(mib ? bytes * settings.allowed_ram : total, least, total * settings.max_ram);
	limits.soft = within(bytes, least, (double)limits.hard);
	if (settings.constrains_swap)
		limits.with_swap = within((double)limits.hard + bytes * settings.allowed_swap, least,
					  total * (settings.max_ram + settings.max_swap));
	return limits;
}
