/* jobs.h: turns the flags of `tessera serve` into a command line for each of its children. Every
 * flag that was given reaches them in the environment; these hold what differs. Main thread. */
#pragma once

#include "deploy/placement.h"
#include "deploy/supervisor.h"
#include "lib/options/common.h"
#include "lib/options/device.h"
#include "lib/options/encoder.h"
#include "lib/options/member.h"
#include "lib/options/router.h"
#include "lib/options/worker.h"

struct serve_options {
    int64_t encoders, workers; /* -1 if not given */
    const char *encoder_gpus, *worker_gpus;
    bool small_pictures;
    struct common_options common;
    struct device_options device;
    struct router_options router;
    struct member_options member;
    struct encoder_options encoder;
    struct worker_options worker;
};

struct layout {
    struct placement_request request; /* with no cards, the members run on the CPU */
    struct placement placement;
};

/* Counts the members, and places them. It runs children to learn of the model and the cards. */
enum status jobs_lay_out(const struct serve_options *options, struct layout *out,
                         struct error *err);
/* The router, the encoders and the workers, which meet at a socket in `dir`. Logs the placement. */
struct job *jobs_new(const struct serve_options *options, const struct layout *layout,
                     const char *dir, const char *url_file, size_t *count);
void jobs_free(struct job *jobs, size_t count);
