/*
 * The file in which a node's slurmd, slurmstepds and agent keep account of its memory. agent/ledger.py reads it too.
 *
 * Sizes are in bytes unless they are named otherwise. Times are milliseconds of CLOCK_MONOTONIC, and 0 is never.
 * Places and grants change only under the lock on the first byte. Single numbers are read and written without it.
 */
#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#define LEDGER_DIRECTORY "/run/slurmfit-loans"
/* Changes with the layout, so that no program reads a file that it does not understand. */
#define LEDGER_SUFFIX ".1"
#define PLACES 2048
#define NAME_SIZE 256

typedef _Atomic uint64_t number;

struct grant {
	/* What the job may hold. 0 until it may begin. */
	number granted;
	/* What is set aside for it, which is more until its steps have seen a lower grant. */
	number counted;
};

enum pause { NOT_PAUSED, PAUSED_BY_US, PAUSED_BY_OTHERS };

struct job {
	/* The agent reads these. job_id is 0 in a free place, and booking is 0 unless the job borrows. */
	number job_id, request, booking, held, shared, margin, waiting_since, spans_nodes;
	/* The session of its script, and that of the sbatch or srun which submitted it. */
	number session, submitted_from;

	number user_id, job_mib, cpus, cgroup_inode;
	/* The marker's figures, for a node or for a CPU. booked_mib is 0 if the job has no loan. */
	number requested_mib, booked_mib, per_cpu;
	number marked_lent, marked_over;
	/* It has had a batch or extern step here, so it ends with its last step. Any other is asked about at ask_at. */
	number ends_with_steps, ask_at;
	number pause, paused_at;
	/* How long it has been held with its clock running, less what it has been given back. */
	_Atomic int64_t owed_ms;
	/* As scontrol names it. */
	char name[56];
	/* The least to which Slurm can shrink a borrower that has --mem-update, and 0 for any other job. */
	number least_booked_mib;
};

struct ledger {
	union {
		struct {
			/* The agent reads these. `changes` counts what the plugin does to places and grants. */
			number agent_at, room, changes, places_used;
			char node[NAME_SIZE], mount_point[NAME_SIZE];

			/* These two are 0 until the controller has first answered. */
			number real_mib, reserved_mib;
			number slurmd_at, closed_until, has_lent, v1;
			char all_jobs[4096];
		};
		char header[8192];
	};
	struct grant grants[PLACES];
	struct job jobs[PLACES];
};

static_assert(sizeof(struct job) == 256 && offsetof(struct ledger, grants) == 8192, "the agent knows this layout");
