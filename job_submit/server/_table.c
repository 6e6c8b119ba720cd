// A hash table of summaries, in two zeroed buffers that feature_copy.py owns.
//
// A job's keys lie far apart in memory. A dict would wait for each in turn, and this asks for all at once.

#include "buffers.h"

enum { SUMMARY_BYTES = 312, MOST_KEYS_ASKED = 8, CACHE_LINE = 64 };
typedef struct { int64_t key; char summary[SUMMARY_BYTES]; } Record;
// A slot holds the number of a record, counted from 1. With more slots than records, every search ends.
typedef struct { Record *records; uint32_t *slots; size_t capacity, slot_count; } Table;

static Table table_of(const Py_buffer *records, const Py_buffer *slots) {
    return (Table){records->buf, slots->buf, COUNT(*records, Record), COUNT(*slots, uint32_t)};
}

// Keys are digests already.
static uint32_t *first_slot(Table table, int64_t key) { return &table.slots[(uint64_t)key % table.slot_count]; }

static uint32_t *slot_of(Table table, int64_t key) {
    uint32_t *slot = first_slot(table, key);
    while (*slot && table.records[*slot - 1].key != key)
        if (++slot == table.slots + table.slot_count) slot = table.slots;
    return slot;
}

static PyObject *put(PyObject *self, PyObject *args) {
    BUFFER(records);
    BUFFER(slots);
    BUFFER(arrivals);
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "w*w*ny*", &records, &slots, &count, &arrivals)) return NULL;
    Table table = table_of(&records, &slots);
    REQUIRE(table.slot_count > table.capacity && arrivals.len % sizeof(Record) == 0, "the sizes differ");
    const Record *arrival = arrivals.buf;
    for (const Record *end = arrival + COUNT(arrivals, Record); arrival < end; arrival++) {
        uint32_t *slot = slot_of(table, arrival->key);
        if (!*slot && (size_t)count < table.capacity) *slot = ++count;
        if (*slot) table.records[*slot - 1] = *arrival;
    }
    return PyLong_FromSsize_t(count);
}

static PyObject *summaries(PyObject *self, PyObject *args) {
    BUFFER(records);
    BUFFER(slots);
    BUFFER(fallback);
    PyObject *tuple;
    if (!PyArg_ParseTuple(args, "y*y*O!y*", &records, &slots, &PyTuple_Type, &tuple, &fallback)) return NULL;
    Table table = table_of(&records, &slots);
    Py_ssize_t count = PyTuple_Size(tuple);
    REQUIRE(table.slot_count > table.capacity && count <= MOST_KEYS_ASKED && fallback.len == SUMMARY_BYTES,
            "the sizes differ");
    int64_t keys[MOST_KEYS_ASKED];
    for (int each = 0; each < count; each++) {
        keys[each] = PyLong_AsLongLong(PyTuple_GetItem(tuple, each));
        __builtin_prefetch(first_slot(table, keys[each]));
    }
    if (PyErr_Occurred()) return NULL;
    for (int each = 0; each < count; each++) {
        uint32_t likely = *first_slot(table, keys[each]);
        for (size_t at = 0; likely && at < sizeof(Record); at += CACHE_LINE)
            __builtin_prefetch((char *)&table.records[likely - 1] + at);
    }
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * SUMMARY_BYTES);
    for (int each = 0; result && each < count; each++) {
        uint32_t found = *slot_of(table, keys[each]);
        const char *summary = found ? table.records[found - 1].summary : fallback.buf;
        memcpy(PyBytes_AsString(result) + each * SUMMARY_BYTES, summary, SUMMARY_BYTES);
    }
    return result;
}

MODULE(_table, FUNCTION(put), FUNCTION(summaries))
