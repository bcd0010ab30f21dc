//! The question before a call: its keys, and how it looks.
//!
//! It comes up at any moment, so no single key answers it. The user chooses, sees the choice, and presses Enter. Choosing
//! works only once the question has been on screen for a pause without keys, and all other keys go to the draft.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::style::Style;
use sconce_protocol::ToolCall;
use sconce_session::CallPreview;

use super::calling::Phase;
use super::focus::Focus;
use super::readiness::Readiness;
use super::{Chat, Flash, Job};
use crate::editor::typed_char;
use crate::format::count;
use crate::keymap::Action;
use crate::pages::{list_row, titled_rule};
use crate::text::{Row, Sheet, Span, fit, spelled_out, wrap};
use crate::theme::{ColorRole, Theme};
use crate::{Time, arguments};

/// A screen with fewer rows has the choices side by side.
const ROWS_FOR_LIST: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    Once,
    Always,
    No,
}

/// Each answer with the words that choose it, in the order of the list.
const ANSWERS: [(Answer, &str); 3] = [(Answer::Once, "yes"), (Answer::Always, "always"), (Answer::No, "no")];

pub(super) struct Approval {
    pub call: ToolCall,
    pub preview: CallPreview,
    /// The command or address of the tool's server.
    origin: String,
    readiness: Readiness,
    /// The index of the chosen answer, and of the one that the last frame showed as chosen.
    chosen: Option<usize>,
    drawn_choice: Option<usize>,
    /// Whether the draft was begun as an answer, while the question was ready.
    owns_draft: bool,
    /// The call's rows, and the theme that they were laid out in.
    body: Option<(String, Sheet)>,
    /// The first of those rows in view, and how many were in view in the last frame.
    top: usize,
    shown: usize,
}

/// The index of the answer that a text names by its letter or its word.
fn answer_in(text: &str) -> Option<usize> {
    ANSWERS.iter().position(|(_, word)| text.eq_ignore_ascii_case(word) || text.eq_ignore_ascii_case(&word[..1]))
}

fn starts_answer(text: &str) -> bool {
    ANSWERS.iter().any(|(_, word)| word.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text)))
}

impl Approval {
    pub fn new(call: ToolCall, preview: CallPreview, origin: String) -> Self {
        Self {
            call,
            preview,
            origin,
            readiness: Readiness::Unseen,
            chosen: None,
            drawn_choice: None,
            owns_draft: false,
            body: None,
            top: 0,
            shown: 0,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// Drops the choice, and waits for a new pause.
    pub fn disarm(&mut self) {
        (self.readiness, self.chosen, self.drawn_choice, self.owns_draft) = (Readiness::Unseen, None, None, false);
    }

    pub fn tick(&mut self, now: Time) {
        self.readiness.tick(now);
    }

    /// Scrolls the call, and returns whether it is long enough for that.
    pub fn scroll(&mut self, rows: isize) -> bool {
        let hidden = self.body.as_ref().map_or(0, |(_, body)| body.rows.len().saturating_sub(self.shown));
        self.top = self.top.saturating_add_signed(rows).min(hidden);
        hidden > 0
    }

    pub fn keys(&self, width: usize) -> &'static str {
        match (self.chosen, width) {
            (Some(_), 52..) => "Enter confirm · ↑↓ choose · Esc stop the reply",
            (Some(_), _) => "Enter confirm · Tab choose · Esc stop",
            (None, 68..) => "y,a,n or Tab to choose, and then Enter · Esc stop the reply",
            (None, _) => "y,a,n or Tab, then Enter · Esc stop",
        }
    }

    /// The rows of the question, at most `room` of them if that leaves one for the call.
    pub fn rows(&mut self, theme: &Theme, (width, height): (usize, usize), room: usize) -> Sheet {
        self.readiness.note_frame();
        self.drawn_choice = self.chosen;
        let choices = self.choices(theme, width, height);
        let kept = self.body.take().filter(|(name, body)| *name == theme.name && body.width == width);
        let (name, body) = kept.unwrap_or_else(|| (theme.name.clone(), self.lay_out(theme, width)));

        let total = body.rows.len();
        self.shown = total.min(room.saturating_sub(choices.len() + 1).max(1));
        self.top = self.top.min(total - self.shown);
        let (above, below) = (self.top, total - self.shown - self.top);
        let more = match (above, below) {
            (0, 0) => String::new(),
            (_, 0) => format!(" ↑ {} more · PgUp ", count(above)),
            _ => format!(" ↓ {} more · PgDn ", count(below)),
        };
        let title = Span::new(" Allow this? ", theme.style(ColorRole::Accent).bold());
        let mut sheet = Sheet::new(width);
        sheet.push(titled_rule(theme, title, Span::new(more, theme.style(ColorRole::Warning).bold()), width));
        sheet.rows.extend_from_slice(&body.rows[above..above + self.shown]);
        choices.into_iter().for_each(|row| sheet.push(row));
        self.body = Some((name, body));
        sheet
    }

    fn lay_out(&self, theme: &Theme, width: usize) -> Sheet {
        let (mut body, muted) = (Sheet::new(width), theme.style(ColorRole::Muted));
        let name = Span::new(&self.call.name, Style::new().bold());
        match width.checked_sub(name.width() + 4) {
            Some(12..) => body.label(&[Span::gap(2), name, Span::new(format!("  {}", self.origin), muted)], &[]),
            _ => body.styled(Span::gap(2), &[name]),
        }
        if let Some(diff) = &self.preview.diff {
            arguments::diff(&mut body, theme, diff);
        }
        arguments::lay_out(&mut body, theme, &self.call.arguments, true);
        body
    }

    fn choices(&self, theme: &Theme, width: usize, height: usize) -> Vec<Row> {
        let (key, words) = match self.is_ready() {
            true => (theme.style(ColorRole::Accent).bold(), Style::new()),
            false => (theme.style(ColorRole::Muted), theme.style(ColorRole::Muted)),
        };
        let letter = |index: usize| Span::new(format!("{} ", &ANSWERS[index].1[..1]), key);
        if height < ROWS_FOR_LIST {
            let choice = |(index, text): (usize, &str)| match self.chosen == Some(index) {
                true => [Span::new("›", key), letter(index), Span::new(text, theme.chosen()), Span::gap(1)],
                false => [Span::gap(1), letter(index), Span::new(text, words), Span::gap(1)],
            };
            let spans = ["once", "this conversation", "no"].into_iter().enumerate().flat_map(choice);
            return vec![fit(&std::iter::once(Span::gap(1)).chain(spans).collect::<Vec<_>>(), width)];
        }
        let scope: String = self.preview.scope.chars().take(2 * width).collect();
        let texts = ["Yes, once".to_owned(), format!("Always in this conversation: {scope}"), "No".to_owned()];
        let mut rows = vec![Row::default()];
        for (index, text) in texts.iter().enumerate() {
            let lines = wrap(&spelled_out(text, 0, words, arguments::marked(theme)), width - 6);
            let (mut lines, is_chosen) = (lines.into_iter().map(|line| line.spans), self.chosen == Some(index));
            let first = [vec![letter(index), Span::gap(1)], lines.next().unwrap_or_default()].concat();
            rows.push(list_row(theme, first, is_chosen, width));
            let rest: Vec<Span> = lines.flatten().collect();
            if !rest.is_empty() {
                rows.push(list_row(theme, [vec![Span::gap(3)], rest].concat(), false, width));
            }
        }
        rows
    }
}

/// The question that `job` waits on, if any.
pub(super) fn approval_of(job: &mut Option<Job>) -> Option<&mut Approval> {
    let Some(Job::Reply(reply)) = job else { return None };
    if let Phase::Asking(approval) = &mut reply.phase { Some(approval) } else { None }
}

impl Chat {
    pub(super) fn approval(&self) -> Option<&Approval> {
        let Some(Job::Reply(reply)) = &self.job else { return None };
        if let Phase::Asking(approval) = &reply.phase { Some(approval) } else { None }
    }

    /// The question, if it is on screen. It waits while the user is on a page or in the transcript.
    pub(super) fn shown_approval(&self) -> Option<&Approval> {
        self.approval().filter(|_| matches!(self.focus, Focus::Composer))
    }

    pub(super) fn disarm_approval(&mut self) {
        if let Some(approval) = approval_of(&mut self.job) {
            approval.disarm();
        }
    }

    /// Scrolls the call that is asked about, and returns whether there was one to scroll.
    pub(super) fn scroll_approval(&mut self, rows: isize) -> bool {
        self.shown_approval().is_some() && approval_of(&mut self.job).is_some_and(|approval| approval.scroll(rows))
    }

    /// Offers a key to the question, and returns whether the question took it.
    pub(super) fn approval_key(&mut self, key: KeyEvent) -> bool {
        let Some(page) = self.shown_approval().map(|approval| approval.shown.saturating_sub(1).max(1) as isize) else {
            self.disarm_approval();
            return false;
        };
        let action = self.keymap().action(key);
        let rows = match action {
            Some(Action::PageUp) => -page,
            Some(Action::PageDown) => page,
            Some(Action::Top) => isize::MIN,
            Some(Action::Bottom) => isize::MAX,
            _ => 0,
        };
        if rows != 0 {
            return self.scroll_approval(rows);
        }
        let is_completing = !self.candidates().is_empty() || self.is_finding_files();
        let Some(approval) = approval_of(&mut self.job) else { return false };
        let (was_empty, was_start) = (self.composer.is_empty(), starts_answer(self.composer.text()));
        let takes_arrows = was_empty || approval.chosen.is_some();
        let step = match key.code {
            _ if is_completing => 0,
            KeyCode::Tab => 1,
            KeyCode::BackTab => -1,
            KeyCode::Down | KeyCode::Right if takes_arrows => 1,
            KeyCode::Up | KeyCode::Left if takes_arrows => -1,
            _ => 0,
        };
        if key == KeyCode::Enter.into() || action == Some(Action::Send) {
            return self.confirm();
        }
        if !approval.is_ready() {
            approval.disarm();
            // With no draft, such a key would only leave the question or recall a prompt.
            return step != 0 && was_empty;
        }
        if step != 0 {
            let from = approval.chosen.map_or(if step > 0 { -1 } else { 0 }, |index| index as isize);
            approval.chosen = Some((from + step).rem_euclid(ANSWERS.len() as isize) as usize);
            return true;
        }
        let goes_on = match typed_char(key) {
            Some(c) => (was_empty || approval.owns_draft) && starts_answer(&format!("{}{c}", self.composer.text())),
            None => key.code == KeyCode::Backspace && was_start && !was_empty,
        };
        if !goes_on {
            approval.disarm();
            return false;
        }
        self.composer.key(key);
        approval.owns_draft = (approval.owns_draft || was_empty) && !self.composer.is_empty();
        approval.chosen = answer_in(self.composer.text()).filter(|_| approval.owns_draft);
        true
    }

    /// Handles Enter, and returns whether the question took it.
    fn confirm(&mut self) -> bool {
        let Some(approval) = approval_of(&mut self.job) else { return false };
        match approval.chosen {
            Some(index) if approval.drawn_choice == Some(index) => {
                if approval.owns_draft {
                    self.composer.set("");
                }
                self.answer_call(ANSWERS[index].0);
            }
            // The choice and Enter came in one burst, as from a paste without brackets.
            Some(_) => {}
            // Queueing this would send the model what was meant for the question.
            None if answer_in(self.composer.text()).is_some() => {
                if !approval.is_ready() {
                    approval.disarm();
                }
                self.flash = Some(Flash::Info("That was typed ahead, so it is no answer. Tab chooses one.".to_owned()));
            }
            None => {
                if !approval.is_ready() || !self.composer.is_empty() {
                    approval.disarm();
                }
                return false;
            }
        }
        true
    }
}
