/* Stands in for libcuda.so.1 where there is no GPU: $STAND_IN_GPUS cards of 80 GiB. */
#include <stdio.h>
#include <stdlib.h>

enum { CUDA_ERROR_NO_DEVICE = 100 };

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int cuDeviceGetCount(int *count) {
    const char *text = getenv("STAND_IN_GPUS");
    *count = text ? (int)strtol(text, NULL, 10) : 0;
    return *count ? 0 : CUDA_ERROR_NO_DEVICE;
}

int cuInit(unsigned flags) {
    (void)flags;
    return cuDeviceGetCount(&(int){0});
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Card %d", device);
    return 0;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    (void)device;
    *bytes = (size_t)80 << 30;
    return 0;
}
