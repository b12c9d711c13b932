#include "lib/checkpoint/adapter.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/adapter_config.h"

#define PEFT_PREFIX "base_model.model."
#define WRAPPED ".base_layer"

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

/* A is [experts * rank, inputs] and B is [outputs, rank * experts]. */
struct pair {
    const struct stored_tensor *a, *b;
    struct tensor_name path; /* as the config's patterns see it */
    bool transposed;
};

/* For `experts` matrices of rows x cols, of which `e` holds the first, or a part of it. */
static enum status make_update(struct low_rank *out, const struct pair *p,
                               const struct adapter_config *config, const struct entry *e,
                               const uint64_t size[3], struct error *err) {
    uint64_t experts = size[0], inputs = size[p->transposed ? 1 : 2],
             outputs = size[p->transposed ? 2 : 1];
    uint32_t rank = adapter_config_rank(config, p->path.text);
    if (p->a->shape.dims[0] != experts * rank || width_of(&p->b->shape) != experts * rank)
        return error_set(err, ST_INVALID, "%s does not have the rank %u of adapter_config.json",
                         p->path.text, rank);
    if (width_of(&p->a->shape) != inputs || p->b->shape.dims[0] != outputs)
        return misfit(p->b->shape.dims[0] != outputs ? p->b : p->a, e, err);
    struct factor in = {p->a->data, p->a->type, 1, inputs, rank * inputs};
    struct factor to = {p->b->data, p->b->type, experts * rank, experts, 1};
    *out = (struct low_rank){rank, adapter_config_scale(config, p->path.text),
                             p->transposed ? in : to, p->transposed ? to : in, size[1]};
    return ST_OK;
}

static struct entry *find_expert(const struct adapter *a, const char *module, uint64_t index,
                                 const char *part) {
    struct tensor_name name = tensor_name("%s.%" PRIu64 ".%s_proj.weight", module, index, part);
    return find(a, name.text);
}

/* transformers stacks experts in memory, and PEFT adapts the stack, however they are stored. */
static enum status add_to_each_expert(struct adapter *a, const struct adapter_config *config,
                                      const struct pair *p, const char *module, bool down,
                                      struct error *err) {
    const char *parts[] = {down ? "down" : "gate", "up"};
    uint64_t n_parts = down ? 1 : 2, experts = 0;
    while (find_expert(a, module, experts, parts[0]))
        experts++;
    const struct entry *first = find_expert(a, module, 0, parts[0]);
    if (!first)
        return no_place(p->a, err);
    const struct shape *shape = &first->stored->shape;
    struct low_rank all;
    TRY(make_update(&all, p, config, first,
                    (uint64_t[]){experts, n_parts * shape->dims[0], width_of(shape)}, err));
    for (uint64_t i = 0; i < experts * n_parts; i++) {
        struct entry *e = find_expert(a, module, i / n_parts, parts[i % n_parts]);
        if (!e || e->change.update.rank || !shape_equal(&e->stored->shape, shape))
            return no_place(p->a, err);
        struct low_rank *own = &e->change.update;
        *own = all;
        own->rows.data +=
            dtype_size(all.rows.type) *
            (i / n_parts * all.rows.expert_step + i % n_parts * shape->dims[0] * all.rows.step);
        own->cols.data += dtype_size(all.cols.type) * (i / n_parts * all.cols.expert_step);
    }
    return ST_OK;
}

/* Of two adapted tensors in one module, the first is wrapped by the second, as its base_layer. */
static const char *targeted_parameter(const struct adapter_config *config, const char *module,
                                      bool wrapped) {
    static const char *const names[] = {"gate_up_proj", "down_proj", "weight"};
    const char *found = NULL;
    for (size_t i = 0; i < COUNT_OF(names) && !(found && wrapped); i++) {
        struct tensor_name path = tensor_name("%s.%s", module, names[i]);
        found = patterns_find(&config->parameters, path.text) >= 0 ? names[i] : found;
    }
    return found;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) > strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static enum status place_pair(struct adapter *a, const struct adapter_config *config, struct pair p,
                              struct error *err) {
    struct tensor_name module = p.path;
    bool wrapped = ends_with(module.text, WRAPPED);
    module.text[strlen(module.text) - (wrapped ? strlen(WRAPPED) : 0)] = '\0';
    const char *parameter = targeted_parameter(config, module.text, wrapped);
    struct tensor_name tensor = tensor_name("%s.%s", module.text, parameter ? parameter : "weight");
    bool experts = parameter && strcmp(parameter, "weight") != 0;
    p.path = parameter ? tensor : module;
    p.transposed |= experts && config->experts_transposed;
    struct entry *e = find(a, tensor.text);
    if (!e && experts)
        return add_to_each_expert(a, config, &p, module.text, strcmp(parameter, "down_proj") == 0,
                                  err);
    if (!e || e->change.update.rank || e->stored->shape.rank < (experts ? 3U : 2U))
        return no_place(p.a, err);
    const struct shape *shape = &e->stored->shape;
    const uint64_t matrix[] = {1, shape->dims[0], width_of(shape)};
    return make_update(&e->change.update, &p, config, e, experts ? shape->dims : matrix, err);
}

static enum status add_pair(struct adapter *adapter, const struct adapter_config *config,
                            const struct stored_tensor *a, const struct pair_names *names,
                            struct error *err) {
    struct tensor_name module =
        tensor_name("%.*s", (int)(strlen(a->name) - strlen(names->a)), a->name);
    struct tensor_name partner = tensor_name("%s%s", module.text, names->b);
    struct stored_tensor *b = safetensors_find(adapter->file, partner.text);
    if (!b)
        return error_set(err, ST_INVALID, "tensor %s is missing", partner.text);
    b->used = true;
    /* Training that diverged still saves its adapter. */
    TRY(stored_check_finite(a, err));
    TRY(stored_check_finite(b, err));
    bool prefixed = strncmp(module.text, PEFT_PREFIX, strlen(PEFT_PREFIX)) == 0;
    struct tensor_name path = tensor_name("%s", module.text + (prefixed ? strlen(PEFT_PREFIX) : 0));
    return place_pair(adapter, config, (struct pair){a, b, path, names->transposed}, err);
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
        if (ends_with(name, p->a))
            return p;
    return NULL;
}

static enum status add_changes(struct adapter *a, const struct adapter_config *config,
                               struct error *err) {
    size_t n, kept = 0;
    const struct stored_tensor *tensors = safetensors_list(a->file, &n);
    for (const struct stored_tensor *t = tensors; t < tensors + n; t++)
        if (!t->data || t->type == DTYPE_F8)
            return error_set(err, ST_INVALID, "tensor %s is %s; BF16, F16 and F32 are supported",
                             t->name, t->type_name);
    /* In the order of names, an A comes before its B. */
    for (const struct stored_tensor *t = tensors; t < tensors + n; t++) {
        const struct pair_names *pair = pair_started_by(t->name);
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
