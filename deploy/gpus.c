#include "deploy/gpus.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "deploy/child.h"
#include "lib/base/flags.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"

/* From cuda.h, which a build without the toolkit lacks. A CUdevice is an int, and 0 is success. */
struct driver {
    int (*init)(unsigned flags);
    int (*count)(int *count);
    int (*get)(int *device, int index);
    int (*name)(char *name, int size, int device);
    int (*total)(size_t *bytes, int device);
};

/* Prints a line for each card. Where the driver has none to offer, it says why and succeeds, as
 * `--device auto` then means the CPU. */
static int print_cards(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        log_info("no GPU: %s", dlerror());
        return 0;
    }
    struct driver cu = {dlsym(library, "cuInit"), dlsym(library, "cuDeviceGetCount"),
                        dlsym(library, "cuDeviceGet"), dlsym(library, "cuDeviceGetName"),
                        dlsym(library, "cuDeviceTotalMem_v2")};
    int count = 0, code = cu.init(0);
    if (code || (code = cu.count(&count))) {
        log_info("no GPU: the driver answers with CUDA error %d", code);
        return 0;
    }
    for (int index = 0; index < count; index++) {
        int device;
        char name[256];
        size_t bytes;
        if ((code = cu.get(&device, index)) || (code = cu.name(name, sizeof name, device)) ||
            (code = cu.total(&bytes, device))) {
            log_error("GPU %d: the driver answers with CUDA error %d", index, code);
            return 1;
        }
        printf("%d\t%zu\t%s\n", index, bytes, name);
    }
    return 0;
}

enum status gpus_find(struct placement_request *request, struct error *err) {
    struct buf out = {0};
    enum status status =
        child_run((char *[]){"tessera", "gpus", "--log-level=error", NULL}, &out, err);
    char *text = buf_take(&out), *rest = text;
    request->n_cards = 0;
    for (char *line; request->n_cards < MAX_CARDS && (line = strsep(&rest, "\n")) && *line;)
        request->card_bytes[request->n_cards++] = strtoull(line + strcspn(line, "\t"), NULL, 10);
    free(text);
    return status;
}

int gpus_main(int argc, char **argv) {
    enum log_level level;
    const struct flag flags[] = {{"log-level", FLAG_CHOICE, 0, LOG_LEVEL_NAMES, "info",
                                  .help = "the least severe messages to print"},
                                 {0}};
    const struct command command = {
        .name = "tessera gpus",
        .summary = "Lists the GPUs that members can use, a line for each: index, bytes and name.",
        .groups = &(struct flag_group){"Flags", flags, &level},
        .n_groups = 1,
    };
    flags_parse_or_exit(&command, argc, argv);
    log_init("gpus", level);
    return print_cards();
}
