// Gathers one job's inputs from its keys' summaries. inputs.py holds the tables that say what goes where.

#include "buffers.h"

// What a stored number is measured from.
enum { NOTHING, MEMORY_REQUEST, TIME_REQUEST, NOW };
enum { MEMORY, TIME };
// If it needs any runs, a column comes from the narrowest key that has so many. Places are those of the first key.
typedef struct { int32_t place, runs_needed, count_place; } Source;
// A rung is a column's level, plus a step, plus a fraction of the way from the request down to a minute.
typedef struct { float column, step, descent; } Rung;

static PyObject *relative(PyObject *self, PyObject *args) {
    BUFFER(stored);
    BUFFER(origins);
    double request[NOW] = {0}, now;
    if (!PyArg_ParseTuple(args, "y*y*ddd", &stored, &origins, &request[MEMORY_REQUEST], &request[TIME_REQUEST], &now))
        return NULL;
    REQUIRE(COUNT(stored, float) == origins.len, "a summary has the wrong size");
    PyObject *result;
    float *features = new_floats(&result, origins.len);
    for (Py_ssize_t place = 0; features && place < origins.len; place++) {
        unsigned char origin = ((const unsigned char *)origins.buf)[place];
        if (origin < NOW) {
            features[place] = ((const float *)stored.buf)[place] - (float)request[origin];
        } else {
            uint32_t time = ((const uint32_t *)stored.buf)[place];
            features[place] = time ? time - now : NAN;
        }
    }
    return result;
}

static float feature_at(const Py_buffer *features, Py_ssize_t place) {
    return place >= 0 && place < COUNT(*features, float) ? ((const float *)features->buf)[place] : NAN;
}

static float gathered(const Py_buffer *features, Source source, const Py_buffer *narrow_first) {
    if (!source.runs_needed) return feature_at(features, source.place);
    int32_t offset = 0;
    for (Py_ssize_t key = 0; key < COUNT(*narrow_first, int32_t); key++) {
        offset = ((const int32_t *)narrow_first->buf)[key];
        if (feature_at(features, source.count_place + offset) >= source.runs_needed) break;
    }
    return feature_at(features, source.place + offset);
}

static PyObject *inputs(PyObject *self, PyObject *args) {
    BUFFER(features);
    BUFFER(sources);
    BUFFER(narrow_first);
    BUFFER(rungs);
    double minutes, top_of_memory;
    if (!PyArg_ParseTuple(args, "y*y*y*y*dd", &features, &sources, &narrow_first, &rungs, &minutes, &top_of_memory))
        return NULL;
    Py_ssize_t steps = COUNT(rungs, Rung) / 2, columns = COUNT(sources, Source) / 2, width = steps + columns;
    PyObject *result;
    float *row = new_floats(&result, 2 * width), log_minutes = log(minutes);
    const Source *source = sources.buf;
    const Rung *rung = rungs.buf;
    for (int resource = MEMORY; row && resource <= TIME; resource++, row += width) {
        for (Py_ssize_t column = steps; column < width; column++)
            row[column] = gathered(&features, *source++, &narrow_first);
        for (int step = 0; step < steps; step++, rung++) {
            float level = rung->column >= steps && rung->column < width ? row[(int)rung->column] : NAN;
            float x = level + rung->step;
            // Slurm counts whole minutes.
            if (resource == TIME) x = logf(ceilf(expf(x + (1 - rung->descent) * log_minutes) * 0.99999f) / minutes);
            // fminf also moves a rung with no level to the top.
            insert_in_order(row, step, fminf(x, resource == TIME ? 0 : top_of_memory));
        }
    }
    return result;
}

MODULE(_describe, FUNCTION(relative), FUNCTION(inputs))
