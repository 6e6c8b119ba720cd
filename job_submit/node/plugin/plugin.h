/* What the plugin's files share. spank.c says how they fit together. */
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "ledger.h"

#define MIB ((uint64_t)1 << 20)
#define SECOND 1000
#define MINUTE (60 * SECOND)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
/* slurmd sets this to the path of the ledger, and each slurmstepd inherits it. No user can. */
#define LEDGER_VARIABLE "SLURMFIT_LEDGER"

/* slurmd and slurmstepd export this, but the public headers do not declare it. */
extern slurm_conf_t slurm_conf;

/* What a spank_t points to. It is private to Slurm, and the same from 22.05 to 26.05. */
struct handle {
	int magic;
	void *plugin;
	int phase;
	void *step, *task, *stack;
};

#pragma GCC visibility push(hidden)

/* limits.c */
struct settings {
	bool constrains_ram, constrains_swap, can_freeze;
	uint64_t min_ram_mib;
	double allowed_ram, allowed_swap, max_ram, max_swap;
	char mount_point[NAME_SIZE];
};
struct limits {
	uint64_t hard, soft, with_swap;
};
struct settings read_settings(void);
bool can_lend(struct settings settings);
bool has_no_limits(struct settings settings);
struct limits limits_for(uint64_t mib, struct settings settings);

/* lift.c */
void write_lifted_limits(void);
bool can_lift(void);
bool lift_slurms_limits(void);

/* files.c */
bool write_text(const char *directory, const char *name, const char *text);
bool write_number(const char *directory, const char *name, uint64_t value);
void read_text(const char *directory, const char *name, char *text, size_t size);
uint64_t number_after(const char *text, const char *key);
uint64_t read_number(const char *directory, const char *name, const char *key);
void for_each_id(const char *directory, const char *name, void (*visit)(pid_t));

/* cgroups.c */
struct cgroups {
	bool v1;
	char job[PATH_MAX], step[PATH_MAX], freezer[PATH_MAX];
};
struct use {
	uint64_t held, shared, charged;
};
extern struct cgroups cgroups;
bool find_cgroup(pid_t thread, const char *v1_controller, char *path, char *mount);
bool find_cgroups(void);
bool limit_step(struct limits limits);
bool limit_job(struct limits limits);
bool job_limit_is_above(struct limits limits);
struct use use_of(const char *directory);
size_t refresh_statistics(void);
uint64_t unclaimed_bytes(void);
uint64_t count_kills(void);
void for_each_process(void (*visit)(pid_t));

/* ledger.c */
extern struct ledger *ledger;
bool open_ledger(void);
void close_ledger(void);
bool lock_ledger(bool wait);
void unlock_ledger(void);
struct job *join_ledger(const struct job *wanted);
void leave_ledger(struct job *job);
bool has_steps(const struct job *job);
bool take_charge_of(const struct job *job);
void update_ledger(void);
uint64_t node_bytes(void);

/* grants.c */
struct grant *grant_of(const struct job *job);
bool may_run(const struct job *job);
void take_request(struct job *job);
void end_standstill(struct job *job);

/* hold.c */
bool prepare_hold(struct job *job, uint32_t tasks);
void start_hold(const struct limits *step_limits);
void wait_at_gate(void);
bool is_frozen(void);
void stop_hold(void);

/* brake.c */
void apply_brake(void);
void release_brake(uint64_t high);

/* launchers.c */
void thaw_launchers(void);
void return_launchers(void);

/* controller.c */
void note_node_size(const node_info_t *node);
void read_job(struct job *job, struct settings settings);
job_info_msg_t *load_job(const struct job *job);
bool update_job(const struct job *job, job_desc_msg_t *update);
void mark_over(const struct job *job);

/* pause.c */
void keep_clock(struct job *job);

/* closing.c */
void close_while_jobs_wait(void);

/* announce.c */
void start_announcing(void);
void stop_announcing(void);

/* steps.c */
uint64_t as_requested(const struct job *job, uint64_t mib);
void show_request(spank_t spank, const struct job *job, uint64_t step_mib);
void scale_srun_request(void);
uint64_t requested_for_step(spank_t spank, const struct job *job, uint64_t step_mib);

/* threads.c */
struct thread {
	pthread_t id;
	pid_t owner;
	sem_t wake;
	atomic_bool stops;
	/* Gives the milliseconds until its next turn. */
	uint64_t (*turn)(void);
};
void start_thread(struct thread *thread, uint64_t (*turn)(void));
void stop_thread(struct thread *thread);
uint64_t now_ms(void);
uint64_t since(uint64_t then_ms);
uint64_t random_below(uint64_t bound);

#pragma GCC visibility pop
