//! Gathers the weights that a [`Spec`] calls for from a checkpoint's tensors. Spellings, fused tensors and stacked
//! experts are all settled here.

mod attention;
pub mod head;
mod mlp;
mod recurrent;
mod scope;

use sconce_protocol::{Code, Diagnostic};
use scope::Scope;

use super::names;
use crate::checkpoint::{Store, excerpt};
use crate::family::{AttentionSpec, FeedForward, IndexerSpec, LayerSpec, Mixer, Sparse, Spec};
use crate::model::weights::{self, Layer, PerLayerEmbedding, PerLayerInput, Weights};
use crate::weights::Linear;

/// Where a checkpoint keeps a model's tensors.
struct Layout<'a> {
    top: Scope<'a>,
    /// The scope of the embedding and the final norm.
    body: Scope<'a>,
    /// What comes before a layer's number.
    layers_prefix: String,
}

impl<'a> Layout<'a> {
    fn new(store: &'a Store<'a>, spec: &Spec) -> Self {
        let has_layers = |body: &&str| store.names_from(&format!("{body}layers.")).next().is_some();
        let body =
            if store.is_gguf() { "" } else { names::BODIES.into_iter().find(has_layers).unwrap_or(names::BODIES[0]) };
        let layers_prefix = if store.is_gguf() { "blk.".into() } else { format!("{body}layers.") };
        let mut top = Scope { store, prefix: String::new(), expert: 0, norm_offset: 0.0 };
        // Every converter to GGUF has already added the norms' offset, and so has MLX's for a model with DeltaNet layers.
        if !store.is_gguf() && !recurrent::is_from_mlx(&top.under(&format!("{layers_prefix}0.")), &names::DELTA_CONV) {
            top.norm_offset = spec.norm_offset;
        }
        Self { body: top.under(body), top, layers_prefix }
    }

    fn layer(&self, index: usize) -> Scope<'a> {
        self.top.under(&format!("{}{index}.", self.layers_prefix))
    }
}

/// The returned weights may be run only if no error was reported. They have no draft head yet.
pub fn load(store: &Store, spec: &Spec) -> Weights {
    let layout = Layout::new(store, spec);
    let Layout { top, body, .. } = &layout;
    let layers: Vec<Scope> = (0..spec.layers.len()).map(|index| layout.layer(index)).collect();

    let indexed = has_indexers(&layers, spec);
    let embedding = body.linear(&names::EMBEDDING, spec.vocabulary, spec.hidden, false).matrix;
    let head = match spec.tied && !top.has(&names::HEAD) {
        true => Linear::new(embedding.clone()),
        false => top.linear(&names::HEAD, spec.vocabulary, spec.hidden, false),
    };
    let per_layer_embedding = spec.per_layer_width.map(|width| PerLayerEmbedding {
        table: body.linear(&names::PER_LAYER_EMBEDDING, spec.vocabulary, layers.len() * width, false).matrix,
        projection: body.linear(&names::PER_LAYER_MODEL_PROJECTION, layers.len() * width, spec.hidden, false),
        norm: body.norm(&names::PER_LAYER_PROJECTION_NORM, width, spec.norm_epsilon),
    });
    let layers =
        layers.iter().zip(&spec.layers).map(|(scope, layer)| load_layer(scope, spec, layer, indexed)).collect();
    let final_norm = body.norm(&names::FINAL_NORM, spec.hidden, spec.norm_epsilon);
    let weights = Weights {
        embedding,
        per_layer_embedding,
        layers,
        head_norm: final_norm.clone(),
        final_norm,
        head,
        draft_head: None,
    };
    report_leftovers(&layout, spec);
    weights
}

fn own_indexer(layer: &LayerSpec) -> Option<IndexerSpec> {
    match layer.mixer {
        Mixer::Attention(AttentionSpec { sparse: Some(Sparse::Own(indexer)), .. }) => Some(indexer),
        _ => None,
    }
}

/// Whether the checkpoint has indexers. Some conversions leave out all of them; if any is there, all must be.
fn has_indexers(layers: &[Scope], spec: &Spec) -> bool {
    let Some(IndexerSpec { top_k, .. }) = spec.layers.iter().find_map(own_indexer) else { return false };
    let present = layers.iter().any(|layer| layer.store.names_from(&layer.module(&names::INDEXER)).next().is_some());
    if !present {
        let message = format!(
            "The checkpoint has no indexer for its sparse attention, so attention is dense: \
             exact up to index_topk ({top_k}) tokens, and an approximation beyond."
        );
        let hint = "For longer conversations, use a conversion that includes the indexer.";
        layers[0].store.findings.add(Diagnostic::new(Code::IndexerAbsent, "index_topk", message, hint));
    }
    present
}

fn load_layer(scope: &Scope, spec: &Spec, layer: &LayerSpec, indexed: bool) -> Layer {
    let norm = |name| scope.norm(name, spec.hidden, spec.norm_epsilon);
    let has_mixer = !matches!(layer.mixer, Mixer::None);
    let has_feed_forward = !matches!(layer.feed_forward, FeedForward::None);
    let mixer_norm = (spec.pre_norms && has_mixer).then(|| norm(&names::MIXER_NORM));
    let mixer = match layer.mixer {
        Mixer::Attention(it) => {
            if let Some(Sparse::Shared) = it.sparse {
                scope.store.ignore(&scope.module(&names::INDEXER));
            }
            weights::Mixer::Attention(Box::new(attention::load(
                scope,
                spec,
                it,
                own_indexer(layer).filter(|_| indexed),
            )))
        }
        Mixer::DeltaNet(it) => weights::Mixer::Recurrent(Box::new(recurrent::delta_net(scope, spec, it))),
        Mixer::Mamba(it) => weights::Mixer::Recurrent(Box::new(recurrent::mamba(scope, spec, it))),
        Mixer::ShortConv(it) => weights::Mixer::Recurrent(Box::new(recurrent::short_conv(scope, spec, it))),
        Mixer::None => weights::Mixer::None,
    };
    let (mlp, experts) = mlp::load(scope, spec, &layer.feed_forward);
    let per_layer_input = |width| PerLayerInput {
        gate: scope.linear(&names::PER_LAYER_INPUT_GATE, width, spec.hidden, false),
        projection: scope.linear(&names::PER_LAYER_INPUT_PROJECTION, spec.hidden, width, false),
        norm: norm(&names::PER_LAYER_INPUT_NORM),
    };
    let mlp_norm = match (has_mixer, spec.post_norms) {
        // A layer's only norm has the same name, whatever it comes before.
        (false, _) => &names::MIXER_NORM,
        (true, true) => &names::INNER_MLP_NORM,
        (true, false) => &names::MLP_NORM,
    };
    Layer {
        mixer_norm,
        mixer,
        mlp_norm: (spec.pre_norms && has_feed_forward).then(|| norm(mlp_norm)),
        mlp,
        experts,
        expert_latent: mlp::expert_latent(scope, spec, &layer.feed_forward),
        post_norms: names::POST_NORMS
            .map(|name| spec.post_norms.then(|| scope.norm(&name, spec.hidden, spec.norm_epsilon))),
        per_layer_input: spec.per_layer_width.map(per_layer_input),
        scale: spec.layer_scales.then(|| scope.vector(&names::LAYER_SCALE, 1)),
    }
}

/// The tensors that were not taken, except those that no model needs.
fn leftovers<'a>(store: &Store<'a>) -> impl Iterator<Item = &'a str> {
    store.unused().into_iter().filter(|name| !names::NEEDLESS.iter().any(|it| name.ends_with(it)))
}

fn report_leftovers(layout: &Layout, spec: &Spec) {
    let (store, layers_prefix) = (layout.top.store, layout.layers_prefix.as_str());
    let layers = spec.layers.len();
    let layer_of = |name: &str| name.strip_prefix(layers_prefix)?.split('.').next()?.parse::<usize>().ok();
    let mtp_prefix = |name: &str| Some(names::MTP.into_iter().find(|it| name.starts_with(it))?.trim_end_matches('.'));
    // Only the config can tell the MTP layers of a family whose head sconce does not know.
    let is_trailing_mtp = |index| {
        index >= layers
            && spec.trailing_layers_are_mtp
            && (spec.mtp_layer.is_none() || head::is_mtp_layer(&layout.layer(index)))
    };
    let is_mtp = |name: &str| mtp_prefix(name).is_some() || layer_of(name).is_some_and(is_trailing_mtp);
    let head = head::MtpPlace::find(layout, spec);
    let left = leftovers(store).filter(|name| !head.as_ref().is_some_and(|head| head.holds(name)));
    // The tower's plan accounts for its own tensors.
    let (sound, left): (Vec<_>, Vec<_>) =
        left.filter(|name| !names::is_vision(name)).partition(|name| names::is_sound(name));
    let (mtp, unused): (Vec<_>, Vec<_>) = left.into_iter().partition(|name| is_mtp(name));

    if let Some(first) = sound.first() {
        let message = format!("The parts for sound ({} tensors) were left out.", sound.len());
        store.findings.add(Diagnostic::new(Code::VisionIgnored, first.split('.').next().unwrap_or(first), message, ""));
    }
    if let Some(first) = mtp.first() {
        let subject = mtp_prefix(first).map_or_else(|| format!("{layers_prefix}{layers}"), str::to_owned);
        let message = format!(
            "All {layers} layers were built. The multi-token-prediction layers that sconce does not run ({} tensors) \
             were left out, which changes no answer.",
            mtp.len()
        );
        store.findings.add(Diagnostic::new(Code::MtpLayersIgnored, subject, message, ""));
    }
    // After an error, a leftover tensor is more likely a result of that error than a fault of its own.
    for name in unused.into_iter().filter(|_| !store.findings.has_errors()).map(excerpt) {
        let message = format!("{name} is in the checkpoint, but the model does not use it.");
        let hint = "The config may not belong to these weights, or the model may have a part that sconce lacks. \
                    Be wary of its answers.";
        store.findings.add(Diagnostic::new(Code::TensorUnused, name, message, hint));
    }
}
