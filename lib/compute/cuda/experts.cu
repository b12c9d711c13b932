/* The expert block, with no round trip to the host: route each row, sort the (row, expert) pairs
 * by expert into tiles, run both products over the tiles, and sum each row's results. Grids are
 * sized for the worst routing, and blocks past the real number of tiles leave at once. */
#include <cfloat>

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t ROUTE_WARPS = 4, SORT_THREADS = 1024, FEW_ROWS = 8, COMBINE_THREADS = 128;

/* A pair is row * pairs_a_row + its rank among that row's experts; a shared expert comes last. */
struct Scratch {
    tensor logits;
    uint32_t *pair_expert, *pair_place; /* its place in sorted order */
    float *pair_weight;
    uint32_t *sorted_row, *n_tiles;
    RowTile *tiles;
    tensor hidden, out; /* in sorted order */
    void *room;         /* for what a wide product reads */
    size_t bytes;
};

HOST_AND_DEVICE uint32_t pairs_a_row(const experts &e) {
    return e.active + e.shared;
}

uint32_t most_tiles(const experts &e, uint32_t rows, uint32_t tile_rows) {
    uint32_t pairs = rows * pairs_a_row(e);
    return MIN(pairs, e.router.rows + pairs / tile_rows);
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
    s.tiles = carver.array<RowTile>(most_tiles(e, rows, STREAM_TILE_ROWS));
    s.hidden = carver.matrix(DTYPE_BF16, pairs, e.width);
    s.out = carver.matrix(DTYPE_BF16, pairs, e.router.cols);
    /* In bf16 only the first product needs any, and `out` is not yet in use then. */
    s.room =
        e.gate_up.type == DTYPE_F8 || e.down.type == DTYPE_F8
            ? wide_inputs_room(carver, e.gate_up.type, pairs, MAX(e.router.cols, e.width)).x.data
            : s.out.data;
    s.bytes = carver.bytes;
    return s;
}

DEVICE uint32_t live_rows(const experts_op &op) {
    return min(op.y.rows, *op.live_rows);
}

DEVICE Ranked warp_best(Ranked own) {
    const uint32_t value = __reduce_max_sync(ALL_LANES, uint32_t(own >> 32));
    return Ranked(value) << 32 |
           __reduce_max_sync(ALL_LANES, own >> 32 == value ? uint32_t(own) : 0);
}

/* A warp routes a row. Lane k ends up holding the k-th best expert. */
DEVICE void route(const experts_op &op, const Scratch &s, uint32_t row) {
    const experts &e = op.experts;
    const uint32_t lane = threadIdx.x % 32;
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
        last = warp_best(best);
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

__global__ void route_kernel(const __grid_constant__ experts_op op,
                             const __grid_constant__ Scratch s) {
    release_next();
    await_inputs();
    route(op, s, blockIdx.x * ROUTE_WARPS + threadIdx.x / 32);
}

/* One warp turns each expert's count into its first place, and lists the tiles. */
DEVICE void make_tiles(const experts_op &op, const Scratch &s, uint32_t *counts,
                       uint32_t tile_rows) {
    const experts &e = op.experts;
    const uint32_t run = CEIL_DIV(e.router.rows, 32), begin = threadIdx.x * run;
    const uint32_t end = min(begin + run, e.router.rows), shift = __ffs(tile_rows) - 1;
    uint32_t pairs = 0, tiles = 0, touched = 0;
    for (uint32_t expert = begin; expert < end; expert++) {
        pairs += counts[expert];
        tiles += (counts[expert] + tile_rows - 1) >> shift;
        touched += expert < e.count && counts[expert];
    }
    uint32_t first = warp_running_sum(pairs) - pairs, tile = warp_running_sum(tiles) - tiles;
    for (uint32_t expert = begin; expert < end; expert++) {
        const uint32_t count = counts[expert];
        for (uint32_t done = 0; done < count; done += tile_rows)
            s.tiles[tile++] = {expert, first + done, min(count - done, tile_rows)};
        counts[expert] = first;
        first += count;
    }
    touched = __reduce_add_sync(ALL_LANES, touched);
    if (threadIdx.x == 31) {
        *s.n_tiles = tile;
        atomicAdd(op.touched, touched);
    }
}

/* group: a counting sort in one block, which first routes the rows if they are few. The order
 * within an expert varies from run to run, which changes no result, since no row's sums depend on
 * its neighbours. */
template <bool ROUTES>
__global__ void __launch_bounds__(ROUTES ? FEW_ROWS * 32 : SORT_THREADS)
    group_kernel(const __grid_constant__ experts_op op, const __grid_constant__ Scratch s,
                 uint32_t tile_rows) {
    __shared__ uint32_t counts[MAX_EXPERTS + 1];
    release_next();
    for (uint32_t expert = threadIdx.x; expert < op.experts.router.rows; expert += blockDim.x)
        counts[expert] = 0;
    const uint32_t pairs = live_rows(op) * pairs_a_row(op.experts);
    await_inputs();
    if (ROUTES)
        route(op, s, threadIdx.x / 32);
    __syncthreads();
    for (uint32_t p = threadIdx.x; p < pairs; p += blockDim.x)
        atomicAdd(&counts[s.pair_expert[p]], 1);
    __syncthreads();
    if (threadIdx.x < 32)
        make_tiles(op, s, counts, tile_rows);
    __syncthreads();
    for (uint32_t p = threadIdx.x; p < pairs; p += blockDim.x) {
        uint32_t place = atomicAdd(&counts[s.pair_expert[p]], 1);
        s.pair_place[p] = place;
        s.sorted_row[place] = p / pairs_a_row(op.experts);
    }
}

/* combine: y += scale * the weighted results, summed in rank order. Bound: memory. */
__global__ void combine_kernel(const experts_op op, const Scratch s) {
    uint32_t row = blockIdx.x, column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8;
    release_next();
    const bool live = row < live_rows(op) && column < op.y.cols;
    await_inputs();
    if (!live)
        return;
    float *y = row_of<float>(op.y, row) + column;
    Eight sum = load8(y);
#pragma unroll 9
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

/* The height of a tile, which also names the kernel. Streaming wins while an expert has about one
 * row. After that a deterministic step needs its bits, which sliced tiles give except in FP8. */
uint32_t choose_tile_rows(device *d, const experts &e, uint32_t rows, bool wide) {
    const bool few = rows <= STREAM_ROWS || rows * e.active <= e.count;
    const bool exact = wide && e.gate_up.type != DTYPE_F8 && e.down.type != DTYPE_F8;
    if (!d->deterministic)
        return few ? STREAM_TILE_ROWS : TILED_ROWS;
    return !d->decoding ? TILED_ROWS : few || !exact ? STREAM_TILE_ROWS : SLICED_ROWS;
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
    const linear_op expand = plain(s.hidden, tensor_rows(op->x, 0, rows),
                                   tensor_rows(e.gate_up, 0, 2 * e.width), ACT_SWIGLU);
    const linear_op contract = plain(s.out, s.hidden, tensor_rows(e.down, 0, hidden), ACT_NONE);
    const uint32_t tile_rows =
        choose_tile_rows(d, e, rows, wide_takes(d, expand) && wide_takes(d, contract));
    if (rows <= FEW_ROWS) {
        launch(d, {"group", 1, FEW_ROWS * 32, 0, EARLY}, group_kernel<true>, *op, s, tile_rows);
    } else {
        launch(d, {"route", CEIL_DIV(rows, ROUTE_WARPS), ROUTE_WARPS * 32, 0, EARLY}, route_kernel,
               *op, s);
        launch(d, {"group", 1, SORT_THREADS, 0, EARLY}, group_kernel<false>, *op, s, tile_rows);
    }

    auto multiply = [&](const linear_op &each, const uint32_t *x_rows) {
        Product p{each, s.tiles, s.n_tiles, most_tiles(e, rows, tile_rows), e.router.rows, x_rows};
        if (tile_rows == STREAM_TILE_ROWS)
            stream_product(d, p, MIN(rows, tile_rows));
        else if (wide_takes(d, each))
            wide_product(d, p, tile_rows == SLICED_ROWS, s.room);
        else
            tiled_product(d, p, false);
    };
    multiply(expand, s.sorted_row);
    multiply(contract, nullptr);
    launch(d, {"combine", {rows, CEIL_DIV(hidden, COMBINE_THREADS * 8)}, COMBINE_THREADS, 0, EARLY},
           combine_kernel, *op, s);
}
