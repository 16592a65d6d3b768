/* The one-pass kernel as a Python module. reference.py computes the same values plainly. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <frameobject.h>

#include "totals.h"

#define BLOCK 8192
#define MAX_WIDE_COUNT 1024
#define SMALL_MAGNITUDE 0x1p-45f
static uint32_t rotations[2 * LANES];

#if defined(__x86_64__)
#include <immintrin.h>
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(isa) PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#define NAME(x) x##_avx512
#define WIDTH 16
#define MUL32(a, b) ((vq)_mm512_mul_epu32((__m512i)(a), (__m512i)(b)))
#define MINF _mm512_min_ps
#define MAXF _mm512_max_ps
#define MIND _mm512_min_pd
#define MAXD _mm512_max_pd
#define WIDEN_LOW(x) _mm512_cvtps_pd(_mm512_castps512_ps256(x))
#define WIDEN_HIGH(x) _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))
#define ROTATE(x, by) _mm512_permutexvar_ps(_mm512_loadu_si512(rotations + LANES - (by)), x)
#define COUNT_ZEROS(count, x) ((vu)_mm512_mask_sub_epi32((__m512i)(count), _mm512_cmpeq_ps_mask(x, (vf){0}), (__m512i)(count), _mm512_set1_epi32(-1)))
#define LOAD_U16(p) ((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(p))))
#define LOAD_F16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#include "scan.h"
END_TARGET

BEGIN_TARGET("avx2,fma,f16c")
#define NAME(x) x##_avx2
#define WIDTH 8
#define MUL32(a, b) ((vq)_mm256_mul_epu32((__m256i)(a), (__m256i)(b)))
#define MINF _mm256_min_ps
#define MAXF _mm256_max_ps
#define MIND _mm256_min_pd
#define MAXD _mm256_max_pd
#define WIDEN_LOW(x) _mm256_cvtps_pd(_mm256_castps256_ps128(x))
#define WIDEN_HIGH(x) _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))
#define LOAD_U16(p) ((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(p))))
#define LOAD_F16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
#include "scan.h"
END_TARGET
#endif

/* 128-bit vectors with no intrinsics: SSE2 on old x86, NEON on Arm. */
typedef uint16_t four_shorts __attribute__((vector_size(8), aligned(1)));
#define PICK(mask_type, condition, a, b) (((mask_type)(condition) & (mask_type)(a)) | (~(mask_type)(condition) & (mask_type)(b)))
#define NAME(x) x##_portable
#define WIDTH 4
#define MUL32(a, b) (((a) & 0xFFFFFFFFu) * ((b) & 0xFFFFFFFFu))
#define MINF(a, b) ((vf)PICK(vu, (a) < (b), a, b))
#define MAXF(a, b) ((vf)PICK(vu, (a) > (b), a, b))
#define MIND(a, b) ((vd)PICK(vq, (a) < (b), a, b))
#define MAXD(a, b) ((vd)PICK(vq, (a) > (b), a, b))
#define WIDEN_LOW(x) ((vd){(x)[0], (x)[1]})
#define WIDEN_HIGH(x) ((vd){(x)[2], (x)[3]})
#define LOAD_U16(p) __builtin_convertvector(*(const four_shorts *)(p), vu)
#include "scan.h"

#include "walk.h"

/* Below this, handing the GIL over costs more than the pass itself. */
#define MIN_ELEMENTS_TO_RELEASE_GIL (1 << 16)
#define MIN_ELEMENTS_PER_THREAD (1 << 18)
#define MAX_SHARES 64

/* The OpenMP runtime that the framework has loaded, so that its threads are reused. */
static void (*openmp_parallel)(void (*)(void *), void *, unsigned, unsigned);
static int (*openmp_max_threads)(void);

typedef struct {
    const Tensor *tensor;
    int num_shares, next_share;
    Totals totals[MAX_SHARES];
} Shares;

static void add_shares(void *argument) {
    Shares *shares = argument;
    int64_t numel = shares->tensor->numel, length = (numel / shares->num_shares / BLOCK + 1) * BLOCK;
    for (int i; (i = __atomic_fetch_add(&shares->next_share, 1, __ATOMIC_RELAXED)) < shares->num_shares;) {
        Totals totals;
        totals_init(&totals);
        add_range(&totals, shares->tensor, i * length, (i + 1) * length < numel ? (i + 1) * length : numel);
        shares->totals[i] = totals;
    }
}

static void add_large(Totals *t, const Tensor *tensor) {
    int num_threads = openmp_parallel ? openmp_max_threads() : 1;
    int64_t num_shares = tensor->numel / MIN_ELEMENTS_PER_THREAD;
    if (num_shares > num_threads) num_shares = num_threads;
    if (num_shares < 2) {
        add_range(t, tensor, 0, tensor->numel);
        return;
    }
    Shares shares = {.tensor = tensor, .num_shares = num_shares < MAX_SHARES ? num_shares : MAX_SHARES};
    /* The whole team, since asking for fewer threads would shrink the framework's pool. */
    openmp_parallel(add_shares, &shares, 0, 0);
    for (int i = 0; i < shares.num_shares; i++) totals_merge(t, &shares.totals[i]);
}

static void measure_tensor(const Tensor *tensor, Statistics *statistics) {
    Totals totals;
    totals_init(&totals);
    if (tensor->numel < MIN_ELEMENTS_TO_RELEASE_GIL) {
        add_range(&totals, tensor, 0, tensor->numel);
    } else {
        Py_BEGIN_ALLOW_THREADS add_large(&totals, tensor);
        Py_END_ALLOW_THREADS
    }
    totals_finish(&totals, tensor->numel, statistics);
}

#include "writer.h"

static int read_integers(PyObject *tuple, Py_ssize_t count, int64_t *out) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != count || count > MAX_DIMS) {
        PyErr_SetString(PyExc_ValueError, "shape and strides must be tuples of one length, at most 64");
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) out[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
    return !PyErr_Occurred();
}

static PyObject *measure(PyObject *module, PyObject *const *args, Py_ssize_t num_args) {
    if (num_args != 4 && num_args != 6) return PyErr_Format(PyExc_TypeError, "measure takes 4 or 6 arguments");
    Tensor tensor;
    tensor.dtype = (int)PyLong_AsLong(args[0]);
    tensor.data = PyLong_AsVoidPtr(args[1]);
    tensor.first_position = num_args == 6 ? PyLong_AsUnsignedLongLong(args[4]) : 0;
    if (PyErr_Occurred()) return NULL;
    int64_t sizes[MAX_DIMS], strides[MAX_DIMS];
    Py_ssize_t num_dims = PyTuple_Check(args[2]) ? PyTuple_GET_SIZE(args[2]) : 0;
    if (!read_integers(args[2], num_dims, sizes) || !read_integers(args[3], num_dims, strides)) return NULL;
    tensor.numel = 1;
    for (Py_ssize_t d = 0; d < num_dims; d++) tensor.numel *= sizes[d];
    if (tensor.dtype < 0 || tensor.dtype >= NUM_DTYPES || (tensor.numel && !tensor.data))
        return PyErr_Format(PyExc_ValueError, "unknown dtype or null address");
    dims_merge(&tensor.memory, (int)num_dims, sizes, strides);
    if (num_args == 6) {
        if (!read_integers(args[5], num_dims, strides)) return NULL;
        dims_merge(&tensor.positions, (int)num_dims, sizes, strides);
    } else {
        dims_merge(&tensor.positions, 1, &tensor.numel, &(int64_t){1});
    }

    Statistics statistics;
    measure_tensor(&tensor, &statistics);
    return PyBytes_FromStringAndSize((const char *)&statistics, sizeof statistics);
}

static AddGroups find_instruction_set(const char *name) {
#if defined(__x86_64__)
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(name, "avx2") && avx2) return add_groups_avx2;
    if (!strcmp(name, "avx512") && avx2 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        return add_groups_avx512;
#endif
    return strcmp(name, "portable") ? NULL : add_groups_portable;
}

static PyObject *use_instruction_set(PyObject *module, PyObject *name) {
    const char *text = PyUnicode_AsUTF8(name);
    if (!text) return NULL;
    AddGroups found = find_instruction_set(text);
    if (found) add_groups = found;
    return PyBool_FromLong(found != NULL);
}

static PyObject *set_float8_values(PyObject *module, PyObject *table) {
    if (!PyBytes_Check(table) || PyBytes_GET_SIZE(table) != sizeof float8_values)
        return PyErr_Format(PyExc_ValueError, "expected 256 doubles for each float8 dtype");
    memcpy(float8_values, PyBytes_AS_STRING(table), sizeof float8_values);
    Py_RETURN_NONE;
}

static PyObject *share_loaded_threads(PyObject *module, PyObject *unused) {
    void *runtime = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (runtime) {
        openmp_max_threads = dlsym(runtime, "omp_get_max_threads");
        openmp_parallel = openmp_max_threads ? dlsym(runtime, "GOMP_parallel") : NULL;
    }
    return PyBool_FromLong(openmp_parallel != NULL);
}

/* An entry of gc.callbacks that was written in Python would swallow the exception of a signal handler. */
#include "fingerprint.h"

static double gc_started, gc_total;

static PyObject *time_collection(PyObject *module, PyObject *const *args, Py_ssize_t num_args) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + 1e-9 * time.tv_nsec;
    int is_start = num_args && PyUnicode_Check(args[0]) && !PyUnicode_CompareWithASCIIString(args[0], "start");
    if (!is_start && gc_started) gc_total += now - gc_started;
    gc_started = is_start ? now : 0;
    Py_RETURN_NONE;
}

static PyObject *gc_seconds(PyObject *module, PyObject *unused) { return PyFloat_FromDouble(gc_total); }

/* Python 3.11 makes a frame's object on demand, and may collect garbage meanwhile. A finaliser can then let the frame's
 * thread run and pop that frame, which corrupts memory. So all objects are made here, with the collector off. */
static PyObject *current_frames(PyObject *module, PyObject *unused) {
    int was_enabled = PyGC_Disable();
    PyObject *frames = PyObject_CallNoArgs(PySys_GetObject("_current_frames")), *innermost;
    for (Py_ssize_t position = 0; frames && PyDict_Next(frames, &position, NULL, &innermost);) {
        for (PyFrameObject *frame = (PyFrameObject *)Py_NewRef(innermost), *outer; frame; frame = outer) {
            outer = PyFrame_GetBack(frame);
            Py_DECREF(frame);
        }
    }
    if (was_enabled) PyGC_Enable();
    return frames;
}

static PyMethodDef methods[] = {
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {"current_frames", current_frames, METH_NOARGS, NULL},
    {"time_collection", (PyCFunction)(void (*)(void))time_collection, METH_FASTCALL, NULL},
    {"gc_seconds", gc_seconds, METH_NOARGS, NULL},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, NULL},
    {"bind_writers", bind_writers, METH_VARARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_O, NULL},
    {"set_float8_values", set_float8_values, METH_O, NULL},
    {"share_loaded_threads", share_loaded_threads, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (uint32_t lane = 0; lane < LANES; lane++) wide_lane_keys[lane] = lane_keys[lane] = mix(lane + 1) | 1;
    for (uint32_t i = 0; i < 2 * LANES; i++) rotations[i] = i % LANES;
    const char *best_first[] = {"avx512", "avx2", "portable"};
    for (int i = 0; !add_groups; i++) add_groups = find_instruction_set(best_first[i]);
    return PyModule_Create(&definition);
}
