//! One entry of the transcript, and how it looks.

use std::rc::Rc;

use ratatui::style::Style;
use sconce_protocol::{Diagnostic, Message, Role};
use sconce_session::{Conversation, Id, Turn};

use super::boundary::Boundary;
use super::reply::{self, Live};
use super::{AttachedCard, SummaryCard};
use crate::cards::{self, LoadedModel};
use crate::format::{self, count};
use crate::keymap::{Action, Keymap};
use crate::markdown::Markdown;
use crate::text::{Highlighter, MARGIN, READABLE_WIDTH, Sheet, Span, wrap};
use crate::theme::{ColorRole, Theme};
use crate::thumbnail;

/// A message with more lines shows only its first ones until it is unfolded.
const LONGEST_MESSAGE: usize = 20;
const FOLDED_MESSAGE: usize = 8;
/// A message with more bytes is folded too, even if it has few lines.
const LONGEST_MESSAGE_BYTES: usize = 20_000;
const FOLDED_MESSAGE_BYTES: usize = 1000;
/// The most columns and rows of a thumbnail.
const THUMBNAIL: (usize, usize) = (48, 10);

#[derive(Debug)]
pub(crate) enum Content {
    Turn(Id),
    Loaded(Box<LoadedModel>, Vec<Diagnostic>),
    /// What failed, and why.
    Refusal(String, Vec<Diagnostic>),
    Diagnostics(Vec<Diagnostic>),
    Note(String),
    /// A note, and the JSON that it introduces.
    Json(String, String),
    Summary(SummaryCard),
    Attached(AttachedCard),
    /// Each key of `/set`, its value, and what it is for.
    Settings(Vec<[String; 3]>),
}

/// All that a layout depends on, besides the content and the theme.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LayoutKey {
    pub width: usize,
    pub unfolded: bool,
    pub is_raw: bool,
    pub gap_above: bool,
    pub last_reply: bool,
    pub versions: usize,
    /// Whether the arrows switch this turn's versions from the composer.
    pub has_arrows: bool,
    pub names_model: bool,
    /// The rule under this turn, if the model's view begins there.
    pub boundary: Option<Boundary>,
}

pub(super) struct LayoutContext<'a> {
    pub conversation: &'a Conversation,
    pub theme: &'a Theme,
    pub keymap: &'a Keymap,
    pub shows_thumbnails: bool,
    /// The label of the loaded model, if it cannot see pictures.
    pub blind_model: Option<&'a str>,
    pub highlighter: &'a mut Highlighter,
    /// It is set while this block's reply is being written.
    pub live: Option<&'a mut Live>,
}

pub(super) struct Block {
    pub content: Content,
    /// Whether this block is unfolded. If unset, it follows the rest of the transcript.
    pub unfolded: Option<bool>,
    pub layout: Option<(LayoutKey, Sheet)>,
}

impl Block {
    pub fn new(content: Content) -> Self {
        Self { content, unfolded: None, layout: None }
    }

    pub fn turn(&self) -> Option<Id> {
        if let Content::Turn(id) = self.content { Some(id) } else { None }
    }

    pub fn forget_layout(&mut self) {
        self.layout = None;
    }

    pub fn sheet(&mut self, layout_key: LayoutKey, context: LayoutContext) -> &Sheet {
        self.layout.take_if(|(laid_for, _)| *laid_for != layout_key);
        &self.layout.get_or_insert_with(|| (layout_key, lay_out(&self.content, layout_key, context))).1
    }
}

/// A message's source, whatever is folded, and where its content begins in that.
pub(super) fn source_of(message: &Message) -> (String, usize) {
    let reasoning = message.reasoning_content.trim();
    let gap = if reasoning.is_empty() { "" } else { "\n\n" };
    (format!("{reasoning}{gap}{}", message.content), reasoning.len() + gap.len())
}

fn lay_out(content: &Content, layout_key: LayoutKey, context: LayoutContext) -> Sheet {
    let theme = context.theme;
    let mut sheet = Sheet::new(layout_key.width.min(READABLE_WIDTH));
    let fold_key = context.keymap.label(Action::Fold, false);
    let folded = (!layout_key.unfolded).then_some(fold_key.as_str());
    if layout_key.gap_above {
        sheet.blank();
    }
    match content {
        Content::Turn(id) => {
            if let Some(turn) = context.conversation.get(*id) {
                match turn.message.role {
                    Role::User => message(&mut sheet, turn, layout_key, &context),
                    Role::Assistant => reply::lay_out(&mut sheet, turn, layout_key, context),
                    Role::System | Role::Tool => note(&mut sheet, theme, &turn.message.content),
                }
            }
        }
        Content::Loaded(model, diagnostics) => {
            cards::load_report(&mut sheet, theme, model);
            cards::diagnostics(&mut sheet, theme, diagnostics, 2, folded);
        }
        Content::Refusal(what, diagnostics) => {
            sheet.text(Span::new("● ", theme.style(ColorRole::Error)), what, Style::new());
            cards::diagnostics(&mut sheet, theme, diagnostics, 2, folded);
        }
        Content::Settings(settings) => cards::settings(&mut sheet, theme, settings),
        Content::Diagnostics(diagnostics) => cards::diagnostics(&mut sheet, theme, diagnostics, 0, folded),
        Content::Note(text) => note(&mut sheet, theme, text),
        Content::Json(title, json) => {
            note(&mut sheet, theme, title);
            let (highlighter, width, offset) = (context.highlighter, layout_key.width, sheet.record(json));
            sheet.rows.extend(Markdown { theme, highlighter, width, offset, copy_labels: false }.render_json(json));
        }
        Content::Summary(card) => {
            let (highlighter, width) = (context.highlighter, layout_key.width);
            card.lay_out(&mut sheet, Markdown { theme, highlighter, width, offset: 0, copy_labels: false });
        }
        Content::Attached(card) => card.lay_out(&mut sheet, theme, layout_key.unfolded, &fold_key),
    }
    if let Some(boundary) = layout_key.boundary {
        boundary.lay_out(&mut sheet, theme);
    }
    sheet
}

fn note(sheet: &mut Sheet, theme: &Theme, text: &str) {
    let muted = theme.style(ColorRole::Muted);
    sheet.text(Span::new("○ ", muted), text, muted);
}

/// The label of a turn's version, with the keys that change it. It is empty for a turn with one version.
pub(super) fn version(turn: &Turn, layout_key: LayoutKey, conversation: &Conversation, keymap: &Keymap) -> String {
    let versions = conversation.versions(turn);
    let keys =
        if layout_key.has_arrows { "←→ switch".to_owned() } else { keymap.hint(Action::Browse, "←→ switch") };
    match versions.iter().position(|id| *id == turn.id) {
        Some(index) if versions.len() > 1 => format!("‹ {}/{} › {keys}", index + 1, versions.len()),
        _ => String::new(),
    }
}

fn message(sheet: &mut Sheet, turn: &Turn, layout_key: LayoutKey, context: &LayoutContext) {
    let (theme, first) = (context.theme, sheet.rows.len());
    let muted = theme.style(ColorRole::Muted);
    let text = &turn.message.content;
    let (shown, hidden) = if layout_key.unfolded { (text.as_str(), None) } else { fold(text) };
    let mut marker = Some(Span::new("› ", theme.style(ColorRole::Accent).bold()));
    // In a message without text, the first chip takes the marker.
    if let Some(marker) = marker.take_if(|_| !text.is_empty() || turn.attachments.is_empty()) {
        sheet.text(marker, shown.trim_end(), Style::new());
    }
    if let Some(hidden) = hidden {
        sheet.label(
            &[Span::new(format!("  ▸ {hidden}"), muted)],
            &[Span::new(context.keymap.label(Action::Fold, false), muted)],
        );
    }
    for chip in format::chips(&turn.attachments) {
        let chip = Span::new(chip, theme.style(ColorRole::Code));
        // A picture's chip ends in its tokens, which a narrow screen must not cut off.
        for mut row in wrap(&[chip], sheet.width - MARGIN) {
            row.spans.insert(0, marker.take().unwrap_or(Span::gap(MARGIN)));
            sheet.push(row);
        }
    }
    if context.shows_thumbnails {
        for (index, line) in thumbnail::lay_out(&turn.attachments, sheet.width, THUMBNAIL).into_iter().enumerate() {
            if index > 0 {
                sheet.blank();
            }
            sheet.rows.extend(line.into_iter().map(Rc::new));
        }
    }
    for row in &mut sheet.rows[first..] {
        Rc::make_mut(row).fill = theme.style(ColorRole::Surface);
    }
    let is_lost = turn.pictures().any(|picture| picture.file().is_none());
    let unseen = match (context.blind_model, turn.pictures().count()) {
        (Some(model), 1) => format!("{model} does not see this picture."),
        (Some(model), 2..) => format!("{model} does not see these pictures."),
        _ if is_lost => "The model does not see a lost picture. Attach its file again.".to_owned(),
        _ => String::new(),
    };
    if !unseen.is_empty() {
        let warning = theme.style(ColorRole::Warning);
        sheet.label(&[Span::new("  ! ", warning.bold()), Span::new(unseen, warning)], &[]);
    }
    let marks = [
        version(turn, layout_key, context.conversation, context.keymap),
        if turn.pinned { "pinned" } else { "" }.to_owned(),
    ];
    sheet.dotted(MARGIN, marks.into_iter().map(|mark| Span::new(mark, muted)), muted);
}

/// Returns the part of a folded message that shows, and a label such as `32 more lines` for the rest.
fn fold(text: &str) -> (&str, Option<String>) {
    let (lines, first_lines) =
        (text.lines().count(), text.split_inclusive('\n').take(FOLDED_MESSAGE).map(str::len).sum());
    let end = if lines > LONGEST_MESSAGE { first_lines } else { text.len() };
    if end > LONGEST_MESSAGE_BYTES {
        let (shown, hidden) = text.split_at(text.floor_char_boundary(FOLDED_MESSAGE_BYTES));
        return (shown, Some(format!("{} more characters", count(hidden.chars().count()))));
    }
    (&text[..end], (end < text.len()).then(|| format!("{} more lines", count(lines - FOLDED_MESSAGE))))
}
