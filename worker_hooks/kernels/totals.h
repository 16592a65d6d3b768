/* What one pass accumulates, and the definition of the hash and the sketch (docs/format.md). */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LANES 16
#define INLINE static inline __attribute__((always_inline))

/* The order is shared with dtypes.py. */
enum { F32, BF16, F16, F64, BOOL, I8, U8, I16, U16, I32, U32, I64, U64, FIRST_FLOAT8, NUM_DTYPES = FIRST_FLOAT8 + 5 };
static const int ITEM_BYTES[NUM_DTYPES] = {4, 2, 2, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8, 1, 1, 1, 1, 1};
static double float8_values[NUM_DTYPES - FIRST_FLOAT8][256];

#define HIGH_WORD_KEY 0x9E3779B1u
#define GROUP_OFFSET 0x7F4A7C15u
static uint32_t lane_keys[LANES];
static uint64_t wide_lane_keys[LANES];

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

INLINE uint32_t group_seed(uint64_t group) { return mix((uint32_t)group + GROUP_OFFSET); }

/* Squares of doubles outside [TINY, HUGE] would leave the range, so those are summed rescaled. */
#define HUGE_MAGNITUDE 0x1p400
#define TINY_MAGNITUDE 0x1p-400
#define RESCALE 0x1p600

typedef struct {
    double min, max, sum, squares, sketch[LANES];
    double huge_sum, huge_squares, huge_sketch[LANES], tiny_squares;
    int64_t num_nan, num_pos_inf, num_neg_inf, num_zero;
    uint64_t hash;
} Totals;

/* The packed form that the journal stores. */
typedef struct {
    double min, max, mean, norm;
    int64_t num_nan, num_pos_inf, num_neg_inf, num_zero;
    uint64_t hash;
    double sketch[LANES];
} Statistics;

static void totals_init(Totals *t) {
    memset(t, 0, sizeof *t);
    t->min = INFINITY;
    t->max = -INFINITY;
}

static void totals_merge(Totals *t, const Totals *other) {
    t->min = fmin(t->min, other->min);
    t->max = fmax(t->max, other->max);
    t->sum += other->sum;
    t->squares += other->squares;
    t->huge_sum += other->huge_sum;
    t->huge_squares += other->huge_squares;
    t->tiny_squares += other->tiny_squares;
    t->num_nan += other->num_nan;
    t->num_pos_inf += other->num_pos_inf;
    t->num_neg_inf += other->num_neg_inf;
    t->num_zero += other->num_zero;
    t->hash += other->hash;
    for (int i = 0; i < LANES; i++) {
        t->sketch[i] += other->sketch[i];
        t->huge_sketch[i] += other->huge_sketch[i];
    }
}

INLINE double saturate(double x) { return x > DBL_MAX ? DBL_MAX : x < -DBL_MAX ? -DBL_MAX : x; }

static void totals_finish(const Totals *t, int64_t numel, Statistics *s) {
    int64_t num_finite = numel - t->num_nan - t->num_pos_inf - t->num_neg_inf;
    *s = (Statistics){NAN, NAN, NAN, NAN, t->num_nan, t->num_pos_inf, t->num_neg_inf, t->num_zero, t->hash, {0}};
    if (!num_finite) return;
    s->min = t->min;
    s->max = t->max;
    s->mean = saturate(t->sum / num_finite + t->huge_sum / num_finite * RESCALE);
    s->norm = sqrt(t->squares);
    if (t->huge_squares || t->tiny_squares)
        s->norm = saturate(hypot(hypot(s->norm, sqrt(t->tiny_squares) / RESCALE), sqrt(t->huge_squares) * RESCALE));
    for (int i = 0; i < LANES; i++) s->sketch[i] = saturate(t->sketch[i] + t->huge_sketch[i] * RESCALE);
}

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float float_from_half(uint16_t half) {
    uint32_t exponent = half >> 10 & 31, mantissa = half & 1023;
    float magnitude = exponent == 0    ? (float)(int32_t)mantissa * 0x1p-24f
                      : exponent == 31 ? float_from_bits(0x7F800000u | mantissa << 13)
                                       : float_from_bits((exponent + 112) << 23 | mantissa << 13);
    return half >> 15 ? -magnitude : magnitude;
}

/* Widens elements of any dtype to their raw bits and their value. */
INLINE void decode(int dtype, const char *data, size_t count, uint64_t *restrict words, double *restrict values) {
#define DECODE(raw_type, value)                                \
    for (size_t i = 0; i < count; i++) {                       \
        raw_type raw;                                          \
        memcpy(&raw, data + i * sizeof raw, sizeof raw);       \
        words[i] = raw;                                        \
        values[i] = value;                                     \
    }                                                          \
    break
    switch (dtype) {
    case F32: DECODE(uint32_t, float_from_bits(raw));
    case BF16: DECODE(uint16_t, float_from_bits((uint32_t)raw << 16));
    case F16: DECODE(uint16_t, float_from_half(raw));
    case F64:
        memcpy(words, data, count * 8);
        memcpy(values, data, count * 8);
        break;
    case BOOL:
    case U8: DECODE(uint8_t, raw);
    case I8: DECODE(uint8_t, (int8_t)raw);
    case I16: DECODE(uint16_t, (int16_t)raw);
    case U16: DECODE(uint16_t, raw);
    case I32: DECODE(uint32_t, (int32_t)raw);
    case U32: DECODE(uint32_t, raw);
    case I64: DECODE(uint64_t, (double)(int64_t)raw);
    case U64: DECODE(uint64_t, (double)raw);
    default: DECODE(uint8_t, float8_values[dtype - FIRST_FLOAT8][raw]);
    }
#undef DECODE
}

/* One element at a time: for the ends of a run that fill no group, and for extreme doubles. */
static void add_elements(Totals *t, const uint64_t *words, const double *values, size_t count, uint64_t position) {
    for (size_t i = 0; i < count; i++, position++) {
        uint32_t seed = group_seed(position / LANES), lane = position % LANES;
        uint32_t key = (seed | 1) * lane_keys[lane];
        t->hash += (words[i] & 0xFFFFFFFFu) * key + (words[i] >> 32) * (uint32_t)(key * HIGH_WORD_KEY);
        double x = values[i], magnitude = fabs(x);
        if (!(magnitude <= DBL_MAX)) {
            ++*(x != x ? &t->num_nan : x > 0 ? &t->num_pos_inf : &t->num_neg_inf);
            continue;
        }
        if (x < t->min) t->min = x;
        if (x > t->max) t->max = x;
        t->num_zero += x == 0;
        uint32_t bucket = (lane + seed) % LANES;
        if (magnitude > HUGE_MAGNITUDE) {
            x /= RESCALE;
            t->huge_sum += x;
            t->huge_squares += x * x;
            t->huge_sketch[bucket] += key >> 31 ? -x : x;
            continue;
        }
        t->sum += x;
        t->sketch[bucket] += key >> 31 ? -x : x;
        if (magnitude < TINY_MAGNITUDE) t->tiny_squares += (x * RESCALE) * (x * RESCALE);
        else t->squares += x * x;
    }
}
