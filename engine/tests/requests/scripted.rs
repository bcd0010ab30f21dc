//! Checkpoints that recite a script, each in a temporary folder.

use std::path::Path;

use sconce_assemble::scripted::{write_reciting, write_saying};

use crate::support::Files;

/// ChatML with an added colon, which lets a script tell the start of a reply from a line break.
pub const TEMPLATE: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:";

pub fn reciting(template: &str, chains: &[&[&[u8]]]) -> Files {
    written(|folder| write_reciting(folder, template, chains))
}

pub fn saying(template: &str, chains: &[&str]) -> Files {
    written(|folder| write_saying(folder, template, chains))
}

fn written(write: impl FnOnce(&Path)) -> Files {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path());
    Files { path: folder.path().to_owned(), folder }
}
