//! The offer to download NVIDIA's compiler, after a load that lacked only that to use the GPU.
//!
//! It comes up when the user may be typing. So it takes an answer only after a pause, the draft is never an answer, and
//! Enter accepts only a choice that has been on screen.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::style::Style;
use sconce_session::CompilerOffer;

use super::focus::{Focus, Question};
use super::loading::Load;
use super::readiness::Readiness;
use super::{Chat, Job};
use crate::Time;
use crate::format::bytes;
use crate::keymap::Action;
use crate::pages::list_row;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

pub(super) struct CompilerQuestion {
    offer: CompilerOffer,
    /// The load that downloads the compiler first.
    load: Load,
    readiness: Readiness,
    /// Whether the download is chosen, and whether the last frame showed that.
    is_download_chosen: bool,
    is_download_drawn: bool,
}

impl CompilerQuestion {
    pub fn new(offer: CompilerOffer, load: Load) -> Self {
        Self { offer, load, readiness: Readiness::Unseen, is_download_chosen: false, is_download_drawn: false }
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// Drops the choice, and waits for a new pause.
    pub fn disarm(&mut self) {
        (self.readiness, self.is_download_chosen, self.is_download_drawn) = (Readiness::Unseen, false, false);
    }

    pub fn tick(&mut self, now: Time) {
        self.readiness.tick(now);
    }

    pub fn note_frame(&mut self) {
        self.readiness.note_frame();
        self.is_download_drawn = self.is_download_chosen;
    }

    pub fn text(&self) -> String {
        format!("To use the GPU, sconce needs NVIDIA's compiler. Download {}?", self.offer.name)
    }

    /// Draws what stands under the question: the facts and the choices.
    pub fn draw(&self, sheet: &mut Sheet, theme: &Theme) {
        let CompilerOffer { bytes: size, source, licence, .. } = &self.offer;
        for fact in [format!("{} from {source}", bytes(*size)), format!("NVIDIA's licence applies: {licence}")] {
            sheet.text(Span::gap(2), &fact, theme.style(ColorRole::Muted));
        }
        for (label, downloads) in [("No, not now", false), ("Yes, download it and load the model on the GPU", true)] {
            let is_chosen = self.is_ready() && downloads == self.is_download_chosen;
            let style = if self.is_ready() { Style::new() } else { theme.style(ColorRole::Muted) };
            sheet.push(list_row(theme, vec![Span::new(label, style)], is_chosen, sheet.width));
        }
    }
}

impl Chat {
    /// Keeps the offer until the running load has ended.
    pub(super) fn compiler_offered(&mut self, offer: CompilerOffer) {
        if let (Some(Job::Load(load)), false) = (&mut self.job, self.has_offered_compiler) {
            load.compiler_offer = Some(offer);
        }
    }

    /// Asks, unless that would interrupt something else. The load's diagnostic names the command in any case.
    pub(super) fn ask_about_compiler(&mut self, question: Option<CompilerQuestion>) {
        let is_free = self.job.is_none() && !self.is_stopping && matches!(self.focus, Focus::Composer);
        if let Some(question) = question.filter(|_| is_free) {
            self.has_offered_compiler = true;
            self.focus = Focus::Ask(Question::Compiler(Box::new(question)));
        }
    }

    pub(super) fn open_compiler_question(&mut self) -> Option<&mut CompilerQuestion> {
        if let Focus::Ask(Question::Compiler(question)) = &mut self.focus { Some(question) } else { None }
    }

    pub(super) fn compiler_key(&mut self, mut question: Box<CompilerQuestion>, key: KeyEvent) {
        let (is_ready, is_chosen) = (question.is_ready(), question.is_download_chosen);
        match key.code {
            KeyCode::Esc => return self.answer_compiler(question.load, false),
            _ if key == KeyCode::Enter.into() => {
                // If the choice has not been drawn, it came in one burst with Enter.
                if is_ready && is_chosen == question.is_download_drawn {
                    return self.answer_compiler(question.load, is_chosen);
                }
                question.disarm();
            }
            // In a draft, the arrows move the cursor, and Tab may be meant to complete a command.
            KeyCode::Up | KeyCode::Down if is_ready && self.composer.is_empty() => {
                question.is_download_chosen = key.code == KeyCode::Down;
            }
            KeyCode::Tab if is_ready && self.candidates().is_empty() => question.is_download_chosen = !is_chosen,
            KeyCode::Tab => question.disarm(),
            _ => {
                question.disarm();
                if self.keymap().action(key) == Some(Action::Newline) {
                    self.composer.insert("\n");
                } else {
                    self.composer.key(key);
                }
            }
        }
        self.focus = Focus::Ask(Question::Compiler(question));
    }

    fn answer_compiler(&mut self, load: Load, accepted: bool) {
        if accepted {
            self.load(load);
        } else {
            self.note("Nothing was downloaded. `sconce setup cuda` gets the compiler at any time.");
        }
    }
}
