//! `@path` in a message, which attaches that file for as long as the message mentions it.

use std::collections::HashSet;

use sconce_session::{Attachment, Gathered};

use super::attaching::Attaching;
use super::{Chat, Flash, Job};
use crate::Effect;

/// A longer word is no path.
const LONGEST_PATH: usize = 1024;

#[derive(Default)]
pub(super) struct Mentions {
    /// The paths that have been looked for.
    resolved: HashSet<String>,
    /// The paths that the user has typed or completed. Any other, as in a paste, is shown before it is sent.
    typed: HashSet<String>,
}

/// The paths after each `@` that starts a word, without the punctuation that follows them in a sentence.
fn paths_in(text: &str) -> impl Iterator<Item = &str> {
    let starts_word = |at: usize| text[..at].chars().next_back().is_none_or(opens_word);
    text.match_indices('@').filter(move |(at, _)| starts_word(*at)).filter_map(|(at, _)| {
        let rest = &text[at + 1..text.floor_char_boundary(at + LONGEST_PATH)];
        let path = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?.0,
            None => rest.split(char::is_whitespace).next()?.trim_end_matches(['.', ',', ';', ':', '!', '?', ')']),
        };
        (!path.is_empty()).then_some(path)
    })
}

fn opens_word(before: char) -> bool {
    before.is_whitespace() || before == '('
}

impl Chat {
    /// Where the mention that ends at the cursor starts, and its path so far.
    pub(super) fn mention_at_cursor(&self) -> Option<(usize, &str)> {
        let (start, word) = self.composer.word_at_cursor(LONGEST_PATH)?;
        let path = word.trim_start_matches('(').strip_prefix('@')?;
        self.composer.message().is_some().then(|| (start + word.len() - path.len() - 1, path.trim_start_matches('"')))
    }

    /// Puts a path from the list in place of the mention at the cursor. A file is attached at once, so that the model can
    /// read it ahead, and a folder stays open for its files.
    pub(super) fn complete_mention(&mut self, path: &str) {
        let Some((start, _)) = self.mention_at_cursor() else { return };
        let is_plain = paths_in(&format!("@{path}")).next() == Some(path);
        let space = if is_plain && path.ends_with('/') { "" } else { " " };
        let mention = if is_plain { format!("@{path}{space}") } else { format!("@\"{path}\"{space}") };
        self.composer.replace_to_cursor(start, &mention);
        self.draft_changed();
        self.mentions.typed.insert(path.to_owned());
        if !path.ends_with('/') && !self.is_busy() && !self.mentions.resolved.contains(path) {
            self.resolve_mentions(vec![path.to_owned()]);
        }
    }

    /// Notes that the user has just typed a character of the mention at the cursor.
    pub(super) fn trust_mention(&mut self) {
        if let Some((_, path)) = self.mention_at_cursor() {
            self.mentions.typed.insert(path.to_owned());
        }
    }

    /// Takes off what was attached through a mention that neither `message` nor the queue holds any more.
    pub(super) fn drop_unmentioned(&mut self, message: Option<&str>) {
        if self.mentions.resolved.is_empty() && self.attachments.iter().all(|file| file.mention.is_none()) {
            return;
        }
        let queued = self.queue.iter().map(String::as_str).filter(|_| message.is_none());
        let present: HashSet<&str> =
            queued.chain([message.unwrap_or(self.composer.text())]).flat_map(paths_in).collect();
        self.mentions.resolved.retain(|path| present.contains(path.as_str()));
        self.attachments.retain(|file| file.mention.as_deref().is_none_or(|path| present.contains(path)));
    }

    /// Starts to attach what `message` mentions, and returns whether there is anything to wait for.
    pub(super) fn attach_mentions(&mut self, message: &str) -> bool {
        self.drop_unmentioned(Some(message));
        let names = |file: &Attachment| [Some(file.label()), file.group.clone(), file.mention.clone()];
        let mut known: HashSet<String> = self.attachments.iter().flat_map(names).flatten().collect();
        known.extend(self.mentions.resolved.iter().cloned());
        let paths: Vec<String> = paths_in(message).map(str::to_owned).filter(|it| known.insert(it.clone())).collect();
        let has_any = !paths.is_empty();
        if has_any {
            self.resolve_mentions(paths);
        }
        has_any
    }

    fn resolve_mentions(&mut self, paths: Vec<String>) {
        self.effects.push(Effect::AttachMentions(paths));
        self.job = Some(Job::Attach(Attaching::Mentions));
    }

    /// Takes each path with what it names, which is `None` if there is no such file.
    pub(super) fn mentioned(&mut self, found: Vec<(String, Option<Result<Gathered, String>>)>) {
        if self.job.take_if(|job| matches!(job, Job::Attach(Attaching::Mentions))).is_none() || self.is_stopping {
            return;
        }
        let (mut all, mut needs_look, mut problem) = (Gathered::default(), false, None);
        let mut attached: HashSet<String> = self.attachments.iter().map(Attachment::label).collect();
        for (path, gathered) in found {
            let is_typed = self.mentions.typed.contains(&path);
            match gathered {
                None if is_typed && path.contains(['/', '.']) => problem = Some(format!("@{path} names no file.")),
                None => {}
                Some(Err(reason)) => problem = problem.or(Some(reason)),
                Some(Ok(mut gathered)) => {
                    let is_group = gathered.files.iter().any(|file| file.group.is_some());
                    needs_look |= !is_typed || is_group || !gathered.warnings.is_empty();
                    gathered.files.retain(|file| attached.insert(file.label()));
                    let mentioned = |file| Attachment { mention: Some(path.clone()), ..file };
                    all.files.extend(gathered.files.into_iter().map(mentioned));
                    all.left_out.extend(gathered.left_out);
                    all.warnings.extend(gathered.warnings);
                }
            }
            self.mentions.resolved.insert(path);
        }
        if !all.files.is_empty()
            && let Err(reason) = self.add_attachments(all)
        {
            problem = Some(reason);
        }
        if let Some(reason) = problem {
            self.return_to_composer(None);
            self.flash = Some(Flash::Error(format!("{reason} Send again to go without it.")));
        } else if needs_look && !self.queue.is_empty() {
            self.return_to_composer(None);
            self.flash = Some(Flash::Info("Not sent yet: send again to include this, or delete its @.".to_owned()));
        }
    }

    /// Forgets the mentions of a message that has been sent.
    pub(super) fn mentions_sent(&mut self) {
        self.mentions.resolved.clear();
        if self.queue.is_empty() && self.composer.is_empty() {
            self.mentions.typed.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mention_starts_a_word_and_ends_before_punctuation() {
        let text = "@a.rs, me@x.org (@src/b.rs:1-2). Or @\"my file.txt\"? @ @.\n@é/";
        assert_eq!(paths_in(text).collect::<Vec<_>>(), ["a.rs", "src/b.rs:1-2", "my file.txt", "é/"]);
    }
}
