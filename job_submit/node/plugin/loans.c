/*
 * What the controller says of a job, and the state file that spares later steps from asking again.
 *
 * The file has a `struct node`, and then a table of `struct loan` indexed by the low bits of the job's id.
 * So it never needs cleaning, and two jobs that share a place only cost a call.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "marker.h"
#include "plugin.h"

#define PLACES 65536

static int open_state(void)
{
	const char *path = getenv(STATE_VARIABLE);

	return path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600) : -1;
}

static void store(int state, const void *record, size_t size, off_t place)
{
	if (pwrite(state, record, size, place) != (ssize_t)size)
		slurm_info("slurmfit: cannot write %s: %m", getenv(STATE_VARIABLE));
}

struct node read_node(void)
{
	struct node node;
	int state = open_state();

	if (pread(state, &node, sizeof(node), 0) != sizeof(node))
		node = (struct node){0};
	close(state);
	return node;
}

void write_node(struct node node)
{
	int state = open_state();

	store(state, &node, sizeof(node), 0);
	close(state);
}

static off_t place_of(struct loan loan)
{
	return (off_t)(sizeof(struct node) + loan.job_id % PLACES * sizeof(loan));
}

/* Locks the job's place until the file is closed. A rerun with other memory is a new job here. */
static bool recall(int state, struct loan *loan)
{
	struct flock lock = {.l_type = F_WRLCK, .l_start = place_of(*loan), .l_len = sizeof(*loan)};
	struct loan stored;

	if (fcntl(state, F_SETLKW, &lock) || pread(state, &stored, sizeof(stored), lock.l_start) != sizeof(stored) ||
	    stored.job_id != loan->job_id || stored.user_id != loan->user_id || stored.job_mib != loan->job_mib)
		return false;
	*loan = stored;
	return true;
}

/* The job itself comes first, before any other tasks of its array. The caller frees the answer. */
static job_info_msg_t *load_job(uint32_t job_id, struct marker *marker)
{
	job_info_msg_t *answer = NULL;

	if (slurm_load_job(&answer, job_id, SHOW_ALL | SHOW_LOCAL) || !answer->record_count) {
		slurm_info("slurmfit: cannot read the marker of job %u: %m", job_id);
		slurm_free_job_info_msg(answer);
		return NULL;
	}
	find_marker(answer->job_array->admin_comment, marker);
	return answer;
}

static bool grants_loan(struct marker marker, uint64_t min_memory, uint64_t job_mib)
{
	return marker.lent && marker.booked_mib && (marker.requested_mib > marker.booked_mib || !marker.requested_mib) &&
	       min_memory == (marker.booked_mib | (marker.per_cpu ? MEM_PER_CPU : 0)) &&
	       (marker.per_cpu || job_mib == marker.booked_mib);
}

/* Fills in a loan that has its job's id, user and memory. A failure is stored too, so that the job's steps agree. */
void find_loan(struct loan *loan, bool node_lends)
{
	int state = open_state();
	job_info_msg_t *answer;
	struct marker marker;

	if (state < 0)
		return;
	if (!recall(state, loan)) {
		if (node_lends && (answer = load_job(loan->job_id, &marker))) {
			loan->marked_lent = marker.lent;
			if (grants_loan(marker, answer->job_array->pn_min_memory, loan->job_mib)) {
				loan->requested_mib = marker.requested_mib;
				loan->booked_mib = marker.booked_mib;
			}
			slurm_free_job_info_msg(answer);
		}
		store(state, loan, sizeof(*loan), place_of(*loan));
	}
	close(state);
	if (!node_lends)
		*loan = (struct loan){.job_id = loan->job_id, .job_mib = loan->job_mib};
}

static void set_over(uint32_t job_id, bool over)
{
	struct marker marker;
	job_info_msg_t *answer = load_job(job_id, &marker);
	job_array_resp_msg_t *results = NULL;
	job_desc_msg_t update;
	char name[32];

	if (answer && marker.lent && marker.over != over) {
		slurm_job_info_t *job = answer->job_array;

		/* A plain id may stand for a whole array, or for every component. */
		if (job->array_task_id != NO_VAL)
			snprintf(name, sizeof(name), "%u_%u", job->array_job_id, job->array_task_id);
		else if (job->het_job_id)
			snprintf(name, sizeof(name), "%u+%u", job->het_job_id, job->het_job_offset);
		else
			snprintf(name, sizeof(name), "%u", job_id);
		slurm_init_job_desc_msg(&update);
		update.job_id_str = name;
		if (asprintf(&update.admin_comment, "%.*s%s%s", (int)marker.over_at, job->admin_comment, over ? ":over" : "",
			     job->admin_comment + marker.over_at + (over ? 0 : sizeof(":over") - 1)) >= 0) {
			if (slurm_update_job2(&update, &results))
				slurm_info("slurmfit: cannot change the marker of job %s: %m", name);
			slurm_free_job_array_resp(results);
			free(update.admin_comment);
		}
	}
	slurm_free_job_info_msg(answer);
}

/* A job that was evicted is owed a rerun, even if another of its steps passed its own limit. */
void report_kill(struct loan loan, bool at_own_limit)
{
	int state = open_state();

	recall(state, &loan);
	loan.evicted |= !at_own_limit;
	store(state, &loan, sizeof(loan), place_of(loan));
	set_over(loan.job_id, !loan.evicted);
	close(state);
}
