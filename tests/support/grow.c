/* grow HOW MIB SECONDS: takes that much memory as fast as it can, holds it, and exits with 1 if any call fell short. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB (1 << 20)
#define BY(name) !strcmp(arguments[1], name)

int main(int count, char **arguments)
{
	size_t size = (size_t)atoi(arguments[2]) * MIB;
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (BY("populate") ? MAP_POPULATE : 0), -1, 0);
	int shared = memfd_create("grow", 0), zeros = open("/dev/zero", O_RDONLY);
	int failed = memory == MAP_FAILED || (BY("fallocate") && posix_fallocate(shared, 0, size));

	for (size_t at = 0; !failed && at < size; at += MIB) {
		if (BY("write"))
			failed = write(shared, memory, MIB) != MIB;
		/* A read of /dev/zero is cut short by any stop, as by Ctrl-Z. */
		for (ssize_t done = 0, part; BY("read") && !failed && done < MIB; done += part)
			failed = (part = read(zeros, memory + at + done, MIB - done)) <= 0;
		if (BY("touch") || BY("populate"))
			memset(memory + at, 1, MIB);
	}
	if (failed)
		perror(arguments[1]);
	usleep(atof(arguments[3]) * 1e6);
	return failed;
}
