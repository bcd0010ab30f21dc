//! The offer to download NVIDIA's compiler, after a load that lacked only that to use the GPU.
//!
//! It comes up when the user may be typing, so no single key accepts it, and Enter alone declines it.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::style::Style;
use sconce_session::CompilerOffer;

use super::focus::{Focus, Question};
use super::loading::Load;
use super::{Chat, Job};
use crate::format::bytes;
use crate::pages::list_row;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

pub(super) struct CompilerQuestion {
    offer: CompilerOffer,
    /// The load that downloads the compiler first.
    load: Load,
    is_download_chosen: bool,
}

impl CompilerQuestion {
    pub fn new(offer: CompilerOffer, load: Load) -> Self {
        Self { offer, load, is_download_chosen: false }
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
            let is_chosen = downloads == self.is_download_chosen;
            sheet.push(list_row(theme, vec![Span::new(label, Style::new())], is_chosen, sheet.width));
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

    pub(super) fn compiler_key(&mut self, mut question: Box<CompilerQuestion>, key: KeyEvent) {
        match key.code {
            KeyCode::Esc => return self.answer_compiler(question.load, false),
            KeyCode::Enter => {
                let typed = match &self.composer.text().trim().to_lowercase()[..] {
                    "y" | "yes" => Some(true),
                    "n" | "no" => Some(false),
                    _ => None,
                };
                if typed.is_some() {
                    self.composer.set("");
                }
                return self.answer_compiler(question.load, typed.unwrap_or(question.is_download_chosen));
            }
            KeyCode::Up | KeyCode::Down => question.is_download_chosen = key.code == KeyCode::Down,
            _ => {
                question.is_download_chosen = false;
                self.composer.key(key);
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
