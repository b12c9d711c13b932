/* A prompt that comes ready for the model: token ids, embedding rows and positions. */
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/safetensors.h"
#include "router/api/request.h"
#include "router/dispatch/rows.h"

/* A worker asks for whole spans, so short ones let it keep to its budget. */
enum { MAX_SPAN_ROWS = 1024 };

static struct stored_tensor *take(struct safetensors *file, const char *name) {
    struct stored_tensor *t = safetensors_find(file, name);
    if (t)
        t->used = true;
    return t;
}

/* Whether the tensor is [first, last], perhaps with a batch of one, before them or else between. */
static bool has_shape(const struct stored_tensor *t, uint64_t first, uint64_t last,
                      bool batch_first) {
    const uint64_t *dims = t->shape.dims;
    if (t->shape.rank == 3)
        return dims[batch_first] == first && dims[!batch_first] == 1 && dims[2] == last;
    return t->shape.rank == 2 && dims[0] == first && dims[1] == last;
}

static enum status wrong_shape(const struct stored_tensor *t, const char *expected,
                               struct error *err) {
    struct buf shape = {0};
    buf_putc(&shape, '[');
    for (uint32_t i = 0; i < t->shape.rank; i++)
        buf_printf(&shape, "%s%" PRIu64, i ? ", " : "", t->shape.dims[i]);
    error_set(err, ST_INVALID, "%s has the shape %s], and must be %s", t->name, shape.data,
              expected);
    buf_free(&shape);
    return ST_INVALID;
}

/* Reads planes of n integers below `limit`, and writes them token by token. */
static enum status read_integers(const struct stored_tensor *t, size_t n, size_t planes,
                                 uint32_t limit, uint32_t *out, struct error *err) {
    bool wide = strcmp(t->type_name, "I64") == 0;
    if (!wide && strcmp(t->type_name, "I32") != 0)
        return error_set(err, ST_INVALID, "%s is %s, and must be I64 or I32", t->name,
                         t->type_name);
    size_t size = wide ? sizeof(int64_t) : sizeof(int32_t);
    if (t->n_bytes != n * planes * size)
        return error_set(err, ST_INVALID, "%s's size in bytes does not match its shape", t->name);
    for (size_t i = 0; i < n * planes; i++) {
        union {
            int64_t wide;
            int32_t narrow;
        } stored;
        memcpy(&stored, t->bytes + i * size, size);
        int64_t value = wide ? stored.wide : stored.narrow;
        if (value < 0 || value >= limit)
            return error_set(err, ST_INVALID,
                             "%s holds %" PRId64 " for token %zu, and may hold 0 to %u", t->name,
                             value, i % n, limit - 1);
        out[i % n * planes + i / n] = (uint32_t)value;
    }
    return ST_OK;
}

static enum status read_ids(struct request *r, const struct stored_tensor *t, struct error *err) {
    if (!t)
        return error_set(err, ST_INVALID, "input_ids is missing");
    uint64_t n = t->shape.dims[t->shape.rank == 2];
    if (n == 0 || (t->shape.rank != 1 && !(t->shape.rank == 2 && t->shape.dims[0] == 1)))
        return wrong_shape(t, "[S], with S at least 1", err);
    if (n >= r->max_model_len)
        return error_set(err, ST_INVALID,
                         "input_ids has %" PRIu64
                         " tokens, and the model's maximum context length leaves room for %u",
                         n, r->max_model_len - 1);
    r->prompt.n_tokens = (uint32_t)n;
    r->prompt.tokens = xcalloc(n, sizeof *r->prompt.tokens);
    return read_integers(t, n, 1, r->service->model->vocab_size, r->prompt.tokens, err);
}

static enum status read_positions(struct request *r, const struct stored_tensor *t,
                                  struct error *err) {
    bool three_planes = r->service->model->three_planes;
    size_t n = r->prompt.n_tokens;
    if (!t && three_planes)
        return error_set(err, ST_INVALID,
                         "position_ids is missing, and this model needs its three planes");
    if (!t)
        return ST_OK;
    if (!has_shape(t, 3, n, false))
        return wrong_shape(t, "[3, 1, S], with S the length of input_ids", err);
    uint32_t *positions = r->prompt.positions = xcalloc(3 * n, sizeof *positions);
    TRY(read_integers(t, n, 3, r->max_model_len - 1, positions, err));
    bool plain = true;
    for (size_t i = 0; i < n; i++) {
        const uint32_t *p = &positions[3 * i];
        bool equal = p[0] == p[1] && p[0] == p[2];
        if (!equal && !three_planes)
            return error_set(
                err, ST_INVALID,
                "position_ids' planes differ at token %zu, and this model has only one", i);
        plain &= equal && p[0] == i;
    }
    if (plain) {
        free(positions);
        r->prompt.positions = NULL;
    }
    return ST_OK;
}

/* Makes a span of each run of placeholders, and returns how many of those there are. */
static uint32_t find_spans(struct request *r) {
    struct prompt *prompt = &r->prompt;
    struct prompt_span *last = NULL;
    size_t capacity = 0;
    for (uint32_t i = 0; i < prompt->n_tokens; i++) {
        if ((int32_t)prompt->tokens[i] != r->service->model->placeholder_id)
            continue;
        if (!last || last->start + last->rows != i || last->rows == MAX_SPAN_ROWS) {
            prompt->spans = xgrow(prompt->spans, &capacity, prompt->n_spans + 1, sizeof *last);
            last = &prompt->spans[prompt->n_spans++];
            *last = (struct prompt_span){.start = i};
        }
        last->rows++;
    }
    uint32_t rows = 0;
    r->given.first_rows = xcalloc(prompt->n_spans, sizeof *r->given.first_rows);
    for (uint32_t i = 0; i < prompt->n_spans; i++) {
        r->given.first_rows[i] = rows;
        rows += prompt->spans[i].rows;
    }
    return rows;
}

/* The index of the first value that is infinite or not a number, or `count`. */
static size_t first_not_finite(const struct given_rows *given, size_t count) {
    /* In both types the last 16 bits hold the whole exponent. */
    size_t step = given->type == PB__ROW_TYPE__ROW_BF16 ? 1 : 2, i = 0;
    const uint16_t *upper = (const uint16_t *)given->data + step - 1;
    while (i < count && (upper[i * step] & 0x7F80) != 0x7F80)
        i++;
    return i;
}

static enum status copy_features(struct request *r, const struct stored_tensor *t, uint32_t rows,
                                 struct error *err) {
    struct given_rows *given = &r->given;
    uint32_t width = r->service->model->hidden_size;
    size_t count = (size_t)rows * width;
    given->type = t->type == DTYPE_BF16 ? PB__ROW_TYPE__ROW_BF16 : PB__ROW_TYPE__ROW_F32;
    given->row_bytes = rows_row_bytes(given->type, width);
    if (!(given->data = malloc(rows * given->row_bytes)))
        return error_set(err, ST_NO_MEMORY, "no memory for image_features");
    dtype_convert(given->data, rows_dtype(given->type), t->data, t->type, count);
    size_t bad = first_not_finite(given, count);
    if (bad < count)
        return error_set(err, ST_INVALID, "image_features[%zu, %zu] is not finite", bad / width,
                         bad % width);
    return ST_OK;
}

static enum status read_features(struct request *r, const struct stored_tensor *t,
                                 struct error *err) {
    const struct prompt_model *model = r->service->model;
    uint32_t rows = find_spans(r);
    uint64_t given = t && t->shape.rank >= 2 ? t->shape.dims[t->shape.rank - 2] : 0;
    if (t && !has_shape(t, given, model->hidden_size, true)) {
        char *expected = xasprintf("[rows, %u]", model->hidden_size);
        wrong_shape(t, expected, err);
        free(expected);
        return ST_INVALID;
    }
    if (t && !t->data)
        return error_set(err, ST_INVALID, "image_features is %s, and must be BF16, F16 or F32",
                         t->type_name);
    if (given && model->placeholder_id < 0)
        return error_set(err, ST_INVALID,
                         "this model has no image placeholder for image_features to fill");
    if (given != rows)
        return error_set(err, ST_INVALID,
                         "image_features has %" PRIu64
                         " rows, but input_ids has %u image placeholders (id %d)",
                         given, rows, model->placeholder_id);
    return t && rows ? copy_features(r, t, rows, err) : ST_OK;
}

static enum status read_tensors(struct request *r, struct safetensors *file, struct error *err) {
    const struct stored_tensor *ids = take(file, "input_ids"),
                               *positions = take(file, "position_ids"),
                               *features = take(file, "image_features");
    if (safetensors_first_unused(file))
        return error_set(err, ST_INVALID,
                         "%.100s is none of input_ids, image_features and position_ids",
                         safetensors_first_unused(file));
    TRY(read_ids(r, ids, err));
    TRY(read_positions(r, positions, err));
    return read_features(r, features, err);
}

enum status request_read_embeds(struct request *r, const void *file, size_t len,
                                struct error *err) {
    struct safetensors *view = safetensors_view(file, len, err);
    bool read = view && read_tensors(r, view, err) == ST_OK;
    safetensors_close(view);
    return read ? ST_OK : error_prefix(err, "embeds");
}
