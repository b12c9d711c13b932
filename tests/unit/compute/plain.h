/* plain.h: the CPU device with its blocked and vectorised ops replaced by their definitions. */
#pragma once

#include "lib/compute/ops.h"

struct device *plain_open(void);
