/* feed: one block a sequence. Bound: the launch, unless a sequence's counts are cleared. */
#include "lib/compute/cuda/primitives.cuh"

namespace {

constexpr uint32_t THREADS = 256;

__global__ void __launch_bounds__(THREADS) feed_kernel(const feed_op op) {
    release_next();
    const feed_seq seq = op.seqs[blockIdx.x];
    await_inputs();
    int32_t *tokens = op.tokens + seq.start;
    if (threadIdx.x == 0 && seq.n && tokens[0] == TOKEN_LAST_SAMPLED)
        tokens[0] = op.state.last_token[seq.slot];
    if (!seq.count)
        return;
    uint32_t *counts = op.state.counts + size_t(seq.slot) * op.state.vocab;
    for (uint32_t t = threadIdx.x; seq.reset && t < op.state.vocab; t += THREADS)
        counts[t] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < seq.n; i += THREADS) {
        if (i < seq.n_prompt)
            atomicOr(&counts[tokens[i]], COUNT_IN_PROMPT);
        else
            atomicAdd(&counts[tokens[i]], 1);
    }
}

} // namespace

void cuda_feed(device *d, const feed_op *op) {
    launch(d, {"feed", op->n_seqs, THREADS, 0, EARLY}, feed_kernel, *op);
}
