//! Spells times, rates and bars for the screen. The spellings that the commands share come from the session layer.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use sconce_protocol::{FinishReason, Progress, Usage};
use sconce_session::Attachment;
pub(crate) use sconce_session::format::{
    adapter, blindness, bytes, count, device, division, dotted, listed, on_cpu, plural, sampling, vision,
};

pub(crate) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 if duration.as_millis() < 100 => format!("{} ms", duration.as_millis()),
        0..10 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds} s"),
        seconds @ 60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

/// A picture's name without its folders, which for a dropped screenshot would fill the line. Any other name is whole.
pub(crate) fn short_name(file: &Attachment) -> &str {
    let name = Path::new(&file.name).file_name().and_then(OsStr::to_str);
    name.filter(|_| file.picture.is_some()).unwrap_or(&file.name)
}

/// The chips of attachments, in which pictures have their short names.
pub(crate) fn chips(files: &[Attachment]) -> Vec<String> {
    let chip = |group: &[Attachment]| match group {
        [file] if file.picture.is_some() => format!("[{} · {}]", short_name(file), file.size()),
        _ => Attachment::chips(group).concat(),
    };
    files.chunk_by(Attachment::is_grouped_with).map(chip).collect()
}

/// Spells an age, as `3 hours ago`.
pub(crate) fn age(seconds: i64) -> String {
    let units = [(365 * 86_400, "year"), (30 * 86_400, "month"), (86_400, "day"), (3600, "hour"), (60, "minute")];
    match units.into_iter().find(|(length, _)| seconds >= *length) {
        Some((length, unit)) => format!("{} ago", plural((seconds / length) as usize, unit)),
        None => "just now".to_owned(),
    }
}

/// Spells a rate in tokens a second, unless no time was measured.
pub(crate) fn rate(tokens: usize, time: Duration) -> Option<String> {
    (tokens > 0 && !time.is_zero()).then(|| format!("{:.1} tok/s", tokens as f64 / time.as_secs_f64()))
}

/// Spells the rate of generation. The first token comes with the prompt, so it does not count.
pub(crate) fn generation_rate(usage: &Usage) -> Option<String> {
    rate(usage.completion_tokens.saturating_sub(1), usage.generation_time)
}

/// The mark of a reply that did not finish. It is empty for one that did.
pub(crate) fn ending(finish_reason: Option<FinishReason>) -> &'static str {
    match finish_reason {
        Some(FinishReason::Stop | FinishReason::ToolCalls) => "",
        Some(FinishReason::Length) => "length",
        Some(FinishReason::Cancelled) => "stopped",
        Some(FinishReason::Error) => "failed",
        None => "interrupted",
    }
}

pub(crate) fn percent(progress: Progress) -> String {
    format!("{}%", 100 * progress.done / progress.total.max(1))
}

/// The filled and the empty part of a progress bar.
pub(crate) fn bar(share: f64, width: usize) -> (String, String) {
    let filled = ((share * width as f64).round() as usize).min(width);
    ("━".repeat(filled), "─".repeat(width - filled))
}
