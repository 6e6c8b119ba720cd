/*
 * In slurmd: keeps one word in the node's Comment, which tells the controller what this node can do.
 *
 *   slurmfit_node=START,lends
 *   slurmfit_node=START,no_agent    a loan is safe here, but would wait for room for its whole request
 *   slurmfit_node=START,loaded      Slurm's configuration lacks the settings
 *
 * START is the node's SlurmdStartTime, so the word is void once a slurmd starts without the plugin.
 */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

#define WORD "slurmfit_node="
#define LOOK_EVERY_S 2
/* An admin may have replaced the comment, or the controller lost it. */
#define ASK_EVERY_S 600
#define AGENT_GONE_AFTER MINUTE
/* When every node starts or changes at once, about this many of them call in a second. */
#define CALLS_PER_SECOND 20
#define DEEPEST_INCLUDE 8

/* Slurm exports these, but the public headers do not declare them. Their results last as long as slurmd here. */
extern char *slurm_conf_get_nodename(const char *host);
extern char *slurm_conf_get_aliased_nodename(void);
extern char *slurm_conf_expand_slurmd_path(const char *path, const char *node, const char *host);
extern char *get_extra_conf_path(char *name);
extern int node_record_count __attribute__((weak));

static char host[HOST_NAME_MAX + 1], *node_name, *plugstack;
static time_t loaded_at;
static unsigned seconds;
static bool has_waited;
static struct thread ticker;

/* SPANK does not give slurmd's plugins the node's name, so this looks where slurmd does. */
static char *find_node_name(void)
{
	FILE *arguments = fopen("/proc/self/cmdline", "re");
	char *argument = NULL, *name = NULL;
	size_t size = 0;

	while (arguments && getdelim(&argument, &size, '\0', arguments) > 0) {
		size_t flags = *argument == '-' ? 1 + strspn(argument + 1, "bcDMsvZ") : 0;

		if (name && !*name)
			name = strdup(argument);
		else if (flags && argument[flags] == 'N')
			name = strdup(argument + flags + 1);
	}
	free(argument);
	if (arguments)
		fclose(arguments);
	if (name || (name = slurm_conf_get_nodename(host)) || (name = slurm_conf_get_aliased_nodename()) ||
	    (name = slurm_conf_get_nodename("localhost")))
		return name;
	return host;
}

/* Each step reads plugstack.conf anew, so the plugin can be taken out under a running slurmd. */
static bool names_plugin(const char *path, int depth)
{
	char line[PATH_MAX], first[16], second[PATH_MAX], pattern[2 * PATH_MAX];
	const char *slash = strrchr(path, '/');
	FILE *file = fopen(path, "re");
	bool found = false;
	glob_t included;

	while (file && !found && fgets(line, sizeof(line), file)) {
		if (sscanf(line, "%15s %4095s", first, second) != 2 || *first == '#')
			continue;
		if (strcmp(first, "include")) {
			found = strstr(second, PLUGIN_NAME) && (*second != '/' || !access(second, R_OK));
			continue;
		}
		snprintf(pattern, sizeof(pattern), "%.*s%s", slash && *second != '/' ? (int)(slash + 1 - path) : 0, path, second);
		if (depth < DEEPEST_INCLUDE && !glob(pattern, 0, NULL, &included)) {
			for (size_t index = 0; !found && index < included.gl_pathc; index++)
				found = names_plugin(included.gl_pathv[index], depth + 1);
			globfree(&included);
		}
	}
	if (file)
		fclose(file);
	return found;
}

static const char *ability(void)
{
	if (!names_plugin(plugstack, 0))
		return "";
	if (!can_lend(read_settings()))
		return "loaded";
	return ledger->agent_at && since(ledger->agent_at) < AGENT_GONE_AFTER ? "lends" : "no_agent";
}

/* Replaces our word, or else adds it to the admin's text. With no state, takes it out. */
static bool set_word(const node_info_t *node, const char *state)
{
	const char *comment = node->comment ? node->comment : "", *old = strstr(comment, WORD);
	int kept = (int)(old ? (size_t)(old - comment) : strlen(comment));
	update_node_msg_t update;
	char word[80] = "";
	bool done;

	slurm_init_update_node_msg(&update);
	update.node_names = node_name;
	if (*state)
		snprintf(word, sizeof(word), "%s" WORD "%lld,%s", old || !*comment ? "" : " ", (long long)node->slurmd_start_time, state);
	else if (old && kept)
		kept--;
	if (asprintf(&update.comment, "%.*s%s%s", kept, comment, word, old ? strchrnul(old, ' ') : "") < 0)
		return false;
	done = !strcmp(update.comment, comment) || !slurm_update_node(&update);
	free(update.comment);
	return done;
}

/* Gives what was announced, or NULL if it has to be done again. */
static const char *announce(void)
{
	node_info_msg_t *answer = NULL;
	const char *state = NULL;

	if (!slurm_load_node_single(&answer, node_name, SHOW_ALL) && answer->record_count) {
		const node_info_t *node = answer->node_array;

		if (ledger)
			note_node_size(node);
		state = ability();
		/* Until this slurmd has registered, the controller has the start of the one before. */
		if (!node->slurmd_start_time || !set_word(node, state) || node->slurmd_start_time < loaded_at)
			state = NULL;
	}
	slurm_free_node_info_msg(answer);
	return state;
}

static unsigned random_delay_s(void)
{
	return (unsigned)random_below(1 + (&node_record_count ? (uint64_t)node_record_count / CALLS_PER_SECOND : 0));
}

static uint64_t each_second(void)
{
	static const char *announced;
	static unsigned due, wait = 1;

	/* An older slurmd forks within this time, and has not yet counted the cluster's nodes. */
	if (!has_waited) {
		has_waited = true;
		return SECOND;
	}
	if (ledger && !seconds)
		strcpy(ledger->mount_point, read_settings().mount_point);
	if (ledger)
		close_while_jobs_wait();
	if (!seconds++ || (announced && seconds % LOOK_EVERY_S == 0 && strcmp(announced, ability()))) {
		due = seconds + random_delay_s();
		announced = NULL;
	}
	if (seconds >= due) {
		announced = announce();
		due = seconds + (announced ? ASK_EVERY_S : wait) + random_delay_s();
		wait = announced ? 1 : wait < ASK_EVERY_S / 10 ? 2 * wait : wait;
	}
	return SECOND;
}

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0)
/* An older slurmd loads its plugins and then forks to become a daemon, which leaves the thread behind. */
static void follow_daemon(void)
{
	if (!seconds) {
		has_waited = false;
		start_thread(&ticker, each_second);
	}
}
#endif

/* It is named after SlurmdSpoolDir, which no two slurmds on a host share. */
static void make_ledger(void)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), LEDGER_DIRECTORY "%s" LEDGER_SUFFIX,
		 slurm_conf_expand_slurmd_path(slurm_conf.slurmd_spooldir, node_name, host));
	for (char *slash = path + sizeof(LEDGER_DIRECTORY); (slash = strchr(slash, '/'));)
		*slash = '-';
	mkdir(LEDGER_DIRECTORY, 0700);
	setenv(LEDGER_VARIABLE, path, 1);
	if (open_ledger())
		snprintf(ledger->node, NAME_SIZE, "%s", node_name);
	else
		slurm_error("slurmfit: cannot make %s, so this node does not lend: %m", path);
}

void stop_announcing(void)
{
	stop_thread(&ticker);
}

void start_announcing(void)
{
	loaded_at = time(NULL);
	gethostname(host, sizeof(host) - 1);
	*strchrnul(host, '.') = '\0';
	node_name = find_node_name();
	plugstack = slurm_conf.plugstack ? strdup(slurm_conf.plugstack) : get_extra_conf_path("plugstack.conf");
	make_ledger();
	write_lifted_limits();
	start_thread(&ticker, each_second);
#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0)
	pthread_atfork(NULL, NULL, follow_daemon);
#endif
}
