/* ops.h: the table of operations that models are written against, and that each backend fills in.
 *
 * Ops queue work in order and return nothing: the first failure is kept, and surfaces at
 * fence_wait. Every pointer in an op's arguments is device memory. Activations have the device's
 * `act` type unless stated, and strides and the widths of inputs are multiples of 8. One thread. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"
#include "lib/compute/sampling.h"
#include "lib/compute/tensor.h"

/* y[i] = table[ids[i]], or rows[row_of[i]] where row_of is given and not negative. */
struct embed_op {
    struct tensor y; /* act or F32 */
    struct tensor table, rows;
    const int32_t *ids, *row_of;
};

/* Cuts n tiles of 8-bit RGB into square patches, row by row, dropping any partial ones. A row of
 * y is a patch as (channel, y, x), each value (pixel - mean) / std, and then zeros. */
struct patchify_op {
    struct tensor y;
    const uint8_t *pixels;
    uint32_t n, width, height, patch;
    float mean[3], std[3];
};

enum norm_kind { NORM_RMS, NORM_LAYER };

struct norm {
    enum norm_kind kind;
    float eps;
    struct tensor gain, bias; /* F32; the bias is optional */
};

/* y[i] = norm(x[index[i]]), or of x[i] without an index. At most NORM_MAX_COLS wide. */
struct norm_op {
    struct tensor y, x; /* x: act or F32 */
    struct norm norm;
    const int32_t *index;
};

enum activation {
    ACT_NONE,
    ACT_GELU_TANH,
    ACT_SWIGLU,           /* w has 2 * y.cols rows: silu(first half) * second half */
    ACT_SWIGLU_GATE_LAST, /* first half * silu(second half) */
};

static inline bool activation_is_gated(enum activation act) {
    return act == ACT_SWIGLU || act == ACT_SWIGLU_GATE_LAST;
}

/* y = act(scale * x w^T + bias), added to y with `accumulate`, which excludes an activation. */
struct linear_op {
    struct tensor y;    /* act, or F32 if there is neither a bias nor an activation */
    struct tensor x, w; /* x has y.rows rows; w is [out, x.cols] */
    struct tensor bias; /* optional */
    enum activation act;
    float scale; /* 0 stands for 1 */
    bool accumulate;
    void *scratch; /* gated activations: room for y.rows * w.rows activations */
};

enum rope_style {
    ROPE_NONE,
    ROPE_HALVES, /* rotates value i with i + head_dim / 2 */
    ROPE_PAIRS,  /* rotates value 2i with 2i + 1 */
};

struct heads {
    uint32_t q, kv, dim;
};

/* Rotates the queries in place, and writes the rotated keys and the values to the cache. */
struct rope_store_op {
    struct tensor qkv; /* a row is all queries, all keys, all values */
    struct tensor k_cache, v_cache;
    struct heads heads;
    enum rope_style style;
    const float *frequencies; /* heads.dim / 2 */
    const int32_t *positions;
    const int32_t *cache_rows; /* negative: a padding row, left alone */
};

struct attention_seq {
    uint32_t q_start, q_len; /* its queries are the last q_len of kv_len tokens; 0 is padding */
    uint32_t kv_len;
    int32_t pages; /* token i is in page page_table[pages + i / KV_PAGE_TOKENS] */
};

/* Softmax attention scaled by 1 / sqrt(heads.dim). Only pages that a query can see are read. */
struct attention_op {
    struct tensor y, q, k, v;
    struct heads heads;
    const struct attention_seq *seqs;
    uint32_t n_seqs, max_q_len;
    const uint32_t *page_table; /* NULL: a sequence's keys and values start at row q_start */
    bool causal;
    uint32_t window; /* with causal: tokens seen, the query's own included; 0 is all */
};

enum routing {
    ROUTE_SOFTMAX, /* over the chosen logits */
    ROUTE_SIGMOID,
    ROUTE_SIGMOID_NORMALISED,
};

struct experts {
    uint32_t count, active, width;
    enum routing routing;
    struct tensor router;  /* [count, hidden] */
    struct tensor gate_up; /* [count * 2 * width, hidden]: each expert's gate, then its up */
    struct tensor down;    /* [count * hidden, width] */
};

/* y += scale * the weighted SwiGLU MLPs of each row's `active` best experts. */
struct experts_op {
    struct tensor y, x; /* y: F32 */
    struct experts experts;
    float scale;
    const uint32_t *live_rows; /* rows from this count on are padding, left alone */
    uint32_t *touched;         /* grows by the number of distinct experts used */
    void *scratch;             /* experts_scratch bytes */
};

/* What sampling remembers of each slot's sequence. */
struct sampler_state {
    int32_t *last_token; /* [slots] */
    uint32_t *counts;    /* [slots, vocab]: times generated, plus COUNT_IN_PROMPT */
    uint32_t vocab;
};

#define COUNT_IN_PROMPT 0x80000000U
enum { TOKEN_LAST_SAMPLED = -1 };

struct feed_seq {
    uint32_t slot, start, n; /* tokens[start, start + n); n is 0 for padding */
    uint32_t n_prompt;       /* how many of them are prompt */
    bool count, reset;       /* keep counts, and clear them first */
};

/* Replaces a sequence's first token if it is TOKEN_LAST_SAMPLED, and counts its tokens. */
struct feed_op {
    int32_t *tokens;
    const struct feed_seq *seqs;
    uint32_t n_seqs;
    struct sampler_state state;
};

struct sample_row {
    struct sampling sampling;
    int32_t slot;   /* negative: padding */
    uint32_t index; /* of the new token in its sequence */
    uint32_t first_bias, n_biases;
};

/* Chooses a token for each row of logits, which stay as they are, and records it in the slot. */
struct sample_op {
    struct sampled *out;
    struct tensor logits, scratch; /* F32, of one shape */
    const struct sample_row *rows;
    const struct token_bias *biases;
    struct sampler_state state;
};

struct device;
struct graph;

enum { DEVICE_FENCES = 2 };

struct ops {
    void (*close)(struct device *d);
    /* Zeroed memory, or NULL. `host` memory is for the CPU, and copies to and from it overlap. */
    void *(*alloc)(struct device *d, size_t bytes, bool host);
    void (*release)(struct device *d, void *memory, bool host);
    /* From `host` memory, the source must stay as it is until a later fence has passed. */
    void (*upload)(struct device *d, void *to, const void *from, size_t bytes);
    void (*download)(struct device *d, void *to, const void *from, size_t bytes);

    /* A fence passes when everything queued before it is done. */
    void (*fence_set)(struct device *d, uint32_t fence);
    bool (*fence_passed)(struct device *d, uint32_t fence);
    void (*fence_wait)(struct device *d, uint32_t fence);

    /* The remaining device-level entries are NULL on a CPU. */
    void (*memory)(struct device *d, uint64_t *total, uint64_t *available);
    /* Ops between these two are recorded and not run. The device owns the graph. */
    void (*record_begin)(struct device *d);
    struct graph *(*record_end)(struct device *d);
    void (*replay)(struct device *d, struct graph *graph);

    bool (*takes_head_dim)(uint32_t dim);
    size_t (*experts_scratch)(const struct experts *experts, uint32_t max_rows);

    /* Dense tensors only: seeded values, uniform with this mean and deviation. */
    void (*fill_random)(struct device *d, struct tensor t, uint64_t seed, float mean, float std);
    void (*embed)(struct device *d, const struct embed_op *op);
    void (*patchify)(struct device *d, const struct patchify_op *op);
    void (*norm)(struct device *d, const struct norm_op *op);
    void (*linear)(struct device *d, const struct linear_op *op);
    void (*rope_store)(struct device *d, const struct rope_store_op *op);
    void (*attention)(struct device *d, const struct attention_op *op);
    void (*experts)(struct device *d, const struct experts_op *op);
    void (*feed)(struct device *d, const struct feed_op *op);
    void (*sample)(struct device *d, const struct sample_op *op);
};

/* A backend's own state follows this in memory. */
struct device {
    const struct ops *op; /* NULL for a device that only counts bytes */
    char name[96];
    enum dtype act;
    bool is_gpu;
    struct error error; /* the first failure */
    uint64_t allocated;
    struct allocation *allocations;
};

/* The one symbol of the CUDA library. It refuses a program of another release. */
typedef struct device *cuda_open_fn(const char *version, struct error *err);
#define CUDA_OPEN_SYMBOL "tessera_cuda_open"
