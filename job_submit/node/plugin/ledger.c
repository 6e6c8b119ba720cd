/*
 * Who is in the ledger. ledger.h describes the file.
 *
 * Each slurmstepd keeps a shared lock on the first byte of its job's place. The kernel drops it if the process dies,
 * so the ledger knows which jobs have steps whatever has crashed.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plugin.h"

/* A job with no step here may yet start another, so it keeps its place until the controller says that it has ended. */
#define LONGEST_UNASKED (10 * MINUTE)

struct ledger *ledger;
static int file = -1;
/* A lock on the file keeps out other processes, but not this one's other threads. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static const struct job *own;

bool open_ledger(void)
{
	const char *path = getenv(LEDGER_VARIABLE);
	void *memory;

	if (!path || (file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)) < 0)
		return false;
	/* Now, since a write to a page that a full file system cannot give would kill the process. */
	if ((errno = posix_fallocate(file, 0, sizeof(*ledger))) ||
	    (memory = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
		return false;
	ledger = memory;
	return true;
}

/* In a task, before it becomes its owner's. */
void close_ledger(void)
{
	if (ledger) {
		munmap(ledger, sizeof(*ledger));
		close(file);
	}
}

static struct flock byte_at(const void *place, short type)
{
	return (struct flock){.l_type = type, .l_start = (const char *)place - (char *)ledger, .l_len = 1};
}

static bool set_lock(const void *place, short type, bool wait)
{
	struct flock lock = byte_at(place, type);
	int failed;

	while ((failed = fcntl(file, wait ? F_SETLKW : F_SETLK, &lock)) && errno == EINTR)
		;
	return !failed;
}

bool lock_ledger(bool wait)
{
	if (wait ? pthread_mutex_lock(&mutex) : pthread_mutex_trylock(&mutex))
		return false;
	if (set_lock(ledger, F_WRLCK, wait))
		return true;
	pthread_mutex_unlock(&mutex);
	return false;
}

void unlock_ledger(void)
{
	set_lock(ledger, F_UNLCK, false);
	pthread_mutex_unlock(&mutex);
}

bool has_steps(const struct job *job)
{
	struct flock lock = byte_at(job, F_WRLCK);

	return job == own || fcntl(file, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

/* Whether this is the one step that speaks to the controller for its job. It stays so until it ends. */
bool take_charge_of(const struct job *job)
{
	return set_lock((const char *)job + 1, F_WRLCK, false);
}

uint64_t node_bytes(void)
{
	return (ledger->real_mib - ledger->reserved_mib) * MIB;
}

static void measure_room(void)
{
	uint64_t unclaimed = ledger->has_lent && *ledger->all_jobs ? unclaimed_bytes() : 0;

	ledger->room = node_bytes() - LEAST(unclaimed, node_bytes());
}

static bool free_ended_places(void)
{
	bool freed = false;

	for (struct job *job = ledger->jobs; job < ledger->jobs + ledger->places_used; job++) {
		if (!job->job_id || has_steps(job))
			continue;
		job->waiting_since = job->pause = 0;
		if (job->ends_with_steps || !grant_of(job)->granted) {
			job->job_id = 0;
			freed = true;
		} else if (!job->ask_at) {
			job->ask_at = now_ms() + random_below(LONGEST_UNASKED);
		}
	}
	while (ledger->places_used && !ledger->jobs[ledger->places_used - 1].job_id)
		ledger->places_used--;
	ledger->changes += freed;
	return freed;
}

void update_ledger(void)
{
	if (!lock_ledger(true))
		return;
	free_ended_places();
	measure_room();
	unlock_ledger();
}

static struct job *place_of(const struct job *wanted)
{
	for (struct job *job = ledger->jobs; job < ledger->jobs + ledger->places_used; job++)
		/* A rerun with other memory is a new job. */
		if (job->job_id == wanted->job_id && job->user_id == wanted->user_id &&
		    (job->job_mib == wanted->job_mib || has_steps(job)))
			return job;
	return NULL;
}

static struct job *new_place(const struct job *wanted)
{
	struct job *job = ledger->jobs, *idle = NULL;

	for (; job < ledger->jobs + ledger->places_used && job->job_id; job++)
		if (job->ask_at && (!idle || job->job_id < idle->job_id))
			idle = job;
	if (job == ledger->jobs + PLACES && !(job = idle))
		return NULL;
	memcpy(job, wanted, sizeof(*job));
	grant_of(job)->granted = grant_of(job)->counted = 0;
	ledger->places_used = MOST(ledger->places_used, (uint64_t)(job - ledger->jobs) + 1);
	ledger->changes++;
	return job;
}

/* Gives the job's place. If it has none, one is made if `wanted` has been read from the controller. */
struct job *join_ledger(const struct job *wanted)
{
	struct job *job;

	if (!lock_ledger(true))
		return NULL;
	if (free_ended_places() || (wanted->booking && !ledger->has_lent)) {
		ledger->has_lent |= wanted->booking > 0;
		measure_room();
	}
	if ((job = place_of(wanted)) || (wanted->request && (job = new_place(wanted)))) {
		set_lock(own = job, F_RDLCK, false);
		job->ask_at = 0;
		take_request(job);
	}
	unlock_ledger();
	return job;
}

void leave_ledger(struct job *job)
{
	own = NULL;
	set_lock(job, F_UNLCK, false);
	set_lock((char *)job + 1, F_UNLCK, false);
	update_ledger();
}
