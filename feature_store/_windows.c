// Merges runs into a key's window, and summarises a window. features.py describes both, and packs the entries.

#include "buffers.h"

enum { WINDOW_RUNS = 16, LATEST_RUNS = 4, FAILURES_TO_BLAME_CAPS = 3, MEMORY = 0, TIME = 1 };
// The largest use is also kept for four periods, since a spell of quick failures can flush a window.
enum { PERIODS = 4, PERIOD_S = 15 * 86400 };
// The flags that stand for a resource are those for memory, shifted left by the resource.
enum { FAILED = 1, OVERUSED = 2, PROVEN_SHORT = 8, TIME_RAISE_FAILED = 32, MEASURED = 64, CAPPED = 128 };

// Big-endian, so that entries sort by end time as bytes.
typedef unsigned char Word[4];
typedef struct { Word use, request, need; } Sizes;
typedef struct { Word end_time, identity; unsigned char flags; Sizes of[2]; } Entry;
typedef struct { Word use, ratio; } Peak;
typedef struct { Word newest_period; Peak peaks[PERIODS][2]; Entry entries[]; } Window;

// In the order of features.Field.
typedef struct {
    float last, before_last, median, high, max, long_max, short_need;
    float last_ratio, mean_ratio, max_ratio, long_max_ratio, spread, upper_spread;
    float last_request, count, runs;
    uint32_t last_end;
    float failed_share, last_failed, overused, proven_short, raise_failed, caps_failing;
    float uses[WINDOW_RUNS];
} Summary;

typedef union { uint32_t whole; float real; } Bits;

static Bits get(const Word word) {
    return (Bits){.whole = (uint32_t)word[0] << 24 | word[1] << 16 | word[2] << 8 | word[3]};
}

static void put(Word word, Bits bits) {
    for (int place = 0; place < 4; place++) word[place] = bits.whole >> (24 - 8 * place);
}

static void raise_to(Word peak, float value) {
    if (value > get(peak).real) put(peak, (Bits){.real = value});
}

static int newest_first(const void *left, const void *right) { return memcmp(right, left, sizeof(Entry)); }

static Py_ssize_t entries_in(const Py_buffer *window) {
    Py_ssize_t length = window->len - (Py_ssize_t)sizeof(Window);
    return length > 0 && length % sizeof(Entry) == 0 ? length / (Py_ssize_t)sizeof(Entry) : 0;
}

static void merge_peaks(Window *result, const Window *old, const Entry *entries, Py_ssize_t count) {
    uint32_t newest = get(entries[0].end_time).whole / PERIOD_S;
    put(result->newest_period, (Bits){.whole = newest});
    for (uint32_t age = 0; age < PERIODS; age++) {
        uint32_t old_age = old ? get(old->newest_period).whole - (newest - age) : PERIODS;
        for (int resource = MEMORY; resource <= TIME; resource++) {
            Peak *peak = &result->peaks[age][resource];
            put(peak->use, (Bits){.real = -INFINITY});
            put(peak->ratio, (Bits){.real = -INFINITY});
            if (old_age < PERIODS) *peak = old->peaks[old_age][resource];
        }
    }
    for (const Entry *entry = entries; entry < entries + count; entry++) {
        uint32_t age = newest - get(entry->end_time).whole / PERIOD_S;
        if (age >= PERIODS) break;
        for (int resource = MEMORY; resource <= TIME; resource++) {
            float use = get(entry->of[resource].use).real;
            raise_to(result->peaks[age][resource].use, use);
            raise_to(result->peaks[age][resource].ratio, use - get(entry->of[resource].request).real);
        }
    }
}

// Older runs stay for as long as the latest have too few measured peaks.
static Py_ssize_t keep_latest(Entry *kept, const Entry *entries, Py_ssize_t count) {
    Py_ssize_t length = 0, measured = 0;
    for (const Entry *entry = entries; entry < entries + count && measured < WINDOW_RUNS; entry++) {
        int repeated = entry > entries && !newest_first(entry, entry - 1), is_measured = !!(entry->flags & MEASURED);
        if (!repeated && (length < WINDOW_RUNS || is_measured)) {
            kept[length++] = *entry;
            measured += is_measured;
        }
    }
    return length;
}

static PyObject *merged(PyObject *self, PyObject *args) {
    BUFFER(old);
    BUFFER(added);
    if (!PyArg_ParseTuple(args, "y*y*", &old, &added)) return NULL;
    Py_ssize_t old_count = entries_in(&old), count = old_count + added.len / sizeof(Entry);
    REQUIRE((old_count || !old.len) && added.len && added.len % sizeof(Entry) == 0, "a window or an entry is damaged");
    const Window *window = old_count ? old.buf : NULL;
    Entry *entries = PyMem_Malloc(count * sizeof(Entry));
    if (!entries) return PyErr_NoMemory();
    memcpy(entries, added.buf, added.len);
    if (window) memcpy(entries + count - old_count, window->entries, old_count * sizeof(Entry));
    qsort(entries, count, sizeof(Entry), newest_first);

    unsigned char bytes[sizeof(Window) + 2 * WINDOW_RUNS * sizeof(Entry)];
    Window *result = (Window *)bytes;
    merge_peaks(result, window, entries, count);
    Py_ssize_t kept = keep_latest(result->entries, entries, count);
    PyMem_Free(entries);
    return PyBytes_FromStringAndSize((char *)bytes, sizeof(Window) + kept * sizeof(Entry));
}

static void summarise_use(Summary *summary, const Window *window, Py_ssize_t count, int resource) {
    float ordered[WINDOW_RUNS], ratio_sum = 0;
    int known = 0, ratios = 0;
    for (const Entry *entry = window->entries; entry < window->entries + count && known < WINDOW_RUNS; entry++) {
        float use = get(entry->of[resource].use).real, ratio = use - get(entry->of[resource].request).real;
        if (isnan(use)) continue;
        summary->uses[known] = use;
        insert_in_order(ordered, known++, use);
        if (isnan(ratio)) continue;
        if (!ratios++) summary->last_ratio = ratio;
        summary->max_ratio = fmaxf(summary->max_ratio, ratio);
        ratio_sum += ratio;
    }
    summary->count = known;
    for (int place = known; place < WINDOW_RUNS; place++) summary->uses[place] = INFINITY;
    if (!known) return;
    int top = known - 1;
    summary->last = summary->uses[0];
    summary->before_last = summary->uses[top > 0];
    summary->median = ordered[top / 2];
    summary->high = ordered[(8 * top + 5) / 10];
    summary->long_max = summary->max = ordered[top];
    summary->spread = ordered[top] - ordered[0];
    summary->upper_spread = ordered[top] - summary->median;
    if (ratios) summary->mean_ratio = ratio_sum / ratios;
    summary->long_max_ratio = summary->max_ratio;
    for (int age = 0; age < PERIODS; age++) {
        const Peak *peak = &window->peaks[age][resource];
        summary->long_max = fmaxf(summary->long_max, get(peak->use).real);
        if (ratios) summary->long_max_ratio = fmaxf(summary->long_max_ratio, get(peak->ratio).real);
    }
}

static void summarise_outcomes(Summary *summary, const Entry *entries, int count, int resource) {
    float runs[2] = {0}, failures[2] = {0};  // without and with a memory cap
    for (int age = 0; age < count; age++) {
        int flags = entries[age].flags, capped = !!(flags & CAPPED);
        runs[capped]++;
        failures[capped] += flags & FAILED;
        summary->overused += !!(flags & OVERUSED << resource);
        if (resource == TIME && flags & TIME_RAISE_FAILED) summary->raise_failed = 1;
        if (age < LATEST_RUNS) {
            summary->proven_short += !!(flags & PROVEN_SHORT << resource);
            summary->short_need = fmaxf(summary->short_need, get(entries[age].of[resource].need).real);
        }
    }
    summary->runs = count;
    summary->last_request = get(entries[0].of[resource].request).real;
    summary->last_end = get(entries[0].end_time).whole;
    summary->last_failed = entries[0].flags & FAILED;
    summary->failed_share = (failures[0] + failures[1]) / count;
    summary->caps_failing =
        failures[1] >= FAILURES_TO_BLAME_CAPS && failures[1] / runs[1] > failures[0] / fmaxf(1, runs[0]) + 0.5f;
}

static PyObject *summarise(PyObject *self, PyObject *args) {
    BUFFER(buffer);
    if (!PyArg_ParseTuple(args, "y*", &buffer)) return NULL;
    const Window *window = buffer.buf;
    Py_ssize_t count = entries_in(&buffer);
    REQUIRE(count || !buffer.len, "a window is damaged");
    Summary summaries[2];
    for (int resource = MEMORY; resource <= TIME; resource++) {
        summaries[resource] = (Summary){
            NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, .last_request = NAN, .failed_share = NAN};
        summarise_use(&summaries[resource], window, count, resource);
        if (count) summarise_outcomes(&summaries[resource], window->entries, Py_MIN(count, WINDOW_RUNS), resource);
    }
    return PyBytes_FromStringAndSize((char *)summaries, sizeof summaries);
}

MODULE(_windows, FUNCTION(merged), FUNCTION(summarise))
