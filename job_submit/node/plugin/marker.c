#include <string.h>

#include "marker.h"

#define DIGITS "0123456789"
#define HEX DIGITS "abcdef"

/* Each of these returns the text after what it matched, or NULL. Each takes NULL too, so that they chain. */

static const char *word(const char *text, const char *expected)
{
	return text && !strncmp(text, expected, strlen(expected)) ? text + strlen(expected) : NULL;
}

static const char *characters(const char *text, const char *allowed, size_t count)
{
	return text && strspn(text, allowed) >= count ? text + count : NULL;
}

static const char *number(const char *text, size_t most_digits, uint64_t *value)
{
	if (!characters(text, DIGITS, 1))
		return NULL;
	for (*value = 0; most_digits-- && characters(text, DIGITS, 1); text++)
		*value = *value * 10 + (uint64_t)(*text - '0');
	return text;
}

static const char *positive(const char *text, size_t most_digits, uint64_t *value)
{
	return word(text, "0") ? NULL : number(text, most_digits, value);
}

static const char *minutes_part(const char *text, const char *name, uint64_t *requested)
{
	uint64_t unused;

	return positive(word(number(word(text, name), 7, requested), "-"), 7, &unused);
}

static const char *after_family(const char *text)
{
	text = characters(word(text, "slurmfit:"), HEX, 18);
	return characters(characters(word(text, ":"), "01234567", 1), HEX, 15);
}

bool find_marker(const char *text, struct marker *marker)
{
	const char *at = NULL, *form, *next;
	uint64_t requested = 0, booked = 0, unused;

	*marker = (struct marker){0};
	for (next = text; next && *next && !(at = after_family(next)); next++)
		;
	if (!at)
		return false;
	form = number(word(at, ":m"), 10, &requested);
	if ((next = positive(word(characters(form, "nc", 1), "-"), 10, &booked))) {
		*marker = (struct marker){.requested_mib = requested, .booked_mib = booked, .per_cpu = *form == 'c'};
		at = next;
	}
	if ((next = minutes_part(at, ":t", &requested))) {
		marker->requested_minutes = requested;
		at = next;
	}
	if ((next = minutes_part(at, ":p", &unused)))
		at = next;
	if ((next = characters(positive(word(at, ":l"), 10, &unused), "nc", 1)))
		at = next;
	if ((marker->lent = (next = word(at, ":lent"))))
		at = next;
	marker->over = word(at, ":over");
	marker->over_at = (size_t)(at - text);
	return true;
}
