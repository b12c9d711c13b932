/* ops.h: the table of operations that models are written against, and that each backend fills in.
 *
 * Ops queue work in order and return nothing: the first failure is kept, and surfaces at
 * fence_wait. Every pointer in an op's arguments is device memory. Activations have the device's
 * `act` type unless stated, and strides and the widths of inputs are multiples of 8. One thread. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"
#include "lib/base/macros.h"
#include "lib/compute/blocks.h"
#include "lib/compute/group.h"
#include "lib/compute/position.h"
#include "lib/compute/sample_ops.h"
#include "lib/compute/tensor.h"

/* Seeded values, uniform with this mean and deviation. Row i starts at index first + i * pitch of
 * the seed's stream, so a part of a matrix gets the values that the whole would have there. FP8 is
 * stored divided by its scales, which are already set. */
struct random_op {
    struct tensor y;
    uint64_t seed, first, pitch;
    float mean, std;
};

/* y[i] = table[ids[i] - first_id], or rows[row_of[i]] where that is not negative. It is zeros for
 * an id that the table does not hold, and for such a row if there are no rows. */
struct embed_op {
    struct tensor y; /* F32 */
    struct tensor table, rows;
    const int32_t *ids, *row_of;
    uint32_t first_id;
};

struct patch {
    uint32_t offset, pitch; /* in bytes: of its first pixel, and between its rows of pixels */
    float table_y, table_x; /* its place in the position table, from 0 to side - 1 */
};

/* A row of `values` is a square of 8-bit RGB as (channel, frame, y, x), the same in every frame,
 * each value (pixel - mean) / std, and then zeros. The same row of `places` is the position table
 * at the patch's place, interpolated bilinearly. */
struct patchify_op {
    struct tensor values, places;
    const uint8_t *pixels;
    const struct patch *patches;
    uint32_t size, frames;
    float mean[3], std[3];
    struct tensor table; /* [side * side, places.cols] */
    uint32_t side;
};

/* y[i] is the mean of the i-th run of x.rows / y.rows rows of x. */
struct pool_op {
    struct tensor y, x;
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
    ACT_GELU,
    ACT_SWIGLU,           /* w has 2 * y.cols rows: silu(first half) * second half */
    ACT_SWIGLU_GATE_LAST, /* first half * silu(second half) */
};

static inline HOST_AND_DEVICE bool activation_is_gated(enum activation act) {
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
    ROPE_HALVES, /* rotates value i with i + pairs */
    ROPE_PAIRS,  /* rotates value 2i with 2i + 1 */
};

struct rotation {
    float frequency;
    uint32_t plane; /* of the position that it follows */
};

/* Rotates the first 2 * pairs values of a head, which may be none. */
struct rope {
    enum rope_style style;
    uint32_t pairs;
    const struct rotation *rotations;
};

struct heads {
    uint32_t q, kv, dim;
};

/* Normalises each query and key head if there are gains, and rotates them. Queries stay in place;
 * keys and values go to the cache, or without one stay too. */
struct rope_store_op {
    struct tensor qkv; /* a row is all queries, all keys, all values */
    struct tensor k_cache, v_cache;
    struct heads heads;
    struct rope rope;
    struct norm q_norm, k_norm; /* NORM_RMS with no bias */
    const struct position *positions;
    const int32_t *cache_rows; /* with a cache; negative: a padding row, left alone */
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
    /* 0 is no limit. Causal: the tokens seen, the query's own included. Otherwise a sequence falls
     * into runs of this many tokens, and each sees only itself. */
    uint32_t window;
    struct tensor gate; /* optional, shaped like y, which is multiplied by its sigmoid */
};

enum { DELTANET_DIM = 128, DELTANET_TAPS = 4 };

/* Gated DeltaNet. Its channels are all queries, all keys and all values, in heads of DELTANET_DIM;
 * value head h reads key head h / (v_heads / k_heads). The tensors are F32. */
struct deltanet {
    uint32_t k_heads, v_heads;
    struct tensor taps;           /* [channels, DELTANET_TAPS] as one row, oldest first */
    struct tensor a_log, dt_bias; /* one for each value head */
    struct norm norm;             /* NORM_RMS over one head */
};

static inline HOST_AND_DEVICE uint32_t deltanet_channels(const struct deltanet *net) {
    return (2 * net->k_heads + net->v_heads) * DELTANET_DIM;
}

struct deltanet_seq {
    uint32_t slot, start, n; /* rows [start, start + n); n is 0 for padding */
    uint32_t n_past;         /* with 0, whatever the slot holds is forgotten */
};

/* The channels of x pass through a causal convolution and SiLU; q and k are scaled to length 1, and
 * q by DELTANET_DIM^-1/2. Then, for each token and value head, with beta = sigmoid(b):
 *     S *= exp(-exp(a_log) * softplus(a + dt_bias));  S += beta (v - S k) k^T
 *     y = norm(S q) * silu(z) */
struct deltanet_op {
    struct tensor y; /* [rows, v_heads * DELTANET_DIM] */
    struct tensor x; /* a row is the channels, then z for each value, then b and a for each head */
    struct deltanet net;
    float *states; /* [slots, v_heads, DELTANET_DIM values, DELTANET_DIM keys] */
    /* Row slot * DELTANET_TAPS + i % DELTANET_TAPS keeps the channels of a sequence's token i, so
     * that writing the newest never disturbs the three that others still read. */
    struct tensor recent;
    const struct deltanet_seq *seqs;
    uint32_t n_seqs, max_len;
    void *scratch; /* deltanet_scratch bytes */
};

enum routing {
    ROUTE_SOFTMAX, /* over the chosen logits */
    ROUTE_SIGMOID,
    ROUTE_SIGMOID_NORMALISED,
};

/* With `shared`, one more expert follows the others in each tensor. Every row takes it, weighted by
 * the sigmoid of its own logit. */
struct experts {
    uint32_t count, active, width;
    enum routing routing;
    bool shared;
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
    uint32_t *touched;         /* grows by the number of distinct routed experts used */
    void *scratch;             /* experts_scratch bytes */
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

    /* Changes as queued work gets done, many times in a long step. Any thread may call this one. */
    uint32_t (*progress)(struct device *d);

    /* The remaining device-level entries are NULL on a CPU. */
    void (*memory)(struct device *d, uint64_t *total, uint64_t *available);
    /* Ops between these two are recorded and not run. The device owns the graph. */
    void (*record_begin)(struct device *d);
    struct graph *(*record_end)(struct device *d);
    void (*replay)(struct device *d, struct graph *graph);

    bool (*takes_head_dim)(uint32_t dim);
    size_t (*experts_scratch)(const struct experts *experts, uint32_t max_rows);
    size_t (*deltanet_scratch)(const struct deltanet *net, uint32_t max_rows);

    /* Over the device's group, whose ranks all make the same calls and get the same bits. */
    void (*all_reduce)(struct device *d, float *values, size_t n);
    /* `values` has n for each rank in turn, of which this rank's own are set. */
    void (*all_gather)(struct device *d, float *values, size_t n);

    void (*clear)(struct device *d, struct tensor y); /* with the gaps between its rows */
    void (*copy)(struct device *d, struct tensor y, struct tensor x);
    void (*copy_blocks)(struct device *d, struct blocks b,
                        struct copy_list list); /* in each layer */
    void (*fill_random)(struct device *d, const struct random_op *op);
    void (*embed)(struct device *d, const struct embed_op *op);
    void (*patchify)(struct device *d, const struct patchify_op *op);
    void (*pool)(struct device *d, const struct pool_op *op);
    void (*norm)(struct device *d, const struct norm_op *op);
    void (*linear)(struct device *d, const struct linear_op *op);
    /* Optional: norm and then linear, whose x is the norm's y. */
    void (*norm_linear)(struct device *d, const struct norm_op *norm, const struct linear_op *op);
    void (*rope_store)(struct device *d, const struct rope_store_op *op);
    void (*attention)(struct device *d, const struct attention_op *op);
    /* NULL on a CPU. rope_store and then attention, for sequences that cover all of qkv's live
     * rows; qkv's queries may stay unrotated. The keys and values that were cached before may be
     * read while earlier ops still run, so an upload or copy_blocks lies between it and their
     * writer. */
    void (*rope_attention)(struct device *d, const struct rope_store_op *rope,
                           const struct attention_op *op);
    void (*deltanet)(struct device *d, const struct deltanet_op *op);
    void (*experts)(struct device *d, const struct experts_op *op);
    void (*feed)(struct device *d, const struct feed_op *op);
    void (*sample)(struct device *d, const struct sample_op *op);
    void (*readout)(struct device *d, const struct readout_op *op);
};

/* A backend's own state follows this in memory. */
struct device {
    const struct ops *op; /* NULL for a device that only counts bytes */
    char name[96];
    enum dtype act;
    bool is_gpu;
    /* A row's bits must not depend on the other rows. Kernels and orders of summation then follow
     * from `decoding`, the weights' shapes and a sequence's own lengths, and from nothing else. */
    bool deterministic;
    bool decoding; /* every row being queued is a generated token, and not a prompt's or a tile's */
    struct group group;
    uint32_t sharers;   /* ranks of the group on this GPU, this one included */
    struct error error; /* the first failure */
    uint64_t allocated;
    struct allocation *allocations;
};

/* The one symbol of the CUDA library. It refuses a program of another release. `cards` has each
 * rank's GPU, and all ranks must call it at once. */
typedef struct device *cuda_open_fn(const char *version, const struct group *group,
                                    const uint32_t *cards, struct error *err);
#define CUDA_OPEN_SYMBOL "tessera_cuda_open"
