/* device.h: the flags of programs that hold weights. */
#pragma once

#include "lib/base/flags.h"

enum device_choice { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };
enum load_format { LOAD_AUTO, LOAD_SAFETENSORS, LOAD_DUMMY };

struct device_options {
    enum device_choice device;
    enum load_format load_format;
    int64_t threads;  /* 0: one for each core this process may use */
    const char *gpus; /* NULL: the first ones */
    bool enforce_eager, deterministic;
};

extern const struct flag device_flags[];
