/* service.h: makes request.h's service from a model's files and the flags. Main thread. */
#pragma once

#include "lib/options/common.h"
#include "router/api/request.h"

/* What a service borrows. */
struct service_files {
    struct checkpoint checkpoint;
    struct prompt_builder *builder;
};

/* Both start as {0}, and must be closed after a failure too. The options are borrowed. */
enum status service_open(struct service *service, struct service_files *files,
                         const struct common_options *common, const struct router_options *o,
                         struct error *err);
void service_close(struct service *service, struct service_files *files);
