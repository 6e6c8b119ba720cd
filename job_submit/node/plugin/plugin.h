/* What the plugin's files share. spank.c says how they fit together. */
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#define MIB ((uint64_t)1 << 20)
/* slurmd sets this to the path of the state file, and each slurmstepd inherits it. No user can. */
#define STATE_VARIABLE "SLURMFIT_NODE_STATE"

/* slurmd and slurmstepd export this, but the public headers do not declare it. */
extern slurm_conf_t slurm_conf;

#pragma GCC visibility push(hidden)

/* The start of the state file. All 0 until the controller has first answered. */
struct node {
	uint64_t real_mib, reserved_mib;
};

/* limits.c */
struct settings {
	bool constrains_ram, constrains_swap;
	uint64_t min_ram_mib;
	double allowed_ram, allowed_swap, max_ram, max_swap;
};
struct limits {
	uint64_t hard, soft, with_swap;
};
struct settings read_settings(void);
bool can_lend(struct settings settings, struct node node);
struct limits limits_for(uint64_t mib, struct settings settings, struct node node);

/* cgroups.c */
struct kills {
	uint64_t all, at_own_limit;
};
void prepare_cgroups(void);
bool find_cgroups(void);
bool limit_step(struct limits limits);
bool limit_job(struct limits limits);
bool job_limit_is_above(struct limits limits);
bool limit_all_jobs(uint64_t bytes);
struct kills count_kills(void);
uint64_t job_use(void);
void score_processes(uint64_t oom_score_adj);
bool write_number(const char *directory, const char *name, uint64_t value);

/* loans.c */
struct loan {
	uint32_t job_id, user_id;
	uint64_t job_mib;
	/* The marker's figures. booked_mib is 0 if the job has no loan. */
	uint64_t requested_mib, booked_mib;
	/* The marker was read, and has `:lent`. */
	bool marked_lent;
	bool evicted;
};
struct node read_node(void);
void write_node(struct node node);
void find_loan(struct loan *loan, bool node_lends);
void report_kill(struct loan loan, bool at_own_limit);

/* announce.c */
void start_announcing(void);

/* ticker.c */
void start_ticker(void (*each_second)(void));
void stop_ticker(void);

#pragma GCC visibility pop
