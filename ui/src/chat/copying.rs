//! Gets text out of the conversation: copies it, saves code, and exports.

use sconce_session::{Export, Id};

use super::focus::{Focus, Question};
use super::{Chat, Flash, Job};
use crate::Effect;
use crate::command::CopyTarget;
use crate::format::plural;
use crate::io::{CodeFile, Written};
use crate::pages::{CodeList, Snippet};

impl Chat {
    pub(super) fn copy(&mut self, part: CopyTarget) -> Result<(), String> {
        let conversation = self.transcript.conversation();
        let reply = conversation.last_reply().ok_or("There is no reply to copy yet.")?;
        let text = match part {
            CopyTarget::Answer => reply.message.content.clone(),
            CopyTarget::Reasoning => {
                let messages = reply.rounds.iter().map(|round| &round.message).chain([&reply.message]);
                let thoughts = messages.map(|message| message.reasoning_content.trim());
                thoughts.filter(|thought| !thought.is_empty()).collect::<Vec<_>>().join("\n\n")
            }
            CopyTarget::Code(number) => self.last_code(number)?.code,
            CopyTarget::All => {
                let turns = conversation.path().into_iter();
                let sections = turns.map(|turn| format!("## {}\n\n{}", turn.heading(), turn.to_text()));
                sections.collect::<Vec<_>>().join("\n\n")
            }
        };
        if text.is_empty() {
            return Err("That part of the last reply is empty.".to_owned());
        }
        self.effects.push(Effect::Copy(text));
        Ok(())
    }

    /// A code block of the last answer, counted from 1, or else its last one.
    pub(super) fn last_code(&self, number: Option<usize>) -> Result<Snippet, String> {
        let mut blocks = Snippet::all_in(self.transcript.conversation().last_reply().ok_or("There is no reply yet.")?);
        match number.unwrap_or(blocks.len()).checked_sub(1).filter(|index| *index < blocks.len()) {
            Some(index) => Ok(blocks.swap_remove(index)),
            None => Err(format!("The last answer has {}. /code lists them all.", plural(blocks.len(), "code block"))),
        }
    }

    /// Lists every code block of the conversation, with the first one of the turn `from` chosen.
    pub(super) fn list_code(&mut self, from: Option<Id>) -> Result<(), String> {
        let list = CodeList::new(&self.transcript.conversation().path(), from);
        self.focus = Focus::Code(Box::new(list.ok_or("No reply has a code block yet.")?));
        Ok(())
    }

    pub(super) fn save_code(&mut self, snippet: Snippet, path: String) {
        if snippet.may_be_cut {
            self.note("The reply did not finish, so this code may be incomplete.");
        }
        self.effects.push(Effect::SaveCode(CodeFile { path, text: snippet.code + "\n", overwrite: false }));
    }

    pub(super) fn code_saved(&mut self, file: CodeFile, written: Written) {
        match written {
            Written::Done => {
                self.note(format!("Saved {} to {}.", plural(file.text.lines().count(), "line"), file.path))
            }
            Written::Exists if matches!(self.focus, Focus::Composer) => {
                self.focus = Focus::Ask(Question::OverwriteCode(file));
            }
            Written::Exists => self.note(format!("{} exists, so nothing was saved.", file.path)),
            Written::Failed(problem) => {
                self.flash = Some(Flash::Error(format!("Nothing was saved to {}.", file.path)));
                self.report(vec![problem]);
            }
        }
    }

    pub(super) fn export(&mut self, path: String, overwrite: bool) {
        let path = if path.is_empty() { self.export_name() } else { path };
        let conversation = self.transcript.conversation();
        let title = conversation.header.title.clone();
        let system = self.settings().system.filter(|text| !text.is_empty());
        let turns = conversation.path().into_iter().cloned().collect();
        let persona = conversation.header.persona.as_ref().map(|persona| persona.name.clone());
        self.effects.push(Effect::Export(Box::new(Export { path, title, persona, system, turns, overwrite })));
        self.job = Some(Job::Export);
    }

    fn export_name(&self) -> String {
        let title = self.transcript.header().title.to_lowercase();
        let words: Vec<&str> =
            title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(6).collect();
        format!("{}.md", if words.is_empty() { "conversation".to_owned() } else { words.join("-") })
    }
}
