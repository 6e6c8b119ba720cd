/* What the controller says of this node and its jobs. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "marker.h"
#include "plugin.h"

/* A job may pass its grant by this much before a hold stops it: two milliseconds of the fastest growth. */
#define MARGIN_PER_CPU (16 * MIB)
#define LARGEST_MARGIN_SHARE 8
#define LONGEST_RETRY_S 30
/* Slurm's own floor for --mem-update. */
#define MOST_SHRINK_FACTOR 10

/* slurmd reads this soon after its start, but a job can come sooner. */
static bool read_node(void)
{
	node_info_msg_t *answer = NULL;

	if (!slurm_load_node_single(&answer, ledger->node, SHOW_ALL) && answer->record_count)
		note_node_size(answer->node_array);
	slurm_free_node_info_msg(answer);
	return ledger->real_mib;
}

void note_node_size(const node_info_t *node)
{
	ledger->reserved_mib = node->mem_spec_limit;
	ledger->real_mib = node->real_memory;
	update_ledger();
}

/* The job itself comes first, before any other tasks of its array. The caller frees the answer. */
job_info_msg_t *load_job(const struct job *job)
{
	job_info_msg_t *answer = NULL;
	uint32_t job_id = (uint32_t)job->job_id;

	if (slurm_load_job(&answer, job_id, SHOW_ALL | SHOW_LOCAL))
		return NULL;
	if (answer->record_count)
		return answer;
	slurm_free_job_info_msg(answer);
	errno = ESLURM_INVALID_JOB_ID;
	return NULL;
}

static bool grants_loan(struct marker marker, uint64_t min_memory, uint64_t job_mib)
{
	return marker.lent && marker.booked_mib && (marker.requested_mib > marker.booked_mib || !marker.requested_mib) &&
	       min_memory == (marker.booked_mib | (marker.per_cpu ? MEM_PER_CPU : 0)) &&
	       (marker.per_cpu || job_mib == marker.booked_mib);
}

static void describe(struct job *job, const slurm_job_info_t *info)
{
	struct marker marker;

	/* A plain id may stand for a whole array, or for every component. */
	if (info->array_task_id != NO_VAL)
		snprintf(job->name, sizeof(job->name), "%u_%u", info->array_job_id, info->array_task_id);
	else if (info->het_job_id)
		snprintf(job->name, sizeof(job->name), "%u+%u", info->het_job_id, info->het_job_offset);
	job->cpus = MOST(info->num_cpus, 1);
	job->spans_nodes = info->num_nodes > 1 || info->het_job_id;
	job->submitted_from = info->alloc_sid;
	find_marker(info->admin_comment, &marker);
	job->marked_lent = marker.lent;
	if (grants_loan(marker, info->pn_min_memory, job->job_mib)) {
		/* A request of 0 is the whole node. */
		job->requested_mib = marker.requested_mib ? marker.requested_mib : node_bytes() / MIB;
		job->booked_mib = marker.booked_mib;
		job->per_cpu = marker.per_cpu;
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
		if (info->mem_update_delay)
			job->least_booked_mib = MOST(job->job_mib / MOST_SHRINK_FACTOR, 1);
#endif
	}
}

/* Until the controller answers: a job that began without its marker would be killed at its booking. */
static void ask_about(struct job *job, struct settings settings)
{
	job_info_msg_t *answer;

	for (uint64_t wait_s = 1;; wait_s = LEAST(2 * wait_s, LONGEST_RETRY_S)) {
		if (ledger->real_mib || read_node()) {
			if (!can_lend(settings))
				return;
			if ((answer = load_job(job))) {
				describe(job, answer->job_array);
				slurm_free_job_info_msg(answer);
				return;
			}
		}
		if (errno == ESLURM_INVALID_JOB_ID || errno == ESLURM_INVALID_NODE_NAME || !errno)
			return;
		slurm_info("slurmfit: job %s waits for the controller to say whether it has a loan: %m", job->name);
		usleep((useconds_t)(1000 * (wait_s * SECOND / 2 + random_below(wait_s * SECOND / 2))));
	}
}

/* Fills in a job that has its id, user and memory. */
void read_job(struct job *job, struct settings settings)
{
	uint64_t bytes;

	snprintf(job->name, sizeof(job->name), "%u", (uint32_t)job->job_id);
	job->cpus = 1;
	ask_about(job, settings);
	bytes = as_requested(job, job->job_mib) * MIB;
	job->request = MOST(1, bytes ? LEAST(bytes, node_bytes()) : node_bytes());
	job->margin = LEAST(job->cpus * MARGIN_PER_CPU, job->request / LARGEST_MARGIN_SHARE);
	/* Jobs that span nodes could wait for each other, so one with a loan is owed its request like an unchanged job. */
	job->booking = job->booked_mib && !job->spans_nodes ? job->job_mib * MIB : 0;
}

bool update_job(const struct job *job, job_desc_msg_t *update)
{
	job_array_resp_msg_t *results = NULL;
	bool done;

	update->job_id_str = (char *)job->name;
	if (!(done = !slurm_update_job2(update, &results)))
		slurm_info("slurmfit: cannot update job %s: %m", job->name);
	slurm_free_job_array_resp(results);
	return done;
}

/* Says that the job was killed at its owner's own request, so that nobody takes the loan for the cause. */
void mark_over(const struct job *job)
{
	job_info_msg_t *answer = load_job(job);
	const char *comment = answer ? answer->job_array->admin_comment : NULL;
	job_desc_msg_t update;
	struct marker marker;

	slurm_init_job_desc_msg(&update);
	if (find_marker(comment, &marker) && marker.lent && !marker.over &&
	    asprintf(&update.admin_comment, "%.*s:over%s", (int)marker.over_at, comment, comment + marker.over_at) >= 0) {
		update_job(job, &update);
		free(update.admin_comment);
	}
	slurm_free_job_info_msg(answer);
}
