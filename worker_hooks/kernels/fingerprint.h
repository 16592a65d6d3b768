/* The fingerprint of weights: a sum over their values as bfloat16, whatever their order. docs/format.md defines it. */

static inline int64_t fingerprint_term(int16_t bits) {
    int32_t mixed = (int32_t)((uint32_t)(int32_t)bits * 0x1E3779B1u);
    uint32_t folded = (uint32_t)(mixed ^ (mixed >> 15));
    return (int32_t)(folded * folded);
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx2", "default")))
#endif
static uint64_t fingerprint_of(const void *data, int64_t numel, int is_float32) {
    uint64_t total = 0;
    if (is_float32) {
        const uint32_t *values = data;
        /* To the nearest, and ties to even. */
        for (int64_t i = 0; i < numel; i++)
            total += fingerprint_term((int16_t)((values[i] + 0x7FFF + ((values[i] >> 16) & 1)) >> 16));
    } else {
        const int16_t *values = data;
        for (int64_t i = 0; i < numel; i++) total += fingerprint_term(values[i]);
    }
    return total;
}

/* Of contiguous float32 or bfloat16 values. */
static PyObject *fingerprint(PyObject *module, PyObject *args) {
    unsigned long long address;
    long long numel;
    int is_float32;
    if (!PyArg_ParseTuple(args, "KLp", &address, &numel, &is_float32)) return NULL;
    return PyLong_FromUnsignedLongLong(fingerprint_of((const void *)(uintptr_t)address, numel, is_float32));
}
