use super::names;
use super::scope::Scope;
use crate::checkpoint::Shape;
use crate::family::{AttentionKind, Grouped, IndexerSpec, Latent, Spec};
use crate::kernels::{CacheShape, Linear, Norm, Values};
use crate::model::weights::{Attention, GroupedWeights, Indexer, LatentWeights, Projections};

/// The norms inside latent attention do not take the config's epsilon.
const INNER_EPSILON: f32 = 1e-6;

pub fn load(scope: &Scope, spec: &Spec, indexer: Option<IndexerSpec>) -> Attention {
    let heads = spec.attention.heads;
    let (projections, cache, value_width) = match spec.attention.kind {
        AttentionKind::Grouped(it) => {
            let cache = CacheShape { heads: it.kv_heads, key_width: it.head_width, values: Values::Own(it.head_width) };
            (Projections::Grouped(Box::new(grouped(scope, spec, it))), cache, it.head_width)
        }
        AttentionKind::Latent(it) => {
            let cache = CacheShape { heads: 1, key_width: it.rank + it.rope_width, values: Values::KeyPrefix(it.rank) };
            (Projections::Latent(Box::new(latent(scope, spec, it, indexer))), cache, it.value_width)
        }
    };
    Attention {
        projections,
        cache,
        sinks: spec.attention.sinks.then(|| scope.vector(&names::SINKS, heads)),
        output: scope.linear(&names::OUTPUT, spec.hidden, heads * value_width, spec.attention.output_bias),
    }
}

fn grouped(scope: &Scope, spec: &Spec, sizes: Grouped) -> GroupedWeights {
    let (queries, keys) = (spec.attention.heads * sizes.head_width, sizes.kv_heads * sizes.head_width);
    let linear = |name, outputs| scope.linear(name, outputs, spec.hidden, spec.attention.input_bias);
    let qkv = if scope.has(&names::QUERY_KEY_VALUE) {
        let all = linear(&names::QUERY_KEY_VALUE, queries + 2 * keys);
        [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys].map(|outputs| all.slice(outputs))
    } else {
        [linear(&names::QUERY, queries), linear(&names::KEY, keys), linear(&names::VALUE, keys)]
    };
    let norm = |name| scope.norm(name, sizes.head_width, spec.norm_epsilon);
    GroupedWeights { qkv, norms: sizes.qk_norm.then(|| [norm(&names::QUERY_NORM), norm(&names::KEY_NORM)]) }
}

fn latent(scope: &Scope, spec: &Spec, sizes: Latent, indexer: Option<IndexerSpec>) -> LatentWeights {
    let Latent { query_rank, rank, plain_width, rope_width, value_width } = sizes;
    let (heads, bias) = (spec.attention.heads, spec.attention.input_bias);
    let queries = heads * (plain_width + rope_width);
    let query = match query_rank {
        Some(query_rank) => scope.linear(&names::QUERY_DOWN, query_rank, spec.hidden, bias),
        None => scope.linear(&names::QUERY, queries, spec.hidden, false),
    };
    let query_up = |rank| {
        (
            scope.norm(&names::QUERY_LATENT_NORM, rank, INNER_EPSILON),
            scope.linear(&names::QUERY_UP, queries, rank, false),
        )
    };

    let (query_in, value_out) = if scope.has(&names::QUERY_IN) {
        // Some GGUF files keep the whole projection beside its halves.
        scope.store.pass_over(&format!("{}.", scope.module(&names::LATENT_UP)));
        let by_head =
            |name, rows, columns| scope.linears(name, Shape { stack: Some(heads), rows, columns }, false, false);
        (by_head(&names::QUERY_IN, rank, plain_width), by_head(&names::VALUE_OUT, value_width, rank))
    } else {
        // A head's rows make its key, then its value. Read transposed, the key's rows take a query the other way.
        let width = plain_width + value_width;
        let up = scope.linear(&names::LATENT_UP, heads * width, rank, false);
        let halves = |start: usize| {
            (
                Linear { transposed: true, ..up.slice(start..start + plain_width) },
                up.slice(start + plain_width..start + width),
            )
        };
        (0..heads).map(|head| halves(head * width)).unzip()
    };
    LatentWeights {
        sizes,
        query,
        query_up: query_rank.map(query_up),
        down: scope.linear(&names::LATENT_DOWN, rank + rope_width, spec.hidden, bias),
        norm: scope.norm(&names::LATENT_NORM, rank, INNER_EPSILON),
        query_in,
        value_out,
        indexer: indexer.map(|it| load_indexer(scope, it, spec.hidden, query_rank.unwrap_or(spec.hidden))),
    }
}

fn load_indexer(scope: &Scope, spec: IndexerSpec, hidden: usize, query_rank: usize) -> Indexer {
    let IndexerSpec { heads, head_width, .. } = spec;
    let bias = scope.store.vector(&format!("{}.bias", scope.module(&names::INDEXER_KEY_NORM)), &[head_width]);
    Indexer {
        spec,
        query: scope.linear(&names::INDEXER_QUERY, heads * head_width, query_rank, false),
        key: scope.linear(&names::INDEXER_KEY, head_width, hidden, false),
        key_norm: Norm { bias: Some(bias), ..scope.norm(&names::INDEXER_KEY_NORM, head_width, INNER_EPSILON) },
        head_weights: scope.linear(&names::INDEXER_WEIGHTS, heads, hidden, false),
        cache: CacheShape { heads: 1, key_width: head_width, values: Values::Own(0) },
    }
}
