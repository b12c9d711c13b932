/* Attention for one query a sequence, with the rope_store before it if that is asked for.
 * Work:  one kernel takes a sequence's pages in shares, and a second weighs those together.
 * Bound: memory, 4*DIM bytes for each KV head and visible token; for a few short sequences, the
 *        latency of the two. */
#include "lib/compute/cuda/attention_share.cuh"

namespace {

using namespace decoding;

template <uint32_t DIM>
__global__ void __launch_bounds__(THREADS, 3)
    decode_kernel(const __grid_constant__ attention_op op,
                  const __grid_constant__ rope_store_op fresh, const __grid_constant__ Plan plan) {
    extern __shared__ uint4 memory[];
    release_next();
    Decode<DIM>{op, fresh, plan, *reinterpret_cast<typename Decode<DIM>::Shared *>(memory)}.run();
}

/* merge: a block takes one head of one sequence. Four lanes have eight of its values, and each
 * every fourth share. */
__global__ void __launch_bounds__(THREADS)
    merge_kernel(const __grid_constant__ attention_op op, const Plan plan) {
    constexpr uint32_t EACH = MAX_SHARES / 4;
    release_next();
    const attention_seq seq = op.seqs[blockIdx.y];
    const uint32_t used = Shares(op, seq, plan).used, dim = op.heads.dim;
    const uint32_t slot = (blockIdx.y * op.heads.q + blockIdx.x) * plan.most;
    const uint32_t at = min(threadIdx.x / 4 * 8, dim - 8), column = blockIdx.x * dim + at;
    await_inputs();
    if (used < 2)
        return;
    Eight parts[EACH], y = {};
    float weights[EACH], top = NO_PEAK, sum = 0;
    const uint4 gate =
        op.gate.data ? load_now(row_of<bf16>(op.gate, seq.q_start) + column) : uint4{};
#pragma unroll
    for (uint32_t i = 0, share = threadIdx.x % 4; i < EACH; i++, share += 4) {
        weights[i] = share < used ? plan.weights[slot + share] : NO_PEAK;
        parts[i] = share < used ? load8(plan.out + (slot + share) * dim + at) : Eight{};
    }
#pragma unroll
    for (float weight : weights)
        top = fmaxf(top, weight);
    top = warp_reduce<4>(top, Max{});
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++) {
        const float weight = fast_exp2(weights[i] - top);
        sum += weight;
        add_scaled(y, parts[i], weight);
    }
#pragma unroll
    for (float &value : y.v)
        value = warp_reduce<4>(value, Sum{});
    y = scaled(y, __fdividef(1, warp_reduce<4>(sum, Sum{})));
    if (threadIdx.x * 2 == at)
        store8(row_of<bf16>(op.y, seq.q_start) + column, op.gate.data ? gated(y, widen(gate)) : y);
}

/* Few sequences are cut finely, to fill the card. Many are cut only when they are long, so that one
 * long sequence does not hold up the step. A deterministic device cuts them all alike. */
Plan make_plan(device *d, uint32_t blocks_uncut) {
    constexpr uint32_t COARSE = 4;
    const uint32_t wanted = CEIL_DIV(3 * cuda(d)->multiprocessors, blocks_uncut);
    const uint32_t blocks = MIN(MAX(wanted, COARSE), MAX_SHARES);
    if (d->deterministic)
        return {MAX_SHARES / 2, 8 * WARPS, MIN(blocks, MAX_SHARES / 2), nullptr, nullptr};
    return {blocks, wanted >= COARSE ? WARPS : 8 * WARPS, blocks, nullptr, nullptr};
}

/* As many sequences at a time as the workspace has room for. */
template <uint32_t DIM>
void run(device *d, attention_op op, const rope_store_op &fresh) {
    using D = Decode<DIM>;
    const uint32_t slabs = CEIL_DIV(op.heads.q / op.heads.kv, D::HEADS);
    Plan plan = make_plan(d, slabs * op.heads.kv * op.n_seqs);
    const uint32_t slots = op.heads.q * plan.most;
    const uint32_t room = uint32_t(WORKSPACE_BYTES / (slots * (DIM + 1) * sizeof(float)));
    plan.out = static_cast<float *>(cuda(d)->workspace);
    plan.weights = plan.out + size_t(room) * slots * DIM;
    for (uint32_t left = op.n_seqs; left > 0; left -= op.n_seqs, op.seqs += op.n_seqs) {
        op.n_seqs = MIN(left, room);
        const dim3 grid{slabs * plan.blocks, op.heads.kv, op.n_seqs};
        launch(d, {"decode attention", grid, THREADS, sizeof(typename D::Shared), EARLY},
               decode_kernel<DIM>, op, fresh, plan);
        launch(d, {"attention merge", {op.heads.q, op.n_seqs}, ROUND_UP(DIM / 2, 32), 0, EARLY},
               merge_kernel, op, plan);
    }
}

} // namespace

void decode_attention(device *d, const attention_op &op, const rope_store_op *fresh) {
    with_head_dim(op.heads.dim,
                  [&](auto dim) { run<dim>(d, op, fresh ? *fresh : rope_store_op{}); });
}
