/* What a node needs of the marker in AdminComment. feature_store/marker.py defines the format. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct marker {
	/* From the `m` part. booked_mib is 0 if there is none. */
	uint64_t requested_mib, booked_mib;
	/* The owner's time limit, from the `t` part, or 0. */
	uint64_t requested_minutes;
	bool per_cpu, lent, over;
	/* Where in the text `:over` stands, or would stand. */
	size_t over_at;
};

__attribute__((visibility("hidden"))) bool find_marker(const char *text, struct marker *marker);
