/* Times single ops in Command A+'s published shapes, to show where a step's time goes. It finds
 * the CUDA backend as the programs do, so run it from a bin folder. Weights are rotated through
 * more memory than any cache holds. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/compute/device.h"

enum { HIDDEN = 4096, VOCAB = 262144, TOWER = 1152, TOWER_MLP = 4304, TILE = 1024 };

enum { ROUNDS = 10, REPLAYS = 5 };

static struct device *dev;
static struct tensor weights, inputs, outputs, scratch; /* pools that every case takes views of */

static void fill(struct tensor t, float std) {
    if (t.data)
        dev->op->fill_random(dev, &(struct random_op){t, t.rows, 0, t.cols, 0, std});
}

static struct tensor pool(uint32_t mebi_values, float std) {
    struct tensor t = device_tensor(dev, DTYPE_BF16, mebi_values, 1 << 20);
    fill(t, std);
    return t;
}

/* The index-th matrix of this shape in a pool, wrapping around. */
static struct tensor view(struct tensor from, enum dtype type, uint32_t rows, uint32_t cols,
                          uint32_t index) {
    struct tensor t = {from.data, type, rows, cols, .stride = cols};
    t.data = tensor_row(t, rows * (index % (tensor_bytes(from) / MAX(tensor_bytes(t), 1))));
    return t;
}

static void finish(void) {
    struct error err;
    if (device_finish(dev, &err) != ST_OK) {
        fprintf(stderr, "%s\n", err.text);
        exit(1);
    }
}

/* Replays `queue` ten times in a graph, and prints the median of five replays. */
static void measure(void (*queue)(const void *op, uint32_t round), const void *op, const char *name,
                    double bytes, double flops) {
    queue(op, 0);
    dev->op->record_begin(dev);
    for (uint32_t round = 0; round < ROUNDS; round++)
        queue(op, round);
    struct graph *graph = dev->op->record_end(dev);
    finish();
    double times[REPLAYS];
    for (int i = 0; i < REPLAYS; i++) {
        uint64_t start = clock_ns();
        dev->op->replay(dev, graph);
        finish();
        double time = clock_seconds(clock_ns() - start) / ROUNDS;
        int at = i;
        for (; at > 0 && times[at - 1] > time; at--)
            times[at] = times[at - 1];
        times[at] = time;
    }
    double time = times[REPLAYS / 2];
    printf("%-46s %9.1f us %6.2f TB/s %5.0f TFLOP/s\n", name, time * 1e6, bytes / time / 1e12,
           flops / time / 1e12);
}

static void queue_linear(const void *op, uint32_t round) {
    struct linear_op each = *(const struct linear_op *)op;
    each.w = view(weights, DTYPE_BF16, each.w.rows, each.w.cols, round);
    dev->op->linear(dev, &each);
}

static void time_linear(const char *what, uint32_t m, uint32_t n, uint32_t k, enum dtype out,
                        struct linear_op op) {
    op.y = view(outputs, out, m, n, 0);
    op.x = view(inputs, DTYPE_BF16, m, k, 0);
    op.w = view(weights, DTYPE_BF16, activation_is_gated(op.act) ? 2 * n : n, k, 0);
    op.scratch = scratch.data;
    char name[64];
    snprintf(name, sizeof name, "%s, %u rows", what, m);
    measure(queue_linear, &op, name, (double)tensor_bytes(op.w), 2.0 * m * op.w.rows * k);
}

static void queue_experts(const void *op, uint32_t round) {
    (void)round;
    dev->op->experts(dev, op);
}

static void time_experts(uint32_t rows) {
    struct experts e = {.count = 128, .active = 8, .width = HIDDEN};
    e.router = view(weights, DTYPE_BF16, e.count, HIDDEN, 0);
    e.gate_up = view(weights, DTYPE_BF16, e.count * 2 * e.width, HIDDEN, 0);
    e.down = view(weights, DTYPE_BF16, e.count * HIDDEN, e.width, 2);
    struct experts_op op = {view(outputs, DTYPE_F32, rows, HIDDEN, 0),
                            view(inputs, DTYPE_BF16, rows, HIDDEN, 0),
                            e,
                            0.5F,
                            device_constant(dev, &rows, sizeof rows),
                            device_alloc(dev, sizeof(uint32_t)),
                            scratch.data};
    uint32_t touched = 0;
    queue_experts(&op, 0);
    dev->op->download(dev, &touched, op.touched, sizeof touched);
    finish();
    char name[64];
    snprintf(name, sizeof name, "experts, %u rows, %u touched", rows, touched);
    double values = 3.0 * HIDDEN * e.width;
    measure(queue_experts, &op, name, 2 * values * touched, 2 * values * rows * e.active);
}

static void queue_norm(const void *op, uint32_t round) {
    struct norm_op each = *(const struct norm_op *)op;
    each.x = view(inputs, DTYPE_BF16, each.y.rows, each.y.cols, round);
    dev->op->norm(dev, &each);
}

static void time_norm(uint32_t rows, uint32_t cols) {
    struct tensor gain = device_tensor(dev, DTYPE_F32, 1, cols);
    struct norm_op op = {.y = view(outputs, DTYPE_BF16, rows, cols, 0),
                         .norm = {NORM_LAYER, 1e-6F, gain, gain}};
    char name[64];
    snprintf(name, sizeof name, "norm, %u rows of %u", rows, cols);
    measure(queue_norm, &op, name, 2.0 * (double)tensor_bytes(op.y), 0);
}

static void queue_deltanet(const void *op, uint32_t round) {
    struct deltanet_op each = *(const struct deltanet_op *)op;
    each.states += (size_t)round * each.n_seqs * each.net.v_heads * DELTANET_DIM * DELTANET_DIM;
    dev->op->deltanet(dev, &each);
}

/* In Qwen3.5-9B's shape. */
static void time_deltanet(uint32_t n, uint32_t len) {
    struct tensor constants = device_tensor(dev, DTYPE_F32, 1, 1 << 15);
    fill(constants, 0.5F);
    struct deltanet net = {16,        32,        constants,
                           constants, constants, {NORM_RMS, 1e-6F, .gain = constants}};
    uint32_t channels = deltanet_channels(&net), values = net.v_heads * DELTANET_DIM;
    size_t state_bytes = sizeof(float) * n * values * DELTANET_DIM;
    struct deltanet_seq *seqs = xcalloc(n, sizeof *seqs);
    for (uint32_t s = 0; s < n; s++)
        seqs[s] = (struct deltanet_seq){s, s * len, len, 5};
    struct deltanet_op op = {
        view(outputs, DTYPE_BF16, n * len, values, 0),
        view(inputs, DTYPE_BF16, n * len, channels + values + 2 * net.v_heads, 0),
        net,
        device_alloc(dev, ROUNDS * state_bytes),
        device_tensor(dev, DTYPE_BF16, n * DELTANET_TAPS, channels),
        device_constant(dev, seqs, n * sizeof *seqs),
        n,
        len,
        scratch.data};
    free(seqs);
    char name[64];
    snprintf(name, sizeof name, "deltanet, %u x %u", n, len);
    measure(queue_deltanet, &op, name,
            (double)(2 * state_bytes + tensor_bytes(op.x) + tensor_bytes(op.y)), 0);
}

static void queue_sample(const void *op, uint32_t round) {
    (void)round;
    dev->op->sample(dev, op);
}

static void time_sample(const char *name, struct sampling settings) {
    struct sample_row row = {.sampling = settings};
    struct sample_op op = {.out = device_alloc(dev, sizeof(struct sampled)),
                           .logits = view(outputs, DTYPE_F32, 1, VOCAB, 0),
                           .rows = device_constant(dev, &row, sizeof row),
                           .state = {device_alloc(dev, sizeof(int32_t)), NULL, VOCAB}};
    fill(op.logits, 2);
    measure(queue_sample, &op, name, 4.0 * VOCAB, 0);
}

static void time_tower(uint32_t tiles) {
    uint32_t m = tiles * TILE;
    struct linear_op plain = {.bias = view(weights, DTYPE_BF16, 1, TOWER_MLP, 0)};
    struct linear_op added = plain, gelu = plain;
    added.accumulate = true;
    gelu.act = ACT_GELU_TANH;
    time_norm(m, TOWER);
    time_linear("tower qkv", m, 3 * TOWER, TOWER, DTYPE_BF16, plain);
    time_linear("tower out", m, TOWER, TOWER, DTYPE_BF16, added);
    time_linear("tower expand", m, TOWER_MLP, TOWER, DTYPE_BF16, gelu);
    time_linear("tower contract", m, TOWER, TOWER_MLP, DTYPE_BF16, added);
}

static void time_layer(uint32_t seqs, uint32_t tokens) {
    uint32_t m = seqs * tokens;
    time_linear("qkv", m, 144 * 128, HIDDEN, DTYPE_BF16, (struct linear_op){0});
    time_linear("shared gate and up", m, 4 * HIDDEN, HIDDEN, DTYPE_BF16,
                (struct linear_op){.act = ACT_SWIGLU});
    time_linear("attention out, shared down", m, HIDDEN, 4 * HIDDEN, DTYPE_F32,
                (struct linear_op){.accumulate = true});
    time_experts(m);
}

int main(void) {
    struct error err;
    dev = device_open(&(struct device_options){.device = DEVICE_CUDA}, NULL, &err);
    if (!dev) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    weights = pool(6144, 1.0F / 64);
    inputs = pool(512, 1);
    outputs = pool(256, 1);
    scratch = pool(1024, 1);
    finish();
    time_tower(1);
    time_tower(16);
    static const uint32_t steps[][2] = {{1, 1}, {16, 1}, {64, 1}, {1, 384}, {1, 1408}, {1, 8192}};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        time_layer(steps[i][0], steps[i][1]);
    time_deltanet(1, 1);
    time_deltanet(64, 1);
    time_deltanet(1, 8192);
    time_norm(1, HIDDEN);
    time_linear("head", 1, VOCAB, HIDDEN, DTYPE_F32, (struct linear_op){0});
    time_sample("sample, greedy", (struct sampling){.top_p = 1, .repetition_penalty = 1});
    time_sample("sample, top-p",
                (struct sampling){.temperature = 1, .top_p = 0.95F, .repetition_penalty = 1});
    device_close(dev);
    return 0;
}
