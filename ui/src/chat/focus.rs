//! The keyboard focus, and the keys of everything but the composer.

use crossterm::event::{KeyCode, KeyEvent};
use sconce_session::ModelEntry;

use super::Chat;
use super::commands::MUST_WAIT;
use super::compiler::CompilerQuestion;
use super::deleting::Deletion;
use super::keys::chord;
use super::loading::Load;
use crate::command::Command;
use crate::editor::{Editor, typed_char};
use crate::keymap::Action;
use crate::pages::{
    AttachmentList, Choice, CodeList, Comparison, Pager, Picker, Resume, TokenCursor, ToolList, list_step, moved,
};
use crate::prompt_history::State;
use crate::transcript::Matches;
use crate::{CodeFile, Effect};

#[derive(Default)]
pub(super) enum Focus {
    #[default]
    Composer,
    Ask(Question),
    /// Browsing the transcript, at this block.
    Browse(usize),
    Find(Matches),
    PromptSearch {
        query: Editor,
        skipped: usize,
    },

    // The rest are pages, which fill the screen.
    Picker(Box<Picker>),
    Resume(Box<Resume>),
    Pager(Pager),
    Themes(usize),
    Tokens(TokenCursor),
    Compare(Comparison),
    Code(Box<CodeList>),
    Attachments(Box<AttachmentList>),
    Tools(Box<ToolList>),
}

pub(super) enum Question {
    Download(Box<ModelEntry>, Box<Load>),
    Compiler(Box<CompilerQuestion>),
    Overwrite(String),
    OverwriteCode(CodeFile),
    Delete(Deletion),
    /// Whether to attach a path that was entered as a message.
    Attach(String),
    /// Whether to load a model that can see, for the message that waits. `problem` is why the loaded one cannot.
    Switch {
        problem: String,
        name: String,
    },
}

impl Focus {
    pub fn is_page(&self) -> bool {
        !matches!(self, Self::Composer | Self::Ask(_) | Self::Browse(_) | Self::Find(_) | Self::PromptSearch { .. })
    }

    /// Whether the focus points into the open conversation, and so must end with it.
    pub fn shows_conversation(&self) -> bool {
        match self {
            Self::Browse(_) | Self::Find(_) | Self::Pager(_) | Self::Tokens(_) => true,
            Self::Compare(_) | Self::Code(_) | Self::Attachments(_) => true,
            Self::Composer | Self::Ask(_) | Self::PromptSearch { .. } => false,
            Self::Picker(_) | Self::Resume(_) | Self::Themes(_) | Self::Tools(_) => false,
        }
    }

    /// The one-line field of this focus, if it has one.
    pub fn field(&mut self) -> Option<&mut Editor> {
        match self {
            Self::Picker(picker) => Some(&mut picker.filter),
            Self::Resume(resume) => Some(&mut resume.query),
            Self::PromptSearch { query, .. } => Some(query),
            Self::Code(list) => list.file_name.as_mut(),
            _ => None,
        }
    }
}

impl Chat {
    /// Handles a key outside the composer. The focus is taken out first, and each arm puts it back unless the key ends
    /// it.
    pub(super) fn focus_key(&mut self, key: KeyEvent) {
        match (std::mem::take(&mut self.focus), key.code) {
            (Focus::Ask(Question::Compiler(question)), _) => self.compiler_key(question, key),
            (Focus::Ask(question), _) => self.question_key(question, key),
            (Focus::Picker(picker), _) => self.picker_key(picker, key),
            (Focus::Code(list), _) => self.code_key(list, key),
            (Focus::Attachments(list), _) => self.attachments_key(list, key),
            (Focus::Tools(list), _) => self.tools_key(list, key),
            (Focus::Composer, _) | (_, KeyCode::Esc) => {}
            (Focus::Compare(comparison), _) => self.comparison_key(comparison, key),
            (Focus::Tokens(cursor), KeyCode::Enter) if cursor.alternative.is_some() => self.take_alternative(cursor),
            (Focus::Browse(block), _) => self.browse_key(block, key),
            (Focus::Resume(resume), KeyCode::Enter) => self.open_chosen(resume),
            (Focus::Resume(resume), _) if chord(key) == Some('d') => {
                let query = Some(resume.query.text().to_owned());
                self.focus = match resume.chosen() {
                    Some(it) => Focus::Ask(Question::Delete(Deletion { id: it.id, title: it.title.clone(), query })),
                    None => Focus::Resume(resume),
                };
            }
            (Focus::Resume(mut resume), _) => {
                resume.opens_when_found = false;
                let moved = resume.key(key);
                self.focus = Focus::Resume(resume);
                if !moved {
                    self.field_key(key);
                }
            }
            (Focus::PromptSearch { query, skipped }, _) => self.prompt_search_key(query, skipped, key),
            (Focus::Themes(index), KeyCode::Enter) => {
                let name = self.themes.names().nth(index).unwrap_or_default().to_owned();
                self.choose_theme(name);
            }
            (Focus::Themes(index), _) => self.focus = Focus::Themes(moved(index, key, self.themes.names().count())),

            // The other kinds of focus only show things, so typing goes on in the composer.
            (Focus::Pager(_) | Focus::Tokens(_), KeyCode::Enter | KeyCode::Char('q')) => {}
            (Focus::Pager(_), KeyCode::Char('?')) => self.composer.insert("?"),
            (Focus::Pager(_) | Focus::Tokens(_) | Focus::Find(_), _) if typed_char(key).is_some() => {
                self.composer_key(key, None);
            }
            (Focus::Pager(pager), _) => self.focus = Focus::Pager(pager.scrolled(key)),
            (Focus::Tokens(cursor), _) => {
                let next = self.last_reply.as_ref().map_or(cursor, |last| last.moved(cursor, key));
                self.focus = Focus::Tokens(next);
            }
            (Focus::Find(mut matches), code) => {
                let step = if code == KeyCode::Enter { Some(-1) } else { list_step(key) };
                self.transcript.step_match(&mut matches, step.unwrap_or(0));
                self.focus = Focus::Find(matches);
            }
        }
    }

    fn field_key(&mut self, key: KeyEvent) {
        let Some(field) = self.focus.field() else { return };
        let length = field.text().len();
        field.key(key);
        if field.text().len() != length {
            self.field_changed();
        }
    }

    pub(super) fn field_changed(&mut self) {
        match &mut self.focus {
            Focus::Picker(picker) => picker.filter_changed(),
            Focus::Resume(resume) => self.effects.push(Effect::Search(resume.query.text().to_owned())),
            Focus::PromptSearch { skipped, .. } => *skipped = 0,
            _ => {}
        }
    }

    fn question_key(&mut self, question: Question, key: KeyEvent) {
        let yes = match key.code {
            KeyCode::Enter => true,
            KeyCode::Esc => false,
            KeyCode::Char(answer @ ('y' | 'n')) if self.composer.is_empty() => answer == 'y',
            // The question may have come up in the middle of a sentence.
            _ => {
                self.composer.key(key);
                return self.focus = Focus::Ask(question);
            }
        };
        match question {
            Question::Download(_, load) => self.answer_offer(*load, yes),
            Question::Compiler(_) => unreachable!("it has keys of its own"),
            Question::Overwrite(path) if yes => self.export(path, true),
            Question::OverwriteCode(file) if yes => {
                self.effects.push(Effect::SaveCode(CodeFile { overwrite: true, ..file }))
            }
            Question::Overwrite(_) | Question::OverwriteCode(_) => self.return_to_composer(None),
            Question::Delete(deletion) => self.answer_delete(deletion, yes),
            Question::Attach(typed) => self.answer_attach(typed, yes),
            Question::Switch { name, .. } => self.answer_switch(name, yes),
        }
    }

    fn picker_key(&mut self, mut picker: Box<Picker>, key: KeyEvent) {
        let settings = self.transcript.header().settings.clone();
        match picker.key(key) {
            Choice::Close => {}
            // Someone typed a command without closing the picker first.
            Choice::Load(line) if line.starts_with('/') && Command::parse(&line).is_ok() => self.run(&line),
            Choice::Load(name) if self.is_busy() => self.run(&format!("/model {name}")),
            Choice::Load(name) => self.load(Load::new(name, settings).chosen_in(*picker)),
            Choice::Quantize { source, format, copy } if !self.is_busy() => {
                self.load(Load::new(copy, settings).quantized_from(source, format));
            }
            choice => {
                self.focus = Focus::Picker(picker);
                match choice {
                    Choice::Quantizations(of) => self.effects.push(Effect::ListQuantizations { of, settings }),
                    Choice::Forget(path) => {
                        self.effects.extend([Effect::ForgetPath(path), Effect::ListModels(settings)])
                    }
                    Choice::Quantize { .. } => self.flash_error(Err(MUST_WAIT.to_owned())),
                    Choice::Type => self.field_key(key),
                    _ => {}
                }
            }
        }
    }

    fn prompt_search_key(&mut self, query: Editor, skipped: usize, key: KeyEvent) {
        let found: Vec<&str> = self.prompts.matching(query.text()).collect();
        if matches!(key.code, KeyCode::Enter | KeyCode::Tab) {
            if let Some(prompt) = found.get(skipped).map(|prompt| (*prompt).to_owned()) {
                self.prompts.add(&self.composer.typed(), self.transcript.header().id, State::Displaced);
                self.prompts.taken(&prompt);
                self.set_draft(&prompt);
            }
            return;
        }
        let step = if self.keymap().action(key) == Some(Action::SearchPrompts) { Some(-1) } else { list_step(key) };
        let skipped = skipped.saturating_add_signed(-step.unwrap_or(0)).min(found.len().saturating_sub(1));
        self.focus = Focus::PromptSearch { query, skipped };
        self.field_key(key);
    }
}
