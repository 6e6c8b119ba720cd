/*
 * In slurmd: keeps new jobs off the node while one waits for memory.
 *
 * It does so by a short reservation, which it renews. Unlike a drain, that ends by itself whatever has died.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "plugin.h"

#define CLOSE_AFTER SECOND
#define CLOSED_FOR_MINUTES 1
#define RETRY_AFTER (5 * SECOND)
#define MOST_CALLS_IN_TURN 5

static bool reserve(char *name, bool exists)
{
	resv_desc_msg_t wanted;

	slurm_init_resv_desc_msg(&wanted);
	wanted.name = name;
	if (exists) {
		wanted.end_time = time(NULL) + 60 * CLOSED_FOR_MINUTES;
		return !slurm_update_reservation(&wanted);
	}
	wanted.start_time = time(NULL);
	wanted.duration = CLOSED_FOR_MINUTES;
	wanted.users = "root";
	wanted.node_list = ledger->node;
	wanted.flags = RESERVE_FLAG_IGN_JOBS | RESERVE_FLAG_OVERLAP;
	if (!(name = slurm_create_reservation(&wanted)))
		return false;
#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(25, 5, 0)
	/* Later releases allocate it in their own way, and a few bytes for each closing are not worth finding out how. */
	free(name);
#endif
	return true;
}

static void set_closed(bool closed)
{
	static uint64_t failed_at;
	uint64_t left = ledger->closed_until - LEAST(now_ms(), ledger->closed_until);
	char name[NAME_SIZE + 16];
	reservation_name_msg_t old = {.name = name};

	if ((closed ? left > CLOSED_FOR_MINUTES * MINUTE / 2 : !left) || (failed_at && since(failed_at) < RETRY_AFTER))
		return;
	snprintf(name, sizeof(name), "slurmfit_%s", ledger->node);
	failed_at = 0;
	if (!closed && (!slurm_delete_reservation(&old) || errno == ESLURM_RESERVATION_INVALID)) {
		ledger->closed_until = 0;
	} else if (closed && (reserve(name, left) || (slurm_delete_reservation(&old), reserve(name, false)))) {
		ledger->closed_until = now_ms() + CLOSED_FOR_MINUTES * MINUTE;
	} else {
		slurm_info("slurmfit: cannot %s reservation %s: %m", closed ? "make" : "delete", name);
		failed_at = now_ms();
	}
}

/* Frees the places of jobs that had neither a batch nor an extern step here, once they have ended. */
static void ask_about_jobs_without_steps(bool urgent)
{
	static uint64_t asked_at[PLACES];
	int calls = 0;

	for (uint64_t place = 0; place < ledger->places_used && calls < MOST_CALLS_IN_TURN; place++) {
		struct job *job = &ledger->jobs[place];
		uint64_t job_id = job->job_id, ask_at = job->ask_at;
		job_info_msg_t *answer;
		uint32_t state;

		if (!job_id || !ask_at || (!urgent && ask_at > now_ms()) || now_ms() < asked_at[place] + RETRY_AFTER)
			continue;
		calls++;
		asked_at[place] = now_ms();
		answer = load_job(job);
		state = answer ? answer->job_array->job_state & JOB_STATE_BASE
			       : errno == ESLURM_INVALID_JOB_ID ? JOB_COMPLETE : JOB_RUNNING;
		slurm_free_job_info_msg(answer);
		if (!lock_ledger(true))
			return;
		if (job->job_id == job_id && job->ask_at) {
			job->ends_with_steps = state != JOB_RUNNING && state != JOB_SUSPENDED;
			job->ask_at = 0;
		}
		unlock_ledger();
	}
}

static uint64_t longest_wait(void)
{
	uint64_t longest = 0;

	for (const struct job *job = ledger->jobs; job < ledger->jobs + ledger->places_used; job++) {
		uint64_t waited = job->pause == PAUSED_BY_US ? UINT64_MAX : since(job->waiting_since);

		if (job->job_id)
			longest = MOST(longest, waited);
	}
	return longest;
}

/* Once a second. */
void close_while_jobs_wait(void)
{
	ask_about_jobs_without_steps(longest_wait());
	update_ledger();
	set_closed(longest_wait() > (ledger->closed_until > now_ms() ? 0 : CLOSE_AFTER));
	ledger->slurmd_at = now_ms();
}
