// Writes to the KV cache, and attention in its basic form.

// Writes the KV cache. A thread takes one dimension of one head's key or value, and can first apply RoPE to the keys in
// place.
kernel void store_entries(constant StoreArgs& a, constant CacheLayout& cache, constant RopeLayout& how,
                          OUT(float) new_keys,
                          IN(float) new_values, IN(float) angles, OUT(half) keys, OUT(half) values, POSITION) {
    if (ITEM >= a.count) {
        return;
    }
    uint run = ITEM / (cache.key_width + a.value_width);
    uint place = ITEM % (cache.key_width + a.value_width);
    uint token = run / cache.heads;
    OUT(float) new_key = new_keys + run * cache.key_width;
    OUT(half) key = keys + entry_start(cache, run % cache.heads, a.position + token, cache.key_width);
    if (place >= cache.key_width) {
        OUT(half) value = values + entry_start(cache, run % cache.heads, a.position + token, a.value_width);
        value[place - cache.key_width] = half(new_values[run * a.value_width + place - cache.key_width]);
    } else if (place >= 2u * how.pairs) {
        key[place] = half(new_key[place]);
    } else if (place < how.pairs) {
        Pair pair = rope_pair(how, new_key, angles + token * 2u * how.pairs, place);
        key[pair.first] = half(new_key[pair.first]);
        key[pair.second] = half(new_key[pair.second]);
    }
}

inline float query_dot_key(IN(float) query, IN(half) key, uint width) {
    float sum = 0.0f;
    for (uint i = 0u; i < width; i++) {
        sum += query[i] * float(key[i]);
    }
    return sum;
}

// Attention over one part of the positions. One SIMD-group takes every `parts`-th tile of LANES positions, for the head
// `group.y` of the token `group.z`. Lanes are positions while it scores, and dimensions while it sums.
kernel void attend_part(constant Attention& a, constant CacheLayout& cache, IN(float) queries, IN(half) keys,
                        IN(half) values, IN(uint) selected, OUT(float) parts, POSITION) {
    SHARED_FLOATS(weights, LANES);
    uint token = a.first_token + group.z;
    Positions range = seen_by(a, token);
    uint cache_head = group.y / (a.heads / cache.heads);
    IN(float) query = queries + (token * a.heads + group.y) * cache.key_width;
    OUT(float) part = parts + part_start(a, group.z, group.y, group.x);

    for (uint i = lane; i < a.value_width; i += LANES) {
        part[i] = 0.0f;
    }
    float highest = LOWEST;
    float total = 0.0f;
    for (uint tile = range.start + group.x * LANES; tile < range.end; tile += a.parts * LANES) {
        uint position = tile + lane;
        bool seen = is_seen(a, selected, token, position);
        float score = LOWEST;
        if (seen) {
            IN(half) key = keys + entry_start(cache, cache_head, position, cache.key_width);
            score = scaled_score(a, query_dot_key(query, key, cache.key_width));
        }
        float higher = max(highest, simd_max(score));
        float kept = exp(highest - higher);
        float weight = seen ? exp(score - higher) : 0.0f;
        total = total * kept + simd_sum(weight);
        highest = higher;
        weights[lane] = weight;
        share_writes();

        IN(half) rows = values + entry_start(cache, cache_head, 0u, cache.value_stride);
        uint first_slot = tile % cache.capacity;
        uint count = min(LANES, range.end - tile);
        for (uint i = lane; i < a.value_width; i += LANES) {
            float sum = part[i] * kept;
            for (uint row = 0u; row < count; row++) {
                uint slot = first_slot + row < cache.capacity ? first_slot + row : first_slot + row - cache.capacity;
                sum += weights[row] * float(rows[ulong(slot) * ulong(cache.value_stride) + ulong(i)]);
            }
            part[i] = sum;
        }
        share_writes();
    }
    if (lane == 0u) {
        part[a.value_width] = highest;
        part[a.value_width + 1u] = total;
    }
}

// Merges attention's parts. A thread takes one dimension of one head's result.
kernel void merge_parts(constant Items& items, constant Attention& a, IN(float) parts, IN(float) sinks, OUT(float) out,
                        POSITION) {
    if (ITEM >= items.count) {
        return;
    }
    uint token = ITEM / a.value_width / a.heads;
    uint head = ITEM / a.value_width % a.heads;
    float sink = a.has_sinks != 0u ? sinks[head] : LOWEST;
    float highest = sink;
    for (uint i = 0u; i < a.parts; i++) {
        highest = max(highest, parts[part_start(a, token, head, i) + a.value_width]);
    }
    float total = a.has_sinks != 0u ? exp(sink - highest) : 0.0f;
    float sum = 0.0f;
    for (uint i = 0u; i < a.parts; i++) {
        IN(float) part = parts + part_start(a, token, head, i);
        float share = exp(part[a.value_width] - highest);
        total += share * part[a.value_width + 1u];
        sum += share * part[ITEM % a.value_width];
    }
    out[a.first_token * a.heads * a.value_width + ITEM] = sum / total;
}

// Computes the indexer's scores. A thread takes one position for one token.
kernel void score_positions(constant IndexArgs& a, IN(float) queries, IN(float) weights, IN(half) keys, OUT(float) out,
                            POSITION) {
    uint item = a.first_item + ITEM;
    if (item >= a.count) {
        return;
    }
    uint token = item / a.positions;
    float sum = 0.0f;
    for (uint head = token * a.heads; head < (token + 1u) * a.heads; head++) {
        float score = query_dot_key(queries + head * a.width, keys + item % a.positions * a.width, a.width);
        sum += weights[head] * (score < 0.0f ? 0.0f : score);
    }
    out[item] = sum;
}
