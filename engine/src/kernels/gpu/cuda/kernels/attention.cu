// Flash attention. The rows of a cache head are its query heads, token after token. A block takes BLOCK_ROWS of them
// over one part of their positions, which pass through shared memory in a ring of STAGES tiles. Its warps divide the
// rows, the positions of a tile, and the width of the values.
//
// With FEW_ROWS, the launch can also write the step's keys and values, and merge its parts.

constexpr uint THREADS = LANES * ROW_WARPS * SPAN_WARPS * SLICES;
constexpr uint WARP_ROWS = 16 * ROW_TILES;
constexpr uint BLOCK_ROWS = WARP_ROWS * ROW_WARPS;
constexpr uint TILE_POSITIONS = SPAN * SPAN_WARPS;
constexpr uint STAGE_HALVES = TILE_POSITIONS * (KEY_PITCH + (OWN_VALUES ? VALUE_PITCH : 0));
constexpr float LOG2_E = 1.4426950409f;

struct Shared {
    // What each query was divided by to fit f16: a power of two, and nearly always one.
    float factors[BLOCK_ROWS];
    half queries[BLOCK_ROWS * KEY_PITCH];
    half stages[STAGES][STAGE_HALVES];
};

// What a warp leaves for those that had the other spans of its tiles. It takes the place of `Shared`.
struct Handover {
    float4 sums[SLICE / 8][LANES];
    float4 scales[LANES];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives room for the tiles");
static_assert(SPAN_WARPS == 1 || (BLOCK_ROWS == 16 && THREADS / LANES * sizeof(Handover) <= SHARED_BYTES), "and for this");

// What one block does.
struct Share {
    uint head;
    uint first_row;
    uint rows;
    // Of the step's first token.
    uint position;
    // Its positions. Others may hold anything, and are never read.
    uint first;
    uint last;
};

// A row past the block's end stands for its last.
__forceinline__ uint token_of(const Attending& a, const Share& share, uint row) {
    return (share.first_row + min(row, share.rows - 1)) / a.group;
}

// Its place among the query heads of all tokens.
__forceinline__ uint index_of(const Attending& a, const Share& share, uint row) {
    uint token = (share.first_row + row) / a.group, member = (share.first_row + row) % a.group;
    return (token * a.cache.heads + share.head) * a.group + member;
}

// A row sees the window of positions before this.
__forceinline__ uint end_of(const Attending& a, const Share& share, uint row) {
    return (share.position + token_of(a, share, row) + a.block) / a.block * a.block;
}

__forceinline__ uint window_start(const Attending& a, uint end) {
    return end - min(end, a.window);
}

// The last rows see the most, so they go first.
__forceinline__ Share find_share(const Attending& a) {
    Share share;
    share.head = blockIdx.x % a.cache.heads;
    share.first_row = (a.last_row_block - blockIdx.x / a.cache.heads) * BLOCK_ROWS;
    share.rows = min(BLOCK_ROWS, a.tokens * a.group - share.first_row);
    share.position = *a.position;
    uint end = min(end_of(a, share, BLOCK_ROWS), share.position + a.tokens);
    uint start = min(window_start(a, end_of(a, share, 0)), end);
    uint each = (end - start + 16 * a.parts.count - 1) / (16 * a.parts.count) * 16;
    share.first = min(start + blockIdx.y * each, end);
    share.last = min(share.first + each, end);
    return share;
}

template <uint WIDTH>
__forceinline__ const half* entry(const Attending& a, const Share& share, const half* plane, uint position) {
    return plane + (ulong(share.head) * a.cache.capacity + position) * WIDTH;
}

// Eight threads copy a row. Rows from `count` on become zeros, as does the padding.
template <uint WIDTH, uint PITCH>
__forceinline__ void copy_rows(half* to, const half* from, uint count) {
    constexpr uint AT_ONCE = THREADS / 8, PADDED = PITCH - 8;
    uint own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
    to += own_row * PITCH + own_column;
    from += own_row * WIDTH + own_column;
    EACH(pass, (TILE_POSITIONS + AT_ONCE - 1) / AT_ONCE) {
        EACH(line, (PADDED + 63) / 64) {
            uint row = pass * AT_ONCE, column = line * 64;
            if ((TILE_POSITIONS % AT_ONCE == 0 || row + own_row < TILE_POSITIONS) && column + own_column < PADDED) {
                bool wanted = row + own_row < count && column + own_column < WIDTH;
                copy_16(to + row * PITCH + column, from + row * WIDTH + column, wanted);
            }
        }
    }
}

// Past the last tile the group of copies is empty, so that groups can still be counted.
__forceinline__ void fetch_tile(const Attending& a, const Share& share, uint position, half* stage) {
    if (position < share.last) {
        uint count = share.last - position;
        copy_rows<KEY_WIDTH, KEY_PITCH>(stage, entry<KEY_WIDTH>(a, share, a.cache.keys, position), count);
        if constexpr (OWN_VALUES) {
            const half* values = entry<VALUE_WIDTH>(a, share, a.cache.values, position);
            copy_rows<VALUE_WIDTH, VALUE_PITCH>(stage + TILE_POSITIONS * KEY_PITCH, values, count);
        }
    }
    commit_copies();
}

__forceinline__ void fill_ring(const Attending& a, const Share& share, Shared& shared) {
#pragma unroll 1
    for (uint stage = 0; stage < STAGES; stage++) {
        fetch_tile(a, share, share.first + stage * TILE_POSITIONS, shared.stages[stage]);
    }
}

// Brings the first tiles as far as the L2 cache, which all kernels write through, so it is safe while another runs.
template <uint WIDTH>
__forceinline__ void prefetch_ring(const Attending& a, const Share& share, const half* plane) {
#if __CUDA_ARCH__ >= 900
    const half* start = entry<WIDTH>(a, share, plane, share.first);
    uint count = min(share.last - share.first, STAGES * TILE_POSITIONS) * WIDTH;
#pragma unroll 1
    for (uint i = 64 * threadIdx.x; i < count; i += 64 * THREADS) {
        asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(start + i)));
    }
#endif
}

// Puts the queries in shared memory, scaled, and in the same pass writes the new entries among the block's positions.
__forceinline__ void take_heads(const Attending& a, const Share& share, Shared& shared) {
    // A window that is shorter than a block of tokens leaves entries before the first part.
    uint first_new = blockIdx.y == 0 ? share.position : max(share.first, share.position);
    uint entries = FEW_ROWS && a.keys.values && share.last > first_new ? share.last - first_new : 0;
    uint tasks = share.rows + entries * (OWN_VALUES ? 2 : 1);
#pragma unroll 1
    for (uint first = 0; first < tasks; first += THREADS / HEAD_LANES) {
        uint row = first + threadIdx.x / HEAD_LANES;
        bool is_query = row < share.rows;
        HeadTask task = {a.queries, token_of(a, share, row), index_of(a, share, row), is_query ? KEY_WIDTH : 0,
                         shared.queries + row * KEY_PITCH};
        if (FEW_ROWS && !is_query && row < tasks) {
            bool is_value = row - share.rows >= entries;
            uint token = first_new - share.position + row - share.rows - (is_value ? entries : 0);
            task = entry_task(a.cache, a.keys, a.values, is_value, share.head, share.position, token);
        }
        Head head = finished_head(task);

        float scale = a.scale * LOG2_E, peak = 0.0f;
        EACH(i, 4 * HEAD_QUADS) {
            peak = fmaxf(peak, fabsf(head.quads[i / 4].at[i % 4]));
        }
        uint exponent = as_type<uint>(simd_max<HEAD_LANES>(peak) * scale) & 0x7F800000u;
        float factor = fmaxf(1.0f, as_type<float>(exponent) * 0x1p-14f);
        write_head(task, head, is_query ? __fdividef(scale, factor) : 1.0f);
        if (is_query && threadIdx.x % HEAD_LANES == 0) {
            shared.factors[row] = factor;
        }
    }
}

// One bit for each of the 64 positions from `from` on that lies before `end`.
__forceinline__ ulong bits_before(uint end, uint from) {
    return end <= from ? 0 : end - from >= 64 ? ~0ull : (1ull << (end - from)) - 1;
}

__forceinline__ ulong seen_bits(const Attending& a, const Share& share, uint row, uint end, uint from) {
    ulong seen = bits_before(min(end, share.last), from) & ~bits_before(window_start(a, end), from);
    if (a.selected) {
        const ulong* words = reinterpret_cast<const ulong*>(a.selected);
        words += token_of(a, share, row) * a.selection_words + from / 64;
        seen &= words[0] >> from % 64 | words[1] << 1 << (63 - from % 64);
    }
    return seen;
}

// Where a lane's share of a row goes: to the output, or to the block's part.
struct Outlet {
    float* row;
    float factor;

    __forceinline__ Outlet(const Attending& a, const Share& share, uint own, float level, float total, bool leads) {
        uint place = blockIdx.y * a.parts.rows + index_of(a, share, own);
        row = own < share.rows ? a.parts.sums + place * VALUE_WIDTH : nullptr;
        factor = a.parts.count == 1 ? __fdividef(1.0f, total) : 1.0f;
        if (row && leads && a.parts.count > 1) {
            reinterpret_cast<float2*>(a.parts.scales)[place] = make_float2(level, total);
        }
    }

    __forceinline__ void put(uint column, float first, float second) const {
        if (row && (VALUE_WIDTH == PADDED_VALUE || column < VALUE_WIDTH)) {
            *reinterpret_cast<float2*>(row + column) = make_float2(first * factor, second * factor);
        }
    }
};

// The warps of a slice add up their spans, and each takes some of the columns.
__forceinline__ void join_spans(const Attending& a, const Share& share, const Running& running, Handover* all,
                                uint span_warp, uint slice) {
    uint lane = threadIdx.x % LANES;
    Handover* team = all + slice * SPAN_WARPS;
    EACH(n, SLICE / 8) {
        const float(&tile)[4] = running.sums.tiles[0][n];
        team[span_warp].sums[n][lane] = make_float4(tile[0], tile[1], tile[2], tile[3]);
    }
    team[span_warp].scales[lane] = make_float4(running.levels[0], running.levels[1], running.totals[0], running.totals[1]);
    __syncthreads();

    float2 level = {LOWEST, LOWEST}, total = {}, shares[SPAN_WARPS];
    float4 scales[SPAN_WARPS];
    EACH(w, SPAN_WARPS) {
        scales[w] = team[w].scales[lane];
        level = make_float2(fmaxf(level.x, scales[w].x), fmaxf(level.y, scales[w].y));
    }
    EACH(w, SPAN_WARPS) {
        shares[w] = make_float2(power_of_two(scales[w].x - level.x), power_of_two(scales[w].y - level.y));
        total = make_float2(total.x + shares[w].x * scales[w].z, total.y + shares[w].y * scales[w].w);
    }
    bool leads = threadIdx.x < LANES && lane % 4 == 0;
    Outlet upper(a, share, lane / 4, level.x, total.x, leads), lower(a, share, lane / 4 + 8, level.y, total.y, leads);
    EACH(pass, (SLICE / 8 + SPAN_WARPS - 1) / SPAN_WARPS) {
        uint n = pass * SPAN_WARPS + span_warp;
        if (n < SLICE / 8) {
            float4 sum = {};
            EACH(w, SPAN_WARPS) {
                float4 more = team[w].sums[n][lane];
                sum = make_float4(sum.x + shares[w].x * more.x, sum.y + shares[w].x * more.y,
                                  sum.z + shares[w].y * more.z, sum.w + shares[w].y * more.w);
            }
            upper.put(slice * SLICE + 8 * n + lane % 4 * 2, sum.x, sum.y);
            lower.put(slice * SLICE + 8 * n + lane % 4 * 2, sum.z, sum.w);
        }
    }
}

// The block that finishes last merges the parts, and leaves the counter at zero for the next launch.
__forceinline__ void merge_if_last(const Attending& a, const Share& share) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(a.finished + blockIdx.x, 1u) == a.parts.count - 1;
        if (is_last) {
            __threadfence();
            a.finished[blockIdx.x] = 0;
        }
    }
    if (__syncthreads_or(is_last)) {
#pragma unroll 1
        for (uint i = 4 * threadIdx.x; i < share.rows * VALUE_WIDTH; i += 4 * THREADS) {
            merge_quad(a.parts, index_of(a, share, i / VALUE_WIDTH), i % VALUE_WIDTH);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_tiles(const Attending a) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    uint lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    uint span_warp = warp % SPAN_WARPS, slice = warp / SPAN_WARPS % SLICES;
    uint warp_row = ROW_WARPS == 1 ? 0 : warp / (SPAN_WARPS * SLICES) * WARP_ROWS;
    auto own_row = [&](uint row) { return warp_row + 8 * row + lane / 4; };

    // The position and the sinks come from the host, so all this can overlap the kernel before.
    Share share = find_share(a);
    if constexpr (FEW_ROWS) {
        prefetch_ring<KEY_WIDTH>(a, share, a.cache.keys);
        if constexpr (OWN_VALUES) {
            prefetch_ring<VALUE_WIDTH>(a, share, a.cache.values);
        }
    }
    for (uint i = threadIdx.x; i < sizeof shared.queries / 16; i += THREADS) {
        reinterpret_cast<uint4*>(shared.queries)[i] = {};
    }
    Running running = {};
    uint ends[LANE_ROWS];
    EACH(row, LANE_ROWS) {
        ends[row] = end_of(a, share, own_row(row));
        // A sink is a score with no value.
        float sink = -INFINITY;
        if (a.sinks && blockIdx.y == 0 && span_warp == 0) {
            sink = a.sinks[share.head * a.group + (share.first_row + own_row(row)) % a.group] * LOG2_E;
        }
        running.levels[row] = fmaxf(sink, LOWEST);
        running.totals[row] = lane % 4 == 0 ? power_of_two(sink - running.levels[row]) : 0.0f;
    }
    // Some row of the warp sees as far as `reach`, and all of them see from `open_start` to `open_end`.
    uint furthest = end_of(a, share, warp_row + WARP_ROWS - 1);
    uint reach = warp_row < share.rows ? min(furthest, share.last) : 0;
    uint open_start = window_start(a, furthest);
    uint open_end = a.selected ? 0 : min(end_of(a, share, warp_row), share.last);
    __syncthreads();
    await_predecessor();

    bool ring_is_old = min(share.first + STAGES * TILE_POSITIONS, share.last) <= share.position;
    bool fetches_first = !FEW_ROWS || !a.keys.values || ring_is_old;
    if (fetches_first) {
        fill_ring(a, share, shared);
    }
    take_heads(a, share, shared);
    __syncthreads();
    if (!fetches_first) {
        fill_ring(a, share, shared);
    }
    float factors[LANE_ROWS];
    EACH(row, LANE_ROWS) {
        factors[row] = shared.factors[min(own_row(row), share.rows - 1)];
    }

    uint turn = 0;
#pragma unroll 1
    for (uint tile = share.first; tile < share.last; tile += TILE_POSITIONS) {
        half* stage = shared.stages[turn];
        await_copies<STAGES - 1>();
        __syncthreads();
        uint from = tile + span_warp * SPAN;
        if (from < reach) {
            const half* keys = stage + span_warp * SPAN * KEY_PITCH;
            const half* values = OWN_VALUES ? stage + TILE_POSITIONS * KEY_PITCH + span_warp * SPAN * VALUE_PITCH : keys;
            Fragments<SPAN> scores = score(shared.queries + warp_row * KEY_PITCH, keys, lane);
            if (from < open_start || from + SPAN > open_end) {
                EACH(row, LANE_ROWS) {
                    hide(scores, row, seen_bits(a, share, own_row(row), ends[row], from), lane);
                }
            }
            weigh(scores, factors, running);
            add_values(scores, values + slice * SLICE, lane, running);
        }
        __syncthreads();
        fetch_tile(a, share, tile + STAGES * TILE_POSITIONS, stage);
        turn = turn + 1 == STAGES ? 0 : turn + 1;
    }

    EACH(row, LANE_ROWS) {
        running.totals[row] = simd_sum<4>(running.totals[row]);
    }
    if constexpr (SPAN_WARPS > 1) {
        // A part with no tiles has met no barrier since it read its factors.
        __syncthreads();
        join_spans(a, share, running, reinterpret_cast<Handover*>(memory), span_warp, slice);
    } else {
        EACH(row, LANE_ROWS) {
            Outlet outlet(a, share, own_row(row), running.levels[row], running.totals[row], slice == 0 && lane % 4 == 0);
            EACH(n, SLICE / 8) {
                outlet.put(slice * SLICE + 8 * n + lane % 4 * 2, running.sums.at(row, 2 * n), running.sums.at(row, 2 * n + 1));
            }
        }
    }
    if (FEW_ROWS && a.finished) {
        merge_if_last(a, share);
    }
}
