/* limits.h: sizes that the kernels are built around. */
#pragma once

enum {
    KV_PAGE_TOKENS = 16,
    DETERMINISTIC_GRID = 64, /* in that mode, prompts are cut only at multiples of this */
    MAX_TOP_LOGPROBS = 20,
    MAX_READOUT_ROWS = 256,
    NORM_MAX_COLS = 16384,
    MAX_RANKS = 8,
    MAX_EXPERTS = 512,
    MAX_ACTIVE_EXPERTS = 16,
};
