/* The Python module, and the only file that knows Python. gpumuster_core/compiled.py says what each function does.
 *
 * Segments, groups of segments and loops are capsules. Every size is checked against its buffer here. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client.h"
#include "frames.h"
#include "loops.h"
#include "spin.h"

static void release_view(Py_buffer *view) { PyBuffer_Release(view); }

/* A buffer that is released when its block ends. */
#define VIEW(name) __attribute__((cleanup(release_view))) Py_buffer name = {0}

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static bool holds_items(const Py_buffer *view, size_t item_bytes) {
    return view->len % item_bytes == 0 && (uintptr_t)view->buf % sizeof(uint64_t) == 0;
}

static bool holds_rows(const Py_buffer *view, size_t count, size_t row_bytes) {
    size_t size;
    return !__builtin_mul_overflow(count, row_bytes, &size) && size == (size_t)view->len;
}

/* Segments */

typedef struct {
    Segment segment;
    Py_buffer header, rows;
} Mapped;

static int to_segment(PyObject *capsule, Mapped **mapped) {
    *mapped = PyCapsule_GetPointer(capsule, "segment");
    return *mapped != NULL;
}

static void free_segment(PyObject *capsule) {
    Mapped *mapped = PyCapsule_GetPointer(capsule, "segment");
    PyBuffer_Release(&mapped->header);
    PyBuffer_Release(&mapped->rows);
    free(mapped);
}

static PyObject *new_segment(PyObject *Py_UNUSED(module), PyObject *args) {
    Mapped *mapped = calloc(1, sizeof *mapped);
    PyObject *capsule = mapped ? PyCapsule_New(mapped, "segment", free_segment) : PyErr_NoMemory();
    unsigned long long generation;
    Py_ssize_t row_bytes, value_bytes;
    const char *dtype;
    if (!capsule) {
        free(mapped);
    } else if (PyArg_ParseTuple(args, "y*y*Knns", &mapped->header, &mapped->rows, &generation, &row_bytes,
                                &value_bytes, &dtype)) {
        bool has_header = (size_t)mapped->header.len >= sizeof(Header) && (uintptr_t)mapped->header.buf % 64 == 0;
        if (has_header && value_bytes > 0 && row_bytes > 0 && row_bytes % value_bytes == 0) {
            mapped->segment = (Segment){
                .generation = generation, .header = mapped->header.buf, .rows = mapped->rows.buf,
                .row_count = mapped->rows.len / row_bytes, .row_bytes = row_bytes, .value_bytes = value_bytes,
                .addition = addition_of(dtype), .writing = PTHREAD_MUTEX_INITIALIZER};
            return capsule;
        }
        refuse("These are not the header and the rows of a segment.");
    }
    Py_XDECREF(capsule);
    return NULL;
}

static bool is_writable(const Mapped *mapped) { return !mapped->header.readonly && !mapped->rows.readonly; }

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *args) {
    Mapped *mapped;
    VIEW(numbers);
    VIEW(out);
    if (!PyArg_ParseTuple(args, "O&y*w*", to_segment, &mapped, &numbers, &out)) return NULL;
    size_t count = numbers.len / sizeof(uint64_t);
    if (!holds_items(&numbers, sizeof(uint64_t)) || !holds_rows(&out, count, mapped->segment.row_bytes))
        return refuse("The output does not have one row for each number.");
    PyThreadState *thread = PyEval_SaveThread();
    bool is_taken = segment_take(&mapped->segment, numbers.buf, count, out.buf);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_taken);
}

static PyObject *change(PyObject *Py_UNUSED(module), PyObject *args) {
    Mapped *mapped;
    unsigned kind;
    const char *numbers; /* Bytes, so that no other thread can change a number after it has been checked. */
    Py_ssize_t size;
    VIEW(cells);
    if (!PyArg_ParseTuple(args, "O&Iy#y*", to_segment, &mapped, &kind, &numbers, &size, &cells)) return NULL;
    size_t count = size / sizeof(uint64_t);
    if (!is_writable(mapped) || (kind != WRITE && kind != ADD && kind != PATCH) ||
        !holds_rows(&cells, count, segment_cell_bytes(&mapped->segment, kind)))
        return refuse("This is not a write with one cell for each number, to a writable segment.");
    PyThreadState *thread = PyEval_SaveThread();
    bool is_changed = segment_change(&mapped->segment, kind, (const uint64_t *)numbers, count, cells.buf);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_changed);
}

/* The node server */

static void free_capsule(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

static int to_segments(PyObject *capsule, Segments **segments) {
    *segments = PyCapsule_GetPointer(capsule, "segments");
    return *segments != NULL;
}

static PyObject *new_segments(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    Segments *segments = malloc(sizeof *segments);
    if (!segments) return PyErr_NoMemory();
    segments_init(segments);
    return PyCapsule_New(segments, "segments", free_capsule);
}

static PyObject *set_served(PyObject *Py_UNUSED(module), PyObject *args) {
    Segments *segments;
    Mapped *mapped;
    int is_served;
    if (!PyArg_ParseTuple(args, "O&O&p", to_segments, &segments, to_segment, &mapped, &is_served)) return NULL;
    if (!is_writable(mapped)) return refuse("Only a writable segment can be served.");
    PyThreadState *thread = PyEval_SaveThread();
    segments_remove(segments, &mapped->segment);
    bool has_room = !is_served || segments_add(segments, &mapped->segment);
    PyEval_RestoreThread(thread);
    return has_room ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *update(PyObject *Py_UNUSED(module), PyObject *args) {
    Segments *segments;
    unsigned long long table;
    VIEW(body);
    if (!PyArg_ParseTuple(args, "O&Ky*", to_segments, &segments, &table, &body)) return NULL;
    if (!holds_items(&body, 1)) return refuse("The body is not aligned in memory.");
    PyThreadState *thread = PyEval_SaveThread();
    pthread_rwlock_rdlock(&segments->lock);
    bool is_applied = segments_update(segments, table, body.buf, body.len);
    pthread_rwlock_unlock(&segments->lock);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_applied);
}

static PyObject *count_served(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Segments *segments;
    if (!to_segments(capsule, &segments)) return NULL;
    unsigned long long rows = segments->rows_served, bytes = segments->bytes_served;
    return Py_BuildValue("KK", rows, bytes);
}

static int to_loops(PyObject *capsule, Loops **loops) {
    *loops = PyCapsule_GetPointer(capsule, "loops");
    return *loops != NULL;
}

static PyObject *new_loops(PyObject *Py_UNUSED(module), PyObject *args) {
    int count;
    if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
    if (count < 1 || count > MOST_LOOPS) return refuse("There cannot be that many loops.");
    Loops *loops = malloc(sizeof *loops);
    if (loops && loops_open(loops, count)) return PyCapsule_New(loops, "loops", NULL); /* They never end. */
    PyErr_SetFromErrno(PyExc_OSError);
    free(loops);
    return NULL;
}

static PyObject *run_loop(PyObject *Py_UNUSED(module), PyObject *args) {
    Loops *loops;
    int number;
    if (!PyArg_ParseTuple(args, "O&i", to_loops, &loops, &number)) return NULL;
    if (number < 0 || number >= loops->count) return refuse("There is no such loop.");
    PyEval_SaveThread();
    loops_run(loops, number);
    return NULL;
}

static PyObject *adopt(PyObject *Py_UNUSED(module), PyObject *args) {
    Loops *loops;
    Segments *segments;
    int socket;
    if (!PyArg_ParseTuple(args, "O&iO&", to_loops, &loops, &socket, to_segments, &segments)) return NULL;
    return loops_adopt(loops, socket, segments) ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *next_returned(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Loops *loops;
    if (!to_loops(capsule, &loops)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    Connection *connection = loops_next_returned(loops);
    PyEval_RestoreThread(thread);
    Buffer in = connection->in;
    PyObject *read = connection->state == HAS_ENDED ? NULL : PyBytes_FromStringAndSize(in.bytes, in.filled);
    PyErr_Clear(); /* With no memory for what has been read, the connection ends too. */
    PyObject *result = Py_BuildValue("iN", connection->socket, read ? read : Py_NewRef(Py_None));
    free(in.bytes);
    free(connection);
    return result;
}

/* The client */

typedef struct {
    Exchange exchange; /* It comes first, so that `is_interrupted` finds the rest from it. */
    PyThreadState *thread;
    Batch batch;
} Request;

static void end_request(Request *request) {
    free(request->batch.shares);
    free(request->exchange.chunk);
}

static bool is_interrupted(Exchange *exchange) {
    Request *request = (Request *)exchange;
    PyEval_RestoreThread(request->thread);
    bool has_raised = PyErr_CheckSignals() < 0;
    request->thread = PyEval_SaveThread();
    return has_raised;
}

#define REQUEST(name) \
    __attribute__((cleanup(end_request))) Request name = {.exchange = {.is_interrupted = is_interrupted}}

/* Read a `Plan`, and split the rows by it. False with no exception set means that Python has to do the work. */
static bool begin_request(Request *request, PyObject *plan, const Py_buffer *rows) {
    unsigned long long generation;
    long long patience;
    Py_ssize_t row_bytes, size;
    const char *spans;
    if (!PyArg_ParseTuple(plan, "KnLy#", &generation, &row_bytes, &patience, &spans, &size)) return false;
    size_t count = rows->len / sizeof(int64_t);
    if (row_bytes < 1 || row_bytes > INT32_MAX || !count || count > UINT32_MAX || !holds_items(rows, sizeof(int64_t)))
        return false;
    request->exchange.generation = generation;
    request->exchange.row_bytes = row_bytes;
    request->exchange.patience = patience;
    /* Taking the GIL back from a busy thread takes milliseconds, and splitting a few rows does not. */
    PyThreadState *thread = count > 65536 ? PyEval_SaveThread() : NULL;
    bool is_split = batch_split(&request->batch, (const Span *)spans, size / sizeof(Span), rows->buf, count);
    if (thread) PyEval_RestoreThread(thread);
    return is_split;
}

/* Have Python give each share its socket or segment. The tuple that is returned keeps the segments alive. */
static PyObject *open_sources(Request *request, PyObject *connect, bool may_map) {
    Batch *batch = &request->batch;
    PyObject *holders = PyList_New(batch->share_count);
    for (size_t i = 0; holders && i < batch->share_count; i++) {
        PyObject *holder = PyLong_FromSize_t(batch->shares[i].holder);
        if (!holder || PyList_SetItem(holders, i, holder)) Py_CLEAR(holders);
    }
    PyObject *given = holders ? PyObject_CallFunction(connect, "ON", holders, PyBool_FromLong(may_map)) : NULL;
    PyObject *sources = given && given != Py_None ? PySequence_Tuple(given) : NULL;
    Py_XDECREF(holders);
    Py_XDECREF(given);
    for (size_t i = 0; sources && i < batch->share_count; i++) {
        PyObject *source = PyTuple_GetItem(sources, i);
        bool is_segment = may_map && PyCapsule_IsValid(source, "segment");
        Mapped *mapped = is_segment ? PyCapsule_GetPointer(source, "segment") : NULL;
        if (mapped && mapped->segment.row_bytes != request->exchange.row_bytes) refuse("The segment has other rows.");
        batch->shares[i].segment = mapped ? &mapped->segment : NULL;
        batch->shares[i].socket = mapped || !source ? -1 : (int)PyLong_AsLong(source);
        if (PyErr_Occurred()) Py_CLEAR(sources);
    }
    return sources;
}

static PyObject *declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_False); }

static PyObject *failure(const Exchange *exchange) {
    if (exchange->error == EINTR) return NULL; /* A signal's handler has raised. */
    if (exchange->error == ENOMEM) return PyErr_NoMemory();
    return Py_BuildValue("niy#", (Py_ssize_t)exchange->holder, exchange->error, exchange->chunk ? exchange->chunk : "",
                         (Py_ssize_t)exchange->reply_bytes);
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *plan, *connect;
    VIEW(rows);
    VIEW(out);
    REQUEST(request);
    if (!PyArg_ParseTuple(args, "O!y*w*O", &PyTuple_Type, &plan, &rows, &out, &connect)) return NULL;
    if (!begin_request(&request, plan, &rows)) return declined();
    if (!holds_rows(&out, rows.len / sizeof(int64_t), request.exchange.row_bytes))
        return refuse("The output does not have one row for each number.");
    /* A second round asks the node server for the rows that a write has kept from being read. */
    for (bool may_map = true; request.batch.share_count; may_map = false) {
        PyObject *sources = open_sources(&request, connect, may_map);
        if (!sources) return declined();
        request.thread = PyEval_SaveThread();
        bool is_done = client_gather(&request.exchange, &request.batch, out.buf);
        PyEval_RestoreThread(request.thread);
        Py_DECREF(sources);
        if (!is_done) return failure(&request.exchange);
    }
    return Py_NewRef(Py_True);
}

static PyObject *write_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *plan, *connect;
    int add;
    VIEW(rows);
    VIEW(values);
    REQUEST(request);
    if (!PyArg_ParseTuple(args, "O!y*y*pO", &PyTuple_Type, &plan, &rows, &values, &add, &connect)) return NULL;
    if (!begin_request(&request, plan, &rows)) return declined();
    size_t row_bytes = request.exchange.row_bytes, stride = holds_rows(&values, 1, row_bytes) ? 0 : row_bytes;
    if (stride && !holds_rows(&values, rows.len / sizeof(int64_t), row_bytes))
        return refuse("The values are neither one row, nor one for each number.");
    PyObject *sources = open_sources(&request, connect, false);
    if (!sources) return declined();
    Py_DECREF(sources);
    request.thread = PyEval_SaveThread();
    bool is_done = client_write(&request.exchange, &request.batch, add ? ADD : WRITE, values.buf, stride);
    PyEval_RestoreThread(request.thread);
    return is_done ? Py_NewRef(Py_True) : failure(&request.exchange);
}

/* Any connection */

#define MOST_SOCKETS 4096 /* Their descriptors are on the stack. */
#define SOON_MILLISECONDS 5 /* A deadline or Ctrl-C waits for at most twice this, and one spin. */

static PyObject *receive_into(PyObject *Py_UNUSED(module), PyObject *args) {
    int socket;
    VIEW(into);
    if (!PyArg_ParseTuple(args, "iw*", &socket, &into)) return NULL;
    for (;;) {
        PyThreadState *thread = PyEval_SaveThread();
        ssize_t got = receive_spinning(socket, into.buf, into.len);
        /* A signal that came during the spin would not end the wait. Only the main thread handles signals, and for
         * any other, taking the GIL once more could delay a call to a busy rank. */
        bool must_block = got < 0 && errno == EAGAIN;
        if (must_block && spin_nanoseconds && syscall(SYS_gettid) == getpid()) {
            PyEval_RestoreThread(thread);
            if (PyErr_CheckSignals() < 0) return NULL;
            thread = PyEval_SaveThread();
        }
        if (must_block) got = recv(socket, into.buf, into.len, 0);
        PyEval_RestoreThread(thread); /* It leaves errno alone. */
        if (got >= 0) return PyLong_FromSsize_t(got);
        if (errno != EINTR) return PyErr_SetFromErrno(PyExc_OSError);
        if (PyErr_CheckSignals() < 0) return NULL;
    }
}

static ssize_t receive_soon(int socket, char *into, size_t size, int64_t until) {
    if (nanoseconds_now() < until) {
        ssize_t got = receive_spinning(socket, into, size);
        if (got >= 0 || errno != EAGAIN) return got;
        poll(&(struct pollfd){socket, POLLIN, 0}, 1, SOON_MILLISECONDS);
    }
    return recv(socket, into, size, MSG_DONTWAIT);
}

static PyObject *round_trip(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list;
    VIEW(request);
    VIEW(into);
    if (!PyArg_ParseTuple(args, "O!y*w*", &PyList_Type, &list, &request, &into)) return NULL;
    Py_ssize_t count = PyList_Size(list), sent = 0, got = 0, whole = 0, replies = 0;
    if (!count || count > MOST_SOCKETS) return Py_BuildValue("[]iyi", 0, "", 0);
    int sockets[count];
    Head head;
    for (Py_ssize_t i = 0; i < count; i++)
        if ((sockets[i] = PyObject_AsFileDescriptor(PyList_GetItem(list, i))) < 0) return NULL;
    char *inbox = into.buf;
    int64_t until = nanoseconds_now() + SOON_MILLISECONDS * 1000000;
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t i = 0; i < count && sent == i * request.len; i++)
        if ((got = send(sockets[i], request.buf, request.len, MSG_DONTWAIT | MSG_NOSIGNAL)) > 0) sent += got;
    if (got > 0) got = 0; /* From here on it is -1, or the bytes that have been read after the `whole` replies. */
    while (sent == count * request.len && replies < count) {
        got = receive_soon(sockets[replies], inbox + whole, into.len - whole, until);
        if (got < (ssize_t)sizeof head) break;
        memcpy(&head, inbox + whole, sizeof head);
        if (head.kind != PICKLE || head.buffers || head.size != got - sizeof head) break;
        replies++;
        whole += got;
        got = 0;
    }
    int error = got < 0 && errno != EAGAIN && errno != EINTR ? errno : 0;
    PyEval_RestoreThread(thread);
    PyObject *pickles = PyList_New(replies);
    for (Py_ssize_t i = 0; pickles && i < replies; i++, inbox += sizeof head + head.size) {
        memcpy(&head, inbox, sizeof head);
        PyObject *body = PyBytes_FromStringAndSize(inbox + sizeof head, head.size);
        if (!body || PyList_SetItem(pickles, i, body) < 0) Py_CLEAR(pickles);
    }
    return pickles ? Py_BuildValue("Nny#i", pickles, sent, inbox, got > 0 ? got : 0, error) : NULL;
}

static bool await_event(int epoll, struct epoll_event *event, int milliseconds) {
    for (Spin spin = spin_begin(); spin_goes_on(&spin);) {
        if (epoll_wait(epoll, event, 1, 0) <= 0) continue;
        spin_paid();
        return true;
    }
    return epoll_wait(epoll, event, 1, milliseconds) > 0;
}

static PyObject *receive_any(PyObject *Py_UNUSED(module), PyObject *args) {
    int epoll, milliseconds;
    VIEW(into);
    if (!PyArg_ParseTuple(args, "iw*i", &epoll, &into, &milliseconds)) return NULL;
    struct epoll_event event;
    PyThreadState *thread = PyEval_SaveThread();
    int ready = await_event(epoll, &event, milliseconds) ? event.data.fd : -1;
    ssize_t got = ready < 0 ? 0 : recv(ready, into.buf, into.len, MSG_DONTWAIT);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("in", ready, got > 0 ? got : 0);
}

static PyObject *set_spin(PyObject *Py_UNUSED(module), PyObject *args) {
    int microseconds;
    if (!PyArg_ParseTuple(args, "i", &microseconds)) return NULL;
    spin_nanoseconds = microseconds > 0 ? microseconds * 1000ll : 0;
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"new_segment", new_segment, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"change", change, METH_VARARGS, NULL},
    {"new_segments", new_segments, METH_NOARGS, NULL},
    {"set_served", set_served, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {"count_served", count_served, METH_O, NULL},
    {"new_loops", new_loops, METH_VARARGS, NULL},
    {"run_loop", run_loop, METH_VARARGS, NULL},
    {"adopt", adopt, METH_VARARGS, NULL},
    {"next_returned", next_returned, METH_O, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"write", write_rows, METH_VARARGS, NULL},
    {"receive_into", receive_into, METH_VARARGS, NULL},
    {"round_trip", round_trip, METH_VARARGS, NULL},
    {"receive_any", receive_any, METH_VARARGS, NULL},
    {"set_spin", set_spin, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__compiled(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "gpumuster_core._compiled", .m_methods = functions};
    return PyModuleDef_Init(&module);
}
