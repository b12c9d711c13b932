/* stream: y = act(x w^T) for a few rows of x, which is what decoding multiplies.
 * Shapes: w [N, K] or [2N, K] when gated; any N.
 * Work:   a block goes through its share of the outputs, 16 lines at a time. Each warp takes a
 *         slice of the depth through a ring of its own in shared memory, which it fills before x
 *         is ready. A large matrix gets all the blocks that fit. A small one gets one a
 *         multiprocessor, which leaves room for the next product to fill its rings meanwhile.
 * Bound:  memory: the weights, once. A warp has about 500 cycles a step, with nobody to hide its
 *         waits, so the loop has no branch but at the end of an item. */
#include "lib/compute/cuda/norm.cuh"
#include "lib/compute/cuda/product_steps.cuh"

namespace {

constexpr uint32_t LINES = 16, THREADS = SLICES * 32, SMALL_BYTES = 18 << 20;
static_assert(THREADS == NORM_THREADS, "a norm here must have the bits of its own kernel");

/* Offsets in a slot, which starts with the weights. NORMED keeps all of x, and none in the slots.
 */
template <uint32_t ROWS_, bool F8_, bool NORMED_, uint32_t FEWER = 0>
struct Memory {
    static constexpr bool F8 = F8_, NORMED = NORMED_;
    static constexpr uint32_t ROWS = ROWS_, X = LINES * LINE_BYTES;
    static constexpr uint32_t X_BYTES = Step<F8>::X_LINES * ROWS * LINE_BYTES,
                              SCALES = X + (NORMED ? 0 : X_BYTES);
    static constexpr uint32_t SLOT = SCALES + (F8 ? LINE_BYTES : 0), HELD = MAX(ROWS, 8U);
    /* On a multiprocessor. Widening FP8 is work that more warps hide better. */
    static constexpr uint32_t BLOCKS = F8 && ROWS == 1 ? 3 : 2;
    static constexpr uint32_t STAGES = (NORMED ? 22000 : 26200) / BLOCKS / SLOT - FEWER;

    char rings[SLICES][STAGES * SLOT];
    bf16 normed[NORMED ? STREAM_NORM_COLS : 8];
    /* The sums of as many items as fit wait here, to be finished together. */
    float partial[SLICES][HELD][LINES + (ROWS > 1 ? 4 : 0)];
};

/* An item is one tile of rows by `outputs` outputs. */
struct Shape {
    uint32_t outputs, items_a_tile, slice_steps;
    /* Outputs from one of a block's items to the next. Without tiles the blocks take turns, because
     * memory is faster when all of them read near one another. */
    uint32_t jump;
    bool alone;      /* one block a multiprocessor */
    uint32_t pitch;  /* of the weights, in bytes */
    int64_t further; /* bytes from each of the first eight lines to the one eight later */
};

struct Item {
    uint32_t left;     /* of the block's items, with this one */
    uint32_t t, first; /* its tile, and its first output */
    RowTile tile;

    DEVICE void enter_tile(const Product &p) {
        tile = !left ? RowTile{} : p.tiles ? p.tiles[t] : RowTile{0, 0, p.op.y.rows};
    }

    /* True if that left the tile. */
    DEVICE bool next(const Product &p, const Shape &s) {
        left -= left > 0;
        first += s.jump;
        if (first < p.op.y.cols && left)
            return false;
        first = 0;
        t++;
        enter_tile(p);
        return true;
    }
};

DEVICE Item first_item(const Product &p, const Shape &s) {
    const uint32_t items = (p.tiles ? *p.n_tiles : 1) * s.items_a_tile;
    const uint32_t each = items / gridDim.x, more = items % gridDim.x;
    const uint32_t begin = p.tiles ? each * blockIdx.x + min(blockIdx.x, more) : blockIdx.x;
    Item at{each + (blockIdx.x < more), begin / s.items_a_tile, begin % s.items_a_tile * s.outputs};
    at.enter_tile(p);
    return at;
}

/* Copies a warp's steps of one item after another, and zeros where there is nothing. A lane takes
 * the same piece of every fourth line. */
template <class M>
struct Reader {
    static constexpr uint32_t ROWS = M::ROWS;
    static constexpr bool F8 = M::F8;
    using S = Step<F8>;
    static constexpr uint32_t PASSES = CEIL_DIV(ROWS, 4);
    const Product &p;
    const Shape &s;
    Item at;
    uint32_t done, outputs;                /* steps of the item, and how many outputs it has */
    uint32_t line, w_place, x_place, step; /* of this lane's first piece */
    uint32_t w_steps, x_steps[S::X_LINES]; /* in which its pieces are within the depth */
    const char *w, *x[PASSES];
    const float *scale;
    uint64_t policy;

    /* In how many of the slice's steps this depth of a step exists. */
    DEVICE uint32_t steps_with(uint32_t depth) const {
        return kept(CEIL_DIV(p.op.x.cols - min(p.op.x.cols, step * S::DEPTHS + depth), S::DEPTHS));
    }

    DEVICE Reader(const Product &p_, const Shape &s_, const Item &first)
        : p(p_), s(s_), at(first), done(0) {
        const uint32_t piece = threadIdx.x % 8;
        policy = passing_policy();
        line = kept(threadIdx.x % 32 / 8);
        w_place = kept(S::weight_place(line, piece));
        x_place = kept(M::X + S::input_place(line, piece));
        step = threadIdx.x / 32 * s.slice_steps;
        w_steps = steps_with(piece * 16 / S::WEIGHT_BYTES);
#pragma unroll
        for (uint32_t i = 0; i < S::X_LINES; i++)
            x_steps[i] = F8 ? steps_with(i * 64 + piece * 8) : w_steps;
        enter_tile();
        enter_item();
    }

    DEVICE void enter_tile() {
        const uint32_t piece = threadIdx.x % 8 * 16;
        w = static_cast<char *>(p.op.w.data) + step * LINE_BYTES + piece +
            size_t(row_of_line(p.op, at.tile.expert, at.first + line, 0)) * s.pitch;
#pragma unroll
        for (uint32_t i = 0; i < PASSES; i++) {
            uint32_t row = at.tile.first + i * 4 + line;
            row = p.x_rows && i * 4 + line < at.tile.count ? p.x_rows[row] : row;
            x[i] = reinterpret_cast<char *>(row_of<bf16>(p.op.x, row) + step * S::DEPTHS) + piece;
        }
    }

    DEVICE void enter_item() {
        outputs = at.left ? min(s.outputs, p.op.y.cols - at.first) : 0;
        if constexpr (F8) {
            const uint32_t own = threadIdx.x % LINES,
                           output = min(at.first + output_of_line(p.op, own), p.op.y.cols - 1);
            scale = tensor_scale(p.op.w, row_of_line(p.op, at.tile.expert, output, own),
                                 step * SCALE_BLOCK);
        }
    }

    DEVICE void fetch_weights(uint32_t slot) const {
        const uint32_t real = done < w_steps ? outputs : 0,
                       second = activation_is_gated(p.op.act) ? 0 : 8;
        const char *from = w + done * LINE_BYTES;
#pragma unroll
        for (uint32_t i = 0; i < LINES / 4; i++)
            copy_async(slot + (w_place ^ i % 2 * 64) + i * 4 * LINE_BYTES,
                       from + i % 2 * 4 * s.pitch + (i < 2 ? 0 : s.further),
                       line + i % 2 * 4 + i / 2 * second < real, policy);
        if constexpr (F8)
            copy_async4(slot + M::SCALES + threadIdx.x % 32 * sizeof(float),
                        scale + (p.op.w.scale_stride ? done : 0), step + done < steps_of(p.op.w));
    }

    DEVICE void fetch_inputs(uint32_t slot) const {
#pragma unroll
        for (uint32_t i = 0; i < PASSES * S::X_LINES && !M::NORMED; i++) {
            const uint32_t pass = i % PASSES, half = i / PASSES;
            if (pass * 4 + line < at.tile.count)
                copy_async(slot + (F8 ? x_place : x_place ^ pass % 2 * 64) +
                               (half * ROWS + pass * 4) * LINE_BYTES,
                           x[pass] + (done * S::X_LINES + half) * LINE_BYTES, done < x_steps[half]);
        }
        copies_commit();
    }

    DEVICE void advance() {
        if (++done < s.slice_steps)
            return;
        done = 0;
        w += size_t(s.jump) * s.pitch;
        if (at.next(p, s))
            enter_tile();
        enter_item();
    }
};

template <class M>
struct Multiplier {
    static constexpr uint32_t ROWS = M::ROWS, OCTETS = CEIL_DIV(ROWS, 8);
    static constexpr bool F8 = M::F8;
    const uint32_t w = kept(Step<F8>::weight_lane()), x = kept(Step<F8>::input_lane(ROWS));
    const uint32_t scale = kept(M::SCALES + threadIdx.x % 32 / 4 * sizeof(float));

    /* Calls `refill` as soon as the slot has been read. */
    template <class Refill>
    DEVICE void step(float (&sums)[OCTETS][4], uint32_t slot, uint32_t rows, Refill refill) const {
        const WeightStep<F8> weights(slot + w, slot + scale);
        uint4 inputs[Step<F8>::CHUNKS][OCTETS];
#pragma unroll
        for (uint32_t i = 0; i < Step<F8>::CHUNKS * OCTETS; i++)
            inputs[i / OCTETS][i % OCTETS] =
                Step<F8>::template inputs<ROWS>(rows + x + i % OCTETS * 8 * LINE_BYTES, i / OCTETS);
        __syncwarp();
        refill();
#pragma unroll
        for (uint32_t c = 0; c < Step<F8>::CHUNKS; c++) {
            const WeightChunk chunk = weights.chunk(c);
#pragma unroll
            for (uint32_t o = 0; o < OCTETS; o++)
                chunk.multiply(sums[o], inputs[c][o]);
        }
    }
};

/* Collects the warps' sums. Each thread finishes one line of one row of them. */
template <class M>
struct Finisher {
    static constexpr uint32_t PITCH = sizeof(M::partial[0][0]) / sizeof(float);
    const uint32_t mine, all; /* where this lane leaves its first sum, and where it finds them */
    uint32_t used = 0, row = 0, output = ~0U;

    DEVICE explicit Finisher(M &m)
        : mine(kept(shared_address(
              &m.partial[threadIdx.x / 32][threadIdx.x % 4 * 2][threadIdx.x % 32 / 4]))),
          all(kept(
              shared_address(&m.partial[0][threadIdx.x / LINES % M::HELD][threadIdx.x % LINES]))) {}

    template <uint32_t OCTETS>
    DEVICE void take(const linear_op &op, const Shape &s, const Item &at,
                     const float (&sums)[OCTETS][4]) {
        if (used + at.tile.count > M::HELD) {
            flush(op);
            __syncthreads();
        }
        float *to = static_cast<float *>(__cvta_shared_to_generic(mine)) + used * PITCH;
#pragma unroll
        for (uint32_t i = 0; i < OCTETS * 4; i++)
            if (i / 4 * 8 + i % 2 + threadIdx.x % 4 * 2 < at.tile.count)
                to[(i / 4 * 8 + i % 2) * PITCH + i % 4 / 2 * 8] = sums[i / 4][i % 4];
        const uint32_t r = threadIdx.x / LINES - used, line = threadIdx.x % LINES;
        const bool own = r < at.tile.count && line < s.outputs;
        row = own ? at.tile.first + r : row;
        output = own ? at.first + line : output;
        used += at.tile.count;
    }

    DEVICE void flush(const linear_op &op) {
        __syncthreads();
        if (output < op.y.cols) {
            float sum = 0, up = 0;
#pragma unroll
            for (uint32_t slice = 0; slice < SLICES; slice++) {
                const uint32_t at = all + slice * sizeof(M::partial[0]);
                sum += load_shared<float>(at);
                up +=
                    load_shared<float>(at + (activation_is_gated(op.act) ? 8 * sizeof(float) : 0));
            }
            emit(op, row, output, activated(op, output, sum, up));
        }
        used = 0;
        output = ~0U;
    }
};

/* Every block works out the norm for itself, and the first also stores it. */
template <class M>
DEVICE void await_normed(M &m, const norm_op &op) {
    constexpr uint32_t HELD = STREAM_NORM_COLS / (THREADS * 8);
    const RowNorm<HELD, false> norm{op.norm, op.y.cols};
    Eight gains[HELD];
#pragma unroll
    for (uint32_t h = 0; h < HELD; h++) {
        gains[h] = norm.gains(h);
        store8(m.normed + norm.column(h), Eight{});
    }
    await_inputs();
    norm.run(
        row_of<float>(op.x, 0), [&](uint32_t h) { return gains[h]; },
        [&](uint32_t column, const Eight &y) {
            store8(m.normed + column, y);
            if (blockIdx.x == 0)
                store8(row_of<bf16>(op.y, 0) + column, y);
        });
    __syncthreads();
}

template <class M>
__global__ void __launch_bounds__(THREADS, M::BLOCKS)
    stream_kernel(const __grid_constant__ Product p, const __grid_constant__ Shape s,
                  const __grid_constant__ norm_op norm) {
    extern __shared__ __align__(LINE_BYTES) uint4 memory[];
    M &m = *reinterpret_cast<M *>(memory);
    const uint32_t ring = kept(shared_address(m.rings[threadIdx.x / 32])),
                   end = ring + sizeof m.rings[0];
    const uint32_t normed =
        kept(shared_address(m.normed) + threadIdx.x / 32 * s.slice_steps * M::X_BYTES);
    const Multiplier<M> multiplier;
    Finisher<M> finisher(m);
    if (!s.alone)
        release_next();
    if (p.tiles)
        await_inputs();
    Item at = first_item(p, s);
    Reader<M> reader(p, s, at), ahead = reader;
#pragma unroll 1
    for (uint32_t slot = ring; slot != end; slot += M::SLOT, ahead.advance()) {
        ahead.fetch_weights(slot);
        if (M::NORMED)
            copies_commit();
    }
    if constexpr (M::NORMED)
        await_normed(m, norm);
    else if (!p.tiles)
        await_inputs();
#pragma unroll 1
    for (uint32_t slot = ring; slot != end && !M::NORMED; slot += M::SLOT, reader.advance())
        reader.fetch_inputs(slot);
    release_next(); /* not before, or x would queue behind the next product's weights */

    for (uint32_t slot = ring; at.left; at.next(p, s)) {
        float sums[Multiplier<M>::OCTETS][4] = {};
#pragma unroll 1
        for (uint32_t step = 0; step < s.slice_steps; step++, ahead.advance()) {
            copies_wait<M::STAGES - 1>();
            __syncwarp();
            multiplier.step(sums, slot, M::NORMED ? normed + step * M::X_BYTES : slot + M::X, [&] {
                ahead.fetch_weights(slot);
                ahead.fetch_inputs(slot);
            });
            slot = slot + M::SLOT == end ? ring : slot + M::SLOT;
        }
        finisher.take(p.op, s, at, sums);
    }
    finisher.flush(p.op);
    copies_wait<0>();
}

template <class M>
void run(device *d, const Product &p, const norm_op &norm) {
    const linear_op &op = p.op;
    const bool gated = activation_is_gated(op.act);
    const bool alone = !p.tiles && M::ROWS <= 8 && tensor_bytes(op.w) < SMALL_BYTES;
    const uint32_t blocks = cuda(d)->multiprocessors * (alone ? 1 : M::BLOCKS), n = op.y.cols;
    Shape s{gated ? LINES / 2 : LINES,
            0,
            steps_of(op.w, SLICES),
            0,
            alone,
            uint32_t(op.w.stride * dtype_size(op.w.type))};
    /* Narrower items, if that gives every block the same number. */
    if (!p.tiles)
        s.outputs = CEIL_DIV(n, ROUND_UP(CEIL_DIV(n, s.outputs), blocks));
    s.items_a_tile = CEIL_DIV(n, s.outputs);
    s.jump = s.outputs * (p.tiles ? 1 : blocks);
    s.further = int64_t(s.pitch) * (!gated ? 8 : op.act == ACT_SWIGLU ? int64_t(n) : -int64_t(n));
    launch(d, {"stream product", blocks, THREADS, sizeof(M), EARLY}, stream_kernel<M>, p, s, norm);
}

template <uint32_t ROWS, bool F8, bool NORMED>
void run_fitting(device *d, const Product &p, const norm_op &norm) {
    using Full = Memory<ROWS, F8, NORMED>;
    using Portable = Memory<ROWS, F8, NORMED, (sizeof(Full) > PORTABLE_SHARED_BYTES)>;
    static_assert(sizeof(Portable) <= PORTABLE_SHARED_BYTES, "one stage fewer must be enough");
    (cuda(d)->hopper ? run<Full> : run<Portable>)(d, p, norm);
}

template <uint32_t ROWS, bool NORMED = false>
void run_rows(device *d, const Product &p, const norm_op &norm = {}) {
    (p.op.w.type == DTYPE_F8 ? run_fitting<ROWS, true, NORMED>
                             : run_fitting<ROWS, false, NORMED>)(d, p, norm);
}

} // namespace

void stream_product(device *d, const Product &p, uint32_t rows) {
    if (rows == 1)
        run_rows<1>(d, p);
    else if (rows <= 8)
        run_rows<8>(d, p);
    else
        run_rows<STREAM_ROWS>(d, p);
}

void stream_normed_product(device *d, const norm_op &norm, const linear_op &op) {
    run_rows<1, true>(d, {op}, norm);
}
