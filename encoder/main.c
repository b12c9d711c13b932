/* tessera-encoder: turns tiles into embeddings for a router. */
#include <inttypes.h>
#include <stdio.h>

#include "encoder/service.h"
#include "lib/base/macros.h"
#include "lib/options/common.h"
#include "lib/options/encoder.h"

struct options {
    struct common_options common;
    struct device_options device;
    struct member_options member;
    struct encoder_options encoder;
    bool print_gpu_bytes;
};

/* Apart from encoder_flags, which `tessera serve` lists and passes on. */
static const struct flag query_flags[] = {
    {"print-gpu-bytes", FLAG_BOOL, offsetof(struct options, print_gpu_bytes),
     .help = "print the GPU memory that an encoder needs (0 for a text-only model) and exit"},
    {0},
};

static enum status print_gpu_bytes(const struct options *o, const struct checkpoint *ckpt,
                                   struct error *err) {
    uint64_t bytes;
    TRY(encoder_runner_gpu_bytes(ckpt, &o->encoder, &bytes, err));
    printf("%" PRIu64 "\n", bytes);
    return ST_OK;
}

static uint32_t progress_of(const void *runner) {
    return encoder_runner_progress(runner);
}

static enum status load_and_serve(const struct options *o, struct checkpoint *ckpt,
                                  struct error *err) {
    struct member *member = member_open(&o->common, &o->member, err);
    if (!member)
        return err->code;
    bool dummy = o->device.load_format == LOAD_DUMMY;
    struct encoder_runner *runner = NULL;
    if (checkpoint_open_weights(ckpt, dummy, o->common.lora, err) == ST_OK)
        runner = encoder_runner_open(ckpt, &o->device, &o->encoder, err);
    checkpoint_close_weights(ckpt);
    if (!runner)
        return member_leave(member, err->code, err);
    const struct encoder_info *info = encoder_runner_info(runner);
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_ENCODER;
    hello.id = (char *)o->encoder.member_id;
    hello.device = (char *)info->device;
    hello.fingerprint = (char *)ckpt->fingerprint;
    hello.dummy_weights = dummy;
    hello.weights = ckpt->weights_digest;
    hello.deterministic = o->device.deterministic;
    hello.row_width = info->row_width;
    hello.max_batch_patches = info->max_patches;
    hello.max_tile_patches = info->max_tile_patches;
    hello.batch_slots = BATCHES_IN_FLIGHT;
    member_join(member, &hello, progress_of, runner);
    enum status status = member_leave(member, service_run(runner, member, err), err);
    encoder_runner_close(runner);
    return status;
}

static enum status run(const struct options *o, struct error *err) {
    if (!o->common.model)
        return error_set(err, ST_INVALID, "name a model (see --help)");
    struct checkpoint ckpt;
    TRY(checkpoint_open(&ckpt, o->common.model, o->common.revision, err));
    enum status status =
        o->print_gpu_bytes ? print_gpu_bytes(o, &ckpt, err) : load_and_serve(o, &ckpt, err);
    checkpoint_close(&ckpt);
    return status;
}

int main(int argc, char **argv) {
    struct options o = {0};
    const struct flag_group groups[] = {
        {"Cluster", common_flags, &o.common},   {"Member", member_flags, &o.member},
        {"Admin", admin_flags, &o.member},      {"Device", device_flags, &o.device},
        {"Encoder", encoder_flags, &o.encoder}, {"Queries", query_flags, &o}};
    flags_parse_or_exit(&(struct command){.name = "tessera-encoder",
                                          .summary = "Turns tiles into embeddings for a router.",
                                          .groups = groups,
                                          .n_groups = COUNT_OF(groups),
                                          .operand = "model"},
                        argc, argv);
    log_init(o.encoder.member_id ? o.encoder.member_id : "encoder", o.common.log_level);
    struct error err;
    if (run(&o, &err) == ST_OK)
        return 0;
    log_error("%s", err.text);
    return 1;
}
