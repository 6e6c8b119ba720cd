// Picks the best rung of each job's ladder. pricing.py explains the terms. Limits are multiples of the request.

#include "buffers.h"

enum { MOST_RUNGS = 64 };
typedef struct { const float *ladder, *chances; int rungs; } Outlook;
typedef struct { float limit, chance; } Choice;
typedef struct { float lowest, highest, most_chance, failure_cost; } MemoryTerms;
typedef struct { float lowest, highest, extension_cost, overrun_cost, haste, minute; } TimeTerms;

// A typical size and its chance for each interval: below the first rung, between rungs, and above the last.
static void fill_distribution(Outlook outlook, float *sizes, float *chances) {
    // Use below the lowest rung is taken to lie a factor e under it.
    sizes[0] = outlook.ladder[0] / (float)M_E;
    chances[0] = 1 - outlook.chances[0];
    for (int rung = 0; rung < outlook.rungs; rung++) {
        int is_top = rung == outlook.rungs - 1;
        sizes[rung + 1] = sqrtf(outlook.ladder[rung] * outlook.ladder[rung + !is_top]);
        chances[rung + 1] = outlook.chances[rung] - (is_top ? 0 : outlook.chances[rung + 1]);
    }
}

static void choose_mean(Outlook outlook, const void *no_terms, Choice *mean) {
    float sizes[MOST_RUNGS + 1], chances[MOST_RUNGS + 1];
    fill_distribution(outlook, sizes, chances);
    *mean = (Choice){0, NAN};
    for (int interval = 0; interval <= outlook.rungs; interval++) mean->limit += sizes[interval] * chances[interval];
}

// The least of limit + chance x cost. The request itself has no risk.
static void choose_memory(Outlook outlook, const MemoryTerms *terms, Choice *best) {
    float least_cost = 1;
    *best = (Choice){1, 0};
    for (int rung = 0; rung < outlook.rungs; rung++) {
        float limit = fmaxf(outlook.ladder[rung], terms->lowest), chance = outlook.chances[rung];
        float cost = limit + chance * terms->failure_cost;
        if (limit <= terms->highest && chance <= terms->most_chance && cost < least_cost)
            least_cost = cost, *best = (Choice){limit, chance};
    }
}

static void choose_time(Outlook outlook, const TimeTerms *terms, Choice *best) {
    float sizes[MOST_RUNGS + 1], chances[MOST_RUNGS + 1], brevity = 0, most_worth = -INFINITY;
    fill_distribution(outlook, sizes, chances);
    for (int interval = 0; interval <= outlook.rungs; interval++)
        brevity += chances[interval] * fminf(1, terms->minute / sizes[interval]);
    *best = (Choice){1, 0};
    for (int rung = 0; rung <= outlook.rungs; rung++) {
        Choice option = {rung < outlook.rungs ? fmaxf(outlook.ladder[rung], terms->lowest) : 1, 0};
        if (option.limit <= terms->highest && option.limit < 1) option.chance = outlook.chances[rung];
        else option.limit = 1;
        float worth = -terms->extension_cost * option.chance - terms->haste * brevity * logf(option.limit);
        for (int interval = 0; interval <= outlook.rungs; interval++) {
            float size = sizes[interval], over = size - option.limit;
            float outcome = over > 0 ? option.limit / size - terms->overrun_cost * over : size / option.limit;
            worth += chances[interval] * outcome;
        }
        if (worth > most_worth) most_worth = worth, *best = option;
        if (option.limit == 1) break;
    }
}

typedef void Chooser(Outlook, const void *, Choice *);

static PyObject *for_each_job(PyObject *args, Chooser *choose, Py_ssize_t terms_size) {
    BUFFER(ladders);
    BUFFER(chances);
    BUFFER(terms);
    int rungs;
    if (!PyArg_ParseTuple(args, "y*y*i|y*", &ladders, &chances, &rungs, &terms)) return NULL;
    Py_ssize_t jobs = rungs > 0 ? COUNT(ladders, float) / rungs : 0;
    REQUIRE(rungs <= MOST_RUNGS && ladders.len == chances.len && terms.len == jobs * terms_size, "the sizes differ");
    PyObject *result;
    Choice *choices = (Choice *)new_floats(&result, 2 * jobs);
    for (Py_ssize_t job = 0; choices && job < jobs; job++) {
        Outlook outlook = {(const float *)ladders.buf + job * rungs, (const float *)chances.buf + job * rungs, rungs};
        choose(outlook, (const char *)terms.buf + job * terms_size, &choices[job]);
    }
    return result;
}

static PyObject *means(PyObject *self, PyObject *args) { return for_each_job(args, choose_mean, 0); }

static PyObject *memory_caps(PyObject *self, PyObject *args) {
    return for_each_job(args, (Chooser *)choose_memory, sizeof(MemoryTerms));
}

static PyObject *time_caps(PyObject *self, PyObject *args) {
    return for_each_job(args, (Chooser *)choose_time, sizeof(TimeTerms));
}

MODULE(_choice, FUNCTION(means), FUNCTION(memory_caps), FUNCTION(time_caps))
