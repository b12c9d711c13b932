/* The expert block, with no round trip to the host: route each row, sort the (row, expert) pairs
 * by expert into tiles, run both products over the tiles, and sum each row's results. Grids are
 * sized for the worst routing, and blocks past the real number of tiles leave at once. */
#include <cfloat>

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t ROUTE_WARPS = 4, GROUP_THREADS = 1024, COMBINE_THREADS = 128;

/* A pair is row * pairs_a_row + its rank among that row's experts; a shared expert comes last. */
struct Scratch {
    tensor logits;
    uint32_t *pair_expert, *pair_place; /* its place in sorted order */
    float *pair_weight;
    uint32_t *sorted_row, *n_tiles;
    RowTile *tiles;
    tensor hidden, out; /* in sorted order */
    size_t bytes;
};

HOST_AND_DEVICE uint32_t pairs_a_row(const experts &e) {
    return e.active + e.shared;
}

uint32_t most_tiles(const experts &e, uint32_t rows) {
    uint32_t pairs = rows * pairs_a_row(e);
    return MIN(pairs, e.router.rows + pairs / GROUPED_ROWS);
}

Scratch lay_out(const experts &e, uint32_t rows, void *base) {
    Carver carver{base};
    Scratch s;
    uint32_t pairs = rows * pairs_a_row(e);
    s.logits = carver.matrix(DTYPE_F32, rows, e.router.rows);
    s.pair_expert = carver.array<uint32_t>(pairs);
    s.pair_place = carver.array<uint32_t>(pairs);
    s.pair_weight = carver.array<float>(pairs);
    s.sorted_row = carver.array<uint32_t>(pairs);
    s.n_tiles = carver.array<uint32_t>(1);
    s.tiles = carver.array<RowTile>(most_tiles(e, rows));
    s.hidden = carver.matrix(DTYPE_BF16, pairs, e.width);
    s.out = carver.matrix(DTYPE_BF16, pairs, e.router.cols);
    s.bytes = carver.bytes;
    return s;
}

DEVICE uint32_t live_rows(const experts_op &op) {
    return min(op.y.rows, *op.live_rows);
}

/* route: a warp a row. Lane k ends up holding the k-th best expert. */
__global__ void route_kernel(const experts_op op, const Scratch s) {
    const experts &e = op.experts;
    uint32_t row = blockIdx.x * ROUTE_WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= live_rows(op))
        return;
    Ranked mine[MAX_EXPERTS / 32], last = ~0ULL, chosen = 0;
#pragma unroll
    for (uint32_t i = 0; i < MAX_EXPERTS / 32; i++) {
        uint32_t expert = i * 32 + lane;
        mine[i] = expert < e.count
                      ? ranked(fmaxf(row_of<float>(s.logits, row)[expert], -FLT_MAX), expert)
                      : 0;
    }
    for (uint32_t k = 0; k < e.active; k++) {
        Ranked best = 0;
#pragma unroll
        for (Ranked r : mine)
            best = r < last ? max(best, r) : best;
        last = warp_reduce(best, Max{});
        chosen = lane == k ? last : chosen;
    }
    float logit = ranked_value(chosen), largest = __shfl_sync(ALL_LANES, logit, 0);
    float weight = lane >= e.active             ? 0
                   : e.routing == ROUTE_SOFTMAX ? __expf(logit - largest)
                                                : sigmoid(logit);
    float total = warp_reduce(weight, Sum{});
    uint32_t pair = row * pairs_a_row(e) + lane;
    if (lane < e.active) {
        s.pair_expert[pair] = ranked_index(chosen);
        s.pair_weight[pair] = e.routing == ROUTE_SIGMOID ? weight : weight / total;
    } else if (lane == e.active && e.shared) {
        s.pair_expert[pair] = e.count;
        s.pair_weight[pair] = sigmoid(row_of<float>(s.logits, row)[e.count]);
    }
}

/* group: a counting sort in one block. The order within an expert varies from run to run, which
 * changes no result, since no row's sums depend on its neighbours. */
__global__ void __launch_bounds__(GROUP_THREADS)
    group_kernel(const experts_op op, const Scratch s) {
    __shared__ uint32_t counts[MAX_EXPERTS + 1], next[MAX_EXPERTS + 1];
    const experts &e = op.experts;
    uint32_t pairs = live_rows(op) * pairs_a_row(e), expert = threadIdx.x;
    if (expert < e.router.rows)
        counts[expert] = 0;
    __syncthreads();
    for (uint32_t p = threadIdx.x; p < pairs; p += GROUP_THREADS)
        atomicAdd(&counts[s.pair_expert[p]], 1);
    __syncthreads();
    if (expert < e.router.rows) {
        uint32_t first = 0, tile = 0;
        for (uint32_t before = 0; before < expert; before++) {
            first += counts[before];
            tile += CEIL_DIV(counts[before], GROUPED_ROWS);
        }
        next[expert] = first;
        for (uint32_t done = 0; done < counts[expert]; done += GROUPED_ROWS)
            s.tiles[tile++] = {expert, first + done, min(counts[expert] - done, GROUPED_ROWS)};
        if (expert == e.router.rows - 1)
            *s.n_tiles = tile;
    }
    uint32_t touched = __syncthreads_count(expert < e.count && counts[expert]);
    if (threadIdx.x == 0)
        *op.touched += touched;
    for (uint32_t p = threadIdx.x; p < pairs; p += GROUP_THREADS) {
        uint32_t place = atomicAdd(&next[s.pair_expert[p]], 1);
        s.pair_place[p] = place;
        s.sorted_row[place] = p / pairs_a_row(e);
    }
}

/* combine: y += scale * the weighted results, summed in rank order. Bound: memory. */
__global__ void combine_kernel(const experts_op op, const Scratch s) {
    uint32_t row = blockIdx.x, column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8;
    if (row >= live_rows(op) || column >= op.y.cols)
        return;
    float *y = row_of<float>(op.y, row) + column;
    Eight sum = load8(y);
#pragma unroll 4
    for (uint32_t k = 0; k < pairs_a_row(op.experts); k++) {
        uint32_t pair = row * pairs_a_row(op.experts) + k;
        Eight out = load8(row_of<bf16>(s.out, s.pair_place[pair]) + column);
        float weight = op.scale * s.pair_weight[pair];
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum.v[i] += weight * out.v[i];
    }
    store8(y, sum);
}

linear_op plain(tensor y, tensor x, tensor w, activation act) {
    linear_op op{};
    op.y = y;
    op.x = x;
    op.w = w;
    op.act = act;
    return op;
}

} // namespace

size_t cuda_experts_scratch(const experts *e, uint32_t max_rows) {
    return lay_out(*e, max_rows, nullptr).bytes;
}

void cuda_experts(device *d, const experts_op *op) {
    const experts &e = op->experts;
    uint32_t rows = op->y.rows, hidden = op->y.cols;
    Scratch s = lay_out(e, rows, op->scratch);

    linear_op router = plain(s.logits, op->x, e.router, ACT_NONE);
    cuda_linear(d, &router);
    launch(d, {"route", CEIL_DIV(rows, ROUTE_WARPS), ROUTE_WARPS * 32}, route_kernel, *op, s);
    launch(d, {"group", 1, GROUP_THREADS}, group_kernel, *op, s);

    auto multiply = [&](const linear_op &each, const uint32_t *x_rows) {
        Product p{each, s.tiles, s.n_tiles, most_tiles(e, rows), x_rows};
        if (rows <= SKINNY_ROWS)
            skinny_product(d, p, rows);
        else
            grouped_product(d, p);
    };
    multiply(plain(s.hidden, op->x, tensor_rows(e.gate_up, 0, 2 * e.width), ACT_SWIGLU),
             s.sorted_row);
    multiply(plain(s.out, s.hidden, tensor_rows(e.down, 0, hidden), ACT_NONE), nullptr);
    launch(d, {"combine", {rows, CEIL_DIV(hidden, COMBINE_THREADS * 8)}, COMBINE_THREADS},
           combine_kernel, *op, s);
}
