// Gathers one job's inputs from its keys' summaries. inputs.py holds the tables that say what goes where.

#include "buffers.h"

// What a stored number is measured from.
enum { NOTHING, MEMORY_REQUEST, TIME_REQUEST, NOW };
enum { MEMORY, TIME };
// The top of the memory ladder, as a multiple of the request.
enum { LARGEST_RAISE = 2 };
// If it needs any runs, a column comes from the narrowest key that has so many. Places are those of the first key.
typedef struct { int32_t place, runs_needed, count_place; } Source;
// A rung is a column's level, plus a step, plus a fraction of the way from the request down to a minute.
typedef struct { float column, step, descent; } Rung;
// The numbers that follow the summaries in a job's vector of features.
typedef struct { float zero, minus_memory, minus_time, memory, time, cpus, memory_per_cpu; } JobNumbers;
typedef struct { const float *at; Py_ssize_t count; } Features;

static void fill_relative(float *features, const Py_buffer *stored, const unsigned char *origins, const double *from) {
    for (Py_ssize_t place = 0; place < COUNT(*stored, float); place++) {
        if (origins[place] < NOW) {
            features[place] = ((const float *)stored->buf)[place] - (float)from[origins[place]];
        } else {
            uint32_t time = ((const uint32_t *)stored->buf)[place];
            features[place] = time ? time - from[NOW] : NAN;
        }
    }
}

static float feature_at(Features features, Py_ssize_t place) {
    return place >= 0 && place < features.count ? features.at[place] : NAN;
}

static float gathered(Features features, Source source, const Py_buffer *narrow_first) {
    if (!source.runs_needed) return feature_at(features, source.place);
    int32_t offset = 0;
    for (Py_ssize_t key = 0; key < COUNT(*narrow_first, int32_t); key++) {
        offset = ((const int32_t *)narrow_first->buf)[key];
        if (feature_at(features, source.count_place + offset) >= source.runs_needed) break;
    }
    return feature_at(features, source.place + offset);
}

static void fill_ladder(float *row, Py_ssize_t width, const Rung *rung, int steps, int resource, double minutes) {
    float log_minutes = log(minutes), top = resource == TIME ? 0 : log(LARGEST_RAISE);
    for (int step = 0; step < steps; step++, rung++) {
        float level = rung->column >= steps && rung->column < width ? row[(int)rung->column] : NAN;
        float x = level + rung->step;
        // Slurm counts whole minutes.
        if (resource == TIME) x = logf(ceilf(expf(x + (1 - rung->descent) * log_minutes) * 0.99999f) / minutes);
        // fminf also moves a rung with no level to the top.
        insert_in_order(row, step, fminf(x, top));
    }
}

static PyObject *describe(PyObject *self, PyObject *args) {
    BUFFER(stored);
    BUFFER(origins);
    BUFFER(sources);
    BUFFER(narrow_first);
    BUFFER(rungs);
    double mib, seconds, cpus, now;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*dddd", &stored, &origins, &sources, &narrow_first, &rungs, &mib, &seconds,
                          &cpus, &now))
        return NULL;
    REQUIRE(stored.len == origins.len * (Py_ssize_t)sizeof(float), "a summary has the wrong size");
    Py_ssize_t count = origins.len + sizeof(JobNumbers) / sizeof(float);
    Py_ssize_t steps = COUNT(rungs, Rung) / 2, width = steps + COUNT(sources, Source) / 2;
    PyObject *vector, *rows[2] = {NULL, NULL};
    float *features = new_floats(&vector, count);
    if (!features) return NULL;

    double memory = log(mib), time = log(seconds);
    fill_relative(features, &stored, origins.buf, (double[]){0, memory, time, now});
    *(JobNumbers *)(features + origins.len) =
        (JobNumbers){0, -memory, -time, memory, time, log(cpus), memory - log(cpus)};
    const Source *source = sources.buf;
    float *row;
    for (int resource = MEMORY; resource <= TIME && (row = new_floats(&rows[resource], width)); resource++) {
        for (Py_ssize_t column = steps; column < width; column++)
            row[column] = gathered((Features){features, count}, *source++, &narrow_first);
        fill_ladder(row, width, (const Rung *)rungs.buf + resource * steps, steps, resource, seconds / 60);
    }
    return Py_BuildValue("NNN", vector, rows[MEMORY], rows[TIME]);
}

MODULE(_describe, FUNCTION(describe))
