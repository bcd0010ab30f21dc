//! Tells what a file is from its first bytes. Its name settles only what the bytes leave open.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use infer::MatcherType;
use serde::{Deserialize, Serialize};

use super::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Pdf,
    Word,
    Html,
}

pub enum Content {
    Text,
    Document(Format),
    /// Microsoft's container for old Office files and for encrypted new ones. Its directory may be anywhere in it.
    CompoundFile,
    Binary(Failure),
}

const WORD_EXTENSIONS: [&str; 4] = ["docx", "docm", "dotx", "dotm"];
const HTML_EXTENSIONS: [&str; 3] = ["html", "htm", "xhtml"];
pub const PICTURE_EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "webp", "gif"];

/// Formats that are ZIP archives, each with a name that occurs near the start of the archive.
const ZIP_FORMATS: [(&str, &str); 6] = [
    ("application/epub+zip", "an EPUB book"),
    ("opendocument.text", "an OpenDocument text (.odt)"),
    ("opendocument.spreadsheet", "an OpenDocument spreadsheet (.ods)"),
    ("opendocument.presentation", "an OpenDocument presentation (.odp)"),
    ("xl/workbook.", "an Excel workbook (.xlsx)"),
    ("ppt/presentation.", "a PowerPoint presentation (.pptx)"),
];

pub fn identify(start: &[u8], name: Option<&Path>) -> Content {
    let extension = name.and_then(Path::extension).map(|extension| extension.to_string_lossy().to_lowercase());
    let extension = extension.as_deref();
    let (text, _, _) = UTF_8.decode(start);
    // The start may end within a character.
    let is_invalid = text.trim_end_matches('\u{FFFD}').contains('\u{FFFD}');
    let is_binary = text.contains('\0') || (is_invalid && is_full_of_controls(start));
    // Readers accept a PDF whose header follows up to 1,024 other bytes.
    let has_late_header = contains(&start[..start.len().min(1024)], b"%PDF-") && extension == Some("pdf");
    if has_late_header || starts_as_pdf(&text) {
        return Content::Document(Format::Pdf);
    }
    if start.starts_with(b"PK\x03\x04") {
        return identify_zip(start, extension);
    }
    if start.starts_with(b"\xD0\xCF\x11\xE0") {
        return Content::CompoundFile;
    }
    if is_binary {
        return Content::Binary(name_binary(start, extension));
    }
    if let Some(extension) = extension.filter(|extension| is_never_text(extension) && !start.is_empty()) {
        let what = if is_page(&text, None) { "a web page, as after a failed download" } else { "plain text" };
        return Content::Binary(Failure::Damaged(format!("it is damaged: it is named .{extension}, but holds {what}")));
    }
    if is_page(&text, extension) { Content::Document(Format::Html) } else { Content::Text }
}

fn is_never_text(extension: &str) -> bool {
    matches!(extension, "pdf" | "docx") || PICTURE_EXTENSIONS.contains(&extension)
}

fn starts_as_pdf(text: &str) -> bool {
    text.trim_start().strip_prefix("%PDF-").is_some_and(|version| version.starts_with(['1', '2']))
}

/// Text in a legacy encoding is not UTF-8 either, but it has next to no control characters.
fn is_full_of_controls(bytes: &[u8]) -> bool {
    let controls = bytes.iter().filter(|&&byte| byte < 0x20 && !byte.is_ascii_whitespace() && byte != 0x1B).count();
    Encoding::for_bom(bytes).is_none() && controls * 50 > bytes.len()
}

fn identify_zip(start: &[u8], extension: Option<&str>) -> Content {
    if extension.is_some_and(|extension| WORD_EXTENSIONS.contains(&extension)) || contains(start, b"word/document") {
        return Content::Document(Format::Word);
    }
    if let Some(failure) = name_zip_format(start) {
        return Content::Binary(failure);
    }
    // Only the directory at the end of the archive can tell.
    if matches!(extension, None | Some("doc" | "xlsx" | "pptx")) {
        return Content::Document(Format::Word);
    }
    Content::Binary(not_text("a ZIP archive"))
}

/// Names an archive that is no Word document.
pub fn name_zip(bytes: &[u8]) -> Failure {
    name_zip_format(bytes).unwrap_or_else(|| not_text("a ZIP archive"))
}

fn name_zip_format(bytes: &[u8]) -> Option<Failure> {
    ZIP_FORMATS.iter().find(|(mark, _)| contains(bytes, mark.as_bytes())).map(|(_, name)| other_document(name))
}

pub fn name_compound_file(bytes: &[u8]) -> Failure {
    let has_stream = |name: &str| contains(bytes, &name.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    if has_stream("EncryptedPackage") {
        Failure::Encrypted("it is an encrypted Office document; save a copy without the password".to_owned())
    } else if has_stream("WordDocument") {
        Failure::Binary("it is a Word 97-2003 document (.doc); save it as .docx or PDF".to_owned())
    } else if has_stream("PowerPoint Document") {
        other_document("a PowerPoint 97-2003 presentation (.ppt)")
    } else if has_stream("Workbook") {
        other_document("an Excel 97-2003 workbook (.xls)")
    } else {
        not_text("an old Microsoft Office file, such as a .doc")
    }
}

fn name_binary(start: &[u8], extension: Option<&str>) -> Failure {
    if start.starts_with(b"GGUF") {
        return not_text("a GGUF model file");
    }
    if start.get(4..10) == Some(b"\0\0\0\0{\"") {
        return not_text("a safetensors model file");
    }
    let Some(found) = infer::get(start).filter(|found| found.matcher_type() != MatcherType::Text) else {
        return match extension {
            Some(extension) if is_never_text(extension) => {
                Failure::Damaged(format!("it is damaged: it does not start as a .{extension} file does"))
            }
            _ => unknown_binary(),
        };
    };
    let label = match found.extension() {
        "jpg" => "JPEG".to_owned(),
        "tif" => "TIFF".to_owned(),
        "gz" => "gzip".to_owned(),
        "sqlite" => return not_text("an SQLite database"),
        "elf" | "exe" | "dll" | "mach" => return not_text("a compiled program or library"),
        other => other.to_uppercase(),
    };
    let noun = match found.matcher_type() {
        MatcherType::Image => "image",
        MatcherType::Audio => "sound file",
        MatcherType::Video => "video",
        MatcherType::Font => "font",
        _ => "file",
    };
    let is_spelled_with_vowel = label.starts_with(['A', 'E', 'I', 'O', 'X']) || label.starts_with("MP");
    not_text(&format!("{} {label} {noun}", if is_spelled_with_vowel { "an" } else { "a" }))
}

pub fn unknown_binary() -> Failure {
    Failure::Binary("it is binary, not text".to_owned())
}

fn not_text(what: &str) -> Failure {
    Failure::Binary(format!("it is {what}, not text"))
}

fn other_document(what: &str) -> Failure {
    Failure::Binary(format!("it is {what}, which sconce cannot read; export it as PDF or as text"))
}

/// Whether the text starts as a whole web page does. A file with another extension, such as `.php` or `.md`, is source.
fn is_page(text: &str, extension: Option<&str>) -> bool {
    if extension.is_some_and(|extension| !HTML_EXTENSIONS.contains(&extension)) {
        return false;
    }
    let mut rest = text.trim_start();
    while let Some((_, end)) = [("<!--", "-->"), ("<?xml", "?>")].iter().find(|(start, _)| rest.starts_with(start)) {
        rest = rest.split_once(end).map_or("", |(_, after)| after.trim_start());
    }
    let opening = rest.chars().take(40).collect::<String>().to_ascii_lowercase();
    let mut words = opening.split(|c: char| c.is_whitespace() || c == '>').filter(|word| !word.is_empty());
    match words.next() {
        Some("<!doctype") => words.next() == Some("html"),
        Some("<html") => true,
        Some("<head" | "<body" | "<title") => extension.is_some() && text.to_ascii_lowercase().contains("<body"),
        _ => false,
    }
}

pub fn contains(bytes: &[u8], wanted: &[u8]) -> bool {
    bytes.windows(wanted.len()).any(|window| window == wanted)
}
