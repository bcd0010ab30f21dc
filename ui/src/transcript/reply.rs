//! How a reply looks: its rounds of calls, its reasoning, its answer and its footer.

use std::rc::Rc;

use ratatui::style::Style;
use sconce_protocol::{Code, FinishReason, Limit, Message, Usage};
use sconce_session::{Id, ReplyMetadata, Turn};

use super::block::{LayoutContext, LayoutKey, source_of, version};
use super::calls::{CallStyle, Standing};
use crate::cards;
use crate::format::{self, count, dotted, plural};
use crate::keymap::Action;
use crate::markdown::{Markdown, SettledLayout};
use crate::text::{Row, Sheet, Span, wrap};
use crate::theme::{ColorRole, Theme};

/// The rows of reasoning that show while it streams.
const REASONING_TAIL: usize = 4;

/// What the transcript knows of the reply that is being written, besides its turn.
#[derive(Default)]
pub(crate) struct Live {
    pub(super) id: Id,
    /// What the model has written of a call that it has not ended.
    pub call_text: String,
    /// Whether the last call that was started is still running.
    pub is_call_running: bool,
    settled: SettledLayout,
    /// The sheet up to the end of the rounds, which the next tokens do not change.
    rounds: Option<(RoundsKey, Sheet)>,
}

/// A layout's key, the number of rounds, the number of results in the last one, and whether a call is running.
type RoundsKey = (LayoutKey, usize, usize, bool);

impl Live {
    pub(super) fn new(id: Id) -> Self {
        Self { id, ..Self::default() }
    }

    pub(super) fn forget_layout(&mut self) {
        (self.settled, self.rounds) = Default::default();
    }
}

/// How the text of a message is drawn.
enum Answer<'a> {
    Markdown,
    Streaming(&'a mut SettledLayout),
    Json,
}

pub(super) fn lay_out(sheet: &mut Sheet, turn: &Turn, layout_key: LayoutKey, mut context: LayoutContext) {
    let (theme, keymap) = (context.theme, context.keymap);
    let fold_key = keymap.label(Action::Fold, false);
    let calls = CallStyle { theme, unfolded: layout_key.unfolded, fold_key: &fold_key };
    let no_metadata = ReplyMetadata::default();
    let metadata = turn.reply.as_ref().unwrap_or(&no_metadata);
    let mut live = context.live.take();
    let is_live = live.is_some();

    let is_running = live.as_ref().is_some_and(|live| live.is_call_running);
    let key = (layout_key, turn.rounds.len(), turn.rounds.last().map_or(0, |round| round.results.len()), is_running);
    match live.as_mut().map(|live| &mut live.rounds) {
        Some(Some((laid_for, laid))) if *laid_for == key => sheet.clone_from(laid),
        kept => {
            rounds(sheet, turn, layout_key, &mut context, &calls, is_live.then_some(is_running));
            if let Some(kept) = kept {
                *kept = Some((key, sheet.clone()));
            }
        }
    }

    let has_call = !turn.message.tool_calls.is_empty() || live.as_ref().is_some_and(|it| !it.call_text.is_empty());
    let is_thinking = is_live && turn.message.content.is_empty() && !has_call;
    let answer = match &mut live {
        _ if metadata.schema.is_some() => Answer::Json,
        Some(live) => Answer::Streaming(&mut live.settled),
        None => Answer::Markdown,
    };
    message(sheet, &turn.message, (!is_thinking).then_some(&metadata.usage), answer, layout_key, &mut context);
    for call in &turn.message.tool_calls {
        part(sheet);
        calls.call(sheet, call, if is_live { Standing::Waiting } else { Standing::NotRun });
    }
    if let Some(live) = live.filter(|live| !live.call_text.is_empty()) {
        part(sheet);
        calls.streaming(sheet, &live.call_text);
    }
    for broken in &metadata.broken_calls {
        part(sheet);
        calls.broken(sheet, broken, metadata.diagnostics.iter().all(|it| it.code != Code::CallBroken));
    }

    if !is_live {
        let author = turn.author().filter(|_| layout_key.names_model).unwrap_or_default();
        let version = version(turn, layout_key, context.conversation, keymap);
        footer(sheet, theme, metadata, version, author, layout_key.unfolded);
        let muted = theme.style(ColorRole::Muted);
        // The user asked for max-tokens, so it gets no warning. A warning names any other limit.
        if metadata.finish_reason == Some(FinishReason::Length) && metadata.usage.cut_by == Some(Limit::MaxTokens) {
            let remedy =
                if layout_key.last_reply { " /continue goes on, and /set max-tokens N changes the limit." } else { "" };
            sheet.text(Span::gap(2), &format!("Cut by max-tokens.{remedy}"), muted);
        }
    }
    cards::diagnostics(sheet, theme, &metadata.diagnostics, 2, (!layout_key.unfolded).then_some(&fold_key));
}

/// Adds the rounds. `is_running` is set for a reply that goes on, and says whether its last started call is running.
fn rounds(
    sheet: &mut Sheet,
    turn: &Turn,
    layout_key: LayoutKey,
    context: &mut LayoutContext,
    calls: &CallStyle,
    is_running: Option<bool>,
) {
    // `/copy code` counts only the blocks of the answer.
    let layout_key = LayoutKey { last_reply: false, ..layout_key };
    for (number, round) in (1..).zip(&turn.rounds) {
        message(sheet, &round.message, Some(&round.usage), Answer::Markdown, layout_key, context);
        let is_open = number == turn.rounds.len() && is_running.is_some();
        for (place, (call, result)) in (1..).zip(round.calls()) {
            let standing = match result {
                Some(_) if is_open && is_running == Some(true) && place == round.results.len() => Standing::Running,
                Some(result) => Standing::Ended(result),
                None if is_open && turn.pending_call().is_some() => Standing::Waiting,
                None => Standing::NotRun,
            };
            if place == 1 || layout_key.unfolded {
                part(sheet);
            }
            calls.call(sheet, call, standing);
        }
    }
}

/// Leaves a blank row before the next part of a reply, unless it is the first.
fn part(sheet: &mut Sheet) {
    if sheet.rows.last().is_some_and(|row| !row.spans.is_empty()) {
        sheet.blank();
    }
}

/// Adds a message's reasoning and text. `usage` is unset while the model is still reasoning.
fn message(
    sheet: &mut Sheet,
    message: &Message,
    usage: Option<&Usage>,
    answer: Answer,
    layout_key: LayoutKey,
    context: &mut LayoutContext,
) {
    let (theme, keymap) = (context.theme, context.keymap);
    let (source, text_at) = source_of(message);
    let start = sheet.record(&source);
    let (thought, text) = (source[..text_at].trim_end(), &source[text_at..]);
    if !thought.is_empty() {
        let (title, hint) = match usage {
            Some(usage) => (thought_for(usage), keymap.label(Action::Fold, false)),
            None => ("Thinking…".to_owned(), keymap.hint(Action::Think, "answer now")),
        };
        let open = usage.is_none() || layout_key.unfolded;
        let (marker, muted) = (if open { "▾ " } else { "▸ " }, theme.style(ColorRole::Muted));
        part(sheet);
        sheet.label(
            &[Span::new(marker, theme.style(ColorRole::Accent)), Span::new(title, muted)],
            &[Span::new(hint, muted)],
        );
        if open {
            reasoning(sheet, theme, thought, start, layout_key.unfolded);
        }
    }
    if !text.is_empty() {
        part(sheet);
    }
    let (offset, width) = (start + text_at, layout_key.width);
    let mut markdown =
        Markdown { theme, highlighter: context.highlighter, width, offset, copy_labels: layout_key.last_reply };
    sheet.rows.extend(match answer {
        _ if layout_key.is_raw => raw_rows(text, offset, width),
        Answer::Json => markdown.render_json(text),
        Answer::Streaming(settled) => markdown.render_streaming(text, settled),
        Answer::Markdown => markdown.render(text),
    });
}

fn raw_rows(text: &str, mut offset: usize, width: usize) -> Vec<Rc<Row>> {
    let mut rows = Vec::new();
    for line in text.split_inclusive('\n') {
        let span = Span::verbatim(line.lines().next().unwrap_or_default(), Style::new(), offset);
        rows.extend(wrap(&[span], width).into_iter().map(Rc::new));
        offset += line.len();
    }
    rows
}

fn thought_for(usage: &Usage) -> String {
    let time = usage.reasoning_time;
    dotted([
        if time.is_zero() { "Thought".to_owned() } else { format!("Thought for {}", format::duration(time)) },
        if usage.reasoning_tokens == 0 { String::new() } else { plural(usage.reasoning_tokens, "token") },
        if usage.reasoning_cut_short { "cut short" } else { "" }.to_owned(),
    ])
}

/// Shows all of the reasoning if `unfolded`, and otherwise its last rows. It starts at `offset` in the sheet's source.
fn reasoning(sheet: &mut Sheet, theme: &Theme, text: &str, offset: usize, unfolded: bool) {
    let muted = theme.style(ColorRole::Muted);
    let mut start = offset + text.len();
    let mut lines: Vec<Vec<Row>> = Vec::new();
    for line in text.split_inclusive('\n').rev() {
        start -= line.len();
        if !unfolded && lines.len() == REASONING_TAIL {
            break;
        }
        if unfolded || !line.trim().is_empty() {
            let span = Span::verbatim(line.trim_end(), muted.italic(), start);
            lines.push(wrap(&[span], sheet.width.saturating_sub(2)));
        }
    }
    let rows: Vec<Row> = lines.into_iter().rev().flatten().collect();
    let hidden = if unfolded { 0 } else { rows.len().saturating_sub(REASONING_TAIL) };
    for mut row in rows.into_iter().skip(hidden) {
        row.spans.insert(0, Span::new("│ ", theme.style(ColorRole::Border)));
        sheet.push(row);
    }
}

/// Adds the line under a reply. Its figures, but for the speed, show only if it is `unfolded`.
fn footer(sheet: &mut Sheet, theme: &Theme, metadata: &ReplyMetadata, version: String, author: String, unfolded: bool) {
    let (usage, ending) = (&metadata.usage, format::ending(metadata.finish_reason));
    let mut figures = vec![format::generation_rate(usage).unwrap_or_default()];
    if unfolded && !usage.prompt_time.is_zero() {
        figures.push(format!("first token {}", format::duration(usage.prompt_time)));
    }
    if unfolded && usage.prompt_tokens > 0 {
        figures.push(format!("prompt {} ({} cached)", count(usage.prompt_tokens), count(usage.cached_tokens)));
        figures.push(format!("reply {}", count(usage.completion_tokens)));
    }
    let muted = theme.style(ColorRole::Muted);
    let parts = [(version, muted), (author, muted), (ending.to_owned(), theme.style(ColorRole::Warning))];
    let parts = parts.into_iter().chain(figures.into_iter().map(|figure| (figure, muted)));
    sheet.dotted(2, parts.map(|(text, style)| Span::new(text, style)), muted);
}
