/* Walks a strided tensor in position order and feeds the vector loops adjacent elements. */
#define MAX_DIMS 64
/* Room for 16 long rows of a transposed matrix, so that all of a cache line is used once it is fetched. */
#define GATHERED_BYTES (128 << 10)

/* Dims that step evenly through one address space, merged. */
typedef struct {
    int num_dims;
    int64_t sizes[MAX_DIMS + 1], strides[MAX_DIMS + 1];
} Dims;

typedef struct {
    int dtype;
    const char *data;
    int64_t numel;
    uint64_t first_position;
    Dims memory, positions;
} Tensor;

typedef void (*AddGroups)(Totals *, int, const char *, size_t, uint64_t);
static AddGroups add_groups;

static void dims_merge(Dims *dims, int num_dims, const int64_t *sizes, const int64_t *strides) {
    int n = 0;
    for (int d = 0; d < num_dims; d++) {
        if (sizes[d] == 1) continue;
        if (n && dims->strides[n - 1] == strides[d] * sizes[d]) dims->sizes[n - 1] *= sizes[d];
        else dims->sizes[n++] = sizes[d];
        dims->strides[n - 1] = strides[d];
    }
    if (!n) dims->sizes[0] = dims->strides[0] = n = 1;
    dims->num_dims = n;
}

static int64_t dims_offset(const Dims *dims, int64_t index) {
    int64_t offset = 0;
    for (int d = dims->num_dims - 1; d > 0; d--) {
        offset += index % dims->sizes[d] * dims->strides[d];
        index /= dims->sizes[d];
    }
    return offset + index * dims->strides[0];
}

/* How many elements from `index` on lie next to each other. */
static int64_t dims_adjacent(const Dims *dims, int64_t index) {
    int last = dims->num_dims - 1;
    if (dims->strides[last] != 1) return 1;
    return dims->sizes[last] - (last ? index % dims->sizes[last] : index);
}

typedef uint32_t four_words __attribute__((vector_size(16), aligned(1)));

/* Transposes a tile of 4 rows and 16 columns of words, which fills whole cache lines. */
INLINE void transpose_tile(uint32_t *to, const uint32_t *from, int64_t length, int64_t stride) {
    four_words columns[16];
    for (int i = 0; i < 16; i++) columns[i] = *(const four_words *)(from + i * stride);
    for (int k = 0; k < 4; k++)
        for (int i = 0; i < 16; i += 4)
            *(four_words *)(to + k * length + i) =
                (four_words){columns[i][k], columns[i + 1][k], columns[i + 2][k], columns[i + 3][k]};
}

/* Returns how many rows it has done. */
static int64_t transpose_words(uint32_t *to, const uint32_t *from, int64_t num_rows, int64_t length, int64_t stride) {
    num_rows -= num_rows % 4;
    int64_t i = 0;
    for (; i + 16 <= length; i += 16)
        for (int64_t row = 0; row < num_rows; row += 4)
            transpose_tile(to + row * length + i, from + row + i * stride, length, stride);
    for (; i < length; i++)
        for (int64_t row = 0; row < num_rows; row++) memcpy(to + row * length + i, from + row + i * stride, 4);
    return num_rows;
}

INLINE void copy_rows(char *to, const char *from, int64_t num_rows, int64_t row_stride, int64_t length,
                      int64_t stride, int item) {
    if (stride == 1) {
        for (int64_t row = 0; row < num_rows; row++)
            memcpy(to + row * length * item, from + row * row_stride * item, length * item);
    } else if (row_stride == 1) { /* transposed: go down the columns, so that each cache line is fetched once */
        int64_t done = item == 4 ? transpose_words((uint32_t *)to, (const uint32_t *)from, num_rows, length, stride) : 0;
        for (int64_t i = 0; done < num_rows && i < length; i++)
            for (int64_t row = done; row < num_rows; row++)
                memcpy(to + (row * length + i) * item, from + (row + i * stride) * item, item);
    } else {
        for (int64_t row = 0; row < num_rows; row++)
            for (int64_t i = 0; i < length; i++)
                memcpy(to + (row * length + i) * item, from + (row * row_stride + i * stride) * item, item);
    }
}

static void gather(const Tensor *tensor, int64_t index, int64_t count, char *to) {
    const Dims *dims = &tensor->memory;
    int item = ITEM_BYTES[tensor->dtype], last = dims->num_dims - 1;
    int64_t row_length = dims->sizes[last], stride = dims->strides[last];
    while (count) {
        const char *from = tensor->data + dims_offset(dims, index) * item;
        int64_t length = row_length - index % row_length, num_rows = 1, row_stride = 0;
        if (length > count) length = count;
        if (last && length == row_length) {
            num_rows = dims->sizes[last - 1] - index / row_length % dims->sizes[last - 1];
            if (num_rows > count / length) num_rows = count / length;
            row_stride = dims->strides[last - 1];
        }
        switch (item) {
        case 1: copy_rows(to, from, num_rows, row_stride, length, stride, 1); break;
        case 2: copy_rows(to, from, num_rows, row_stride, length, stride, 2); break;
        case 4: copy_rows(to, from, num_rows, row_stride, length, stride, 4); break;
        default: copy_rows(to, from, num_rows, row_stride, length, stride, 8);
        }
        int64_t copied = num_rows * length;
        index += copied, count -= copied, to += copied * item;
    }
}

/* Adds the elements from `index` up to `end`, counted in row-major order. */
static void add_range(Totals *t, const Tensor *tensor, int64_t index, int64_t end) {
    uint64_t gathered[GATHERED_BYTES / 8];
    int item = ITEM_BYTES[tensor->dtype];
    while (index < end) {
        uint64_t position = tensor->first_position + dims_offset(&tensor->positions, index);
        int64_t count = dims_adjacent(&tensor->positions, index);
        int64_t room = position % LANES ? LANES - position % LANES : GATHERED_BYTES / item;
        int64_t tile = LANES * tensor->memory.sizes[tensor->memory.num_dims - 1];
        if (room > tile) room -= room % tile;
        if (count > end - index) count = end - index;
        if (count > room) count = room;
        if (count > LANES) count -= count % LANES;

        const char *data = (const char *)gathered;
        if (dims_adjacent(&tensor->memory, index) >= count)
            data = tensor->data + dims_offset(&tensor->memory, index) * item;
        else gather(tensor, index, count, (char *)gathered);

        if (count >= LANES) {
            for (int64_t done = 0; done < count; done += BLOCK)
                add_groups(t, tensor->dtype, data + done * item, count - done < BLOCK ? count - done : BLOCK, position + done);
        } else {
            uint64_t words[LANES];
            double values[LANES];
            decode(tensor->dtype, data, count, words, values);
            add_elements(t, words, values, count, position);
        }
        index += count;
    }
}
