//! Puts the screen together.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Style;
use unicode_width::UnicodeWidthStr;

use super::approval::approval_of;
use super::focus::{Focus, Question};
use super::seeing::has_pictures;
use super::{Chat, Flash};
use crate::format::{bytes, chips, count, dotted, plural};
use crate::keymap::Action;
use crate::pages::{self, Page, Topic, field_row, list_row, rule, titled_rule, verdict_span};
use crate::text::{Row, Sheet, Span};
use crate::theme::ColorRole;
use crate::{Placement, cards, thumbnail};

const SMALLEST: (u16, u16) = (40, 10);
const MAX_CANDIDATES: usize = 8;
const MAX_QUEUED_ROWS: usize = 3;
const MAX_CHIP_ROWS: usize = 3;
/// The most columns and rows of a thumbnail in the composer, and the rows of the smallest screen that shows one.
const THUMBNAIL: (usize, usize) = (24, 4);
const ROWS_FOR_THUMBNAILS: usize = 24;
/// On a screen with fewer rows, the question about a long call covers the whole transcript.
const ROWS_FOR_TRANSCRIPT: usize = 20;

/// The rows under the transcript.
struct Panel {
    sheet: Sheet,
    /// The cursor's place: a column, and a row of the sheet.
    cursor: Option<(usize, usize)>,
}

impl Chat {
    /// Draws a frame, and returns where its pictures go. It changes nothing but what is cached about the layout.
    pub fn draw(&mut self, frame: &mut Frame) -> Vec<Placement> {
        let area = frame.area();
        frame.buffer_mut().set_style(area, self.transcript.theme().base());
        let (width, height) = (usize::from(area.width), usize::from(area.height));
        let is_too_small = area.width < SMALLEST.0 || area.height < SMALLEST.1;
        if is_too_small || self.shown_approval().is_none() {
            self.disarm_approval();
        }
        if is_too_small {
            let mut sheet = Sheet::new(width);
            let request = format!("sconce needs more room: at least {}×{}.", SMALLEST.0, SMALLEST.1);
            sheet.text(Span::default(), &request, Style::new());
            return pages::paint(frame, area, &sheet, None);
        }
        if let Some(mut page) = self.page(width, height) {
            if let Some(Flash::Error(problem)) = &self.flash {
                page.problem = Some(problem.clone());
            } else if self.approval().is_some() {
                page.problem = Some("A call waits for your answer. Esc shows it.".to_owned());
            }
            return page.draw(frame, self.transcript.theme());
        }

        self.composer_width = width - 3;
        let mut panel = Panel { sheet: Sheet::new(width), cursor: None };
        self.above_input(&mut panel.sheet, height);
        let mut top_rule = panel.sheet.rows.len();
        panel.sheet.blank();
        self.input(&mut panel, height);
        panel.sheet.push(rule(self.transcript.theme(), width));
        self.below_input(&mut panel.sheet, height);
        if let Some(question) = self.open_compiler_question() {
            question.note_frame();
        }
        top_rule += self.add_approval(&mut panel, height);

        let split = area.height.saturating_sub(panel.sheet.rows.len().min(height) as u16);
        let browsed = if let Focus::Browse(block) = self.focus { Some(block) } else { None };
        let matches = if let Focus::Find(matches) = &self.focus { Some(matches) } else { None };
        let mut placements = self.transcript.draw(frame.buffer_mut(), Rect { height: split, ..area }, browsed, matches);
        panel.sheet.rows[top_rule] = self.top_rule(width).into();
        let panel_area = Rect { y: area.y + split, height: area.height - split, ..area };
        placements.extend(pages::paint(frame, panel_area, &panel.sheet, panel.cursor));
        placements
    }

    /// Puts the question about a call at the top of the panel, in the room that is left. Returns the number of its rows.
    fn add_approval(&mut self, panel: &mut Panel, height: usize) -> usize {
        let is_shown = self.shown_approval().is_some();
        let Some(approval) = approval_of(&mut self.job).filter(|_| is_shown) else { return 0 };
        // Where there is room, the end of the transcript stays in view, with a blank row under it.
        let kept = if height < ROWS_FOR_TRANSCRIPT { 0 } else { height / 6 };
        let room = height.saturating_sub(panel.sheet.rows.len() + kept);
        let mut rows = approval.rows(self.transcript.theme(), (panel.sheet.width, height), room).rows;
        if kept > 0 {
            rows.insert(0, Default::default());
        }
        let added = rows.len();
        panel.sheet.rows.splice(..0, rows);
        panel.cursor = panel.cursor.map(|(column, line)| (column, line + added));
        added
    }

    fn page(&mut self, width: usize, height: usize) -> Option<Page> {
        let inability = self.tool_inability();
        let (theme, model) = (self.transcript.theme(), self.model.as_ref());
        Some(match &mut self.focus {
            Focus::Picker(picker) => picker.page(theme, width, model, &self.transcript.header().settings),
            Focus::Resume(resume) => resume.page(theme, width, self.now, self.transcript.header().id),
            Focus::Themes(index) => {
                pages::themes(&theme.clone(), &mut self.transcript.highlighter, width, &self.themes, *index)
            }
            Focus::Tokens(cursor) => self.last_reply.as_ref()?.tokens_page(theme, width, *cursor),
            Focus::Compare(comparison) => {
                let (theme, highlighter, conversation) = self.transcript.parts();
                comparison.page(theme, highlighter, conversation, (width, height))
            }
            Focus::Code(list) => list.page(theme, width),
            Focus::Attachments(list) => {
                let sent = list.turn.and_then(|id| self.transcript.conversation().get(id));
                let files = sent.map_or(&self.attachments, |turn| &turn.attachments);
                list.page(theme, width, height, files, self.transcript.shows_thumbnails)
            }
            Focus::Tools(list) => list.page(theme, width, height, &self.tools.facts(inability)),
            Focus::Pager(pager) => {
                let body = match pager.topic {
                    Topic::Help => pages::help(theme, width, &self.transcript.keymap, self.shift_enter),
                    Topic::Diagnostics => pages::diagnostics(theme, width, model, &self.diagnostics),
                    Topic::Why => self.last_reply.as_ref()?.why(theme, width, &self.transcript.keymap),
                };
                pager.page(body, height)
            }
            _ => return None,
        })
    }

    fn above_input(&self, sheet: &mut Sheet, height: usize) {
        let muted = self.transcript.theme().style(ColorRole::Muted);
        if self.shown_approval().is_none() {
            sheet.push(self.activity_row(sheet.width).unwrap_or_default());
        }
        let shown = MAX_QUEUED_ROWS.min(height / 8);
        for (index, typed) in self.queue.iter().enumerate().take(shown) {
            let more = if index + 1 == shown { self.queue.len() - shown } else { 0 };
            let label = if more > 0 { format!("  queued, and {more} more › ") } else { "  queued › ".to_owned() };
            let first_line: String = typed.chars().take(sheet.width).take_while(|c| *c != '\n').collect();
            let first_line = if typed.is_empty() { "the attachments" } else { &first_line };
            sheet.label(&[Span::new(label, muted), Span::new(first_line, muted.italic())], &[]);
        }
    }

    /// The rule above the composer, which says what is being edited and what is out of sight.
    fn top_rule(&mut self, width: usize) -> Row {
        let right = match self.transcript.unseen_rows() {
            None => String::new(),
            Some(0) => format!(" ↓ {} ", self.keymap().label(Action::Bottom, false)),
            Some(rows) => format!(" ↓ {} ", plural(rows, "new line")),
        };
        let left = match self.editing {
            _ if self.composer.is_shell_command() => " runs in your shell, and attaches the output ",
            Some(_) => " editing · Esc cancels ",
            None => "",
        };
        let theme = self.transcript.theme();
        let accent = theme.style(ColorRole::Accent);
        titled_rule(theme, Span::new(left, accent), Span::new(right, accent), width)
    }

    fn input(&self, panel: &mut Panel, height: usize) {
        let theme = self.transcript.theme();
        let (sheet, muted) = (&mut panel.sheet, theme.style(ColorRole::Muted));
        match &self.focus {
            Focus::Ask(question) => {
                self.question(sheet, question);
                if matches!(question, Question::Compiler(_)) && !self.composer.is_empty() {
                    self.composer(panel, height);
                }
            }
            Focus::Browse(_) => {
                let mut row = pages::keys_row(theme, "↑↓ move · Enter fold · ←→ versions · Esc back", sheet.width);
                row.spans.insert(0, Span::new("› Browsing the transcript  ", muted));
                sheet.label(&row.spans, &[]);
            }
            Focus::Find(matches) => {
                let place = format!("{} of {}", count(matches.current + 1), count(matches.places.len()));
                sheet.label(
                    &[Span::new("find › ", muted), Span::new(&matches.query, Style::new())],
                    &[Span::new(place, muted)],
                );
            }
            Focus::PromptSearch { query, skipped } => {
                let found = self.prompts.matching(query.text()).nth(*skipped);
                let (text, style) = found.map_or(("No earlier prompt holds that.", muted), |text| (text, Style::new()));
                let words = text.split_whitespace().flat_map(|word| word.chars().chain([' ']));
                let words: String = words.take(sheet.width).collect();
                sheet.label(&[Span::gap(2), Span::new(words, style)], &[]);
                let (row, column) = field_row(theme, query, "Search earlier prompts", sheet.width);
                panel.cursor = Some((column, sheet.rows.len()));
                sheet.push(row);
            }
            _ => self.composer(panel, height),
        }
    }

    /// Adds the chips of the draft's attachments, and the thumbnails that fit in one line.
    fn draft_attachments(&self, sheet: &mut Sheet, height: usize) {
        let theme = self.transcript.theme();
        let mut lines: Vec<String> = Vec::new();
        for chip in chips(&self.attachments) {
            let is_last = lines.len() >= MAX_CHIP_ROWS.min(height / 8);
            match lines.last_mut() {
                Some(line) if is_last || 3 + line.width() + chip.width() <= sheet.width => *line += &format!(" {chip}"),
                _ => lines.push(chip),
            }
        }
        let removes = if self.composer.is_empty() { "Backspace removes" } else { "" };
        for (number, line) in (1..).zip(&lines) {
            let hint = dotted([self.keymap().hint(Action::Run("/attachments"), "opens"), removes.to_owned()]);
            let hint = (number == lines.len()).then(|| Span::new(hint, theme.style(ColorRole::Muted)));
            sheet.label(&[Span::gap(2), Span::new(line, theme.style(ColorRole::Code))], hint.as_slice());
        }
        if self.transcript.shows_thumbnails && height >= ROWS_FOR_THUMBNAILS {
            let first_line = thumbnail::lay_out(&self.attachments, sheet.width, THUMBNAIL).into_iter().next();
            sheet.rows.extend(first_line.into_iter().flatten().map(Into::into));
        }
        if let Some(problem) = self.blindness().filter(|_| has_pictures(&self.attachments)) {
            let warning = theme.style(ColorRole::Warning);
            sheet.label(&[Span::new("  ! ", warning.bold()), Span::new(problem, warning)], &[]);
        }
    }

    fn composer(&self, panel: &mut Panel, height: usize) {
        let theme = self.transcript.theme();
        let (sheet, chip, muted) = (&mut panel.sheet, theme.style(ColorRole::Code), theme.style(ColorRole::Muted));
        self.draft_attachments(sheet, height);
        let mut layout = self.composer.lay_out(self.composer_width, chip);
        if self.composer.is_empty() {
            let placeholder = match (&self.job, &self.model) {
                _ if self.approval().is_some() => "Answer, or type the next message",
                (Some(_), _) => {
                    &format!("Type the next message; {} queues it", self.keymap().label(Action::Send, false))
                }
                (None, None) => "Choose a model with /model",
                (None, Some(_)) if has_pictures(&self.attachments) => "Send a message with this, or send it alone",
                (None, Some(_)) if self.composer_width < 64 => "Send a message, or / for commands",
                (None, Some(_)) => "Send a message, or / for commands, @ for files, ! for the shell",
            };
            layout.rows = vec![Row::new(vec![Span::new(placeholder, muted)])];
        }
        let (total, shown) = (layout.rows.len(), layout.rows.len().min(height / 3));
        let first = layout.line.saturating_sub(shown / 2).min(total - shown);
        panel.cursor = Some((layout.column + 2, sheet.rows.len() + layout.line - first));
        for (index, mut row) in layout.rows.into_iter().enumerate().skip(first).take(shown) {
            let marker = match index {
                0 => Span::new("› ", theme.style(ColorRole::Accent).bold()),
                _ if index == first => Span::new("↑ ", muted),
                _ if index + 1 == first + shown && index + 1 < total => Span::new("↓ ", muted),
                _ => Span::gap(2),
            };
            row.spans.insert(0, marker);
            sheet.push(row);
        }
    }

    fn question(&self, sheet: &mut Sheet, question: &Question) {
        let theme = self.transcript.theme();
        let text = match question {
            Question::Download(entry, load) if load.for_projector => {
                format!("To see pictures, {} needs its mmproj file. Download it from {}?", load.info.label, entry.name)
            }
            Question::Compiler(question) => question.text(),
            Question::Switch { problem, name } => format!("{problem} Switch to {name}, which can?"),
            Question::Download(entry, _) => format!("Download {}?", entry.name),
            Question::Overwrite(path) | Question::OverwriteCode(crate::CodeFile { path, .. }) => {
                format!("{path} exists. Overwrite it?")
            }
            Question::Delete(deletion) => format!("Delete “{}” for good?", deletion.title),
            Question::Attach(typed) => format!("{} is a file. Attach it?", typed.trim()),
        };
        sheet.text(Span::new("? ", theme.style(ColorRole::Accent).bold()), &text, Style::new().bold());
        if let Question::Compiler(question) = question {
            question.draw(sheet, theme);
        }
        if let Question::Download(entry, _) = question {
            let facts = dotted([entry.bytes.map(bytes).unwrap_or_default(), entry.format.clone(), entry.about.clone()]);
            let facts = [Span::new(facts, Style::new()), verdict_span(theme, entry.verdict)];
            sheet.dotted(2, facts.into_iter(), theme.style(ColorRole::Muted));
        }
    }

    fn below_input(&self, sheet: &mut Sheet, height: usize) {
        let theme = self.transcript.theme();
        match &self.flash {
            Some(Flash::Info(text)) => sheet.text(Span::new("● ", theme.style(ColorRole::Success)), text, Style::new()),
            Some(Flash::Error(text)) => {
                let shown: String = text.chars().take(2 * sheet.width).collect();
                sheet.text(
                    Span::new("× ", theme.style(ColorRole::Error).bold()),
                    &shown,
                    theme.style(ColorRole::Error),
                );
            }
            None if matches!(self.focus, Focus::Composer) => self.completions(sheet, MAX_CANDIDATES.min(height / 3)),
            None => {}
        }
        let keys = match &self.focus {
            Focus::Ask(Question::Download(_, load)) if load.for_projector && load.then_retry => {
                "Enter download · Esc answer without the pictures"
            }
            Focus::Ask(Question::Download(..)) => "Enter download · Esc cancel",
            Focus::Ask(Question::Overwrite(_) | Question::OverwriteCode(_)) => "Enter overwrite · Esc cancel",
            Focus::Ask(Question::Compiler(question)) if !question.is_ready() => "Esc not now",
            Focus::Ask(Question::Compiler(_)) if self.composer.is_empty() => "↑↓ choose · Enter confirm · Esc not now",
            Focus::Ask(Question::Compiler(_)) => "Tab choose · Enter confirm · Esc not now",
            Focus::Ask(Question::Delete(_)) => "Enter delete · Esc cancel",
            Focus::Ask(Question::Attach(_)) => "Enter attach · Esc keep as text",
            Focus::Ask(Question::Switch { .. }) => "Enter switch and send · Esc keep the message",
            Focus::Browse(_) => "y copy · c code · e edit · p pin · f fork · v compare · o attachments",
            Focus::Find(_) => "↑ earlier · ↓ later · Esc close",
            Focus::PromptSearch { .. } => {
                &dotted([self.keymap().hint(Action::SearchPrompts, "earlier"), "Enter take · Esc close".to_owned()])
            }
            Focus::Composer if self.flash.is_none() && !self.candidates().is_empty() => {
                "↑↓ choose · Tab complete · Esc close"
            }
            _ => match self.shown_approval().filter(|approval| approval.is_ready()) {
                Some(approval) => approval.keys(sheet.width),
                None => return sheet.push(self.status_row(sheet.width)),
            },
        };
        sheet.push(pages::keys_row(theme, keys, sheet.width));
    }

    fn completions(&self, sheet: &mut Sheet, most: usize) {
        let theme = self.transcript.theme();
        let (candidates, chosen) = (self.candidates(), self.candidate_for_enter());
        let first = (chosen.unwrap_or(0) + 1).saturating_sub(most);
        let widest = candidates.iter().map(|candidate| candidate.label.chars().count()).max().unwrap_or(0);
        let has_values = candidates.iter().any(|candidate| !candidate.value.is_empty());
        for (index, candidate) in candidates.iter().enumerate().skip(first).take(most) {
            let label = Span::new(format!("{:<widest$}  ", candidate.label), Style::new());
            let about = Span::new(&candidate.about, theme.style(ColorRole::Muted));
            let value = if has_values { cards::setting_value(theme, &candidate.value) } else { Vec::new() };
            let spans = [vec![label], value, vec![about]].concat();
            sheet.push(list_row(theme, spans, chosen == Some(index), sheet.width));
        }
    }
}
