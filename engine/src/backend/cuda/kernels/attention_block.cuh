// A block's share of attention, and how its queries and tiles come to shared memory.

constexpr uint THREADS = LANES * ROW_WARPS * SPAN_WARPS * SLICES;
constexpr uint WARP_ROWS = 16 * ROW_TILES;
constexpr uint BLOCK_ROWS = WARP_ROWS * ROW_WARPS;
constexpr uint TILE_POSITIONS = SPAN * SPAN_WARPS;
constexpr uint STAGE_HALVES = TILE_POSITIONS * (KEY_PITCH + (OWN_VALUES ? VALUE_PITCH : 0));

struct Shared {
    // The factor that each query was divided by to fit f16. It is a power of two, and nearly always one.
    float factors[BLOCK_ROWS];
    half queries[BLOCK_ROWS * KEY_PITCH];
    half stages[STAGES][STAGE_HALVES];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives room for the tiles");

// The rows and the positions that one block works on.
struct BlockWork {
    uint head;
    uint first_row;
    uint rows;
    // The position of the step's first token.
    uint position;
    // The block's range of positions. The cache may hold anything outside it, and is never read there.
    uint first;
    uint last;
};

// The token of one of the block's rows. A row past the block's end counts as its last row.
__forceinline__ uint token_of(const AttentionArgs& a, const BlockWork& share, uint row) {
    return (share.first_row + min(row, share.rows - 1)) / a.group;
}

// A row's index among the query heads of all tokens.
__forceinline__ uint index_of(const AttentionArgs& a, const BlockWork& share, uint row) {
    uint token = (share.first_row + row) / a.group, member = (share.first_row + row) % a.group;
    return (token * a.cache.heads + share.head) * a.group + member;
}

// The end of a row's block of tokens, from which its window counts back.
__forceinline__ uint end_of(const AttentionArgs& a, const BlockWork& share, uint row) {
    return (share.position + token_of(a, share, row) + a.block) / a.block * a.block;
}

// The range of positions that a row sees, given the `end` of its block.
__forceinline__ uint window_start(const AttentionArgs& a, uint end) {
    return end - min(end, a.window);
}

__forceinline__ uint window_end(const AttentionArgs& a, uint end) {
    return max(end, a.two_way_end);
}

// Finds this block's work. The last rows see the most positions, so their blocks start first.
__forceinline__ BlockWork find_share(const AttentionArgs& a) {
    BlockWork share;
    share.head = blockIdx.x % a.cache.heads;
    share.first_row = (a.last_row_block - blockIdx.x / a.cache.heads) * BLOCK_ROWS;
    share.rows = min(BLOCK_ROWS, a.tokens * a.group - share.first_row);
    share.position = *a.position;
    uint end = min(window_end(a, end_of(a, share, BLOCK_ROWS)), share.position + a.tokens);
    uint start = min(window_start(a, end_of(a, share, 0)), end);
    uint each = (end - start + 16 * a.parts.count - 1) / (16 * a.parts.count) * 16;
    share.first = min(start + blockIdx.y * each, end);
    share.last = min(share.first + each, end);
    return share;
}

template <uint WIDTH>
__forceinline__ const half* entry(const AttentionArgs& a, const BlockWork& share, const half* plane, uint slot) {
    return plane + (ulong(share.head) * a.cache.capacity + slot) * WIDTH;
}

// Copies a tile to shared memory, with eight threads for each row. Rows from `count` on become zeros, as does the
// padding. The rows from `old` to `count` are left for `take_heads` to write. `from` is the cache's `slot`, and
// rows past its `capacity` come from its first slots.
template <uint WIDTH, uint PITCH>
__forceinline__ void copy_rows(half* to, const half* from, uint slot, uint capacity, uint old, uint count) {
    constexpr uint AT_ONCE = THREADS / 8, PADDED = PITCH - 8;
    constexpr uint PASSES = (TILE_POSITIONS + AT_ONCE - 1) / AT_ONCE, LINES = (PADDED + 63) / 64;
    uint own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
    to += own_row * PITCH + own_column;
    from += own_row * WIDTH + own_column;
    const half* wrapped = from - ulong(capacity) * WIDTH;
    auto each_piece = [&](auto copy) {
        EACH(piece, PASSES * LINES) {
            uint down = piece / LINES * AT_ONCE, across = piece % LINES * 64;
            uint row = own_row + down, column = own_column + across;
            bool in_tile = (TILE_POSITIONS % AT_ONCE == 0 || row < TILE_POSITIONS) && column < PADDED;
            bool in_cache = row < count && column < WIDTH;
            bool wanted = in_tile && (!in_cache || row < old);
            const half* base = row < capacity - slot ? from : wrapped;
            copy(piece, to + down * PITCH + across, base + down * WIDTH + across, wanted, in_cache);
        }
    };
#if __CUDA_ARCH__ >= 800
    each_piece([](uint, half* to, const half* from, bool wanted, bool in_cache) {
        if (wanted) {
            copy_16(to, from, in_cache);
        }
    });
#else
    // Turing copies through registers. Left to itself, the compiler would wait for one load after another.
    uint4 held[PASSES * LINES] = {};
    each_piece([&](uint piece, half*, const half* from, bool wanted, bool in_cache) {
        if (wanted && in_cache) {
            held[piece] = *reinterpret_cast<const uint4*>(from);
        }
    });
    each_piece([&](uint piece, half* to, const half*, bool wanted, bool) {
        if (wanted) {
            *reinterpret_cast<uint4*>(to) = held[piece];
        }
    });
#endif
}

// Starts to copy a tile, of a cache that is filled up to `written`. Past the last tile it commits an empty group of
// copies, so that groups can still be counted.
__forceinline__ void fetch_tile(const AttentionArgs& a, const BlockWork& share, uint position, uint written,
                                half* stage) {
    if (position < share.last) {
        uint old = written - min(written, position), count = share.last - position;
        uint capacity = a.cache.capacity, slot = position % capacity;
        const half* keys = entry<KEY_WIDTH>(a, share, a.cache.keys, slot);
        copy_rows<KEY_WIDTH, KEY_PITCH>(stage, keys, slot, capacity, old, count);
        if constexpr (OWN_VALUES) {
            const half* values = entry<VALUE_WIDTH>(a, share, a.cache.values, slot);
            copy_rows<VALUE_WIDTH, VALUE_PITCH>(stage + TILE_POSITIONS * KEY_PITCH, values, slot, capacity, old, count);
        }
    }
    commit_copies();
}

// Prefetches the first tiles into L2. All kernels write through L2, so this is safe while the previous one runs.
template <uint WIDTH>
__forceinline__ void prefetch_ring(const AttentionArgs& a, const BlockWork& share, const half* plane) {
#if __CUDA_ARCH__ >= 900
    uint slot = share.first % a.cache.capacity;
    const half* start = entry<WIDTH>(a, share, plane, slot);
    uint count = min(min(share.last - share.first, a.cache.capacity - slot), STAGES * TILE_POSITIONS) * WIDTH;
#pragma unroll 1
    for (uint i = 64 * threadIdx.x; i < count; i += 64 * THREADS) {
        asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(start + i)));
    }
#endif
}

// The power of two that brings a query under 2¹⁵.
__forceinline__ float excess(const Head& query, float scale) {
    float peak = 0.0f;
    EACH(i, 8 * HEAD_COUPLES) {
        peak = fmaxf(peak, fabsf(query.couples[i / 8].values[i % 8]));
    }
    uint exponent = as_type<uint>(simd_max<HEAD_LANES>(peak) * scale) & 0x7F800000u;
    return fmaxf(1.0f, as_type<float>(exponent) * 0x1p-14f);
}

// Puts the scaled queries in shared memory. In the same pass, it writes the block's keys and values from position
// `written` on to the cache, and to any stage of the ring that is already loading their tile.
__forceinline__ void take_heads(const AttentionArgs& a, const BlockWork& share, uint written, Shared& shared) {
    // A window that is shorter than a block of tokens leaves entries before the first part.
    uint first_new = blockIdx.y == 0 ? written : max(share.first, written);
    uint entries = FEW_ROWS && share.last > first_new ? share.last - first_new : 0;
    uint tasks = share.rows + entries * (OWN_VALUES ? 2 : 1);
#pragma unroll 1
    for (uint first = 0; first < tasks; first += THREADS / HEAD_LANES) {
        uint row = first + threadIdx.x / HEAD_LANES;
        bool is_query = row < share.rows, is_entry = FEW_ROWS && !is_query && row < tasks;
        bool is_value = row >= share.rows + entries;
        uint position = first_new + row - share.rows - (is_value ? entries : 0);
        HeadTask task = {a.queries, token_of(a, share, row), index_of(a, share, row), is_query ? KEY_WIDTH : 0};
        if (is_entry) {
            task = entry_task(a.cache, a.keys, a.values, is_value, share.head, position - share.position);
        }
        Head head = finished_head(task);
        float scale = a.scale * LOG2_E, factor = excess(head, scale);
        if (is_query) {
            write_head(shared.queries + row * KEY_PITCH, KEY_WIDTH, head, __fdividef(scale, factor));
            if (threadIdx.x % HEAD_LANES == 0) {
                shared.factors[row] = factor;
            }
        } else if (is_entry) {
            write_head(entry_place(a.cache, is_value, share.head, position), task.width, head);
            uint stage = (position - share.first) / TILE_POSITIONS, place = (position - share.first) % TILE_POSITIONS;
            if (stage < STAGES) {
                uint start = is_value ? TILE_POSITIONS * KEY_PITCH + place * VALUE_PITCH : place * KEY_PITCH;
                write_head(shared.stages[stage] + start, task.width, head);
            }
        }
    }
}

// One bit for each of the 64 positions from `from` on that lies before `end`.
__forceinline__ ulong bits_before(uint end, uint from) {
    return end <= from ? 0 : end - from >= 64 ? ~0ull : (1ull << (end - from)) - 1;
}

__forceinline__ ulong seen_bits(const AttentionArgs& a, const BlockWork& share, uint row, uint end, uint from) {
    ulong seen = bits_before(min(window_end(a, end), share.last), from) & ~bits_before(window_start(a, end), from);
    if (a.selected) {
        const ulong* words = reinterpret_cast<const ulong*>(a.selected);
        words += token_of(a, share, row) * a.selection_words + from / 64;
        seen &= words[0] >> from % 64 | words[1] << 1 << (63 - from % 64);
    }
    return seen;
}
