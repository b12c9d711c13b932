/* wide: y = act(x w^T) for many rows, on Hopper.
 * Shapes: w [N, K] or [2N, K] when gated, for each expert if there are tiles; N % 8 == 0.
 * Work:   one block a multiprocessor goes through its tiles. One warp has the copy engine fill a
 *         ring. Two groups of warps take 64 rows by 48 to 256 lines of weights each: one above the
 *         other or, sliced, side by side. A row's bits do not depend on the tile's width.
 *         FP8 is summed 128 depths at a time, and then scaled into sums of full precision.
 * Bound:  the tensor cores; sliced, memory. */
#include <algorithm>
#include <array>

#include "lib/compute/cuda/hopper.cuh"
#include "lib/compute/cuda/product_wide_finish.cuh"

namespace {

constexpr uint32_t THREADS = 3 * GROUP_THREADS;

template <uint32_t LINES_, bool F8_, bool SLICED_>
struct Ring {
    static constexpr bool F8 = F8_, SLICED = SLICED_;
    static constexpr uint32_t LINES = LINES_, SIDES = SLICED ? 2 : 1, ROWS = TILED_ROWS / SIDES;

    struct alignas(1024) Stage {
        char x[ROWS * LINE_BYTES], w[SIDES][LINES * LINE_BYTES];
    };

    static constexpr uint32_t STAGES = (222 << 10) / sizeof(Stage);
    Stage stages[STAGES];
    float scales[STAGES][F8 ? ROWS + 4 : 1]; /* of each row, and of each half of the weights */
    Barrier full[STAGES], empty[STAGES];
};

struct Job {
    /* The copy engine is slow to make up rows that are not there, so the last tile has its own. */
    CUtensorMap x, x_last, w;
    Product p;
    const float *x_scales; /* [steps, p.op.y.rows] */
    uint32_t columns;      /* of tiles */
};

#if HOPPER_CODE

/* One in this many lanes releases a stage. With FP8, the same lanes read its scales. */
template <class R>
constexpr uint32_t RELEASE_LANES = R::F8 ? 4 : 32;

/* clang-format off */
DEVICE void wgmma_f8(float (&c)[32], uint64_t a, uint64_t b, bool add) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {"
                 WGMMA_NAMES30 ", %30, %31}, %32, %33, p, 1, 1;}" : WGMMA_SUMS32 : "l"(a), "l"(b), "r"(uint32_t(add)));
}

DEVICE void wgmma_f8(float (&c)[64], uint64_t a, uint64_t b, bool add) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"
                 WGMMA_NAMES60 ", %60, %61, %62, %63}, %64, %65, p, 1, 1;}" : WGMMA_SUMS64 : "l"(a), "l"(b), "r"(uint32_t(add)));
}
/* clang-format on */

/* The tile beside this one. */
template <class R>
DEVICE Tile beside(Tile t, const linear_op &op, uint32_t side) {
    const uint32_t shift = side * output_of_line(op, R::LINES);
    t.output += shift;
    t.lines[0] += shift;
    t.lines[1] += shift;
    return t;
}

/* Tiles that run at the same time lie in a band of rows, and so share what they read. */
template <class R, class Work>
DEVICE void for_each_tile(const Job &job, Work work) {
    const Product &p = job.p;
    const uint32_t rows = p.tiles ? *p.n_tiles : CEIL_DIV(p.op.y.rows, R::ROWS),
                   band = p.tiles ? 4 : 16;
    for (uint32_t index = blockIdx.x; index < rows * job.columns * p.parts; index += gridDim.x) {
        const uint32_t part = R::SLICED ? index % p.parts : 0,
                       i = R::SLICED ? index / p.parts : index;
        const uint32_t top = i / (band * job.columns) * band, height = min(band, rows - top);
        const uint32_t within = i - top * job.columns, row = top + within % height;
        Tile t;
        t.rows = p.tiles ? p.tiles[row]
                         : RowTile{0, row * R::ROWS, min(p.op.y.rows - row * R::ROWS, R::ROWS)};
        t.y_row = part * p.op.y.rows + t.rows.first;
        t.output = within / height * R::SIDES * output_of_line(p.op, R::LINES);
        t.lines[0] = weight_row(p.op, t.output, 0);
        t.lines[1] =
            activation_is_gated(p.op.act) ? weight_row(p.op, t.output, 1) : t.output + R::LINES / 2;
        t.begin = part * p.part_steps;
        t.end = min(steps_of(p.op.w), t.begin + p.part_steps);
        t.own = threadIdx.x / 32 * 16 % R::ROWS + threadIdx.x % 32 / 4;
        work(t);
    }
}

template <uint32_t STAGES>
struct Turn {
    uint32_t stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
};

template <class R>
DEVICE void fetch_operands(const Job &job, R &ring) {
    Turn<R::STAGES> turn;
    for_each_tile<R>(job, [&](const Tile &t) {
        const bool last = !job.p.tiles && t.rows.count < R::ROWS;
        const uint32_t bytes =
            sizeof(typename R::Stage) - (last ? R::ROWS - t.rows.count : 0) * LINE_BYTES;
        for (uint32_t step = t.begin; step < t.end; step++, turn.advance()) {
            typename R::Stage &to = ring.stages[turn.stage];
            Barrier &full = ring.full[turn.stage];
            const uint32_t depth = step * Step<R::F8>::DEPTHS;
            ring.empty[turn.stage].wait(turn.parity ^ 1);
            full.arrive_expecting(bytes);
            copy_box(to.x, last ? job.x_last : job.x, {depth, t.rows.first, 0, 0}, full);
#pragma unroll
            for (uint32_t i = 0; i < 2 * R::SIDES; i++)
                copy_box(to.w[i / 2] + i % 2 * sizeof to.w[0] / 2, job.w,
                         {depth, beside<R>(t, job.p.op, i / 2).lines[i % 2], t.rows.expert, 0},
                         full);
        }
    });
}

/* A whole warp. A load straight to the groups would queue behind the stages on their way. */
template <class R>
DEVICE void fetch_scales(const Job &job, R &ring) {
    const linear_op &op = job.p.op;
    const uint32_t lane = threadIdx.x % 32;
    Turn<R::STAGES> turn;
    for_each_tile<R>(job, [&](const Tile &t) {
        const Tile side = beside<R>(t, op, lane / 2 % R::SIDES);
        const uint32_t line = min(lane % 2 ? side.lines[1] : side.lines[0], op.w.rows - 1);
        const float *of_w = tensor_scale(op.w, t.rows.expert * op.w.rows + line, 0);
        for (uint32_t step = t.begin; step < t.end; step++, turn.advance()) {
            float *to = ring.scales[turn.stage];
            ring.empty[turn.stage].wait(turn.parity ^ 1);
            for (uint32_t row = lane; row < t.rows.count; row += 32)
                copy_async4(shared_address(to + row),
                            job.x_scales + step * op.y.rows + t.rows.first + row, true);
            if (lane < 4 && op.w.scale_stride)
                copy_async4(shared_address(to + R::ROWS + lane), of_w + step, true);
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                             shared_address(&ring.full[turn.stage]))
                         : "memory");
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class R>
struct Group {
    using Sums = float[R::LINES / 2];
    R &ring;
    const uint32_t first_row, side;
    Turn<R::STAGES> turn;

    DEVICE Operand<LINE_BYTES> x() const {
        return Operand<LINE_BYTES>(ring.stages[turn.stage].x + first_row * LINE_BYTES);
    }

    DEVICE Operand<LINE_BYTES> w() const {
        return Operand<LINE_BYTES>(ring.stages[turn.stage].w[side]);
    }

    DEVICE void release(uint32_t stage) {
        if (threadIdx.x % RELEASE_LANES<R> == 0)
            ring.empty[stage].arrive();
    }

    DEVICE void skip(uint32_t steps) {
        for (uint32_t step = 0; step < steps; step++, turn.advance()) {
            ring.full[turn.stage].wait(turn.parity);
            __syncwarp();
            release(turn.stage);
        }
    }

    DEVICE void multiply(Sums &sums, uint32_t steps) {
        uint32_t last = 0;
        for (uint32_t step = 0; step < steps; step++, last = turn.stage, turn.advance()) {
            const Operand<LINE_BYTES> a = x(), b = w();
            ring.full[turn.stage].wait(turn.parity);
            wgmma_begin();
#pragma unroll
            for (uint32_t at = 0; at < LINE_BYTES; at += 32)
                wgmma(sums, a.at(at), b.at(at), step || at);
            wgmma_commit();
            wgmma_wait<1>();
            if (step)
                release(last);
        }
        wgmma_wait<0>();
        pin(sums);
        release(last);
    }

    DEVICE void add_slices(Sums &totals, uint32_t steps, uint32_t slice_steps) {
        for (uint32_t done = 0; done < steps; done += slice_steps) {
            Sums sums;
            multiply(sums, min(slice_steps, steps - done));
#pragma unroll
            for (uint32_t i = 0; i < R::LINES / 2; i++)
                totals[i] += sums[i];
        }
    }

    DEVICE void add_f8(Sums &sums, const Tile &t, bool squares) {
        constexpr uint32_t PART = MIN(R::LINES, 128U);
        for (uint32_t step = t.begin; step < t.end; step++, turn.advance()) {
            const Operand<LINE_BYTES> a = x(), b = w();
            const float *scales = ring.scales[turn.stage];
            ring.full[turn.stage].wait(turn.parity);
            float factors[2][2];
#pragma unroll
            for (uint32_t line = 0; line < R::LINES; line += PART) {
                float part[PART / 2];
                pin(part);
                wgmma_begin();
#pragma unroll
                for (uint32_t at = 0; at < LINE_BYTES; at += 32)
                    wgmma_f8(part, a.at(at), b.at(line * LINE_BYTES + at), at);
                wgmma_commit();
#pragma unroll
                for (uint32_t i = 0; i < 4 && line == 0; i++) {
                    const bool reads = threadIdx.x % RELEASE_LANES<R> == 0;
                    const float of_x = reads ? scales[t.own + i % 2 * 8] : 0;
                    const float of_w = reads && squares ? scales[R::ROWS + 2 * side + i / 2] : 1;
                    factors[i / 2][i % 2] =
                        __shfl_sync(ALL_LANES, of_x * of_w, 0, RELEASE_LANES<R>);
                }
                wgmma_wait<0>();
                pin(part);
                if (line + PART == R::LINES)
                    release(turn.stage);
#pragma unroll
                for (uint32_t i = 0, to = line / 2; i < PART / 2; i++, to++)
                    sums[to] = fmaf(part[i], factors[to / (R::LINES / 4)][i % 4 / 2], sums[to]);
                pin(sums);
            }
        }
    }
};

template <class R>
DEVICE void consume(const Job &job, R &ring, uint32_t index) {
    constexpr uint32_t SUMS = R::LINES / 2;
    const linear_op &op = job.p.op;
    Group<R> group{ring, index * GROUP_ROWS % R::ROWS, index % R::SIDES};
    for_each_tile<R>(job, [&](const Tile &left) {
        const Tile t = beside<R>(left, op, group.side);
        if (group.first_row >= t.rows.count)
            return group.skip(t.end - t.begin);
        if (op.accumulate && op.y.type == DTYPE_F32)
            prefetch_old<R::LINES>(op, t);
        float sums[SUMS] = {};
        /* These two have no registers to hold the addends in meanwhile. */
        if constexpr (R::F8)
            group.add_f8(sums, t, op.w.scale_stride);
        else if constexpr (R::SLICED)
            group.add_slices(sums, t.end - t.begin, steps_of(op.w, SLICES));
        const Addends<SUMS> addends(op, t);
        if constexpr (!R::F8 && !R::SLICED)
            group.multiply(sums, t.end - t.begin);
        finish<R::F8>(sums, op, t, addends);
    });
}

#endif

template <class R>
__global__ void __launch_bounds__(THREADS, 1) wide_kernel(const __grid_constant__ Job job) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) char memory[];
    R &ring = *reinterpret_cast<R *>(memory);
    release_next();
    if (threadIdx.x < R::STAGES) {
        ring.full[threadIdx.x].init(R::F8 ? 33 : 1);
        ring.empty[threadIdx.x].init(2 * GROUP_THREADS / RELEASE_LANES<R>);
        prefetch_map(threadIdx.x == 0 ? job.x : threadIdx.x == 1 ? job.x_last : job.w);
        shared_writes_fence();
    }
    __syncthreads();
    await_inputs();
    const uint32_t group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP_THREADS, 0);
    if (group == 2) {
        registers_shrink<40>();
        if (threadIdx.x == 2 * GROUP_THREADS)
            fetch_operands(job, ring);
        else if (R::F8 && threadIdx.x >= THREADS - 32)
            fetch_scales(job, ring);
    } else {
        registers_grow<232>();
        consume(job, ring, group);
    }
#else
    __trap();
#endif
}

CUtensorMap map_of(device *d, const tensor &t, uint32_t count, uint32_t box_rows) {
    const uint32_t size = dtype_size(t.type);
    const cuuint64_t sizes[] = {t.cols, t.rows, count, 1};
    const cuuint64_t strides[] = {t.stride * size, tensor_bytes(t), tensor_bytes(t) * count};
    const cuuint32_t box[] = {LINE_BYTES / size, box_rows, 1, 1};
    return tensor_map(d, t.data, size, 4, sizes, strides, box);
}

template <class R>
uint32_t count_tiles(const Product &p) {
    return (p.tiles ? p.max_tiles : CEIL_DIV(p.op.y.rows, R::ROWS)) *
           CEIL_DIV(p.op.w.rows, R::SIDES * R::LINES) * p.parts;
}

template <class R>
void run(device *d, const Product &p, const WideInputs &in) {
    const Job job{map_of(d, in.x, 1, R::ROWS),
                  map_of(d, in.x, 1, (in.x.rows - 1) % R::ROWS + 1),
                  map_of(d, p.op.w, MAX(p.n_experts, 1), R::LINES / 2),
                  p,
                  in.scales,
                  CEIL_DIV(p.op.w.rows, R::SIDES * R::LINES)};
    const uint32_t blocks = MIN(count_tiles<R>(p), cuda(d)->multiprocessors);
    launch(d, {"wide product", blocks, THREADS, sizeof(R), EARLY}, wide_kernel<R>, job);
}

/* Narrow tiles cost more for each line, and waste less of the last round. */
template <class R>
uint32_t cost(device *d, const Product &p) {
    return CEIL_DIV(count_tiles<R>(p), cuda(d)->multiprocessors) * (R::SIDES * R::LINES + 64);
}

/* With the first of the widths that costs least. */
template <bool F8, bool SLICED, uint32_t... LINES>
void run_quickest(device *d, const Product &p, const WideInputs &in) {
    const uint32_t costs[] = {cost<Ring<LINES, F8, SLICED>>(d, p)...};
    const std::array runs = {run<Ring<LINES, F8, SLICED>>...};
    runs[std::min_element(costs, std::end(costs)) - costs](d, p, in);
}

} // namespace

bool wide_takes(device *d, const linear_op &op) {
    /* Half a tile has one scale a step. */
    const bool straddles =
        op.w.scale_stride && op.y.cols % SCALE_BLOCK && activation_is_gated(op.act);
    return cuda(d)->hopper && op.y.cols % 8 == 0 && !straddles;
}

void wide_product(device *d, const Product &p, bool sliced, void *room) {
    WideInputs in{tensor_rows(p.op.x, 0, p.op.y.rows)};
    if (p.x_rows || p.op.w.type == DTYPE_F8) {
        Carver carver{room};
        in = wide_inputs_room(carver, p.op.w.type, p.op.y.rows, p.op.x.cols);
        wide_inputs_fill(d, in, p);
    }
    const bool f8 = p.op.w.type == DTYPE_F8; /* half of its tile must lie in one square of scales */
    if (f8 && sliced)
        run_quickest<true, true, 128, 64>(d, p, in);
    else if (f8)
        run_quickest<true, false, 256, 128, 64>(d, p, in);
    else if (sliced)
        run_quickest<false, true, 128, 96, 80, 64, 48>(d, p, in);
    else
        run_quickest<false, false, 256, 192, 160, 128, 64>(d, p, in);
}
