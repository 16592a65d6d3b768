/* The whole per-tensor path for an ordinary torch tensor on the CPU: check it, measure it, append its record.
 * Everything else, and every non-finite tensor, goes to the writer's own Python path, which writes the same bytes. */

/* The parts of DLPack's stable C interface that are used here. */
typedef struct {
    void *data;
    int32_t device_type, device_id, num_dims;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DlpackTensor;

typedef struct {
    uint32_t major_version, minor_version;
    void *previous, *allocate, *export_managed, *import_managed;
    int (*view)(void *object, DlpackTensor *out);
} DlpackExchange;

enum { DLPACK_CPU = 1, DLPACK_INT = 0, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

/* blocks.MAX_EXPANDED_NUMEL */
enum { MAX_EXPANDED_NUMEL = 1 << 20 };

/* frames.RECORD_DTYPE */
typedef struct {
    int64_t seq, call;
    uint32_t site, port, layout, microbatch;
    uint8_t phase, flags, padding[2];
    uint32_t crc32;
    uint64_t storage;
    Statistics statistics;
} Record;

/* frames.FLAG_REQUIRES_GRAD and frames.FLAG_REQUIRES_NO_GRAD */
enum { FLAG_REQUIRES_GRAD = 8, FLAG_REQUIRES_NO_GRAD = 16 };

/* The fields of calls.Call and calls.Site. */
enum { CALL_SEQ, CALL_SITE, CALL_PHASE, CALL_MICROBATCH, CALL_FIELDS = 5 };
enum { SITE_NUMBER, SITE_IS_SAVED = 4, SITE_SHARDS, SITE_FIELDS };

/* The tuple that `put` and `put_shared` are bound to. */
enum { EXCHANGE, PLAIN_TYPES, HAS_MODES, RECORDS, NEXT_SEQ, PORTS, LAYOUTS, NUMBER_LAYOUT, SLOW_PUT, SLOW_PUT_SHARED, STATE_FIELDS };
#define STATE(field) PyTuple_GET_ITEM(state, field)

static PyObject *name_is_neg, *name_storage_offset, *name_untyped_storage, *name_nbytes, *name_requires_grad;

static int dtype_of(const DlpackTensor *view) {
    int bits = view->dtype_lanes == 1 ? view->dtype_bits : 0;
    switch (view->dtype_code) {
    case DLPACK_FLOAT: return bits == 32 ? F32 : bits == 16 ? F16 : bits == 64 ? F64 : -1;
    case DLPACK_BFLOAT: return bits == 16 ? BF16 : -1;
    case DLPACK_INT: return bits == 64 ? I64 : bits == 32 ? I32 : -1;
    case DLPACK_BOOL: return bits == 8 ? BOOL : -1;
    default: return -1;
    }
}

/* Takes over the reference. -1 for an error. */
static int64_t integer_of(PyObject *number) {
    int64_t value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

/* Fills in a record's layout, flags and statistics. Returns 0 if the Python path must take the tensor, and -1 for an error. */
static int read_plain(PyObject *state, PyObject *object, Record *record) {
    PyObject *type = (PyObject *)Py_TYPE(object), *plain = STATE(PLAIN_TYPES);
    if (type != PyTuple_GET_ITEM(plain, 0) && type != PyTuple_GET_ITEM(plain, 1)) return 0;
    const DlpackExchange *exchange = PyCapsule_GetPointer(STATE(EXCHANGE), "dlpack_exchange_api");
    DlpackTensor view;
    if (!exchange || integer_of(PyObject_CallNoArgs(STATE(HAS_MODES)))) goto refuse;
    /* This comes first, since DLPack takes milliseconds to refuse a tensor without storage. */
    PyObject *storage = PyObject_CallMethodNoArgs(object, name_untyped_storage);
    int64_t num_bytes = storage ? integer_of(PyObject_CallMethodNoArgs(storage, name_nbytes)) : -1;
    Py_XDECREF(storage);
    if (num_bytes < 0 || exchange->view(object, &view)) goto refuse;
    Tensor tensor;
    tensor.dtype = dtype_of(&view);
    if (view.device_type != DLPACK_CPU || tensor.dtype < 0 || view.num_dims > MAX_DIMS) return 0;
    if (view.num_dims && !view.strides) return 0;
    tensor.data = (const char *)view.data + view.byte_offset;
    tensor.first_position = 0;
    tensor.numel = 1;
    int64_t key[MAX_DIMS + 1] = {tensor.dtype}, extent = 1, item = ITEM_BYTES[tensor.dtype];
    for (int d = 0; d < view.num_dims; d++) {
        tensor.numel *= key[d + 1] = view.shape[d];
        extent += (view.shape[d] - 1) * view.strides[d];
    }
    if (tensor.numel <= 0 || (tensor.numel > MAX_EXPANDED_NUMEL && tensor.numel > extent)) return 0;
    dims_merge(&tensor.memory, view.num_dims, view.shape, view.strides);
    dims_merge(&tensor.positions, 1, &tensor.numel, &(int64_t){1});

    /* DLPack knows nothing of lazy negation, nor of storage that FSDP has freed under a tensor. */
    if (integer_of(PyObject_CallMethodNoArgs(object, name_is_neg))) goto refuse;
    int64_t offset = integer_of(PyObject_CallMethodNoArgs(object, name_storage_offset));
    if (offset < 0 || (uintptr_t)tensor.data <= (uintptr_t)(offset * item)) goto refuse;
    if ((offset + extent) * item > num_bytes) goto refuse;
    int64_t requires_grad = integer_of(PyObject_GetAttr(object, name_requires_grad));
    if (requires_grad < 0) goto refuse;
    record->flags = requires_grad ? FLAG_REQUIRES_GRAD : FLAG_REQUIRES_NO_GRAD;

    measure_tensor(&tensor, &record->statistics);
    const Statistics *found = &record->statistics;
    if (found->num_nan || found->num_pos_inf || found->num_neg_inf) return 0;

    PyObject *alias = PyBytes_FromStringAndSize((const char *)key, (view.num_dims + 1) * sizeof *key);
    PyObject *number = alias ? Py_XNewRef(PyDict_GetItem(STATE(LAYOUTS), alias)) : NULL;
    if (alias && !number && (number = PyObject_CallOneArg(STATE(NUMBER_LAYOUT), object)))
        PyDict_SetItem(STATE(LAYOUTS), alias, number);
    Py_XDECREF(alias);
    record->layout = (uint32_t)integer_of(number);
    return PyErr_Occurred() ? -1 : 1;  /* Python code has run, so the error may be one that the job must get. */
refuse:
    PyErr_Clear();
    return 0;
}

static int is_tuple_of(PyObject *object, Py_ssize_t size) { return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == size; }

/* The site to record under, or NULL if the Python path must do it. */
static PyObject *plain_site(PyObject *call, PyObject *site) {
    if (!is_tuple_of(call, CALL_FIELDS)) return NULL;
    if (site == Py_None) site = PyTuple_GET_ITEM(call, CALL_SITE);
    if (!is_tuple_of(site, SITE_FIELDS)) return NULL;
    return PyTuple_GET_ITEM(site, SITE_IS_SAVED) == Py_False && PyTuple_GET_ITEM(site, SITE_SHARDS) == Py_None ? site : NULL;
}

static int append(PyObject *state, Record *record, PyObject *call, PyObject *site, PyObject *role, PyObject *slot) {
    PyObject *port = PyTuple_Pack(2, role, slot);
    record->port = (uint32_t)integer_of(port ? PyObject_GetItem(STATE(PORTS), port) : NULL);
    Py_XDECREF(port);
    if (PyErr_Occurred()) return 0;
    record->seq = integer_of(PyObject_CallNoArgs(STATE(NEXT_SEQ)));
    record->call = PyLong_AsLongLong(PyTuple_GET_ITEM(call, CALL_SEQ));
    record->phase = (uint8_t)PyLong_AsLong(PyTuple_GET_ITEM(call, CALL_PHASE));
    record->microbatch = (uint32_t)PyLong_AsLong(PyTuple_GET_ITEM(call, CALL_MICROBATCH));
    record->site = (uint32_t)PyLong_AsLong(PyTuple_GET_ITEM(site, SITE_NUMBER));
    PyObject *packed = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize((const char *)record, sizeof *record);
    int is_appended = packed && !PyList_Append(STATE(RECORDS), packed);
    Py_XDECREF(packed);
    return is_appended;
}

/* put(call, role, slot, tensor, site=None) */
static PyObject *put(PyObject *state, PyObject *const *args, Py_ssize_t num_args) {
    Record record = {0};
    PyObject *site = num_args == 4 || num_args == 5 ? plain_site(args[0], num_args == 5 ? args[4] : Py_None) : NULL;
    int is_plain = site ? read_plain(state, args[3], &record) : 0;
    if (is_plain < 0) return NULL;
    if (!is_plain) return PyObject_Vectorcall(STATE(SLOW_PUT), args, num_args, NULL);
    return append(state, &record, args[0], site, args[1], args[2]) ? Py_NewRef(Py_True) : NULL;
}

/* put_shared([(call, role, slot), ...], tensor) */
static PyObject *put_shared(PyObject *state, PyObject *const *args, Py_ssize_t num_args) {
    Record record = {0};
    PyObject *uses = num_args == 2 ? PySequence_Tuple(args[0]) : NULL;
    if (!uses) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_TypeError, "put_shared takes 2 arguments");
    int is_plain = 1, is_done = 1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(uses); i++) {
        PyObject *use = PyTuple_GET_ITEM(uses, i);
        is_plain &= is_tuple_of(use, 3) && plain_site(PyTuple_GET_ITEM(use, 0), Py_None);
    }
    is_plain = is_plain ? read_plain(state, args[1], &record) : 0;
    is_done = is_plain >= 0;
    for (Py_ssize_t i = 0; is_plain && is_done && i < PyTuple_GET_SIZE(uses); i++) {
        PyObject **use = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(uses, i), 0);
        is_done = append(state, &record, use[0], plain_site(use[0], Py_None), use[1], use[2]);
    }
    Py_DECREF(uses);
    if (!is_plain) return PyObject_Vectorcall(STATE(SLOW_PUT_SHARED), args, num_args, NULL);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef put_method = {"put", (PyCFunction)(void (*)(void))put, METH_FASTCALL, NULL};
static PyMethodDef put_shared_method = {"put_shared", (PyCFunction)(void (*)(void))put_shared, METH_FASTCALL, NULL};

static PyObject *bind_writers(PyObject *module, PyObject *state) {
    if (!is_tuple_of(state, STATE_FIELDS) || !is_tuple_of(STATE(PLAIN_TYPES), 2) || !PyList_Check(STATE(RECORDS)) ||
        !PyDict_Check(STATE(LAYOUTS)))
        return PyErr_Format(PyExc_TypeError, "bind_writers was given the wrong arguments");
    const DlpackExchange *exchange = PyCapsule_GetPointer(STATE(EXCHANGE), "dlpack_exchange_api");
    if (!exchange) return NULL;
    if (exchange->major_version != 1 || !exchange->view) Py_RETURN_NONE;
    name_is_neg = PyUnicode_InternFromString("is_neg");
    name_storage_offset = PyUnicode_InternFromString("storage_offset");
    name_untyped_storage = PyUnicode_InternFromString("untyped_storage");
    name_nbytes = PyUnicode_InternFromString("nbytes");
    name_requires_grad = PyUnicode_InternFromString("requires_grad");
    return Py_BuildValue("NN", PyCFunction_New(&put_method, state), PyCFunction_New(&put_shared_method, state));
}
