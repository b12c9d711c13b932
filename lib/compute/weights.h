/* weights.h: brings a checkpoint's tensors onto a device, strictly, or makes up seeded ones.
 *
 * The first missing or misshapen tensor is kept and later calls do nothing, so a model asks for
 * everything and checks once, with weights_close, before which nothing need have arrived. The
 * checkpoint's adapter is merged on the way, and FP8 with a NaN or an unusable scale is refused.
 * The device owns what is loaded. One thread. */
#pragma once

#include "lib/checkpoint/checkpoint.h"
#include "lib/checkpoint/safetensors.h"
#include "lib/compute/device.h"

struct weights;

/* With `dummy`, or on a counting device, no file is read; otherwise checkpoint_open_weights
 * must have been called. NULL on failure. */
struct weights *weights_open(const struct checkpoint *ckpt, struct device *d, bool dummy,
                             struct error *err);
/* Frees w, and reports the first failure, or else a tensor that was neither read nor skipped. */
enum status weights_close(struct weights *w, struct error *err);

/* Sets the prefix of the names that follow. */
void weights_scope(struct weights *w, const char *fmt, ...) __attribute__((format(printf, 2, 3)));
struct tensor_name weights_name(const struct weights *w, const char *name); /* as it is stored */
bool weights_has(const struct weights *w, const char *name);
bool weights_is_adapted(const struct weights *w, const char *name);
bool weights_is_f8(const struct weights *w, const char *name);
/* What the sides and the cuts of a weights_product_room must be multiples of. */
uint32_t weights_grain(const struct weights *w);
/* Knowingly leaves unread every tensor whose name starts with this. */
void weights_skip(struct weights *w, const char *start);

struct tensor weights_matrix(struct weights *w, const char *name, uint32_t rows, uint32_t cols);
/* A convolution as a matrix with a row for each output, padded with zeros to a multiple of 8. */
struct tensor weights_convolution(struct weights *w, const char *name, struct shape shape);
/* Reads "<name>.weight", and "<name>.bias" if asked. */
struct norm weights_norm(struct weights *w, const char *name, uint32_t n, enum norm_kind kind,
                         float eps, bool bias);
/* An RMS norm whose gain is stored less one. */
struct norm weights_centred_norm(struct weights *w, const char *name, uint32_t n, float eps);
/* F32, for a checkpoint that has one. */
struct tensor weights_readout(struct weights *w, uint32_t cols);

/* For tensors that are joined at load: room in the type that suits `like`, to be filled by parts.
 * FP8 is widened, except into a product's room, which only the linear and experts ops can read. */
struct tensor weights_room(struct weights *w, const char *like, uint32_t rows, uint32_t cols);
struct tensor weights_product_room(struct weights *w, const char *like, uint32_t rows,
                                   uint32_t cols);
struct tensor weights_bias_room(struct weights *w, uint32_t n);
void weights_fill_matrix(struct weights *w, const char *name, struct tensor part);
void weights_fill_bias(struct weights *w, const char *name, struct tensor part);

/* Where a part lies in a stored tensor, which is seen as a matrix `cols` wide. */
struct cut {
    struct shape shape;
    uint64_t cols, first_row, first_col;
    bool may_be_longer;  /* as a vocabulary's matrices may, with rows that no token has */
    const char *tied_to; /* optional: the weights_name of the tensor that is stored for it */
};

void weights_fill_cut(struct weights *w, const char *name, struct tensor part, struct cut cut);
struct tensor weights_cut(struct weights *w, const char *name, uint32_t rows, uint32_t cols,
                          struct cut cut);
