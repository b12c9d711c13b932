/* Attention for prompts and towers on Hopper.
 * Work:  a block stays on its multiprocessor and takes task after task. Three warps have the copy
 *        engine fetch queries, keys and values for up to four groups of attention_group.cuh.
 * Bound: the tensor cores, 4*DIM operations for each pair of a query and a key it sees. At heads
 *        of 64 and 72, the pair's exponential takes nearly as long. */
#include "lib/compute/cuda/attention_group.cuh"

namespace {

/* As many groups and keys as the registers hold, and as many stages as shared memory does. */
template <uint32_t DIM>
using ShapeFor =
    std::conditional_t<DIM == 256, AttentionShape<DIM, 2, 80, 2, 1>,
                       std::conditional_t<DIM == 128, AttentionShape<DIM, 3, 80, 3, 2>,
                                          AttentionShape<DIM, 3, 128, 2, DIM == 72 ? 1 : 2>>>;
/* As fast for each query, and a SigLIP tile's 1,024 leave none of its groups idle. */
using FourGroups = AttentionShape<72, 4, 64, 4, 2, 32>;

constexpr uint32_t EDGE = 1 << 30;

template <class S>
HOST_AND_DEVICE uint32_t box_rows(const attention_op &op) {
    return op.page_table ? uint32_t(KV_PAGE_TOKENS) : S::KEYS;
}

/* Rows past a sequence's end belong to others, and may hold anything. To have them arrive as zeros,
 * the array is (column, row, head, row again, rewind). A box at (column, EDGE - n, head, first + n,
 * EDGE) has n rows before the edge of the array. They start at row EDGE + first, and the last
 * dimension takes that back by EDGE rows, as addresses wrap at 2^64. */
template <class S>
CUtensorMap map_rows(device *d, const attention_op &op, const tensor &t) {
    const cuuint64_t pitch = t.stride * sizeof(bf16);
    const cuuint64_t sizes[] = {S::DIM, EDGE, op.heads.kv, t.rows + 1, EDGE + 1};
    const cuuint64_t strides[] = {pitch, S::DIM * sizeof(bf16), pitch, (1ULL << 34) - pitch};
    const cuuint32_t box[] = {S::WIDTH, box_rows<S>(op), 1, 1, 1};
    return tensor_map(d, t.data, sizeof(bf16), 5, sizes, strides, box);
}

template <class S>
CUtensorMap map_queries(device *d, const AttentionLaunch &l) {
    const cuuint64_t head_bytes = S::DIM * sizeof(bf16);
    const cuuint64_t sizes[] = {S::DIM, 1U << l.bundle_bits, l.bundles(), l.op.q.rows};
    const cuuint64_t strides[] = {head_bytes, head_bytes << l.bundle_bits,
                                  l.op.q.stride * sizeof(bf16)};
    const cuuint32_t box[] = {S::WIDTH, 1U << l.bundle_bits, 1, l.group_tokens()};
    return tensor_map(d, l.op.q.data, sizeof(bf16), 4, sizes, strides, box);
}

#if HOPPER_CODE

/* One thread, which also tells the groups their tasks. */
template <class S>
DEVICE void fetch_queries(const AttentionLaunch &l, typename S::Shared &shared) {
    TaskWalk walk;
    for (uint32_t n = 0;; n++) {
        const Task task = walk.next(l);
        Barrier &filled = shared.query_ring.filled[n % S::QUERY_STAGES];
        await_inputs();
        shared.query_ring.await_room(n);
        shared.tasks[n % S::TASK_SLOTS] = task;
        if (!task.seq.q_len)
            return filled.arrive();
        filled.arrive_expecting(l.groups * sizeof shared.queries[0][0]);
        for (uint32_t group = 0; group < l.groups; group++) {
            const uint32_t row = task.seq.q_start + task.first_token + group * l.group_tokens();
#pragma unroll
            for (uint32_t panel = 0; panel < S::PANELS; panel++)
                copy_box(shared.queries[n % S::QUERY_STAGES][group][panel], l.maps[QUERY_SIDE],
                         {panel * S::WIDTH, 0, task.bundle, row}, filled);
        }
    }
}

/* One warp. Lane i looks up the tile's i-th box. */
template <class S>
DEVICE void fetch_tiles(const AttentionLaunch &l, typename S::Shared &shared, Side side) {
    const uint32_t rows = box_rows<S>(l.op), lane = threadIdx.x % 32;
    auto &ring = shared.rings[side];
    TaskWalk walk;
    uint32_t tile = 0;
    for (Task task; (task = walk.next(l)).seq.q_len;) {
        const uint32_t kv_head = task.bundle / (l.bundles() / l.op.heads.kv);
        for (uint32_t first = task.keys.begin / S::KEYS * S::KEYS; first < task.keys.end;
             first += S::KEYS, tile++) {
            const uint32_t key = first + lane * rows;
            uint32_t n = 0, row = 0;
            if (lane * rows < S::KEYS && key + rows > task.keys.begin && key < task.keys.end) {
                n = min(task.keys.end - key, rows);
                row = l.op.page_table
                          ? l.op.page_table[task.seq.pages + int32_t(key / KV_PAGE_TOKENS)] * rows
                          : task.seq.q_start + key;
            }
            if (tile == 0)
                await_inputs();
            ring.await_room(tile);
            if (lane == 0)
                ring.filled[tile % S::STAGES].arrive_expecting(S::PANELS * S::PANEL_BYTES);
#pragma unroll 1
            for (uint32_t box = 0; box * rows < S::KEYS; box++) {
                const uint32_t start = __shfl_sync(ALL_LANES, EDGE - n, box);
                const uint32_t end = __shfl_sync(ALL_LANES, row + n, box);
                if (elected())
#pragma unroll
                    for (uint32_t panel = 0; panel < S::PANELS; panel++)
                        copy_box(shared.tiles[side][tile % S::STAGES][panel] +
                                     box * rows * S::ROW_BYTES,
                                 l.maps[side], {panel * S::WIDTH, start, kv_head, end}, EDGE,
                                 ring.filled[tile % S::STAGES]);
            }
        }
    }
}

#endif

template <class S>
__global__ void __launch_bounds__(S::THREADS, 1)
    attention_kernel(const __grid_constant__ AttentionLaunch l) {
#if HOPPER_CODE
    constexpr uint32_t AT_LAUNCH = 65536 / S::THREADS / 8 * 8; /* registers a thread */
    constexpr uint32_t TO_FETCH = S::GROUPS == 2 ? 40 : 32;
    constexpr uint32_t TO_MULTIPLY = (AT_LAUNCH * (1 + S::GROUPS) - TO_FETCH) / S::GROUPS / 8 * 8;
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(memory);
    const uint32_t warp = uniform(threadIdx.x / 32);
    release_next();
    if (warp <= QUERY_SIDE && elected()) {
        prefetch_map(l.maps[warp]);
        if (warp == QUERY_SIDE)
            shared.query_ring.init(4 * l.groups);
        else
            shared.rings[warp].init(4 * l.groups);
        shared_writes_fence();
    }
    __syncthreads();
    if (warp < 4) {
        registers_shrink<TO_FETCH>();
        if (warp < QUERY_SIDE)
            fetch_tiles<S>(l, shared, Side(warp));
        else if (warp == QUERY_SIDE && elected())
            fetch_queries<S>(l, shared);
        await_inputs();
    } else {
        registers_grow<TO_MULTIPLY>();
        await_inputs();
        if (warp / 4 <= l.groups)
            QueryGroup<S>{l, shared, warp / 4 - 1}.run();
    }
#else
    __trap(); /* a Hopper card needs a build for sm_90a */
#endif
}

uint32_t most_tasks(const AttentionLaunch &l) {
    const uint32_t tokens = l.groups * l.group_tokens();
    const uint64_t by_longest = uint64_t(l.op.n_seqs) * CEIL_DIV(l.op.max_q_len, tokens);
    return uint32_t(MIN(by_longest, l.op.n_seqs + l.op.q.rows / tokens)) * l.bundles();
}

/* With the fewest groups that let all tasks run at once, or else with all that there are. */
AttentionLaunch plan(device *d, const attention_op &op, uint32_t most_groups) {
    AttentionLaunch l = {{}, op, uint32_t(__builtin_ctz(op.heads.q / op.heads.kv | GROUP_ROWS)), 1};
    while (l.groups < most_groups && most_tasks(l) > cuda(d)->multiprocessors)
        l.groups++;
    return l;
}

/* In the time that one group's queries take. */
uint32_t duration(device *d, const attention_op &op, uint32_t most_groups) {
    const AttentionLaunch l = plan(d, op, most_groups);
    return CEIL_DIV(most_tasks(l), cuda(d)->multiprocessors) * l.groups;
}

template <class S>
void run(device *d, const attention_op &op) {
    AttentionLaunch l = plan(d, op, S::GROUPS);
    l.maps[KEY_SIDE] = map_rows<S>(d, op, op.k);
    l.maps[VALUE_SIDE] = map_rows<S>(d, op, op.v);
    l.maps[QUERY_SIDE] = map_queries<S>(d, l);
    const uint32_t blocks = MIN(most_tasks(l), cuda(d)->multiprocessors);
    launch(d, {"attention", blocks, S::THREADS, sizeof(typename S::Shared), EARLY},
           attention_kernel<S>, l);
}

} // namespace

void hopper_attention(device *d, const attention_op &op) {
    /* Tiles of another size round differently. */
    if (op.heads.dim == FourGroups::DIM && !d->deterministic &&
        duration(d, op, FourGroups::GROUPS) < duration(d, op, ShapeFor<FourGroups::DIM>::GROUPS))
        return run<FourGroups>(d, op);
    with_head_dim(op.heads.dim, [&](auto dim) { run<ShapeFor<dim>>(d, op); });
}
