#include "lib/options/device.h"

#define AT(field) offsetof(struct device_options, field)

const struct flag device_flags[] = {
    {"device", FLAG_CHOICE, AT(device), "auto|cpu|cuda", "auto",
     .help = "where the model runs; auto takes a GPU if there is one"},
    {"load-format", FLAG_CHOICE, AT(load_format), "auto|safetensors|dummy", "auto",
     .help = "dummy makes seeded weights from config.json alone, for benchmarks"},
    {"threads", FLAG_INT, AT(threads), "N",
     .help = "threads of the CPU backend (default: one a core)", .min = 1, .max = 256},
    {"gpus", FLAG_STRING, AT(gpus), "LIST",
     .help = "this member's CUDA devices, one for each rank, such as 2,3 (default: from 0 on)"},
    {"enforce-eager", FLAG_BOOL, AT(enforce_eager), .help = "do not use CUDA graphs"},
    {"deterministic", FLAG_BOOL, AT(deterministic),
     .help = "give a request the same bits whatever runs beside it and whatever is cached"},
    {0},
};
