/* rig.h: runs one case on two devices, with the same seeded inputs, and compares what it reports.
 */
#pragma once

#include "lib/base/rng.h"
#include "lib/compute/device.h"

struct rig;
typedef void rig_case(struct rig *rig, struct device *d, const void *params);

/* TESSERA_TEST_DEVICE=cuda checks CUDA against the CPU; otherwise the CPU is checked against
 * plain loops in double precision. */
bool rig_on_gpu(void);
/* The device under test, for the caller to close. */
struct device *rig_open_subject(void);
/* Fails the running test unless every value is within the devices' limit. `exact` allows only
 * float32 noise, on any device. */
void rig_compare(rig_case *run, const void *params, bool exact, const char *fmt, ...)
    __attribute__((format(printf, 4, 5)));

bool rig_is_oracle(const struct rig *rig);
/* Seeded values that bfloat16 holds exactly, so that both devices start from the same numbers. */
struct tensor rig_tensor(struct rig *rig, enum dtype type, uint32_t rows, uint32_t cols, float std);
/* The same, but values that FP8 holds exactly too, for an input that an op may round to it. */
struct tensor rig_coarse_tensor(struct rig *rig, enum dtype type, uint32_t rows, uint32_t cols);
/* FP8 of about this deviation, with scales that differ fourfold: by row, or by square. A value
 * times its scale is exact in bfloat16. */
struct tensor rig_f8_tensor(struct rig *rig, uint32_t rows, uint32_t cols, float std, bool squares);
/* n numbers from low up to, not including, high. */
int32_t *rig_indices(struct rig *rig, uint32_t n, int32_t low, int32_t high);
void rig_report(struct rig *rig, struct tensor t);
/* For results of many roundings, whose worst value says little: each row's error is judged by its
 * length against the row's. */
void rig_report_norms(struct rig *rig, struct tensor t);
/* The same where a GPU rounds to FP8 on the way, which is off by 0.027 of a value on average. */
void rig_report_rough_norms(struct rig *rig, struct tensor t);
void rig_report_value(struct rig *rig, float value);
/* Waits for the device, and copies. */
void rig_read(struct device *d, void *to, const void *from, size_t bytes);

static inline struct tensor rig_corner(struct tensor t, uint32_t rows, uint32_t cols) {
    return tensor_cols(tensor_rows(t, 0, rows), 0, cols);
}
