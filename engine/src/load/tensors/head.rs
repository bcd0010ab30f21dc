//! Gathers the weights of a draft head: an MTP head, or Gemma 4's assistant.

use sconce_protocol::{Code, Diagnostic};

use super::scope::Scope;
use super::{Layout, leftovers, load_layer};
use crate::checkpoint::{MappedFiles, Store, excerpt};
use crate::family::{AssistantSpec, Spec};
use crate::load::names::{self, Name};
use crate::model::weights::{DraftHead, DraftHeadKind};

/// Where a checkpoint keeps its MTP head. Of several MTP layers, only the first is run.
pub(super) struct MtpPlace<'a> {
    /// The scope of `parts`.
    outer: Scope<'a>,
    parts: &'static [Name; 4],
    layer: Scope<'a>,
}

impl<'a> MtpPlace<'a> {
    /// Goes by the tensors, since converters drop a head and leave its count in the config.
    pub(super) fn find(layout: &Layout<'a>, spec: &Spec) -> Option<Self> {
        spec.mtp_layer?;
        // Older GGUFs from Ollama have a head under `mtp` too, but do not say which of its norms have their offset.
        let mut apart = names::MTP.iter().map(|prefix| layout.top.under(prefix));
        if let Some(outer) = apart.find(|it| !it.is_empty() && !it.store.is_gguf()) {
            return Some(Self { layer: outer.under("layers.0."), outer, parts: &names::MTP_PARTS });
        }
        let layer = layout.layer(spec.layers.len());
        is_mtp_layer(&layer).then(|| Self { outer: layer.clone(), parts: &names::TRAILING_MTP_PARTS, layer })
    }

    pub(super) fn holds(&self, name: &str) -> bool {
        let is_part = name.strip_prefix(&self.outer.prefix).is_some_and(|rest| !rest.starts_with("layers."));
        is_part || name.starts_with(&self.layer.prefix)
    }
}

/// Whether a layer has a part that only an MTP head has. Otherwise it is one of the model's own, whatever the config counts.
pub(super) fn is_mtp_layer(layer: &Scope) -> bool {
    names::TRAILING_MTP_PARTS.iter().any(|part| layer.has(part))
}

/// Returns `None` if the checkpoint has no head that `spec` names. The head may be run only if nothing was reported.
pub fn mtp(store: &Store, spec: &Spec) -> Option<DraftHead> {
    let layer_spec = spec.mtp_layer?;
    let place = MtpPlace::find(&Layout::new(store, spec), spec)?;
    let MtpPlace { outer, parts: [embedding_norm, hidden_norm, input, last_norm], layer } = &place;
    // The head shares these with the model. Reading its copies would only take more memory.
    for copy in &names::MTP_COPIES {
        store.ignore(&format!("{}.", layer.module(copy)));
    }
    let norm = |name| outer.norm(name, spec.hidden, spec.norm_epsilon);
    let indexed = store.names_from(&layer.module(&names::INDEXER)).next().is_some();
    let head = DraftHead {
        spec: Spec { layers: vec![layer_spec], ..spec.clone() },
        kind: DraftHeadKind::Mtp { embedding_norm: norm(embedding_norm), hidden_norm: norm(hidden_norm) },
        input: outer.linear(input, spec.hidden, 2 * spec.hidden, false),
        layers: vec![load_layer(layer, spec, &layer_spec, indexed)],
        norm: norm(last_norm),
        stored_bytes: store.used_bytes(),
        files: MappedFiles::default(),
    };
    report_leftovers(store, |name| place.holds(name));
    Some(head)
}

/// The assistant's layers must already name the caches that they read. It may be run only if nothing was reported.
pub fn assistant(store: &Store, AssistantSpec { spec, target_hidden }: AssistantSpec) -> DraftHead {
    let layout = Layout::new(store, &spec);
    let Layout { top, body, .. } = &layout;
    for prefix in names::ASSISTANT_CLUSTERS {
        store.ignore(prefix);
    }
    // An assistant embeds tokens with the model's table, so its own serves only as its output matrix.
    let output = if top.has(&names::HEAD) || !spec.tied {
        store.ignore(&format!("{}.", body.module(&names::EMBEDDING)));
        top.linear(&names::HEAD, spec.vocabulary, spec.hidden, false)
    } else {
        body.linear(&names::EMBEDDING, spec.vocabulary, spec.hidden, false)
    };
    let feedback = top.linear(&names::ASSISTANT_FEEDBACK, target_hidden, spec.hidden, false);
    let layer = |(index, layer)| load_layer(&layout.layer(index), &spec, layer, false);
    let head = DraftHead {
        kind: DraftHeadKind::Assistant { output: Box::new(output), feedback: Box::new(feedback) },
        input: top.linear(&names::ASSISTANT_INPUT, spec.hidden, 2 * target_hidden, false),
        layers: spec.layers.iter().enumerate().map(layer).collect(),
        norm: body.norm(&names::FINAL_NORM, spec.hidden, spec.norm_epsilon),
        stored_bytes: store.used_bytes(),
        files: MappedFiles::default(),
        spec,
    };
    report_leftovers(store, |_| true);
    head
}

/// A head with a part that sconce lacks would guess badly, and nothing else would show it.
fn report_leftovers(store: &Store, is_in_head: impl Fn(&str) -> bool) {
    if store.findings.has_errors() {
        return;
    }
    for name in leftovers(store).filter(|name| is_in_head(name)).map(excerpt) {
        let message = format!("{name} is a part that sconce does not know.");
        let hint = "Use the head as its makers publish it, or another conversion of it.";
        store.findings.add(Diagnostic::new(Code::ArchitectureUnsupported, name, message, hint));
    }
}
