//! The keys of browsing, and of the pages that act on the conversation.

use crossterm::event::{KeyCode, KeyEvent};

use super::commands::MUST_WAIT;
use super::focus::Focus;
use super::{Chat, Flash};
use crate::Effect;
use crate::command::unquoted;
use crate::editor::{Editor, typed_char};
use crate::keymap::Action;
use crate::pages::{AttachmentList, CodeList, Comparison, TokenCursor, moved};

impl Chat {
    pub(super) fn browse(&mut self, block: Option<usize>) {
        if let Some(block) = block.min(self.transcript.last_block()) {
            self.transcript.reveal_block(block);
            self.focus = Focus::Browse(block);
        }
    }

    pub(super) fn browse_key(&mut self, block: usize, key: KeyEvent) {
        let Some(last) = self.transcript.last_block() else { return };
        let mut block = block.min(last);
        let turn = self.transcript.turn_at(block).map(|turn| turn.id);
        let question = self.question_of(turn).map(|question| (question.id, question.pinned));
        let changes_turns = matches!(typed_char(key), Some('e' | 'p' | 'f' | 'v'))
            || matches!(key.code, KeyCode::Left | KeyCode::Right);
        // The result is whether browsing goes on.
        let goes_on = match (typed_char(key), key.code, question) {
            _ if self.keymap().action(key) == Some(Action::Browse) => Ok(false),
            _ if changes_turns && self.job.is_some() => Err(MUST_WAIT.to_owned()),
            (Some('y'), ..) => {
                self.effects.push(Effect::Copy(self.transcript.text_of(block)));
                Ok(true)
            }
            (Some('c'), ..) => self.list_code(turn).map(|()| false),
            (Some('o'), ..) => self.list_attachments(question.map(|(id, _)| id)).map(|()| false),
            (Some('e' | 'p' | 'f' | 'v'), _, None) => Err("That needs a message or a reply.".to_owned()),
            (Some('e'), _, Some((id, _))) => self.edit(Some(id)).map(|()| false),
            (Some('f'), ..) => self.fork(turn, String::new()).map(|()| false),
            (Some('v'), ..) => self.compare(turn).map(|()| false),
            (Some('p'), _, Some((id, pinned))) => self.pin(Some(id), !pinned).map(|done| {
                self.flash = Some(Flash::Info(done));
                true
            }),
            (Some(_), ..) => return self.composer_key(key, None),
            (_, KeyCode::Enter, _) => {
                self.transcript.toggle_fold(block);
                Ok(true)
            }
            (_, KeyCode::Left | KeyCode::Right, _) => {
                let step = if key.code == KeyCode::Left { -1 } else { 1 };
                if let Some(switched) = self.transcript.switch_version(block, step) {
                    block = switched;
                    self.save(None);
                }
                Ok(true)
            }
            _ => {
                block = moved(block, key, last + 1);
                Ok(true)
            }
        };
        if goes_on != Ok(false) {
            self.flash_error(goes_on.map(drop));
            self.browse(Some(block));
        }
    }

    pub(super) fn comparison_key(&mut self, mut comparison: Comparison, key: KeyEvent) {
        match comparison.key(key) {
            Some(version) => {
                self.transcript.show_version(version);
                self.save(None);
            }
            None => self.focus = Focus::Compare(comparison),
        }
    }

    pub(super) fn take_alternative(&mut self, cursor: TokenCursor) {
        let branched = if self.job.is_some() { Err(MUST_WAIT.to_owned()) } else { self.branch(cursor) };
        if branched.is_err() {
            self.focus = Focus::Tokens(cursor);
        }
        self.flash_error(branched);
    }

    pub(super) fn code_key(&mut self, mut list: Box<CodeList>, key: KeyEvent) {
        match (list.file_name.as_mut(), key.code) {
            (Some(_), KeyCode::Esc) => list.file_name = None,
            (Some(name), KeyCode::Enter) if !name.text().trim().is_empty() => {
                let path = unquoted(name.text().trim());
                return self.save_code(list.chosen().clone(), path);
            }
            (Some(name), _) => name.key(key),
            (None, KeyCode::Esc | KeyCode::Char('q')) => return,
            (None, KeyCode::Enter | KeyCode::Char('y')) => {
                return self.effects.push(Effect::Copy(list.chosen().code.clone()));
            }
            (None, KeyCode::Char('s')) => list.file_name = Some(Editor::default()),
            (None, _) => list.step(key),
        }
        self.focus = Focus::Code(list);
    }

    pub(super) fn attachments_key(&mut self, mut list: Box<AttachmentList>, key: KeyEvent) {
        let files = self.attachments_of(list.turn);
        let has_list = files.len() > 1 || list.turn.is_none();
        match (list.opened.is_some(), key.code) {
            (true, KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q')) if has_list => list.opened = None,
            (_, KeyCode::Esc | KeyCode::Char('q')) => return,
            (false, KeyCode::Enter) => list.open(files),
            (false, KeyCode::Char('d') | KeyCode::Delete | KeyCode::Backspace) if list.turn.is_none() => {
                if list.chosen < files.len() {
                    self.attachments.remove(list.chosen);
                }
                let Some(last) = self.attachments.len().checked_sub(1) else { return };
                list.chosen = list.chosen.min(last);
            }
            _ => list.key(key, files),
        }
        self.focus = Focus::Attachments(list);
    }
}
