/* For each text on standard input, ended by a NUL, prints a line with what the plugin's parser finds in it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "marker.h"

int main(void)
{
	char *line = NULL;
	size_t size = 0;
	struct marker marker;

	while (getdelim(&line, &size, '\0', stdin) > 0) {
		/* A copy of the exact size, so that the sanitizer sees any read past its end. */
		char *text = strdup(line);

		if (find_marker(text, &marker))
			printf("%" PRIu64 " %" PRIu64 " %d %d %d %zu", marker.requested_mib, marker.booked_mib,
			       marker.per_cpu, marker.lent, marker.over, marker.over_at);
		puts("");
		fflush(stdout);
		free(text);
	}
	free(line);
	return 0;
}
