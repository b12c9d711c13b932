/* engine.h: the worker's loop, which joins the routers' messages, the scheduler and the runner. */
#pragma once

#include "lib/options/worker.h"
#include "proto/member.h"
#include "worker/runner.h"

/* Serves on the calling thread until the member has drained, or the device has failed. */
enum status engine_run(struct runner *runner, struct member *member,
                       const struct worker_options *options, struct error *err);
