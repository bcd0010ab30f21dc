//! Opens a folder's GGUF as any load would, and checks that it describes the same model. GGUF has no key for some
//! settings, and without this check such a model would silently become another.

use std::path::Path;

use sconce_protocol::{Code, Diagnostic};

use super::unconvertible;
use crate::checkpoint::{Checkpoint, Findings, Store, excerpt};
use crate::family::{self, FeedForward, Mixer, Spec};
use crate::load;
use crate::text::ChatFormat;

pub struct Expected {
    /// The folder's spec, with the changes that the conversion makes on purpose.
    pub spec: Spec,
    pub chat: ChatFormat,
}

impl Expected {
    /// Checks the header of the GGUF at `path`, and returns the warnings about small differences.
    pub fn check(self, path: &Path) -> Result<Vec<Diagnostic>, Diagnostic> {
        let unfaithful = |how: &str| unconvertible("GGUF", format!("A GGUF cannot describe this model. {how}"));
        let (spec, chat) = open(path).map_err(|faults| {
            unfaithful(&faults.into_iter().map(|fault| fault.message).collect::<Vec<_>>().join(" "))
        })?;
        if let Some(difference) = difference(self.spec, spec) {
            return Err(unfaithful(&difference));
        }
        self.chat.compare_with_gguf(&chat).map_err(|difference| unfaithful(&difference))
    }
}

fn open(path: &Path) -> Result<(Spec, ChatFormat), Vec<Diagnostic>> {
    let (checkpoint, findings) = (Checkpoint::open(path)?, Findings::default());
    let spec = checkpoint.config(&findings).and_then(|config| family::read(&config)).map(|(_, spec)| spec);
    if let Some((store, spec)) = Store::new(&checkpoint, &findings).zip(spec.as_ref()) {
        load::tensors::load(&store, spec);
    }
    let mut faults = findings.into_diagnostics();
    faults.retain(|found| found.is_error() || found.code == Code::TensorUnused);
    let chat = ChatFormat::load(checkpoint.source(), &mut Vec::new()).map_err(|fault| vec![fault])?;
    spec.zip(chat).filter(|_| faults.is_empty()).ok_or(faults)
}

/// Names the first setting in which two specs differ. It compares their printed forms, so that it also covers every
/// field that is added to [`Spec`].
fn difference(source: Spec, copy: Spec) -> Option<String> {
    let [source, copy] = [source, copy].map(|spec| format!("{:#?}", without_storage_details(spec)));
    let mut field = "";
    for (ours, theirs) in source.lines().zip(copy.lines()) {
        let [(name, ours), (_, theirs)] = [ours, theirs].map(|line| {
            let line = line.trim().trim_end_matches([',', '(', '{', '[', ' ']);
            line.split_once(':').map_or((None, line), |(name, value)| (Some(name), value.trim()))
        });
        field = name.unwrap_or(field);
        if ours != theirs && !are_close(ours, theirs) {
            return Some(format!("Its setting `{field}` is {}, and would become {}.", excerpt(ours), excerpt(theirs)));
        }
    }
    None
}

/// Whether two printed floats differ only by the rounding to f32 in a GGUF's keys.
fn are_close(one: &str, other: &str) -> bool {
    let float = |text: &str| text.parse::<f64>().ok().filter(|_| text.contains(['.', 'e']));
    float(one).zip(float(other)).is_some_and(|(a, b)| (a - b).abs() <= 1e-5 * a.abs() + 1e-20)
}

/// Clears the fields that only say which tensors to look for. A GGUF says that by the tensors that it has.
fn without_storage_details(mut spec: Spec) -> Spec {
    (spec.tied, spec.mlp_bias, spec.trailing_layers_are_mtp, spec.mtp_layer) = (false, false, false, None);
    // Only pictures need this token and the two-way spans, and the copy has no tower.
    spec.pad_token = 0;
    for layer in &mut spec.layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            (attention.input_bias, attention.output_bias) = (false, false);
            attention.two_way_pictures = false;
        }
        if let FeedForward::Experts(experts) = &mut layer.feed_forward {
            (experts.router_bias, experts.expert_bias, experts.maybe_transposed) = (false, false, false);
        }
    }
    spec
}
