/*
 * Lets a job with a loan speak of memory as its owner asked for it.
 *
 * The controller fits a job's steps into its booking. So srun asks for the same share of the booking as its owner asked
 * of the request, and steps that fitted side by side still do. The node then gives the step the owner's figure.
 * A user can forge these variables, but that cannot raise the limit of the job as a whole.
 */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

/* Both start with SLURM_, so that srun passes them on whatever its --export. JOB:REQUESTED:BOOKED */
#define LOAN_VARIABLE "SLURM_SLURMFIT_LOAN"
/* REQUESTED:BOOKED */
#define STEP_VARIABLE "SLURM_SLURMFIT_STEP"
/* Several times the size of Slurm's record of a step. */
#define RECORD_WORDS 1024

/* What cli_filter plugins use. Slurm exports them, but the public headers do not declare them. */
extern char *slurm_option_get(void *options, const char *name);
extern int slurm_option_set(void *options, const char *name, const char *value, bool early);

/* A step that names no memory has the job's figure for each node or CPU. */
uint64_t as_requested(const struct job *job, uint64_t mib)
{
	return job->booked_mib && mib % job->booked_mib == 0 ? mib / job->booked_mib * job->requested_mib : mib;
}

/*
 * Slurm sets RLIMIT_RSS from the step's memory after the last hook. Linux ignores that limit, but programs such as Dask
 * size themselves by it. So this changes the figure in the task's own copy of Slurm's record of the step. Slurm shows
 * where in the record that is, when it is asked about one whose words hold their own indexes.
 */
static void set_step_memory(spank_t spank, uint64_t mib)
{
	static uint64_t indexes[RECORD_WORDS];
	struct handle probe = *(struct handle *)spank;
	uint64_t *record = probe.step, booked_mib, index;

	for (index = 0; index < RECORD_WORDS; index++)
		indexes[index] = index;
	probe.step = indexes;
	if (!spank_get_item(spank, S_STEP_ALLOC_MEM, &booked_mib) && !spank_get_item((spank_t)&probe, S_STEP_ALLOC_MEM, &index) &&
	    index < RECORD_WORDS && record[index] == booked_mib)
		record[index] = mib;
}

/* In the task. */
void show_request(spank_t spank, const struct job *job, uint64_t step_mib)
{
	const char *name = job->per_cpu ? "SLURM_MEM_PER_CPU" : "SLURM_MEM_PER_NODE";
	char text[80];

	spank_unsetenv(spank, STEP_VARIABLE);
	spank_unsetenv(spank, LOAN_VARIABLE);
	if (!job->booked_mib)
		return;
	set_step_memory(spank, step_mib);
	if (!spank_getenv(spank, name, text, sizeof(text)) && strtoull(text, NULL, 10) == job->booked_mib) {
		snprintf(text, sizeof(text), "%" PRIu64, (uint64_t)job->requested_mib);
		spank_setenv(spank, name, text, true);
	}
	snprintf(text, sizeof(text), "%" PRIu64 ":%" PRIu64 ":%" PRIu64, (uint64_t)job->job_id,
		 (uint64_t)job->requested_mib, (uint64_t)job->booked_mib);
	spank_setenv(spank, LOAN_VARIABLE, text, true);
}

/* 0 if the option is unset. */
static uint64_t number_of(void *options, const char *name)
{
	static const char larger_units[] = "GTP";
	char *text = slurm_option_get(options, name), *end = "";
	uint64_t value = text ? strtoull(text, &end, 10) : 0;
	const char *unit = *end ? strchr(larger_units, *end) : NULL;

	return unit ? value << 10 * (unit - larger_units + 1) : value;
}

/* In srun, once it has read its options and SLURM_MEM_PER_*. */
void scale_srun_request(void)
{
	static const char *const names[] = {"mem", "mem-per-cpu", "mem-per-gpu"};
	const char *loan = getenv(LOAN_VARIABLE);
	void *options = dlsym(RTLD_DEFAULT, "opt");
	uint64_t job_id, requested, booked, asked, scaled;
	char text[80];

	unsetenv(STEP_VARIABLE);
	if (!options || !loan || sscanf(loan, "%" SCNu64 ":%" SCNu64 ":%" SCNu64, &job_id, &requested, &booked) != 3 ||
	    !requested || number_of(options, "jobid") != job_id)
		return;
	for (size_t index = 0; index < sizeof(names) / sizeof(*names); index++) {
		if (!(asked = number_of(options, names[index])))
			continue;
		/* Rounded down, except that more than the request stays more than the booking. */
		scaled = MOST(asked * booked / requested, asked > requested ? booked + 1 : 1);
		snprintf(text, sizeof(text), "%" PRIu64 "M", scaled);
		slurm_option_set(options, names[index], text, false);
		snprintf(text, sizeof(text), "%" PRIu64 ":%" PRIu64, asked, scaled);
		setenv(STEP_VARIABLE, text, true);
	}
}

/* In slurmstepd. A step that did not come through scale_srun_request has the figure that it was given. */
uint64_t requested_for_step(spank_t spank, const struct job *job, uint64_t step_mib)
{
	uint64_t asked, scaled;
	char text[80];

	if (job->booked_mib && !spank_getenv(spank, STEP_VARIABLE, text, sizeof(text)) &&
	    sscanf(text, "%" SCNu64 ":%" SCNu64, &asked, &scaled) == 2 && scaled && step_mib % scaled == 0)
		return LEAST(step_mib / scaled * asked, as_requested(job, job->job_mib));
	return as_requested(job, step_mib);
}
