//! The two lines that say what is going on: the activity above the composer, and the status below it.

use std::time::Duration;

use ratatui::style::Style;
use sconce_protocol::{Progress, Severity, Stage};

use super::attaching::Attaching;
use super::calling::Phase;
use super::loading::Load;
use super::replying::Reply;
use super::{Chat, DoublePress, Job, SPINNER_STEP};
use crate::PictureSource;
use crate::format::{self, bytes, count, dotted, listed, plural};
use crate::keymap::Action;
use crate::text::{Row, Span, fit, spread};
use crate::theme::ColorRole;

const SPINNER: [&str; 4] = ["◐ ", "◓ ", "◑ ", "◒ "];
const WIDEST_BAR: usize = 30;
/// A rate means little before this much time has passed.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(500);

/// The activity line: what is being done, its progress, and its figures.
struct Activity(String, Option<Progress>, String);

impl Activity {
    fn plain(doing: &str) -> Self {
        Self(doing.to_owned(), None, String::new())
    }
}

impl Chat {
    pub(super) fn activity_row(&self, width: usize) -> Option<Row> {
        let Activity(doing, progress, figures) = match (&self.job, self.incoming.front()) {
            (Some(job), _) => self.activity(job, width),
            (None, Some(PictureSource::Clipboard)) => Activity::plain("reading the clipboard"),
            (None, Some(PictureSource::Files(_))) => Activity::plain("reading"),
            (None, None) => return None,
        };
        let theme = self.transcript.theme();
        let (accent, muted) = (theme.style(ColorRole::Accent), theme.style(ColorRole::Muted));
        let frame = (self.now.as_millis() / SPINNER_STEP.as_millis()) as usize % SPINNER.len();
        let (mark, hint) = match self.job {
            _ if self.approval().is_some() => ("? ", "Esc shows it"),
            Some(Job::Persona | Job::Open | Job::Export | Job::Delete(_) | Job::Stop) => (SPINNER[frame], ""),
            _ => (SPINNER[frame], "Esc stop"),
        };
        let hint = Span::new(hint, muted);
        let mut spans = vec![Span::new(mark, accent), Span::new(doing + " ", Style::new()), Span::new(figures, muted)];
        let spare = width.saturating_sub(spans.iter().chain([&hint]).map(Span::width).sum::<usize>() + 3);
        if let Some(progress) = progress.filter(|progress| progress.total > 0 && spare >= 8) {
            let (done, left) = format::bar(progress.done as f64 / progress.total as f64, spare.min(WIDEST_BAR));
            spans.splice(2..2, [Span::new(done, accent), Span::new(left + " ", theme.style(ColorRole::Border))]);
        }
        Some(spread(&spans, &[hint], width))
    }

    fn activity(&self, job: &Job, width: usize) -> Activity {
        match job {
            Job::Load(load) => self.loading(load),
            Job::Reply(reply) => match &reply.phase {
                Phase::Writing => self.replying(reply),
                Phase::Starting => Activity("waiting for tools".to_owned(), None, listed(&self.tools.starting())),
                Phase::Previewing(_) => Activity::plain("checking the call"),
                Phase::Asking(_) => Activity::plain("a call waits for your answer"),
                Phase::Running { .. } if self.is_stopping => Activity::plain("stopping"),
                Phase::Running { name, since } => {
                    let name: String = name.chars().take(width / 2).collect();
                    Activity(
                        format!("running {name}"),
                        None,
                        format!("{} s", self.now.saturating_sub(*since).as_secs()),
                    )
                }
            },
            Job::Compact(job) => Activity("summarizing".to_owned(), job.progress, String::new()),
            Job::Attach(Attaching::Command(command)) => {
                Activity("running".to_owned(), None, command.chars().take(width / 2).collect())
            }
            Job::Attach(_) | Job::Reread | Job::Persona | Job::Schema { .. } => Activity::plain("reading"),
            Job::Count(_) => Activity::plain("counting tokens"),
            Job::FindSeeingModel => Activity::plain("looking for a model that can see"),
            Job::Open => Activity::plain("opening"),
            Job::Export => Activity::plain("exporting"),
            Job::Delete(_) => Activity::plain("deleting"),
            Job::Stop => Activity::plain("stopping"),
        }
    }

    fn loading(&self, load: &Load) -> Activity {
        if load.progress.is_some_and(|progress| progress.stage == Stage::PreparingGpu) {
            return Activity("preparing the GPU".to_owned(), None, "a first load compiles its kernels".to_owned());
        }
        if let Some(Progress { stage: Stage::Waiting, done, total }) = load.progress.filter(|it| it.done < it.total) {
            return Activity("waiting for the Hub".to_owned(), None, format!("it is busy for {} s more", total - done));
        }
        let is_quantizing = load.quantizing.is_some();
        let Some(progress @ Progress { stage: Stage::Downloading | Stage::Quantizing, done, total }) = load.progress
        else {
            let doing = if is_quantizing { "quantizing".to_owned() } else { format!("loading {}", load.info.label) };
            return Activity(doing, load.progress, String::new());
        };
        let (since, done_then) = load.first_seen.unwrap_or_default();
        let (time, gained) = (self.now.saturating_sub(since), done.saturating_sub(done_then));
        let mut figures = vec![format!("{} of {}", bytes(done), bytes(total))];
        if time >= SHORTEST_SAMPLE && gained > 0 {
            let rate = gained as f64 / time.as_secs_f64();
            let left = Duration::from_secs((total.saturating_sub(done) as f64 / rate).ceil() as u64);
            figures.extend([format!("{}/s", bytes(rate as u64)), format!("{} left", format::duration(left))]);
        }
        Activity(if is_quantizing { "quantizing" } else { "downloading" }.to_owned(), Some(progress), dotted(figures))
    }

    fn replying(&self, reply: &Reply) -> Activity {
        match (reply.first_piece, reply.progress) {
            (Some(first), _) => {
                let time = self.now.saturating_sub(first);
                let figures = dotted([format!("{} s", time.as_secs()), plural(reply.tokens(), "token")]);
                let doing = match (reply.is_reasoning, reply.is_calling) {
                    (true, _) => "reasoning",
                    (_, true) => "writing a call",
                    _ => "answering",
                };
                Activity(doing.to_owned(), None, figures)
            }
            // The tower reports no count until it is loaded.
            (None, Some(progress)) if progress.stage == Stage::ReadingPictures && progress.total > 0 => {
                Activity("reading pictures".to_owned(), Some(progress), format::percent(progress))
            }
            (None, Some(progress)) if progress.stage != Stage::ReadingPrompt => {
                Activity("loading the vision tower".to_owned(), Some(progress), String::new())
            }
            (None, Some(progress)) => {
                let (done, total) = (count(progress.done as usize), count(progress.total as usize));
                Activity(format!("reading prompt {done}/{total}"), Some(progress), String::new())
            }
            (None, None) if self.serving.as_ref().is_some_and(|serving| serving.requests > 0) => {
                Activity::plain("waiting for another program's request")
            }
            (None, None) => Activity::plain("waiting for the model"),
        }
    }

    /// The status line. When it is short of room it drops the hint first, and never the persona, the schema, the
    /// server or the count of warnings.
    pub(super) fn status_row(&self, width: usize) -> Row {
        let theme = self.transcript.theme();
        let muted = theme.style(ColorRole::Muted);
        if matches!(self.armed, Some((DoublePress::Interrupt, _))) {
            return fit(&[Span::new("Press Ctrl+C again to leave", theme.style(ColorRole::Warning))], width);
        }
        let separated = |text: String, style| [Span::new(" · ", muted), Span::new(text, style)];
        let warnings = [self.failed_servers(), self.warnings()].into_iter().flatten();
        let warnings: Vec<Span> = warnings.flat_map(|text| separated(text, theme.style(ColorRole::Warning))).collect();
        let schema = self.transcript.header().schema.as_ref().map(|schema| format!("schema {}", schema.name));
        let modes: Vec<String> = self.persona_label().into_iter().chain(schema).chain(self.serving_status()).collect();
        let mode =
            |text: &String| fit(&separated(text.clone(), theme.style(ColorRole::Code)), width / 2 / modes.len()).spans;
        let modes: Vec<Span> = modes.iter().flat_map(mode).collect();
        let room = width.saturating_sub(warnings.iter().chain(&modes).map(Span::width).sum());

        let label = self.model.as_ref().map_or("no model", |model| &model.info.label);
        let mut facts = self.facts();
        let mut row = loop {
            let mut spans = vec![Span::new(label, theme.style(ColorRole::Accent))];
            spans.extend(facts.iter().flat_map(|fact| separated(fact.clone(), muted)));
            if facts.is_empty() || spans.iter().map(Span::width).sum::<usize>() <= room {
                break fit(&spans, room);
            }
            facts.remove(0);
        };
        row.spans.extend(modes.into_iter().chain(warnings));
        let (action, words) =
            if self.composer.is_empty() { (Action::Help, "help") } else { (Action::Newline, "new line") };
        let key = self.keymap().label(action, self.shift_enter);
        spread(&row.spans, &[Span::new(if key.is_empty() { key } else { format!("{key} {words}") }, muted)], width)
    }

    /// The facts of the status line, with the least needed first.
    fn facts(&self) -> Vec<String> {
        let Some(model) = &self.model else { return Vec::new() };
        let settings = self.settings();
        let mut facts = vec![if model.info.server.is_some() { "server".to_owned() } else { model.place() }];
        if model.report.reasons || model.info.server.is_some() && settings.think.is_some() {
            let limits = [self.reasoning_effort().map(|effort| effort.to_string()), settings.think_budget.map(count)];
            let on = limits.into_iter().flatten().reduce(|effort, budget| format!("{effort} {budget}"));
            let on = on.unwrap_or_else(|| "on".to_owned());
            facts.push(format!("think {}", if self.is_thinking_on() { &on } else { "off" }));
        }
        facts.extend(self.tools_status());
        let replies = self.transcript.conversation().backwards().filter_map(|turn| turn.reply.as_ref());
        let mut sizes = replies.take(2).map(|reply| reply.usage.prompt_tokens + reply.usage.completion_tokens);
        let used = sizes.find(|tokens| *tokens > 0).unwrap_or(0);
        facts.push(match model.report.context {
            _ if self.compacted_at.is_some() && self.compacted_at == self.transcript.header().head => {
                "context compacted".to_owned()
            }
            0 => format!("context {}", count(used)),
            context => format!("context {}/{}", count(used.min(context)), count(context)),
        });
        facts.extend(self.read_ahead.status());
        facts
    }

    pub(super) fn warning_count(&self) -> usize {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.severity == Severity::Warning).count()
    }

    fn warnings(&self) -> Option<String> {
        let warnings = self.warning_count();
        (warnings > 0).then(|| format!("! {}", plural(warnings, "warning")))
    }
}
