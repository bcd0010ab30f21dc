// Flash attention. The rows of a cache head are its query heads, token after token. A block takes BLOCK_ROWS of them
// over one part of their positions, which pass through shared memory in a ring of STAGES tiles. Its warps divide the
// rows, the positions of a tile, and the width of the values.
//
// With FEW_ROWS, the launch can also write the step's keys and values, and merge its parts.

extern "C" __global__ void __launch_bounds__(THREADS) attend_tiles(const AttentionArgs a) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    uint lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    uint span_warp = warp % SPAN_WARPS, slice = warp / SPAN_WARPS % SLICES;
    uint warp_row = ROW_WARPS == 1 ? 0 : warp / (SPAN_WARPS * SLICES) * WARP_ROWS;
    auto own_row = [&](uint row) { return warp_row + 8 * row + lane / 4; };

    // The position and the sinks come from the host, so all this can run before the previous kernel has ended.
    BlockWork share = find_share(a);
    OnlineSoftmax softmax = {};
    uint ends[LANE_ROWS];
    EACH(row, LANE_ROWS) {
        ends[row] = end_of(a, share, own_row(row));
        // A sink is a score with no value.
        float sink = -INFINITY;
        if (a.sinks && blockIdx.y == 0 && span_warp == 0) {
            sink = a.sinks[share.head * a.group + (share.first_row + own_row(row)) % a.group] * LOG2_E;
        }
        softmax.levels[row] = fmaxf(sink, LOWEST);
        softmax.totals[row] = lane % 4 == 0 ? power_of_two(sink - softmax.levels[row]) : 0.0f;
    }
    // Some row of the warp sees as far as `reach`. All its rows see from `open_start` to `open_end`, where no mask is
    // needed.
    uint furthest = end_of(a, share, warp_row + WARP_ROWS - 1);
    uint reach = warp_row < share.rows ? min(window_end(a, furthest), share.last) : 0;
    uint open_start = window_start(a, furthest);
    uint open_end = a.selected ? 0 : min(window_end(a, end_of(a, share, warp_row)), share.last);
    if constexpr (FEW_ROWS) {
        prefetch_ring<KEY_WIDTH>(a, share, a.cache.keys);
        if constexpr (OWN_VALUES) {
            prefetch_ring<VALUE_WIDTH>(a, share, a.cache.values);
        }
    }
    for (uint i = threadIdx.x; i < sizeof shared.queries / 16; i += THREADS) {
        reinterpret_cast<uint4*>(shared.queries)[i] = {};
    }
    __syncthreads();
    await_predecessor();

    uint written = FEW_ROWS && a.keys.values ? share.position : share.last;
#pragma unroll 1
    for (uint stage = 0; stage < STAGES; stage++) {
        fetch_tile(a, share, share.first + stage * TILE_POSITIONS, written, shared.stages[stage]);
    }
    take_heads(a, share, written, shared);
    __syncthreads();
    float factors[LANE_ROWS];
    EACH(row, LANE_ROWS) {
        factors[row] = shared.factors[min(own_row(row), share.rows - 1)];
    }

    uint stage_index = 0;
#pragma unroll 1
    for (uint tile = share.first; tile < share.last; tile += TILE_POSITIONS) {
        half* stage = shared.stages[stage_index];
        await_copies<STAGES - 1>();
        __syncthreads();
        uint from = tile + span_warp * SPAN;
        if (from < reach) {
            const half* keys = stage + span_warp * SPAN * KEY_PITCH;
            const half* values = stage + (OWN_VALUES ? TILE_POSITIONS * KEY_PITCH : 0) + span_warp * SPAN * VALUE_PITCH;
            Fragments<SPAN> scores = score(shared.queries + warp_row * KEY_PITCH, keys, lane);
            if constexpr (SOFT_CAP) {
                cap_scores(scores, factors, a.soft_cap);
            }
            if (from < open_start || from + SPAN > open_end) {
                EACH(row, LANE_ROWS) {
                    mask_scores(scores, row, seen_bits(a, share, own_row(row), ends[row], from), lane);
                }
            }
            softmax_step(scores, factors, softmax);
            add_values(scores, values + slice * SLICE, lane, softmax);
        }
        __syncthreads();
        fetch_tile(a, share, tile + STAGES * TILE_POSITIONS, share.last, stage);
        stage_index = stage_index + 1 == STAGES ? 0 : stage_index + 1;
    }

    EACH(row, LANE_ROWS) {
        softmax.totals[row] = simd_sum<4>(softmax.totals[row]);
    }
    if constexpr (SPAN_WARPS > 1) {
        // A part with no tiles has met no barrier since it read its factors.
        __syncthreads();
        join_spans(a, share, softmax, reinterpret_cast<WarpPartial*>(memory), span_warp, slice);
    } else {
        bool leads = slice == 0 && lane % 4 == 0;
        EACH(row, LANE_ROWS) {
            RowWriter writer(a, share, own_row(row), softmax.levels[row], softmax.totals[row], leads);
            EACH(n, SLICE / 8) {
                uint column = slice * SLICE + 8 * n + lane % 4 * 2;
                writer.put(column, softmax.sums.at(row, 2 * n), softmax.sums.at(row, 2 * n + 1));
            }
        }
    }
    if (FEW_ROWS && a.finished) {
        merge_if_last(a, share);
    }
}
