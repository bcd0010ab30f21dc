//! Keys, pastes and the mouse on the main screen.

use std::time::Duration;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};

use super::commands::MUST_WAIT;
use super::focus::{Focus, Question};
use super::{Chat, DoublePress, Flash, Job};
use crate::command::Command;
use crate::editor::{Editor, typed_char};
use crate::keymap::Action;
use crate::pages::list_step;
use crate::prompt_history::State;
use crate::{Effect, PictureSource};

const WHEEL_ROWS: isize = 3;

/// The letter of a Ctrl chord.
pub(super) fn chord(key: KeyEvent) -> Option<char> {
    key.code.as_char().filter(|_| key.modifiers == KeyModifiers::CONTROL)
}

impl Chat {
    pub(super) fn key(&mut self, key: KeyEvent) {
        self.flash = None;
        self.transcript.deselect();
        let armed = self.armed.take().map(|(key, _)| key);
        self.completion.awaits_files = false;
        if self.approval_key(key) {
            return;
        }
        let sees_transcript = !self.focus.is_page();
        match (self.keymap().action(key), chord(key)) {
            (Some(Action::Redraw), _) => self.effects.push(Effect::Redraw),
            (Some(Action::Suspend), _) => {
                self.keep_unsent();
                self.effects.push(Effect::Suspend);
            }
            (Some(Action::Fold), _) if sees_transcript => self.transcript.toggle_folds(),
            (Some(Action::Raw), _) if sees_transcript => self.toggle_raw(),
            (Some(Action::PageUp), _) if sees_transcript => self.transcript.scroll_pages(-1),
            (Some(Action::PageDown), _) if sees_transcript => self.transcript.scroll_pages(1),
            (Some(Action::Top), _) if sees_transcript => self.transcript.scroll_to_top(),
            (Some(Action::Bottom), _) if sees_transcript => self.transcript.follow(),
            _ if matches!(self.focus, Focus::Composer) => self.composer_key(key, armed),
            (_, Some('c')) => {
                self.focus_key(KeyCode::Esc.into());
                if self.job.is_none() && self.composer.is_empty() && armed == Some(DoublePress::Interrupt) {
                    self.exit(130);
                } else if self.job.is_none() && self.composer.is_empty() {
                    self.arm(DoublePress::Interrupt);
                }
            }
            (_, Some('d')) if matches!(self.focus, Focus::Resume(_) | Focus::Ask(Question::Delete(_))) => {
                self.focus_key(key)
            }
            (Some(Action::Leave), _)
                if self.composer.is_empty() && self.focus.field().is_none_or(|field| field.is_empty()) =>
            {
                self.exit(0);
            }
            _ => self.focus_key(key),
        }
    }

    pub(super) fn composer_key(&mut self, key: KeyEvent, armed: Option<DoublePress>) {
        if self.completion_key(key) {
            return;
        }
        let is_empty = self.composer.is_empty();
        // A key that also types or edits is an action only while there is no draft.
        let is_free = is_empty || typed_char(key).is_none() && key.code != KeyCode::Tab;
        let is_plain = key.modifiers.is_empty();
        match (self.keymap().action(key), key.code) {
            (_, KeyCode::Esc) => self.escape(armed),
            _ if chord(key) == Some('c') => self.interrupt(armed),
            (Some(Action::Send), _) => self.submit(),
            (Some(Action::Newline), _) | (None, KeyCode::Enter) => self.composer.insert("\n"),
            (Some(Action::Leave), _) if is_empty => self.exit(0),
            (Some(Action::Editor), _) => {
                self.keep_unsent();
                self.effects.push(Effect::EditDraft(self.composer.text().to_owned()));
            }
            (Some(Action::SearchPrompts), _) => {
                self.focus = Focus::PromptSearch { query: Editor::default(), skipped: 0 }
            }
            (Some(Action::PastePicture), _) => _ = self.read_pictures(PictureSource::Clipboard),
            (Some(Action::Think), _) => self.toggle_thinking(),
            (Some(Action::Older), _) => self.move_or_recall(-1),
            (Some(Action::Newer), _) => self.move_or_recall(1),
            (Some(Action::Browse), _) if is_free => self.browse(self.transcript.last_block()),
            (Some(Action::Help), _) if is_free => self.run_for_key("/help"),
            (Some(Action::Run(line)), _) => self.run_for_key(line),
            (_, KeyCode::Up) => _ = self.composer.move_rows(-1, self.composer_width),
            (_, KeyCode::Down) => _ = self.composer.move_rows(1, self.composer_width),
            (_, KeyCode::Tab) if self.composer.text().starts_with('/') || self.mention_at_cursor().is_some() => {
                self.draft_changed();
            }
            (_, KeyCode::Tab) => self.composer.insert("\t"),
            (_, KeyCode::Backspace) if is_empty => self.remove_last_chip(),
            (_, KeyCode::Left | KeyCode::Right)
                if is_empty && is_plain && self.transcript.last_with_versions().is_some() =>
            {
                match self.job {
                    Some(_) => self.flash = Some(Flash::Error(MUST_WAIT.to_owned())),
                    None => self.switch_last_version(if key.code == KeyCode::Left { -1 } else { 1 }),
                }
            }
            _ => {
                let length = self.composer.text().len();
                self.composer.key(key);
                if typed_char(key).is_some() {
                    self.trust_mention();
                }
                if self.composer.text().len() != length {
                    self.draft_changed();
                } else if self.is_finding_files() {
                    // The cursor has moved to another mention than the list is for.
                    self.completion.dismissed = true;
                }
            }
        }
    }

    /// Offers a key to the list of completions, and returns whether the list took it.
    fn completion_key(&mut self, key: KeyEvent) -> bool {
        if key.code == KeyCode::Tab && self.is_finding_files() {
            self.draft_changed();
            self.completion.awaits_files = true;
            return true;
        }
        let candidates = self.candidates();
        if candidates.is_empty() {
            return false;
        }
        let candidate = |index: usize| &candidates[index.min(candidates.len() - 1)];
        match (key.code, list_step(key), self.candidate_for_enter()) {
            (_, Some(step), _) => {
                let from = self.candidate_for_enter().map_or(if step > 0 { -1 } else { 0 }, |index| index as isize);
                self.completion.chosen = Some((from + step).rem_euclid(candidates.len() as isize) as usize);
            }
            (KeyCode::Tab, ..) => self.complete(candidate(self.completion.chosen.unwrap_or(0))),
            (.., Some(index)) if key == KeyCode::Enter.into() || self.keymap().action(key) == Some(Action::Send) => {
                let candidate = candidate(index);
                self.complete(candidate);
                if candidate.draft.as_ref().is_some_and(|draft| Command::parse(draft).is_ok() && !draft.ends_with('/'))
                {
                    self.submit();
                }
            }
            (KeyCode::Esc, ..) => self.completion.dismissed = true,
            _ => return false,
        }
        true
    }

    fn move_or_recall(&mut self, step: isize) {
        if self.composer.move_rows(step, self.composer_width) {
            return;
        }
        let shown = self.composer.typed();
        if let Some(recalled) = if step < 0 { self.prompts.older(shown) } else { self.prompts.newer(shown) } {
            self.set_draft(&recalled);
        }
    }

    fn escape(&mut self, armed: Option<DoublePress>) {
        if self.is_working() {
            self.stop();
        } else if self.read_ahead.is_reading_pictures() {
            self.stop_reading_ahead();
            self.read_ahead.hold();
        } else if self.editing.is_some() {
            self.clear_composer();
        } else if self.composer.is_empty() && armed != Some(DoublePress::Escape) {
            self.arm(DoublePress::Escape);
        } else if self.composer.is_empty() && self.last_message().is_some() {
            self.run("/edit");
        }
    }

    fn interrupt(&mut self, armed: Option<DoublePress>) {
        if self.is_working() {
            self.stop();
        } else if !self.composer.is_empty() || self.editing.is_some() {
            self.clear_composer();
        } else if armed == Some(DoublePress::Interrupt) {
            self.exit(130);
        } else {
            self.arm(DoublePress::Interrupt);
        }
    }

    /// Clears the composer. Up brings its text back.
    fn clear_composer(&mut self) {
        self.prompts.add(&self.composer.typed(), self.transcript.header().id, State::Cleared);
        self.composer.set("");
        if let Some(edited) = self.editing.take() {
            self.detach_those_of(edited);
        }
    }

    fn arm(&mut self, key: DoublePress) {
        let window = Duration::from_millis(if key == DoublePress::Interrupt { 2000 } else { 600 });
        self.armed = Some((key, self.now + window));
    }

    fn toggle_raw(&mut self) {
        let how = if self.transcript.toggle_raw() { "as raw text" } else { "as Markdown" };
        let hint = self.keymap().hint(Action::Raw, "changes that.");
        self.flash = Some(Flash::Info(format!("Replies show {how}. {hint}")));
    }

    fn toggle_thinking(&mut self) {
        match &self.job {
            Some(Job::Reply(reply)) if reply.is_reasoning => self.effects.push(Effect::AnswerNow),
            Some(_) => self.flash = Some(Flash::Info("The model is not reasoning now.".to_owned())),
            None => {
                let think = Some(!self.is_thinking_on());
                self.think(sconce_session::Settings { think, ..self.transcript.header().settings.clone() });
            }
        }
    }

    pub(super) fn paste(&mut self, text: &str) {
        self.flash = None;
        self.disarm_approval();
        if let Some(question) = self.open_compiler_question() {
            question.disarm();
        }
        if let Some(field) = self.focus.field() {
            field.paste_words(text);
            return self.field_changed();
        }
        if !matches!(self.focus, Focus::Ask(_)) {
            self.focus = Focus::Composer;
        }
        if let Err(reason) = self.require_room(self.composer.text().len() + text.len()) {
            self.flash = Some(Flash::Error(format!("Nothing was pasted. {reason}")));
            return;
        }
        self.check_drop(text);
        self.composer.paste(text);
        self.draft_changed();
    }

    /// Scrolls what is under the mouse: the transcript, or the call that is asked about.
    fn wheel(&mut self, rows: isize, y: u16) {
        // A step must not skip any row of a call that has few in view.
        if self.transcript.has_line(y) || !self.scroll_approval(rows.signum()) {
            self.transcript.scroll(rows);
        }
    }

    pub(super) fn mouse(&mut self, mouse: MouseEvent) {
        let (x, y) = (mouse.column, mouse.row);
        match (mouse.kind, self.focus.is_page()) {
            (MouseEventKind::ScrollUp, true) => self.focus_key(KeyCode::Up.into()),
            (MouseEventKind::ScrollDown, true) => self.focus_key(KeyCode::Down.into()),
            (MouseEventKind::ScrollUp, false) => self.wheel(-WHEEL_ROWS, y),
            (MouseEventKind::ScrollDown, false) => self.wheel(WHEEL_ROWS, y),
            (MouseEventKind::Down(MouseButton::Left), false) => self.transcript.press(x, y),
            (MouseEventKind::Drag(MouseButton::Left), false) => self.transcript.drag(x, y),
            (MouseEventKind::Up(MouseButton::Left), false) => {
                self.effects.extend(self.transcript.release().map(Effect::Copy))
            }
            _ => {}
        }
    }
}
