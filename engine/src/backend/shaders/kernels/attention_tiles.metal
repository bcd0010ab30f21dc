// Flash attention on SIMD-group matrices, with every kind of mask. It leaves the same parts as `attend_part`.
//
// A row is one query head of one token. A threadgroup takes ATTENTION_ROWS rows that share the cache's head `group.y`, and
// every `parts`-th tile of LANES positions. Its four SIMD-groups divide the positions while they score, the rows in the
// softmax, and the dimensions while they sum.

#define SIMD_GROUPS (WIDE / LANES)
#define OWN_ROWS (ATTENTION_ROWS / SIMD_GROUPS)
static_assert(ATTENTION_ROWS == 8u && 8u * SIMD_GROUPS == LANES, "each SIMD-group scores one 8 x 8 block of a tile");

// The threadgroup's memory: the queries, a tile's weights, a diagonal matrix, and a spare block for each SIMD-group.
#define TILE_FLOATS(width) (ATTENTION_ROWS * (width + LANES) + 64u + 64u * SIMD_GROUPS)

inline bool overlaps(uint block, Positions seen) {
    return block < seen.end && block + 8u > seen.start;
}

// `sum += left · entries`, for eight dimensions of the eight positions from `block` on. Positions that no row sees may
// hold anything, or lie past the cache's end, so a block that has some is copied with zeros in their place.
inline void multiply_block(thread simdgroup_float8x8& sum, simdgroup_float8x8 left, IN(half) entries, uint stride,
                           bool transposed, uint block, Positions seen, SHARED(float) spare, uint lane) {
    if (block >= seen.start && block + 8u <= seen.end) {
        simdgroup_half8x8 right;
        simdgroup_load(right, entries, stride, ulong2(0, 0), transposed);
        simdgroup_multiply_accumulate(sum, left, right, sum);
        return;
    }
    for (uint i = lane; i < 64u; i += LANES) {
        uint position = block + i / 8u;
        spare[i] = position >= seen.start && position < seen.end ? float(entries[i / 8u * stride + i % 8u]) : 0.0f;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_float8x8 right;
    simdgroup_load(right, spare, 8u, ulong2(0, 0), transposed);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_multiply_accumulate(sum, left, right, sum);
}

// Keys and values are at most WIDTH wide, in multiples of eight. `rows.count` is the number of rows for a cache's head.
template <uint WIDTH>
inline void attend_rows(constant Items& rows, constant Attention& a, constant CacheLayout& cache, IN(float) queries,
                        IN(half) keys, IN(half) values, IN(uint) selected, OUT(float) parts, SHARED(float) tile_rows,
                        uint3 group, uint simd_group, uint lane) {
    SHARED(float) weights = tile_rows + ATTENTION_ROWS * WIDTH;
    SHARED(float) diagonal = weights + ATTENTION_ROWS * LANES;
    SHARED(float) spare = diagonal + 64u * (1u + simd_group);
    uint sharing = a.heads / cache.heads;
    uint first_row = group.z * ATTENTION_ROWS;
    Positions seen = seen_by(a, a.first_token + first_row / sharing);
    seen.end = seen_by(a, a.first_token + min(first_row + ATTENTION_ROWS - 1u, rows.count - 1u) / sharing).end;

    // Rows past the last one repeat it.
    uint tokens[OWN_ROWS];
    uint heads[OWN_ROWS];
    float highest[OWN_ROWS];
    float total[OWN_ROWS];
    for (uint j = 0u; j < OWN_ROWS; j++) {
        uint place = OWN_ROWS * simd_group + j;
        uint row = min(first_row + place, rows.count - 1u);
        tokens[j] = a.first_token + row / sharing;
        heads[j] = group.y * sharing + row % sharing;
        highest[j] = LOWEST;
        total[j] = 0.0f;
        for (uint i = lane; i < cache.key_width; i += LANES) {
            tile_rows[place * WIDTH + i] = queries[(tokens[j] * a.heads + heads[j]) * cache.key_width + i];
        }
    }
    simdgroup_float8x8 sums[WIDTH / LANES];
    for (uint c = 0u; c < WIDTH / LANES; c++) {
        sums[c] = make_filled_simdgroup_matrix<float, 8>(0.0f);
    }
    share_writes();

    for (uint tile = (seen.start / LANES + group.x) * LANES; tile < seen.end; tile += a.parts * LANES) {
        uint own_block = tile + 8u * simd_group;
        simdgroup_float8x8 scores = make_filled_simdgroup_matrix<float, 8>(0.0f);
        if (overlaps(own_block, seen)) {
            IN(half) entries = keys + entry_start(cache, group.y, own_block, cache.key_width);
            for (uint i = 0u; i < cache.key_width; i += 8u) {
                simdgroup_float8x8 left;
                simdgroup_load(left, tile_rows + i, WIDTH);
                multiply_block(scores, left, entries + i, cache.key_width, true, own_block, seen, spare, lane);
            }
        }
        simdgroup_store(scores, weights + 8u * simd_group, LANES);
        share_writes();

        for (uint j = 0u; j < OWN_ROWS; j++) {
            uint place = OWN_ROWS * simd_group + j;
            bool counts = is_seen(a, selected, tokens[j], tile + lane);
            float score = counts ? scaled_score(a, weights[place * LANES + lane]) : LOWEST;
            float higher = max(highest[j], simd_max(score));
            float kept = exp(highest[j] - higher);
            float weight = counts ? exp(score - higher) : 0.0f;
            total[j] = total[j] * kept + simd_sum(weight);
            highest[j] = higher;
            weights[place * LANES + lane] = weight;
            if (lane < 8u) {
                diagonal[8u * place + lane] = lane == place ? kept : 0.0f;
            }
        }
        share_writes();

        simdgroup_float8x8 left;
        simdgroup_load(left, diagonal, 8u);
        for (uint c = 0u; c < WIDTH / LANES; c++) {
            simdgroup_multiply(sums[c], left, sums[c]);
        }
        for (uint block = tile; block < tile + LANES; block += 8u) {
            if (!overlaps(block, seen)) {
                continue;
            }
            simdgroup_load(left, weights + (block - tile), LANES);
            IN(half) entries = values + entry_start(cache, group.y, block, cache.value_stride);
            for (uint c = 0u; c < WIDTH / LANES; c++) {
                uint column = c * LANES + 8u * simd_group;
                if (column < a.value_width) {
                    multiply_block(sums[c], left, entries + column, cache.value_stride, false, block, seen, spare, lane);
                }
            }
        }
        share_writes();
    }

    for (uint c = 0u; c < WIDTH / LANES; c++) {
        simdgroup_store(sums[c], tile_rows + (c * LANES + 8u * simd_group), WIDTH);
    }
    share_writes();
    for (uint j = 0u; j < OWN_ROWS; j++) {
        uint place = OWN_ROWS * simd_group + j;
        if (first_row + place >= rows.count) {
            return;
        }
        OUT(float) part = parts + part_start(a, tokens[j] - a.first_token, heads[j], group.x);
        for (uint i = lane; i < a.value_width; i += LANES) {
            part[i] = tile_rows[place * WIDTH + i];
        }
        if (lane == 0u) {
            part[a.value_width] = highest[j];
            part[a.value_width + 1u] = total[j];
        }
    }
}

// Narrow heads have a kernel of their own, so that they do not pay for the registers and the memory of wide ones.
#define ATTEND_TILES(name, width)                                                                                  \
    kernel void name(constant Items& rows, constant Attention& a, constant CacheLayout& cache, IN(float) queries,  \
                     IN(half) keys, IN(half) values, IN(uint) selected, OUT(float) parts, POSITION) {              \
        SHARED_FLOATS(memory, TILE_FLOATS(width));                                                                 \
        attend_rows<width>(rows, a, cache, queries, keys, values, selected, parts, memory, group, simd_group, lane); \
    }

ATTEND_TILES(attend_tiles_128, 128u)
ATTEND_TILES(attend_tiles_256, 256u)
ATTEND_TILES(attend_tiles_576, 576u)
