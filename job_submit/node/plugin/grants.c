/*
 * The grants that a job may take for itself, so that a node goes on while its agent is dead.
 *
 * The agent gives all others, by the banker's rule. That rule always allows a job its whole request where it fits in
 * the free memory, and it leaves the node with at least one such job. Callers of the last two functions have the lock.
 */
#include "plugin.h"

/* How long the agent is given to find room, once every job waits. */
#define STANDSTILL (2 * SECOND)
/* How long files that ended jobs left in memory can keep a job waiting, if no loan is at stake. */
#define LONGEST_WAIT_FOR_FILES (5 * MINUTE)

#define EACH_OTHER(other, job) \
	(const struct job *other = ledger->jobs; other < ledger->jobs + ledger->places_used; other++) \
		if (other->job_id && other != job)

struct grant *grant_of(const struct job *job)
{
	return &ledger->grants[job - ledger->jobs];
}

/* The margin is what the job may still take before a hold stops it. */
bool may_run(const struct job *job)
{
	uint64_t granted = grant_of(job)->granted;

	return granted >= job->request || (granted && job->held + job->margin <= granted);
}

static uint64_t counted(const struct job *job)
{
	return grant_of(job)->granted ? LEAST(job->request, MOST(grant_of(job)->counted, job->held)) : 0;
}

static uint64_t room_for(const struct job *job)
{
	uint64_t taken = 0, room = ledger->room;

	for EACH_OTHER(other, job)
		/* A job that spans nodes may come to wait on another node, so no job here may depend on its end. */
		taken += job->spans_nodes && grant_of(other)->granted ? other->request : counted(other);
	return room - LEAST(taken, room);
}

static void grant(struct job *job, uint64_t bytes)
{
	struct grant *grant = grant_of(job);

	grant->counted = MOST(grant->counted, bytes);
	grant->granted = bytes;
	ledger->changes++;
}

static bool another_borrows(const struct job *job)
{
	for EACH_OTHER(other, job)
		if (other->booking && grant_of(other)->granted)
			return true;
	return false;
}

void take_request(struct job *job)
{
	bool is_as_without_loans = ledger->room == node_bytes() || since(job->waiting_since) > LONGEST_WAIT_FOR_FILES;

	if (grant_of(job)->granted >= job->request)
		return;
	if (job->request <= room_for(job) || (!job->booking && is_as_without_loans && !another_borrows(job)))
		grant(job, job->request);
}

/* Jobs that have begun come first, and then the one that is nearest to its request. */
static bool goes_before(const struct job *one, const struct job *other)
{
	uint64_t need = one->request - counted(one), others_need = other->request - counted(other);

	if (!grant_of(one)->granted != !grant_of(other)->granted)
		return grant_of(one)->granted;
	return need != others_need ? need < others_need : one < other;
}

/* Files that ended jobs left in memory can leave no job room for its whole request. One then gets what there is. */
void end_standstill(struct job *job)
{
	uint64_t room = room_for(job), waited = since(job->waiting_since);
	bool alone = true;

	if (!job->booking || waited < STANDSTILL || may_run(job))
		return;
	for EACH_OTHER(other, job) {
		if (since(other->waiting_since) < STANDSTILL || may_run(other) || (other->booking && goes_before(other, job)))
			return;
		alone &= !grant_of(other)->granted;
	}
	if (alone && waited > LONGEST_WAIT_FOR_FILES)
		grant(job, job->request);
	else if (room >= job->held + 2 * job->margin)
		grant(job, LEAST(room, job->request));
}
