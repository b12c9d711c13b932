/* tessera-worker: runs the language model for a router. */
#include <errno.h>
#include <unistd.h>

#include "lib/base/macros.h"
#include "lib/options/common.h"
#include "worker/engine.h"
#include "worker/models/model.h"
#include "worker/ranks.h"

struct options {
    struct common_options common;
    struct device_options device;
    struct member_options member;
    struct worker_options worker;
};

static uint32_t progress_of(const void *runner) {
    return runner_progress(runner);
}

static enum status join_and_serve(const struct options *o, const struct checkpoint *ckpt,
                                  struct runner *runner, struct member *member, struct error *err) {
    const struct runner_info *info = runner_info(runner);
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.id = (char *)o->worker.member_id;
    hello.device = (char *)info->device;
    hello.fingerprint = (char *)ckpt->fingerprint;
    hello.dummy_weights = o->device.load_format == LOAD_DUMMY;
    hello.weights = (char *)ckpt->weights_digest;
    hello.row_width = info->hidden;
    hello.max_model_len = info->max_model_len;
    hello.max_num_seqs = info->max_seqs;
    hello.kv_pages = info->kv_pages;
    hello.vocab_size = info->vocab_size;
    hello.deterministic = info->deterministic;
    hello.abilities = PB__ABILITY__ABILITY_READOUT |
                      (info->bidirectional ? PB__ABILITY__ABILITY_BIDIRECTIONAL : 0) |
                      (info->readout_rows ? 0 : PB__ABILITY__ABILITY_GRAMMAR);
    member_join(member, &hello, progress_of, runner);
    return engine_run(runner, member, &o->worker, err);
}

static enum status run(const struct options *o, const struct group *group, struct error *err) {
    const struct worker_options *w = &o->worker;
    if (!o->common.model)
        return error_set(err, ST_INVALID, "name a model (see --help)");
    if (w->logits_dir && access(w->logits_dir, W_OK | X_OK) != 0)
        return error_set(err, ST_INVALID, "--logits-dir %s: %s", w->logits_dir, strerror(errno));
    struct member *member = NULL;
    if (group->rank == 0 && !(member = member_open(&o->common, &o->member, err)))
        return err->code;

    struct runner_config config = {.max_model_len = (uint32_t)w->max_model_len,
                                   .max_seqs = (uint32_t)w->max_num_seqs,
                                   .max_batched_tokens = (uint32_t)w->max_num_batched_tokens,
                                   .kv_pages = (uint32_t)w->num_gpu_blocks_override,
                                   .kv_bytes = (uint64_t)w->kv_cache_memory_bytes,
                                   .gpu_share = w->gpu_memory_utilization,
                                   .gpu_reserved = (uint64_t)w->gpu_memory_reserved,
                                   .caching = o->common.enable_prefix_caching,
                                   .n_snapshots = (uint32_t)w->num_state_snapshots,
                                   .keep_logits = w->logits_dir != NULL,
                                   .group = group};
    struct checkpoint ckpt;
    if (checkpoint_open(&ckpt, o->common.model, o->common.revision, err) != ST_OK)
        return member_leave(member, err->code, err);
    struct runner *runner = NULL;
    if (model_check_type(&ckpt, err) == ST_OK &&
        checkpoint_open_weights(&ckpt, o->device.load_format == LOAD_DUMMY, o->common.lora, err) ==
            ST_OK)
        runner = runner_open(&ckpt, &o->device, &config, err);
    checkpoint_close_weights(&ckpt);
    enum status status = !runner       ? err->code
                         : group->rank ? runner_follow(runner, err)
                                       : join_and_serve(o, &ckpt, runner, member, err);
    status = member_leave(member, status, err);
    runner_close(runner);
    checkpoint_close(&ckpt);
    return status;
}

int main(int argc, char **argv) {
    struct options o = {0};
    const struct flag_group groups[] = {{"Cluster", common_flags, &o.common},
                                        {"Member", member_flags, &o.member},
                                        {"Admin", admin_flags, &o.member},
                                        {"Device", device_flags, &o.device},
                                        {"Worker", worker_flags, &o.worker}};
    flags_parse_or_exit(&(struct command){.name = "tessera-worker",
                                          .summary = "Runs the language model for a router.",
                                          .groups = groups,
                                          .n_groups = COUNT_OF(groups),
                                          .operand = "model"},
                        argc, argv);
    log_init(o.worker.member_id ? o.worker.member_id : "worker", o.common.log_level);
    struct error err;
    struct ranks *ranks =
        ranks_open((uint32_t)o.worker.tensor_parallel_size, argv, o.common.heartbeat_timeout, &err);
    if (ranks && ranks_close(ranks, run(&o, ranks_group(ranks), &err), &err) == ST_OK)
        return 0;
    log_error("%s", err.text);
    return 1;
}
