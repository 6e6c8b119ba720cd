/*
 * Stops the clock of a job that is held, by suspending it, and tells its owner why.
 *
 * This is not left to the agent, because a job whose clock ran on while the agent was dead would time out.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "marker.h"
#include "plugin.h"

#define NOTE "slurmfit paused this job until its node has memory for it"
/* Most holds are over sooner, and cost the controller nothing. */
#define PAUSE_AFTER (3 * SECOND)
/* Slurm gives a suspended job's CPUs to others, so the node is closed first unless that takes longer than this. */
#define LONGEST_WAIT_FOR_CLOSING (8 * SECOND)
/* A suspension takes slurmd two seconds, and the controller does not keep its messages to a node in order. */
#define SHORTEST_PAUSE (3 * SECOND)
#define RETRY_AFTER (5 * SECOND)
/* Someone else may have suspended or resumed the job. */
#define CHECK_AFTER (30 * SECOND)
#define MOST_OWED (30 * SECOND)
#define SLURMD_GONE_AFTER (5 * SECOND)
/* An overloaded controller may still carry out a call so long after it has timed out. */
#define LONGEST_DELAY (10 * MINUTE)

static uint64_t unanswered_at;

static void set_note(const struct job *job, const slurm_job_info_t *info, bool wanted)
{
	const char *comment = info->comment ? info->comment : "", *note = strstr(comment, " (" NOTE ")");
	bool is_all = !strcmp(comment, NOTE);
	job_desc_msg_t update;
	int length;

	if (wanted == (is_all || note))
		return;
	slurm_init_job_desc_msg(&update);
	if (wanted)
		length = asprintf(&update.comment, *comment ? "%s (" NOTE ")" : "%s" NOTE, comment);
	else
		length = asprintf(&update.comment, "%.*s%s", note ? (int)(note - comment) : 0, comment,
				  note ? note + strlen(" (" NOTE ")") : "");
	if (length >= 0) {
		update_job(job, &update);
		free(update.comment);
	}
}

/* For holds during which the job could not be suspended, as while the controller was down, and for many short ones. */
static void give_time_back(struct job *job, const slurm_job_info_t *info)
{
	int64_t minutes = (job->owed_ms + MINUTE - 1) / MINUTE;
	job_desc_msg_t update;
	struct marker marker;

	/* A time cap is the guardian's to extend, and it lets go of one that anybody else has changed. */
	if (job->owed_ms < MOST_OWED || (find_marker(info->admin_comment, &marker) && info->time_limit < marker.requested_minutes))
		return;
	slurm_init_job_desc_msg(&update);
	update.time_limit = info->time_limit + (uint32_t)minutes;
	if (info->time_limit >= NO_VAL || update_job(job, &update))
		job->owed_ms -= minutes * MINUTE;
}

static bool succeeds(int (*call)(char *, job_array_resp_msg_t **), struct job *job)
{
	job_array_resp_msg_t *results = NULL;
	char name[sizeof(job->name)];
	bool done;

	/* The components of a heterogeneous job can only be suspended together. */
	snprintf(name, sizeof(name), "%.*s", (int)strcspn(job->name, "+"), job->name);
	done = !call(name, &results) && !(results && results->job_array_count && results->error_code[0]);
	if (!done)
		slurm_info("slurmfit: cannot %s job %s: %m", call == slurm_suspend2 ? "suspend" : "resume", name);
	slurm_free_job_array_resp(results);
	if (!done && call == slurm_suspend2)
		unanswered_at = now_ms();
	job->paused_at = now_ms();
	return done;
}

/* Gives whether the job is suspended now. A call that got no answer may have worked, so the pause stays ours. */
static bool suspend(struct job *job, const slurm_job_info_t *info)
{
	job->pause = PAUSED_BY_US;
	if (!job->waiting_since) {
		job->pause = NOT_PAUSED;
		return false;
	}
	set_note(job, info, true);
	return succeeds(slurm_suspend2, job);
}

/* Gives whether the job's clock stands now. */
static bool agree_with_controller(struct job *job, const slurm_job_info_t *info, bool waits, bool is_stuck)
{
	uint32_t state = info->job_state & JOB_STATE_BASE;

	if (state != JOB_RUNNING && state != JOB_SUSPENDED) {
		job->pause = NOT_PAUSED;
		return true;
	}
	give_time_back(job, info);
	if (state == JOB_RUNNING && waits)
		return suspend(job, info);
	/* The resumption overtook the suspension on its way to the node, so both are made again. */
	if (state == JOB_RUNNING && is_stuck) {
		job->pause = PAUSED_BY_US;
		return succeeds(slurm_suspend2, job);
	}
	if (state == JOB_SUSPENDED && job->pause == NOT_PAUSED)
		job->pause = unanswered_at && since(unanswered_at) < LONGEST_DELAY ? PAUSED_BY_US : PAUSED_BY_OTHERS;
	if (state == JOB_SUSPENDED && (waits || job->pause == PAUSED_BY_OTHERS || !succeeds(slurm_resume2, job)))
		return true;
	job->pause = NOT_PAUSED;
	set_note(job, info, false);
	return false;
}

/* Whether a job whose pause is over has been frozen for a while, as it is by a suspension that came late. */
static bool stays_frozen(const struct job *job)
{
	static uint64_t frozen_at;

	if (!job->paused_at || job->pause || job->waiting_since || !is_frozen())
		frozen_at = 0;
	else if (!frozen_at)
		frozen_at = now_ms();
	return since(frozen_at) > RETRY_AFTER;
}

/* Once a second, in one of the job's steps. */
void keep_clock(struct job *job)
{
	static uint64_t looked_at, asked_at;
	static bool stands, waited_then;
	uint64_t waited = since(job->waiting_since);
	bool is_closed = ledger->closed_until > now_ms();
	bool waits = job->pause ? waited > 0 : waited > (is_closed ? PAUSE_AFTER : LONGEST_WAIT_FOR_CLOSING);
	bool is_stuck = stays_frozen(job);
	job_info_msg_t *answer;

	if (!stands && (waited || job->pause))
		job->owed_ms += (int64_t)(job->pause ? since(looked_at) : LEAST(since(looked_at), waited));
	looked_at = now_ms();
	if (!waits && !is_stuck && !job->pause && job->owed_ms < MOST_OWED)
		return;
	/* The controller would not send its resumption again to a slurmd that missed it. */
	if (job->pause && !waits && (since(job->paused_at) < SHORTEST_PAUSE || since(ledger->slurmd_at) > SLURMD_GONE_AFTER))
		return;
	if (asked_at && waits == waited_then && since(asked_at) < ((waits ? stands : !job->pause && !is_stuck) ? CHECK_AFTER : RETRY_AFTER))
		return;
	if ((answer = load_job(job)))
		stands = agree_with_controller(job, answer->job_array, waits, is_stuck);
	slurm_free_job_info_msg(answer);
	asked_at = now_ms() - random_below(SECOND);
	waited_then = waits;
}
