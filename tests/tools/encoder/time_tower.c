/* time_tower MODEL SIDE COUNT...: milliseconds a square tile through the encoder's runner with
 * dummy weights on a GPU, in batches of each count, from pixels in host memory to rows in host
 * memory. Only batches of MAX_TILES overlap each other. It prints JSON, with each count's time in
 * every round. Run it from a bin folder. */
#include <stdio.h>
#include <stdlib.h>

#include "encoder/runner.h"
#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

enum { MAX_SIDE = 2048, MAX_TILES = 16, ROUNDS = 5, BATCHES = 20 };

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

static enum status time_tower(struct encoder_runner *r, uint32_t side, char **counts,
                              const uint8_t *pixels, struct error *err) {
    struct tile_cost cost;
    TRY(encoder_runner_measure(r, side, side, &cost, err));
    struct tile tiles[MAX_TILES];
    for (size_t i = 0; i < MAX_TILES; i++)
        tiles[i] = (struct tile){side, side, pixels + i * side * side * 3};
    for (char **count = counts; *count; count++) {
        uint32_t n = (uint32_t)strtoul(*count, NULL, 10);
        if (n < 1 || n > MAX_TILES || cost.patches * n > encoder_runner_info(r)->max_patches)
            return error_set(err, ST_INVALID, "%s tiles are not a batch", *count);
        double ms;
        const void *rows;
        encoder_runner_launch(r, tiles, n); /* to warm up */
        TRY(encoder_runner_collect(r, &rows, err));
        printf("%s\"%u\": [", count == counts ? "{" : ", ", n);
        for (int round = 1; round <= ROUNDS; round++) {
            TRY(time_batches(r, tiles, n, n == MAX_TILES ? BATCHES_IN_FLIGHT : 1, &ms, err));
            printf("%.3f%s", ms, round < ROUNDS ? ", " : count[1] ? "]" : "]}\n");
        }
    }
    return ST_OK;
}

int main(int argc, char **argv) {
    size_t side = argc > 3 ? strtoul(argv[2], NULL, 10) : 0;
    if (side < 1 || side > MAX_SIDE) {
        fprintf(stderr, "usage: time_tower MODEL SIDE COUNT...\n");
        return 2;
    }
    struct error err;
    struct checkpoint ckpt;
    struct encoder_runner *r = NULL;
    size_t bytes = MAX_TILES * side * side * 3;
    uint8_t *pixels = xmalloc(bytes);
    for (size_t i = 0; i < bytes; i++)
        pixels[i] = (uint8_t)rng_at(1, i);
    if (checkpoint_open(&ckpt, argv[1], "main", &err) == ST_OK)
        r = encoder_runner_open(
            &ckpt, &(struct device_options){.device = DEVICE_CUDA, .load_format = LOAD_DUMMY},
            &(struct encoder_options){.max_batch_patches = MAX_TILES * 1024L}, &err);
    bool failed = !r || time_tower(r, (uint32_t)side, argv + 3, pixels, &err) != ST_OK;
    if (failed)
        fprintf(stderr, "%s\n", err.text);
    encoder_runner_close(r);
    checkpoint_close(&ckpt);
    free(pixels);
    return failed;
}
