/* time_tower MODEL: milliseconds a tile through the encoder's runner with dummy weights on a GPU,
 * from pixels in host memory to rows in host memory, as JSON. Run it from a bin folder. */
#include <stdio.h>
#include <stdlib.h>

#include "encoder/runner.h"
#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

enum { SIDE = 512, MAX_TILES = 16, BATCHES = 20 };

/* With `depth` batches in flight. */
static enum status time_batches(struct encoder_runner *r, const struct tile *tiles, uint32_t n,
                                uint32_t depth, double *ms_a_tile, struct error *err) {
    const void *rows;
    uint64_t start = clock_ns();
    for (uint32_t i = 0; i < BATCHES + depth - 1; i++) {
        if (i < BATCHES)
            encoder_runner_launch(r, tiles, n);
        if (i + 1 >= depth)
            TRY(encoder_runner_collect(r, &rows, err));
    }
    *ms_a_tile = clock_seconds(clock_ns() - start) * 1e3 / BATCHES / n;
    return ST_OK;
}

static enum status time_tower(struct encoder_runner *r, const uint8_t *pixels, struct error *err) {
    struct tile_cost cost;
    TRY(encoder_runner_measure(r, SIDE, SIDE, &cost, err));
    if (cost.patches * MAX_TILES > encoder_runner_info(r)->max_patches)
        return error_set(err, ST_INVALID, "%d tiles do not fit in a batch", MAX_TILES);
    struct tile tiles[MAX_TILES];
    for (size_t i = 0; i < MAX_TILES; i++)
        tiles[i] = (struct tile){SIDE, SIDE, pixels + i * SIDE * SIDE * 3};
    double alone, five, batched;
    TRY(time_batches(r, tiles, 1, 1, &alone, err));
    TRY(time_batches(r, tiles, 5, 1, &five, err));
    TRY(time_batches(r, tiles, MAX_TILES, BATCHES_IN_FLIGHT, &batched, err));
    printf("{\"1\": %.3f, \"5\": %.3f, \"%d\": %.3f}\n", alone, five, MAX_TILES, batched);
    return ST_OK;
}

int main(int argc, char **argv) {
    struct error err;
    struct checkpoint ckpt;
    struct encoder_runner *r = NULL;
    size_t bytes = (size_t)MAX_TILES * SIDE * SIDE * 3;
    uint8_t *pixels = xmalloc(bytes);
    for (size_t i = 0; i < bytes; i++)
        pixels[i] = (uint8_t)rng_at(1, i);
    if (checkpoint_open(&ckpt, argc == 2 ? argv[1] : NULL, "main", &err) == ST_OK)
        r = encoder_runner_open(
            &ckpt, &(struct device_options){.device = DEVICE_CUDA, .load_format = LOAD_DUMMY},
            &(struct encoder_options){.max_batch_patches = MAX_TILES * 1024L}, &err);
    bool failed = !r || time_tower(r, pixels, &err) != ST_OK;
    if (failed)
        fprintf(stderr, "%s\n", err.text);
    encoder_runner_close(r);
    checkpoint_close(&ckpt);
    free(pixels);
    return failed;
}
