// Products of a few tokens. A block takes some pairs of rows of one part: two neighbours, or a gate and its up.
//
// Its work is cut into items: a pair's share of the sum, which is a stretch of columns, or one of a token's experts. A
// team of lanes takes an item in steps of one span for each lane. Each warp has a ring of stages in shared memory, to
// which it copies the stored bytes some steps ahead, so warps never wait for each other until the shares are summed.

constexpr uint THREADS = WARPS * LANES;

// Dynamic shared memory holds the quantized activations, then the items' sums, then the rings.
extern __shared__ uint4 arena[];
// The layout of each summed expert, or of gate and up.
__shared__ MatrixLayout layouts[MAX_SUMMED];
__shared__ float expert_weights[MAX_SUMMED];
__shared__ float warp_squares[TOKENS][WARPS];

// Prefetches one sector into L2.
__forceinline__ void prefetch_l2(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(global)));
}

// Forces a value to stay in a register. The assembler would otherwise recompute it from the thread's index at each use.
__forceinline__ uint in_register(uint value) {
    return __shfl_xor_sync(ALL_LANES, value, 0);
}

__forceinline__ void await_oldest(uint stages) {
    static_assert(MAX_STAGES == 4);
    if (stages <= 2) {
        stages == 2 ? await_copies<1>() : await_copies<0>();
    } else {
        stages == 4 ? await_copies<3>() : await_copies<2>();
    }
}

__forceinline__ uint first_pair_of(const Part& part, uint block) {
    return (block - part.first_block) * part.pairs_per_block + min(block - part.first_block, part.longer_blocks);
}

// A batch of copies to shared memory. Turing copies through registers, and would wait for each copy in turn unless all
// the loads come first.
template <uint COUNT>
struct Copies {
    uchar* places[COUNT];
    uint4 bytes[COUNT];
    bool are_wanted[COUNT];

    __forceinline__ void add(uint index, uchar* shared, const uchar* global, bool wanted) {
        places[index] = shared, are_wanted[index] = wanted;
        if (wanted) {
            copy_16(__CUDA_ARCH__ >= 800 ? static_cast<void*>(shared) : &bytes[index], global);
        }
    }

    __forceinline__ void finish() const {
#pragma unroll
        for (uint i = 0; i < COUNT && __CUDA_ARCH__ < 800; i++) {
            if (are_wanted[i]) {
                *reinterpret_cast<uint4*>(places[i]) = bytes[i];
            }
        }
    }
};

template <class F>
struct Block {
    typedef Spans<F> S;
    // Four spans are a whole number of blocks. A stage has room for them to keep their offset from a 16-byte boundary.
    static constexpr uint QUAD = 4 * S::WEIGHTS / F::WEIGHTS * F::BYTES;
    static constexpr uint QUAD_ROOM = (QUAD + 31 - F::ALIGNMENT) / 16 * 16;
    static constexpr uint ROW_ROOM = LANES / 4 * QUAD_ROOM, STAGE = 2 * ROW_ROOM;

    struct Item {
        Row rows[2];
        // The item's first span, counted from the launch's first column.
        uint first_span;
        uint input;
    };

    const Matvec& a;
    const uint part_number;
    const Part& part;
    const uint first_pair, pairs, first_slot, items;
    const uint lanes, member, teams;
    const Divisor by_pairs;
    // This team's part of its warp's first stage.
    uchar* const ring;

    // The item, the step and the addresses of the next copies to start.
    uint next_item, next_step = 0;
    const uchar* next_bytes[2];
    int bytes_left;

    __forceinline__ Block(const Matvec& a, uint part_number)
        : a(a), part_number(part_number), part(a.parts[part_number]),
          first_pair(first_pair_of(part, blockIdx.x)),
          pairs(first_pair_of(part, blockIdx.x + 1) - first_pair), first_slot(blockIdx.y * a.slots_per_block),
          items(pairs * a.shares), lanes(in_register(1 << a.team_bits)), member(in_register(threadIdx.x & (lanes - 1))),
          teams(THREADS >> a.team_bits), by_pairs(pairs),
          ring(reinterpret_cast<uchar*>(arena)
               + in_register(16 * a.rings_start + threadIdx.x / LANES * a.stages * STAGE
                      + (threadIdx.x % LANES - member) / 4 * QUAD_ROOM)),
          next_item(threadIdx.x >> a.team_bits) {}

    __forceinline__ bool is_summed() const { return TOKENS == 1 && a.weights != nullptr; }

    // The matrices that row `r` (0 or 1) of a pair comes from.
    __forceinline__ const Source& source(uint r) const {
        return a.parts[r == 1 && a.has_separate_up ? 1 : part_number].source;
    }

    __forceinline__ uint row_number(uint pair, uint r) const {
        return a.has_separate_up ? first_pair + pair : min(2 * (first_pair + pair) + r, part.rows - 1);
    }

    __forceinline__ Item item(uint number) const {
        uint share = by_pairs.into(number), pair = number - share * pairs;
        Item found;
        found.input = is_summed() ? share : 0;
        found.first_span = is_summed() ? 0 : share * a.steps << a.team_bits;
#pragma unroll
        for (uint r = 0; r < 2; r++) {
            MatrixLayout stored = layouts[a.has_separate_up ? r : found.input];
            // A constant here saves a division, and only fp8 has rows that share their scales.
            stored.rows_per_scale = F::IS_FLOAT ? stored.rows_per_scale : 1;
            const uchar* const* planes = source(r).planes;
            found.rows[r] = find_row(stored, planes[0], planes[1], planes[2], planes[3], row_number(pair, r));
        }
        return found;
    }

    __forceinline__ uint first_byte(const Item& item) const {
        return (a.first_column / S::WEIGHTS + item.first_span) / 4 * QUAD;
    }

    __forceinline__ uint step_bytes() const { return lanes / 4 * QUAD; }

    __forceinline__ void find_matrices() const {
        uint count = is_summed() ? a.slots_per_block : a.has_separate_up ? 2 : 1;
        if (threadIdx.x < count) {
            uint slot = first_slot + (is_summed() ? threadIdx.x : 0);
            const Source& from = source(threadIdx.x);
            if (a.matrices == 1) {
                layouts[threadIdx.x] = from.first;
            } else {
                layouts[threadIdx.x] = from.table[a.chosen != nullptr ? a.chosen[slot] : slot % a.matrices];
            }
            if (is_summed()) {
                expert_weights[threadIdx.x] = a.weights[slot];
            }
        }
        __syncthreads();
    }

    __forceinline__ void begin_item() {
        bytes_left = 0;
        if (next_item >= items) {
            return;
        }
        Item next = item(next_item);
        uint start = first_byte(next);
        bytes_left = int(a.end_column / RUN * F::BYTES / (F::WEIGHTS / RUN) - start);
#pragma unroll
        for (uint r = 0; r < 2; r++) {
            next_bytes[r] = next.rows[r].codes + start;
            if constexpr (F::IS_PLANAR) {
                prefetch_scales(next.rows[r], layouts[a.has_separate_up ? r : next.input].scale_stride);
            }
        }
    }

    // Prefetches scales that are in a separate plane, since they do not pass through the ring.
    __forceinline__ void prefetch_scales(const Row& row, uint bytes) const {
#pragma unroll 1
        for (uint at = 32 * member; at < bytes; at += 32 * lanes) {
            prefetch_l2(row.scales + at);
            if (F::HAS_OFFSETS) {
                prefetch_l2(row.biases + at);
            }
        }
    }

    static __forceinline__ uint skew(uint address) { return F::ALIGNMENT == 16 ? 0 : address % 16; }

    // Starts the copies of the team's next step. After its last step, it commits only empty groups.
    __forceinline__ void request(uint stage) {
        if (next_step == 0) {
            begin_item();
        }
        const int length = step_bytes();
        if (bytes_left > 0) {
            constexpr uint COPIES = (QUAD_ROOM + 63) / 64;
            uchar* to = ring + stage * STAGE + 16 * member;
            Copies<2 * COPIES> copies;
#pragma unroll
            for (uint r = 0; r < 2; r++) {
                int ahead = int(16 * member - skew(uint(reinterpret_cast<ulong>(next_bytes[r]))));
                const uchar* from = next_bytes[r] + ahead;
                int wanted = min(length, bytes_left) - ahead;
#pragma unroll
                for (uint c = 0; c < COPIES; c++) {
                    uint at = 16 * c * lanes;
                    copies.add(r * COPIES + c, to + at + r * ROW_ROOM, from + at, int(at) < wanted);
                }
                next_bytes[r] += length;
            }
            copies.finish();
        }
        commit_copies();
        bytes_left -= length;
        if (++next_step == a.steps) {
            next_step = 0;
            next_item += teams;
        }
    }

    // The number of groups of eight values in one input, including the zeros that fill its last span.
    __forceinline__ uint eights() const { return a.spans * (S::WEIGHTS / 8); }

    // Loads the inputs into shared memory, and applies a norm's weights. The norm's factor is one number for each
    // token, so it is applied to the results instead.
    __forceinline__ void load_inputs(uint first_input, Divisor by_eights) const {
        // A thread has LOADS groups of eight in flight at once. With a norm, the later half are the norm's weights.
        constexpr uint LOADS = 4, HALF = LOADS / 2;
        const bool is_normed = a.x.norm_weights != nullptr;
        const uint all = eights() * a.slots_per_block, inputs = min(a.slots_per_block, a.slots - first_slot);
        const float* values = a.x.values + ulong(first_input) * a.columns;
        float squares[TOKENS] = {};
        for (uint start = threadIdx.x; start - threadIdx.x < all; start += (is_normed ? HALF : LOADS) * THREADS) {
            float4 loaded[LOADS][2] = {};
#pragma unroll
            for (uint k = 0; k < LOADS; k++) {
                const bool is_weights = is_normed && k >= HALF;
                uint number = start + (is_weights ? k - HALF : k) * THREADS, input = by_eights.into(number);
                uint column = a.first_column + 8 * (number - input * eights());
                if (input < inputs && column < a.end_column) {
                    const float* from = (is_weights ? a.x.norm_weights : values + input * a.columns) + column;
                    loaded[k][0] = reinterpret_cast<const float4*>(from)[0];
                    loaded[k][1] = reinterpret_cast<const float4*>(from)[1];
                }
            }
#pragma unroll
            for (uint k = 0; k < LOADS; k++) {
                uint number = start + k * THREADS, input = by_eights.into(number);
                if (number - threadIdx.x % LANES >= all || (is_normed && k >= HALF)) {
                    break;
                }
                float x[8], w[8], square = 0.0f;
                memcpy(x, loaded[k], sizeof x);
                if (is_normed && k < HALF) {
                    memcpy(w, loaded[k % HALF + HALF], sizeof w);
#pragma unroll
                    for (uint i = 0; i < 8; i++) {
                        square += x[i] * x[i];
                        x[i] *= w[i];
                    }
#pragma unroll
                    for (uint t = 0; t < TOKENS; t++) {
                        squares[t] += TOKENS == 1 || input == t ? square : 0.0f;
                    }
                }
                S::store_eight(arena + input * a.input_stride, number - input * eights(), x, number < all);
            }
        }
#pragma unroll
        for (uint t = 0; t < TOKENS && is_normed; t++) {
            float sum = simd_sum(squares[t]);
            if (threadIdx.x % LANES == 0) {
                warp_squares[t][threadIdx.x / LANES] = sum;
            }
        }
        __syncthreads();
    }

    // One token's partial sums, two for each item.
    __forceinline__ float* item_sums(uint token) const {
        return reinterpret_cast<float*>(arena + a.sums_start) + 2 * token * items;
    }

    __forceinline__ void multiply() {
        uint stage = 0;
        // A warp goes on while its first team has an item.
        const uint behind = threadIdx.x % LANES >> a.team_bits;
        for (uint number = threadIdx.x >> a.team_bits; number - behind < items; number += teams) {
            const Item own = item(min(number, items - 1));
            const uint spans = number < items ? a.spans : 0;
            const uint4* input = arena + own.input * a.input_stride;
            // The address at which the step starts in each row. Only its lowest bits matter.
            uint starts[2];
#pragma unroll
            for (uint r = 0; r < 2; r++) {
                starts[r] = uint(reinterpret_cast<ulong>(own.rows[r].codes)) + first_byte(own);
            }
            float sums[TOKENS][2] = {};
#pragma unroll 1
            for (uint step = 0, span = own.first_span + member; step < a.steps; step++, span += lanes) {
                await_oldest(a.stages);
                __syncwarp();
                if (span < spans) {
                    const uint in_row = a.first_column / S::WEIGHTS + span;
                    const uchar* room = ring + stage * STAGE;
                    const uchar* const bytes[2] = {room + skew(starts[0]), room + ROW_ROOM + skew(starts[1])};
                    const uint4* x = input + S::piece(span, 0);
                    S::multiply(bytes, member, own.rows, in_row, a.columns, x, a.input_stride, sums);
                }
                __syncwarp();
                request(stage);
                starts[0] += step_bytes(), starts[1] += step_bytes();
                stage = stage + 1 == a.stages ? 0 : stage + 1;
            }
#pragma unroll
            for (uint t = 0; t < TOKENS; t++) {
                // Even lanes sum the first row, and odd ones the second.
                bool is_odd = member % 2 != 0;
                float sum = is_odd ? sums[t][1] : sums[t][0];
                sum += __shfl_xor_sync(ALL_LANES, is_odd ? sums[t][0] : sums[t][1], 1);
#pragma unroll
                for (uint distance = 2; distance < LANES; distance *= 2) {
                    float other = __shfl_xor_sync(ALL_LANES, sum, distance);
                    sum += distance < lanes ? other : 0.0f;
                }
                if (member < 2 && number < items) {
                    item_sums(t)[2 * number + member] = sum;
                }
            }
        }
        __syncthreads();
    }

    __forceinline__ float bias(uint layout, uint pair, uint r) const {
        return a.first_column == 0 ? added_to(layouts[layout], source(r).added, row_number(pair, r)) : 0.0f;
    }

    // The shares are summed in their order, so that results repeat.
    __forceinline__ float result(uint token, float factor, uint pair, uint r) const {
        const float* shares = item_sums(token) + 2 * pair + r;
        float sum = 0.0f;
#pragma unroll 1
        for (uint share = 0; share < a.shares; share++) {
            float own = shares[2 * share * pairs];
            sum += is_summed() ? expert_weights[share] * (own + bias(share, pair, r)) : own;
        }
        return is_summed() ? sum : sum * factor + bias(a.has_separate_up ? r : 0, pair, r);
    }

    __forceinline__ void store_results() const {
        const uint outputs = a.is_gated ? part.pairs : part.rows, first = a.is_gated ? first_pair : 2 * first_pair;
        const uint count = min(a.is_gated ? pairs : 2 * pairs, outputs - first);
#pragma unroll 1
        for (uint t = 0; t < min(TOKENS, a.slots - first_slot); t++) {
            float squares = 0.0f;
#pragma unroll
            for (uint warp = 0; warp < WARPS && a.x.norm_weights != nullptr; warp++) {
                squares += warp_squares[t][warp];
            }
            const float factor = a.x.norm_weights != nullptr ? norm_factor(a.x, squares) : 1.0f;
            float* out = part.out + ulong(blockIdx.y * TOKENS + t) * outputs + first;
#pragma unroll 1
            for (uint i = threadIdx.x; i < count; i += THREADS) {
                float value = result(t, factor, a.is_gated ? i : i / 2, a.is_gated ? 0 : i % 2);
                if (a.is_gated) {
                    out[i] = apply_gate(a.gate, value, result(t, factor, i, 1));
                } else if (a.gates_itself) {
                    out[i] = apply_gate(a.gate, value, value);
                } else if (a.adds) {
                    // No other thread adds here. An atomic is used because, unlike a load, it need not be waited for.
                    atomicAdd(out + i, a.scale * value);
                } else {
                    out[i] = value;
                }
            }
        }
    }

    // Prefetches the small values that are read late. Each would otherwise wait behind all the weights in flight.
    __forceinline__ void prefetch_small_reads() const {
        uint sector = blockIdx.x * THREADS + threadIdx.x;
        if (a.x.norm_weights != nullptr && 8 * sector < a.columns) {
            prefetch_l2(a.x.norm_weights + 8 * sector);
        }
#pragma unroll
        for (uint r = 0; r < 2; r++) {
            if (a.matrices > 1 && 32 * sector < a.matrices * sizeof(MatrixLayout)) {
                prefetch_l2(reinterpret_cast<const uchar*>(source(r).table) + 32 * sector);
            } else if (a.matrices == 1 && source(r).first.has_bias && 4 * threadIdx.x < pairs) {
                prefetch_l2(source(r).added + row_number(4 * threadIdx.x, r));
            }
        }
    }

    __forceinline__ void run() {
        prefetch_small_reads();
        // Only experts need the previous kernel's result to find their weights. All other weights start loading while
        // it still runs.
        if (a.chosen != nullptr) {
            await_predecessor();
        }
        find_matrices();
#pragma unroll 1
        for (uint stage = 0; stage < a.stages; stage++) {
            request(stage);
        }
        // Divisions are slow, so they too come before the wait.
        const uint first_input = in_register(first_slot / a.slots_per_input);
        Divisor by_eights(eights());
        by_eights.reciprocal = in_register(by_eights.reciprocal);
        if (a.chosen == nullptr) {
            await_predecessor();
        }
        load_inputs(first_input, by_eights);
        multiply();
        store_results();
    }
};

// Two blocks fit a multiprocessor, so that the next kernel's can start beside this one's.
extern "C" __global__ void __launch_bounds__(THREADS, 2) matvec(const __grid_constant__ Matvec a) {
    uint index = 0;
#pragma unroll
    for (uint later = 1; later < MAX_PARTS; later++) {
        index = later < a.part_count && blockIdx.x >= a.parts[later].first_block ? later : index;
    }
#ifdef OTHER_FORMAT
    if (a.parts[index].has_other_format) {
        return Block<packed::OTHER_FORMAT>(a, index).run();
    }
#endif
    Block<packed::FORMAT>(a, index).run();
}
