/* Chooses attention's kernel, and holds the one for prompts and towers on cards before Hopper. */
#include "lib/compute/cuda/flash.cuh"

namespace {

template <uint32_t DIM>
using Prefill = Flash<DIM, DIM <= 128 ? 2 : 1, 4, DIM <= 72 ? 64 : 32>;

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
    flash.attend();
    flash.store();
}

void portable_attention(device *d, const attention_op &op) {
    with_head_dim(op.heads.dim, [&](auto dim) {
        using F = Prefill<dim>;
        uint32_t queries = op.max_q_len * (op.heads.q / op.heads.kv);
        dim3 grid{CEIL_DIV(queries, F::QUERIES), op.heads.kv, op.n_seqs};
        launch(d, {"attention", grid, F::THREADS, F::SHARED_BYTES}, prefill_kernel<dim>, op);
    });
}

/* The two kinds of kernel round differently, so a deterministic prompt keeps to its own. */
bool decodes(const device *d, const attention_op &op) {
    return op.max_q_len == 1 && op.page_table && (d->decoding || !d->deterministic);
}

} // namespace

bool cuda_takes_head_dim(uint32_t dim) {
    return with_head_dim(dim, [](auto) {});
}

void cuda_attention(device *d, const attention_op *op) {
    if (decodes(d, *op))
        decode_attention(d, *op, nullptr);
    else if (cuda(d)->hopper)
        hopper_attention(d, *op);
    else
        portable_attention(d, *op);
}

void cuda_rope_attention(device *d, const rope_store_op *rope, const attention_op *op) {
    if (decodes(d, *op))
        return decode_attention(d, *op, rope);
    cuda_rope_store(d, rope);
    cuda_attention(d, op);
}
