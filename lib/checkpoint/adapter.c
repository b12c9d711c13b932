#include "lib/checkpoint/adapter.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/adapter_config.h"

#define PEFT_PREFIX "base_model.model."

enum { SAMPLE_BYTES = 1024 };

/* One of the base's tensors. */
struct entry {
    struct tensor_name key;
    const struct stored_tensor *stored;
    struct change change;
};

struct adapter {
    struct safetensors *file;
    struct entry *entries; /* sorted by key; once open, only those that change */
    size_t n_entries;
};

/* The two factors of a module, under PEFT's names. An embedding's are stored transposed. */
static const struct pair_names {
    const char *a, *b;
    bool transposed;
} pairs[] = {{".lora_A.weight", ".lora_B.weight", false},
             {".lora_embedding_A", ".lora_embedding_B", true}};

static struct tensor_name key_of(const char *name) {
    static const char *const wrappers[] = {"base_model.",     "base_layer.", "model.",
                                           "language_model.", "text_model.", "vision_model."};
    struct tensor_name key = {""};
    for (size_t len = 0, n; *name; name += n) {
        n = strcspn(name, ".");
        n += name[n] == '.';
        bool kept = len + n < sizeof key.text;
        for (size_t i = 0; i < COUNT_OF(wrappers); i++)
            kept &= strncmp(name, wrappers[i], strlen(wrappers[i])) != 0;
        memcpy(key.text + len, name, kept ? n : 0);
        len += kept ? n : 0;
    }
    return key;
}

static int by_key(const void *a, const void *b) {
    return strcmp(((const struct entry *)a)->key.text, ((const struct entry *)b)->key.text);
}

static struct entry *find(const struct adapter *a, const char *name) {
    struct entry sought = {.key = key_of(name)};
    return a && a->n_entries ? bsearch(&sought, a->entries, a->n_entries, sizeof sought, by_key)
                             : NULL;
}

static void list_base(struct adapter *a, const struct safetensors *base) {
    const struct stored_tensor *tensors = safetensors_list(base, &a->n_entries);
    a->entries = xcalloc(a->n_entries + 1, sizeof *a->entries);
    for (size_t i = 0; i < a->n_entries; i++)
        a->entries[i] = (struct entry){key_of(tensors[i].name), .stored = &tensors[i]};
    qsort(a->entries, a->n_entries, sizeof *a->entries, by_key);
    /* A head that is tied to the embeddings is not stored, but can be adapted. */
    const struct entry *embeddings = find(a, "embed_tokens.weight");
    if (embeddings && !find(a, "lm_head.weight")) {
        a->entries[a->n_entries++] =
            (struct entry){{"lm_head.weight"}, .stored = embeddings->stored};
        qsort(a->entries, a->n_entries, sizeof *a->entries, by_key);
    }
}

static uint64_t width_of(const struct shape *shape) {
    uint64_t width = 1;
    for (uint32_t i = 1; i < shape->rank; i++)
        width *= shape->dims[i];
    return width;
}

static enum status misfit(const struct stored_tensor *t, const struct entry *e, struct error *err) {
    struct tensor_name has = shape_text(&t->shape), theirs = shape_text(&e->stored->shape);
    return error_set(err, ST_INVALID, "tensor %s has shape %s, which does not fit the model's %s",
                     t->name, has.text, theirs.text);
}

static enum status no_place(const struct stored_tensor *t, struct error *err) {
    return error_set(err, ST_INVALID, "tensor %s belongs to nothing in this model", t->name);
}

static enum status add_pair(struct adapter *adapter, const struct adapter_config *config,
                            const struct stored_tensor *a, const struct pair_names *names,
                            struct error *err) {
    int len = (int)(strlen(a->name) - strlen(names->a));
    struct tensor_name module = tensor_name("%.*s", len, a->name);
    struct tensor_name partner = tensor_name("%s%s", module.text, names->b);
    struct tensor_name weight = tensor_name("%s.weight", module.text);
    struct stored_tensor *b = safetensors_find(adapter->file, partner.text);
    struct entry *e = find(adapter, weight.text);
    if (!e || e->change.update.rank)
        return no_place(a, err);
    if (!b)
        return error_set(err, ST_INVALID, "tensor %s is missing", partner.text);
    b->used = true;

    bool prefixed = strncmp(module.text, PEFT_PREFIX, strlen(PEFT_PREFIX)) == 0;
    const char *path = module.text + (prefixed ? strlen(PEFT_PREFIX) : 0);
    uint32_t rank = adapter_config_rank(config, path);
    if (a->shape.dims[0] != rank || width_of(&b->shape) != rank)
        return error_set(err, ST_INVALID, "%s does not have the rank %u of adapter_config.json",
                         path, rank);
    uint64_t rows = e->stored->shape.dims[0], cols = width_of(&e->stored->shape);
    uint64_t inputs = names->transposed ? rows : cols, outputs = names->transposed ? cols : rows;
    if (width_of(&a->shape) != inputs || b->shape.dims[0] != outputs)
        return misfit(b->shape.dims[0] != outputs ? b : a, e, err);
    struct factor in = {a->data, a->type, 1, inputs}, out = {b->data, b->type, rank, 1};
    e->change.update =
        (struct low_rank){rank, adapter_config_scale(config, path), names->transposed ? in : out,
                          names->transposed ? out : in};
    return ST_OK;
}

/* PEFT also saves whole tensors: modules_to_save, trained biases and adapted embeddings. */
static enum status add_replacement(struct adapter *a, const struct stored_tensor *t,
                                   struct error *err) {
    struct entry *e = find(a, t->name);
    if (!e || e->change.replacement)
        return no_place(t, err);
    if (!shape_equal(&t->shape, &e->stored->shape))
        return misfit(t, e, err);
    e->change.replacement = t;
    return ST_OK;
}

static const struct pair_names *pair_started_by(const char *name) {
    for (const struct pair_names *p = pairs; p < pairs + COUNT_OF(pairs); p++)
        if (strlen(name) > strlen(p->a) && strcmp(name + strlen(name) - strlen(p->a), p->a) == 0)
            return p;
    return NULL;
}

static enum status add_changes(struct adapter *a, const struct adapter_config *config,
                               struct error *err) {
    size_t n, kept = 0;
    const struct stored_tensor *tensors = safetensors_list(a->file, &n);
    /* In the order of names, an A comes before its B. */
    for (const struct stored_tensor *t = tensors; t < tensors + n; t++) {
        const struct pair_names *pair = pair_started_by(t->name);
        if (!t->data || t->type == DTYPE_F8)
            return error_set(err, ST_INVALID, "tensor %s is %s; BF16, F16 and F32 are supported",
                             t->name, t->type_name);
        if (pair)
            TRY(add_pair(a, config, t, pair, err));
        else if (!t->used)
            TRY(add_replacement(a, t, err));
    }
    for (size_t i = 0; i < a->n_entries; i++)
        if (a->entries[i].change.replacement || a->entries[i].change.update.rank)
            a->entries[kept++] = a->entries[i];
    a->n_entries = kept;
    return ST_OK;
}

static enum status read_tensors(struct adapter *a, const struct adapter_config *config,
                                const char *dir, const struct safetensors *base,
                                struct error *err) {
    a->file = safetensors_open_file(dir, "adapter_model.safetensors", err);
    if (!a->file)
        return err->code;
    list_base(a, base);
    return add_changes(a, config, err);
}

struct adapter *adapter_open(const char *dir, const struct safetensors *base, struct error *err) {
    struct adapter *a = xcalloc(1, sizeof *a);
    struct adapter_config config;
    enum status status = adapter_config_read(&config, dir, err);
    if (status == ST_OK && base)
        status = read_tensors(a, &config, dir, base, err);
    adapter_config_free(&config);
    if (status == ST_OK)
        return a;
    error_prefix(err, "--lora");
    adapter_close(a);
    return NULL;
}

void adapter_close(struct adapter *a) {
    if (!a)
        return;
    safetensors_close(a->file);
    free(a->entries);
    free(a);
}

struct change adapter_change(const struct adapter *a, const char *tensor) {
    const struct entry *e = find(a, tensor);
    return e ? e->change : (struct change){0};
}

bool adapter_touches(const struct adapter *a, const char *name) {
    struct tensor_name key = key_of(name);
    size_t len = strlen(key.text);
    for (size_t i = 0; a && i < a->n_entries; i++) {
        const char *other = a->entries[i].key.text;
        if (strncmp(other, key.text, len) == 0 && (other[len] == '.' || !other[len]))
            return true;
    }
    return false;
}

void adapter_identify(const struct adapter *a, struct buf *out) {
    if (!a || !a->file)
        return;
    for (const struct entry *e = a->entries; e < a->entries + a->n_entries; e++)
        buf_printf(out, "%s %a\n", e->key.text, e->change.update.scale);
    size_t n;
    const struct stored_tensor *tensors = safetensors_list(a->file, &n);
    for (size_t i = 0; i < n; i++)
        buf_append(out, tensors[i].bytes, MIN(tensors[i].n_bytes, SAMPLE_BYTES));
}
