// Builds the rows that a model reads, and scores a whole ladder of them in one walk of each tree.

#include "buffers.h"

// These follow inputs.py. A change that it does not share fails the checks of size.
enum { RUNGS = 24, KEYS = 6, WINDOW_RUNS = 16, DISTANCES = 33, CONTEXT = 41 };
enum { MARGINS = 2, RISING = DISTANCES + MARGINS + KEYS, COLUMNS = RISING + CONTEXT };
enum { TERMS = 2 * (DISTANCES + MARGINS) + KEYS + 1 };
enum { NEAREST_MAX = 2 };                               // among the distances
enum { UPPER_SPREAD, SPREAD, NEAREST_COUNT, KEY_COUNTS };  // in the context
// Also built for wider vectors, which are used where the processor has them. The results are the same.
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif
static const float RECENCY = 0.85f;

typedef struct { float ladder[RUNGS], levels[DISTANCES], context[CONTEXT], windows[KEYS][WINDOW_RUNS]; } Inputs;
typedef float Column[RUNGS];

// A child is the index of a later node, or the complement of an index among the leaves.
typedef struct { int16_t column, missing_goes_left; float threshold; int32_t left, right; } Node;
typedef struct { const Node *nodes; const float *leaves; const int32_t *roots; Py_ssize_t count; } Forest;

WIDE static void fill_columns(Column *restrict columns, const Inputs *restrict job, const float *restrict x) {
    for (int level = 0; level < DISTANCES; level++)
        for (int rung = 0; rung < RUNGS; rung++) columns[level][rung] = x[rung] - job->levels[level];
    float upper_spread = job->context[UPPER_SPREAD] + 0.02f;
    float spread = (job->context[SPREAD] + 0.02f) / sqrtf(job->context[NEAREST_COUNT] + 0.5f);
    for (int rung = 0; rung < RUNGS; rung++) {
        columns[DISTANCES][rung] = columns[NEAREST_MAX][rung] / upper_spread;
        columns[DISTANCES + 1][rung] = columns[NEAREST_MAX][rung] / spread;
    }
    // The share of each key's runs that would have fitted, newer ones counting for more, drawn towards a half.
    for (int key = 0; key < KEYS; key++) {
        float *fitted = columns[DISTANCES + MARGINS + key], weight = 1, total = 0.5f;
        for (int rung = 0; rung < RUNGS; rung++) fitted[rung] = 0.25f;
        for (int run = 0; run < WINDOW_RUNS && run < job->context[KEY_COUNTS + key]; run++, weight *= RECENCY) {
            for (int rung = 0; rung < RUNGS; rung++) fitted[rung] += job->windows[key][run] <= x[rung] ? weight : 0;
            total += weight;
        }
        for (int rung = 0; rung < RUNGS; rung++) fitted[rung] /= total;
    }
    for (int column = 0; column < CONTEXT; column++)
        for (int rung = 0; rung < RUNGS; rung++) columns[RISING + column][rung] = job->context[column];
}

// Close to tanh, and cheap enough to vectorise. What is unknown counts as 0.
static inline float squashed(float x) {
    x = x == x ? x : 0;
    x = x < 3 ? x : 3;
    x = x > -3 ? x : -3;
    return x * (27 + x * x) / (27 + 9 * x * x);
}

// The baseline's terms: each distance on a fine and on a coarse scale, half the log odds of each share, and 1.
WIDE static void fill_terms(Column *restrict terms, const Column *restrict columns) {
    enum { SCALED = DISTANCES + MARGINS };
    for (int column = 0; column < SCALED; column++)
        for (int rung = 0; rung < RUNGS; rung++) {
            terms[column][rung] = squashed(3 * columns[column][rung]);
            terms[SCALED + column][rung] = 1.5f * squashed(columns[column][rung] * (1.0f / 3));
        }
    for (int column = SCALED; column < RISING; column++)
        for (int rung = 0; rung < RUNGS; rung++) {
            float share = columns[column][rung], *term = &terms[SCALED + column][rung];
            *term = rung && share == columns[column][rung - 1] ? term[-1] : 0.5f * logf(share / (1 - share));
        }
    for (int rung = 0; rung < RUNGS; rung++) terms[TERMS - 1][rung] = 1;
}

// No column falls along a ladder, so a node sends the lower rungs left and the rest right.
static void walk(const Forest *forest, int32_t at, const float *columns, int stride, int from, int to, float *sums) {
    while (at >= 0) {
        const Node *node = &forest->nodes[at];
        const float *values = columns + node->column * stride;
        if (values[to - 1] <= node->threshold) {
            at = node->left;
        } else if (values[from] <= node->threshold) {
            int split = from + 1;
            while (values[split] <= node->threshold) split++;
            walk(forest, node->left, columns, stride, from, split, sums);
            at = node->right, from = split;
        } else {
            at = isnan(values[from]) && node->missing_goes_left ? node->left : node->right;
        }
    }
    for (; from < to; from++) sums[from] += forest->leaves[~at];
}

// trees.py has checked every index in these.
static Forest forest_of(const Py_buffer *nodes, const Py_buffer *leaves, const Py_buffer *roots) {
    return (Forest){nodes->buf, leaves->buf, roots->buf, COUNT(*roots, int32_t)};
}

static PyObject *rows_and_terms(PyObject *self, PyObject *args) {
    BUFFER(inputs);
    BUFFER(limits);
    Py_ssize_t each;
    if (!PyArg_ParseTuple(args, "y*y*n", &inputs, &limits, &each)) return NULL;
    Py_ssize_t jobs = COUNT(inputs, Inputs);
    REQUIRE(inputs.len % sizeof(Inputs) == 0 && each >= 0 && each <= RUNGS && COUNT(limits, float) == jobs * each,
            "the inputs have the wrong size");
    PyObject *row_bytes, *term_bytes = NULL;
    float *row = new_floats(&row_bytes, jobs * each * COLUMNS);
    float *term = row ? new_floats(&term_bytes, jobs * each * TERMS) : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t job = 0; term && job < jobs; job++) {
        Column columns[COLUMNS], terms[TERMS], x = {0};
        memcpy(x, (const float *)limits.buf + job * each, each * sizeof(float));
        fill_columns(columns, (const Inputs *)inputs.buf + job, x);
        fill_terms(terms, columns);
        for (int rung = 0; rung < each; rung++) {
            for (int column = 0; column < COLUMNS; column++) *row++ = columns[column][rung];
            for (int column = 0; column < TERMS; column++) *term++ = terms[column][rung];
        }
    }
    Py_END_ALLOW_THREADS
    return Py_BuildValue("NN", row_bytes, term_bytes);
}

WIDE static PyObject *outlooks(PyObject *self, PyObject *args) {
    BUFFER(inputs);
    BUFFER(weights);
    BUFFER(nodes);
    BUFFER(leaves);
    BUFFER(roots);
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*", &inputs, &weights, &nodes, &leaves, &roots)) return NULL;
    REQUIRE(inputs.len % sizeof(Inputs) == 0 && COUNT(weights, float) == TERMS, "the inputs have the wrong size");
    Forest forest = forest_of(&nodes, &leaves, &roots);
    const Inputs *job = inputs.buf, *end = job + COUNT(inputs, Inputs);
    PyObject *result;
    for (float *out = new_floats(&result, (end - job) * 2 * RUNGS); out && job < end; job++, out += 2 * RUNGS) {
        Column columns[COLUMNS], terms[TERMS], log_odds = {0};
        fill_columns(columns, job, job->ladder);
        fill_terms(terms, columns);
        for (int term = 0; term < TERMS; term++)
            for (int rung = 0; rung < RUNGS; rung++)
                log_odds[rung] += ((const float *)weights.buf)[term] * terms[term][rung];
        for (Py_ssize_t tree = 0; tree < forest.count; tree++)
            walk(&forest, forest.roots[tree], columns[0], RUNGS, 0, RUNGS, log_odds);
        // A higher limit is never likelier to be exceeded. Where the baseline says so, the higher chance counts.
        float highest = -INFINITY;
        for (int rung = RUNGS - 1; rung >= 0; rung--) {
            highest = log_odds[rung] > highest ? log_odds[rung] : highest;
            out[rung] = expf(job->ladder[rung]);
            out[RUNGS + rung] = 1 / (1 + expf(-highest));
        }
    }
    return result;
}

static PyObject *scores(PyObject *self, PyObject *args) {
    BUFFER(rows);
    BUFFER(nodes);
    BUFFER(leaves);
    BUFFER(roots);
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*ny*y*y*", &rows, &width, &nodes, &leaves, &roots)) return NULL;
    REQUIRE(width > 0 && COUNT(rows, float) % width == 0, "the rows have the wrong size");
    Forest forest = forest_of(&nodes, &leaves, &roots);
    Py_ssize_t count = COUNT(rows, float) / width;
    PyObject *result;
    float *sums = new_floats(&result, count);
    for (Py_ssize_t row = 0; sums && row < count; row++) {
        sums[row] = 0;
        for (Py_ssize_t tree = 0; tree < forest.count; tree++)
            walk(&forest, forest.roots[tree], (const float *)rows.buf + row * width, 1, 0, 1, &sums[row]);
    }
    return result;
}

MODULE(_scoring, FUNCTION(rows_and_terms), FUNCTION(outlooks), FUNCTION(scores))
