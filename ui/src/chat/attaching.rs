//! The files that go with the next message.

use std::collections::{HashMap, HashSet};

use sconce_protocol::{Outcome, Request};
use sconce_session::{Attachment, Digest, Gathered, Id, MESSAGE_LIMIT, PICTURES_PER_MESSAGE, context_for};

use super::focus::{Focus, Question};
use super::seeing::has_pictures;
use super::{Chat, Flash, Job};
use crate::Effect;
use crate::format::{self, count, plural};
use crate::pages::AttachmentList;
use crate::transcript::{AttachedCard, Content};

const LONGEST_PATH: usize = 4096;
/// How many of the files that have changed get a note each.
const MOST_NOTES: usize = 5;

/// What is being attached.
pub(super) enum Attaching {
    /// An `/attach` command, as it was typed.
    Typed(String),
    Command(String),
    Mentions,
}

/// Attachments whose tokens are being counted.
pub(super) struct Counting {
    /// The user may remove some of these meanwhile.
    files: Vec<Identity>,
    /// What was gathered besides the files.
    rest: Gathered,
}

/// An attachment's label, the size of its text, and the digest of its picture.
pub(super) type Identity = (String, usize, Option<Digest>);

pub(super) fn identity(file: &Attachment) -> Identity {
    (file.label(), file.text.len(), digest(file))
}

pub(super) fn digest(file: &Attachment) -> Option<Digest> {
    file.picture.as_ref().map(|picture| picture.digest())
}

/// A picture is sent as its thumbnail shows it, so its file is read again only if the saved copy is lost.
fn is_to_be_reread(file: &Attachment) -> bool {
    !file.is_fresh && file.path.is_some() && file.picture.as_ref().is_none_or(|picture| picture.file().is_none())
}

/// Whether a line starts as the paths do that a terminal inserts for dropped files.
pub(super) fn starts_like_path(line: &str) -> bool {
    let path = line.trim_start().trim_start_matches(['\'', '"']);
    let is_on_drive = cfg!(windows) && path.get(1..3) == Some(":\\");
    is_on_drive || ["/", "~/", "./", "../", "file://"].iter().any(|start| path.starts_with(start))
}

fn require_limits<'a>(files: impl Iterator<Item = &'a Attachment> + Clone, more_bytes: usize) -> Result<(), String> {
    let limit = if files.clone().map(|file| file.text.len()).sum::<usize>() + more_bytes > MESSAGE_LIMIT {
        format::bytes(MESSAGE_LIMIT as u64)
    } else if files.filter(|file| file.picture.is_some()).count() > PICTURES_PER_MESSAGE {
        plural(PICTURES_PER_MESSAGE, "picture")
    } else {
        return Ok(());
    };
    Err(format!("That would take the message over its limit of {limit}."))
}

impl Chat {
    /// Fails if the attachments and `more_bytes` together would not go into one message.
    pub(super) fn require_room(&self, more_bytes: usize) -> Result<(), String> {
        require_limits(self.attachments.iter(), more_bytes)
    }

    pub(super) fn attached(&mut self, gathered: Result<Gathered, String>) {
        let Some(Job::Attach(attaching)) = self.job.take_if(|job| matches!(job, Job::Attach(_))) else { return };
        let typed = match attaching {
            Attaching::Typed(typed) if self.is_stopping => return self.return_to_composer(Some(&typed)),
            Attaching::Typed(typed) => Some(typed),
            Attaching::Command(_) | Attaching::Mentions => None,
        };
        if let Err(reason) = gathered.and_then(|gathered| self.add_attachments(gathered)) {
            self.return_to_composer(typed.as_deref());
            self.flash = Some(Flash::Error(reason));
        }
    }

    /// Adds the files, in place of older readings of the same ones. A picture that has changed is another picture.
    pub(super) fn take_files(&mut self, files: Vec<Attachment>) -> Result<(), String> {
        let new: HashSet<_> =
            files.iter().filter_map(|file| Some((file.path.as_ref()?, file.range, digest(file)))).collect();
        let stays =
            |old: &Attachment| old.path.as_ref().is_none_or(|path| !new.contains(&(path, old.range, digest(old))));
        require_limits(self.attachments.iter().filter(|old| stays(old)).chain(&files), 0)?;
        self.attachments.retain(stays);
        self.attachments.extend(files);
        Ok(())
    }

    /// Adds the files, and has their tokens counted.
    pub(super) fn add_attachments(&mut self, mut gathered: Gathered) -> Result<(), String> {
        let files = std::mem::take(&mut gathered.files);
        let texts = files.iter().map(Attachment::for_model).collect();
        let counting = Counting { files: files.iter().map(identity).collect(), rest: gathered };
        self.take_files(files)?;
        // The model answers in order, so the pictures' tokens are there when the count ends.
        self.measure_pictures();
        self.effects.push(Effect::Request(Request::CountEach { texts }));
        self.job = Some(Job::Count(Box::new(counting)));
        Ok(())
    }

    /// Shows what was attached. If the model cannot count tokens, the attachments go on showing their lines.
    pub(super) fn counted(&mut self, Counting { files, mut rest }: Counting, outcome: Outcome) {
        let tokens = if let Outcome::CountedEach { tokens } = outcome { tokens } else { Vec::new() };
        let counts: HashMap<_, _> =
            files.into_iter().zip(tokens.into_iter().map(Some).chain(std::iter::repeat(None))).collect();
        for file in self.attachments.iter_mut().filter(|file| file.picture.is_none()) {
            file.tokens = counts.get(&identity(file)).copied().unwrap_or(file.tokens);
        }
        if let Some(warning) = self.crowding() {
            rest.warnings.push(warning);
            self.return_to_composer(None);
        }
        let files: Vec<_> = self.attachments.iter().filter(|file| counts.contains_key(&identity(file))).collect();
        if let Some(card) = AttachedCard::new(&files, rest) {
            self.transcript.push(Content::Attached(card));
        }
    }

    /// A warning, if the attachments leave the context little room or none.
    pub(super) fn crowding(&self) -> Option<String> {
        let model = self.model.as_ref()?;
        let (context, limit) = (model.report.context, model.report.context_limit);
        let mut files = self.attachments.iter().filter(|file| file.picture.is_none() || !self.is_blind());
        let tokens: usize = files.clone().map(Attachment::estimated_tokens).sum();
        let about = if files.all(|file| file.counted_tokens().is_some()) { "" } else { "about " };
        let verdict = match context.checked_sub(tokens) {
            _ if context == 0 => return None,
            None | Some(0) => "This does not fit",
            Some(left) if left < (context / 8).min(1024) => "This leaves little room for a question and its reply",
            Some(_) => return None,
        };
        let needed = context_for(tokens, limit);
        let larger = if needed > tokens.max(context) { format!(", or /set context {needed}") } else { String::new() };
        let smaller = if has_pictures(&self.attachments) {
            "/set picture-detail low"
        } else {
            "attach a range such as FILE:1-20"
        };
        Some(format!(
            "{verdict}: the attachments take {about}{}, and the context holds {}. Remove some in /attachments, or \
             {smaller}{larger}.",
            plural(tokens, "token"),
            count(context),
        ))
    }

    /// Takes back the attachments of a message, but for those that the draft has already.
    pub(super) fn attach_again(&mut self, files: Vec<Attachment>) {
        let key = |file: &Attachment| (file.label(), digest(file), file.path.clone().ok_or_else(|| file.text.clone()));
        let present: HashSet<_> = self.attachments.iter().map(key).collect();
        self.attachments.extend(files.into_iter().filter(|file| !present.contains(&key(file))));
    }

    /// Removes the attachments that came back with the message `edited`.
    pub(super) fn detach_those_of(&mut self, edited: Id) {
        let old: HashSet<_> = self.attachments_of(Some(edited)).iter().map(identity).collect();
        self.attachments.retain(|file| file.is_fresh || !old.contains(&identity(file)));
    }

    /// Removes the attachments of the last chip.
    pub(super) fn remove_last_chip(&mut self) {
        let chip = self.attachments.chunk_by(Attachment::is_grouped_with).next_back().map_or(0, <[_]>::len);
        self.attachments.truncate(self.attachments.len() - chip);
    }

    /// Lists the attachments of the message `turn`. Without one, they are those of the draft, or else the last ones sent.
    pub(super) fn list_attachments(&mut self, turn: Option<Id>) -> Result<(), String> {
        let last_sent = self.transcript.conversation().backwards().find(|turn| !turn.attachments.is_empty());
        let turn = turn.or(last_sent.filter(|_| self.attachments.is_empty()).map(|turn| turn.id));
        let mut list = AttachmentList { turn, ..AttachmentList::default() };
        match self.attachments_of(turn) {
            [] => return Err("Nothing is attached. /attach, @path and !command do that.".to_owned()),
            // One that was sent cannot be removed, so its list would offer nothing else.
            files @ [_] if turn.is_some() => list.open(files),
            _ => {}
        }
        self.focus = Focus::Attachments(Box::new(list));
        Ok(())
    }

    /// The attachments of a message, or of the draft.
    pub(super) fn attachments_of(&self, turn: Option<Id>) -> &[Attachment] {
        match turn {
            Some(id) => self.transcript.conversation().get(id).map_or(&[], |turn| &turn.attachments),
            None => &self.attachments,
        }
    }

    /// Starts to read again the attachments that come from an earlier message or run, and returns whether there are
    /// any. A command is never run again.
    pub(super) fn reread_attachments(&mut self) -> bool {
        let old: Vec<_> = self.attachments.iter().filter(|file| is_to_be_reread(file)).cloned().collect();
        if old.is_empty() {
            return false;
        }
        self.effects.push(Effect::Reread(old));
        self.job = Some(Job::Reread);
        true
    }

    pub(super) fn reread(&mut self, files: Vec<(Attachment, Result<Attachment, String>)>) {
        if self.job.take_if(|job| matches!(job, Job::Reread)).is_none() || self.is_stopping {
            return;
        }
        let readings: HashMap<_, _> = files.into_iter().map(|(old, new)| ((old.path, old.range), new)).collect();
        let mut notes = Vec::new();
        for file in self.attachments.iter_mut().filter(|file| is_to_be_reread(file)) {
            let Some(reading) = readings.get(&(file.path.clone(), file.range)) else { continue };
            file.is_fresh = true;
            let kind = if file.picture.is_some() { "picture" } else { "text" };
            match reading {
                // The file also brings back a picture whose stored copy is lost.
                Ok(new) if new.text == file.text && digest(new) == digest(file) => {
                    file.picture.clone_from(&new.picture)
                }
                Ok(new) => {
                    (file.text, file.document, file.tokens) = (new.text.clone(), new.document.clone(), None);
                    file.picture.clone_from(&new.picture);
                    notes.push(format!("{} has changed since it was attached. The new {kind} is sent.", file.label()));
                }
                Err(reason) => {
                    let outcome =
                        if file.picture.is_some() { "The picture stays lost" } else { "The old text is sent" };
                    notes.push(format!("{} cannot be read again: {reason}. {outcome}.", file.label()))
                }
            }
        }
        let more = notes.split_off(notes.len().min(MOST_NOTES)).len();
        notes.extend((more > 0).then(|| format!("{} more have changed or are gone.", count(more))));
        notes.into_iter().for_each(|note| self.note(note));
    }

    /// Whether the line could be a path that was pasted or dropped, and that the user has not declined to attach.
    pub(super) fn may_be_dropped_file(&self, typed: &str) -> bool {
        let is_line = typed.len() <= LONGEST_PATH && !typed.trim().contains('\n') && !typed.starts_with("//");
        is_line && self.declined_path.as_deref() != Some(typed) && starts_like_path(typed)
    }

    pub(super) fn path_checked(&mut self, typed: String, is_file: bool) {
        if typed != self.composer.typed() {
            return;
        }
        if is_file {
            self.composer.set("");
            self.flash = None;
            self.focus = Focus::Ask(Question::Attach(typed));
        } else {
            self.submit_as_typed(&typed);
        }
    }

    pub(super) fn answer_attach(&mut self, typed: String, accepted: bool) {
        if accepted {
            return self.run(&format!("/attach {}", typed.trim()));
        }
        // The next Enter sends the path as a message.
        let message = crate::command::escape(&typed);
        self.return_to_composer(Some(&message));
        self.declined_path = Some(message);
    }
}
