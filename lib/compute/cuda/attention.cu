/* Attention's two launches, both built on flash.cuh. */
#include "lib/compute/cuda/flash.cuh"

namespace {

template <uint32_t DIM>
using Prefill = Flash<DIM, DIM <= 128 ? 2 : 1, 4, DIM <= 72 ? 64 : 32>;
template <uint32_t DIM>
using Decode = Flash<DIM, 1, 1, 32>;

/* prefill: a block takes 128 queries (64 at head size 256) of one KV head through all their keys.
 * Bound: the tensor cores, 4*DIM operations for each pair of a query and a key it sees. */
template <uint32_t DIM>
__global__ void __launch_bounds__(Prefill<DIM>::THREADS, 2)
    prefill_kernel(const __grid_constant__ attention_op op) {
    using F = Prefill<DIM>;
    extern __shared__ uint4 memory[];
    const attention_seq seq = op.seqs[blockIdx.z];
    uint32_t first = (gridDim.x - 1 - blockIdx.x) * F::QUERIES; /* the longest go first */
    if (first >= seq.q_len * (op.heads.q / op.heads.kv))
        return;
    F flash(op, seq, first, memory);
    key_range keys = flash.wanted();
    flash.attend(keys.begin / F::KEYS, CEIL_DIV(keys.end, F::KEYS));
    flash.store();
}

/* The grid is fixed when a graph is recorded, and each sequence uses as much of it as it needs. */
struct Splits {
    uint32_t most, least_tiles;
    float *out;     /* [seq, head, most, DIM] */
    float *weights; /* [seq, head, most]: log2 of each split's softmax sum */
};

struct Share {
    uint32_t first_tile, end_tile, tiles_each, used;
};

template <uint32_t KEYS>
DEVICE Share share_keys(const attention_op &op, const attention_seq &seq, const Splits &splits) {
    key_range keys = visible_keys(&op, &seq, 0);
    uint32_t first = keys.begin / KEYS, end = CEIL_DIV(keys.end, KEYS);
    uint32_t each = max(CEIL_DIV(end - first, splits.most), splits.least_tiles);
    return {first, end, each, CEIL_DIV(end - first, each)};
}

/* decode: a warp takes up to 16 heads of one token through a share of its keys.
 * Bound: memory, 4*DIM bytes for each KV head and visible token. */
template <uint32_t DIM>
__global__ void __launch_bounds__(32)
    decode_kernel(const __grid_constant__ attention_op op, const Splits splits) {
    using F = Decode<DIM>;
    extern __shared__ uint4 memory[];
    const attention_seq seq = op.seqs[blockIdx.z];
    if (!seq.q_len)
        return;
    const Share share = share_keys<F::KEYS>(op, seq, splits);
    const uint32_t split = blockIdx.x % splits.most;
    if (split >= share.used)
        return;
    F flash(op, seq, blockIdx.x / splits.most * F::QUERIES, memory);
    uint32_t begin = share.first_tile + split * share.tiles_each;
    flash.attend(begin, min(begin + share.tiles_each, share.end_tile));
    if (share.used == 1)
        return flash.store();
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t query = flash.own_query(0, half);
        if (query >= flash.count)
            continue;
        uint32_t slot = (blockIdx.z * op.heads.q + flash.head_of(query)) * splits.most + split;
        float2 *out = reinterpret_cast<float2 *>(splits.out + slot * DIM) + flash.lane % 4;
#pragma unroll
        for (uint32_t piece = 0; piece < F::PIECES; piece++)
            out[piece * 4] = {flash.out[0][piece][half * 2], flash.out[0][piece][half * 2 + 1]};
        if (flash.lane % 4 == 0)
            splits.weights[slot] = flash.peak[0][half] * flash.scale + log2f(flash.total[0][half]);
    }
}

constexpr uint32_t MAX_SPLITS = 64;

/* merge: a block weighs together the splits of one head of one sequence. */
template <uint32_t DIM>
__global__ void merge_kernel(const attention_op op, const Splits splits) {
    const attention_seq seq = op.seqs[blockIdx.y];
    const uint32_t used = seq.q_len ? share_keys<Decode<DIM>::KEYS>(op, seq, splits).used : 0;
    if (used < 2)
        return;
    const uint32_t slot = (blockIdx.y * op.heads.q + blockIdx.x) * splits.most;
    __shared__ float weights[MAX_SPLITS];
    if (threadIdx.x < used)
        weights[threadIdx.x] = splits.weights[slot + threadIdx.x];
    __syncthreads();
    float peak = -INFINITY, total = 0, sum = 0;
    for (uint32_t s = 0; s < used; s++)
        peak = fmaxf(peak, weights[s]);
#pragma unroll 8
    for (uint32_t s = 0; s < used; s++) {
        float weight = fast_exp2(weights[s] - peak);
        total += weight;
        sum += weight * splits.out[(slot + s) * DIM + threadIdx.x];
    }
    const uint32_t column = blockIdx.x * DIM + threadIdx.x;
    if (op.gate.data)
        sum *= sigmoid(float(row_of<bf16>(op.gate, seq.q_start)[column]));
    row_of<bf16>(op.y, seq.q_start)[column] = bf16(sum / total);
}

/* Few sequences are split finely, to fill the card. Many are split only when they are long, so
 * that one long sequence does not hold up the step. */
Splits plan_splits(device *d, const attention_op &op, uint32_t blocks_unsplit) {
    constexpr uint32_t COARSE = 8;
    size_t slots = size_t(op.n_seqs) * op.heads.q;
    uint32_t wanted = CEIL_DIV(8 * cuda(d)->multiprocessors, blocks_unsplit);
    uint32_t room = uint32_t(WORKSPACE_BYTES / (slots * (op.heads.dim + 1) * sizeof(float)));
    Splits s;
    s.most = MAX(MIN(MIN(MAX(wanted, COARSE), MAX_SPLITS), room), 1);
    s.least_tiles = wanted >= COARSE ? 1 : COARSE;
    s.out = static_cast<float *>(cuda(d)->workspace);
    s.weights = s.out + slots * s.most * op.heads.dim;
    return s;
}

template <uint32_t DIM>
void run(device *d, const attention_op &op) {
    static_assert(DIM >= MAX_SPLITS, "merge has a thread for each split");
    uint32_t group = op.heads.q / op.heads.kv;
    if (op.max_q_len > 1) {
        using F = Prefill<DIM>;
        dim3 grid{CEIL_DIV(op.max_q_len * group, F::QUERIES), op.heads.kv, op.n_seqs};
        return launch(d, {"attention", grid, F::THREADS, F::SHARED_BYTES}, prefill_kernel<DIM>, op);
    }
    using F = Decode<DIM>;
    uint32_t blocks = CEIL_DIV(group, F::QUERIES);
    Splits splits = plan_splits(d, op, blocks * op.heads.kv * op.n_seqs);
    dim3 grid{blocks * splits.most, op.heads.kv, op.n_seqs};
    launch(d, {"decode attention", grid, F::THREADS, F::SHARED_BYTES}, decode_kernel<DIM>, op,
           splits);
    if (splits.most > 1)
        launch(d, {"attention merge", {op.heads.q, op.n_seqs}, DIM}, merge_kernel<DIM>, op, splits);
}

using Run = void(device *, const attention_op &);

Run *run_for(uint32_t dim) {
    return dim == 64    ? run<64>
           : dim == 72  ? run<72>
           : dim == 128 ? run<128>
           : dim == 256 ? run<256>
                        : nullptr;
}

} // namespace

bool cuda_takes_head_dim(uint32_t dim) {
    return run_for(dim) != nullptr;
}

void cuda_attention(device *d, const attention_op *op) {
    run_for(op->heads.dim)(d, *op);
}
