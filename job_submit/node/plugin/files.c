/* The small files of /proc and of cgroups. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

static int open_in(const char *directory, const char *name, int flags)
{
	char path[2 * PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", directory, name);
	return open(path, flags | O_CLOEXEC);
}

bool write_text(const char *directory, const char *name, const char *text)
{
	int file = open_in(directory, name, O_WRONLY);
	bool written = file >= 0 && write(file, text, strlen(text)) >= 0;
	int cause = errno;

	if (file >= 0)
		close(file);
	errno = cause;
	return written;
}

bool write_number(const char *directory, const char *name, uint64_t value)
{
	char text[32];

	snprintf(text, sizeof(text), "%" PRIu64, value);
	return write_text(directory, name, text);
}

/* Gives a newline and then the file's text, so that a key that starts with a newline also matches the first line. */
void read_text(const char *directory, const char *name, char *text, size_t size)
{
	int file = open_in(directory, name, O_RDONLY);
	ssize_t count = file < 0 ? 0 : read(file, text + 1, size - 2);

	text[0] = '\n';
	text[1 + MOST(count, 0)] = '\0';
	if (file >= 0)
		close(file);
}

/* 0 if there is none. */
uint64_t number_after(const char *text, const char *key)
{
	const char *found = strstr(text, key);

	return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

uint64_t read_number(const char *directory, const char *name, const char *key)
{
	char text[4096];

	read_text(directory, name, text, sizeof(text));
	return number_after(text, key);
}

/* For a list of processes or threads. */
void for_each_id(const char *directory, const char *name, void (*visit)(pid_t))
{
	FILE *list = fdopen(open_in(directory, name, O_RDONLY), "r");
	pid_t id;

	while (list && fscanf(list, "%d", &id) == 1)
		visit(id);
	if (list)
		fclose(list);
}
