/*
 * Adds --predict-time to sbatch and srun: hands the command line to `slurmfit predict`, and submits nothing.
 *
 * plugstack.conf:  optional /usr/lib/slurmfit/predict_time.so [command=PATH] [config=FILE]
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(slurmfit, 1)

#define MAX_WORDS 4096

static char *command = "slurmfit";
static char *config;

static void fail(const char *what)
{
	fprintf(stderr, "slurmfit: --predict-time cannot use %s: %s. Tell your admin.\n", what, strerror(errno));
	exit(1);
}

static int predict(int value, const char *argument, int remote)
{
	static char *words[MAX_WORDS];
	int count = 0;
	size_t size = 0;
	char *word = NULL;
	FILE *cmdline;

	(void)value;
	(void)argument;
	if (remote)
		return 0;

	words[count++] = command;
	if (config) {
		words[count++] = "--config";
		words[count++] = config;
	}
	words[count++] = "predict";
	if (strcmp(program_invocation_short_name, "sbatch"))
		words[count++] = "--srun";
	words[count++] = "--";

	/* SPANK gives a plugin no argv. The first word is the program's name. */
	if (!(cmdline = fopen("/proc/self/cmdline", "re")) || getdelim(&word, &size, '\0', cmdline) < 0)
		fail("/proc/self/cmdline");
	/* Options come first, so what a very long line loses is only the job's own arguments. */
	for (word = NULL; count < MAX_WORDS - 1 && getdelim(&word, &size, '\0', cmdline) >= 0; word = NULL)
		words[count++] = word;

	execvp(command, words);
	fail(command);
	return -1;
}

static struct spank_option option = {
	"predict-time", NULL, "Print what the job is likely to use, and submit nothing.", 0, 0, predict,
};

int slurm_spank_init(spank_t spank, int count, char **settings)
{
	if (spank_context() != S_CTX_LOCAL && spank_context() != S_CTX_ALLOCATOR)
		return ESPANK_SUCCESS;
	for (int index = 0; index < count; index++) {
		if (!strncmp(settings[index], "command=", 8))
			command = settings[index] + 8;
		else if (!strncmp(settings[index], "config=", 7))
			config = settings[index] + 7;
	}
	return spank_option_register(spank, &option);
}
