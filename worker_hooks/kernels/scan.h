/* The vector loops over whole groups of 16 elements. Included once per instruction set, with:
 *   NAME(x)       x, made unique            WIDTH         floats per vector
 *   MUL32(a, b)   64-bit products of the low 32 bits of each 64-bit lane
 *   MINF, MAXF, MIND, MAXD                  WIDEN_LOW, WIDEN_HIGH   half of the floats, as doubles
 *   LOAD_U16(p)   zero-extended             LOAD_F16(p)   converted; optional
 *   ROTATE(x, by), COUNT_ZEROS(count, x)    optional, where one vector holds a group
 */
#define vf NAME(vf)
#define vu NAME(vu)
#define vd NAME(vd)
#define vq NAME(vq)
typedef float vf __attribute__((vector_size(WIDTH * 4), aligned(1)));
typedef uint32_t vu __attribute__((vector_size(WIDTH * 4), aligned(1)));
typedef double vd __attribute__((vector_size(WIDTH * 4), aligned(1)));
typedef uint64_t vq __attribute__((vector_size(WIDTH * 4), aligned(1)));

/* Sums are kept per rotation, so the inner loops need no shuffle. */
#define UNROTATE(sketch, by_rotation)                                                    \
    do {                                                                                 \
        for (int rotation = 0; rotation < LANES; rotation++)                             \
            for (int lane = 0; lane < LANES; lane++)                                     \
                (sketch)[(lane + rotation) % LANES] += (by_rotation)[rotation][lane];    \
    } while (0)

/* The common case, in single precision. Returns 0 and adds nothing if the values don't suit it.
 * Unless `is_wide`, sums are widened only after a short run: that costs about one rounding of a float. */
INLINE int NAME(scan_floats)(Totals *t, int dtype, int is_wide, const char *data, size_t num_groups,
                             const uint32_t *seeds) {
#ifdef ROTATE
    vf sketch = {0};
#else
    float sketch[LANES][LANES] __attribute__((aligned(64))) = {{0}};
#endif
    vf low = (vf){0} + INFINITY, high = (vf){0} - INFINITY;
    vd sum_low = {0}, sum_high = {0}, squares_low = {0}, squares_high = {0};
    vq hash = {0}, odd_hash = {0};
    vu num_zero = {0};
    const size_t run = is_wide ? num_groups : (dtype == F32 ? 16 : 32) * WIDTH / LANES;
    for (size_t first = 0; first < num_groups; first += run) {
        size_t last = first + run < num_groups ? first + run : num_groups;
        vf short_sum = {0}, short_squares = {0};
        for (size_t group = first; group < last; group++) {
            vu seed = (vu){0} + (seeds[group] | 1);
            __builtin_prefetch(data + group * LANES * ITEM_BYTES[dtype] + 4096);
            for (int lane = 0; lane < LANES; lane += WIDTH) {
                const char *at = data + (group * LANES + lane) * ITEM_BYTES[dtype];
                vu bits = dtype == F32 ? *(const vu *)at : LOAD_U16(at);
                vf x = (vf)(dtype == F32 ? bits : bits << 16);
#ifdef LOAD_F16
                if (dtype == F16) x = LOAD_F16(at);
#endif
                vu key = seed * *(const vu *)(lane_keys + lane);
                hash += MUL32((vq)bits, (vq)key);
                odd_hash += MUL32((vq)bits >> 32, (vq)key >> 32);
                vf with_sign = (vf)((vu)x ^ (key & 0x80000000u));
#ifdef ROTATE
                sketch += ROTATE(with_sign, seeds[group] % LANES);
                num_zero = COUNT_ZEROS(num_zero, x);
#else
                *(vf *)(sketch[seeds[group] % LANES] + lane) += with_sign;
                num_zero -= (vu)(x == 0);
#endif
                low = MINF(low, x);
                high = MAXF(high, x);
                if (is_wide) {
                    vd a = WIDEN_LOW(x), b = WIDEN_HIGH(x);
                    sum_low += a, sum_high += b, squares_low += a * a, squares_high += b * b;
                } else {
                    short_sum += x, short_squares += x * x;
                }
            }
        }
        sum_low += WIDEN_LOW(short_sum), sum_high += WIDEN_HIGH(short_sum);
        squares_low += WIDEN_LOW(short_squares), squares_high += WIDEN_HIGH(short_squares);
    }
    sum_low += sum_high, squares_low += squares_high, hash += odd_hash;
    double sum = 0, squares = 0;
    float min = INFINITY, max = -INFINITY;
    for (int i = 0; i < WIDTH / 2; i++) sum += sum_low[i], squares += squares_low[i];
    for (int i = 0; i < WIDTH; i++) min = low[i] < min ? low[i] : min, max = high[i] > max ? high[i] : max;
    float magnitude = -min > max ? -min : max;
    if (!(squares < 0x1p120) || (!is_wide && magnitude != 0 && magnitude < SMALL_MAGNITUDE)) return 0;

    t->sum += sum, t->squares += squares;
    if (min < t->min) t->min = min;
    if (max > t->max) t->max = max;
    for (int i = 0; i < WIDTH; i++) t->num_zero += num_zero[i];
    for (int i = 0; i < WIDTH / 2; i++) t->hash += hash[i];
#ifdef ROTATE
    for (int i = 0; i < LANES; i++) t->sketch[i] += sketch[i];
#else
    UNROTATE(t->sketch, sketch);
#endif
    return 1;
}

/* Any dtype and non-finite values, in double precision. Returns 0 and adds nothing for extreme doubles. */
INLINE int NAME(scan_doubles)(Totals *t, const uint64_t *words, const double *values, size_t num_groups,
                              const uint32_t *seeds) {
    double sketch[LANES][LANES] __attribute__((aligned(64))) = {{0}};
    const vd infinity = (vd){0} + INFINITY;
    vd low = infinity, high = -infinity, sum = {0}, squares = {0};
    vq hash = {0}, num_nan = {0}, num_pos_inf = {0}, num_neg_inf = {0}, num_zero = {0};
    for (size_t group = 0; group < num_groups; group++) {
        vq seed = (vq){0} + (seeds[group] | 1);
        double *buckets = sketch[seeds[group] % LANES];
        for (int lane = 0; lane < LANES; lane += WIDTH / 2) {
            vq word = *(const vq *)(words + group * LANES + lane);
            vd x = *(const vd *)(values + group * LANES + lane);
            vq key = MUL32(seed, *(const vq *)(wide_lane_keys + lane));
            hash += MUL32(word, key) + MUL32(word >> 32, MUL32(key, (vq){0} + HIGH_WORD_KEY));
            vq is_nan = (vq)(x != x), is_pos_inf = (vq)(x == infinity), is_neg_inf = (vq)(x == -infinity);
            vq left_out = is_nan | is_pos_inf | is_neg_inf;
            num_nan -= is_nan, num_pos_inf -= is_pos_inf, num_neg_inf -= is_neg_inf, num_zero -= (vq)(x == 0);
            vq kept = (vq)x & ~left_out;
            low = MIND(low, (vd)(kept | ((vq)infinity & left_out)));
            high = MAXD(high, (vd)(kept | ((vq)-infinity & left_out)));
            sum += (vd)kept, squares += (vd)kept * (vd)kept;
            *(vd *)(buckets + lane) += (vd)(kept ^ (key >> 31 << 63));
        }
    }
    double min = INFINITY, max = -INFINITY;
    for (int i = 0; i < WIDTH / 2; i++) min = low[i] < min ? low[i] : min, max = high[i] > max ? high[i] : max;
    double magnitude = -min > max ? -min : max;
    if (magnitude > HUGE_MAGNITUDE || (magnitude > 0 && magnitude < TINY_MAGNITUDE)) return 0;

    if (min < t->min) t->min = min;
    if (max > t->max) t->max = max;
    for (int i = 0; i < WIDTH / 2; i++) {
        t->sum += sum[i], t->squares += squares[i], t->hash += hash[i], t->num_zero += num_zero[i];
        t->num_nan += num_nan[i], t->num_pos_inf += num_pos_inf[i], t->num_neg_inf += num_neg_inf[i];
    }
    UNROTATE(t->sketch, sketch);
    return 1;
}

/* Adds at most BLOCK adjacent elements, a whole number of groups that starts at `position`. */
static void NAME(add_groups)(Totals *t, int dtype, const char *data, size_t count, uint64_t position) {
    uint32_t seeds[BLOCK / LANES];
    uint32_t first_group = (uint32_t)(position / LANES), num_groups = (uint32_t)(count / LANES);
    for (uint32_t group = 0; group < num_groups; group++) seeds[group] = group_seed(first_group + group);

    /* Squares of small values, such as Adam's second moments, would vanish in a float. */
    int is_narrow = count > MAX_WIDE_COUNT && !(t->max < SMALL_MAGNITUDE && t->min > -SMALL_MAGNITUDE && t->squares);
    if (dtype == F32 && is_narrow && NAME(scan_floats)(t, F32, 0, data, num_groups, seeds)) return;
    if (dtype == F32 && NAME(scan_floats)(t, F32, 1, data, num_groups, seeds)) return;
    if (dtype == BF16 && NAME(scan_floats)(t, BF16, 0, data, num_groups, seeds)) return;
#ifdef LOAD_F16
    if (dtype == F16 && NAME(scan_floats)(t, F16, 0, data, num_groups, seeds)) return;
#endif
    enum { STAGE = 1024 }; /* so that the widened copy stays in the first-level cache */
    uint64_t words[STAGE];
    double values[STAGE];
    for (size_t done = 0; done < count; done += STAGE) {
        size_t staged = count - done < STAGE ? count - done : STAGE;
        decode(dtype, data + done * ITEM_BYTES[dtype], staged, words, values);
        if (!NAME(scan_doubles)(t, words, values, staged / LANES, seeds + done / LANES))
            add_elements(t, words, values, staged, position + done);
    }
}

#undef vf
#undef vu
#undef vd
#undef vq
#undef UNROTATE
#undef NAME
#undef WIDTH
#undef MUL32
#undef MINF
#undef MAXF
#undef MIND
#undef MAXD
#undef WIDEN_LOW
#undef WIDEN_HIGH
#undef LOAD_U16
#undef LOAD_F16
#undef ROTATE
#undef COUNT_ZEROS
