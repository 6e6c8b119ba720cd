/*
 * In slurmd: keeps one word in the node's Comment, which tells the controller what this node can do.
 *
 *   slurmfit_node=START,lends    or, while cgroup.conf lacks the settings,    slurmfit_node=START,loaded
 *
 * START is the node's SlurmdStartTime, so the word is void once a slurmd starts without the plugin.
 */
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

#define WORD "slurmfit_node="
#define LOOK_EVERY_S 5
/* An admin may have replaced the comment, or the controller lost it. */
#define ASK_EVERY_S 600
#define DEEPEST_INCLUDE 8

/* Slurm exports these, but the public headers do not declare them. Their results last as long as slurmd here. */
extern char *slurm_conf_get_nodename(const char *host);
extern char *slurm_conf_get_aliased_nodename(void);
extern char *slurm_conf_expand_slurmd_path(const char *path, const char *node, const char *host);
extern char *get_extra_conf_path(char *name);

static char host[HOST_NAME_MAX + 1], *node_name, *plugstack;
static time_t loaded_at;
static unsigned seconds;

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
	return !names_plugin(plugstack, 0) ? "removed" : can_lend(read_settings(), read_node()) ? "lends" : "loaded";
}

/* Replaces our word, or else adds it to the admin's text. */
static bool set_word(const node_info_t *node, const char *state)
{
	const char *comment = node->comment ? node->comment : "", *old = strstr(comment, WORD);
	update_node_msg_t update;
	bool done;

	slurm_init_update_node_msg(&update);
	update.node_names = node_name;
	if (asprintf(&update.comment, "%.*s%s" WORD "%lld,%s%s", (int)(old ? (size_t)(old - comment) : strlen(comment)),
		     comment, old || !*comment ? "" : " ", (long long)node->slurmd_start_time, state,
		     old ? strchrnul(old, ' ') : "") < 0)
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

		write_node((struct node){.real_mib = node->real_memory, .reserved_mib = node->mem_spec_limit});
		state = ability();
		/* Until this slurmd has registered, the controller has the start of the one before. */
		if (!node->slurmd_start_time || !set_word(node, state) || node->slurmd_start_time < loaded_at)
			state = NULL;
	}
	slurm_free_node_info_msg(answer);
	return state;
}

static void each_second(void)
{
	static const char *announced;
	static unsigned due, wait = 1;

	if (++seconds < due && !(announced && seconds % LOOK_EVERY_S == 0 && strcmp(announced, ability())))
		return;
	announced = announce();
	due = seconds + (announced ? ASK_EVERY_S : wait);
	wait = announced ? 1 : wait < ASK_EVERY_S / 10 ? 2 * wait : wait;
}

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0)
/* An older slurmd loads its plugins and then forks to become a daemon, which leaves the thread behind. */
static void follow_daemon(void)
{
	if (!seconds)
		start_ticker(each_second);
}
#endif

void start_announcing(void)
{
	char path[PATH_MAX];

	loaded_at = time(NULL);
	gethostname(host, sizeof(host) - 1);
	*strchrnul(host, '.') = '\0';
	node_name = find_node_name();
	plugstack = slurm_conf.plugstack ? strdup(slurm_conf.plugstack) : get_extra_conf_path("plugstack.conf");
	snprintf(path, sizeof(path), "%s/slurmfit-loans",
		 slurm_conf_expand_slurmd_path(slurm_conf.slurmd_spooldir, node_name, host));
	setenv(STATE_VARIABLE, path, 1);
	start_ticker(each_second);
#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0)
	pthread_atfork(NULL, NULL, follow_daemon);
#endif
}
