/* service.h: the encoder's loop: batches of tiles in, their rows out. */
#pragma once

#include "encoder/runner.h"
#include "proto/member.h"

/* Serves on the calling thread until the member has drained, or the device has failed. */
enum status service_run(struct encoder_runner *runner, struct member *member, struct error *err);
