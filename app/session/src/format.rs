//! Spells numbers and load reports for people, alike in the chat and in the commands.

use std::collections::BTreeMap;

pub use sconce_protocol::format_bytes as bytes;
use sconce_protocol::{LoadReport, SAMPLER_SETTINGS, Vision};

/// A model's adapter, as `/tuned/adapter_model.safetensors · PEFT, rank 16 · 20 MB`.
pub fn adapter(report: &LoadReport) -> Option<String> {
    let adapter = report.adapter.as_ref()?;
    Some(format!("{} · {}, rank {} · {}", adapter.path, adapter.format, adapter.rank, bytes(adapter.bytes)))
}

/// Whether a model can see pictures, as `yes, with 190 MB more from the first picture on`.
pub fn vision(report: &LoadReport) -> String {
    match &report.vision {
        Vision::Ready { bytes: tower } => format!("yes, with {} more from the first picture on", bytes(*tower)),
        Vision::NeedsProjector => "only with its mmproj file, which is not here".to_owned(),
        Vision::Unusable { reason } => format!("no. {reason}"),
        _ => "no".to_owned(),
    }
}

/// Says why the model `label` cannot see pictures, if it cannot.
pub fn blindness(label: &str, vision: &Vision) -> Option<String> {
    match vision {
        Vision::Ready { .. } => None,
        Vision::NeedsProjector => Some(format!("{label} cannot see pictures without its mmproj file.")),
        Vision::Unusable { reason } => Some(format!("{label} cannot see pictures. {reason}")),
        _ => Some(format!("{label} cannot see pictures.")),
    }
}

/// Puts a text in a Markdown fence that nothing in the text can close.
pub fn fenced(text: &str) -> String {
    let longest_run = if text.contains("```") { text.split(|c| c != '`').map(str::len).max() } else { None };
    let fence = "`".repeat(longest_run.unwrap_or(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}

/// Lists the first few names, and counts the rest.
pub fn listed(names: &[String]) -> String {
    const NAMED: usize = 10;
    match names.split_at(names.len().min(NAMED)) {
        (all, []) => all.join(", "),
        (first, rest) => format!("{} and {} more", first.join(", "), count(rest.len())),
    }
}

/// Spells a number with commas, as `8,192`.
pub fn count(number: usize) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// Spells a count with its noun, as `1 warning` or `2 warnings`.
pub fn plural(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// The title that a conversation takes from its first message.
pub fn title(message: &str) -> String {
    const LONGEST: usize = 60;
    let words = message.split_whitespace().flat_map(|word| word.chars().chain([' ']));
    words.take(LONGEST).collect::<String>().trim_end().to_owned()
}

/// Names the device, as `cuda`, or as `cuda + cpu` if each runs a part of the model.
pub fn device(report: &LoadReport) -> String {
    format!("{}{}", report.device, if on_cpu(report).is_some() { " + cpu" } else { "" })
}

/// A line for a log, which says that a model has been loaded and how it runs.
pub fn loaded(name: &str, report: &LoadReport) -> String {
    dotted([
        format!("Loaded {name}"),
        report.format.clone(),
        device(report),
        format!("context {}", count(report.context)),
    ])
}

pub fn on_cpu(report: &LoadReport) -> Option<String> {
    report.division?.on_cpu()
}

/// Says how a model is divided between the host and a GPU with memory of its own.
pub fn division(report: &LoadReport) -> Option<String> {
    let division = report.division?;
    let [gpu, host] = [division.gpu_memory, division.host_memory].map(|memory| bytes(memory.total_bytes()));
    let on_cpu = division.on_cpu().map(|parts| format!(", whose CPU runs {parts}")).unwrap_or_default();
    Some(format!("{gpu} on the GPU and {host} on the host{on_cpu}"))
}

/// The sampler's defaults by their source, as `temperature 0.6 (the model's files) · top-k 40 (llama.cpp's)`.
pub fn sampling(report: &LoadReport) -> Option<String> {
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for setting in &SAMPLER_SETTINGS {
        if let Some((source, value)) = report.sampling_sources.get(&setting.key()).zip(setting.show(&report.sampling)) {
            by_source.entry(source).or_default().push(format!("{} {value}", setting.flag));
        }
    }
    let groups = by_source.into_iter().map(|(source, settings)| format!("{} ({source})", settings.join(", ")));
    Some(dotted(groups)).filter(|text| !text.is_empty())
}

/// Joins the parts that are not empty, with dots between them.
pub fn dotted(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ")
}
