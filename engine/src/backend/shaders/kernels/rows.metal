// Operations on activations alone.

kernel void copy_runs(constant CopyArgs& a, IN(float) from, OUT(float) to, POSITION) {
    if (ITEM < a.count) {
        uint run = ITEM / a.width;
        uint place = ITEM % a.width;
        to[a.to_start + run * a.to_stride + place] = from[a.from_start + run * a.from_stride + place];
    }
}

// `x += scale · y`, where `y` repeats after `period` values.
kernel void add_scaled(constant AddArgs& a, OUT(float) x, IN(float) y, POSITION) {
    if (ITEM < a.count) {
        x[ITEM] += a.scale * y[ITEM % a.period];
    }
}

// `relu(x) − |x| · Φ(−|x|)`. Metal has no `erf`, so the tail of `Φ` is formula 26.2.17 of Abramowitz and Stegun.
inline float exact_gelu(float x) {
    float size = x < 0.0f ? -x : x;
    float t = 1.0f / (1.0f + 0.2316419f * size);
    float series = t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.8212559f + t * 1.3302745f))));
    return (x < 0.0f ? 0.0f : x) - size * series * 0.3989423f * exp(-0.5f * x * x);
}

kernel void map_values(constant MapArgs& a, OUT(float) x, POSITION) {
    if (ITEM < a.count) {
        float value = x[ITEM];
        if (a.kind == MAP_SCALE) {
            x[ITEM] = a.first * value;
        } else if (a.kind == MAP_SOFT_CAP) {
            x[ITEM] = a.first * precise::tanh(value / a.first);
        } else if (a.kind == MAP_GELU) {
            x[ITEM] = tanh_gelu(value);
        } else if (a.kind == MAP_EXACT_GELU) {
            x[ITEM] = exact_gelu(value);
        } else {
            x[ITEM] = clipped(value, a.first, a.second);
        }
    }
}

kernel void gated_activation(constant Gated& a, constant Gate& how, IN(float) gate, IN(float) up, OUT(float) out,
                             POSITION) {
    if (ITEM < a.count) {
        out[ITEM] = apply_gate(how, gate[ITEM / a.sharing * how.stride], up[ITEM * how.stride + how.stride - 1u]);
    }
}

kernel void cast_to_f16(constant Items& a, IN(float) from, OUT(half) to, POSITION) {
    if (ITEM < a.count) {
        to[ITEM] = half(from[ITEM]);
    }
}

kernel void cast_to_f32(constant Items& a, IN(half) from, OUT(float) to, POSITION) {
    if (ITEM < a.count) {
        to[ITEM] = float(from[ITEM]);
    }
}

// Applies RoPE. A thread takes one pair of one head.
kernel void rope_heads(constant Items& a, constant RopeLayout& how, OUT(float) x, IN(float) angles, POSITION) {
    if (ITEM < a.count) {
        uint head = ITEM / how.pairs;
        rope_pair(how, x + head * how.head_width, angles + head / how.heads * 2u * how.pairs, ITEM % how.pairs);
    }
}

inline float threadgroup_total(float value, SHARED(float) parts, uint simd_group, uint lane) {
    float part = simd_sum(value);
    if (lane == 0u) {
        parts[simd_group] = part;
    }
    share_writes();
    float total = 0.0f;
    for (uint i = 0u; i < WIDE / LANES; i++) {
        total += parts[i];
    }
    share_writes();
    return total;
}

// An RMS norm or a layer norm. A threadgroup normalizes one run of values, and can first add a branch to the residual
// `x`.
kernel void normalize_runs(constant NormArgs& a, OUT(float) x, IN(float) branch, IN(float) weights,
                           IN(float) biases, OUT(float) out, POSITION) {
    SHARED_FLOATS(parts, WIDE / LANES);
    uint start = group.x * a.width;
    if (a.adds != 0u) {
        for (uint i = member; i < a.width; i += WIDE) {
            x[start + i] += a.branch_scale * branch[start + i];
        }
    }
    float mean = 0.0f;
    if (a.centred != 0u) {
        for (uint i = member; i < a.width; i += WIDE) {
            mean += x[start + i];
        }
        mean = threadgroup_total(mean, parts, simd_group, lane) / float(a.width);
    }
    float squares = 0.0f;
    for (uint i = member; i < a.width; i += WIDE) {
        squares += (x[start + i] - mean) * (x[start + i] - mean);
    }
    float size = sqrt(threadgroup_total(squares, parts, simd_group, lane) / float(a.width) + a.epsilon);
    uint first = group.x % a.groups * a.width;
    for (uint i = member; i < a.width; i += WIDE) {
        out[start + i] = (x[start + i] - mean) / size * weights[first + i] + (a.centred != 0u ? biases[i] : 0.0f);
    }
}
