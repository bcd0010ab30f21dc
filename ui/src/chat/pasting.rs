//! Attaches the pictures that are dropped on the terminal or taken from the clipboard.
//!
//! They are read at once, even while the model is busy, since the clipboard may soon hold something else.

use sconce_session::{Attachment, Gathered};

use super::attaching::{digest, starts_like_path};
use super::focus::Focus;
use super::{Chat, Flash};
use crate::transcript::{AttachedCard, Content};
use crate::{Effect, PictureSource};

/// A longer paste is text.
const LONGEST_DROP: usize = 16_000;
/// The endings of the files that a drop attaches, or refuses by their format's name.
const ENDINGS: [&str; 8] = [".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic", ".heif", ".avif"];
const CLIPBOARD_NAME: &str = "clipboard-";

/// Whether a paste is worth a look at the disk.
fn may_be_pictures(text: &str) -> bool {
    text.len() <= LONGEST_DROP && starts_like_path(text) && {
        let line = text.trim_end().trim_end_matches(['\'', '"']).to_lowercase();
        ENDINGS.iter().any(|ending| line.ends_with(ending))
    }
}

impl Chat {
    /// Asks whether a paste that is about to enter the composer names pictures. In a command, a path stays a path.
    pub(super) fn check_drop(&mut self, text: &str) {
        if matches!(self.focus, Focus::Composer) && self.composer.message().is_some() && may_be_pictures(text) {
            self.effects.push(Effect::CheckDrop(text.to_owned()));
        }
    }

    /// Takes the paths out of the draft again, in a step that can be undone, and attaches their pictures.
    pub(super) fn pictures_dropped(&mut self, paths: String) {
        if self.read_pictures(PictureSource::Files(paths.clone())) {
            self.composer.remove_paste(&paths);
            self.draft_changed();
        }
    }

    /// Starts to read pictures, and returns whether it could.
    pub(super) fn read_pictures(&mut self, source: PictureSource) -> bool {
        if !self.queue.is_empty() {
            let reason = "A picture would go with the queued message. Add it once that is sent.";
            self.flash = Some(Flash::Error(reason.to_owned()));
            return false;
        }
        // One source is read at a time, which keeps the pictures in order.
        if self.incoming.is_empty() {
            self.effects.push(Effect::ReadPictures(source.clone()));
        }
        self.incoming.push_back(source);
        true
    }

    pub(super) fn pictures_read(&mut self, source: &PictureSource, gathered: Result<Gathered, String>) {
        if self.incoming.pop_front_if(|awaited| awaited == source).is_none() {
            return;
        }
        self.effects.extend(self.incoming.front().cloned().map(Effect::ReadPictures));
        if let Err(reason) = gathered.and_then(|gathered| self.add_pasted(gathered)) {
            // The user may be typing on, and the next key clears a flash.
            self.transcript.push_above_live(Content::Refusal(reason, Vec::new()));
            self.transcript.follow();
            self.flash = Some(Flash::Error("Nothing was attached.".to_owned()));
            self.return_to_composer(None);
            if let PictureSource::Files(paths) = source {
                self.composer.paste(paths);
                self.kept.touch(self.now);
            }
        }
    }

    fn add_pasted(&mut self, mut gathered: Gathered) -> Result<(), String> {
        let mut files = std::mem::take(&mut gathered.files);
        for file in files.iter_mut().filter(|file| file.path.is_none()) {
            if let Some(same) = self.attachments.iter().find(|old| digest(old) == digest(file)) {
                return Err(format!("The clipboard's picture is attached already, as {}.", same.name));
            }
            file.name = self.next_clipboard_name();
        }
        self.take_files(files.clone())?;
        if let Some(card) = AttachedCard::new(&files.iter().collect::<Vec<_>>(), gathered) {
            self.transcript.push_above_live(Content::Attached(card));
        }
        Ok(())
    }

    /// A name that no other picture in the conversation has, so that a note can say which one it means.
    fn next_clipboard_name(&self) -> String {
        let sent = self.transcript.conversation().backwards().flat_map(|turn| &turn.attachments);
        let number = |file: &Attachment| file.name.strip_prefix(CLIPBOARD_NAME)?.parse::<u32>().ok();
        let last = sent.chain(&self.attachments).filter_map(number).max().unwrap_or(0);
        format!("{CLIPBOARD_NAME}{}", u64::from(last) + 1)
    }
}
