// Picks the best rung of each job's ladder. pricing.py explains the terms. Limits are multiples of the request.

#include "buffers.h"

// As in inputs.py.
enum { RUNGS = 24 };
typedef struct { float ladder[RUNGS], chances[RUNGS]; } Outlook;
typedef struct { float limit, chance; } Choice;
typedef struct { float lowest, highest, most_chance, failure_cost; } MemoryTerms;
typedef struct { float lowest, highest, extension_cost, overrun_cost, haste, minute; } TimeTerms;

// A typical size and its chance for each interval: below the first rung, between rungs, and above the last.
static void fill_distribution(const Outlook *outlook, float *sizes, float *chances) {
    // Use below the lowest rung is taken to lie a factor e under it.
    sizes[0] = outlook->ladder[0] / (float)M_E;
    chances[0] = 1 - outlook->chances[0];
    for (int rung = 0; rung < RUNGS; rung++) {
        int is_top = rung == RUNGS - 1;
        sizes[rung + 1] = sqrtf(outlook->ladder[rung] * outlook->ladder[rung + !is_top]);
        chances[rung + 1] = outlook->chances[rung] - (is_top ? 0 : outlook->chances[rung + 1]);
    }
}

static void choose_mean(const Outlook *outlook, const void *no_terms, Choice *mean) {
    float sizes[RUNGS + 1], chances[RUNGS + 1];
    fill_distribution(outlook, sizes, chances);
    *mean = (Choice){0, NAN};
    for (int interval = 0; interval <= RUNGS; interval++) mean->limit += sizes[interval] * chances[interval];
}

// The least of limit + chance x cost. The request itself has no risk.
static void choose_memory(const Outlook *outlook, const MemoryTerms *terms, Choice *best) {
    float least_cost = 1;
    *best = (Choice){1, 0};
    for (int rung = 0; rung < RUNGS; rung++) {
        float limit = fmaxf(outlook->ladder[rung], terms->lowest), chance = outlook->chances[rung];
        float cost = limit + chance * terms->failure_cost;
        if (limit <= terms->highest && chance <= terms->most_chance && cost < least_cost)
            least_cost = cost, *best = (Choice){limit, chance};
    }
}

static void choose_time(const Outlook *outlook, const TimeTerms *terms, Choice *best) {
    float sizes[RUNGS + 1], chances[RUNGS + 1], brevity = 0, most_worth = -INFINITY;
    fill_distribution(outlook, sizes, chances);
    for (int interval = 0; interval <= RUNGS; interval++)
        brevity += chances[interval] * fminf(1, terms->minute / sizes[interval]);
    *best = (Choice){1, 0};
    for (int rung = 0; rung <= RUNGS; rung++) {
        Choice option = {rung < RUNGS ? fmaxf(outlook->ladder[rung], terms->lowest) : 1, 0};
        if (option.limit <= terms->highest && option.limit < 1) option.chance = outlook->chances[rung];
        else option.limit = 1;
        float worth = -terms->extension_cost * option.chance - terms->haste * brevity * logf(option.limit);
        for (int interval = 0; interval <= RUNGS; interval++) {
            float size = sizes[interval], over = size - option.limit;
            float outcome = over > 0 ? option.limit / size - terms->overrun_cost * over : size / option.limit;
            worth += chances[interval] * outcome;
        }
        if (worth > most_worth) most_worth = worth, *best = option;
        if (option.limit == 1) break;
    }
}

typedef void Chooser(const Outlook *, const void *, Choice *);

static PyObject *for_one_job(const Py_buffer *outlook, PyObject *tuple, Chooser *choose, Py_ssize_t terms_size) {
    float terms[sizeof(TimeTerms) / sizeof(float)];
    Py_ssize_t count = terms_size / sizeof(float);
    REQUIRE(outlook->len == sizeof(Outlook) && PyTuple_Size(tuple) == count, "the sizes differ");
    for (Py_ssize_t term = 0; term < count; term++) terms[term] = PyFloat_AsDouble(PyTuple_GetItem(tuple, term));
    if (PyErr_Occurred()) return NULL;
    Choice choice;
    choose(outlook->buf, terms, &choice);
    return Py_BuildValue("ff", choice.limit, choice.chance);
}

static PyObject *for_each_job(PyObject *args, Chooser *choose, Py_ssize_t terms_size) {
    BUFFER(outlooks);
    BUFFER(table);
    PyObject *terms, *result;
    if (!PyArg_ParseTuple(args, "y*O", &outlooks, &terms)) return NULL;
    if (PyTuple_Check(terms)) return for_one_job(&outlooks, terms, choose, terms_size);
    if (PyObject_GetBuffer(terms, &table, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t jobs = COUNT(outlooks, Outlook);
    REQUIRE(outlooks.len % sizeof(Outlook) == 0 && table.len == jobs * terms_size, "the sizes differ");
    Choice *choices = (Choice *)new_floats(&result, 2 * jobs);
    for (Py_ssize_t job = 0; choices && job < jobs; job++)
        choose((const Outlook *)outlooks.buf + job, (const char *)table.buf + job * terms_size, &choices[job]);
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
